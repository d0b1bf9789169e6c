"""Where one device's time went.

Streams run side by side, so durations do not add up to the time that passed. Each moment is given
to one kind instead: the first of KINDS that is running. Communication so counts only where no
computation hides it.
"""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from jaxrig.trace.reader import Columns, Device, Kernel

KINDS = ("matmul", "attention", "other", "communication", "idle")
_BUSY = KINDS[:-1]
_LONG_GAP = 0.05  # of a step: more than the pause between two kernels

Span = tuple[float, float, str]  # start, end and kind


@dataclass(frozen=True)
class Timing:
    device: Device
    start: float
    end: float
    steps: int | None  # whole ones between start and end
    spans: Sequence[Span]

    @property
    def period(self) -> float:
        """Of a step, or of the whole where no step can be told."""
        return (self.end - self.start) / (self.steps or 1)

    def share(self, kind: str, longer_than: float = 0.0) -> float:
        spent = (end - start for start, end, its in self.spans if its == kind)
        return sum(seconds for seconds in spent if seconds > longer_than) / (self.end - self.start)

    @property
    def stalled(self) -> float:
        """The share of the long idle gaps."""
        return self.share("idle", longer_than=_LONG_GAP * self.period)

    @property
    def own_seconds(self) -> float:
        """A step without the collectives, in which the faster ranks wait for the slowest."""
        return self.period * (1 - self.share("communication"))


def main_program(device: Device) -> str:
    seconds: dict[str, float] = {}
    for kernel in device.kernels:
        if kernel.work.program:
            seconds[kernel.work.program] = seconds.get(kernel.work.program, 0) + kernel.seconds
    return max(seconds, key=seconds.__getitem__, default="")


def _step_starts(device: Device) -> list[float]:
    """The main program's rarest kernel is outside its loops, so it runs once a step."""
    program = main_program(device)
    calls = Counter(k.work for k in device.kernels if program and k.work.program == program)
    if not calls:
        return []
    marker = min(calls, key=calls.__getitem__)  # the earliest of the rarest
    return [kernel.start for kernel in device.kernels if kernel.work is marker]


def _changes(kernels: Iterable[Kernel], offset: int) -> Iterator[tuple[float, int, int]]:
    """When one more of a priority runs, or one fewer, in order. The kernels come by their start."""
    ends: list[tuple[float, int, int]] = []
    for kernel in kernels:
        while ends and ends[0][0] <= kernel.start:
            yield heapq.heappop(ends)
        place = offset + _BUSY.index(kernel.work.kind)
        yield kernel.start, place, 1
        heapq.heappush(ends, (kernel.start + kernel.seconds, place, -1))
    yield from sorted(ends)


def _spans(device: Device, start: float, end: float) -> Sequence[Span]:
    # A place in this list is a priority: background work counts only where no kernel runs.
    kinds = (*_BUSY, *_BUSY, "idle")
    changes = heapq.merge(
        _changes(device.kernels, 0),
        _changes(device.background, len(_BUSY)),
        [(end, len(kinds) - 1, 0)],
    )
    running = [0] * (len(kinds) - 1) + [1]
    spans: Columns[Span] = Columns(lambda *span: span)
    now = start
    for moment, place, change in changes:
        if (until := min(moment, end)) > now:
            kind = next(itertools.compress(kinds, running))
            since = spans.pop()[0] if spans and spans[-1][2] == kind else now
            spans.append((since, until, kind))
            now = until
        running[place] += change
    return spans


def measure(device: Device, skip_first_step: bool) -> Timing:
    """From one step's start to another's, so that each step counts with the pause after it."""
    starts = _step_starts(device)
    if skip_first_step and len(starts) > 2:
        starts = starts[1:]
    if starts and starts[-1] > starts[0]:
        start, end, steps = starts[0], starts[-1], len(starts) - 1
    else:
        start, steps = device.kernels[0].start, None
        end = max(kernel.start + kernel.seconds for kernel in device.kernels)
    return Timing(device, start, end, steps, _spans(device, start, end))
