"""What a schedule tells: the facts that `read` counts, and the times that `estimate` replays.

The replay has a compute stream and a communication stream. Kernels run one after another.
A collective begins when it is issued and the link is free, slows the kernels that run beside it,
and holds up the compute stream at its `Done`. `rates` says how long each takes alone.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from jaxrig.hardware.catalog import GpuModel
from jaxrig.plan import rates
from jaxrig.plan.operations import Done, Kernel, Loop, Operation, Start, has_matmul, walk
from jaxrig.plan.rates import Ceilings, Rates, precision_of
from jaxrig.plan.result import Collective, Estimate, KernelTime, Reading, Span, Timeline

_SET_UP_SHARE = 0.01  # of the matmuls' FLOPs
# The ends of the range, as factors on the time of (kernels, collectives). Networks differ more
# from one cluster to the next than GPUs do.
_FAST_END, _SLOW_END = (0.9, 0.8), (1.1, 1.5)
_REPLAYED_TRIPS = 3  # by then a loop has settled, and the rest repeat the last one
_MOST_KERNELS = 20


def _overlapped(start: Start, following: Sequence[Operation]) -> bool:
    """Whether a matmul is issued between its start and its done."""
    if start.synchronous:
        return False
    for operation in following:
        if operation == Done(start.name):
            return False
        if has_matmul(operation):
            return True
    return False


def _collectives(
    operations: Sequence[Operation], times: int = 1, in_loop: bool = False
) -> Iterator[Collective]:
    for index, operation in enumerate(operations):
        if isinstance(operation, Loop):
            yield from _collectives(operation.body, times * operation.counted_trips, True)
        elif isinstance(operation, Start):
            yield {
                "kind": operation.kind,
                "dtype": operation.dtype,
                "bytes": operation.bytes,
                "devices": len(operation.group),
                "times": times,
                "in_loop": in_loop,
                "prefetched": operation.prefetched,
                "overlapped": _overlapped(operation, operations[index + 1 :]),
            }


def _set_up_solvers(operations: Sequence[Operation]) -> list[Kernel]:
    """Small factorizations ahead of the first loop of matmuls, such as an orthogonal initializer's.

    A script that jits its whole training has them once in many updates. An optimizer's come after
    the matmuls, or with them in the loop, and may take longer than all the rest.
    """
    solvers: list[Kernel] = []
    for operation in operations:
        if isinstance(operation, Loop) and has_matmul(operation):
            flops = sum(k.flops * n for k, n in walk(operations) if isinstance(k, Kernel))
            is_small = sum(each.solver_flops for each in solvers) <= _SET_UP_SHARE * flops
            return solvers if is_small else []
        if isinstance(operation, Kernel) and operation.solver_flops:
            solvers.append(operation)
    return []


def uncounted(operations: Sequence[Operation]) -> list[str]:
    """The work that may take any time: with some of it, an estimate is only a lower bound."""
    found, set_up = set(), set(map(id, _set_up_solvers(operations)))
    for operation, _ in walk(operations):
        if isinstance(operation, Kernel) and operation.opaque and id(operation) not in set_up:
            found.add(operation.label)
        elif isinstance(operation, Loop) and operation.trips is None and has_matmul(operation):
            found.add("a loop of unknown length")
    return sorted(found)


def read(operations: Sequence[Operation]) -> Reading:
    matmuls: Counter[str] = Counter()
    flops: Counter[str] = Counter()
    attention = None
    unknown = uncounted(operations)
    caveats = {
        f"the FLOPs of {name} cannot be counted, so the step's time has only a lower bound"
        for name in unknown
    }
    if solvers := sorted({kernel.label for kernel in _set_up_solvers(operations)}):
        caveats.add(
            f"the estimate leaves out the arithmetic of {', '.join(solvers)}: small "
            "factorizations that run once, ahead of the step's loop"
        )
    for operation, times in walk(operations):
        if isinstance(operation, Loop) and operation.trips is None:
            caveats.add("a loop of unknown length is counted once")
        elif isinstance(operation, Kernel) and operation.flops:
            flops[precision_of(operation.dtype)] += times * operation.flops
            if operation.attention:
                attention = "cudnn"
            elif operation.backend:
                matmuls[operation.backend] += times
    return {
        "matmul_flops": flops.total(),
        "matmul_flops_by_precision": dict(flops),
        "matmuls": dict(matmuls),
        "attention": attention,
        "collectives": list(_collectives(operations)),
        "uncounted": unknown,
        "caveats": sorted(caveats),
    }


def _kind(kernel: Kernel) -> str:
    if kernel.attention:
        return "attention"
    return "matmul" if kernel.flops else "other"


@dataclass
class _Replay:
    rates: Rates
    kernel_factor: float = 1.0
    collective_factor: float = 1.0
    now: float = 0.0  # on the compute stream
    # Seconds by kind of kernel, of waiting for `communication`, and `slowed` (part of the kinds').
    spent: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    # When each direction of the link falls free. Only a `recv` uses the inward one alone.
    free: dict[str, float] = field(default_factory=dict)
    ends: dict[str, float] = field(default_factory=dict)  # of the collectives, by name
    spans: list[Span] = field(default_factory=list)
    layers: list[Timeline] = field(default_factory=list)

    def run(self, operations: Sequence[Operation]) -> None:
        for operation in operations:
            if isinstance(operation, Kernel):
                self._kernel(operation)
            elif isinstance(operation, Start):
                self._collective(operation)
            elif isinstance(operation, Done):
                self._wait(self.ends.get(operation.start, 0))
            else:
                self._loop(operation)

    def _span(self, kind: str, label: str, start: float, end: float) -> None:
        self.spans.append({"kind": kind, "label": label, "start": start, "end": end})

    def _kernel(self, kernel: Kernel) -> None:
        alone = self.kernel_factor * self.rates.kernel_seconds(kernel)
        link_busy = max(0.0, max(self.free.values(), default=0.0) - self.now)
        done_beside = min(alone, link_busy / rates.BESIDE_COLLECTIVE)
        slowed = done_beside * (rates.BESIDE_COLLECTIVE - 1)
        kind, end = _kind(kernel), self.now + alone + slowed
        self.spent[kind] += alone + slowed
        self.spent["slowed"] += slowed
        self._span("memory" if kind == "other" else kind, kernel.label, self.now, end)
        self.now = end

    def _collective(self, start: Start) -> None:
        direction = "in" if start.kind == "recv" else "out"
        begin = max(self.now, self.free.get(direction, 0))
        end = begin + self.collective_factor * self.rates.collective_seconds(start)
        self.free[direction] = self.ends[start.name] = end
        self._span("communication", f"{start.kind} {start.dtype}", begin, end)
        if start.synchronous:
            self._wait(end)

    def _wait(self, until: float) -> None:
        if until > self.now:
            self._span("wait", "waits for communication", self.now, until)
            self.spent["communication"] += until - self.now
            self.now = until

    def _loop(self, loop: Loop) -> None:
        trips = loop.counted_trips
        replayed = min(trips, _REPLAYED_TRIPS)
        if not replayed:
            return
        known = len(self.layers)
        for _ in range(replayed):
            began, before, first_span = self.now, dict(self.spent), len(self.spans)
            del self.layers[known:]
            self.run(loop.body)
        if has_matmul(loop) and len(self.layers) == known:  # the innermost such loop
            title = f"loop {known + 1}, one of {trips} iterations"
            self.layers.append(self.timeline(title, first_span, began, self.now))
        skipped = trips - replayed
        for kind, seconds in self.spent.items():
            self.spent[kind] += skipped * (seconds - before.get(kind, 0.0))
        rest = skipped * (self.now - began)
        # What the last trip put on the link moves with it; a collective from before the loop stays.
        for span in self.spans[first_span:]:
            for direction, end in self.free.items():
                if span["kind"] == "communication" and span["end"] == end:
                    self.free[direction] = end + rest
        self.now += rest

    def timeline(self, title: str, first_span: int, began: float, ended: float) -> Timeline:
        spans: list[Span] = []
        for span in self.spans[first_span:]:
            if span["end"] > began and span["start"] < ended:
                start, end = max(span["start"], began), min(span["end"], ended)
                spans.append({**span, "start": start - began, "end": end - began})
        return {"title": title, "seconds": ended - began, "spans": spans}

    def unrolled_layers(self) -> list[Timeline]:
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


def kernel_times(operations: Sequence[Operation], speeds: Rates) -> list[KernelTime]:
    """Like kernels share a row, and the longest comes first. Each is timed as if it ran alone."""
    rows: dict[tuple[str, str, str, str | None], KernelTime] = {}
    for kernel, times in walk(operations):
        if isinstance(kernel, Kernel):
            row = rows.setdefault(
                (kernel.label, _kind(kernel), kernel.shape, kernel.source),
                {
                    "label": kernel.label,
                    "kind": _kind(kernel),
                    "shape": kernel.shape,
                    "source": kernel.source,
                    "times": 0,
                    "seconds": 0.0,
                },
            )
            row["times"] += times
            row["seconds"] += times * speeds.kernel_seconds(kernel)
    return sorted(rows.values(), key=lambda row: -row["seconds"])


def estimate(
    operations: Sequence[Operation], gpu: GpuModel, per_host: int, ceilings: Ceilings | None = None
) -> Estimate:
    """`timelines` has one layer in each direction, or the whole step where none can be told."""
    speeds = Rates(gpu, per_host, ceilings)
    replay, fast, slow = _Replay(speeds), _Replay(speeds, *_FAST_END), _Replay(speeds, *_SLOW_END)
    for each in (replay, fast, slow):
        each.run(operations)
    counted = not uncounted(operations)
    layers = replay.layers or replay.unrolled_layers()
    kinds = ("matmul", "attention", "other", "communication")
    return {
        "step_seconds": replay.now if counted else None,
        "step_seconds_range": (fast.now, slow.now if counted else None),
        "exposed_comm_seconds": replay.spent["communication"],
        "time_seconds": {kind: replay.spent[kind] for kind in kinds},
        "slowed_seconds": replay.spent["slowed"],
        "kernels": kernel_times(operations, speeds)[:_MOST_KERNELS],
        "timelines": layers or [replay.timeline("whole step", 0, 0.0, replay.now)],
    }
