"""Wide linear layers in FP8, by the built-in model's own code.

Each operand costs a search for its largest value and a second copy, so only a matmul that is wide
in all three directions gains. The head is never taken: its errors go straight into the loss.
A matmul that is left here, or that measuring finds too far off, goes on to `bf16`.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import jax
import jax.numpy as jnp

from jaxrig import fp8
from jaxrig.hooks import jaxprs
from jaxrig.hooks.jaxprs import Equation
from jaxrig.rewrite import bf16, record
from jaxrig.rewrite.body import Body
from jaxrig.rewrite.editing import Editor, Pass

NAME = "fp8"
_MULTIPLE = 16  # cuBLAS takes no other lengths


def _is_linear(equation: Equation) -> bool:
    is_matmul = equation.primitive.name == "dot_general"
    return is_matmul and not equation.params["dimension_numbers"][1][0]


def _lengths(linear: Equation) -> list[int]:
    inner = jaxprs.products(linear)
    return [inner, *(atom.aval.size // inner for atom in linear.invars)]


def _reaches_linear(body: Body, start: Equation) -> bool:
    """Also beyond this level."""
    reached, seen = [start], {start}
    for equation in reached:
        users = {user for var in equation.outvars for user in body.users(var)} - seen
        inside = jaxprs.equations_of(*(j for user in users for j in jaxprs.inner_jaxprs(user)))
        if any(map(_is_linear, (*users, *inside))):
            return True
        seen |= users
        reached += users
    is_returned = any(body.is_returned(var) for each in reached for var in each.outvars)
    if not (is_returned and body.parent):
        return False
    return _reaches_linear(body.parent, body.enclosing[-1])


def _obstacle(editor: Editor, body: Body, linear: Equation) -> str | None:
    lengths, least = _lengths(linear), editor.settings.fp8_width
    if min(lengths) < least:
        return record.NARROW
    if editor.eager:
        return "FP8 needs jax.jit around the step"
    if any(length % _MULTIPLE for length in lengths):
        return f"FP8 needs lengths that divide by {_MULTIPLE}"
    if not _reaches_linear(body, linear):
        return record.HEAD
    if error := editor.error(body.site(linear, NAME)):
        return f"in FP8 it {record.would_be_off(error)}"
    return None


def _in_fp8(linear: Equation, swapped: bool, *operands: jax.Array) -> jax.Array:
    """`swapped`: the weight is the left operand."""
    contracting, _ = linear.params["dimension_numbers"]

    def as_rows(x: jax.Array, axes: Sequence[int]) -> jax.Array:
        summed_last = jnp.moveaxis(x.astype(jnp.bfloat16), axes, range(-len(axes), 0))
        return summed_last.reshape(-1, jaxprs.products(linear))

    left, right = map(as_rows, operands, contracting)
    x, weight = (right, left.T) if swapped else (left, right.T)
    product, wanted = fp8.product(x, weight), linear.outvars[0].aval
    return jnp.copy((product.T if swapped else product).reshape(wanted.shape).astype(wanted.dtype))


def _edit(editor: Editor, body: Body, equations: Iterable[Equation]) -> Iterator[Equation]:
    sensitive = bf16.needing_precision(body)
    for equation in equations:
        if not (body.is_original(equation) and _is_linear(equation)):
            yield equation
            continue
        needs_more = bf16.obstacle(editor, body, equation, sensitive)
        if needs_more or editor.exclusion(body, equation) or editor.kept(body, equation):
            yield equation  # and `bf16` tells why
            continue
        reason = _obstacle(editor, body, equation)
        editor.note(body.enclosing, equation, rewrite=NAME, operation="matmul", reason=reason)
        if reason:
            yield equation
            continue
        left, right = map(body.depth_of, equation.invars)
        function = partial(_in_fp8, equation, left < right)
        jaxpr = jaxprs.traced(function, equation.invars, equation, body.enclosing)
        editor.rounds(body, body.site(equation), equation, rounded=partial(bf16.rounded, equation))
        editor.rounds(body, body.site(equation, NAME), equation, rounded=function)
        yield from jaxprs.in_place_of(equation, jaxpr, equation.invars)


def _summary(entries: Sequence[record.Entry]) -> str:
    return f"{record.counted(sum(not each.reason for each in entries), 'matmul')} in FP8"


PASS = Pass(name=NAME, edit=_edit, summary=_summary, doing="FP8 in")
