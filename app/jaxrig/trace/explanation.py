"""The traces of a run in; the result of `jaxrig explain` out."""

import json
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

import yaml

from jaxrig import migrations
from jaxrig.advice import Advice, Rewriting, Subject
from jaxrig.hardware import catalog
from jaxrig.job import files
from jaxrig.plan import estimate, hlo, operations
from jaxrig.rewrite import record
from jaxrig.trace import checks, find, reader, wire
from jaxrig.trace.programs import PROGRAMS
from jaxrig.trace.reader import Kernel, Work
from jaxrig.trace.timing import KINDS, Timing, main_program, measure
from jaxrig.util.errors import UsageError, warn
from jaxrig.util.paths import STEP_TEXT

FORMAT = 1
_SCHEDULER_BYTES = 1 << 23  # of events, over which an instruction's time is the mean
_TIMELINE_COLUMNS = 500
_TIMELINE_DEVICES = 16


class Estimated(TypedDict):
    gpu: str
    step_seconds: float | None
    step_seconds_range: tuple[float, float | None]
    seconds: dict[str, float]  # of one step, by kind


class KernelTotal(TypedDict):
    name: str
    kind: str
    calls: int
    seconds: float  # over all devices, and the whole trace
    share: float  # of all kernels' seconds
    operation: str | None  # JAX's name for the operation that spent most in it
    source: str | None  # and its file:line
    operations: int  # how many instructions launched it


class DeviceTotal(TypedDict):
    rank: int
    device: str
    seconds: float
    steps: int | None
    shares: dict[str, float]


class Timeline(TypedDict):
    rank: int
    device: str
    spans: list[tuple[float, float, str]]  # start and width, as shares of its `seconds`; kind


class Explanation(TypedDict):
    format: int
    platform: str
    traces: list[str]
    program: str | None
    steps: int | None
    seconds: float
    step_seconds: float | None
    shares: dict[str, float]
    kernels: list[KernelTotal]
    devices: list[DeviceTotal]
    slowest_rank: int | None
    slowest_device: str | None
    estimate: Estimated | None
    no_estimate: str | None
    advice: list[Advice]
    timelines: list[Timeline]


def _kernel_totals(kernels: Iterable[Kernel]) -> list[KernelTotal]:
    seconds: defaultdict[str, defaultdict[Work, float]] = defaultdict(lambda: defaultdict(float))
    calls: defaultdict[str, int] = defaultdict(int)
    for kernel in kernels:
        seconds[kernel.work.kernel][kernel.work] += kernel.seconds
        calls[kernel.work.kernel] += 1
    everything = sum(sum(uses.values()) for uses in seconds.values())
    totals = []
    for name, uses in seconds.items():
        main = max(uses, key=uses.__getitem__)
        totals.append(
            KernelTotal(
                name=name,
                kind=main.kind,
                calls=calls[name],
                seconds=sum(uses.values()),
                share=sum(uses.values()) / everything,
                operation=main.operation.name or None,
                source=main.operation.source,
                operations=len({use.instruction for use in uses}),
            )
        )
    return sorted(totals, key=lambda total: -total["seconds"])


def _timeline(timing: Timing) -> Timeline:
    """In columns, each of the kind that fills most of it, so that a page stays small."""
    width = (timing.end - timing.start) / _TIMELINE_COLUMNS
    columns = [dict.fromkeys(KINDS, 0.0) for _ in range(_TIMELINE_COLUMNS)]
    for start, end, kind in timing.spans:
        left, right = (start - timing.start) / width, (end - timing.start) / width
        for index in range(int(left), min(int(right) + 1, _TIMELINE_COLUMNS)):
            columns[index][kind] += min(right, index + 1) - max(left, index)
    runs: list[tuple[int, int, str]] = []
    for index, column in enumerate(columns):
        kind = max(column, key=column.__getitem__)
        first = runs.pop()[0] if runs and runs[-1][2] == kind else index
        runs.append((first, index + 1 - first, kind))
    spans = [(at / _TIMELINE_COLUMNS, count / _TIMELINE_COLUMNS, kind) for at, count, kind in runs]
    return Timeline(rank=timing.device.rank, device=timing.device.name, spans=spans)


def _timings(traces: Mapping[int, Path]) -> list[Timing]:
    by_rank = {rank: reader.read(path, rank) for rank, path in traces.items()}
    empty = [traces[rank] for rank, devices in by_rank.items() if not devices]
    if len(empty) == len(traces):
        raise UsageError(
            f"no kernel ran during {empty[0]}",
            remedy="trace some jitted calls, and wait for their results before the trace ends; on "
            "a GPU, the profiler needs CUPTI",
        )
    for path in empty:
        warn(f"no kernel ran during {path}, so it is left out")
    # Processes start their traces at different moments, and the first step waits for the last.
    return [measure(device, len(traces) > 1) for devices in by_rank.values() for device in devices]


def _device_totals(timings: Sequence[Timing]) -> list[DeviceTotal]:
    return [
        DeviceTotal(
            rank=timing.device.rank,
            device=timing.device.name,
            seconds=timing.end - timing.start,
            steps=timing.steps,
            shares={kind: timing.share(kind) for kind in KINDS},
        )
        for timing in timings
    ]


def _estimate(
    run_dir: Path | None, hardware: Mapping[str, Any], traced_program: str
) -> tuple[Estimated | None, str | None]:
    """The estimate, or else why there is none."""
    if not run_dir or not (run_dir / "profile" / STEP_TEXT).is_file():
        return None, "the run's program is not known"
    if hardware["platform"] != "gpu":
        return None, "the estimator is for GPUs"
    if not (gpu := catalog.identify(hardware["gpu"] or "")):
        return None, f"{hardware['gpu']} is not in the catalog"
    text = (run_dir / "profile" / STEP_TEXT).read_text(errors="replace")
    if not text.startswith(f"HloModule {traced_program.rpartition('(')[0]},"):
        return None, "most of the time went to another program than the step"
    try:
        schedule = operations.schedule(hlo.parse(text), hardware["devices"])
        per_host = hardware["devices"] // hardware["hosts"]
        result = estimate.estimate(schedule, catalog.lookup(gpu), per_host)
    except (ValueError, LookupError) as error:  # the measurement stands without it
        return None, f"the program could not be read: {error}"
    return Estimated(
        gpu=gpu,
        step_seconds=result["step_seconds"],
        step_seconds_range=result["step_seconds_range"],
        seconds=dict(result["time_seconds"]),
    ), None


def _stored(run_dir: Path | None, name: str) -> dict[str, Any]:
    """One of the run's files, or nothing where it has none."""
    path = files.find(run_dir, name) if run_dir else None
    if not path:
        return {}
    load = yaml.safe_load if name.endswith(".yaml") else json.loads
    return load(path.read_bytes())


def _subject(run_dir: Path | None, hardware: Mapping[str, Any]) -> Subject:
    key = catalog.identify(hardware.get("gpu") or "")
    gpu = catalog.lookup(key) if key else None
    config = _stored(run_dir, "config.yaml")
    if not config:
        return Subject(gpu=gpu, rewriting=Rewriting(), known=False)
    if "script" not in config and config["workload"]["_target_"].startswith("jaxrig."):
        return Subject(gpu=gpu, sets_fp32=True, sets_unfused=True)
    asked = migrations.run_config(config)["rewrite"]
    left = _stored(run_dir, record.FILE).get("left", ())
    rewriting = Rewriting(bf16=asked["bf16"], flash=asked["flash"], left=left)
    return Subject(gpu=gpu, rewriting=rewriting)


def explain(traces: Mapping[int, Path]) -> Explanation:
    timings = _timings(traces)
    devices, slowest = _device_totals(timings), checks.slowest(timings)
    program = main_program(slowest.device)
    run_dir = find.run_dir_of(next(iter(traces.values())))
    hardware = _stored(run_dir, "environment.json").get("hardware", {})
    estimated, no_estimate = _estimate(run_dir, hardware, program)
    drawn = [t for index, t in enumerate(timings) if index < _TIMELINE_DEVICES or t is slowest]
    return Explanation(
        format=FORMAT,
        platform=slowest.device.name.partition(":")[0].lower(),
        traces=[str(path) for path in traces.values()],
        program=program.rpartition("(")[0] or None,
        steps=slowest.steps,
        seconds=slowest.end - slowest.start,
        step_seconds=slowest.period if slowest.steps else None,
        shares={kind: statistics.fmean(each["shares"][kind] for each in devices) for kind in KINDS},
        kernels=_kernel_totals(kernel for timing in timings for kernel in timing.device.kernels),
        devices=devices,
        slowest_rank=slowest.device.rank if len(timings) > 1 else None,
        slowest_device=slowest.device.name if len(timings) > 1 else None,
        estimate=estimated,
        no_estimate=no_estimate,
        advice=checks.of_trace(timings, _subject(run_dir, hardware)),
        timelines=[_timeline(timing) for timing in drawn],
    )


def scheduler_profile(trace: Path) -> bytes:
    """Each instruction's measured time, as XLA's scheduler reads it. Empty for a CPU's trace."""
    convert = reader.from_jaxlib(
        "_profiler", "jax.experimental.profiler", "get_profiled_instructions_proto"
    )
    planes = wire.planes(trace.read_bytes())
    programs = [wire.as_trace(plane) for name, plane in planes if name == PROGRAMS]
    devices = [plane for name, plane in planes if name.startswith("/device:")]
    profile, seen = wire.parse("Profile", b""), set()  # the first piece with an instruction counts
    with tempfile.TemporaryDirectory() as folder:  # it reads every trace of a folder
        for piece in (each for plane in devices for each in wire.pieces(plane, _SCHEDULER_BYTES)):
            Path(folder, "rank.xplane.pb").write_bytes(b"".join([*programs, piece]))
            for cost in wire.parse("Profile", convert(folder)).costs:
                if cost.instruction not in seen:
                    seen.add(cost.instruction)
                    profile.costs.append(cost)
    return profile.SerializeToString()
