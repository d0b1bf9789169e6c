"""Which code computes the model's matmuls and attention. It is chosen here and nowhere else.

The model's matmuls and attention, laid out for XLA:CPU.

Its fast matmul takes no transposed left operand, which is what autodiff makes for a weight's
gradient. So the backward pass here transposes the smaller operand itself, behind a barrier that
keeps XLA from folding it back. A GPU needs none of this.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.lax import optimization_barrier

from jaxrig import fp8
from jaxrig.config.schema import Config
from jaxrig.hardware import cudnn
from jaxrig.hooks import cudnn_call

_MASKED = -1e30


@jax.custom_vjp
def _matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    return a @ b


def _backward(saved: tuple[jax.Array, jax.Array], g: jax.Array) -> tuple[jax.Array, jax.Array]:
    a, b = saved
    if a.shape[-1] <= g.shape[-1]:
        return g @ b.mT, optimization_barrier(a.mT) @ g
    return g @ b.mT, optimization_barrier(optimization_barrier(g.mT) @ a).mT


_matmul.defvjp(lambda a, b: (a @ b, (a, b)), _backward)


def linear(x: jax.Array, kernel: jax.Array, *_: Any, **__: Any) -> jax.Array:
    """The `dot_general` of an nnx.Linear."""
    return _matmul(x.reshape(-1, x.shape[-1]), kernel).reshape(*x.shape[:-1], -1)


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, window: int | None = None, mask: Any = None
) -> jax.Array:
    """Causal, in fp32. The G query heads that share a key-value head form one matmul."""
    (batch, length, heads, width), groups = q.shape, q.shape[2] // k.shape[2]
    queries = (q.astype(jnp.float32) * width**-0.5).transpose(0, 2, 1, 3)
    queries = queries.reshape(batch, -1, groups * length, width)  # [B, K, G T, H]
    scores = _matmul(queries, k.astype(jnp.float32).transpose(0, 2, 3, 1))  # [B, K, G T, T]
    visible = jnp.tri(length, dtype=bool)
    if window is not None:
        visible &= ~jnp.tri(length, k=-window, dtype=bool)
    if mask is not None:
        visible &= mask
    scores = jnp.where(jnp.tile(visible, (groups, 1)), scores, _MASKED)
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    mixed = _matmul(weights, v.astype(jnp.float32).transpose(0, 2, 1, 3))
    mixed /= weights.sum(-1, keepdims=True)
    return mixed.reshape(batch, heads, length, width).transpose(0, 2, 1, 3).astype(q.dtype)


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
    if mask is None:
        return _jax_attention(q, k, v, window, None, "cudnn")
    length = q.shape[1]
    more, none = (0, cudnn.masked_length(length) - length), (0, 0)
    q, k, v = (jnp.pad(x, (none, more, none, none)) for x in (q, k, v))
    mask = jnp.pad(mask, (none, none, more, more), constant_values=True)  # later keys are unseen
    with cudnn_call.fixed_bias():
        return _jax_attention(q, k, v, window, mask, "cudnn")[:, :length]


def _unfused_attention(
    q: Array, k: Array, v: Array, window: int | None, mask: Mask = None
) -> Array:
    return checkpoint_name(_jax_attention(q, k, v, window, mask, "xla"), "attention")


def _cpu_attention(q: Array, k: Array, v: Array, window: int | None, mask: Mask = None) -> Array:
    return checkpoint_name(attention(q, k, v, window, mask), "attention")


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
        return Kernels(linear, linear, _cpu_attention, overlaps=False)
    return Kernels()


def choose(config: Config) -> Kernels:
    cpu = config.gpu.name == "cpu" and config.model.cpu_kernels
    kernels = for_attention(config.model.attention, cpu)
    if config.precision.matmuls == "fp8":
        # LoRA's adapters read the same tensors, in bf16.
        return replace(kernels, layer_linear=fp8.linear, rounds_early=not config.lora.rank)
    return kernels
