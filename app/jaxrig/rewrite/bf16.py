"""Large fp32 matmuls and convolutions in bf16.

Both operands are cast, and the result is cast back, so everything around them stays in fp32 and XLA
removes the casts that meet. The gradient follows, since the edit comes before differentiation. A
lowering rule could not tell these from the products that must be exact, such as RoPE's angles.
"""

import math

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from jaxrig.hooks import jaxprs
from jaxrig.hooks.jaxprs import Atom, Equation
from jaxrig.rewrite import record
from jaxrig.rewrite.body import Body, is_solver

OPERATIONS = {"dot_general": "matmul", "conv_general_dilated": "convolution"}
# What turns a small relative error in its argument into a large one.
_PERIODIC = ("sin", "cos", "tan")
_FEEDS_ANGLE, _FEEDS_SOLVER = "its result is an angle", "its result goes into a linear solve"


def _summed(equation: Equation) -> int:
    """How many products make one number of the result."""
    if equation.primitive.name == "dot_general":
        (contracting, _), _ = equation.params["dimension_numbers"]
        return math.prod(equation.invars[0].aval.shape[axis] for axis in contracting)
    kernel = equation.invars[1].aval
    return kernel.size // kernel.shape[equation.params["dimension_numbers"].rhs_spec[0]]


def flops(equation: Equation) -> int:
    return 2 * equation.outvars[0].aval.size * _summed(equation)


def needing_precision(body: Body) -> dict[Var, str]:
    """The values that reach an angle or a solver with no matmul in between, and the reason."""
    reasons: dict[Var, str] = {}
    for equation in reversed(body.equations):
        if equation.primitive.name in OPERATIONS:
            continue
        reason = next((reasons[var] for var in equation.outvars if var in reasons), None)
        if equation.primitive.name in _PERIODIC:
            reason = _FEEDS_ANGLE
        elif is_solver(equation):
            reason = _FEEDS_SOLVER
        if reason:
            reasons |= dict.fromkeys(jaxprs.variables(equation.invars), reason)
    return reasons


def obstacle(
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
    if _summed(equation) == 1:
        return record.NO_SUM
    if flops(equation) < min_flops:
        return record.SMALL
    if equation.params["precision"] is not None:
        return "it states a precision"
    return sensitive.get(equation.outvars[0])


def _cast(atom: Atom, result: Atom, place: Equation) -> Equation:
    params = {"new_dtype": result.aval.dtype, "weak_type": False, "sharding": None}
    return place.replace([atom], [result], jax.lax.convert_element_type_p, params)


def lowered(equation: Equation) -> list[Equation]:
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
