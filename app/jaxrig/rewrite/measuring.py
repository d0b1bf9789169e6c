"""What rounding each matmul does to the values that follow it, on a step's own inputs.

The forward pass runs exactly, and beside each value that comes from a rounded matmul runs its
rounded twin, as far as the next such matmuls. Those start from exact operands again. So the errors
of a deep network do not add up, and a large one names its cause. Only what the loss depends on is
looked at: an accuracy that is merely printed may flip freely.

Each pass says how it rounds. Which of its roundings apply is an argument of the program, so one
compile serves every question.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Literal
from jax.sharding import PartitionSpec

from jaxrig.hooks import jaxprs, probes
from jaxrig.hooks.jaxprs import Atom, Equation, Jaxpr
from jaxrig.rewrite.body import IDENTITIES, Level, Site
from jaxrig.rewrite.editing import Rounding

_FILL = 1e4  # a mask's fill is this large, and would hide the other values in a norm
_LARGE_ELEMENTS = 2**22
_INLINED = ("jit", "checkpoint", "remat2", "closed_call", "custom_jvp_call", "custom_vjp_call")
# These cannot make a relative error much larger, so their results are not looked at.
_HARMLESS = IDENTITIES | frozenset(
    """abs broadcast_in_dim concatenate convert_element_type div dynamic_slice dynamic_update_slice
    erf erfc integer_pow logistic max min mul neg pad reduce_max reduce_min reduce_window_max
    reshape rev rsqrt select_n slice split sqrt square squeeze stack stop_gradient tanh
    transpose""".split()  # noqa: SIM905
)
_SEEN_OUTSIDE = ("io_callback", "debug_callback", "debug_print", "get", "swap", "addupdate")


class Unmeasurable(Exception):
    pass


class Value(NamedTuple):
    exact: Any
    rounded: Any = None  # None: no rounded matmul leads here
    causes: tuple[Site, ...] = ()  # those that do, the latest last

    @property
    def as_rounded(self) -> Any:
        return self.exact if self.rounded is None else self.rounded


@dataclass(frozen=True, eq=False, kw_only=True)
class Function:
    """One that is differentiated, as it was before any pass."""

    level: Level
    inputs: Sequence[Atom]
    losses: Sequence[Atom]  # the results that have a gradient
    roundings: Sequence[Rounding]
    eager: bool

    @cached_property
    def sites(self) -> dict[Site, Equation]:
        return {each.site: each.equation for each in self.roundings}

    @cached_property
    def levels(self) -> dict[int, Level]:
        return {each.level.jaxpr_id: each.level for each in self.roundings}

    @cached_property
    def by_equation(self) -> dict[Equation, list[Rounding]]:
        found: dict[Equation, list[Rounding]] = {}
        for each in self.roundings:
            found.setdefault(each.equation, []).append(each)
        return found


def _error(exact: Any, rounded: Any) -> jax.Array:
    """Relative, by the norm. Of indices and masks, the share that differs."""
    if not jnp.issubdtype(exact.dtype, jnp.inexact):
        return jnp.mean(exact != rounded, dtype=jnp.float32)
    counts = jnp.isfinite(exact) & ((jnp.abs(exact) < _FILL) | (exact != rounded))
    off, whole = (
        jnp.where(counts, jnp.abs(x), 0).astype(jnp.float32) for x in (exact - rounded, exact)
    )
    squares = jnp.sum(off * off)
    return jnp.where(squares == 0, 0, jnp.sqrt(squares / jnp.sum(whole * whole)))


def _apply(equation: Equation, inputs: Sequence[Any]) -> list[Any]:
    results = equation.primitive.bind(*inputs, **equation.params)
    return list(results) if equation.primitive.multiple_results else [results]


def _has_probe(equation: Equation) -> bool:
    inner = jaxprs.inner_jaxprs(equation)
    return equation.primitive.name == probes.NAME or any(map(probes.notes_in, inner))


def _causes(values: Sequence[Value]) -> tuple[Site, ...]:
    ordered = sorted(values, key=lambda value: -len(value.causes))  # a branch follows its stream
    return tuple(dict.fromkeys(site for value in ordered for site in value.causes))


def _arrays(values: Sequence[Value]) -> list[tuple[Any, Any]]:
    return [(value.exact, value.rounded) for value in values]


def _values(arrays: Sequence[tuple[Any, Any]], like: Sequence[Value]) -> list[Value]:
    return [Value(*pair, each.causes) for pair, each in zip(arrays, like, strict=True)]


@dataclass
class Walk:
    """Through a step as far as its probes, and from each through its function."""

    switches: Mapping[Site, Any]  # whether each is rounded
    function: Function | None = None  # None outside of one
    is_mapped: bool = False
    errors: list[jax.Array] = field(default_factory=list)  # vectors
    causes: list[tuple[Site, ...]] = field(default_factory=list)  # one for each of their entries

    def vector(self) -> jax.Array:
        return jnp.concatenate([jnp.zeros(0, jnp.float32), *self.errors])

    def _inner(self, **changes: Any) -> "Walk":
        """For a level whose errors must come out of a transformation."""
        return replace(self, errors=[], causes=[], **changes)

    def _take(self, inner: "Walk", errors: jax.Array) -> None:
        self.errors.append(errors)
        self.causes += inner.causes

    def level(self, jaxpr: Jaxpr, arguments: Sequence[Value], results: bool = True) -> list[Value]:
        opened = jaxprs.opened(jaxpr)
        known = {var: Value(x) for var, x in jaxprs.constants(jaxpr).items()}
        known |= zip(opened.invars, arguments, strict=True)
        if self.function and (edited := self.function.levels.get(id(opened))):
            return self._run(edited.equations, known, edited.results)
        return self._run(opened.eqns, known, opened.outvars if results else [])

    def _roundings(self, equation: Equation) -> Sequence[Rounding]:
        return self.function.by_equation.get(equation, ()) if self.function else ()

    def _inputs(self, equation: Equation) -> Sequence[Atom]:
        own = (each.inputs for each in self._roundings(equation) if each.inputs)
        return next(own, equation.invars)

    def _run(
        self, equations: Sequence[Equation], known: dict[Atom, Value], results: Sequence[Atom]
    ) -> list[Value]:
        """Only what a result or a probe needs. So the script's prints and callbacks do not run."""

        def read(atom: Atom) -> Value:
            return Value(atom.val) if isinstance(atom, Literal) else known[atom]

        needed, chosen = set(jaxprs.variables(results)), []
        for equation in reversed(equations):
            is_needed = not needed.isdisjoint(equation.outvars)
            if is_needed or (self.function is None and _has_probe(equation)):
                needed.update(jaxprs.variables(self._inputs(equation)))
                chosen.append((equation, is_needed))
        for equation, is_needed in reversed(chosen):
            inputs = list(map(read, self._inputs(equation)))
            with equation.ctx.manager:
                values = self._equation(equation, inputs, is_needed)
            known |= zip(equation.outvars, values, strict=False)
        return list(map(read, results))

    def _equation(self, equation: Equation, inputs: list[Value], is_needed: bool) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        if name == probes.NAME:
            if self.function is None:
                self.probe(params["note"].function, [x.exact for x in inputs], params["mapped"])
            return []
        if name in _INLINED:
            return self.level(params.get("jaxpr") or params["call_jaxpr"], inputs, is_needed)
        if name == "scan":
            return self._scan(equation, inputs, is_needed)
        if name == "cond":
            return self._cond(equation, inputs, is_needed)
        if name == "shard_map":
            return self._shard_map(equation, inputs, is_needed)
        if name == "while" and self.function is None and _has_probe(equation):
            self.level(params["body_jaxpr"], inputs[params["cond_nconsts"] :], results=False)
        return self._plain(equation, inputs) if is_needed else []

    def _plain(self, equation: Equation, inputs: list[Value]) -> list[Value]:
        name = equation.primitive.name
        inside = {name} | jaxprs.primitives(*jaxprs.inner_jaxprs(equation))
        if seen := inside.intersection(_SEEN_OUTSIDE):
            raise Unmeasurable(f"the loss depends on {min(seen)}, which must not run twice")
        roundings, given = self._roundings(equation), [each.exact for each in inputs]
        starts_anew = roundings and name in jaxprs.PRODUCTS
        if starts_anew and equation.outvars[0].aval.size >= _LARGE_ELEMENTS:
            given = self._after_errors(given)
        own = roundings[0].exact if roundings else None
        exact = rounded = [own(*given)] if own else _apply(equation, given)
        causes = () if starts_anew else _causes(inputs)
        if causes:
            given = [each.as_rounded for each in inputs]
            rounded = _apply(equation, given)
        for each in roundings:
            rounded = [jnp.where(self.switches[each.site], each.rounded(*given), rounded[0])]
            causes = tuple(dict.fromkeys((*causes, each.site)))
        if not causes:
            return [Value(each) for each in exact]
        values = [Value(*pair, causes) for pair in zip(exact, rounded, strict=True)]
        for value in values:
            self._look(name, value)
        return values

    def _after_errors(self, operands: list[Any]) -> list[Any]:
        """Nothing else needs an error, so XLA would leave them to the end, and keep every twin."""
        if jax.sharding.get_abstract_mesh().manual_axes:  # a barrier would change their types
            return operands
        operands, errors = jax.lax.optimization_barrier((operands, self.vector()))
        self.errors[:] = [errors]
        return operands

    def _look(self, name: str, value: Value) -> None:
        """Not at a lone number: a sum that happens to be near 0 does not change its gradient."""
        dtype = value.exact.dtype
        is_harmless = name in _HARMLESS and jnp.issubdtype(dtype, jnp.inexact)
        is_lone = value.exact.size <= 1 and not self.is_mapped
        if not (is_harmless or is_lone or jnp.issubdtype(dtype, jax.dtypes.extended)):
            self.errors.append(_error(value.exact, value.rounded)[None])
            self.causes.append(value.causes)

    def probe(
        self, function: Function, inputs: Sequence[Any], mapped: Sequence[probes.Mapped]
    ) -> None:
        """Under a vmap, the errors are the means over its examples."""
        inner = self._inner(function=function, is_mapped=bool(mapped))

        def errors(*inputs: Any, around: Sequence[probes.Mapped] = mapped) -> jax.Array:
            if not around:
                known = dict(zip(function.inputs, map(Value, inputs), strict=True))
                inner._run(function.level.equations, known, function.losses)
                return inner.vector()
            name, size, axes = around[-1]
            each = jax.vmap(
                lambda *inputs: errors(*inputs, around=around[:-1]),
                axes,
                axis_name=name,
                axis_size=size,
            )
            return jnp.minimum(each(*inputs), 1).mean(0)

        self._take(inner, errors(*inputs))

    def _scan(self, equation: Equation, inputs: list[Value], is_needed: bool) -> list[Value]:
        """Each iteration starts from an exact carry, and the worst one counts."""
        params, (constants, carried) = equation.params, jaxprs.scan_parts(equation)
        fixed, rest = inputs[:constants], inputs[constants:]
        first, sliced = rest[:carried], rest[carried:]
        if not is_needed:  # a loop over microbatches or steps: its first will do
            index = -1 if params["reverse"] else 0
            slices = [Value(each.exact[index]) for each in sliced]
            self.level(params["jaxpr"], [*fixed, *first, *slices], results=False)
            return []
        inner = self._inner()
        results: list[Value] = []

        def iteration(carry: Any, slices: Any) -> tuple[Any, Any]:
            inner.errors, inner.causes = [], []  # JAX may trace it twice
            given = [*fixed, *(Value(exact) for exact, _ in carry), *_values(slices, sliced)]
            results[:] = inner.level(params["jaxpr"], given)
            carry = [(each.exact, each.as_rounded) for each in results[:carried]]
            return carry, (_arrays(results[carried:]), inner.vector())

        start = [(each.exact, each.exact) for each in first]
        last, (stacked, errors) = jax.lax.scan(
            iteration, start, _arrays(sliced), params["length"], params["reverse"]
        )
        self._take(inner, errors.max(0, initial=0))
        return _values([*last, *stacked], results)

    def _cond(self, equation: Equation, inputs: list[Value], is_needed: bool) -> list[Value]:
        """All branches run, and the errors of the one that is taken count."""
        index, outcomes = inputs[0].exact, []
        for number, branch in enumerate(equation.params["branches"]):
            inner = self._inner()
            outcomes.append(inner.level(branch, inputs[1:], is_needed))
            self._take(inner, jnp.where(index == number, inner.vector(), 0))
        return [
            Value(
                jax.lax.select_n(index, *(each.exact for each in choices)),
                jax.lax.select_n(index, *(each.as_rounded for each in choices)),
                _causes(choices),
            )
            for choices in zip(*outcomes, strict=True)
        ]

    def _shard_map(self, equation: Equation, inputs: list[Value], is_needed: bool) -> list[Value]:
        """The worst device counts, and all ranks learn of it."""
        params, inner = equation.params, self._inner()
        results: list[Value] = []
        manual = params.get("newly_manual_axes") or params["manual_axes"]
        out_specs = list(params["out_specs"]) if is_needed else []

        def on_device(arrays: Any) -> tuple[Any, jax.Array]:
            results[:] = inner.level(params["jaxpr"], _values(arrays, inputs), is_needed)
            return _arrays(results), inner.vector()[None]

        arrays, errors = jax.shard_map(
            on_device,
            mesh=params["mesh"],
            in_specs=(list(params["in_specs"]),),
            out_specs=(out_specs, PartitionSpec(tuple(sorted(manual)))),
            axis_names=manual,
            check_vma=params["check_vma"],
        )(_arrays(inputs))
        self._take(inner, errors.max(0))
        return _values(arrays, results)
