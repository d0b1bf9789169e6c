"""Attention by cuDNN's kernel, which never writes the scores to memory.

`matching` finds it, `fused` writes its replacement, and `comparison` holds that against the
original. Only then is it put in its place.
"""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxrig.hardware import cudnn
from jaxrig.hooks import cudnn_call, jaxprs
from jaxrig.hooks.jaxprs import Equation
from jaxrig.rewrite import bf16, comparison, fused, matching, record
from jaxrig.rewrite.attention import WIDTH, Attention, Candidate, Mismatch, candidates
from jaxrig.rewrite.body import Body
from jaxrig.rewrite.editing import Editor, Pass
from jaxrig.rewrite.fused import Form, Kernel

_MOST_MEASURED_SCORES = 2**26


def _kernel(dtype: Any, on_gpu: bool, form: Form, *qkv: jax.Array, **options: Any) -> jax.Array:
    """The CPU has no cuDNN. There, XLA's own code gets the inputs as cuDNN would, rounded."""

    def rounded(x: jax.Array) -> jax.Array:
        return x.astype(dtype) if on_gpu else x.astype(dtype).astype(jnp.float32)

    if "bias" in options:
        options["bias"] = rounded(options["bias"])
    q, k, v = map(rounded, qkv)
    how: Any = "cudnn" if on_gpu else "xla"
    with cudnn_call.fixed_bias(not form.learned):
        return rounded(jax.nn.dot_product_attention(q, k, v, implementation=how, **options))


def _for_measuring(rounds: bool, *qkv: jax.Array, **options: Any) -> jax.Array:
    """Large scores are made a head at a time: the step may fit only because it has none."""
    short = bf16.short if rounds else jnp.asarray
    q, k, v = (short(x).astype(jnp.float32) for x in qkv)
    if "bias" in options:
        options["bias"] = short(options["bias"]).astype(jnp.float32)
    rows, queries, heads, _ = q.shape
    if rows * heads * queries * k.shape[1] <= _MOST_MEASURED_SCORES:
        return short(jax.nn.dot_product_attention(q, k, v, **options))

    def one(head: jax.Array, q: jax.Array) -> jax.Array:
        """Its result takes its queries' place."""

        def own(x: jax.Array, axis: int) -> jax.Array:
            return jax.lax.dynamic_index_in_dim(x, head * x.shape[axis] // heads, axis)

        by_head: dict[str, Any] = {
            name: own(options[name], 1) for name in ("bias", "mask") if name in options
        }
        result = jax.nn.dot_product_attention(own(q, 2), own(k, 2), own(v, 2), **options | by_head)
        return jax.lax.dynamic_update_index_in_dim(q, result, head, 2)

    return short(jax.lax.fori_loop(0, heads, one, q))


def _check_matmuls(editor: Editor, body: Body, candidate: Candidate) -> None:
    matmuls = (candidate.first, candidate.second)
    if not any(editor.takes(body, each) for each in matmuls):
        raise Mismatch(record.NO_PARAMETERS)
    if sum(map(editor.sized, matmuls)) < editor.settings.min_flops:
        raise Mismatch(record.SMALL)
    for matmul in matmuls:
        widest = max(atom.aval.dtype.itemsize for atom in matmul.invars)
        if widest not in (2, 4) or not all(map(jaxprs.is_float, matmul.invars)):
            raise Mismatch("it is in neither fp32 nor 16 bits", matmul)
        if widest == 4 and jaxprs.states_precision(matmul):
            raise Mismatch("it states a precision", matmul)
    if candidate.dropout:
        raise Mismatch("dropout", candidate.dropout)


def _check_support(attention: Attention, form: Form, capability: tuple[int, int] | None) -> None:
    key_width, value_width = attention.key.length(WIDTH), attention.value.length(WIDTH)
    capability = capability or cudnn.HOPPER  # the CPU stands for the GPU that takes most
    width = fused.kernel_width(form, key_width, value_width)
    if not cudnn.takes_heads(capability, width):
        widest = cudnn.widest_head(capability, below=width)
        raise Mismatch(f"it needs heads of width {width}, and cuDNN takes {widest} on this GPU")
    for labels in (attention.batch, attention.heads + attention.groups):
        count = math.prod(map(attention.length, labels))
        if count > cudnn.LARGEST_BATCH:
            raise Mismatch(
                f"it has {count} examples or heads, and cuDNN takes {cudnn.LARGEST_BATCH}"
            )
    added = (step for step in attention.steps if step.kind in ("add", "sub", "mask"))
    if form.learned and any(set(step.operand.axes) & set(attention.batch) for step in added):
        raise Mismatch("a learned bias that differs between the examples")


def _replacement(attention: Attention, form: Form, kernel: Kernel) -> Any:
    """cuDNN's call drops an explicit sharding from its type, and JAX refuses to slice a mask along
    an axis that has one. So only the result keeps the script's."""
    wanted = attention.equations[-1].outvars[0].aval

    def replacement(*inputs: jax.Array) -> jax.Array:
        result = fused.replacement(attention, form, kernel, *attention.apart(inputs))
        return result.reshape(wanted.shape).astype(wanted.dtype)

    explicit = wanted.sharding.mesh.explicit_axes
    if not explicit:
        return replacement
    return jax.sharding.auto_axes(replacement, axes=explicit, out_sharding=wanted.sharding)


def _fuse(editor: Editor, body: Body, candidate: Candidate) -> tuple[list[Equation], Form]:
    """The equations that stand for the second matmul. Raises Mismatch."""
    settings, known = editor.settings, editor.known
    if exclusion := editor.exclusion(body, candidate.first, candidate.second):
        raise Mismatch(exclusion)
    if editor.batched:  # JAX batches cuDNN's call only in some layouts, and says so late
        raise Mismatch("the gradient is taken inside vmap")
    _check_matmuls(editor, body, candidate)
    if kept := editor.kept(body, candidate.first, candidate.second):
        raise Mismatch(kept)
    attention = matching.match(body, known, candidate.first)
    form = fused.form_of(body, known, attention)
    _check_support(attention, form, settings.capability)
    comparison.check(body, known, attention, form)

    if settings.capability:
        cudnn_call.align_operands()
    second = attention.equations[-1]
    is_half = attention.value.atom.aval.dtype == jnp.float16
    dtype = jnp.float16 if is_half else jnp.bfloat16
    kernel = partial(_kernel, dtype, bool(settings.capability), form)
    if settings.capability and settings.tolerance is not None:
        comparison.check_kernel(body, known, attention, form, kernel)

    jaxpr = jaxprs.traced(
        _replacement(attention, form, kernel), attention.inputs, second, body.enclosing
    )
    editor.rounds(
        body,
        body.site(candidate.first),
        second,
        inputs=attention.inputs,
        exact=_replacement(attention, form, partial(_for_measuring, False)),
        rounded=_replacement(attention, form, partial(_for_measuring, True)),
    )
    return jaxprs.in_place_of(second, jaxpr, attention.inputs), form


def _edit(editor: Editor, body: Body, equations: Iterable[Equation]) -> list[Equation]:
    replacements: dict[Equation, list[Equation]] = {}
    for candidate in candidates(body):
        fields: dict[str, Any] = {"rewrite": "flash", "operation": "attention"}
        try:
            replacements[candidate.second], form = _fuse(editor, body, candidate)
            fields["detail"] = str(form)
        except Mismatch as mismatch:
            fields["reason"] = mismatch.reason
            if source := mismatch.place and jaxprs.source(mismatch.place):
                fields["source"] = source
        except Exception as error:
            fields["reason"] = f"fusing it raised {record.one_line(error)}"
        editor.note(body.enclosing, candidate.first, **fields)
    edited = [new for old in equations for new in replacements.get(old, [old])]
    return jaxprs.alive(edited, body.results)


def _summary(entries: Sequence[record.Entry]) -> str:
    changed = sum(not entry.reason for entry in entries)
    return f"{changed} of {record.counted(len(entries), 'attention')} fused"


PASS = Pass(name="flash", edit=_edit, summary=_summary, doing="fusing the attention of")
