"""What a plan holds. These are the keys of `plan --json`; docs/plan.md says what each means."""

from typing import TypedDict

from jaxrig.advice import Advice


class Collective(TypedDict):
    kind: str
    dtype: str
    bytes: int
    devices: int
    times: int
    in_loop: bool
    prefetched: bool
    overlapped: bool


class Span(TypedDict):
    kind: str
    label: str
    start: float
    end: float


class Timeline(TypedDict):
    title: str
    seconds: float
    spans: list[Span]


class KernelTime(TypedDict):
    """All kernels of one name in the source and one result shape."""

    label: str
    kind: str
    shape: str
    source: str | None
    times: int
    seconds: float


class Buffers(TypedDict):
    """Arrays of one name, on one device."""

    label: str
    count: int
    bytes: int


class Reading(TypedDict, total=False):
    """Read from the program, with no estimate in it."""

    matmul_flops: int
    matmul_flops_by_precision: dict[str, int]
    matmuls: dict[str, int]
    attention: str | None
    collectives: list[Collective]
    uncounted: list[str]
    caveats: list[str]


class Estimate(TypedDict):
    step_seconds: float | None  # None where the program has work that cannot be counted
    step_seconds_range: tuple[float, float | None]
    exposed_comm_seconds: float
    time_seconds: dict[str, float]
    slowed_seconds: float
    kernels: list[KernelTime]
    timelines: list[Timeline]


class Plan(Reading, total=False):
    """One arm. With an `error`, the keys that need a compiled program are None or absent."""

    name: str
    error: str | None
    remedy: str | None  # where the error lies in the user's script
    # The target and its settings.
    gpu: str | None
    devices: int
    hosts: int
    launch_mode: str
    workload: str
    function: str | None
    precision: str | None
    layout: str | None
    remat: str | None
    unroll: int | None
    choices: dict[str, object]
    ceilings: str | None
    env: dict[str, str]
    flags: dict[str, str]
    run_time_only: dict[str, str]
    # From the workload, or from the script's traced step.
    parameters: int | None
    layer_parameters: int | None
    flops_per_step: int | None
    tokens_per_step: int | None
    rewrites: dict[str, object] | None  # as rewrites.json
    # From the compiler.
    compile_seconds: float
    host_peak_bytes: int
    fingerprint: str
    same_program_as: str | None
    degraded: bool
    involuntary_rematerializations: int
    state_bytes: int
    peak_bytes: int | None
    held_bytes: int  # a script's arrays that are no argument of its step
    init_peak_bytes: int  # the most that a script needs before its step
    limit_bytes: int
    fits: bool | None
    memory_bytes: dict[str, int]
    not_in_peak: list[str]
    arguments: list[Buffers]
    # Measured on this host's CPU.
    host_seconds: float | None  # of a call of nnx.jit or eqx.filter_jit
    # Estimated.
    temporaries: list[Buffers]
    step_seconds: float | None
    step_seconds_range: tuple[float, float | None] | None
    exposed_comm_seconds: float | None
    time_seconds: dict[str, float]
    slowed_seconds: float
    kernels: list[KernelTime]
    timelines: list[Timeline]
    mfu: float | None
    mfu_precision: str | None
    mfu_peak_tflops: float | None
    to_fit: list[str]
    advice: list[Advice]
