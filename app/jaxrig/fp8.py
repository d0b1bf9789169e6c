"""Matmuls in FP8, with per-tensor current scaling.

FP8 has so little range that a tensor must be scaled into it first. "Current" scaling takes the
scale from the tensor's own largest value, so there is no history to keep, and a checkpoint is the
same as in bf16. Weights and activations use e4m3, which has more digits; gradients use e5m2, which
has more range. A linear has three matmuls (its output, and the gradients of its input and of its
weight), and all three get FP8 operands. Their results are in bf16.

At the default precision, XLA lets cuBLAS sum FP8 products in a fast mode with fewer digits than
fp32. The forward matmul takes that. Gradients need the exact sums (a weight's runs over all
tokens), so the backward matmuls ask for the highest precision, which only turns that mode off.

JAX has no scaled FP8 matmul. XLA's GPU compiler makes one of exactly this pattern:

    dot(a8.astype(bf16) * scale_a, b8.astype(bf16) * scale_b)

Anything else silently multiplies in bf16, so tests/llama/test_programs.py reads the program. Scales
are powers of two. That makes the products above exact, so a CPU, which computes the pattern as it
is written, multiplies the same numbers as a GPU.

To search a tensor for its largest value, it must first be written in bf16. Where a bound is known
beforehand (after a norm, and for SwiGLU's gradients), the kernel that makes the tensor writes FP8
at once, and the linear is told not to round it again.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.layout import Layout, with_layout_constraint

VALUES, GRADIENTS = jnp.float8_e4m3fn, jnp.float8_e5m2
SCALE = (
    "fp8_scale"  # always kept for the backward pass, which then need not search the tensor again
)
Formats = tuple[Any, ...]  # of the operands that a linear rounds itself
_SMALLEST_SCALE = 2.0**-100  # for a tensor of zeros
_BY_ROWS = Layout(major_to_minor=(0, 1))
_FRACTION_BITS = 2**23 - 1  # of an fp32 number


def scale_for(largest: jax.Array, dtype: Any) -> jax.Array:
    """The least power of two that brings a magnitude of `largest` into the range of `dtype`."""
    exact = jnp.maximum(largest.astype(jnp.float32) / float(jnp.finfo(dtype).max), _SMALLEST_SCALE)
    bits = jax.lax.bitcast_convert_type(exact, jnp.int32)
    return jax.lax.bitcast_convert_type((bits + _FRACTION_BITS) & ~_FRACTION_BITS, jnp.float32)


def quantize(x: jax.Array, scale: jax.Array, dtype: Any) -> jax.Array:
    # A recomputed tensor may differ in its last digit from the one that gave the scale, and
    # e4m3 turns an overflow into NaN.
    limit = float(jnp.finfo(dtype).max)
    return jnp.clip(x.astype(jnp.float32) / scale, -limit, limit).astype(dtype)


def dequantize(x8: jax.Array, scale: jax.Array, dtype: Any) -> jax.Array:
    return x8.astype(dtype) * scale.astype(dtype)


def row_maxima(x: jax.Array) -> jax.Array:
    """XLA finds these in the kernel that makes `x`, or beside another reduction of its rows."""
    return jax.lax.optimization_barrier(jnp.abs(x).max(axis=-1))


def _by_rows(x: jax.Array, scale: jax.Array, dtype: Any) -> jax.Array:
    """cuBLAS also needs a transposed copy. Unless the first is pinned row by row, XLA carries that
    transposition up into the norms and the residual stream, and then copies those back."""
    return with_layout_constraint(quantize(x.reshape(-1, x.shape[-1]), scale, dtype), _BY_ROWS)


def _with_scale(x: jax.Array, dtype: Any) -> tuple[jax.Array, jax.Array]:
    scale = checkpoint_name(scale_for(row_maxima(x).max(), dtype), SCALE)
    # The scale needs a pass of its own. Without this, XLA hands `x` to the second pass in fp32.
    x, scale = jax.lax.optimization_barrier((x, scale))
    return _by_rows(x, scale, dtype), scale


def _rounded(x: jax.Array, dtype: Any) -> jax.Array:
    """`x` as an operand of the pattern above."""
    x8, scale = _with_scale(x, dtype)
    return dequantize(x8, scale, x.dtype)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def rounded_within(x: jax.Array, largest: jax.Array, dtype: Any) -> jax.Array:
    """`largest` bounds the magnitudes of `x`. The gradient passes as it is."""
    scale = checkpoint_name(scale_for(largest, dtype), SCALE)
    x8 = _by_rows(x, scale, dtype)
    if dtype == VALUES:  # the backward pass then transposes this, and does not make `x` again
        x8 = jax.lax.optimization_barrier(x8)
    return dequantize(x8, scale, x.dtype).reshape(x.shape)


rounded_within.defvjp(
    lambda *arguments: (rounded_within.fun(*arguments), None), lambda _, __, g: (g, None)
)


def _forward(
    rounds: Formats, x: jax.Array, kernel: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    x = _rounded(x, VALUES) if VALUES in rounds else x
    return x @ kernel, (x, kernel)


def _backward(
    rounds: Formats, saved: tuple[jax.Array, jax.Array], g: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, kernel = saved
    g = _rounded(g, GRADIENTS) if GRADIENTS in rounds else g
    return (
        jnp.einsum("to,io->ti", g, kernel, precision="highest"),
        jnp.einsum("ti,to->io", x, g, precision="highest"),
    )


_matmul = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0], nondiff_argnums=(0,))
_matmul.defvjp(_forward, _backward)


def linear(
    x: jax.Array, kernel: jax.Array, *_: Any, rounds: Formats = (VALUES, GRADIENTS), **__: Any
) -> jax.Array:
    """The `dot_general` of an nnx.Linear. `kernel` comes from `dequantize` already."""
    return _matmul(rounds, x.reshape(-1, x.shape[-1]), kernel).reshape(*x.shape[:-1], -1)


def _product(x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, Any]:
    saved = [jax.lax.optimization_barrier(_with_scale(each, VALUES)) for each in (x, kernel)]
    left, right = (dequantize(x8, scale, x.dtype) for x8, scale in saved)
    return left @ right, saved


def _product_backward(saved: Any, g: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, kernel = (dequantize(x8, scale, g.dtype) for x8, scale in saved)
    return _backward((GRADIENTS,), (x, kernel), g)


# Of two matrices that nobody has rounded. It saves them in FP8, so the backward pass has the
# pattern also where a scan hands them over.
product = jax.custom_vjp(lambda x, kernel: _product(x, kernel)[0])
product.defvjp(_product, _product_backward)
