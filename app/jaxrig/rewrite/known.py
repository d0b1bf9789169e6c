"""What can be known of a value before the step runs: along which axes it varies, and for a mask or
a scale that depends on no argument, its numbers."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, Var

from jaxrig.hooks.jaxprs import Atom, Equation
from jaxrig.rewrite import aside
from jaxrig.rewrite.body import Body

# These change how a value is placed or named, and not what it is.
IDENTITIES = frozenset(["copy", "name", "pvary", "sharding_constraint", "reshard"])
ELEMENTWISE = IDENTITIES | frozenset(
    """abs add and ceil convert_element_type div eq exp exp2 floor ge gt integer_pow is_finite le
    log log1p lt max min mul ne neg not or pow rem rsqrt select_n sign sqrt square stop_gradient
    sub xor""".split()  # noqa: SIM905
)
_EVALUATED = ELEMENTWISE | frozenset(
    """broadcast_in_dim concatenate cumsum dot_general dynamic_slice dynamic_update_slice gather
    iota pad reduce_and reduce_max reduce_min reduce_or reduce_sum reshape rev slice split squeeze
    stack tile transpose""".split()  # noqa: SIM905
)
_LARGEST_ELEMENTS = 2**28  # a larger constant is treated like data
_MOST_CACHED = 16
_cached: dict[Any, np.ndarray] = {}


def bind(equation: Equation, inputs: Sequence[Any], **changes: Any) -> list[Any]:
    """Apply an equation on one device, whatever mesh it was made on."""
    if equation.primitive.name in IDENTITIES:
        return list(inputs)
    unplaced = {key: None for key in ("sharding", "out_sharding") if key in equation.params}
    result = equation.primitive.bind(*inputs, **(equation.params | unplaced | changes))
    return list(result) if equation.primitive.multiple_results else [result]


def kept_axes(equation: Equation) -> dict[int, int] | None:
    """For an equation that only moves axes or adds some: the result's axis for each long one."""
    name, params = equation.primitive.name, equation.params
    before, after = equation.invars[0].aval.shape, equation.outvars[0].aval.shape
    long_before = [axis for axis, size in enumerate(before) if size > 1]
    if name == "broadcast_in_dim":
        return {axis: params["broadcast_dimensions"][axis] for axis in long_before}
    if name == "transpose":
        return {axis: list(params["permutation"]).index(axis) for axis in long_before}
    if name in ("reshape", "squeeze") and (name == "squeeze" or params["dimensions"] is None):
        long_after = [axis for axis, size in enumerate(after) if size > 1]
        if [before[axis] for axis in long_before] == [after[axis] for axis in long_after]:
            return dict(zip(long_before, long_after, strict=True))
    return None


class Known:
    def __init__(self) -> None:
        self._varying: dict[Var, frozenset[int]] = {}
        self._recipes: dict[Var, str | None] = {}

    def varying_axes(self, body: Body, atom: Atom) -> frozenset[int]:
        """It is the same all along any other axis."""
        every = frozenset(axis for axis, size in enumerate(atom.aval.shape) if size > 1)
        if isinstance(atom, Literal) or not every:
            return every
        if atom not in self._varying:
            self._varying[atom] = self._follow_axes(body, atom, every)
        return self._varying[atom]

    def _follow_axes(self, body: Body, var: Var, every: frozenset[int]) -> frozenset[int]:
        if var in body.outer:
            return self.varying_axes(body.outer[var].body, body.outer[var].atom)
        maker = body.maker(var)
        if maker is None:
            return every
        if maker.primitive.name == "iota":
            return every & {maker.params["dimension"]}
        if maker.primitive.name in ELEMENTWISE:
            return frozenset().union(*(self.varying_axes(body, atom) for atom in maker.invars))
        moved = kept_axes(maker) if maker.invars else None
        if moved is None:
            return every
        return frozenset(moved[axis] for axis in self.varying_axes(body, maker.invars[0]))

    def _recipe(self, body: Body, atom: Atom) -> str | None:
        """Equal for constants that are made alike, as each layer's mask is. None: no constant."""
        if isinstance(atom, Literal):
            return _digest(atom.val)
        if body.is_learned(atom):
            return None
        if atom not in self._recipes:
            self._recipes[atom] = self._new_recipe(body, atom)
        return self._recipes[atom]

    def _new_recipe(self, body: Body, var: Var) -> str | None:
        if var in body.values:
            return _digest(body.values[var])
        if var in body.outer:
            return self._recipe(body.outer[var].body, body.outer[var].atom)
        maker = body.maker(var)
        if maker is None or maker.primitive.name not in _EVALUATED:
            return None
        inputs = [self._recipe(body, atom) for atom in maker.invars]
        if None in inputs:
            return None
        return _digest(repr((maker.primitive, maker.params, inputs, maker.outvars.index(var))))

    def value(self, body: Body, atom: Atom) -> np.ndarray | None:
        """With length 1 along the axes that it does not vary on. None: it is no constant."""
        if isinstance(atom, Literal):
            return _array(atom.val, atom)
        recipe, varying = self._recipe(body, atom), self.varying_axes(body, atom)
        shape = [size if axis in varying else 1 for axis, size in enumerate(atom.aval.shape)]
        if recipe is None or np.prod(shape) > _LARGEST_ELEMENTS:
            return None
        if recipe not in _cached:
            if len(_cached) == _MOST_CACHED:
                del _cached[next(iter(_cached))]
            corner = partial(_corner, body, atom, shape)
            _cached[recipe] = aside.run(lambda: aside.compiled(corner)())
        return _cached[recipe]

    def ingredients(self, body: Body, atom: Atom) -> Iterator[np.ndarray | None]:
        """The constants that it is made of, and None for each float that comes from outside."""
        seen, waiting = set(), [(body, atom)]
        while waiting:
            body, atom = waiting.pop()
            if isinstance(atom, Literal):
                yield np.asarray(atom.val)
            elif atom in seen or not jax.dtypes.issubdtype(atom.aval.dtype, np.floating):
                continue
            elif atom in body.values:
                yield np.asarray(body.values[atom])
            elif atom in body.outer:
                waiting.append((body.outer[atom].body, body.outer[atom].atom))
            elif (maker := body.maker(atom)) and maker.primitive.name in _EVALUATED:
                seen.add(atom)
                waiting += [(body, each) for each in maker.invars]
            elif not body.is_learned(atom):
                yield None


def _array(value: Any, atom: Atom) -> np.ndarray:
    return np.asarray(value, atom.aval.dtype)


def _digest(value: Any) -> str:
    array = np.asarray(value)
    return hashlib.sha256(repr((array.dtype, array.shape)).encode() + array.tobytes()).hexdigest()


def _corner(body: Body, atom: Atom, shape: Sequence[int]) -> jax.Array:
    computed: dict[Var, Any] = {}

    def compute(body: Body, atom: Atom) -> Any:
        if isinstance(atom, Literal):
            return _array(atom.val, atom)
        if atom in body.values:
            return _array(body.values[atom], atom)
        if atom in body.outer:
            return compute(body.outer[atom].body, body.outer[atom].atom)
        if atom not in computed:
            maker = body.maker(atom)
            assert maker
            results = bind(maker, [compute(body, each) for each in maker.invars])
            computed.update(zip(maker.outvars, results, strict=True))
        return computed[atom]

    return jax.lax.slice(compute(body, atom), [0] * len(shape), shape)
