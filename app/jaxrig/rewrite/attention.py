"""An attention that was found in a jaxpr, however it was spelt.

Axes are followed by labels. A label is the number of an axis of the first matmul's result, so it
names the batch, the heads, the queries or the keys wherever a transpose has put them. Where a
reshape merges or splits axes, each part has a label, and operands are seen with their parts apart.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from jaxrig.hooks.jaxprs import Atom, Equation, variables
from jaxrig.rewrite.body import Body

WIDTH = -1  # the label of a head's own axis, which the scores do not have
Axes = tuple[int | None, ...]  # a label for each axis; None where nothing varies along it
_SLICES = ("slice", "dynamic_slice")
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
    axes: Axes  # with the parts of a merged axis apart
    parts: Mapping[int, tuple[int, ...]] = field(default_factory=dict)  # by the atom's merged axes

    def apart(self, shape: Sequence[int], length: Callable[[int], int] = int) -> list[int]:
        """The shape that `axes` names. `length` tells what has become of a part's length."""
        sizes: list[int] = []
        for axis, size in enumerate(shape):
            sizes += map(length, self.parts[axis]) if axis in self.parts else [size]
        return sizes

    @property
    def shape(self) -> list[int]:
        return self.apart(self.atom.aval.shape)

    def length(self, label: int) -> int:
        return self.shape[self.axes.index(label)]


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
    merges: frozenset[tuple[int, ...]]  # the lengths of the parts of each merged axis in them
    widths: tuple[
        tuple[Atom, int], ...
    ]  # the values in them that have a head's own axis, and which

    @property
    def operands(self) -> list[Operand]:
        return [self.query, self.key, self.value, *(step.operand for step in self.steps)]

    @property
    def inputs(self) -> list[Atom]:
        """The arguments of its replacement."""
        return [operand.atom for operand in self.operands]

    def length(self, label: int) -> int:
        return (self.query if label in self.query.axes else self.key).length(label)

    def apart(self, inputs: Sequence[Any], length: Callable[[int], int] = int) -> list[Any]:
        pairs = zip(self.operands, inputs, strict=True)
        return [x.reshape(operand.apart(x.shape, length)) for operand, x in pairs]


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


def _matrices_behind(body: Body, atom: Atom) -> set[Atom]:
    """The arguments that it is made of, if that takes no matmul and none is more than a matrix."""
    reached, arguments = variables([atom]), set()
    for var in reached:
        maker = body.maker(var)
        if sum(size > 1 for size in var.aval.shape) > 2 or len(reached) > _FARTHEST:
            return set()
        if maker is None:
            arguments.add(var)
        elif maker.primitive.name in _SLICES and not body.maker(maker.invars[0]):
            arguments.update(variables(maker.invars[:1]))  # one layer's, of a stack
        elif _is_matmul(maker) or maker.primitive.name == "gather":
            return set()
        else:
            reached += [each for each in variables(maker.invars) if each not in reached]
    return arguments


def _is_router(body: Body, first: Equation, second: Equation, sums: Sequence[Equation]) -> bool:
    """Attention's softmax is over tokens. A router's is over the outputs of a linear layer."""
    contracting, batch = first.params["dimension_numbers"]
    if any(batch):
        return False
    summed = {each.invars[0].aval.shape[axis] for each in sums for axis in each.params["axes"]}
    behind = [_matrices_behind(body, atom) for atom in first.invars]
    mixed = set().union(*(_matrices_behind(body, atom) for atom in second.invars))
    for side, weight in enumerate(first.invars):
        outputs = {n for axis, n in enumerate(weight.aval.shape) if axis not in contracting[side]}
        if not behind[side] or not outputs & summed or behind[side] & mixed:
            continue
        # If both look like weights, a router shows in that each token has its own experts' results.
        alike = behind[1 - side] and len(set(map(body.is_learned, first.invars))) == 1
        if not alike or any(second.params["dimension_numbers"][1]):
            return True
    return False


def candidates(body: Body) -> Iterator[Candidate]:
    following: dict[Equation, list[Equation]] = {}
    for equation in body.equations:
        if equation.primitive.name == "exp" and (first := _matmul_before(body, equation)):
            following.setdefault(first, []).extend(_after(body, equation))
    for first, equations in following.items():
        second = next(filter(_is_matmul, equations), None)
        sums = [each for each in equations if each.primitive.name == "reduce_sum"]
        if second and sums and not _is_router(body, first, second, sums):
            between = (each for each in equations if not _is_matmul(each))
            dropout = next((e for e in between if any(map(body.is_random, e.invars))), None)
            yield Candidate(first, second, dropout)
