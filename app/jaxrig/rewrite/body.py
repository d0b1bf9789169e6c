"""One level of the differentiated function as a flat list of equations, and what each depends on.

`jnp.where` and many other functions are jitted, so a pattern would be cut at each. A jit that
states nothing (no sharding, layout or compiler option) means nothing inside another, so it
is inlined. So are the softmax and logsumexp of jax 0.12, which have derivatives of their own.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, Var

from jaxrig.hooks import jaxprs
from jaxrig.hooks.jaxprs import Atom, Equation, Jaxpr
from jaxrig.rewrite import places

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


def _is_jaxs_own(jit: Equation) -> bool:
    where = jaxprs.opened(jit.params["jaxpr"]).debug_info.func_src_info or ""
    return places.JAX_FOLDER in where


def is_solver(equation: Equation) -> bool:
    """A factorization or a solve, or a function of JAX's around one, such as `lstsq`."""
    if equation.primitive.name in SOLVERS:
        return True
    if equation.primitive.name != "jit" or not _is_jaxs_own(equation):
        return False
    return any(inner.primitive.name in SOLVERS for inner in jaxprs.everything_in(equation))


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
    where = jaxprs.opened(equation.params["call_jaxpr"]).debug_info.func_src_info or ""
    return where.startswith(_SOFTMAXES) and places.JAX_FOLDER in where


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
        eager: bool = False,
    ) -> None:
        """`learned` tells for each argument whether it depends on the parameters."""
        inner = jaxprs.opened(jaxpr)
        self.outer, self.enclosing = outer or {}, tuple(enclosing)
        equations, self.results = _flat(inner.eqns, inner.outvars, eager)
        self.equations = jaxprs.alive(equations, self.results)
        self.values = {var: x for var, x in jaxprs.constants(jaxpr).items() if _is_known(x)}
        self.position = {id(equation): index for index, equation in enumerate(self.equations)}
        self._makers: dict[Var, Equation] = {}
        self._users: dict[Var, list[Equation]] = defaultdict(list)
        self._returned = set(jaxprs.variables(self.results))
        self._learned = {var for var, flag in zip(inner.invars, learned, strict=True) if flag}
        self._random = {var for var, it in self.outer.items() if it.body.is_random(it.atom)}
        for equation in self.equations:
            self._note(equation)

    def _note(self, equation: Equation) -> None:
        inputs = jaxprs.variables(equation.invars)
        for var in dict.fromkeys(inputs):
            self._users[var].append(equation)
        learned = not self._learned.isdisjoint(inputs)
        random = equation.primitive.name in _RANDOM or not self._random.isdisjoint(inputs)
        for var in equation.outvars:
            self._makers[var] = equation
            if learned and jaxprs.is_float(var):  # an index has no gradient, and must stay exact
                self._learned.add(var)
            elif random:
                self._random.add(var)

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
