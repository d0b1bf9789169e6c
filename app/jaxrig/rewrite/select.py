"""Pick each row's label by a comparison and a sum, in place of a gather.

The gradient of a gather is scattered into zeros, so XLA writes an fp32 array as large as the
logits. That of a select fuses with the softmax's. The numbers are the same.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import GatherScatterMode

from jaxrig.hooks import jaxprs
from jaxrig.hooks.jaxprs import Atom, Equation
from jaxrig.rewrite import record
from jaxrig.rewrite.body import Body
from jaxrig.rewrite.editing import Editor, Pass

_FEWEST_CLASSES = 256  # with fewer, the logits are small beside the other activations


def _long(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size > 1]


def _counts_rows(editor: Editor, body: Body, column: Atom, axis: int, rows: list[int]) -> bool:
    """Whether it is the `arange` of `logits[arange(n), labels]`, for that axis of `rows`."""
    value = editor.known.value(body, column)
    if value is None:
        return False
    spread = np.broadcast_to(value, column.aval.shape).reshape(rows)
    return np.array_equal(spread, np.indices(rows)[axis])


def _class_axis(editor: Editor, body: Body, gather: Equation) -> int | None:
    """If it takes one number from each row along an axis, and leaves the rows in their order."""
    (logits, indices), numbers = gather.invars, gather.params["dimension_numbers"]
    shape, indexed = logits.aval.shape, numbers.start_index_map
    if set(gather.params["slice_sizes"]) != {1} or not indexed:
        return None
    axis = indexed[-1]
    rows = [size for index, size in enumerate(shape) if index != axis]
    if shape[axis] < _FEWEST_CLASSES or _long(rows) != _long(indices.aval.shape[:-1]):
        return None
    batched = sorted(
        zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    )
    if [index for _, index in batched] != sorted(index for _, index in batched):
        return None
    told = {*indexed, *numbers.operand_batching_dims}
    if any(size > 1 and index not in told for index, size in enumerate(shape)):
        return None
    if len(indexed) == 1:
        return axis
    joined = body.maker(indices)
    if not joined or joined.primitive.name != "concatenate" or len(joined.invars) != len(indexed):
        return None
    columns = zip(joined.invars, indexed[:-1], strict=False)
    in_order = all(_counts_rows(editor, body, c, n - (n > axis), rows) for c, n in columns)
    return axis if in_order and not batched else None


def _selected(gather: Equation, axis: int, logits: jax.Array, indices: jax.Array) -> Any:
    classes, fills = logits.shape[axis], gather.params["mode"] == GatherScatterMode.FILL_OR_DROP
    labels = indices[..., -1].reshape(*logits.shape[:axis], 1, *logits.shape[axis + 1 :])
    labels = labels.astype(jnp.promote_types(labels.dtype, jnp.int16))
    labels = labels if fills else jnp.clip(labels, 0, classes - 1)
    is_label = jax.lax.broadcasted_iota(jnp.int32, logits.shape, axis) == labels
    picked = jnp.where(is_label, logits, 0).sum(axis, keepdims=True)
    if fills:
        picked = jnp.where((labels >= 0) & (labels < classes), picked, gather.params["fill_value"])
    return jnp.copy(picked.reshape(gather.outvars[0].aval.shape))


def _is_models(body: Body, logits: Atom) -> bool:
    """A frozen copy's too, so that equal weights give equal sums."""
    return body.is_learned(logits) or (jaxprs.is_float(logits) and body.depth_of(logits) > 0)


def _edit(editor: Editor, body: Body, equations: Iterable[Equation]) -> Iterator[Equation]:
    for equation in equations:
        is_gather = equation.primitive.name == "gather" and body.is_original(equation)
        axis = None
        if is_gather and _is_models(body, equation.invars[0]):
            is_placed = equation.invars[0].aval.sharding.mesh.explicit_axes
            axis = None if is_placed else _class_axis(editor, body, equation)
        if axis is None or editor.exclusion(body, equation):
            yield equation
            continue
        function = partial(_selected, equation, axis)
        jaxpr = jaxprs.traced(function, equation.invars, equation, body.enclosing)
        editor.note(body.enclosing, equation, rewrite="select", operation="lookup")
        yield from jaxprs.in_place_of(equation, jaxpr, equation.invars)


def _summary(entries: Sequence[record.Entry]) -> str:
    return f"{record.counted(len(entries), 'lookup')} of labels by a select"


PASS = Pass(name="select", edit=_edit, summary=_summary)
