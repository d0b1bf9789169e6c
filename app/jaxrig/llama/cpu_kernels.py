"""The model's matmuls and attention, laid out for XLA:CPU.

Its fast matmul takes no transposed left operand, which is what autodiff makes for a weight's
gradient. So the backward pass here transposes the smaller operand itself, behind a barrier that
keeps XLA from folding it back. A GPU needs none of this.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier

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
