"""The replacement of an attention: its operands in the kernel's layout, the kernel, and back.

It reads its sizes from its arguments, so the very code that runs is compared on small ones.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxrig.rewrite import masks
from jaxrig.rewrite.attention import WIDTH, Attention, Operand
from jaxrig.rewrite.masks import Form

Kernel = Callable[..., jax.Array]  # as jax.nn.dot_product_attention
WIDTH_MULTIPLE = 8
_LOWEST_BIAS = -3e4  # it hides a score, and fp16 holds it


def _padded(x: jax.Array, axis: int, length: int, value: Any = 0) -> jax.Array:
    widths = [(0, length - size if n == axis else 0) for n, size in enumerate(x.shape)]
    return jnp.pad(x, widths, constant_values=value) if x.shape[axis] < length else x


def _rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def kernel_width(form: Form, key_width: int, value_width: int) -> int:
    key_width *= 2 if form.absorbs_rows else 1
    return _rounded_up(max(key_width, value_width), WIDTH_MULTIPLE)


def _per_query(x: jax.Array) -> jax.Array:
    """[batch, heads, queries, 1] to [batch, queries, heads, 1]"""
    return x.swapaxes(1, 2)


def _call(
    kernel: Kernel, form: Form, q: jax.Array, k: jax.Array, v: jax.Array, bias: jax.Array | None
) -> jax.Array:
    """JAX takes only even lengths for cuDNN, and cuDNN only some widths. Zeros fill the rest."""
    (batch, queries, heads, _), keys, value_width = q.shape, k.shape[1], v.shape[3]
    width = _rounded_up(max(q.shape[3], value_width), WIDTH_MULTIPLE)
    rows, columns = _rounded_up(queries, 2), _rounded_up(keys, 2)
    q = _padded(_padded(q, 1, rows), 3, width)
    k, v = (_padded(_padded(x, 1, columns), 3, width) for x in (k, v))
    options: dict[str, Any] = {"scale": form.scale, "is_causal": form.causal}
    if form.window:
        options["local_window_size"] = (form.window - 1, 0)
    if bias is not None:
        shape = (bias.shape[0], heads if form.learned else bias.shape[1], queries, keys)
        bias = _padded(_padded(jnp.broadcast_to(bias, shape), 2, rows), 3, columns, _LOWEST_BIAS)
        options |= {"mask": bias == 0} if form.extra == "mask" else {"bias": bias}
    elif keys < columns and not form.causal:
        options["key_value_seq_lengths"] = jnp.full(batch, keys, jnp.int32)
    return kernel(q, k, v, **options)[:, :queries, :, :value_width]


def _with_masks(
    kernel: Kernel, form: Form, qkv: Sequence[jax.Array], total: jax.Array, kept: jax.Array
) -> jax.Array:
    q, k, v = qkv
    top = jax.lax.stop_gradient(total.max(-1, keepdims=True))
    hidden = _per_query(~kept.any(-1, keepdims=True))
    if form.hides_rows:
        q = jnp.where(hidden, 0, q)
    if form.absorbs_rows:
        # In such a row the scores count for nothing, and yet have their gradient. A second half of
        # each head takes their value away again, and passes none.
        absorbed = _per_query(jnp.abs(top) >= masks.ABSORBING)
        q = jnp.concatenate([q, jax.lax.stop_gradient(jnp.where(absorbed, -q, 0))], -1)
        k = jnp.concatenate([k, jax.lax.stop_gradient(k)], -1)
    # Less each row's largest, a bias keeps its precision in 16 bits, and no row is all hidden.
    bias = jnp.maximum(jnp.where(jnp.isneginf(top), 0, total - top), _LOWEST_BIAS)
    return _call(kernel, form, q, k, v, bias if form.learned else jax.lax.stop_gradient(bias))


def replacement(attention: Attention, form: Form, kernel: Kernel, *inputs: jax.Array) -> jax.Array:
    """The second matmul's result, from `attention.inputs`."""
    query, key, value, *rest = inputs
    sizes = masks.sizes_of(attention, [query.shape, key.shape])

    def tokens_first(
        x: jax.Array, operand: Operand, tokens: int, heads: Sequence[int]
    ) -> jax.Array:
        """[batch, tokens, heads, width]"""
        groups = (attention.batch, [tokens], heads, [WIDTH])
        widths = sizes | {WIDTH: x.shape[operand.axes.index(WIDTH)]}
        whole = [math.prod(widths[label] for label in group) for group in groups]
        return jnp.broadcast_to(masks.arranged(x, operand.axes, groups, widths, jnp), whole)

    query_heads = (*attention.heads, *attention.groups)
    q = tokens_first(query, attention.query, attention.queries, query_heads)
    k = tokens_first(key, attention.key, attention.keys, attention.heads)
    v = tokens_first(value, attention.value, attention.keys, attention.heads)
    steps = attention.steps
    operands = [
        masks.like_scores(attention, s, x, sizes, jnp) for s, x in zip(steps, rest, strict=True)
    ]
    for index in form.factors:
        factor = _per_query(operands[index])
        q = q * factor if steps[index].kind == "mul" else q / factor
    if form.extra:
        out = _with_masks(kernel, form, (q, k, v), *masks.replayed(steps, operands, jnp))
    else:
        out = _call(kernel, form, q, k, v, None)
    if attention.zeroing:
        _, kept = masks.replayed(
            [attention.zeroing], [operands[steps.index(attention.zeroing)]], jnp
        )
        out = jnp.where(_per_query(kept.any(-1, keepdims=True)), out, 0)

    sizes[WIDTH] = out.shape[-1]
    order = [*attention.batch, attention.queries, *query_heads, WIDTH]
    wanted = [label for label in attention.result_axes if label is not None]
    out = out.reshape([sizes[label] for label in order]).transpose([order.index(a) for a in wanted])
    return out.reshape([1 if label is None else sizes[label] for label in attention.result_axes])
