"""Where each weight and each part of a sequence lives, and how it travels to its device.

The step runs under `shard_map`, so the program holds the collectives written here and no others.

Context parallelism: `parallel.cp` devices share each sequence.

Each holds a consecutive part of it, and only attention needs more. For that, the devices trade:
each gives up most of its heads, and gets the whole sequence for the rest. So every device runs the
usual kernel on an equal load, and windows and masks work as they are.

The cp devices are neighbours along the mesh's fsdp axis, so the weights know nothing of this.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from jaxrig import fp8
from jaxrig.config.schema import BATCH_AXES, Config
from jaxrig.llama.config import Parameter, adapters, parameters
from jaxrig.llama.kernels import Kernel


def own_rows(rows: Any, sizes: Mapping[str, int], cp: int) -> Any:
    """From the rows of all devices along fsdp, to the whole rows that this one has a part of."""

    def taken(part: jax.Array) -> jax.Array:
        return part.reshape(sizes["fsdp"] // cp, -1, part.shape[1])[
            jax.lax.axis_index("fsdp") // cp
        ]

    return rows if cp == 1 else jax.tree.map(taken, rows)


def own_part(values: jax.Array, cp: int) -> jax.Array:
    """[B, T] to [B, T/cp]."""
    if cp == 1:
        return values
    length = values.shape[1] // cp
    return jax.lax.dynamic_slice_in_dim(values, jax.lax.axis_index("fsdp") % cp * length, length, 1)


def across_devices(attention: Kernel, sizes: Mapping[str, int], cp: int) -> Kernel:
    groups = np.arange(sizes["fsdp"]).reshape(-1, cp).tolist()

    def trade(x: jax.Array, split: int, join: int) -> jax.Array:
        return jax.lax.all_to_all(x, "fsdp", split, join, axis_index_groups=groups, tiled=True)

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, *more: Any) -> jax.Array:
        """[B, T/cp, N, H] to [B, T, N/cp, H] and back."""
        copies = cp // math.gcd(cp, k.shape[2])  # so that each device gets whole key-value heads
        k, v = (jnp.repeat(x, copies, axis=2) for x in (k, v))
        return trade(attention(trade(q, 2, 1), trade(k, 2, 1), trade(v, 2, 1), *more), 1, 2)

    return attend


BATCH = P(BATCH_AXES)
SCALE = "kernel_scale"  # beside a frozen matrix in 8 bits


class Packed(NamedTuple):
    """A matrix that was cast for its journey ahead of time, once for the whole step."""

    master: jax.Array  # fp32. It is not read: it only receives the gradient, if there is one.
    value: Any  # an array, or a list of each layer's: see `stacked`
    scale: jax.Array | None  # of a value in 8 bits


def is_packed(node: Any) -> bool:
    return isinstance(node, Packed)


def stacked(weight: Any) -> Any:
    """With its layers in one array, as a scan takes them.

    Unrolled layers would copy their slices out of a stack in each microbatch. So they enter the
    loop over microbatches apart, and are stacked inside it, where XLA cancels the two.
    """
    if is_packed(weight) and isinstance(weight.value, list):
        return weight._replace(value=jnp.stack(weight.value))
    return weight


def names_in(path: tuple[Any, ...]) -> list[Any]:
    return [getattr(key, "key", None) for key in path]


def is_matrix(path: tuple[Any, ...]) -> bool:
    return names_in(path)[-1] in ("kernel", "embedding")


class Placement:
    """The table of parameters on one mesh, for leaves that are known by their tree paths."""

    def __init__(self, config: Config, sizes: Mapping[str, int]) -> None:
        self.table = parameters(config.model, sizes["fsdp"] * sizes["tp"])
        self.table += adapters(config.model, config.lora)

    def parameter(self, path: tuple[Any, ...]) -> Parameter | None:
        """The one that a leaf is, or that it mirrors, as Adam's moments do."""
        names = tuple(name for name in names_in(path) if name is not None)
        return next((each for each in self.table if names[-len(each.path) :] == each.path), None)

    def spec(self, path: tuple[Any, ...], leaf: Any) -> P:
        parameter = self.parameter(path)
        if names_in(path)[-1:] == [SCALE] and leaf.ndim == 2:  # one for each column
            matrix = self.parameter((*path[:-1], jax.tree_util.DictKey("kernel")))
            assert matrix is not None
            return P("pp", matrix.axes[1])
        if parameter is None:  # a step count, or a subclass's own
            return P("pp") if "layers" in names_in(path) and leaf.ndim else P()
        if leaf.ndim != len(parameter.shape) + parameter.stacked:  # a factored moment
            return P()
        return P("pp", *parameter.axes) if parameter.stacked else P(*parameter.axes)

    def specs(self, tree: Any) -> Any:
        return jax.tree.map_with_path(self.spec, tree)

    @property
    def embedding_axis(self) -> int:
        """The one along which it is gathered."""
        return 0 if self.table[0].axes[0] else 1


def split_axes(sizes: Mapping[str, int], *axes: str) -> tuple[str, ...]:
    """Those of the mesh axes that have more than one device."""
    return tuple(axis for axis in axes if sizes[axis] > 1)


def reduced(
    gradient: jax.Array,
    scatter: tuple[str, ...],
    replicas: tuple[str, ...],
    dtype: Any,
    rows: int = 0,
) -> jax.Array:
    """A shard's fp32 gradient, from each device's gradient of the whole. It travels in `dtype`."""
    if scatter or replicas:
        gradient = gradient.astype(dtype)
    if scatter:
        gradient = jax.lax.psum_scatter(gradient, scatter, scatter_dimension=rows, tiled=True)
    return jax.lax.psum(gradient, replicas).astype(jnp.float32)


def fetch(
    shard: jax.Array | Packed,
    *,
    gather: tuple[str, ...],
    replicas: tuple[str, ...],
    dtype: Any,
    reduce_dtype: Any,
    axis: int = 0,
    beside: jax.Array | None = None,
    gathered: tuple[str, ...] = (),
) -> jax.Array:
    """An fp32 shard as the whole weight in `dtype`. Its gradient is summed over all that use it.

    The cast comes before the gather, which halves the traffic in bf16, and again in FP8. Over
    the `gathered` axes, the packed value is whole already and only the gradient travels.

    An 8-bit weight is made to seem to depend on `beside`. If it is the same in each turn of a loop,
    XLA would otherwise widen it once before the loop, and then multiply in bf16.
    """

    def whole(master: jax.Array, value: Any, scale: Any, beside: Any) -> jax.Array:
        weight = master.astype(dtype) if value is None else value
        if missing := tuple(name for name in gather if name not in gathered):
            weight = jax.lax.all_gather(weight, missing, axis=axis, tiled=True)
        if beside is not None and scale is not None:
            weight, _ = jax.lax.optimization_barrier((weight, beside))
        return weight if scale is None else fp8.dequantize(weight, scale, dtype)

    def backward(_: None, gradient: jax.Array) -> tuple[jax.Array, None, None, None]:
        return reduced(gradient, gather, replicas, reduce_dtype, axis), None, None, None

    fetched = jax.custom_vjp(whole)
    fetched.defvjp(lambda *parts: (whole(*parts), None), backward)
    return (
        fetched(*shard, beside) if isinstance(shard, Packed) else fetched(shard, None, None, None)
    )


def replicated(weight: Any, replicas: tuple[str, ...]) -> Any:
    """The weight as it is, with its gradient summed over `replicas` in fp32."""
    if isinstance(weight, Packed):
        return weight._replace(master=replicated(weight.master, replicas))
    return fetch(weight, gather=(), replicas=replicas, dtype=jnp.float32, reduce_dtype=jnp.float32)
