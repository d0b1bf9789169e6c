"""XLA's options that only the traced step can decide. They hold for that step alone."""

import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxrig import fp8
from jaxrig.config.sizing import threshold
from jaxrig.hooks import jaxprs
from jaxrig.hooks.dispatch import Call
from jaxrig.hooks.jaxprs import Jaxpr

_LEAST_SHARE = 0.1  # of all weights, for a shape to count the layers
_MOST_ALIKE = 4  # matrices of one shape in a layer: q, k, v and the output


def merged(call: Call, options: Mapping[str, Any]) -> tuple[tuple[str, Any], ...]:
    """As jit keeps them. The script's own `compiler_options` win."""
    return tuple({**options, **dict(call.parameters["compiler_options_kvs"])}.items())


def has_fp8(jaxpr: Jaxpr) -> bool:
    made = (var for equation in jaxprs.equations_of(jaxpr) for var in equation.outvars)
    return any(getattr(var.aval, "dtype", None) == fp8.VALUES for var in made)


def _forward(jaxpr: Jaxpr) -> Iterator[jaxprs.Equation]:
    """Not inside a scan."""
    for equation in jaxpr.eqns:
        if not jaxprs.is_marked(equation, jaxprs.BACKWARD):
            yield equation
            if equation.primitive.name != "scan":
                for inner in jaxprs.inner_jaxprs(equation):
                    yield from _forward(inner)


def _weight(product: jaxprs.Equation) -> Any:
    """Of a linear layer or a convolution, the operand that does not count the tokens."""
    if product.primitive.name == "conv_general_dilated":
        return product.invars[1].aval
    if product.params["dimension_numbers"][1][0]:
        return None
    left, right = (atom.aval for atom in product.invars)
    return left if left.ndim < right.ndim else right


def layer_bytes(jaxpr: Jaxpr, is_scanned: bool = False) -> int:
    """Of one layer's weights, as its matmuls take them: a scan's body, or what a loop repeats."""
    equations = list(_forward(jaxpr))
    weights = filter(None, (_weight(e) for e in equations if e.primitive.name in jaxprs.PRODUCTS))
    counts = Counter((aval.shape, aval.dtype.itemsize) for aval in weights)
    sizes = {key: count * math.prod(key[0]) * key[1] for key, count in counts.items()}
    scans = [layer_bytes(e.params["jaxpr"], True) for e in equations if e.primitive.name == "scan"]
    repeated = [key for key, count in counts.items() if count > 1]
    total = sum(sizes[key] for key in repeated)
    layers = min((counts[key] for key in repeated if sizes[key] >= _LEAST_SHARE * total), default=1)
    if any(scans):
        return max(scans)
    if is_scanned and layers <= _MOST_ALIKE:  # one over microbatches has all layers in it
        return sum(sizes.values())
    return total // layers or max(sizes.values(), default=0)


def thresholds(jaxpr: Jaxpr, assumed: Sequence[tuple[str, str]], shards: int) -> dict[str, int]:
    """In place of the assumed ones that the script has left. XLA counts a collective's output."""
    if not assumed:
        return {}
    in_force, whole = os.environ.get("XLA_FLAGS", "").split(), layer_bytes(jaxpr)
    return {
        name: threshold(whole if "all_gather" in name else whole / shards)
        for name, value in assumed
        if f"--{name}={value}" in in_force
    }
