"""In a sharded step, gather each weight where it meets the batch.

With shardings only at a step's edges, XLA may as well move the activations, which takes twice as
long. So a weight is constrained to be whole at its matmul, in the forward and the backward pass,
and the result to be split by example. A constraint changes no number.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
from jax.extend.core import Var

from jaxrig.hooks import jaxprs
from jaxrig.hooks.jaxprs import Atom, Equation, Jaxpr

_LEVELS = ("jit", "scan", "remat2", "checkpoint")
_MEETINGS = (*jaxprs.PRODUCTS, "gather")


@cache
def _constraint(sharding: Any, aval: Any) -> Equation:
    return jax.make_jaxpr(lambda x: jax.lax.with_sharding_constraint(x, sharding))(aval).eqns[0]


def _constrained(atom: Atom, sharding: Any, place: Equation, result: Atom = None) -> Equation:
    like = _constraint(sharding, atom.aval)
    return place.replace([atom], [result or Var(atom.aval)], like.primitive, like.params)


def _axes_from_batch(meeting: Equation, weight: int) -> Sequence[int]:
    """Of its result, those that may count the examples."""
    if meeting.primitive.name == "conv_general_dilated":
        return meeting.params["dimension_numbers"].out_spec[:1]
    rank = meeting.outvars[0].aval.ndim
    if meeting.primitive.name == "gather":
        return range(rank)[:1]
    (contracting, _), (shared, _) = meeting.params["dimension_numbers"]
    own = meeting.invars[1 - weight].aval.ndim - len(contracting) - len(shared)
    return range(rank - own, rank) if weight == 0 else range(len(shared), len(shared) + own)


@dataclass(frozen=True, kw_only=True)
class Gatherer:
    examples: int
    at_rest: Callable[[Any], Any]  # the sharding of a weight of that shape
    split_along: Callable[[int | None], Any]

    def edit(self, jaxpr: Jaxpr, is_data: Sequence[bool]) -> tuple[Jaxpr, list[bool]]:
        """`is_data` tells which arguments come from the batch. Also returns which results do."""
        inner = jaxprs.opened(jaxpr)
        data = {var for var, flag in zip(inner.invars, is_data, strict=True) if flag}
        cast: set[Atom] = set()

        def flags(atoms: Sequence[Atom]) -> list[bool]:
            return [isinstance(atom, Var) and atom in data for atom in atoms]

        equations = []
        for equation in inner.eqns:
            name, given = equation.primitive.name, flags(equation.invars)
            made = [any(given)] * len(equation.outvars)
            if name == "convert_element_type":
                cast.update(equation.outvars)
            if name in _LEVELS and any(given):
                body, made = self.edit(equation.params["jaxpr"], given)
                equations.append(equation.replace(params=equation.params | {"jaxpr": body}))
            elif name in _MEETINGS and any(given) and not all(given):
                equations += self._meeting(equation, given.index(False), cast)
            else:
                equations.append(equation)
            data.update(var for var, flag in zip(equation.outvars, made, strict=True) if flag)
        return jaxprs.rebuilt(jaxpr, equations, inner.outvars), flags(inner.outvars)

    def _meeting(self, equation: Equation, weight: int, cast: set[Atom]) -> list[Equation]:
        operands, (result,) = list(equation.invars), equation.outvars
        at_rest = self.at_rest(operands[weight].aval)
        if at_rest.is_fully_replicated or not isinstance(operands[weight], Var):
            return [equation]
        whole = self.split_along(None)
        # A cast is held on the shards, or XLA would gather fp32 and cast afterwards.
        shardings = [at_rest, whole] if operands[weight] in cast else [whole]
        before = []
        for sharding in shardings:
            before.append(_constrained(operands[weight], sharding, equation))
            (operands[weight],) = before[-1].outvars
        shape = result.aval.shape
        axes = [
            axis for axis in _axes_from_batch(equation, weight) if not shape[axis] % self.examples
        ]
        if not axes:
            return [*before, equation.replace(invars=operands)]
        exact = [axis for axis in axes if shape[axis] == self.examples]
        split = self.split_along((exact or axes)[0])
        product = Var(result.aval)
        itself = equation.replace(invars=operands, outvars=[product])
        return [*before, itself, _constrained(product, split, equation, result)]
