"""Large fp32 matmuls and convolutions in bf16.

Both operands are cast, and the result is cast back, so everything around them stays in fp32 and XLA
removes the casts that meet. The gradient follows, since the edit comes before differentiation. A
lowering rule could not tell these from the products that must be exact, such as RoPE's angles.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from jaxrig.hooks import jaxprs
from jaxrig.hooks.jaxprs import Atom, Equation
from jaxrig.rewrite import record
from jaxrig.rewrite.body import Body, is_solver
from jaxrig.rewrite.editing import Editor, Pass, is_entered

_OPERATIONS = {"dot_general": "matmul", "conv_general_dilated": "convolution"}
# What turns a small relative error in its argument into a large one.
_PERIODIC = ("sin", "cos", "tan")
_FEEDS_ANGLE, _FEEDS_SOLVER = "its result is an angle", "its result goes into a linear solve"


def _needing_precision(body: Body) -> dict[Var, str]:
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


def _obstacle(
    body: Body, equation: Equation, min_flops: float, sensitive: dict[Var, str]
) -> str | None:
    """Why it stays as it is. This list is the whole policy."""
    dtypes = {atom.aval.dtype for atom in (*equation.invars, *equation.outvars)}
    wide = jnp.dtype(jnp.float32)
    if not dtypes <= {wide, jnp.dtype(jnp.bfloat16)}:
        return record.NOT_FP32
    if all(atom.aval.dtype != wide for atom in equation.invars):
        return record.NOT_FP32
    if not any(map(body.is_learned, equation.invars)):
        return record.NO_PARAMETERS
    if jaxprs.products(equation) == 1:
        return record.NO_SUM
    if jaxprs.flops(equation) < min_flops:
        return record.SMALL
    if equation.params["precision"] is not None:
        return "it states a precision"
    return sensitive.get(equation.outvars[0])


def _cast(atom: Atom, result: Atom, place: Equation) -> Equation:
    params = {"new_dtype": result.aval.dtype, "weak_type": False, "sharding": None}
    return place.replace([atom], [result], jax.lax.convert_element_type_p, params)


def _lowered(equation: Equation) -> list[Equation]:
    def narrow(atom: Atom) -> Var:
        return Var(atom.aval.update(dtype=jnp.dtype(jnp.bfloat16), weak_type=False))

    before, operands = [], []
    for atom in equation.invars:
        if atom.aval.dtype == jnp.bfloat16:
            operands.append(atom)
        else:
            operands.append(narrow(atom))
            before.append(_cast(atom, operands[-1], equation))
    (result,) = equation.outvars
    params = equation.params | {"preferred_element_type": jnp.dtype(jnp.bfloat16)}
    if result.aval.dtype == jnp.bfloat16:
        return [*before, equation.replace(invars=operands, params=params)]
    product = narrow(result)
    itself = equation.replace(invars=operands, outvars=[product], params=params)
    return [*before, itself, _cast(product, result, equation)]


def _note_those_inside(editor: Editor, body: Body, equation: Equation) -> None:
    where = "a linear solve" if is_solver(equation) else equation.primitive.name
    for inner in jaxprs.equations_of(*jaxprs.inner_jaxprs(equation)):
        if operation := _OPERATIONS.get(inner.primitive.name):
            small = jaxprs.flops(inner) < editor.settings.min_flops
            reason = record.SMALL if small else f"it is inside {where}"
            enclosing = (*body.enclosing, equation)
            editor.note(enclosing, inner, rewrite="bf16", operation=operation, reason=reason)


def _edit(editor: Editor, body: Body, equations: Iterable[Equation]) -> Iterator[Equation]:
    sensitive = _needing_precision(body)
    for equation in equations:
        operation = _OPERATIONS.get(equation.primitive.name)
        if not body.is_original(equation) or is_entered(equation):
            yield equation
        elif operation is None:
            _note_those_inside(editor, body, equation)
            yield equation
        else:
            exclusion = editor.exclusion(body, equation)
            reason = _obstacle(body, equation, editor.settings.min_flops, sensitive) or exclusion
            editor.note(
                body.enclosing, equation, rewrite="bf16", operation=operation, reason=reason
            )
            yield from [equation] if reason else _lowered(equation)


def _summary(entries: Sequence[record.Entry]) -> str:
    changed = Counter(entry.operation for entry in entries if not entry.reason)
    parts = [record.counted(changed[name], name) for name in _OPERATIONS.values() if changed[name]]
    return f"{' and '.join(parts)} in bf16"


PASS = Pass(name="bf16", edit=_edit, summary=_summary)
