"""A trace file in; the kernels of each of its devices out.

A trace has planes, a plane has lines, and a line has events. A GPU is a plane with a line for each
stream. CPU devices have no plane: their kernels are the host's events that name an `hlo_op`.
"""

import importlib
import re
import warnings
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxrig.trace import wire
from jaxrig.trace.programs import PROGRAMS, Operation, Programs, kind_of
from jaxrig.util import units
from jaxrig.util.errors import UsageError

Row = TypeVar("Row", bound=tuple[float, float, Any])


class Columns(Sequence[Row]):
    """A list of millions of rows, in a fraction of the memory that their tuples would take."""

    def __init__(self, row: Callable[[float, float, Any], Row]) -> None:
        self._row, self._first, self._second = row, array("d"), array("d")
        self._objects: list[Any] = []

    def append(self, row: Row) -> None:
        self._first.append(row[0])
        self._second.append(row[1])
        self._objects.append(row[2])

    def pop(self) -> Row:
        return self._row(self._first.pop(), self._second.pop(), self._objects.pop())

    def sort(self) -> None:
        """By the first number."""
        order = np.argsort(self._first, kind="stable")
        self._first = array("d", np.take(self._first, order).tobytes())
        self._second = array("d", np.take(self._second, order).tobytes())
        self._objects = [self._objects[index] for index in order]

    def __len__(self) -> int:
        return len(self._objects)

    def __iter__(self) -> Iterator[Row]:
        return map(self._row, self._first, self._second, self._objects)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        return self._row(self._first[index], self._second[index], self._objects[index])


MOST_BYTES = 2**31  # of one trace, and the most that a protobuf message can have
_NANOSECOND = 1e-9
_LINKS = 2**64  # a link may be stored with a sign or without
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
    kernels: Columns[Kernel] = field(default_factory=partial(Columns, Kernel))
    # Work that is open without an event of its own: a loop, or a matmul handed to CPU threads.
    background: Columns[Kernel] = field(default_factory=partial(Columns, Kernel))
    compile_seconds: float = 0.0  # of its process, within the trace


class _Begun:
    """Kernels that hand work to CPU threads. The event of that work's end has the same link."""

    def __init__(self) -> None:
        self.links, self.kernels = array("Q"), Columns(Kernel)

    def until_their_ends(self, links: Sequence[int], times: Sequence[float]) -> Iterator[Kernel]:
        """Those whose work outlasts their own event."""
        order = np.argsort(links)
        places = np.searchsorted(links, self.links, sorter=order)
        for kernel, link, place in zip(self.kernels, self.links, places, strict=True):
            if place < len(order) and links[order[place]] == link:
                seconds = times[order[place]] - kernel.start
                if seconds > kernel.seconds:
                    yield kernel._replace(seconds=seconds)


def from_jaxlib(module: str, public: str, name: str) -> Any:
    """The same object as JAX's public one, but without the seconds that importing JAX takes."""
    try:
        return getattr(importlib.import_module(f"jaxlib.{module}"), name)
    except (ImportError, AttributeError):
        return getattr(importlib.import_module(public), name)


def _content(path: Path) -> bytes:
    if path.stat().st_size > MOST_BYTES:
        raise UsageError(
            f"{path} has {units.size(path.stat().st_size)}, and the limit for a trace is "
            f"{units.size(MOST_BYTES)}",
            remedy="trace fewer steps",
        )
    with path.open("rb") as file:
        if file.read(1) != _FIRST_BYTE:
            raise UsageError(f"{path} is not a JAX trace", remedy=REMEDY)
    return path.read_bytes()


def _lines(plane: memoryview) -> Iterator[Any]:
    """A long line comes in several parts."""
    parse = from_jaxlib("_profile_data", "jax.profiler", "ProfileData").from_serialized_xspace
    for piece in wire.pieces(plane):
        profile = parse(piece)
        for parsed in profile.planes:
            yield from parsed.lines


class _Reader:
    def __init__(self, programs: Programs, rank: int) -> None:
        self._programs, self._rank = programs, rank
        self._works: dict[tuple[str, str, str, str], Work] = {}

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
        key = (event.name, program, str(stats.get("hlo_op", "")), name)
        if key not in self._works:
            self._works[key] = self._describe(*key)
        work = self._works[key]
        kernel = Kernel(event.start_ns * _NANOSECOND, event.duration_ns * _NANOSECOND, work)
        opcode = work.operation.opcode or work.kernel.partition(".")[0]
        contains_others = opcode in _CONTAINERS and not device.name.startswith("GPU")
        (device.background if contains_others else device.kernels).append(kernel)
        return kernel

    def accelerator(self, name: str, plane: memoryview) -> Device:
        """Viewers add lines that repeat the streams' events. A TPU has only those."""
        device = Device(self._rank, name.removeprefix("/device:"))
        for wanted in ("Stream", "XLA Ops"):
            for line in _lines(plane):
                if line.name.startswith(wanted):
                    for event in line.events:
                        self._add(device, event, dict(event.stats))
            if device.kernels:
                break
        return device

    def cpus(self, events: Iterator[Any]) -> list[Device]:
        devices: dict[int, Device] = {}
        begun: defaultdict[int, _Begun] = defaultdict(_Begun)
        end_links, end_times = array("Q"), array("d")
        for event in events:
            stats = dict(reversed(list(event.stats)))  # of two with one name, the first counts
            if event.name.startswith("end: ") and "_c" in stats:
                end_links.append(stats["_c"] % _LINKS)
                end_times.append(event.start_ns * _NANOSECOND)
            elif "hlo_op" in stats and not event.name.startswith("end: "):
                number = int(stats.get("device_ordinal", 0))
                if number not in devices:
                    devices[number] = Device(self._rank, "CPU")
                kernel = self._add(devices[number], event, stats)
                if "_p" in stats:
                    begun[number].links.append(stats["_p"] % _LINKS)
                    begun[number].kernels.append(kernel)
        for number, own in begun.items():
            for kernel in own.until_their_ends(end_links, end_times):
                devices[number].background.append(kernel)
        in_order = sorted(devices)  # the numbers are the job's, and have gaps between ranks
        return [replace(devices[number], name=f"CPU:{i}") for i, number in enumerate(in_order)]


def _devices(data: bytes, rank: int) -> list[Device]:
    planes = wire.planes(data)
    reader = _Reader(Programs(planes), rank)

    def host_events() -> Iterator[Any]:
        hosts = (plane for name, plane in planes if name.startswith("/host:") and name != PROGRAMS)
        return (event for plane in hosts for line in _lines(plane) for event in line.events)

    devices = [
        reader.accelerator(name, plane) for name, plane in planes if name.startswith("/device:")
    ]
    if not any(device.kernels for device in devices):
        devices = reader.cpus(host_events())
    compiling = sum(event.duration_ns for event in host_events() if _COMPILES.match(event.name))
    for device in devices:
        device.kernels.sort()
        device.background.sort()
        device.compile_seconds = compiling * _NANOSECOND
    return devices


def read(path: Path, rank: int) -> list[Device]:
    """Only the devices that ran something; CPU devices only where no other did."""
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # jaxlib's own
            devices = _devices(_content(path), rank)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}", remedy=REMEDY) from None
    except (RuntimeError, ValueError, IndexError, TypeError):
        raise UsageError(
            f"{path} is truncated, or is not a JAX trace",
            remedy=f"if it was copied, or its job was killed, get it again; else {REMEDY}",
        ) from None
    return [device for device in devices if any(kernel.seconds for kernel in device.kernels)]
