"""The faults of a compiled step, each with its evidence. `advice.py` has their remedies.

Each check speaks only when its fault takes a good share of the step's time or memory, so a sound
program gets no advice.
"""

import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jaxrig.advice import REMEDIES, Advice, Subject, advise
from jaxrig.config.schema import Config
from jaxrig.hardware import cudnn
from jaxrig.plan import memory
from jaxrig.plan.hlo import Array, Module
from jaxrig.plan.operations import Kernel, Loop, Operation, Start, has_matmul, walk
from jaxrig.plan.rates import KERNEL_SECONDS, Rates, precision_of
from jaxrig.plan.result import Estimate, Plan
from jaxrig.plan.traced import Work
from jaxrig.util import units

MIB = 2**20
_LARGE_MATMUL_FLOPS = 1e9
_FP32_SHARE = 0.15  # of the kernels' time
_WIDEST_HEAD, _SHORTEST_SEQUENCE, _LARGE_SCORES_BYTES = 256, 256, 16 * MIB
_UNDONATED_SHARE, _UNDONATED_BYTES = 0.05, 16 * MIB  # of the peak, and at least
_REPEATED = 1.5  # executed FLOPs over those asked for. XLA's own recomputing stays below this.
_EXPOSED_SHARE, _EXPOSED_SECONDS = 0.10, 1e-4  # of the step, and at least
_SMALL_COLLECTIVE_BYTES, _MANY_COLLECTIVES = 4 * MIB, 16
_LAUNCH_SHARE, _MANY_LAUNCHES = 0.5, 32  # of the step, and at least
_HOST_SHARE, _HOST_SECONDS = 0.5, 1e-3  # of the step, and at least
_CUBLAS_MULTIPLE = 8


@dataclass(frozen=True, kw_only=True)
class Evidence:
    module: Module
    schedule: Sequence[Operation]
    rates: Rates
    times: Estimate
    work: Work
    devices: int  # that the step runs on
    peak_bytes: int
    config: Config | None  # None for a script, which the config does not steer
    built_in: bool
    subject: Subject

    def kernels(self) -> list[tuple[Kernel, int]]:
        return [(each, times) for each, times in walk(self.schedule) if isinstance(each, Kernel)]

    def collectives(self) -> list[tuple[Start, int]]:
        return [(each, times) for each, times in walk(self.schedule) if isinstance(each, Start)]


def _place(kernel: Kernel) -> str:
    return f"{kernel.shape} at {kernel.source}" if kernel.source else kernel.shape


def _fp32_matmuls(evidence: Evidence) -> Iterator[Advice]:
    rates, kernels = evidence.rates, evidence.kernels()
    large = [(k, n) for k, n in kernels if k.dtype == "f32" and k.flops >= _LARGE_MATMUL_FLOPS]
    if not large or not rates.gpu.peak_tflops("bf16"):
        return
    share = sum(n * rates.kernel_seconds(k) for k, n in large) / sum(
        n * rates.kernel_seconds(k) for k, n in kernels
    )
    if share < _FP32_SHARE:
        return
    largest = max((kernel for kernel, _ in large), key=lambda kernel: kernel.flops)
    yield evidence.subject.fp32_matmuls(
        f"{sum(n for _, n in large)} large matmuls in fp32 take an estimated {share:.0%} of the "
        f"kernels' time; the largest makes {_place(largest)}"
    )


def _lost_kernels(evidence: Evidence) -> Iterator[Advice]:
    """XLA makes an FP8 matmul only of one exact pattern, and of anything else a slower one."""
    config, kernels = evidence.config, evidence.kernels()
    if config is None or not evidence.built_in:
        return
    wide = [
        (kernel, times)
        for kernel, times in kernels
        if kernel.backend
        and str(kernel.source).startswith("fp8.py:")
        and precision_of(kernel.dtype) != "fp8"
    ]
    if wide:
        yield advise(
            "fp8_lost",
            f"{sum(times for _, times in wide)} matmuls a step should be FP8, and "
            f"compiled to {wide[0][0].dtype}; the first makes {wide[0][0].shape}",
        )
    fused = {kernel.backward for kernel, _ in kernels if kernel.attention}
    if config.model.attention == "cudnn" and fused != {False, True}:
        yield advise(
            "cudnn_lost",
            "model.attention is cudnn, and the program lacks cuDNN's kernel for the "
            f"{'backward' if False in fused else 'forward'} pass",
        )


def _padded_elements(array: Array) -> int:
    """XLA may pad a matmul's long axes for cuBLAS, and leaves those of the softmax as they are."""
    return math.prod(
        size + -size % _CUBLAS_MULTIPLE if size >= _SHORTEST_SEQUENCE else size
        for size in array.dims
    )


def _attention_scores(evidence: Evidence) -> Iterator[Advice]:
    """Scores come from a batched matmul over a head's width, and go through an exponential."""
    if not evidence.rates.gpu.peak_tflops("bf16"):
        return
    exponentials = {
        _padded_elements(instruction.arrays[0]): instruction.arrays[0]
        for computation in evidence.module.computations.values()
        for instruction in computation.values()
        if instruction.opcode == "exponential"
    }
    for kernel, _ in evidence.kernels():
        if kernel.result is None or not kernel.batched:
            continue
        scores = exponentials.get(_padded_elements(kernel.result))
        if scores is None:
            continue
        head_width = kernel.flops / (2 * kernel.result.elements)
        lengths = [size for size in scores.dims if size >= _SHORTEST_SEQUENCE]
        if head_width <= _WIDEST_HEAD and len(lengths) >= 2 and scores.bytes >= _LARGE_SCORES_BYTES:
            yield evidence.subject.attention_scores(
                f"attention writes its scores to memory, {units.size(scores.bytes)} at a time: "
                f"{_place(kernel)}",
                even=all(size % cudnn.LENGTH_MULTIPLE == 0 for size in lengths),
                head_width=round(head_width),
            )
            return


def _undonated_state(evidence: Evidence) -> Iterator[Advice]:
    """An argument that is not donated, where a new result has just its shape."""
    module = evidence.module
    if evidence.work.returns_gradients:  # they have the weights' shapes, but replace nothing
        return
    results = Counter(next(reversed(module.computations[module.entry].values())).arrays)
    arguments = {int(each.arguments): each for each in memory.parameters(module) if each.arrays}
    results.subtract(arguments[index].arrays[0] for index in module.donated if index in arguments)
    copied = []
    for index, argument in sorted(arguments.items()):
        if index not in module.donated and results[argument.arrays[0]] > 0:
            results[argument.arrays[0]] -= 1
            copied.append(argument)
    size = sum(argument.bytes for argument in copied)
    if len(copied) == 1 and not evidence.work.trains:  # a layer's output is like its input
        return
    if size >= max(_UNDONATED_SHARE * evidence.peak_bytes, _UNDONATED_BYTES):
        names = dict.fromkeys(memory.argument_name(each).partition(".")[0] for each in copied)
        yield advise(
            "undonated_state",
            f"{units.size(size)} of state ({', '.join(list(names)[:4])}) is not "
            "donated, so each GPU holds the old and the new at once",
        )


def _repeated_work(evidence: Evidence) -> Iterator[Advice]:
    executed = sum(kernel.flops * times for kernel, times in evidence.kernels())
    asked = evidence.work.flops
    if not asked or evidence.devices == 1 or executed < _LARGE_MATMUL_FLOPS:
        return
    if (ratio := executed * evidence.devices / asked) >= _REPEATED:
        yield advise(
            "repeated_work",
            f"the {evidence.devices} GPUs together run {ratio:.1f} times the step's "
            "FLOPs: they repeat each other's matmuls",
        )


def _launch_bound(evidence: Evidence) -> Iterator[Advice]:
    step = evidence.times["step_seconds"]
    launches = sum(times for _, times in evidence.kernels())
    if not step or launches < _MANY_LAUNCHES:
        return
    share = launches * KERNEL_SECONDS / step
    if share < _LAUNCH_SHARE:
        return
    remedy = REMEDIES["launch_bound"]
    in_loops = sum(times for _, times in evidence.kernels() if times > 1)
    if evidence.config:
        remedy = REMEDIES["launch_bound:workload"]
    elif 2 * in_loops > launches:
        remedy += f". {REMEDIES['launch_bound:loops']}"
    yield advise(
        "launch_bound",
        f"the step launches {launches:,} kernels, so short that the launches take an estimated "
        f"{share:.0%} of its time",
        remedy,
    )


def _why_exposed(evidence: Evidence, busy: float) -> str:
    """The first cause whose remedy this program has not had the good of yet."""
    flags = os.environ.get("XLA_FLAGS", "")  # this runs in the compiler's process
    scheduler = "xla_gpu_enable_latency_hiding_scheduler="
    on_by_itself = evidence.rates.gpu.capability >= (9, 0)
    if "xla_gpu_disable_async_collectives" in flags:
        return "exposed_collectives:synchronous"
    if f"{scheduler}false" in flags or not (on_by_itself or f"{scheduler}true" in flags):
        return "exposed_collectives:scheduler"
    times = evidence.times
    computing = sum(times["time_seconds"].values()) - times["exposed_comm_seconds"]
    if busy > computing:
        return "exposed_collectives:links"
    loops = [each for each, _ in walk(evidence.schedule) if isinstance(each, Loop)]
    looped = [s for loop in filter(has_matmul, loops) for s in loop.body if isinstance(s, Start)]
    if looped and not any(start.prefetched for start in looped) and "_pipeline" not in flags:
        return "exposed_collectives:loop"
    return "exposed_collectives"


def _collectives(evidence: Evidence) -> Iterator[Advice]:
    exposed = evidence.times["exposed_comm_seconds"]
    step = sum(evidence.times["time_seconds"].values())
    if exposed < max(_EXPOSED_SHARE * step, _EXPOSED_SECONDS) or not evidence.times["step_seconds"]:
        return
    timed = [(s, n, n * evidence.rates.collective_seconds(s)) for s, n in evidence.collectives()]
    busy = math.fsum(seconds for _, _, seconds in timed)
    small = [row for row in timed if row[0].bytes < _SMALL_COLLECTIVE_BYTES]
    count = sum(times for _, times, _ in small)
    waits = (
        f"the GPU waits for an estimated {units.seconds(exposed)}, {exposed / step:.0%} of a step"
    )
    if count >= _MANY_COLLECTIVES and sum(seconds for _, _, seconds in small) > busy / 2:
        yield advise(
            "small_collectives:loop" if count > 2 * len(small) else "small_collectives",
            f"{count} collectives a step are under {units.size(_SMALL_COLLECTIVE_BYTES)}, where "
            f"latency outweighs bandwidth; {waits}",
        )
        return
    longest, times, _ = max(timed, key=lambda row: row[2])
    yield advise(
        _why_exposed(evidence, busy),
        f"{waits}, for collectives; the longest is {times} x {longest.kind} of "
        f"{units.size(longest.bytes)} in {longest.dtype}",
    )


def of_program(evidence: Evidence) -> list[Advice]:
    checks = (
        _lost_kernels,
        _repeated_work,
        _fp32_matmuls,
        _attention_scores,
        _undonated_state,
        _launch_bound,
        _collectives,
    )
    return [advice for check in checks for advice in check(evidence)]


def of_host(host: tuple[str, float] | None, step: float | None, arrays: int) -> list[Advice]:
    """`host` is the step's wrapper, and the seconds of a call."""
    if not host or not step or host[1] < max(_HOST_SHARE * step, _HOST_SECONDS):
        return []
    evidence = (
        f"{host[0]} takes the host {units.seconds(host[1])} a call with {arrays} arrays (measured "
        f"on this CPU), beside an estimated {units.seconds(step)} on the GPU"
    )
    return [advise(f"host_bound:{host[0]}", evidence)]


def of_peak(plan: Plan, needed: int, ways: Sequence[str]) -> Advice:
    """For a step or an initializer that needs more than `NEAR_LIMIT` of its limit."""
    parts, limit = plan["memory_bytes"], plan["limit_bytes"]
    risk = "Near the limit XLA gives up overlap to save memory, and an allocation may still fail"
    if needed > limit:
        risk = "It will run out of memory"
    share = f"{needed / limit:.0%} of the {units.size(limit)} that JAX takes"
    what = f"the step needs {share}, most of it for {max(parts, key=parts.__getitem__)}"
    if needed == plan["init_peak_bytes"]:
        what = f"before its step, the script needs {share}"
    return advise("near_memory_limit", f"{what}. {risk}", "; or ".join(ways))
