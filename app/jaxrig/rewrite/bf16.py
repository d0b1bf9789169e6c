"""Large fp32 matmuls and convolutions in bf16.

Both operands are cast, and the result is cast back, so everything around them stays in fp32 and XLA
removes the casts that meet. The gradient follows, since the edit comes before differentiation. A
lowering rule could not tell these from the products that must be exact, such as RoPE's angles.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from jaxrig.hooks import jaxprs
from jaxrig.hooks.jaxprs import Atom, Equation
from jaxrig.rewrite import record
from jaxrig.rewrite.body import Body, is_solver
from jaxrig.rewrite.editing import Editor, Pass, is_entered

_BITS = {"exponent_bits": 8, "mantissa_bits": 7}
_SIXTEEN_BITS = (jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16))
_LAYOUTS = ("broadcast_in_dim", "reshape", "squeeze", "transpose", "sharding_constraint")
_OPERATIONS = {"dot_general": "matmul", "conv_general_dilated": "convolution"}
# What turns a small relative error in its argument into a large one.
_PERIODIC = ("sin", "cos", "tan")
_FEEDS_ANGLE, _FEEDS_SOLVER = "its result is an angle", "its result goes into a linear solve"


def short(x: Any) -> Any:
    """An fp32 array with the digits that bf16 keeps."""
    x = jnp.asarray(x)
    return jax.lax.reduce_precision(x, **_BITS) if x.dtype == jnp.float32 else x


def rounded(equation: Equation, *operands: Any) -> Any:
    return short(equation.primitive.bind(*map(short, operands), **equation.params))


def needing_precision(body: Body) -> dict[Var, str]:
    """The values that reach an angle or a solver with no matmul in between, and the reason."""
    reasons: dict[Var, str] = {}
    for equation in reversed(body.equations):
        if equation.primitive.name in _OPERATIONS:
            continue
        reason = next((reasons[var] for var in equation.outvars if var in reasons), None)
        if equation.primitive.name in _PERIODIC:
            reason = _FEEDS_ANGLE
        elif is_solver(equation):
            reason = _FEEDS_SOLVER
        if reason:
            reasons |= dict.fromkeys(jaxprs.variables(equation.invars), reason)
    return reasons


def _made_by(body: Body, atom: Atom) -> Equation | None:
    """Behind any change of its layout."""
    maker = body.maker(atom)
    while maker and maker.primitive.name in _LAYOUTS:
        maker = body.maker(maker.invars[0])
    return maker


def _is_cast_up(body: Body, equation: Equation) -> bool:
    """Whether a script in 16 bits asks for fp32 here. Weights that are only stored so do not."""
    makers = filter(None, (_made_by(body, atom) for atom in equation.invars))
    casts = [each for each in makers if each.primitive.name == "convert_element_type"]
    narrow = [each.invars[0] for each in casts if each.invars[0].aval.dtype in _SIXTEEN_BITS]
    return len(narrow) == len(equation.invars) or any(_made_by(body, atom) for atom in narrow)


def obstacle(
    editor: Editor, body: Body, equation: Equation, sensitive: dict[Var, str]
) -> str | None:
    """Why it stays as it is, whatever its numbers. All others are measured."""
    dtypes = {atom.aval.dtype for atom in (*equation.invars, *equation.outvars)}
    if not dtypes <= {jnp.dtype(jnp.float32), jnp.dtype(jnp.bfloat16)}:
        return record.NOT_FP32
    if not editor.takes(body, equation):
        return record.NO_PARAMETERS
    if jaxprs.products(equation) == 1:
        return record.NO_SUM
    if editor.sized(equation) < editor.settings.min_flops:
        return record.SMALL
    if jaxprs.states_precision(equation):
        return "it states a precision"
    if _is_cast_up(body, equation):
        return "the script casts it up to fp32"
    return sensitive.get(equation.outvars[0])


def cast(atom: Atom, result: Atom, place: Equation, on_cpu: bool) -> list[Equation]:
    """XLA:CPU may skip a cast's rounding. It never skips reduce_precision, nor its gradient."""

    def convert(source: Atom, target: Atom) -> Equation:
        params = {"new_dtype": target.aval.dtype, "weak_type": False, "sharding": None}
        return place.replace([source], [target], jax.lax.convert_element_type_p, params)

    def shorten(source: Atom, target: Atom) -> Equation:
        return place.replace([source], [target], jax.lax.reduce_precision_p, _BITS)

    if not on_cpu:
        return [convert(atom, result)]
    if result.aval.dtype == jnp.bfloat16:
        between = Var(atom.aval)
        return [shorten(atom, between), convert(between, result)]
    between = Var(result.aval)
    return [convert(atom, between), shorten(between, result)]


def narrow(atom: Atom) -> Var:
    return Var(atom.aval.update(dtype=jnp.dtype(jnp.bfloat16), weak_type=False))


def _lowered(equation: Equation, on_cpu: bool) -> list[Equation]:
    before, operands = [], []
    for atom in equation.invars:
        if atom.aval.dtype == jnp.bfloat16:
            operands.append(atom)
        else:
            operands.append(narrow(atom))
            before += cast(atom, operands[-1], equation, on_cpu)
    (result,) = equation.outvars
    params = equation.params | {"preferred_element_type": jnp.dtype(jnp.bfloat16)}
    if result.aval.dtype == jnp.bfloat16:
        return [*before, equation.replace(invars=operands, params=params)]
    product = narrow(result)
    itself = equation.replace(invars=operands, outvars=[product], params=params)
    return [*before, itself, *cast(product, result, equation, on_cpu)]


def _note_those_inside(editor: Editor, body: Body, equation: Equation) -> None:
    where = "a linear solve" if is_solver(equation) else equation.primitive.name
    for inner in jaxprs.equations_of(*jaxprs.inner_jaxprs(equation)):
        if operation := _OPERATIONS.get(inner.primitive.name):
            small = editor.sized(inner) < editor.settings.min_flops
            reason = record.SMALL if small else f"it is inside {where}"
            enclosing = (*body.enclosing, equation)
            editor.note(enclosing, inner, rewrite="bf16", operation=operation, reason=reason)


def _edit(editor: Editor, body: Body, equations: Iterable[Equation]) -> Iterator[Equation]:
    sensitive = needing_precision(body)
    for equation in equations:
        operation = _OPERATIONS.get(equation.primitive.name)
        if not body.is_original(equation) or is_entered(equation):
            yield equation
        elif operation is None:
            _note_those_inside(editor, body, equation)
            yield equation
        else:
            exclusion, error = editor.exclusion(body, equation), None
            reason = obstacle(editor, body, equation, sensitive) or exclusion
            if all(atom.aval.dtype != jnp.float32 for atom in equation.invars):
                reason = record.NOT_FP32
            if reason is None:
                reason, error = editor.kept(body, equation), editor.error(body.site(equation))
            fields = {"operation": operation, "reason": reason, "error": error}
            editor.note(body.enclosing, equation, rewrite="bf16", **fields)
            if reason:
                yield equation
            else:
                editor.rounds(
                    body, body.site(equation), equation, rounded=partial(rounded, equation)
                )
                yield from _lowered(equation, on_cpu=editor.settings.capability is None)


def _summary(entries: Sequence[record.Entry]) -> str:
    changed = Counter(entry.operation for entry in entries if not entry.reason)
    parts = [record.counted(changed[name], name) for name in _OPERATIONS.values() if changed[name]]
    return f"{' and '.join(parts)} in bf16"


PASS = Pass(name="bf16", edit=_edit, summary=_summary)
