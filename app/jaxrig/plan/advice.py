"""Which tip applies to a compiled step, with the evidence and what to try.

Each check speaks only when its fault takes a good share of the step's time or memory, so a sound
program gets no advice.
"""

import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jaxrig.config.schema import Config
from jaxrig.llama import choices
from jaxrig.plan import cudnn, memory
from jaxrig.plan.hlo import Array, Module
from jaxrig.plan.operations import Kernel, Loop, Operation, Start, has_matmul, walk
from jaxrig.plan.rates import KERNEL_SECONDS, Rates, precision_of
from jaxrig.plan.result import Estimate, Plan
from jaxrig.plan.rewriting import Rewriting
from jaxrig.plan.traced import Work
from jaxrig.report.advice import Advice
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
_CUBLAS_MULTIPLE = 8
NEAR_LIMIT = 0.9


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
    rewriting: Rewriting | None = None  # None for the built-in model

    def remedy(self, rewrite: str, by_hand: str) -> str:
        """A rewrite reaches only what is differentiated."""
        if self.rewriting and self.work.trains:
            return self.rewriting.remedy(rewrite, by_hand)
        return by_hand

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
    remedy = "cast both inputs of each matmul to bfloat16, and keep the weights in fp32"
    if evidence.config and evidence.config.precision.name == "fp32":
        remedy = "precision=bf16"
    yield {
        "kind": "fp32_matmuls",
        "evidence": f"{sum(n for _, n in large)} large matmuls in fp32 take an estimated "
        f"{share:.0%} of the kernels' time; the largest makes {_place(largest)}",
        "remedy": evidence.remedy("bf16", remedy),
    }


def _lost_kernels(evidence: Evidence) -> Iterator[Advice]:
    """XLA makes an FP8 matmul only of one exact pattern, and of anything else a slower one."""
    config, kernels = evidence.config, evidence.kernels()
    if config is None or evidence.rewriting is not None:
        return
    wide = [
        (kernel, times)
        for kernel, times in kernels
        if kernel.backend
        and str(kernel.source).startswith("fp8.py:")
        and precision_of(kernel.dtype) != "fp8"
    ]
    if wide:
        yield {
            "kind": "fp8_lost",
            "evidence": f"{sum(times for _, times in wide)} matmuls a step should be FP8, and "
            f"compiled to {wide[0][0].dtype}; the first makes {wide[0][0].shape}",
            "remedy": "make the model's widths and its tokens per GPU multiples of 16, and leave "
            "XLA's flags for matmuls as they are",
        }
    fused = {kernel.backward for kernel, _ in kernels if kernel.attention}
    if config.model.attention == "cudnn" and fused != {False, True}:
        yield {
            "kind": "cudnn_lost",
            "evidence": "model.attention is cudnn, and the program lacks cuDNN's kernel for the "
            f"{'backward' if False in fused else 'forward'} pass",
            "remedy": "see that the model calls its Kernels.attention",
        }


def _remedy_for_scores(evidence: Evidence, scores: Array, head_width: int) -> str:
    """JAX refuses cuDNN's backward pass at an odd length, and some widths of a head."""
    config = evidence.config
    if config and config.model.attention == "xla":
        remedy = "model.attention=cudnn, with precision=bf16"
        if config.train.seq_len % 2:
            remedy += " and an even train.seq_len"
        if not choices.suits_cudnn(head_width):
            remedy += f". That takes no heads of width {head_width}: use a multiple of 8, up to 128"
        return remedy
    remedy = 'jax.nn.dot_product_attention(q, k, v, implementation="cudnn"), in bfloat16'
    if any(size % 2 for size in scores.dims if size >= _SHORTEST_SEQUENCE):
        remedy += (
            ". It needs even lengths: pad an odd one by a token, and give the true lengths as "
            "query_seq_lengths and key_value_seq_lengths"
        )
    if not cudnn.takes_heads(evidence.rates.gpu, head_width):
        remedy += (
            f". It takes no heads of width {head_width} here: use a multiple of 8, up to 128 (256 "
            "from Hopper on)"
        )
    return remedy


def _padded_elements(array: Array) -> int:
    """XLA may pad a matmul's long axes for cuBLAS, and leaves those of the softmax as they are."""
    return math.prod(
        size + -size % _CUBLAS_MULTIPLE if size >= _SHORTEST_SEQUENCE else size
        for size in array.dims
    )


def _attention_scores(evidence: Evidence) -> Iterator[Advice]:
    """Scores come from a batched matmul over a head's width, and go through an exponential."""
    exponentials = {
        _padded_elements(instruction.arrays[0]): instruction.arrays[0]
        for computation in evidence.module.computations.values()
        for instruction in computation.values()
        if instruction.opcode == "exponential"
    }
    for kernel, _ in evidence.kernels() if evidence.rates.gpu.peak_tflops("bf16") else ():
        if kernel.result is None or not kernel.batched:
            continue
        scores = exponentials.get(_padded_elements(kernel.result))
        if scores is None:
            continue
        head_width = kernel.flops / (2 * kernel.result.elements)
        long = sum(size >= _SHORTEST_SEQUENCE for size in scores.dims) >= 2
        if head_width <= _WIDEST_HEAD and long and scores.bytes >= _LARGE_SCORES_BYTES:
            by_hand = _remedy_for_scores(evidence, scores, round(head_width))
            yield {
                "kind": "attention_scores",
                "evidence": f"attention writes its scores to memory, {units.size(scores.bytes)} "
                f"at a time: {_place(kernel)}",
                "remedy": evidence.remedy("flash", by_hand),
            }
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
        yield {
            "kind": "undonated_state",
            "evidence": f"{units.size(size)} of state ({', '.join(list(names)[:4])}) is not "
            "donated, so each GPU holds the old and the new at once",
            "remedy": 'donate it: jax.jit(step, donate_argnums=...), or donate="all" in Equinox',
        }


def _repeated_work(evidence: Evidence) -> Iterator[Advice]:
    executed = sum(kernel.flops * times for kernel, times in evidence.kernels())
    asked = evidence.work.flops
    if not asked or evidence.devices == 1 or executed < _LARGE_MATMUL_FLOPS:
        return
    if (ratio := executed * evidence.devices / asked) >= _REPEATED:
        yield {
            "kind": "repeated_work",
            "evidence": f"the {evidence.devices} GPUs together run {ratio:.1f} times the step's "
            "FLOPs: they repeat each other's matmuls",
            "remedy": "shard the batch over every mesh axis that does not split the weights, with "
            "jax.device_put(batch, NamedSharding(mesh, P(...))), and keep the activations so with "
            "jax.lax.with_sharding_constraint",
        }


def _launch_bound(evidence: Evidence) -> Iterator[Advice]:
    step = evidence.times["step_seconds"]
    launches = sum(times for _, times in evidence.kernels())
    if not step or launches < _MANY_LAUNCHES:
        return
    share = launches * KERNEL_SECONDS / step
    if share < _LAUNCH_SHARE:
        return
    remedy = "give each kernel more work: a larger batch, or jax.vmap over several seeds or models"
    in_loops = sum(times for _, times in evidence.kernels() if times > 1)
    if evidence.config:
        remedy = "give each kernel more work: a larger train.batch_per_device"
    elif 2 * in_loops > launches:
        remedy += (
            ". Most are in loops, where lax.scan(..., unroll=8) lets XLA fuse across iterations"
        )
    yield {
        "kind": "launch_bound",
        "evidence": f"the step launches {launches:,} kernels, so short that the launches take an "
        f"estimated {share:.0%} of its time",
        "remedy": remedy,
    }


def _remedy_for_exposed(evidence: Evidence, busy: float) -> str:
    """The first of the tips that this program has not had the good of yet."""
    flags = os.environ.get("XLA_FLAGS", "")  # this runs in the compiler's process
    scheduler = "xla_gpu_enable_latency_hiding_scheduler="
    on_by_itself = evidence.rates.gpu.capability >= (9, 0)
    if "xla_gpu_disable_async_collectives" in flags:
        return "take out xla_gpu_disable_async_collectives"
    if f"{scheduler}false" in flags or not (on_by_itself or f"{scheduler}true" in flags):
        return "xla=overlap, which turns the latency hiding scheduler on"
    times = evidence.times
    computing = sum(times["time_seconds"].values()) - times["exposed_comm_seconds"]
    if busy > computing:
        return "a larger batch for each GPU: the links are busy for longer than the GPU computes"
    loops = [each for each, _ in walk(evidence.schedule) if isinstance(each, Loop)]
    looped = [s for loop in filter(has_matmul, loops) for s in loop.body if isinstance(s, Start)]
    if looped and not any(start.prefetched for start in looped) and "_pipeline" not in flags:
        return "xla=pipelined, which moves a loop's collectives into the neighbouring iteration"
    return "a larger batch for each GPU, or a layout with less traffic; `jaxrig tune` tries flags"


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
        remedy = "xla=combined, or fewer and larger arrays in the collectives"
        if count > 2 * len(small):
            remedy = (
                "XLA cannot join collectives across a loop's iterations: unroll the loop "
                "(lax.scan(..., unroll=True)), or move them out of it"
            )
        yield {
            "kind": "small_collectives",
            "evidence": f"{count} collectives a step are under "
            f"{units.size(_SMALL_COLLECTIVE_BYTES)}, where latency outweighs bandwidth; {waits}",
            "remedy": remedy,
        }
        return
    longest, times, _ = max(timed, key=lambda row: row[2])
    yield {
        "kind": "exposed_collectives",
        "evidence": f"{waits}, for collectives; the longest is {times} x {longest.kind} of "
        f"{units.size(longest.bytes)} in {longest.dtype}",
        "remedy": _remedy_for_exposed(evidence, busy),
    }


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


def of_peak(plan: Plan, needed: int, ways: Sequence[str]) -> Advice:
    """For a step that needs more than `NEAR_LIMIT` of its limit."""
    parts, limit = plan["memory_bytes"], plan["limit_bytes"]
    risk = "Near the limit XLA gives up overlap to save memory, and an allocation may still fail"
    if needed > limit:
        risk = "It will run out of memory"
    return {
        "kind": "near_memory_limit",
        "evidence": f"the step needs {needed / limit:.0%} of the {units.size(limit)} that JAX "
        f"takes, most of it for {max(parts, key=parts.__getitem__)}. {risk}",
        "remedy": "; or ".join(ways),
    }
