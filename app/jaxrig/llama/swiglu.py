"""The MLP's activation, with its gradient written out."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jaxrig.llama import fp8

_STEEPEST = 1.1  # SiLU's slope is never more
Saved = tuple[jax.Array, ...]


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def swiglu(gate: jax.Array, up: jax.Array, unrolled: bool) -> jax.Array:
    return nnx.silu(gate) * up


def _backward(
    unrolled: bool, saved: tuple[jax.Array, jax.Array], g: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Written out, so that XLA makes both gradients in one pass over the layer's widest tensors."""
    if unrolled:  # or XLA shares work with the forward pass, and keeps its results in memory
        saved, g = jax.lax.optimization_barrier((saved, g))
    gate, up = (x.astype(jnp.float32) for x in saved)
    sigmoid = jax.nn.sigmoid(gate)
    of_gate = g * up * sigmoid * (1 + gate * (1 - sigmoid))
    return of_gate.astype(g.dtype), (g * gate * sigmoid).astype(g.dtype)


swiglu.defvjp(lambda gate, up, unrolled: (swiglu(gate, up, unrolled), (gate, up)), _backward)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def swiglu_fp8(gate: jax.Array, up: jax.Array, unrolled: bool) -> jax.Array:
    """Its gradients are rounded to FP8, by a bound that takes each token's largest factors.

    The bound is too high by as much as a token's outliers stand out. e5m2 has room for that: it
    spans nine powers of ten, and outliers of a thousand times leave six.
    """
    return swiglu(gate, up, unrolled)


def _forward_fp8(gate: jax.Array, up: jax.Array, unrolled: bool) -> tuple[jax.Array, Saved]:
    factors = checkpoint_name(fp8.row_maxima(jnp.maximum(abs(gate), abs(up))), fp8.SCALE)
    return swiglu.fun(gate, up, unrolled), (gate, up, factors)


def _backward_fp8(unrolled: bool, saved: Saved, g: jax.Array) -> Saved:
    gate, up, factors = saved
    largest = _STEEPEST * (fp8.row_maxima(g).astype(jnp.float32) * factors).max()
    gradients = _backward(unrolled, (gate, up), g)
    return tuple(fp8.rounded_within(each, largest, fp8.GRADIENTS) for each in gradients)


swiglu_fp8.defvjp(_forward_fp8, _backward_fp8)
