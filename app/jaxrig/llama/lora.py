"""LoRA: a frozen model, and two thin trained matrices beside each of some of its linears.

Such a linear computes  x W + (alpha / rank) (x A) B.  B starts at zero, so the first step sees the
model as it came. Only A and B have gradients and optimizer state, which leaves 1 or 2 bytes for
each other weight where full training has 16, and spares the matmul of its gradient.

The state's `base` is the model's tree of parameters. Its embedding and head are in bf16, and its
norms and biases in fp32. The layers' matrices are as `lora.base` says. In 8 bits each has a
`kernel_scale`: in int8 for each column, and in FP8 for the whole matrix, as cuBLAS takes it.

The rows of `lora.tokens` in the embedding and the head are trained too (llama/untrained.py).
"""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig import fp8
from jaxrig.config.schema import Config
from jaxrig.llama.config import ROWS, adapters
from jaxrig.llama.layers import init_params
from jaxrig.llama.pretrained import Lazy
from jaxrig.llama.sharding import SCALE, is_matrix

_INT8_LARGEST = 127
_RANDOM_LARGEST = 0.1  # five standard deviations of a random weight
# How far a first step can move a trained row's logit, in learning rates: 40 at LoRA's default rate.
# An untrained end token is about 20 from the top. These two were chosen on SmolLM2-135M.
_ROW_REACH = 200_000
_HALVING_STEPS = 16  # after which that is a half, and after twice as many a third
_LEAST_INPUTS = 1_000  # so that the rows of a tiny model move at most 200 times as fast


def init_adapters(config: Config, key: jax.Array, base: dict[str, Any]) -> dict[str, Any]:
    """As PEFT starts them."""
    layers: dict[str, Any] = {}
    rows = {}
    for number, each in enumerate(adapters(config.model, config.lora)):
        if not each.stacked:
            part, ids = each.path[0], np.array(config.lora.tokens)
            table = base[part]["embedding"] if part == "embed" else base[part]["logits"]["kernel"].T
            rows[part] = {ROWS: table[ids].astype(jnp.float32)}
            continue
        _, linear, name = each.path
        bound = each.shape[0] ** -0.5 if name == "lora_a" else 0
        shape, own_key = (config.model.layers, *each.shape), jax.random.fold_in(key, number)
        values = bound * jax.random.uniform(own_key, shape, minval=-1)
        layers.setdefault(linear, {})[name] = values
    return {"layers": layers} | rows


def with_faster_rows(updates: dict[str, Any], base: dict[str, Any], count: Any) -> dict[str, Any]:
    """After `count` updates. At the adapter's rate, a short run would not get a row to its place,
    and at a lasting high one, a long run would never let it rest there.

    Adam moves each value by about the rate, and so a row's logit by that times the summed sizes of
    the head's inputs, which the last norm sets. Dividing by those suits other widths.
    """
    inputs = jnp.maximum(jnp.abs(base["head"]["norm"]["scale"]).sum(), _LEAST_INPUTS)
    factor = jnp.maximum(_ROW_REACH / inputs / (1 + count / _HALVING_STEPS), 1)
    return {
        part: own if part == "layers" else {ROWS: factor * own[ROWS]}
        for part, own in updates.items()
    }


def _scale(largest: np.ndarray, kind: str) -> np.ndarray:
    """From each column's largest magnitude. It is a bf16 number, which is how it is multiplied."""
    if kind == "fp8":
        exact = max(largest.max() / float(jnp.finfo(fp8.VALUES).max), 2.0**-100)
        return np.array(2.0 ** np.ceil(np.log2(exact)), np.float32)
    scale = np.maximum(largest / _INT8_LARGEST, 2.0**-100) * (1 + 2**-7)
    return scale.astype(jnp.bfloat16).astype(np.float32)


def _in_8_bits(matrix: Any, scale: Any, kind: str) -> Any:
    if kind == "fp8":
        return (matrix / scale).astype(fp8.VALUES)
    return (matrix / scale).round().clip(-_INT8_LARGEST, _INT8_LARGEST).astype(np.int8)


def random_base(config: Config, key: jax.Array) -> dict[str, Any]:
    """For a plan or a bench, which need no weights."""
    kind, params = config.lora.stored_as(config.precision.matmuls), init_params(config.model, key)
    base = jax.tree.map_with_path(
        lambda path, leaf: leaf.astype(jnp.bfloat16) if is_matrix(path) else leaf, params
    )
    for name, module in params["layers"].items():
        if "kernel" in module and kind != "bf16":
            layers, _, columns = module["kernel"].shape
            scale = _scale(np.full(columns, _RANDOM_LARGEST, np.float32), kind)
            base["layers"][name]["kernel"] = _in_8_bits(module["kernel"], scale, kind)
            base["layers"][name][SCALE] = jnp.broadcast_to(scale, (layers, *scale.shape))
    return base


@dataclass
class _Frozen:
    """A stack of matrices, made small on the host a layer at a time."""

    weights: Lazy
    kind: str
    scales: dict[int, np.ndarray] = field(default_factory=dict)

    def _layers(self, index: slice) -> range:
        return range(self.weights.weights.model.layers)[index]

    def _scale(self, layer: int) -> np.ndarray:
        if layer not in self.scales:
            (whole,) = self.weights[slice(layer, layer + 1), slice(None), slice(None)]
            self.scales[layer] = _scale(np.abs(whole).max(axis=0), self.kind)
        return self.scales[layer]

    def _share(self, layer: int, rows: slice, columns: slice) -> np.ndarray:
        (share,) = self.weights[slice(layer, layer + 1), rows, columns]
        if self.kind == "bf16":
            return share.astype(jnp.bfloat16)
        scale = self._scale(layer)
        return _in_8_bits(share, scale[columns] if scale.ndim else scale, self.kind)

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        """Three slices give a part of the values, and fewer a part of the scales."""
        if len(index) == 3:
            return np.stack([self._share(layer, *index[1:]) for layer in self._layers(index[0])])
        return np.stack([self._scale(layer)[index[1:]] for layer in self._layers(index[0])])


def pretrained_base(config: Config, weights: dict[str, Any]) -> dict[str, Any]:
    """`weights` is a tree of Lazy. So is the result, in the shape of the state's `base`."""
    kind = config.lora.stored_as(config.precision.matmuls)
    for module in weights["layers"].values():
        if "kernel" in module:
            module["kernel"] = _Frozen(module["kernel"], kind)
            if kind != "bf16":
                module[SCALE] = module["kernel"]
    return weights


def joined(base: dict[str, Any], adapters: dict[str, Any]) -> dict[str, Any]:
    layers = {name: own | adapters["layers"].get(name, {}) for name, own in base["layers"].items()}
    return {part: own | adapters.get(part, {}) for part, own in base.items()} | {"layers": layers}
