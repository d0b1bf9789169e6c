"""One device's share of a step's loss and gradients, over one microbatch or several.

With several, whatever does not depend on the data is done once: the weights are cast before the
loop, and the sum over dp comes after it. `model.gather_once` adds the gather over fsdp, at the
price of whole weights on every device. `model.reduce_once` adds the reduction, at the price of
whole fp32 sums.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxrig import fp8
from jaxrig.config.schema import Config
from jaxrig.data.batch import Batch
from jaxrig.llama import lora, memory
from jaxrig.llama.forward import DTYPES, Forward
from jaxrig.llama.sharding import (
    SCALE,
    Packed,
    Placement,
    is_matrix,
    is_packed,
    names_in,
    reduced,
    split_axes,
    stacked,
)

Path = tuple[Any, ...]
Rows = jax.Array | Batch


def _masters(weights: Any) -> Any:
    return jax.tree.map(lambda w: w.master if is_packed(w) else w, weights, is_leaf=is_packed)


def _with_masters(weights: Any, masters: Any) -> Any:
    def joined(weight: Any, master: jax.Array) -> Any:
        return weight._replace(master=master) if is_packed(weight) else master

    return jax.tree.map(joined, weights, masters, is_leaf=is_packed)


class Gradients:
    """Call its methods under `shard_map`."""

    def __init__(self, config: Config, sizes: Mapping[str, int]) -> None:
        self.config, self.sizes = config, sizes
        self.microbatches = microbatches = config.train.accumulate
        self.summed_once: tuple[str, ...] = ()
        self.gathered_once: tuple[str, ...] = ()
        if microbatches > 1:
            self.summed_once = split_axes(sizes, "dp")
        if microbatches > 1 and config.model.gather_once:
            self.gathered_once = split_axes(sizes, "fsdp")
        self.scattered_once = self.gathered_once if config.model.reduces_once else ()
        self.deferred = self.summed_once + self.scattered_once
        self.forward = Forward(config, sizes, self.deferred, self.gathered_once)

    def loss(self, params: Any, tokens: Rows, base: Any = None) -> jax.Array:
        """Of one microbatch. With LoRA, `params` is the adapter, and `base` the frozen model."""
        weights = self._beside(base)(self._pack(params))
        return self.forward.total(weights, Batch.of(tokens)) / self.forward.count(tokens)

    def __call__(self, params: Any, tokens: Rows, base: Any = None) -> tuple[jax.Array, Any]:
        weights, whole = self._pack(params), self._beside(base)
        masters, counted = _masters(weights), self.forward.count(tokens)

        @jax.value_and_grad
        def of_microbatch(masters: Any, rows: Rows) -> jax.Array:
            return (
                self.forward.total(whole(_with_masters(weights, masters)), Batch.of(rows)) / counted
            )

        if self.microbatches == 1:
            return of_microbatch(masters, tokens)

        def add(sums: Any, rows: Rows) -> tuple[Any, jax.Array]:
            share, gradients = of_microbatch(masters, rows)
            return jax.tree.map(jnp.add, sums, gradients), share

        split = jax.tree.map(lambda x: x.reshape(self.microbatches, -1, x.shape[1]), tokens)
        sums, shares = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, masters), split)
        return shares.sum(), jax.tree.map_with_path(self._reduced, sums)

    def _beside(self, base: Any) -> Callable[[Any], Any]:
        """From the trained weights to all of them."""
        if base is None:
            return lambda weights: weights

        def frozen(path: Path, leaf: jax.Array) -> jax.Array | Packed:
            if not is_matrix(path):
                return leaf
            in_layers = "layers" in names_in(path)
            scale = base["layers"][names_in(path)[-2]].get(SCALE) if in_layers else None
            if scale is None and in_layers and self.config.precision.matmuls == "fp8":
                return self._packed(path, leaf)
            if self.gathered_once:
                axis = self._gathered_axis(path)
                leaf = jax.lax.all_gather(leaf, self.gathered_once, axis=axis, tiled=True)
            return leaf if scale is None else Packed(leaf, leaf, scale)

        return partial(lora.joined, jax.tree.map_with_path(frozen, base))

    def _gathered_axis(self, path: Path) -> int:
        """Of a matrix. Those of the layers are stacked."""
        if "embed" in names_in(path):
            return Placement(self.config, self.sizes).embedding_axis
        return 1 if "layers" in names_in(path) else 0

    def _pack(self, params: Any) -> Any:
        if self.microbatches == 1 and self.config.precision.matmuls != "fp8":
            return params  # each layer casts its own, which saves a copy of all of them
        return jax.tree.map_with_path(self._packed, params)

    def _packed(self, path: Path, master: jax.Array) -> jax.Array | Packed:
        if not is_matrix(path):
            return master
        value, scale = master.astype(DTYPES[self.config.precision.name]), None
        if self.config.precision.matmuls == "fp8" and "layers" in names_in(path):
            # The shards of a matrix must agree on its scale to be gathered as FP8.
            largest = jax.lax.pmax(jnp.abs(master).max(axis=(1, 2)), split_axes(self.sizes, "fsdp"))
            scale = fp8.scale_for(largest, fp8.VALUES)  # [layers]
            value = fp8.quantize(master, scale[:, None, None], fp8.VALUES)
        if not self.gathered_once:
            return Packed(master, value, scale)
        gather = partial(jax.lax.all_gather, axis_name=self.gathered_once, tiled=True)
        if "layers" in names_in(path) and memory.is_unrolled(self.config):
            whole = Packed(master, [gather(layer) for layer in value], scale)
        else:
            whole = Packed(master, gather(value, axis=self._gathered_axis(path)), scale)
        if self.scattered_once:
            return whole._replace(master=jnp.zeros(stacked(whole).value.shape, master.dtype))
        return whole

    def _reduced(self, path: Path, total: jax.Array) -> jax.Array:
        """The collectives that the microbatches left out."""
        if not is_matrix(path):
            return jax.lax.psum(total, self.deferred)
        dtype, axis = DTYPES[self.config.precision.reduce], self._gathered_axis(path)
        return reduced(total, self.scattered_once, self.summed_once, dtype, axis)
