"""The faults that a trace shows, where a fair part of the time is at stake. See `advice.py`."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from jaxrig.advice import REMEDIES, Advice, Subject, advise
from jaxrig.trace.programs import is_fused_attention
from jaxrig.trace.reader import Work
from jaxrig.trace.timing import Timing
from jaxrig.util import units

_LARGE = 0.2  # of a step. Idle time and the ranks' differences are noisy, so they must reach this
_NOTABLE = 0.1
_LEAST_SECONDS = 0.002  # a shorter difference between ranks may be the host's scheduler
CUDA_GRAPHS = "cuda_graphs"


def slowest(timings: Sequence[Timing]) -> Timing:
    return max(timings, key=lambda timing: timing.own_seconds)


def _slow_rank(timings: Sequence[Timing]) -> Iterator[Advice]:
    slow = slowest(timings)
    others = [timing for timing in timings if timing is not slow]
    if not others:
        return
    behind = slow.own_seconds - statistics.median(timing.own_seconds for timing in others)
    if behind < max(_LARGE * slow.period, _LEAST_SECONDS):
        return
    one_process = all(timing.device.rank == slow.device.rank for timing in others)
    if one_process and not any(timing.share("communication") for timing in others):
        return  # nothing waits for it
    usual_idle = statistics.median(timing.share("idle") * timing.period for timing in others)
    if slow.share("idle") * slow.period - usual_idle > behind / 2:
        fault, reason = "slow_rank:host", "its device waits for its host"
    else:
        fault, reason = "slow_rank", "its kernels take longer"
    yield advise(
        fault,
        f"rank {slow.device.rank} ({slow.device.name}) takes {units.seconds(behind)} more "
        f"than the others outside collectives, of {units.seconds(slow.period)}: {reason}",
    )


def _has_graphs(timings: Sequence[Timing]) -> bool:
    return any(kernel.work.in_graph for timing in timings for kernel in timing.device.kernels)


def _graphs(timings: Sequence[Timing]) -> Iterator[Advice]:
    if _has_graphs(timings):
        yield advise(
            CUDA_GRAPHS,
            "kernels ran inside CUDA graphs, which the trace names (command_buffer) in "
            "place of their operations: sources and kinds may be missing, and there is no profile "
            "for PGLE",
        )


def _idle(timings: Sequence[Timing]) -> Iterator[Advice]:
    """Of a typical device, since one that is idle alone is a slow rank."""
    stalled = statistics.median_low(timing.stalled for timing in timings)
    brief = statistics.median_low(timing.share("idle") - timing.stalled for timing in timings)
    compiling = max(timing.device.compile_seconds for timing in timings)
    if compiling > _NOTABLE * (timings[0].end - timings[0].start):
        yield advise("compiles", f"XLA compiled for {units.seconds(compiling)} during the trace")
    elif stalled >= _LARGE:
        yield advise(
            "input_stall",
            f"the devices are idle for {units.percent(stalled)} of the time in long gaps, "
            "waiting for the host to bring input or launch the next step",
        )
    if brief >= _LARGE and timings[0].device.name.startswith("GPU"):
        remedy = REMEDIES["launch_bound"]
        if not _has_graphs(timings):
            remedy += f". {REMEDIES['launch_bound:no_graphs']}"
        yield advise(
            "launch_bound",
            f"the GPUs are idle for {units.percent(brief)} of the time in short gaps",
            remedy,
        )


def _kernels(timings: Sequence[Timing], subject: Subject) -> Iterator[Advice]:
    seconds: defaultdict[Work, float] = defaultdict(float)
    for timing in timings:
        for kernel in timing.device.kernels:
            seconds[kernel.work] += kernel.seconds
    total = sum(seconds.values())

    def share(matches: Callable[[Work], bool]) -> float:
        return sum(spent for work, spent in seconds.items() if matches(work)) / total

    def of_kernels(part: float) -> str:
        return f"{units.percent(part)} of the kernels' time"

    def is_unfused(work: Work) -> bool:
        return work.kind == "attention" and not is_fused_attention(work.kernel, work.instruction)

    if (fp32 := share(lambda work: work.kind == "matmul" and work.operation.fp32)) >= _LARGE:
        yield subject.fp32_matmuls(f"matmuls in fp32 take {of_kernels(fp32)}")
    if (unfused := share(is_unfused)) >= _NOTABLE:
        evidence = f"attention that keeps its scores in memory takes {of_kernels(unfused)}"
        yield subject.attention_scores(evidence, even=False)  # a trace does not tell its lengths
    if (copies := share(lambda work: work.kernel in ("MemcpyH2D", "MemcpyD2H"))) >= _LARGE:
        yield advise("host_copies", f"host copies take {of_kernels(copies)}")


def _communication(timings: Sequence[Timing]) -> Iterator[Advice]:
    exposed = min(timing.share("communication") for timing in timings)  # of one that never waits
    if exposed >= _NOTABLE:
        yield advise(
            "exposed_collectives",
            f"collectives with no computation beside them take {units.percent(exposed)} "
            "of the time, even on the rank that waits least",
        )


def of_trace(timings: Sequence[Timing], subject: Subject) -> list[Advice]:
    """On CPU, kernels and collectives are not the GPU's, so only the host's faults are named."""
    advice = [*_slow_rank(timings), *_idle(timings)]
    if timings[0].device.name.startswith("GPU"):
        advice += [*_communication(timings), *_kernels(timings, subject), *_graphs(timings)]
    return advice
