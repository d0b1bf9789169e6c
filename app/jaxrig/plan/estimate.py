"""Estimate a step by replaying its schedule on a compute and a communication stream.

The constants are shares of the data sheet's figures. docs/plan.md gives the basis of each; none is
fitted to a published step time.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxrig.hardware.catalog import GpuModel
from jaxrig.plan.operations import Done, Kernel, Loop, Operation, Start, has_matmul

MATMUL_EFFICIENCY = 0.75
ATTENTION_EFFICIENCY = 0.55
MEMORY_EFFICIENCY = 0.85
LINK_EFFICIENCY = 0.8
KERNEL_SECONDS = 3e-6
COLLECTIVE_SECONDS = 10e-6
HOP_SECONDS = 1e-6  # for each further device in a ring
_REPLAYED_TRIPS = 3  # by then a loop has settled, and the rest repeat the last one


def kernel_seconds(kernel: Kernel, gpu: GpuModel) -> float:
    half = kernel.dtype in ("bf16", "f16") or kernel.dtype.startswith("f8")
    peak = 1e12 * ((half and gpu.bf16_tflops) or gpu.fp32_tflops)
    efficiency = ATTENTION_EFFICIENCY if kernel.attention else MATMUL_EFFICIENCY
    arithmetic = kernel.flops / (peak * efficiency)
    memory = kernel.bytes / (gpu.memory_bytes_per_second * MEMORY_EFFICIENCY)
    return KERNEL_SECONDS + max(arithmetic, memory)


def collective_seconds(start: Start, gpu: GpuModel, per_host: int) -> float:
    """A ring, at the speed of its slowest link. Each GPU of a host brings its own network card."""
    devices = len(start.group)
    on_hosts = Counter(device // per_host for device in start.group)
    bandwidth = gpu.link_bytes_per_second
    if len(on_hosts) > 1:
        bandwidth = min(bandwidth, min(on_hosts.values()) * gpu.network_bytes_per_second)
    passes = 2 if start.kind == "all-reduce" else 1
    whole = start.kind in ("send", "recv", "collective-permute", "collective-broadcast")
    traffic = passes * start.bytes * (1 if whole else (devices - 1) / devices)
    latency = COLLECTIVE_SECONDS + passes * (devices - 1) * HOP_SECONDS
    return latency + traffic / (bandwidth * LINK_EFFICIENCY)


@dataclass
class _Replay:
    gpu: GpuModel
    per_host: int
    now: float = 0.0  # on the compute stream
    waited: float = 0.0
    free: dict[bool, float] = field(default_factory=dict)  # links are duplex: receiving, or not
    ends: dict[str, float] = field(default_factory=dict)
    spans: list[dict[str, Any]] = field(default_factory=list)
    layers: list[dict[str, Any]] = field(default_factory=list)

    def _span(self, kind: str, label: str, start: float, end: float) -> None:
        self.spans.append({"kind": kind, "label": label, "start": start, "end": end})

    def _wait(self, until: float) -> None:
        if until > self.now:
            self._span("wait", "waits for communication", self.now, until)
            self.waited, self.now = self.waited + until - self.now, until

    def run(self, operations: Sequence[Operation]) -> None:
        for operation in operations:
            if isinstance(operation, Kernel):
                end = self.now + kernel_seconds(operation, self.gpu)
                kind = (
                    "attention"
                    if operation.attention
                    else "matmul"
                    if operation.flops
                    else "memory"
                )
                self._span(kind, operation.label, self.now, end)
                self.now = end
            elif isinstance(operation, Start):
                lane = operation.kind == "recv"
                begin = max(self.now, self.free.get(lane, 0))
                end = begin + collective_seconds(operation, self.gpu, self.per_host)
                self.free[lane] = self.ends[operation.name] = end
                self._span("communication", f"{operation.kind} {operation.dtype}", begin, end)
                if operation.synchronous:
                    self._wait(end)
            elif isinstance(operation, Done):
                self._wait(self.ends.get(operation.start, 0))
            else:
                self._loop(operation)

    def _loop(self, loop: Loop) -> None:
        trips = 1 if loop.trips is None else loop.trips
        known = len(self.layers)
        for trip in range(min(trips, _REPLAYED_TRIPS)):
            began, waited, first = self.now, self.waited, len(self.spans)
            del self.layers[known:]
            self.run(loop.body)
            if trip + 1 == min(trips, _REPLAYED_TRIPS):
                if has_matmul(loop) and len(self.layers) == known:  # the innermost such loop
                    title = f"loop {known + 1}, one of {trips} iterations"
                    self.layers.append(self.timeline(title, first, began, self.now))
                rest = (trips - trip - 1) * (self.now - began)
                self.waited += (trips - trip - 1) * (self.waited - waited)
                self.free = {k: end + rest * (end > began) for k, end in self.free.items()}
                self.now += rest

    def timeline(self, title: str, first: int, began: float, ended: float) -> dict[str, Any]:
        spans = [
            span
            | {"start": max(span["start"], began) - began, "end": min(span["end"], ended) - began}
            for span in self.spans[first:]
            if span["end"] > began and span["start"] < ended
        ]
        return {"title": title, "seconds": ended - began, "spans": spans}

    def unrolled_layers(self) -> list[dict[str, Any]]:
        """With no loop to mark a layer, it runs from one attention kernel to the next."""
        marks = [span["start"] for span in self.spans if span["kind"] == "attention"]
        if len(marks) < 4:
            return []
        middles = {"forward": len(marks) // 4, "backward": 3 * len(marks) // 4}
        lines = [
            self.timeline(f"a middle layer, {name}", 0, marks[index - 1], marks[index])
            for name, index in middles.items()
        ]
        # XLA may leave the weights' gradients, and their reduction, until after the last layer.
        rest, length = self.now - marks[-1], lines[-1]["seconds"]
        if rest > 2 * length:
            title, began = f"part of the step's last {rest / self.now:.0%}", self.now - rest / 2
            lines.append(self.timeline(title, 0, began, began + length))
        return lines


def estimate(operations: Sequence[Operation], gpu: GpuModel, per_host: int) -> dict[str, Any]:
    """`timelines` has one layer in each direction, or the whole step where none can be told."""
    replay = _Replay(gpu, per_host)
    replay.run(operations)
    layers = replay.layers or replay.unrolled_layers()
    return {
        "step_seconds": replay.now,
        "exposed_comm_seconds": replay.waited,
        "timelines": layers or [replay.timeline("whole step", 0, 0.0, replay.now)],
    }
