"""Hold a replacement against the equations that it would replace, in value and gradient.

Both run on the CPU in fp32, on random inputs. To be cheap, every long axis is shortened. Equal
lengths stay equal, so a mix-up of two axes is as possible here as at full size, and the match's
labels play no part in that. Constants keep their own numbers. Masks that come from data are drawn
several times, from all true to all false, so rows that are masked whole are tried too.

That checks the match. On a GPU they then run there too, with cuDNN's kernel in the replacement, at
the heads' real width and on several tiles of tokens.
"""

import contextlib
import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Var

from jaxrig.hardware.cudnn import TILE
from jaxrig.hooks import jaxprs, startup, steps
from jaxrig.hooks.jaxprs import Atom, Equation
from jaxrig.rewrite import fused, record
from jaxrig.rewrite.attention import WIDTH, Attention, Mismatch, Operand
from jaxrig.rewrite.body import IDENTITIES, Body, Known, bind
from jaxrig.rewrite.bounds import kept_at_most
from jaxrig.rewrite.fused import Form, Kernel

_TOLERANCE = 1e-3  # of the largest number. Rounding in fp32 stays under a hundredth of this.
_KERNEL_TOLERANCE = 0.03  # of the norm. Rounding to bf16 gives 0.004 (measured on CPU).
_KEPT_LENGTHS, _LONGEST_WINDOW = 3, 512
_MOST_SCORES = 2**25  # on the GPU, whose memory holds the script's state already
_UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_shard_autotuning": False}
_SHARED_VERDICTS = "jaxrig/attention/"
_SHARES_TRUE = (0.5, 0.9, 0.1, 0.97, 0.03, 1.0, 0.0)
_ADDED_MASK = -1e9
_verdicts: dict[str, str | None] = {}


def _tiled(length: int, at_least: int) -> int:
    """Shorter by whole tiles, so that the last tile is as full as it was."""
    return min(length, at_least + (length - at_least) % TILE)


def _shorter_lengths(attention: Attention, form: Form, tiles: bool) -> dict[int, int]:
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
    if tiles:
        tokens = [attention.length(label) for label in (attention.queries, attention.keys)]
        at_least = max(TILE + 1, shorter[tokens[1]])
        longer = shorter | {length: _tiled(length, at_least) for length in tokens}
        longer = _with_merges(longer, attention.merges)
        shapes = (each.outvars[0].aval.shape for each in attention.equations)
        largest = max(math.prod(longer[size] for size in shape) for shape in shapes)
        if largest <= _MOST_SCORES:  # a batch may be as long
            return longer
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
    """The attention at short lengths. With the real `kernel`, less is shortened."""

    def __init__(
        self, body: Body, known: Known, attention: Attention, form: Form, kernel: Kernel | None
    ) -> None:
        self.attention, self.form, self.kernel = attention, form, kernel
        self.lengths = _shorter_lengths(attention, form, tiles=bool(kernel))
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
        self.bounds = {  # a drawn mask keeps no more than the script's can
            step.operand.atom: (self._corner(step.operand.atom, bound), step.keeps_where)
            for step in attention.steps
            if form.causal and step.kind == "mask"
            if (bound := kept_at_most(body, known, step)).size > 1
        }
        added = [s.operand.atom for s in attention.steps if s.kind in ("add", "sub")]
        self.added = [var for var in self.drawn if any(var is atom for atom in added)]
        # A bias that the parameters do not reach has no gradient in either.
        self.with_gradient = [
            var for var in self.drawn if body.is_learned(var) or any(var is x for x in self.qkv)
        ]

    def shape(self, atom: Atom) -> tuple[int, ...]:
        whole = [axis for each, axis in self.attention.widths if self.kernel and each is atom]
        sizes = enumerate(atom.aval.shape)
        return tuple(size if axis in whole else self.lengths[size] for axis, size in sizes)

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
            "sharding": None,
            "out_sharding": None,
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
        kernel = self.kernel or jax.nn.dot_product_attention
        result = fused.replacement(self.attention, self.form, kernel, *inputs).astype(np.float32)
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
        width = self.attention.key.length(WIDTH) if self.kernel else max(self.lengths.values())
        spread = 1 / np.sqrt(self.form.scale * np.sqrt(width))

        def draw(var: Atom, share: float) -> np.ndarray:
            shape = self.drawn[var]
            chosen = random.random(shape) < share
            if var in self.bounds:
                bound, keeps_where = self.bounds[var]
                return (chosen & bound) == keeps_where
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
        """Equal for the attentions of a model's layers, which need only one, and on every rank."""
        numbers: dict[Var, int] = {}

        def name(atom: Atom) -> Any:
            if isinstance(atom, Literal):
                return np.asarray(atom.val).tolist()
            return numbers.setdefault(atom, len(numbers)), self.shape(atom), str(atom.aval.dtype)

        attention = self.attention
        parts: list[Any] = [
            (
                each.primitive,
                {} if each.primitive.name in IDENTITIES else each.params | self._changes(each),
                [*map(name, each.invars + each.outvars)],
            )
            for each in attention.equations
        ]
        parts += [(name(var), value.tobytes()) for var, value in self.constants.items()]
        parts += [self.form, *self.drawn.values(), *map(name, self.with_gradient)]
        parts += [attention.query.axes, attention.key.axes, attention.value.axes]
        parts += [(s.kind, s.keeps_where, s.fill, s.operand.axes) for s in attention.steps]
        parts += [*map(name, attention.inputs), attention.result_axes, attention.queries]
        parts += [bound.tobytes() for bound, _ in self.bounds.values()]
        parts += [bool(self.kernel), *(each.parts for each in attention.operands)]
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def difference(self, program: Callable[..., Any], is_close: Callable[..., bool]) -> str | None:
        """How the two differ, if they do. `program` is `both`, compiled."""
        compared = False
        for draw in self.draws():
            expected, found = program(*draw)
            if not all(np.isfinite(each).all() for each in expected):
                continue  # a row of -inf: the script has no value there to keep
            compared = True
            for index, (theirs, ours) in enumerate(zip(expected, found, strict=True)):
                if not is_close(ours, theirs, expected[0]):
                    return f"has another {'gradient' if index else 'value'}"
        return None if compared else "cannot be compared, as the original gives NaN"


def _is_same(ours: np.ndarray, theirs: np.ndarray, _: np.ndarray) -> bool:
    return np.abs(ours - theirs).max() <= _TOLERANCE * max(np.abs(theirs).max(), 1)


def _is_same_but_rounded(ours: np.ndarray, theirs: np.ndarray, value: np.ndarray) -> bool:
    """A gradient may be a sum that cancels. Its terms are about as large as the value."""
    size = max(np.linalg.norm(theirs), np.linalg.norm(value))
    return bool(np.linalg.norm(ours - theirs) <= _KERNEL_TOLERANCE * size)


def _on_cpu(short: _Slice) -> str | None:
    difference = short.difference(steps.compiled_aside(short.both, *next(short.draws())), _is_same)
    return difference and f"its replacement {difference}"


def _on_gpu(short: _Slice) -> str | None:
    program = jax.jit(short.both, compiler_options=_UNTUNED)
    try:
        with jax.default_device(jax.local_devices()[0]):
            difference = short.difference(
                lambda *draw: jax.device_get(program(*draw)), _is_same_but_rounded
            )
    except Exception as error:
        difference = f"raised {record.one_line(error)}"
    return difference and f"on this GPU, cuDNN's kernel {difference}"


def _agreed(key: str, verdict: str | None) -> str | None:
    """That of the first rank to have one. So none waits for a rank that may never come here."""
    client = startup.coordinator()
    if client is None:
        return verdict
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # a key can be set only once
        client.key_value_set(_SHARED_VERDICTS + key, verdict or "")
    return client.key_value_try_get(_SHARED_VERDICTS + key) or None


def check(body: Body, known: Known, attention: Attention, form: Form) -> None:
    """Raises Mismatch."""
    short = _Slice(body, known, attention, form, None)
    key = short.key()
    if key not in _verdicts:
        _verdicts[key] = steps.aside(lambda: _on_cpu(short))
    if verdict := _verdicts[key]:
        raise Mismatch(verdict)


def check_kernel(
    body: Body, known: Known, attention: Attention, form: Form, kernel: Kernel
) -> None:
    """On this process's first GPU. Raises Mismatch."""
    short = _Slice(body, known, attention, form, kernel)
    key = short.key()
    if key not in _verdicts:
        _verdicts[key] = _agreed(key, steps.aside(lambda: _on_gpu(short)))
    if verdict := _verdicts[key]:
        raise Mismatch(verdict)
