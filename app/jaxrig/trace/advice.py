"""What a trace suggests. Each rule says nothing unless a fair part of the time is at stake."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from jaxrig.report.advice import Advice
from jaxrig.trace.programs import is_fused_attention
from jaxrig.trace.reader import Work
from jaxrig.trace.remedies import OF_ANY_TRACE, Remedies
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
        reason = "its device waits for its host"
        remedy = "see what only this rank does (logging, saving, slower data), and check its cores"
    else:
        reason = "its kernels take longer"
        remedy = "give all ranks equal work; check its GPU for throttling and for other processes"
    yield Advice(
        kind="slow_rank",
        evidence=f"rank {slow.device.rank} ({slow.device.name}) takes {units.seconds(behind)} more "
        f"than the others outside collectives, of {units.seconds(slow.period)}: {reason}",
        remedy=remedy,
    )


def _has_graphs(timings: Sequence[Timing]) -> bool:
    return any(kernel.work.in_graph for timing in timings for kernel in timing.device.kernels)


def _graphs(timings: Sequence[Timing]) -> Iterator[Advice]:
    if _has_graphs(timings):
        yield Advice(
            kind=CUDA_GRAPHS,
            evidence="kernels ran inside CUDA graphs, which the trace names (command_buffer) in "
            "place of their operations: sources and kinds may be missing, and there is no profile "
            "for PGLE",
            remedy="trace without graphs: jaxrig run profile=true does, unless a flag turns them "
            "on; elsewhere, add --xla_gpu_enable_command_buffer= to XLA_FLAGS",
        )


def _idle(timings: Sequence[Timing]) -> Iterator[Advice]:
    """Of a typical device, since one that is idle alone is a slow rank."""
    stalled = statistics.median_low(timing.stalled for timing in timings)
    brief = statistics.median_low(timing.share("idle") - timing.stalled for timing in timings)
    compiling = max(timing.device.compile_seconds for timing in timings)
    if compiling > _NOTABLE * (timings[0].end - timings[0].start):
        yield Advice(
            kind="compiles",
            evidence=f"XLA compiled for {units.seconds(compiling)} during the trace",
            remedy="trace after the first step. If later steps compile, pad batches to one shape; "
            "++env.JAX_EXPLAIN_CACHE_MISSES=true names the cause",
        )
    elif stalled >= _LARGE:
        yield Advice(
            kind="input_stall",
            evidence=f"the devices are idle for {units.percent(stalled)} of the time in long gaps, "
            "waiting for the host to bring input or launch the next step",
            remedy="prefetch batches in a thread, and read the loss only every few steps",
        )
    if brief >= _LARGE and timings[0].device.name.startswith("GPU"):
        remedy = "jit the whole step, and raise the batch"
        if not _has_graphs(timings):
            remedy += (
                ". XLA's default CUDA graphs shorten such gaps, and this trace has none: time a "
                "run without profile=true, and with xla_gpu_enable_command_buffer unset"
            )
        yield Advice(
            kind="launch_bound",
            evidence=f"the GPUs are idle for {units.percent(brief)} of the time in short gaps",
            remedy=remedy,
        )


def _kernels(timings: Sequence[Timing], remedies: Remedies) -> Iterator[Advice]:
    seconds: defaultdict[Work, float] = defaultdict(float)
    for timing in timings:
        for kernel in timing.device.kernels:
            seconds[kernel.work] += kernel.seconds
    total = sum(seconds.values())

    def share(matches: Callable[[Work], bool]) -> float:
        return sum(spent for work, spent in seconds.items() if matches(work)) / total

    def is_unfused(work: Work) -> bool:
        return work.kind == "attention" and not is_fused_attention(work.kernel, work.instruction)

    if (fp32 := share(lambda work: work.kind == "matmul" and work.operation.fp32)) >= _LARGE:
        yield Advice(
            kind="fp32_matmuls",
            evidence=f"matmuls in fp32 take {units.percent(fp32)} of the kernels' time",
            remedy=remedies.fp32_matmuls,
        )
    if (unfused := share(is_unfused)) >= _NOTABLE:
        yield Advice(
            kind="attention_scores",
            evidence=f"attention that keeps its scores in memory takes {units.percent(unfused)} of "
            "the kernels' time",
            remedy=remedies.attention_scores,
        )
    if (copies := share(lambda work: work.kernel in ("MemcpyH2D", "MemcpyD2H"))) >= _LARGE:
        yield Advice(
            kind="host_copies",
            evidence=f"host copies take {units.percent(copies)} of the kernels' time",
            remedy="keep state on the GPU, and send batches ahead, in a small dtype",
        )


def _communication(timings: Sequence[Timing]) -> Iterator[Advice]:
    exposed = min(timing.share("communication") for timing in timings)  # of one that never waits
    if exposed >= _NOTABLE:
        yield Advice(
            kind="exposed_collectives",
            evidence=f"collectives with no computation beside them take {units.percent(exposed)} "
            "of the time, even on the rank that waits least",
            remedy="compare: jaxrig bench xla=auto,pipelined,pgle; or raise the batch per GPU",
        )


def advise(timings: Sequence[Timing], remedies: Remedies = OF_ANY_TRACE) -> list[Advice]:
    """On CPU, kernels and collectives are not the GPU's, so only the host's faults are named."""
    advice = [*_slow_rank(timings), *_idle(timings)]
    if timings[0].device.name.startswith("GPU"):
        advice += [*_communication(timings), *_kernels(timings, remedies), *_graphs(timings)]
    return advice
