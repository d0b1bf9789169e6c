"""Which code computes the model's matmuls and attention. It is chosen here and nowhere else."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import jax
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxrig.config.schema import Config
from jaxrig.llama import cpu_kernels, fp8

Kernel = Callable[..., Array]
Mask = Array | None  # [B, 1, T, T]: true where a query may see a key, if that is not a later one


def _jax_attention(
    q: Array, k: Array, v: Array, window: int | None, mask: Mask, how: Literal["xla", "cudnn"]
) -> Array:
    earlier_and_later = None if window is None else (window - 1, 0)
    return jax.nn.dot_product_attention(
        q, k, v, mask=mask, is_causal=True, local_window_size=earlier_and_later, implementation=how
    )


def _flash_attention(q: Array, k: Array, v: Array, window: int | None, mask: Mask = None) -> Array:
    """Its output is kept by the name of its primitive, with cuDNN's softmax statistics."""
    return _jax_attention(q, k, v, window, mask, "cudnn")


def _unfused_attention(
    q: Array, k: Array, v: Array, window: int | None, mask: Mask = None
) -> Array:
    return checkpoint_name(_jax_attention(q, k, v, window, mask, "xla"), "attention")


def _cpu_attention(q: Array, k: Array, v: Array, window: int | None, mask: Mask = None) -> Array:
    return checkpoint_name(cpu_kernels.attention(q, k, v, window, mask), "attention")


@dataclass(frozen=True)
class Kernels:
    layer_linear: Kernel = jax.lax.dot_general
    head_linear: Kernel = jax.lax.dot_general
    attention: Kernel = _unfused_attention
    overlaps: bool = True  # whether a collective can run beside them
    sequence_parts: int = 1  # `attention` joins this many devices' parts of a sequence
    rounds_early: bool = False  # the norms and SwiGLU's gradient hand FP8 to the linears


def for_attention(attention: str, cpu: bool) -> Kernels:
    if attention == "cudnn":
        return Kernels(attention=_flash_attention)
    if cpu:
        return Kernels(cpu_kernels.linear, cpu_kernels.linear, _cpu_attention, overlaps=False)
    return Kernels()


def choose(config: Config) -> Kernels:
    cpu = config.gpu.name == "cpu" and config.model.cpu_kernels
    kernels = for_attention(config.model.attention, cpu)
    if config.precision.matmuls == "fp8":
        # LoRA's adapters read the same tensors, in bf16.
        return replace(kernels, layer_linear=fp8.linear, rounds_early=not config.lora.rank)
    return kernels
