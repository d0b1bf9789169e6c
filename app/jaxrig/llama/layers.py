"""A Llama-style decoder in Flax NNX, written for one device's share of the work.

Shapes: B batch, T sequence, D width, N query heads, K key-value heads, H head width, F MLP width.
Under tensor parallelism a device holds 1/tp of the heads and of F, and between blocks 1/tp of T.
`checkpoint_name` marks the values that `model.keep` can keep for the backward pass.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jaxrig import fp8
from jaxrig.llama.config import ModelConfig, RopeScaling
from jaxrig.llama.kernels import Kernel, Kernels

_STEEPEST = 1.1  # SiLU's slope is never more
Saved = tuple[jax.Array, ...]


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def swiglu(gate: jax.Array, up: jax.Array, unrolled: bool) -> jax.Array:
    return nnx.silu(gate) * up


def _backward(
    unrolled: bool, saved: tuple[jax.Array, jax.Array], g: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Written out, so that XLA makes both gradients in one pass over the layer's widest tensors."""
    if unrolled:  # or XLA shares work with the forward pass, and keeps its results in memory
        saved, g = jax.lax.optimization_barrier((saved, g))
    gate, up = (x.astype(jnp.float32) for x in saved)
    sigmoid = jax.nn.sigmoid(gate)
    of_gate = g * up * sigmoid * (1 + gate * (1 - sigmoid))
    return of_gate.astype(g.dtype), (g * gate * sigmoid).astype(g.dtype)


swiglu.defvjp(lambda gate, up, unrolled: (swiglu(gate, up, unrolled), (gate, up)), _backward)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def swiglu_fp8(gate: jax.Array, up: jax.Array, unrolled: bool) -> jax.Array:
    """Its gradients are rounded to FP8, by a bound that takes each token's largest factors.

    The bound is too high by as much as a token's outliers stand out. e5m2 has room for that: it
    spans nine powers of ten, and outliers of a thousand times leave six.
    """
    return swiglu(gate, up, unrolled)


def _forward_fp8(gate: jax.Array, up: jax.Array, unrolled: bool) -> tuple[jax.Array, Saved]:
    factors = checkpoint_name(fp8.row_maxima(jnp.maximum(abs(gate), abs(up))), fp8.SCALE)
    return swiglu.fun(gate, up, unrolled), (gate, up, factors)


def _backward_fp8(unrolled: bool, saved: Saved, g: jax.Array) -> Saved:
    gate, up, factors = saved
    largest = _STEEPEST * (fp8.row_maxima(g).astype(jnp.float32) * factors).max()
    gradients = _backward(unrolled, (gate, up), g)
    return tuple(fp8.rounded_within(each, largest, fp8.GRADIENTS) for each in gradients)


swiglu_fp8.defvjp(_forward_fp8, _backward_fp8)


_normal = nnx.initializers.normal(0.02)
LOW_RANK = "low_rank"  # an input times LoRA's A, which is so small that it is always kept
Adapters = dict[str, tuple[jax.Array, jax.Array]]  # A and B, by the name of their linear


def _stretched(frequencies: jax.Array, scaling: RopeScaling) -> jax.Array:
    """Rotations too slow to repeat in the first context are slowed by `factor`. Fast ones stay,
    and those between are blended."""
    turns = frequencies * scaling.original_max_position_embeddings / (2 * math.pi)
    low, high = scaling.low_freq_factor, scaling.high_freq_factor
    unchanged = jnp.clip((turns - low) / (high - low), 0, 1)
    return frequencies * (unchanged + (1 - unchanged) / scaling.factor)


def rope_angles(
    model: ModelConfig, seq_len: int, positions: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """Cosines and sines, each [T, 1, H/2]; of `positions` [B, T], each [B, T, 1, H/2]."""
    exponents = jnp.arange(0, model.head_width, 2, dtype=jnp.float32) / model.head_width
    frequencies = model.rope_theta**-exponents
    if model.rope_scaling:
        frequencies = _stretched(frequencies, model.rope_scaling)
    if positions is None:
        positions = jnp.arange(seq_len, dtype=jnp.float32)
    angles = positions.astype(jnp.float32)[..., None, None] * frequencies
    return jnp.cos(angles), jnp.sin(angles)


def _rotate(x: jax.Array, rope: tuple[jax.Array, jax.Array]) -> jax.Array:
    cos, sin = rope
    a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


def _visible(segments: jax.Array, window: int | None) -> jax.Array:
    """[B, 1, T, T], apart from causality. It holds the window too: cuDNN takes none with a mask."""
    same = segments[:, None, :, None] == segments[:, None, None, :]
    return same if window is None else same & ~jnp.tri(segments.shape[1], k=-window, dtype=bool)


def _largest_result(norm: nnx.RMSNorm, x: jax.Array) -> jax.Array:
    """Of `norm(x)`. XLA finds it in the pass over `x` that sums the squares."""
    assert norm.scale is not None
    x, scale = jax.lax.stop_gradient((x.astype(jnp.float32), norm.scale[...]))
    mean_square = jnp.square(x).mean(axis=-1)
    return (fp8.row_maxima(x * scale) * jax.lax.rsqrt(mean_square + norm.epsilon)).max()


def _linear(
    inputs: int, outputs: int, *, dtype: Any, rngs: nnx.Rngs, dot: Kernel, bias: bool = False
) -> nnx.Linear:
    return nnx.Linear(
        inputs, outputs, use_bias=bias, dtype=dtype, kernel_init=_normal, dot_general=dot, rngs=rngs
    )


class Block(nnx.Module):
    def __init__(
        self, model: ModelConfig, dtype: Any, tp: int, rngs: nnx.Rngs, kernels: Kernels
    ) -> None:
        linear = partial(_linear, dtype=dtype, rngs=rngs, dot=kernels.layer_linear)
        norm = partial(nnx.RMSNorm, epsilon=model.norm_epsilon, dtype=dtype, rngs=rngs)
        self.model, self.tp, self.kernels = model, tp, kernels
        qkv = gate_up = linear
        if kernels.rounds_early:
            qkv = partial(linear, dot=partial(fp8.linear, rounds=(fp8.GRADIENTS,)))
            gate_up = partial(linear, dot=partial(fp8.linear, rounds=()))
        self.attention_norm = norm(model.width)
        self.query = qkv(model.width, model.query_width, bias=model.qkv_bias)
        self.key = qkv(model.width, model.kv_width, bias=model.qkv_bias)
        self.value = qkv(model.width, model.kv_width, bias=model.qkv_bias)
        self.out = linear(model.query_width, model.width)
        self.mlp_norm = norm(model.width)
        self.gate = gate_up(model.width, model.mlp_width)
        self.up = gate_up(model.width, model.mlp_width)
        self.down = linear(model.mlp_width, model.width)
        if model.qk_norm:
            self.query_norm = norm(model.head_width)
            self.key_norm = norm(model.head_width)

    def __call__(
        self,
        x: jax.Array,
        rope: tuple[jax.Array, jax.Array],
        segments: jax.Array | None = None,
        adapters: Adapters | None = None,
    ) -> jax.Array:
        def linear(name: str, x: jax.Array) -> jax.Array:
            y = getattr(self, name)(x)
            if adapters and name in adapters:
                a, b = adapters[name]
                y += checkpoint_name(x @ a, LOW_RANK) @ b
            return y

        with jax.named_scope("attention"):
            h = self._normed(self.attention_norm, x)
            attended = self._attend(h, rope, segments, linear)
            x = x + checkpoint_name(self._own_share(attended), "out")
        with jax.named_scope("mlp"):
            h = self._normed(self.mlp_norm, x)
            gate, up = checkpoint_name((linear("gate", h), linear("up", h)), "mlp")  # [B, T, F]
            unrolled = (self.model.unroll or 1) >= self.model.layers
            activate = swiglu_fp8 if self.kernels.rounds_early else swiglu
            return x + self._own_share(linear("down", activate(gate, up, unrolled)))

    def _normed(self, norm: nnx.RMSNorm, x: jax.Array) -> jax.Array:
        """[B, T/tp, D] to [B, T, D]."""
        normed = self._whole_sequence(norm(x))
        if not self.kernels.rounds_early:
            return normed
        largest = _largest_result(norm, x)
        if self.tp > 1:
            largest = jax.lax.pmax(largest, "tp")
        return fp8.rounded_within(normed, largest, fp8.VALUES)

    def _attend(
        self,
        x: jax.Array,
        rope: tuple[jax.Array, jax.Array],
        segments: jax.Array | None,
        linear: Callable[[str, jax.Array], jax.Array],
    ) -> jax.Array:
        batch, length = x.shape[:2]
        heads = (batch, length, -1, self.model.head_width)
        q = linear("query", x).reshape(heads)  # [B, T, N, H]
        k = linear("key", x).reshape(heads)  # [B, T, K, H]
        if self.model.qk_norm:  # a norm's gradient needs its input, so that is what is kept
            q, k = checkpoint_name((q, k), "qkv")
            q, k = _rotate(self.query_norm(q), rope), _rotate(self.key_norm(k), rope)
        else:
            q, k = checkpoint_name((_rotate(q, rope), _rotate(k, rope)), "qkv")
        v = checkpoint_name(linear("value", x).reshape(heads), "qkv")
        window = self.model.window
        if window is not None and window >= length * self.kernels.sequence_parts:
            window = None
        if segments is None:
            mixed = self.kernels.attention(q, k, v, window)
        else:
            mixed = self.kernels.attention(q, k, v, None, _visible(segments, window))
        return linear("out", mixed.reshape(batch, length, -1))

    def _whole_sequence(self, x: jax.Array) -> jax.Array:
        """[B, T/tp, D] to [B, T, D]."""
        return jax.lax.all_gather(x, "tp", axis=1, tiled=True) if self.tp > 1 else x

    def _own_share(self, x: jax.Array) -> jax.Array:
        """Partial sums [B, T, D] to sums [B, T/tp, D]."""
        return jax.lax.psum_scatter(x, "tp", scatter_dimension=1, tiled=True) if self.tp > 1 else x


class Head(nnx.Module):
    def __init__(self, model: ModelConfig, dtype: Any, rngs: nnx.Rngs, kernels: Kernels) -> None:
        self.norm = nnx.RMSNorm(model.width, epsilon=model.norm_epsilon, dtype=dtype, rngs=rngs)
        self.logits = _linear(
            model.width, model.vocab, dtype=dtype, rngs=rngs, dot=kernels.head_linear
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.logits(self.norm(x))


def init_params(model: ModelConfig, key: jax.Array) -> dict[str, Any]:
    """fp32 master weights as plain dicts. Every leaf under `layers` has a leading layer axis."""

    def weights(module: nnx.Module) -> dict[str, Any]:
        return nnx.to_pure_dict(nnx.state(module, nnx.Param))

    def layer(layer_key: jax.Array) -> dict[str, Any]:
        return weights(Block(model, jnp.float32, 1, nnx.Rngs(layer_key), Kernels()))

    embed, layers, head = jax.random.split(key, 3)
    table = nnx.Embed(model.vocab, model.width, embedding_init=_normal, rngs=nnx.Rngs(embed))
    params = {
        "embed": weights(table),
        "layers": jax.vmap(layer)(jax.random.split(layers, model.layers)),
        "head": weights(Head(model, jnp.float32, nnx.Rngs(head), Kernels())),
    }
    if model.tied:
        del params["head"]["logits"]
    return params
