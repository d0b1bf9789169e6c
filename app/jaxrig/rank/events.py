"""What a rank tells its launcher: one JSON object a line, sent with `channel.emit`.

`event` tells the kinds apart, so `if event["event"] == "step":` gives the type checker its fields.
"""

from typing import Any, Literal, NotRequired, TypedDict

FailureKind = Literal[
    "raised",  # an exception
    "exited",  # with a code other than 0
    "killed",  # by a signal
    "refused",  # a UsageError
    "fatal",  # a channel.Fatal
    "hang",  # the launcher's finding
    "launcher",  # it cannot start the ranks, or write their logs
]


class _Timed(TypedDict):
    time: float


class Beat(_Timed):
    event: Literal["beat"]
    moved: bool  # whether the main thread has run Python since the last one
    swallows_sigterm: NotRequired[bool]  # JAX would take the signal, and nobody act on it
    threads: NotRequired[list[str]]  # those that keep the rank alive after its last line


class Stage(_Timed):
    event: Literal["joining", "joined", "last_line"]


class Done(_Timed):
    """The script and its threads have ended. Its exit handlers, and JAX's barrier, are to come."""

    event: Literal["done"]
    modules: list[str]  # the files of those that it imported, but for the installed ones


class Flags(_Timed):
    """The flags that XLA has read, a script's own included."""

    event: Literal["flags"]
    XLA_FLAGS: str
    origins: dict[str, str]


class Failed(_Timed):
    event: Literal["failed"]
    kind: FailureKind
    code: int
    what: str  # completes "rank 3 ..."
    reason: str  # one line
    details: str  # a traceback, or a message
    remedy: str | None


class Ready(_Timed):
    event: Literal["ready"]
    compile_seconds: float
    parameters: int | None
    tokens_per_step: int | None
    flops_per_step: float | None
    reused: NotRequired[bool]  # whether the compiled program came from an earlier trial


class Start(_Timed):
    event: Literal["start"]
    after: int  # the checkpoint's step, or 0


class Step(_Timed):
    event: Literal["step"]
    step: int
    loss: float
    seconds: float
    steady: bool
    metrics: NotRequired[dict[str, float]]


class Signalled(_Timed):
    event: Literal["signalled"]
    signal: int
    acts: bool  # whether the rank stops by itself


class Note(_Timed):
    event: Literal["note"]
    text: str


class Rewrites(_Timed):
    event: Literal["rewrites"]
    line: str  # on the latest function
    record: dict[str, Any]  # rewrites.json, on all so far


class Result(_Timed, total=False):
    """A task's last word. Training gives `last_step`; a trial gives `seconds` and `losses`."""

    event: Literal["result"]
    step_seconds: float | None
    warmup_seconds: float
    compile_seconds: float  # with what was compiled after `ready`, such as the validation
    cudnn_fault: str | None  # for `doctor`
    peak_bytes: int
    last_step: int
    seconds: list[float]
    losses: list[float]


Event = (
    Beat
    | Stage
    | Done
    | Flags
    | Failed
    | Ready
    | Start
    | Step
    | Signalled
    | Note
    | Rewrites
    | Result
)
Reports = dict[str, Any]  # a rank's latest Event of each kind, by its `event`
