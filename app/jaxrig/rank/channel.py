"""A rank's side of its line to the launcher: events, and a heartbeat that shows progress.

What a rank tells its launcher: one JSON object a line, sent with `channel.emit`.

`event` tells the kinds apart, so `if event["event"] == "step":` gives the type checker its fields.
"""

import contextlib
import ctypes
import json
import os
import signal
import threading
import time
from collections.abc import Callable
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


STACK_SIGNAL = signal.SIGRTMIN + 7  # scripts and schedulers use SIGUSR1 and SIGUSR2 themselves
_BEAT_SECONDS = 0.5
_sending = threading.Lock()
_descriptor: int | None = None
_owner: int | None = None
_observers: list[Callable[[], dict[str, Any] | None]] = []


class Fatal(Exception):
    """Ends the job with a plain message: no traceback, and no restart into the same fault.

    The first rank to raise it ends all, so finish what needs the others (a save) before that.
    """

    def __init__(self, cause: str, remedy: str | None = None, code: int = 1) -> None:
        super().__init__(cause)
        self.cause, self.remedy, self.code = cause, remedy, code


def emit(event: str, **fields: Any) -> None:
    """Send one of the events of `events.py`. Outside a rank, this does nothing."""
    if _descriptor is None or os.getpid() != _owner:  # a forked worker is not a rank
        return
    line = json.dumps({"event": event, "time": time.time(), **fields}).encode() + b"\n"
    with _sending, contextlib.suppress(OSError):
        while line:
            line = line[os.write(_descriptor, line) :]


def each_beat(observe: Callable[[], dict[str, Any] | None]) -> None:
    """Have the heartbeat's thread call `observe`, and send along the fields that it returns."""
    _observers.append(observe)


def _beat() -> None:
    """Python runs a pending call only between bytecodes of the main thread.

    So the call is answered by a loop that goes on, however quiet, and not by one that is stuck in
    a collective, a lock or a sleep. The call is a C function, which no exception can pass through.
    """
    libc = ctypes.CDLL(None)
    semaphore = ctypes.create_string_buffer(64)
    libc.sem_init(semaphore, 0, 1)
    while True:
        moved = libc.sem_trywait(semaphore) == 0
        fields = {"moved": moved}
        for observe in _observers:
            fields |= observe() or {}
        emit("beat", **fields)
        if moved and ctypes.pythonapi.Py_AddPendingCall(libc.sem_post, semaphore) != 0:
            libc.sem_post(semaphore)
        time.sleep(_BEAT_SECONDS)


def connect(descriptor: int) -> None:
    global _descriptor, _owner
    os.set_inheritable(descriptor, False)
    _descriptor, _owner = descriptor, os.getpid()
    threading.Thread(target=_beat, name="jaxrig-heartbeat", daemon=True).start()
