"""What a step's jaxpr says: the work that was asked for, before XLA divides or repeats it."""

import math
from dataclasses import dataclass
from typing import Any

from jaxrig.hooks import jaxprs

_RECOMPUTED = "rematted_computation"  # in the name stack of such an equation
_UNCOUNTED = ("pallas_call", "ffi_call", "ragged_dot", "scaled_", "custom_partitioning")


@dataclass(frozen=True)
class Work:
    """FLOPs are of matmuls and over all devices. None: some cannot be counted."""

    flops: int | None = None
    model_flops: int | None = None  # without what the backward pass computes again
    trains: bool = False
    returns_gradients: bool = False  # so the optimizer's update is somewhere else


def _attention_flops(equation: Any, with_recomputed: bool) -> int:
    """Of cuDNN's: two matmuls forward, and backward their four gradients and the scores again."""
    query, key = (variable.aval for variable in equation.invars[:2])
    keys = key.shape[2 if equation.params["layout"] else 1]  # the layouts are BTNH, then BNTH
    attended = keys / 2 if "CAUSAL" in str(equation.params["mask_type"]) else keys
    window = equation.params.get("sliding_window_length")
    if window and window < keys:
        attended = window * (1 - window / (2 * keys))
    matmuls = 4 + with_recomputed if "bwd" in equation.primitive.name else 2
    return round(matmuls * 2 * query.size * attended)


def _own_flops(equation: Any, with_recomputed: bool) -> float:
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        return jaxprs.flops(equation)
    if name == "conv_general_dilated":  # a dilated input is mostly zeros
        return jaxprs.flops(equation) / math.prod(params["lhs_dilation"])
    if name.startswith("dot_product_attention"):
        return _attention_flops(equation, with_recomputed)
    return math.nan if name.startswith(_UNCOUNTED) else 0


def _flops(jaxpr: Any, with_recomputed: bool) -> float:
    total = 0.0
    for equation in jaxpr.eqns:
        if not with_recomputed and jaxprs.is_marked(equation, _RECOMPUTED):
            continue
        name, params = equation.primitive.name, equation.params
        inner = [_flops(each, with_recomputed) for each in jaxprs.inner_jaxprs(equation)]
        inside = max(inner) if name == "cond" else sum(inner)
        if name == "scan":
            inside *= params["length"]
        elif name == "shard_map":  # its body has the shapes of one device
            axes = params.get("newly_manual_axes") or params.get("manual_axes", ())
            inside *= math.prod(params["mesh"].shape[axis] for axis in axes)
        elif name == "while" and inside:
            inside = math.nan
        total += inside + _own_flops(equation, with_recomputed)
    return total


def _returns_gradients(jaxpr: Any) -> bool:
    """Whether most of the result comes straight from the backward pass."""
    results = {id(variable): getattr(variable.aval, "size", 0) for variable in jaxpr.outvars}
    gradients = sum(
        results.get(id(variable), 0)
        for equation in jaxpr.eqns
        if jaxprs.is_marked(equation, jaxprs.BACKWARD)
        for variable in equation.outvars
    )
    return 2 * gradients > sum(results.values())


def work(jaxpr: Any) -> Work:
    jaxpr = jaxprs.opened(jaxpr)
    flops, model_flops = _flops(jaxpr, True), _flops(jaxpr, False)
    return Work(
        flops=None if math.isnan(flops) else round(flops),
        model_flops=None if math.isnan(model_flops) else round(model_flops),
        trains=jaxprs.has_backward_pass(jaxpr),
        returns_gradients=_returns_gradients(jaxpr),
    )
