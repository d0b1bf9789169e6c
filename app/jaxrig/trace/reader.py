"""A trace file in; the kernels of each of its devices out.

A trace has planes, a plane has lines, and a line has events. A GPU is a plane with a line for each
stream. CPU devices have no plane: their kernels are the host's events that name an `hlo_op`.
"""

import importlib
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from jaxrig.errors import UsageError
from jaxrig.trace.kinds import kind_of
from jaxrig.trace.programs import Operation, Programs

_NANOSECOND = 1e-9
_FIRST_BYTE = b"\n"  # field 1 of the file's message: a plane
_CONTAINERS = ("while", "conditional", "call")  # their events span those of their bodies
_CUDA_GRAPH = re.compile(r"command_buffer([._]\d+)*")  # stands where an instruction's name would
_COMPILES = re.compile(r"backend_compile")
REMEDY = "give a run folder made with profile=true, or an .xplane.pb file from jax.profiler"


class Work(NamedTuple):
    """What all runs of one kernel for one instruction have in common."""

    kernel: str
    program: str
    instruction: str
    operation: Operation
    kind: str
    in_graph: bool = False  # whether a CUDA graph launched it


class Kernel(NamedTuple):
    start: float  # seconds
    seconds: float
    work: Work


@dataclass
class Device:
    rank: int
    name: str  # GPU:0
    kernels: list[Kernel] = field(default_factory=list)
    # Work that is open without an event of its own: a loop, or a matmul handed to CPU threads.
    background: list[Kernel] = field(default_factory=list)
    compile_seconds: float = 0.0  # of its process, within the trace


def from_jaxlib(module: str, public: str, name: str) -> Any:
    """The same object as JAX's public one, but without the seconds that importing JAX takes."""
    try:
        return getattr(importlib.import_module(f"jaxlib.{module}"), name)
    except (ImportError, AttributeError):
        return getattr(importlib.import_module(public), name)


def _planes(path: Path) -> tuple[Any, Programs]:
    try:
        with path.open("rb") as file:
            if file.read(1) != _FIRST_BYTE:
                raise UsageError(f"{path} is not a JAX trace", remedy=REMEDY)
        data = path.read_bytes()
        parse = from_jaxlib("_profile_data", "jax.profiler", "ProfileData").from_serialized_xspace
        return parse(data), Programs(data)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}", remedy=REMEDY) from None
    except (RuntimeError, ValueError, IndexError, TypeError):
        raise UsageError(
            f"{path} is truncated, or is not a JAX trace",
            remedy=f"if it was copied, or its job was killed, get it again; else {REMEDY}",
        ) from None


class _Reader:
    def __init__(self, programs: Programs, rank: int) -> None:
        self._programs, self._rank = programs, rank
        self._work = cache(self._describe)

    def _describe(self, kernel: str, program: str, instruction: str, name: str) -> Work:
        in_graph = bool(_CUDA_GRAPH.fullmatch(instruction))
        try:
            if in_graph:  # `name` is then the graph's too
                instruction, name = self._programs.instruction_of(program, kernel) or "", ""
            operation = self._programs.operation(program, instruction)
        except (ValueError, IndexError, TypeError):  # the kernels' own names still tell much
            operation = None
        if operation is None or (name and not operation.name):
            operation = Operation(opcode=operation.opcode if operation else "", name=name)
        kind = kind_of(kernel, instruction, operation)
        return Work(kernel, program, instruction, operation, kind, in_graph)

    def _add(self, device: Device, event: Any, stats: dict[str, Any]) -> Kernel:
        module = stats.get("hlo_module")
        program = f"{module}({stats.get('program_id')})" if module else ""
        name = str(stats.get("name", "")).rstrip(":")
        work = self._work(event.name, program, str(stats.get("hlo_op", "")), name)
        kernel = Kernel(event.start_ns * _NANOSECOND, event.duration_ns * _NANOSECOND, work)
        opcode = work.operation.opcode or work.kernel.partition(".")[0]
        contains_others = opcode in _CONTAINERS and not device.name.startswith("GPU")
        (device.background if contains_others else device.kernels).append(kernel)
        return kernel

    def accelerator(self, plane: Any) -> Device:
        device = Device(self._rank, plane.name.removeprefix("/device:"))
        lines = list(plane.lines)
        # Viewers add lines that repeat the streams' events under other names. A TPU has only those.
        streams = [line for line in lines if line.name.startswith("Stream")]
        for line in streams or [line for line in lines if line.name == "XLA Ops"]:
            for event in line.events:
                self._add(device, event, dict(event.stats))
        return device

    def cpus(self, events: Iterator[Any]) -> list[Device]:
        devices: dict[int, Device] = {}
        begun: dict[Any, tuple[Device, Kernel]] = {}
        ended: dict[Any, float] = {}
        for event in events:
            stats = dict(reversed(list(event.stats)))  # of two with one name, the first counts
            if event.name.startswith("end: "):
                ended[stats.get("_c")] = event.start_ns * _NANOSECOND
            elif "hlo_op" in stats:
                number = int(stats.get("device_ordinal", 0))
                device = devices.setdefault(number, Device(self._rank, "CPU"))
                begun[stats.get("_p")] = device, self._add(device, event, stats)
        for link, (device, kernel) in begun.items():
            if link is not None and ended.get(link, 0) > kernel.start + kernel.seconds:
                device.background.append(kernel._replace(seconds=ended[link] - kernel.start))
        in_order = sorted(devices)  # the numbers are the job's, and have gaps between ranks
        return [replace(devices[number], name=f"CPU:{i}") for i, number in enumerate(in_order)]


def read(path: Path, rank: int) -> list[Device]:
    """Only the devices that ran something; CPU devices only where no other did."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # jaxlib's own
        profile, programs = _planes(path)
        reader, planes = _Reader(programs, rank), list(profile.planes)

        def host_events() -> Iterator[Any]:
            hosts = (plane for plane in planes if plane.name.startswith("/host:"))
            return (event for plane in hosts for line in plane.lines for event in line.events)

        devices = [reader.accelerator(p) for p in planes if p.name.startswith("/device:")]
        if not any(device.kernels for device in devices):
            devices = reader.cpus(host_events())
        compiling = sum(e.duration_ns for e in host_events() if _COMPILES.match(e.name))
    for device in devices:
        device.kernels.sort(key=lambda kernel: kernel.start)
        device.compile_seconds = compiling * _NANOSECOND
    return [device for device in devices if any(kernel.seconds for kernel in device.kernels)]
