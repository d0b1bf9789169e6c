"""Every remedy that `plan` and `explain` give. Their `checks.py` find the faults and evidence."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from jaxrig.hardware import cudnn
from jaxrig.hardware.catalog import GpuModel
from jaxrig.rewrite import record

_LARGER_BATCH = "a larger batch for each GPU"
# By the kind of the fault, and after a colon by its cause.
REMEDIES = {
    "fp8_lost": "make the model's widths and its tokens per GPU multiples of 16, and leave XLA's "
    "flags for matmuls as they are",
    "cudnn_lost": "see that the model calls its Kernels.attention",
    "undonated_state": 'donate it: jax.jit(step, donate_argnums=...), or donate="all" in Equinox; '
    "rewrite.donate=true does that for a script with no edit",
    "repeated_work": "shard the batch over every mesh axis that does not split the weights, with "
    "jax.device_put(batch, NamedSharding(mesh, P(...))), and keep the activations so with "
    "jax.lax.with_sharding_constraint",
    "launch_bound": "give each kernel more work: jit the whole step, with a larger batch, or "
    "jax.vmap over several seeds or models",
    "launch_bound:workload": "give each kernel more work: a larger train.batch_per_device",
    "launch_bound:loops": "Most are in loops, where lax.scan(..., unroll=8) lets XLA fuse across "
    "iterations",
    "launch_bound:no_graphs": "XLA's default CUDA graphs shorten such gaps, and this trace has "
    "none: time a run without profile=true, and with xla_gpu_enable_command_buffer unset",
    "host_bound:nnx.jit": "call nnx.split once, and pass the state's leaves to a step under "
    "jax.jit; nnx.cached_partial saves a part with less change",
    "host_bound:eqx.filter_jit": "flatten the model and the optimizer's state once, and pass "
    "their leaves to the step",
    "exposed_collectives": f"{_LARGER_BATCH}, or a layout with less traffic; `jaxrig tune` tries "
    "flags, as does `jaxrig bench xla=auto,pipelined,pgle`",
    "exposed_collectives:synchronous": "take out xla_gpu_disable_async_collectives",
    "exposed_collectives:scheduler": "xla=overlap, which turns the latency hiding scheduler on",
    "exposed_collectives:links": f"{_LARGER_BATCH}: the links are busy for longer than the GPU "
    "computes",
    "exposed_collectives:loop": "xla=pipelined, which moves a loop's collectives into the "
    "neighbouring iteration",
    "small_collectives": "xla=combined, or fewer and larger arrays in the collectives",
    "small_collectives:loop": "XLA cannot join collectives across a loop's iterations: unroll the "
    "loop (lax.scan(..., unroll=True)), or move them out of it",
    "slow_rank": "give all ranks equal work; check its GPU for throttling and for other processes",
    "slow_rank:host": "see what only this rank does (logging, saving, slower data), and check its "
    "cores",
    "input_stall": "prefetch batches in a thread, and read the loss only every few steps",
    "compiles": "trace after the first step. If later steps compile, pad batches to one shape; "
    "++env.JAX_EXPLAIN_CACHE_MISSES=true names the cause",
    "host_copies": "keep state on the GPU, and send batches ahead, in a small dtype",
    "cuda_graphs": "trace without graphs: jaxrig run profile=true does, unless a flag turns them "
    "on; elsewhere, add --xla_gpu_enable_command_buffer= to XLA_FLAGS",
}
_DOES = {
    "bf16": "runs them in bf16 with no edit",
    "flash": "gives it to cuDNN with no edit, unless its weights have dropout",
}
_MOST_REASONS = 3


class Advice(TypedDict):
    kind: str  # a fixed name, for programs to test
    evidence: str  # what was seen, with its figures
    remedy: str  # the override or the change to try


def advise(fault: str, evidence: str, remedy: str | None = None) -> Advice:
    """`fault` is a key of REMEDIES, unless the remedy is given."""
    return Advice(kind=fault.partition(":")[0], evidence=evidence, remedy=remedy or REMEDIES[fault])


@dataclass(frozen=True, kw_only=True)
class Rewriting:
    """Of a program that `rewrite=` can serve."""

    bf16: bool = False
    flash: bool = False
    left: Sequence[Mapping[str, Any]] = ()  # as in rewrites.json

    def remedy(self, rewrite: str, by_hand: str) -> str:
        """For a fault that `rewrite`, which is bf16 or flash, is there to mend."""
        if not getattr(self, rewrite):
            return f"rewrite=fast, which {_DOES[rewrite]}; or {by_hand}"
        return (
            f"rewrite={rewrite} is on, and {self._what_it_left(rewrite)}. For the rest: {by_hand}"
        )

    def _what_it_left(self, rewrite: str) -> str:
        counts: Counter[str] = Counter()
        sources: dict[str, str | None] = {}
        for row in self.left:
            if row["operation"] == "function":
                return f"left a whole function: {row['reason']}"
            if row["rewrite"] == rewrite and row["reason"] != record.NOT_FP32:
                counts[row["reason"]] += row["count"]
                sources.setdefault(row["reason"], row["source"])
        if not counts:
            return "found no more in the function that is differentiated"
        parts = []
        for reason, count in counts.most_common(_MOST_REASONS):
            place = f" at {sources[reason]}" if sources[reason] else ""
            parts.append(f"{count} ({reason}{place})")
        return f"left {', '.join(parts)}"


@dataclass(frozen=True, kw_only=True)
class Subject:
    """What was planned or traced, on which the remedies for matmuls and attention depend."""

    gpu: GpuModel | None = None
    sets_fp32: bool = False  # whether its fp32 comes from `precision`
    sets_unfused: bool = False  # whether its unfused attention comes from `model.attention`
    rewriting: Rewriting | None = None  # None where `rewrite=` does not reach it
    known: bool = True  # not so for a trace with no run folder

    def _remedy(self, rewrite: str, by_config: bool, override: str, edit: str) -> str:
        if self.gpu and not self.gpu.peak_tflops("bf16"):
            return (
                f"{self.gpu.name} has neither bf16 nor cuDNN's attention, so no rewrite applies: "
                "compute in float16, with a scaled loss"
            )
        by_hand = override if by_config else edit
        if not self.known:
            by_hand += f"; for the built-in model, {override}"
        return self.rewriting.remedy(rewrite, by_hand) if self.rewriting else by_hand

    def fp32_matmuls(self, evidence: str) -> Advice:
        edit = "cast both inputs of each matmul to bfloat16, and keep the weights in fp32"
        remedy = self._remedy("bf16", self.sets_fp32, "precision=bf16", edit)
        return advise("fp32_matmuls", evidence, remedy)

    def attention_scores(self, evidence: str, even: bool, head_width: int | None = None) -> Advice:
        """JAX refuses cuDNN's backward pass unless the lengths are `even`, and some heads."""
        override = "model.attention=cudnn, with precision=bf16"
        edit = 'jax.nn.dot_product_attention(q, k, v, implementation="cudnn"), in bfloat16'
        if not even:
            override += " and an even train.seq_len"
            edit += (
                ". It needs even lengths: pad an odd one by a token, and give the true lengths as "
                "query_seq_lengths and key_value_seq_lengths"
            )
        remedy = self._remedy("flash", self.sets_unfused, override, edit)
        if self.gpu and head_width and not cudnn.takes_heads(self.gpu.capability, head_width):
            widest = cudnn.widest_head(self.gpu.capability, below=head_width)
            remedy += (
                f". cuDNN takes no heads of width {head_width} here: use a multiple of "
                f"{cudnn.WIDTH_MULTIPLE}, up to {widest}"
            )
        return advise("attention_scores", evidence, remedy)
