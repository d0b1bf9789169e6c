"""The labels of the scores' axes, followed through transposes and reshapes.

An axis holds a run of labels: one as a rule, several where a reshape has merged axes, and none
where nothing varies along it.
"""

import math
from collections.abc import Sequence

from jaxrig.hooks.jaxprs import Atom, Equation
from jaxrig.rewrite.attention import Axes, Mismatch, Operand
from jaxrig.rewrite.body import kept_axes

Runs = tuple[tuple[int, ...], ...]


class Split(Exception):
    """A reshape cuts through a label, so the match must start again with two in its place."""

    def __init__(self, label: int, outer: int) -> None:
        self.label, self.outer = label, outer


def labels_of(runs: Runs) -> frozenset[int]:
    return frozenset(label for run in runs for label in run)


def long_only(atom: Atom, runs: Sequence[tuple[int, ...]]) -> Runs:
    return tuple(run if size > 1 else () for run, size in zip(runs, atom.aval.shape, strict=True))


def apart(runs: Runs) -> Axes:
    return tuple(label for run in runs for label in run or (None,))


class Labels:
    def __init__(self, shape: Sequence[int], sizes: Sequence[int] | None = None) -> None:
        """Of scores of this shape. `sizes` has each label's length."""
        self.shape = shape
        self.sizes = [size for size in shape if size > 1] if sizes is None else list(sizes)
        self.of_scores = self._dealt(range(len(self.sizes)), shape)

    def after(self, split: Split) -> "Labels":
        sizes = list(self.sizes)
        sizes[split.label : split.label + 1] = [split.outer, sizes[split.label] // split.outer]
        return Labels(self.shape, sizes)

    def _dealt(self, labels: Sequence[int], shape: Sequence[int]) -> Runs:
        """In their order, to the axes of a shape of the same size. Raises Split or Mismatch."""
        waiting, runs = iter(labels), []
        for room in shape:
            run = []
            while room > 1:
                label = next(waiting)
                if self.sizes[label] > room and self.sizes[label] % room == 0:
                    raise Split(label, room)
                if room % self.sizes[label]:
                    raise Mismatch("a reshape mixes the axes of the scores")
                run.append(label)
                room //= self.sizes[label]
            runs.append(tuple(run))
        return tuple(runs)

    def moved(self, runs: Runs, equation: Equation) -> Runs:
        result, labels = equation.outvars[0].aval, [label for run in runs for label in run]
        moves = kept_axes(equation)
        if moves is not None:
            sources = {target: source for source, target in moves.items()}
            return tuple(runs[sources[n]] if n in sources else () for n in range(result.ndim))
        all_named = math.prod(self.sizes[label] for label in labels) == result.size
        if equation.params["dimensions"] is not None or not all_named:
            raise Mismatch("the scores go through reshape", equation)
        return self._dealt(labels, result.shape)

    def parts(self, runs: Runs) -> dict[int, tuple[int, ...]]:
        """The lengths in each merged axis."""
        merged = {axis: run for axis, run in enumerate(runs) if len(run) > 1}
        return {axis: tuple(self.sizes[label] for label in run) for axis, run in merged.items()}

    def operand(self, atom: Atom, runs: Runs) -> Operand:
        return Operand(atom, apart(runs), self.parts(runs))
