"""An attention that was found in a jaxpr, however it was spelt.

Axes are followed by labels. A label is the number of an axis of the first matmul's result, so it
names the batch, the heads, the queries or the keys wherever a transpose has put them.
"""

from dataclasses import dataclass
from typing import Literal

from jaxrig.hooks.jaxprs import Atom, Equation

WIDTH = -1  # the label of a head's own axis, which the scores do not have
Axes = tuple[int | None, ...]  # a label for each axis; None where nothing varies along it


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
    equations: tuple[
        Equation, ...
    ]  # all that it replaces, in order. The last is the second matmul.

    @property
    def inputs(self) -> list[Atom]:
        """The arguments of its replacement."""
        operands = (self.query, self.key, self.value, *(step.operand for step in self.steps))
        return [operand.atom for operand in operands]
