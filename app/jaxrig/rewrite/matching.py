"""Find attention: a matmul, a softmax over one of its axes, and a second matmul over that axis.

From the first matmul on, each value is given a role: scores, their exponentials, the sum of those,
the weights. An equation that no rule covers ends the match, and so does any other use of a value
on the way. Nothing is assumed of a library's spelling. What this finds is still only a claim,
which `comparison` puts to the test.
"""

import heapq
import math
from dataclasses import dataclass, replace
from enum import Enum, auto

from jax.extend.core import Literal, Var

from jaxrig.hooks import jaxprs
from jaxrig.hooks.jaxprs import Atom, Equation
from jaxrig.rewrite.attention import WIDTH, Attention, Axes, Mismatch, Operand, Step
from jaxrig.rewrite.axes import Labels, Runs, Split, apart, labels_of, long_only
from jaxrig.rewrite.body import ELEMENTWISE, IDENTITIES, Body, Known

_LARGEST_EPSILON = 1e-6  # added to a sum that is at least 1
_USED_TWICE = "the weights or scores are used elsewhere too"
_NO_SOFTMAX = "the softmax is not over the keys"


class Role(Enum):
    SCORES = auto()
    SHIFT = auto()  # one number a row, such as its largest score. A softmax ignores it.
    EXPONENTIALS = auto()
    SUM = auto()
    INVERSE_SUM = auto()
    WEIGHTS = auto()


@dataclass(frozen=True)
class _Value:
    role: Role
    axes: Runs
    steps: tuple[Step, ...] = ()
    exponential: Var | None = None  # which one it comes from
    summed: frozenset[int] = frozenset()  # the labels that a softmax has summed over
    shifted: frozenset[int] = frozenset()  # those along which a shift varies
    zeroing: Step | None = None


def _free_axes(dot: Equation, side: int) -> list[int]:
    contracting, batch = dot.params["dimension_numbers"]
    taken = (*contracting[side], *batch[side])
    return [axis for axis in range(dot.invars[side].aval.ndim) if axis not in taken]


class _Follower:
    """Goes from one first matmul to the second."""

    def __init__(self, body: Body, known: Known, first: Equation, labels: Labels) -> None:
        self.body, self.known, self.first = body, known, first
        (scores,) = first.outvars
        self.labels, self.sizes = labels, labels.sizes
        self.values = {scores: _Value(Role.SCORES, labels.of_scores)}
        self.replaced = {id(first): first}
        self.second: Equation | None = None
        self.widths: list[tuple[Atom, int]] = []

    def _role_of(self, atom: Atom) -> _Value | None:
        return None if isinstance(atom, Literal) else self.values.get(atom)

    def _number(self, atom: Atom) -> float | None:
        if self.known.varying_axes(self.body, atom):
            return None
        value = self.known.value(self.body, atom)
        return None if value is None else float(value.reshape(()))

    def _operand(self, atom: Atom, axes: Runs, as_mask: bool = False) -> Operand:
        """Back to the value that was broadcast, so that two uses of one mask are seen to be so."""
        axes = long_only(atom, axes) if atom.aval.ndim else ()
        while maker := self.body.maker(atom):
            name, source = maker.primitive.name, maker.invars[0] if maker.invars else None
            if source is None:
                break
            from_bool = name == "convert_element_type" and source.aval.dtype == bool
            if name == "broadcast_in_dim":
                kept = maker.params["broadcast_dimensions"]
                axes = long_only(source, [axes[axis] for axis in kept])
            elif not (as_mask and from_bool):
                break
            self.replaced[id(maker)] = maker
            atom = source
        varying = self.known.varying_axes(self.body, atom)
        return self.labels.operand(
            atom, tuple(a if n in varying else () for n, a in enumerate(axes))
        )

    def _aligned(self, values: list[_Value], equation: Equation) -> Runs:
        """Of an elementwise equation's result. Its operands must agree on what each axis is."""
        axes = []
        for labels in zip(*(value.axes for value in values if value.axes), strict=True):
            named = set(labels) - {()}
            if len(named) > 1:
                raise Mismatch(_NO_SOFTMAX, equation)
            axes.append(named.pop() if named else ())
        return tuple(axes)

    def _zeroed(self, value: _Value, step: Step, equation: Equation) -> _Value:
        """Before the sum, that hides keys. After it, only a repeat of a mask changes nothing."""
        if step.operand.atom.aval.dtype != bool:
            raise Mismatch("the weights are scaled after the softmax", equation)
        if value.role is Role.EXPONENTIALS and not value.summed:
            return replace(value, steps=(*value.steps, replace(step, fill=-math.inf)))
        for earlier in value.steps:
            same = earlier.operand.atom is step.operand.atom and earlier.kind == "mask"
            same &= earlier.operand.axes == step.operand.axes
            if same and earlier.keeps_where == step.keeps_where and not value.zeroing:
                return replace(value, zeroing=earlier)
        raise Mismatch("the weights are masked after the softmax", equation)

    def _select(self, equation: Equation) -> _Value:
        condition, *cases = equation.invars
        roles = [self._role_of(case) for case in cases]
        if len(cases) != 2 or all(roles) or self._role_of(condition):
            raise Mismatch("the scores are chosen by their own values", equation)
        keeps_where = roles[1] is not None
        value, fill = roles[keeps_where], self._number(cases[not keeps_where])
        assert value
        if fill is None:
            raise Mismatch("the mask's fill is not one constant", equation)
        step = Step("mask", self._operand(condition, value.axes, True), keeps_where, fill)
        if value.role is Role.SCORES:
            return replace(value, steps=(*value.steps, step))
        if fill or value.role not in (Role.EXPONENTIALS, Role.WEIGHTS):
            raise Mismatch("the weights are changed after the softmax", equation)
        return self._zeroed(value, step, equation)

    def _with_outside(self, equation: Equation, value: _Value, position: int) -> _Value:
        """Arithmetic on one of ours, which is at `position`, and a value from outside."""
        name, other = equation.primitive.name, equation.invars[1 - position]
        commutes = position == 0 or name in ("add", "mul")
        if value.role is Role.SCORES and commutes:
            return replace(
                value, steps=(*value.steps, Step(name, self._operand(other, value.axes)))
            )
        if value.role in (Role.EXPONENTIALS, Role.WEIGHTS) and name == "mul":
            step = Step("mask", self._operand(other, value.axes, as_mask=True))
            return self._zeroed(value, step, equation)
        number = self._number(other)
        if value.role is Role.SUM and name == "div" and position == 1 and number == 1:
            return replace(value, role=Role.INVERSE_SUM)
        small = number is not None and abs(number) <= _LARGEST_EPSILON
        if value.role is Role.SUM and name == "add" and small:
            return value
        raise Mismatch("it is not a plain softmax", equation)

    def _with_each_other(self, equation: Equation, left: _Value, right: _Value) -> _Value:
        name, axes = equation.primitive.name, self._aligned([left, right], equation)
        if name == "mul" and left.role is Role.INVERSE_SUM:
            left, right = right, left
        if (name, left.role, right.role) == ("sub", Role.SCORES, Role.SHIFT):
            shifted = left.shifted | labels_of(right.axes)
            return replace(left, axes=axes, shifted=shifted, summed=left.summed | right.summed)
        divides = (name, right.role) in (("div", Role.SUM), ("mul", Role.INVERSE_SUM))
        if divides and left.role is Role.EXPONENTIALS and left.exponential is right.exponential:
            return replace(right, role=Role.WEIGHTS, axes=axes)
        raise Mismatch("it is not a plain softmax", equation)

    def _reduced(self, equation: Equation, value: _Value) -> _Value:
        name, gone = equation.primitive.name, equation.params["axes"]
        axes = tuple(label for axis, label in enumerate(value.axes) if axis not in gone)
        if name == "reduce_max" and value.role in (Role.SCORES, Role.SHIFT):
            return _Value(Role.SHIFT, axes)
        if name == "reduce_sum" and value.role is Role.EXPONENTIALS:
            return replace(
                value, role=Role.SUM, axes=axes, summed=labels_of(value.axes) - labels_of(axes)
            )
        raise Mismatch(_USED_TWICE, equation)

    def _apply(self, equation: Equation) -> _Value:
        name, (result, *_) = equation.primitive.name, equation.outvars
        roles = [self._role_of(atom) for atom in equation.invars]
        ours = [role for role in roles if role]
        value = ours[0]
        if name in ELEMENTWISE and all(each.role is Role.SHIFT for each in ours):
            others = (atom for atom, role in zip(equation.invars, roles, strict=True) if not role)
            if any(self._number(atom) is None for atom in others):
                raise Mismatch("it is not a plain softmax", equation)
            summed = frozenset().union(*(each.summed for each in ours))
            return _Value(Role.SHIFT, self._aligned(ours, equation), summed=summed)
        if name in IDENTITIES or (name == "convert_element_type" and jaxprs.is_float(result)):
            return value
        if name in ("broadcast_in_dim", "reshape", "squeeze", "transpose"):
            is_row = value.role in (Role.SHIFT, Role.SUM, Role.INVERSE_SUM)
            if is_row or result.aval.size == equation.invars[0].aval.size:
                return replace(value, axes=self.labels.moved(value.axes, equation))
        if name in ("reduce_max", "reduce_sum"):
            return self._reduced(equation, value)
        if name == "exp" and value.role is Role.SCORES:
            return replace(value, role=Role.EXPONENTIALS, exponential=result)
        if value.role is Role.SUM and name in ("abs", "log"):  # on the way to a logsumexp
            return value if name == "abs" else _Value(Role.SHIFT, value.axes, summed=value.summed)
        if name == "select_n":
            return self._select(equation)
        if name in ("add", "sub", "mul", "div"):
            if len(ours) == 2:
                return self._with_each_other(equation, *ours)
            return self._with_outside(equation, value, 0 if roles[0] else 1)
        if value.role is Role.SCORES:
            raise Mismatch(f"the scores go through {name}", equation)
        raise Mismatch(_USED_TWICE, equation)

    def follow(self) -> Attention:
        waiting = [self.body.position[id(each)] for each in self.body.users(self.first.outvars[0])]
        heapq.heapify(waiting)
        while waiting:
            equation = self.body.equations[heapq.heappop(waiting)]
            if id(equation) in self.replaced:
                continue
            self.replaced[id(equation)] = equation
            if equation.primitive.name == "dot_general":
                if self.second:
                    raise Mismatch(_USED_TWICE, equation)
                self.second = equation
                continue
            value = self.values[equation.outvars[0]] = self._apply(equation)
            if value.role is Role.SCORES and equation.outvars[0].aval.size != math.prod(self.sizes):
                raise Mismatch("the scores are broadcast", equation)
            for user in self.body.users(equation.outvars[0]):
                heapq.heappush(waiting, self.body.position[id(user)])
        if any(map(self.body.is_returned, self.values)):
            raise Mismatch(_USED_TWICE, self.second)
        return self._attention()

    def _first_operand(self, side: int) -> tuple[Operand, list[Step]]:
        """Queries or keys, from before a constant factor, which the kernel applies for nothing."""
        contracting, batch = self.first.params["dimension_numbers"]
        atom = self.first.invars[side]
        start = len(batch[0]) + side * len(_free_axes(self.first, 0))
        runs = dict(zip(batch[side], self.labels.of_scores, strict=False))
        runs |= zip(_free_axes(self.first, side), self.labels.of_scores[start:], strict=False)
        runs |= dict.fromkeys(contracting[side], (WIDTH,))
        operand = self.labels.operand(atom, tuple(runs[axis] for axis in range(atom.aval.ndim)))
        self.widths.append((atom, contracting[side][0]))
        maker = self.body.maker(atom)
        if maker and maker.primitive.name in ("mul", "div") and len(self.body.users(atom)) == 1:
            unscaled, factor = maker.invars
            if unscaled.aval == atom.aval and not factor.aval.ndim and self._number(factor):
                self.replaced[id(maker)] = maker
                self.widths.append((unscaled, contracting[side][0]))
                scale = Step(maker.primitive.name, Operand(factor, ()))
                return replace(operand, atom=unscaled), [scale]
        return operand, []

    def _values(self, second: Equation, side: int, weights: _Value) -> tuple[Operand, Axes]:
        """The second matmul's other operand, and the axes of its result."""
        contracting, batch = second.params["dimension_numbers"]
        atom, free = second.invars[1 - side], _free_axes(second, 1 - side)
        shared = zip(
            (*batch[1 - side], *contracting[1 - side]),
            (*batch[side], *contracting[side]),
            strict=True,
        )
        labels = {theirs: weights.axes[ours] for theirs, ours in shared}
        long = [axis for axis in free if atom.aval.shape[axis] > 1]
        if len(long) != 1:
            raise Mismatch("the values have no single width", second)
        axes = tuple(
            (WIDTH,) if axis == long[0] else labels.get(axis, ()) for axis in range(atom.aval.ndim)
        )
        of_weights = [weights.axes[axis] for axis in _free_axes(second, side)]
        of_values = [axes[axis] for axis in free]
        rest = of_values + of_weights if side else of_weights + of_values
        of_result = (*(weights.axes[axis] for axis in batch[side]), *rest)
        self.widths += [(atom, long[0]), (second.outvars[0], of_result.index((WIDTH,)))]
        return self.labels.operand(atom, axes), apart(of_result)

    def _attention(self) -> Attention:
        second = self.second
        assert second
        side = 0 if self._role_of(second.invars[0]) else 1
        weights = self.values[second.invars[side]]
        if self._role_of(second.invars[1 - side]):
            raise Mismatch(_USED_TWICE, second)
        if weights.role not in (Role.WEIGHTS, Role.EXPONENTIALS) or not weights.summed:
            raise Mismatch("the weights are not normalized before the second matmul", second)
        (contracting, _), (inner, _) = (
            each.params["dimension_numbers"] for each in (second, self.first)
        )
        over = labels_of(tuple(weights.axes[axis] for axis in contracting[side]))
        if len(over) != 1 or over != weights.summed or over & weights.shifted:
            raise Mismatch(_NO_SOFTMAX, second)
        if len(inner[0]) != 1:
            raise Mismatch("a head has more than one axis", self.first)
        (keys,) = over
        (query, query_scale), (key, key_scale) = map(self._first_operand, (0, 1))
        if keys in query.axes:
            query, key = key, query
        value, result_axes = self._values(second, side, weights)
        steps = (*query_scale, *key_scale, *weights.steps)
        own = sorted(labels_of(weights.axes) - {*key.axes, *value.axes})
        if not own or keys in query.axes:
            raise Mismatch("there is no axis of queries", self.first)

        def likeness_to_queries(label: int) -> tuple[bool, int, int]:
            masked = sum(label in step.operand.axes for step in steps)
            return self.sizes[label] == self.sizes[keys], self.sizes[label], masked

        queries = max(own, key=likeness_to_queries)
        shared = sorted(labels_of(weights.axes) - {*own, keys})
        merges = (self.labels.parts(each.axes).values() for each in self.values.values())
        head_count = 1 if len(shared) > 1 else 0
        return Attention(
            query=query,
            key=key,
            value=value,
            steps=steps,
            zeroing=weights.zeroing,
            batch=tuple(shared[: len(shared) - head_count]),
            heads=tuple(shared[len(shared) - head_count :]),
            groups=tuple(label for label in own if label != queries),
            queries=queries,
            keys=keys,
            result_axes=result_axes,
            equations=tuple(
                sorted(self.replaced.values(), key=lambda e: self.body.position[id(e)])
            ),
            merges=frozenset().union(*merges),
            widths=tuple(self.widths),
        )


def match(body: Body, known: Known, first: Equation) -> Attention:
    """Raises Mismatch."""
    labels = Labels(first.outvars[0].aval.shape)
    while True:
        try:
            return _Follower(body, known, first, labels).follow()
        except Split as split:
            labels = labels.after(split)
