"""The MLP's activation, with its gradient written out."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx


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
