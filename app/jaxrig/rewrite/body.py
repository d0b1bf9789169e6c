"""One level of the differentiated function as a flat list of equations, and what each depends on.

`jnp.where` and many other functions are jitted, so a pattern would be cut at each. A jit that
states nothing (no sharding, layout or compiler option) means nothing inside another, so it
is inlined. So are the softmax and logsumexp of jax 0.12, which have derivatives of their own.

`Known` tells what can be said of a value before the step runs: along which axes it varies, and for
a mask or a scale that depends on no argument, its numbers.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal, Var

from jaxrig.hooks import jaxprs, steps
from jaxrig.hooks.jaxprs import Atom, Equation, Jaxpr

SOLVERS = frozenset(
    """cholesky custom_linear_solve eig eigh geqrf lu qr schur svd triangular_solve
    tridiagonal_solve""".split()  # noqa: SIM905
)
_SOFTMAXES = ("_softmax ", "_logsumexp_impl ")  # as the debug information opens
_RANDOM = frozenset(["random_bits", "rng_bit_generator", "rng_uniform", "threefry2x32"])


@dataclass(frozen=True)
class Outer:
    """A value of the enclosing level, which an argument of this one always equals."""

    body: "Body"
    atom: Atom


class Site(NamedTuple):
    """A matmul by its place in the computation, whatever line or weights it has.

    So it is the same in a model and in its frozen copy, and when the function is traced again.
    """

    shapes: tuple[tuple[int, ...], ...]
    axes: str
    states_precision: bool
    depth: int
    part: str = "bf16"  # the pass that rounds it, or what follows it


class Level(NamedTuple):
    """A Body's equations. It does not keep their jaxpr alive, so a cache by that may hold it."""

    jaxpr_id: int
    equations: list[Equation]
    results: list[Atom]


def _is_jaxs_own(jit: Equation) -> bool:
    return jaxprs.jax_folder() in jaxprs.origin(jit.params["jaxpr"])


def is_solver(equation: Equation) -> bool:
    """A factorization or a solve, or a function of JAX's around one, such as `lstsq`."""
    if equation.primitive.name in SOLVERS:
        return True
    if equation.primitive.name != "jit" or not _is_jaxs_own(equation):
        return False
    return not SOLVERS.isdisjoint(jaxprs.primitives(equation.params["jaxpr"]))


def _states_nothing(jit: Equation) -> bool:
    params = jit.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    if any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings):
        return False
    layouts = (*params["in_layouts"], *params["out_layouts"])
    return not (jit.effects or params["compiler_options_kvs"] or any(layouts))


def _is_jaxs_softmax(equation: Equation) -> bool:
    if equation.primitive.name != "custom_jvp_call":
        return False
    where = jaxprs.origin(equation.params["call_jaxpr"])
    return where.startswith(_SOFTMAXES) and jaxprs.jax_folder() in where


def _plain_softmax(call: Equation, arguments: list[Atom]) -> tuple[list[Equation], list[Atom]]:
    """As earlier versions have it: no gradient goes through the largest value."""
    inner, results = jaxprs.inlined(call.params["call_jaxpr"], arguments, call)
    (stop,) = jax.make_jaxpr(jax.lax.stop_gradient)(0.0).eqns
    equations = []
    for equation in inner:
        if equation.primitive.name == "reduce_max":
            largest = Var(equation.outvars[0].aval)
            equations.append(equation.replace(outvars=[largest]))
            equations.append(
                equation.replace(primitive=stop.primitive, params={}, invars=[largest])
            )
        else:
            equations.append(equation)
    return equations, results


def _flat(
    equations: Sequence[Equation], results: Sequence[Atom], eager: bool
) -> tuple[list[Equation], list[Atom]]:
    """Outside any jit, the user's own jits are what makes the function fast, and they stay."""
    aliases: dict[Var, Atom] = {}

    def resolved(atoms: Sequence[Atom]) -> list[Atom]:
        return [atom if isinstance(atom, Literal) else aliases.get(atom, atom) for atom in atoms]

    flat = []
    for equation in equations:
        arguments = resolved(equation.invars)
        plain = equation.primitive.name == "jit" and _states_nothing(equation)
        if _is_jaxs_softmax(equation):
            inner = _plain_softmax(equation, arguments)
        elif plain and not is_solver(equation) and (not eager or _is_jaxs_own(equation)):
            own_lines = not _is_jaxs_own(equation)
            inner = jaxprs.inlined(equation.params["jaxpr"], arguments, equation, own_lines)
        else:
            flat.append(equation.replace(invars=arguments))
            continue
        inner_equations, inner_results = _flat(*inner, eager)
        flat += inner_equations
        aliases.update(zip(equation.outvars, inner_results, strict=True))
    return flat, resolved(results)


def _is_known(value: Any) -> bool:
    if isinstance(value, jax.core.Tracer):
        return False
    if isinstance(value, jax.Array):
        return value.is_fully_addressable and not jax.dtypes.issubdtype(
            value.dtype, jax.dtypes.extended
        )
    return isinstance(value, np.ndarray | np.generic | int | float) or hasattr(value, "__array__")


class Body:
    def __init__(
        self,
        jaxpr: Jaxpr,
        learned: Sequence[bool],
        *,
        outer: Mapping[Var, Outer] | None = None,
        enclosing: Sequence[Equation] = (),
        parent: "Body | None" = None,
        eager: bool = False,
    ) -> None:
        """`learned` tells for each argument whether it depends on the parameters."""
        inner = jaxprs.opened(jaxpr)
        self.outer, self.enclosing, self.parent = outer or {}, tuple(enclosing), parent
        equations, self.results = _flat(inner.eqns, inner.outvars, eager)
        self.equations = jaxprs.alive(equations, self.results)
        self.level = Level(id(inner), self.equations, self.results)
        self.values = {var: x for var, x in jaxprs.constants(jaxpr).items() if _is_known(x)}
        self.position = {id(equation): index for index, equation in enumerate(self.equations)}
        self._makers: dict[Var, Equation] = {}
        self._users: dict[Var, list[Equation]] = defaultdict(list)
        self._returned = set(jaxprs.variables(self.results))
        self._learned = {var for var, flag in zip(inner.invars, learned, strict=True) if flag}
        # Floats that are made of the script's arrays. A one-hot row or a range is not among them.
        self._data = set(filter(jaxprs.is_float, (*inner.constvars, *inner.invars)))
        self._depths: dict[Var, int] = {}  # the matmuls on the longest way to each value
        self._random = {var for var, it in self.outer.items() if it.body.is_random(it.atom)}
        for equation in self.equations:
            self._note(equation)

    def _note(self, equation: Equation) -> None:
        inputs = jaxprs.variables(equation.invars)
        for var in dict.fromkeys(inputs):
            self._users[var].append(equation)
        learned = not self._learned.isdisjoint(inputs)
        random = equation.primitive.name in _RANDOM or not self._random.isdisjoint(inputs)
        depth = self._depth(equation) + (equation.primitive.name in jaxprs.PRODUCTS)
        for var in equation.outvars:
            self._makers[var], self._depths[var] = equation, depth
            if jaxprs.is_float(var) and any(map(self.is_data, equation.invars)):
                self._data.add(var)
            if learned and jaxprs.is_float(var):  # an index has no gradient, and must stay exact
                self._learned.add(var)
            elif random:
                self._random.add(var)

    def depth_of(self, atom: Atom) -> int:
        return 0 if isinstance(atom, Literal) else self._depths.get(atom, 0)

    def _depth(self, equation: Equation) -> int:
        return max(map(self.depth_of, equation.invars), default=0)

    def site(self, product: Equation, part: str = "bf16") -> Site:
        shapes = tuple(atom.aval.shape for atom in product.invars)
        axes = str(product.params["dimension_numbers"])
        return Site(shapes, axes, jaxprs.states_precision(product), self._depth(product), part)

    @cached_property
    def learned_sites(self) -> set[Site]:
        products = (each for each in self.equations if each.primitive.name in jaxprs.PRODUCTS)
        return {self.site(each) for each in products if any(map(self.is_learned, each.invars))}

    def is_data(self, atom: Atom) -> bool:
        if isinstance(atom, Literal):  # an array that an inlined jit has closed over
            return jaxprs.is_float(atom) and np.ndim(atom.val) > 0
        return atom in self._data

    def is_original(self, equation: Equation) -> bool:
        """Whether it is the script's, and not one that a pass has made."""
        return id(equation) in self.position

    def maker(self, atom: Atom) -> Equation | None:
        return None if isinstance(atom, Literal) else self._makers.get(atom)

    def users(self, var: Var) -> list[Equation]:
        return self._users.get(var, [])

    def is_returned(self, var: Var) -> bool:
        return var in self._returned

    def is_learned(self, atom: Atom) -> bool:
        """Whether it depends on the arguments that are differentiated."""
        return not isinstance(atom, Literal) and atom in self._learned

    def is_random(self, atom: Atom) -> bool:
        return not isinstance(atom, Literal) and atom in self._random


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
            _cached[recipe] = steps.aside(lambda: steps.compiled_aside(corner)())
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
