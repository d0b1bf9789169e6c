"""Attention by cuDNN's kernel, which never writes the scores to memory.

`matching` finds it, `masks` says what the kernel must be told, `comparison` holds the result
against the original, and only then is `fused`'s code put in its place.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxrig.hooks import jaxprs
from jaxrig.hooks.jaxprs import Equation
from jaxrig.rewrite import comparison, fused, matching, record
from jaxrig.rewrite.attention import WIDTH, Attention, Candidate, Mismatch
from jaxrig.rewrite.bf16 import flops
from jaxrig.rewrite.body import Body, Known
from jaxrig.rewrite.fused import Form
from jaxrig.rewrite.settings import Settings

# The backward pass, by the support matrix of cuDNN's documentation. A compile does not ask cuDNN.
_WIDEST_HEAD, _WIDEST_HEAD_ON_HOPPER, _HOPPER = 128, 256, (9, 0)


def _kernel(dtype: Any, on_gpu: bool, *qkv: jax.Array, **options: Any) -> jax.Array:
    """The CPU has no cuDNN. There, XLA's own code gets the inputs as cuDNN would, rounded."""

    def rounded(x: jax.Array) -> jax.Array:
        return x.astype(dtype) if on_gpu else x.astype(dtype).astype(jnp.float32)

    if "bias" in options:
        options["bias"] = rounded(options["bias"])
    q, k, v = map(rounded, qkv)
    how: Any = "cudnn" if on_gpu else "xla"
    return rounded(jax.nn.dot_product_attention(q, k, v, implementation=how, **options))


def _check_matmuls(body: Body, candidate: Candidate, min_flops: float) -> None:
    matmuls = (candidate.first, candidate.second)
    if not any(body.is_learned(each.outvars[0]) for each in matmuls):
        raise Mismatch(record.NO_PARAMETERS)
    if sum(map(flops, matmuls)) < min_flops:
        raise Mismatch(record.SMALL)
    for matmul in matmuls:
        widest = max(atom.aval.dtype.itemsize for atom in matmul.invars)
        if widest not in (2, 4) or not all(map(jaxprs.is_float, matmul.invars)):
            raise Mismatch("it is in neither fp32 nor 16 bits", matmul)
        if widest == 4 and matmul.params["precision"] is not None:
            raise Mismatch("it states a precision", matmul)
    if candidate.dropout:
        raise Mismatch("dropout", candidate.dropout)


def _check_support(attention: Attention, form: Form, capability: tuple[int, int] | None) -> None:
    key_width, value_width = (
        each.atom.aval.shape[each.axes.index(WIDTH)] for each in (attention.key, attention.value)
    )
    widest = _WIDEST_HEAD_ON_HOPPER if capability in (None, _HOPPER) else _WIDEST_HEAD
    if (width := fused.kernel_width(form, key_width, value_width)) > widest:
        raise Mismatch(f"it needs heads of width {width}, and cuDNN takes {widest} on this GPU")
    added = (step for step in attention.steps if step.kind in ("add", "sub", "mask"))
    if form.learned and any(set(step.operand.axes) & set(attention.batch) for step in added):
        raise Mismatch("a learned bias that differs between the examples")


def _with_shardings_left_to_xla(function: Any, of_result: jax.NamedSharding) -> Any:
    """cuDNN's call drops an explicit sharding from its type, and JAX refuses to slice a mask along
    an axis that has one. So only the result keeps the script's."""
    if not of_result.mesh.explicit_axes:
        return function
    return jax.sharding.auto_axes(
        function, axes=of_result.mesh.explicit_axes, out_sharding=of_result
    )


def fuse(
    body: Body, known: Known, candidate: Candidate, settings: Settings
) -> tuple[list[Equation], Form]:
    """The equations that stand for the second matmul. Raises Mismatch."""
    _check_matmuls(body, candidate, settings.min_flops)
    attention = matching.match(body, known, candidate.first)
    form = fused.form_of(body, known, attention)
    _check_support(attention, form, settings.capability)
    comparison.check(body, known, attention, form)

    second = attention.equations[-1]
    is_half = attention.value.atom.aval.dtype == jnp.float16
    kernel = partial(_kernel, jnp.float16 if is_half else jnp.bfloat16, bool(settings.capability))

    def replacement(*inputs: jax.Array) -> jax.Array:
        result = fused.replacement(attention, form, kernel, *inputs)
        return result.astype(second.outvars[0].aval.dtype)

    function = _with_shardings_left_to_xla(replacement, second.outvars[0].aval.sharding)
    jaxpr = jaxprs.traced(function, attention.inputs, second, body.enclosing)
    return jaxprs.in_place_of(second, jaxpr, attention.inputs), form
