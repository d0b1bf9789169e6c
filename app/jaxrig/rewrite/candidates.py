"""What looks like attention at a glance, so that one that does not match can be reported."""

from collections.abc import Iterator
from dataclasses import dataclass

from jaxrig.hooks.jaxprs import Equation
from jaxrig.rewrite.body import Body

_FARTHEST = 64  # equations, from a matmul to the exponential or from that to the next matmul


@dataclass(frozen=True)
class Candidate:
    first: Equation
    second: Equation
    dropout: Equation | None


def _is_matmul(equation: Equation) -> bool:
    return equation.primitive.name == "dot_general"


def _matmul_before(body: Body, exponential: Equation) -> Equation | None:
    """The nearest, by way of values of the scores' size."""
    size, reached = exponential.outvars[0].aval.size, [exponential]
    for equation in reached:
        if _is_matmul(equation):
            return equation
        for atom in equation.invars:
            maker = body.maker(atom)
            same_size = getattr(atom.aval, "size", None) == size
            if maker and same_size and maker not in reached and len(reached) < _FARTHEST:
                reached.append(maker)
    return None


def _after(body: Body, exponential: Equation) -> list[Equation]:
    """What takes it, or a value of its size that is made of it, up to and with any matmul."""
    size, reached = exponential.outvars[0].aval.size, [exponential]
    for equation in reached:
        if _is_matmul(equation) or len(reached) >= _FARTHEST:
            continue
        for var in equation.outvars:
            if getattr(var.aval, "size", None) == size:
                reached += [user for user in body.users(var) if user not in reached]
    return reached


def find(body: Body) -> Iterator[Candidate]:
    following: dict[Equation, list[Equation]] = {}
    for equation in body.equations:
        if equation.primitive.name == "exp" and (first := _matmul_before(body, equation)):
            following.setdefault(first, []).extend(_after(body, equation))
    for first, equations in following.items():
        second = next(filter(_is_matmul, equations), None)
        if second and any(each.primitive.name == "reduce_sum" for each in equations):
            between = (each for each in equations if not _is_matmul(each))
            dropout = next((e for e in between if any(map(body.is_random, e.invars))), None)
            yield Candidate(first, second, dropout)
