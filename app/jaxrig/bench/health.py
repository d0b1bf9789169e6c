"""What `doctor` runs in the ranks: an all-reduce, and cuDNN against XLA's own code."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig.bench import ceilings
from jaxrig.hardware.inventory import abilities
from jaxrig.rank import channel
from jaxrig.rank.spec import RankSpec

_SHAPE = (1, 128, 2, 64)  # batch, tokens, heads, head width
_TOLERANCE = 0.05  # of the gradient's norm, in bf16


def _gradient(x: jax.Array, implementation: Any) -> jax.Array:
    """It takes both of cuDNN's kernels, the forward one and the backward."""
    attend = partial(jax.nn.dot_product_attention, is_causal=True, implementation=implementation)
    return jax.vjp(lambda x: attend(x, x, x), x)[1](x)[0].astype(jnp.float32)


def _attention_error(x: jax.Array) -> jax.Array:
    expected = _gradient(x, "xla")
    return jnp.linalg.norm(_gradient(x, "cudnn") - expected) / jnp.linalg.norm(expected)


def _cudnn_fault() -> str | None:
    x = np.random.default_rng(0).standard_normal(_SHAPE).astype(jnp.bfloat16)
    try:
        error = float(jax.jit(_attention_error)(x))
    except (RuntimeError, NotImplementedError) as failure:
        return str(failure).strip().partition("\n")[0]
    if error < _TOLERANCE:
        return None
    return f"its attention is {error:.0%} off XLA's own"


def check(spec: RankSpec) -> None:
    assert spec.config is not None
    ceilings.check(spec)
    if abilities(spec.config.gpu.name).cudnn_attention:
        channel.emit("result", cudnn_fault=_cudnn_fault())
