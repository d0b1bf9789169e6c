"""The replacement of an attention: its operands in the kernel's layout, the kernel, and back.

The kernel takes a scale and then adds one bias. So the steps between the first matmul and the
softmax are replayed on scores of zero, and the result is that bias. Where the masks are constants
`form_of` looks at them, since the kernel skips the hidden half of a causal attention only if it is
told so. `replacement` reads its sizes from its arguments, so the very code that runs is compared on
small ones.

A row that is masked whole needs care. The script's softmax spreads it evenly, as all its scores
have become the fill, or have been rounded away beside an added -1e9. The kernel would not.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig.hardware.cudnn import LENGTH_MULTIPLE, WIDTH_MULTIPLE, masked_length
from jaxrig.rewrite.attention import WIDTH, Attention, Axes, Mismatch, Operand, Step
from jaxrig.rewrite.body import Body, Known
from jaxrig.rewrite.bounds import kept_at_most

Kernel = Callable[..., jax.Array]  # as jax.nn.dot_product_attention
_LOWEST_BIAS = -3e4  # it hides a score, and fp16 holds it
HIDING = 1e3  # a score that is lowered by this much has no weight
ABSORBING = 1e7  # beside this, fp32 loses a score


@dataclass(frozen=True, kw_only=True)
class Form:
    scale: float = 1.0
    factors: tuple[int, ...] = ()  # the steps that scale the queries, as they are no constants
    causal: bool = False
    window: int | None = None  # keys, the query's own included
    extra: Literal["mask", "bias"] | None = None  # what the kernel needs besides
    learned: bool = False  # whether the bias has a gradient
    hides_rows: bool = False  # a mask may cover a row
    absorbs_rows: bool = False  # a bias may

    def __str__(self) -> str:
        parts = [f"a window of {self.window}" if self.window else "causal"] if self.causal else []
        if self.extra:
            parts.append("a learned bias" if self.learned else f"a {self.extra}")
        return ", ".join(parts) or "no mask"


def arranged(
    x: Any, axes: Axes, groups: Sequence[Sequence[int]], sizes: dict[int, int], xp: Any
) -> Any:
    """With one axis for each group of labels. It has length 1 if `x` varies along none of them."""
    x = x[tuple(0 if label is None else slice(None) for label in axes)] if axes else x
    present = [label for label in axes if label is not None]
    order = [label for group in groups for label in group]
    x = xp.transpose(x, [present.index(label) for label in order if label in present])
    x = x.reshape([sizes[label] if label in present else 1 for label in order])
    wanted = {label for group in groups if set(group) & set(present) for label in group}
    x = xp.broadcast_to(x, [sizes[label] if label in wanted else 1 for label in order])
    return x.reshape([math.prod(sizes[a] for a in group if a in wanted) for group in groups])


def like_scores(attention: Attention, step: Step, x: Any, sizes: dict[int, int], xp: Any) -> Any:
    """[batch, heads, queries, keys]"""
    heads = (*attention.heads, *attention.groups)
    groups = (attention.batch, heads, [attention.queries], [attention.keys])
    return arranged(x, step.operand.axes, groups, sizes, xp)


def sizes_of(attention: Attention, shapes: Sequence[Sequence[int]]) -> dict[int, int]:
    """By label, from the shapes of queries and keys."""
    pairs = zip((attention.query, attention.key), shapes, strict=True)
    return {
        label: size
        for operand, shape in pairs
        for label, size in zip(operand.axes, shape, strict=True)
        if label is not None
    }


def replayed(steps: Sequence[Step], operands: Sequence[Any], xp: Any) -> tuple[Any, Any]:
    """What the steps make of scores of zero, and where no mask has put its fill."""
    total, kept = xp.zeros((1, 1, 1, 1), np.float32), xp.ones((1, 1, 1, 1), bool)
    started = False
    for step, operand in zip(steps, operands, strict=True):
        if step.kind == "mask":
            keeps = operand if step.keeps_where else ~operand
            total, kept = xp.where(keeps, total, np.float32(step.fill)), kept & keeps
        elif step.kind in ("add", "sub"):
            total = total + operand.astype(np.float32) * (1 if step.kind == "add" else -1)
        elif started:
            factor = operand.astype(np.float32)
            total = total * factor if step.kind == "mul" else total / factor
        started |= step.kind not in ("mul", "div")
    return total, kept


def _scaling(attention: Attention, values: Sequence[np.ndarray | None]) -> Form:
    """A constant goes to the kernel. Anything else scales the queries, if it comes first."""
    scale, factors, fills = 1.0, [], []
    started = False
    for index, (step, value) in enumerate(zip(attention.steps, values, strict=True)):
        if step.kind not in ("mul", "div"):
            started = True
            fills += [step.fill] if step.kind == "mask" else []
        elif value is not None and value.size == 1 and 0 < value.item() < math.inf:
            factor = value.item() if step.kind == "mul" else 1 / value.item()
            scale, fills = scale * factor, [fill * factor for fill in fills]
        elif started or attention.keys in step.operand.axes:
            raise Mismatch("the scores are scaled by more than a number")
        else:
            factors.append(index)
    if any(not fill <= -HIDING for fill in fills):
        raise Mismatch(f"a mask's fill of {max(fills):g} does not hide a score")
    return Form(scale=scale, factors=tuple(factors))


def _band(visible: np.ndarray, length: int) -> int | None:
    """How many keys each query sees, if those are its own and the ones just before it."""
    if visible.shape[-2:] != (length, length):
        return None
    width = int(visible[0, 0, -1].sum())
    band = np.tri(length, dtype=bool) & ~np.tri(length, k=-width, dtype=bool)
    return width if width and (visible == band).all() else None


def _may_be_mask(body: Body, known: Known, step: Step) -> bool:
    """Whether what is added could hold a number such as -1e9."""
    ingredients = known.ingredients(body, step.operand.atom)
    return any(each is None or (np.abs(each) >= ABSORBING).any() for each in ingredients)


def _of_constants(form: Form, total: np.ndarray, kept: np.ndarray, length: int) -> Form:
    """As if the steps that are constants were all."""
    visible = total > -HIDING
    top = total.max(-1, keepdims=True)
    plain = not total[visible].any()
    form = replace(form, extra="mask" if plain else "bias")
    form = replace(form, hides_rows=not kept.any(-1).all())
    form = replace(form, absorbs_rows=bool(((np.abs(top) >= ABSORBING) & kept).any()))
    if plain and visible.all():
        return replace(form, extra=None)
    band = _band(visible, length)
    if not band or not (visible | (total <= top - HIDING / 2)).all():  # a slope is no window
        return form
    window = band if band < length else None
    return replace(form, causal=True, window=window, extra=None if plain else "bias")


def _band_of_masks(
    body: Body, known: Known, attention: Attention, sizes: dict[int, int]
) -> int | None:
    """The band that they keep within, whatever the data. They must have one fill and come last, so
    that a row which they empty is the mean of the values."""
    steps = list(dropwhile(lambda step: step.kind in ("mul", "div"), attention.steps))
    if any(step.kind != "mask" or step.fill != steps[0].fill for step in steps):
        return None
    visible = np.ones((1, 1, 1, 1), bool)
    for step in steps:
        bound = kept_at_most(body, known, step)
        if bound.size > 1:
            pairs = zip(step.operand.axes, bound.shape, strict=True)
            operand = Operand(step.operand.atom, tuple(a if n > 1 else None for a, n in pairs))
            visible = visible & like_scores(attention, Step("mask", operand), bound, sizes, np)
    return _band(visible, sizes[attention.keys])


def form_of(body: Body, known: Known, attention: Attention) -> Form:
    """Raises Mismatch."""
    steps = attention.steps
    if any(step.kind == "mask" and step.operand.atom.aval.dtype != bool for step in steps):
        raise Mismatch("the scores are chosen by an index")
    values = [known.value(body, step.operand.atom) for step in steps]
    form = _scaling(attention, values)
    sizes = sizes_of(attention, [attention.query.shape, attention.key.shape])
    pairs = [
        pair for n, pair in enumerate(zip(steps, values, strict=True)) if n not in form.factors
    ]
    constant = [step for step, value in pairs if value is not None]
    operands = [
        like_scores(attention, step, value.reshape(step.operand.apart(value.shape)), sizes, np)
        for step, value in pairs
        if value is not None
    ]
    with np.errstate(all="ignore"):
        total, kept = replayed(constant, operands, np)
    square = sizes[attention.queries] == sizes[attention.keys]
    form = _of_constants(form, total, kept, sizes[attention.keys] if square else 0)

    changing = [step for step, value in pairs if value is None]
    masks = [step for step in changing if step.kind == "mask"]
    added = [step for step in changing if step.kind != "mask"]
    if not changing:
        return form
    added_masks = any(_may_be_mask(body, known, step) for step in added)
    if masks or added_masks:  # an emptied row may spread over later keys
        band = _band_of_masks(body, known, attention, sizes)
        window = band if band != sizes[attention.keys] else None
        form = replace(form, causal=bool(band), window=window)
    added_constant_mask = bool((kept & (np.abs(total) >= ABSORBING)).any())
    return replace(
        form,
        extra="bias" if added or form.extra == "bias" else "mask",
        learned=any(body.is_learned(step.operand.atom) for step in added),
        hides_rows=form.hides_rows or bool(masks),
        absorbs_rows=form.absorbs_rows or added_masks or (bool(masks) and added_constant_mask),
    )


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
    rows, columns = _rounded_up(queries, LENGTH_MULTIPLE), _rounded_up(keys, LENGTH_MULTIPLE)
    if bias is not None:
        rows, columns = masked_length(rows), masked_length(columns)
    q = _padded(_padded(q, 1, rows), 3, width)
    k, v = (_padded(_padded(x, 1, columns), 3, width) for x in (k, v))
    options: dict[str, Any] = {"scale": form.scale, "is_causal": form.causal}
    if form.window:
        options["local_window_size"] = (form.window - 1, 0)
    if bias is not None:
        shape = (bias.shape[0], heads if form.learned else bias.shape[1], queries, keys)
        bias = _padded(_padded(jnp.broadcast_to(bias, shape), 3, columns, _LOWEST_BIAS), 2, rows)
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
        absorbed = _per_query(jnp.abs(top) >= ABSORBING)
        q = jnp.concatenate([q, jax.lax.stop_gradient(jnp.where(absorbed, -q, 0))], -1)
        k = jnp.concatenate([k, jax.lax.stop_gradient(k)], -1)
    # Less each row's largest, a bias keeps its precision in 16 bits, and no row is all hidden.
    bias = jnp.maximum(jnp.where(jnp.isneginf(top), 0, total - top), _LOWEST_BIAS)
    out = _call(kernel, form, q, k, v, bias if form.learned else jax.lax.stop_gradient(bias))
    if form.hides_rows and form.causal:  # such a row has the later keys too
        mean = jnp.repeat(v.mean(1, np.float32, keepdims=True), q.shape[2] // v.shape[2], 2)
        return jnp.where(hidden, mean.astype(out.dtype), out)
    return out


def replacement(attention: Attention, form: Form, kernel: Kernel, *inputs: jax.Array) -> jax.Array:
    """The second matmul's result from `attention.inputs`, each with its merged axes apart."""
    query, key, value, *rest = inputs
    sizes = sizes_of(attention, [query.shape, key.shape])

    def tokens_first(
        x: jax.Array, operand: Operand, tokens: int, heads: Sequence[int]
    ) -> jax.Array:
        """[batch, tokens, heads, width]"""
        groups = (attention.batch, [tokens], heads, [WIDTH])
        widths = sizes | {WIDTH: x.shape[operand.axes.index(WIDTH)]}
        whole = [math.prod(widths[label] for label in group) for group in groups]
        return jnp.broadcast_to(arranged(x, operand.axes, groups, widths, jnp), whole)

    query_heads = (*attention.heads, *attention.groups)
    q = tokens_first(query, attention.query, attention.queries, query_heads)
    k = tokens_first(key, attention.key, attention.keys, attention.heads)
    v = tokens_first(value, attention.value, attention.keys, attention.heads)
    steps = attention.steps
    operands = [like_scores(attention, s, x, sizes, jnp) for s, x in zip(steps, rest, strict=True)]
    for index in form.factors:
        factor = _per_query(operands[index])
        q = q * factor if steps[index].kind == "mul" else q / factor
    if form.extra:
        out = _with_masks(kernel, form, (q, k, v), *replayed(steps, operands, jnp))
    else:
        out = _call(kernel, form, q, k, v, None)
    if attention.zeroing:
        _, kept = replayed([attention.zeroing], [operands[steps.index(attention.zeroing)]], jnp)
        out = jnp.where(_per_query(kept.any(-1, keepdims=True)), out, 0)

    sizes[WIDTH] = out.shape[-1]
    order = [*attention.batch, attention.queries, *query_heads, WIDTH]
    wanted = [label for label in attention.result_axes if label is not None]
    out = out.reshape([sizes[label] for label in order]).transpose([order.index(a) for a in wanted])
    return out.reshape([1 if label is None else sizes[label] for label in attention.result_axes])
