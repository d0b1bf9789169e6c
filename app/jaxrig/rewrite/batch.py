"""Which of a step's arguments are its batch, and which its state, by their shapes."""

import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig.hooks import jaxprs, steps

PLACES_ITSELF = "the script shards or places its arrays itself"
NO_BATCH = "none of its arguments looks like a batch"
NO_STEP = "no jitted function with a backward pass was called"
_RAW_KEY = ((2,), np.dtype("uint32"))  # of jax.random.PRNGKey
_SHARDING_PRIMITIVES = ("shard_map", "sharding_constraint", "reshard", "xla_pmap")
_placements: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


def placements(jaxpr: jaxprs.Jaxpr) -> list[jaxprs.Equation]:
    """Remembered, since a step that prints is looked at on every call."""
    if jaxpr not in _placements:
        equations = jaxprs.equations_of(jaxpr)
        _placements[jaxpr] = [e for e in equations if e.primitive.name in _SHARDING_PRIMITIVES]
    return _placements[jaxpr]


def shards_itself(parameters: steps.Parameters) -> bool:
    return steps.states_shardings(parameters) or bool(placements(parameters["jaxpr"]))


def _axis(jaxpr: jaxprs.Jaxpr, variable: jaxprs.Atom) -> int:
    """The first that no scan runs along, as one does over microbatches or over several steps."""
    for equation in jaxpr.eqns:
        if equation.primitive.name not in ("scan", "jit"):
            continue
        body = jaxprs.opened(equation.params["jaxpr"])
        for outer, inner in zip(equation.invars, body.invars, strict=False):
            if outer is variable:
                return outer.aval.ndim - inner.aval.ndim + _axis(body, inner)
    return 0


def not_state(jaxpr: jaxprs.Jaxpr) -> list[int]:
    """The state comes back: each of its arrays has a result, or a gradient, of its own shape."""
    results = Counter((aval.shape, aval.dtype) for aval in jaxpr.out_avals)
    others = []
    for index, aval in enumerate(jaxpr.in_avals):
        results[aval.shape, aval.dtype] -= 1
        if results[aval.shape, aval.dtype] < 0:
            others.append(index)
    return others


def axes(jaxpr: jaxprs.Jaxpr, arguments: Sequence[Any]) -> dict[int, int]:
    """For the index of each array of the batch, the axis that counts its examples."""
    avals, inner = jaxpr.in_avals, jaxprs.opened(jaxpr)
    on_host = [index for index, each in enumerate(arguments) if not isinstance(each, jax.Array)]

    def with_examples(indices: list[int]) -> dict[int, int]:
        found = {}
        for index in indices:
            shape, dtype = avals[index].shape, avals[index].dtype
            if jnp.issubdtype(dtype, jax.dtypes.prng_key) or (shape, dtype) == _RAW_KEY:
                continue
            axis = _axis(inner, inner.invars[index])
            if axis < len(shape) and shape[axis] > 1:
                found[index] = axis
        return found

    def likelihood(index: int) -> tuple[bool, bool, int]:
        """Frozen weights do not come back either. Tokens, labels and the host's arrays are data."""
        return jnp.issubdtype(avals[index].dtype, jnp.integer), index in on_host, index

    candidates = with_examples(not_state(jaxpr))
    if not candidates and len(on_host) < len(arguments):  # a result has the batch's shape too
        candidates = with_examples(on_host)
    if not candidates:
        return {}
    sizes = {index: avals[index].shape[axis] for index, axis in candidates.items()}
    rows = sizes[max(candidates, key=likelihood)]
    return {index: axis for index, axis in candidates.items() if sizes[index] == rows}


def examples(jaxpr: jaxprs.Jaxpr, found: dict[int, int]) -> int:
    """`found` is the result of `axes`. 0 if there is no batch."""
    return next((jaxpr.in_avals[index].shape[axis] for index, axis in found.items()), 0)


def describe(jaxpr: jaxprs.Jaxpr, found: dict[int, int]) -> str:
    names = jaxprs.opened(jaxpr).debug_info.safe_arg_names(len(jaxpr.in_avals))
    listed = ", ".join(names[index] or f"argument {index}" for index in found)
    return f"batch of {examples(jaxpr, found)} ({listed})"
