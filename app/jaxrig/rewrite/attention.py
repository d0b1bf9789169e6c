"""An attention that was found in a jaxpr, however it was spelt.

Axes are followed by labels. A label is the number of an axis of the first matmul's result, so it
names the batch, the heads, the queries or the keys wherever a transpose has put them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from jaxrig.hooks.jaxprs import Atom, Equation
from jaxrig.rewrite.body import Body

WIDTH = -1  # the label of a head's own axis, which the scores do not have
Axes = tuple[int | None, ...]  # a label for each axis; None where nothing varies along it
_FARTHEST = 64  # equations, from a matmul to the exponential or from that to the next matmul


class Mismatch(Exception):
    """It looks like attention, and cannot be replaced."""

    def __init__(self, reason: str, place: Equation | None = None) -> None:
        super().__init__(reason)
        self.reason, self.place = reason, place


@dataclass(frozen=True, eq=False)
class Operand:
    """A value from outside the attention."""

    atom: Atom
    axes: Axes


@dataclass(frozen=True, eq=False)
class Step:
    """One thing that is done to the scores before the softmax."""

    kind: Literal["mul", "div", "add", "sub", "mask"]
    operand: Operand
    # Of a mask:
    keeps_where: bool = True
    fill: float = 0.0


@dataclass(frozen=True, kw_only=True, eq=False)
class Attention:
    query: Operand
    key: Operand
    value: Operand
    steps: tuple[Step, ...]
    zeroing: Step | None  # a mask that is applied to the weights again, after the softmax
    batch: tuple[int, ...]
    heads: tuple[int, ...]  # those that keys or values have too
    groups: tuple[int, ...]  # query heads that share a key
    queries: int
    keys: int
    result_axes: Axes
    equations: tuple[Equation, ...]  # all that it replaces, in order, up to the second matmul

    @property
    def inputs(self) -> list[Atom]:
        """The arguments of its replacement."""
        operands = (self.query, self.key, self.value, *(step.operand for step in self.steps))
        return [operand.atom for operand in operands]


@dataclass(frozen=True)
class Candidate:
    """It looks like attention at a glance, so it is reported if it does not match."""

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


def candidates(body: Body) -> Iterator[Candidate]:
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
