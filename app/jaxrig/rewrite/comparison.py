"""Hold a replacement against the equations that it would replace, in value and gradient.

Both run on the CPU in fp32, on random inputs. To be cheap, every long axis is shortened. Equal
lengths stay equal, so a mix-up of two axes is as possible here as at full size, and the match's
labels play no part in that. Constants keep their own numbers. Masks that come from data are drawn
several times, from all true to all false, so rows that are masked whole are tried too.
"""

import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Var

from jaxrig.hooks import jaxprs, steps
from jaxrig.hooks.jaxprs import Atom, Equation
from jaxrig.rewrite import fused
from jaxrig.rewrite.attention import Attention, Mismatch, Operand
from jaxrig.rewrite.body import Body, Known, bind
from jaxrig.rewrite.fused import Form

_TOLERANCE = 1e-3  # of the largest number. Rounding in fp32 stays under a hundredth of this.
_KEPT_LENGTHS, _LONGEST_WINDOW = 3, 512
_SHARES_TRUE = (0.5, 0.9, 0.1, 0.97, 0.03, 1.0, 0.0)
_ADDED_MASK = -1e9
_verdicts: dict[str, str | None] = {}


def _shorter_lengths(attention: Attention, form: Form) -> dict[int, int]:
    """Odd ones stay odd, and the keys stay more than a window."""
    atoms = (atom for each in attention.equations for atom in (*each.invars, *each.outvars))
    in_atoms = {size for atom in atoms for size in atom.aval.shape}
    lengths = sorted(in_atoms.union(*attention.merges))
    shorter, last = {}, _KEPT_LENGTHS
    for length in lengths:
        if length > _KEPT_LENGTHS:
            last += 1 + (last + 1 - length) % 2
        shorter[length] = min(length, last)
    if form.window and form.window <= _LONGEST_WINDOW:
        keys = attention.key.length(attention.keys)
        shorter[keys] = min(keys, max(shorter[keys], form.window + 2))
    return _with_merges(shorter, attention.merges)


def _with_merges(shorter: dict[int, int], merges: frozenset[tuple[int, ...]]) -> dict[int, int]:
    """A merged axis stays the product of its parts. Where no lengths do that, they stay whole."""

    def product(parts: tuple[int, ...]) -> int:
        return math.prod(lengths[part] for part in parts)

    lengths = dict(shorter)
    for parts in sorted(merges, key=lambda parts: (math.prod(parts), parts)):
        lengths[math.prod(parts)] = product(parts)
    if all(lengths[math.prod(parts)] == product(parts) for parts in merges):
        return lengths
    return shorter | {size: size for parts in merges for size in (*parts, math.prod(parts))}


def _in_fp32(dtype: Any) -> Any:
    return np.dtype(np.float32) if jnp.issubdtype(dtype, jnp.floating) else dtype


class _Slice:
    """The attention at short lengths."""

    def __init__(self, body: Body, known: Known, attention: Attention, form: Form) -> None:
        self.attention, self.form = attention, form
        self.lengths = _shorter_lengths(attention, form)
        made = {var for equation in attention.equations for var in equation.outvars}
        used = (atom for equation in attention.equations for atom in equation.invars)
        outside = dict.fromkeys(var for var in jaxprs.variables(list(used)) if var not in made)
        self.constants: dict[Var, np.ndarray] = {}
        self.drawn: dict[Var, list[int]] = {}  # with the shape of what varies
        self.qkv = attention.inputs[:3]
        for var in outside:
            is_qkv = any(var is atom for atom in self.qkv)
            value = None if is_qkv else known.value(body, var)
            if value is not None:
                self.constants[var] = self._corner(var, value).astype(_in_fp32(value.dtype))
            else:
                varying = range(var.aval.ndim) if is_qkv else known.varying_axes(body, var)
                self.drawn[var] = [n if a in varying else 1 for a, n in enumerate(self.shape(var))]
        added = [s.operand.atom for s in attention.steps if s.kind in ("add", "sub")]
        self.added = [var for var in self.drawn if any(var is atom for atom in added)]
        # A bias that the parameters do not reach has no gradient in either.
        self.with_gradient = [
            var for var in self.drawn if body.is_learned(var) or any(var is x for x in self.qkv)
        ]

    def shape(self, atom: Atom) -> tuple[int, ...]:
        return tuple(self.lengths[size] for size in atom.aval.shape)

    def _corner(self, var: Var, value: np.ndarray) -> np.ndarray:
        """Its first entries along each axis, and along each part of a merged one."""
        uses = (operand for operand in self.attention.operands if operand.atom is var)
        operand = next(uses, Operand(var, ()))
        shape = [min(pair) for pair in zip(value.shape, self.shape(var), strict=True)]
        corner = tuple(map(slice, operand.apart(shape, self.lengths.__getitem__)))
        return value.reshape(operand.apart(value.shape))[corner].reshape(shape)

    def _changes(self, equation: Equation) -> dict[str, Any]:
        result = equation.outvars[0]
        new = {
            "shape": self.shape(result),
            "new_sizes": self.shape(result),
            "new_dtype": _in_fp32(result.aval.dtype),
            "preferred_element_type": None,
            "precision": None,
        }
        return {name: value for name, value in new.items() if name in equation.params}

    def _read(self, values: dict[Var, Any], atom: Atom) -> Any:
        value = atom.val if isinstance(atom, Literal) else values[atom]
        return jnp.broadcast_to(jnp.asarray(value, _in_fp32(atom.aval.dtype)), self.shape(atom))

    def original(self, values: dict[Var, Any]) -> jax.Array:
        values = dict(values)
        for equation in self.attention.equations:
            inputs = [self._read(values, atom) for atom in equation.invars]
            (values[equation.outvars[0]],) = bind(equation, inputs, **self._changes(equation))
        return values[self.attention.equations[-1].outvars[0]]

    def replacement(self, values: dict[Var, Any]) -> jax.Array:
        inputs = [self._read(values, atom) for atom in self.attention.inputs]
        inputs = self.attention.apart(inputs, self.lengths.__getitem__)
        result = fused.replacement(self.attention, self.form, jax.nn.dot_product_attention, *inputs)
        return result.reshape(self.shape(self.attention.equations[-1].outvars[0]))

    def both(self, drawn: Sequence[Any], cotangent: Any) -> list[Any]:
        """For each of the two: its value, and its gradients."""
        values = self.constants | dict(zip(self.drawn, drawn, strict=True))

        def outcome(function: Any) -> Any:
            def of_primals(*primals: Any) -> jax.Array:
                return function(values | dict(zip(self.with_gradient, primals, strict=True)))

            value, pull_back = jax.vjp(of_primals, *(values[var] for var in self.with_gradient))
            return [value, *pull_back(cotangent)]

        return [outcome(self.original), outcome(self.replacement)]

    def draws(self) -> Iterator[tuple[list[np.ndarray], np.ndarray]]:
        random = np.random.default_rng(0)
        # Scores of about 1, so that the softmax is neither flat nor all on one key.
        spread = 1 / np.sqrt(self.form.scale * np.sqrt(max(self.lengths.values())))

        def draw(var: Atom, share: float) -> np.ndarray:
            shape = self.drawn[var]
            chosen = random.random(shape) < share
            if not jaxprs.is_float(var):
                return np.asarray(chosen, var.aval.dtype)
            value = random.standard_normal(shape)
            if any(var is atom for atom in self.qkv[:2]):
                value = value * spread
            elif var in self.added and self.form.absorbs_rows:
                value = np.where(chosen, value, _ADDED_MASK)
            elif var not in self.added and var is not self.qkv[2]:  # a factor, or a divisor
                value = 1 + np.abs(value) / 4
            return np.asarray(value, np.float32)

        result = self.shape(self.attention.equations[-1].outvars[0])
        for share in _SHARES_TRUE:
            drawn = [draw(var, share) for var in self.drawn]
            yield drawn, random.standard_normal(result).astype(np.float32)

    def key(self) -> str:
        """Equal for the attentions of a model's layers, which need only one comparison."""
        numbers: dict[Var, int] = {}

        def name(atom: Atom) -> Any:
            if isinstance(atom, Literal):
                return np.asarray(atom.val).tolist()
            return numbers.setdefault(atom, len(numbers)), self.shape(atom), str(atom.aval.dtype)

        attention = self.attention
        parts: list[Any] = [
            (
                each.primitive,
                each.params | self._changes(each),
                [*map(name, each.invars + each.outvars)],
            )
            for each in attention.equations
        ]
        parts += [(name(var), value.tobytes()) for var, value in self.constants.items()]
        parts += [self.form, *self.drawn.values(), *map(name, self.with_gradient)]
        parts += [attention.query.axes, attention.key.axes, attention.value.axes]
        parts += [(s.kind, s.keeps_where, s.fill, s.operand.axes) for s in attention.steps]
        parts += [*map(name, attention.inputs), attention.result_axes, attention.queries]
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def verdict(self) -> str | None:
        """How the two differ, if they do."""
        draws = list(self.draws())
        program, compared = steps.compiled_aside(self.both, *draws[0]), False
        for draw in draws:
            expected, found = program(*draw)
            if not all(np.isfinite(each).all() for each in expected):
                continue  # a row of -inf: the script has no value there to keep
            compared = True
            for index, (theirs, ours) in enumerate(zip(expected, found, strict=True)):
                if not np.abs(ours - theirs).max() <= _TOLERANCE * max(np.abs(theirs).max(), 1):
                    return f"its replacement has another {'gradient' if index else 'value'}"
        return None if compared else "it gives NaN on random inputs"


def check(body: Body, known: Known, attention: Attention, form: Form) -> None:
    """Raises Mismatch."""
    short = _Slice(body, known, attention, form)
    key = short.key()
    if key not in _verdicts:
        _verdicts[key] = steps.aside(short.verdict)
    if verdict := _verdicts[key]:
        raise Mismatch(verdict)
