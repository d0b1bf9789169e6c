"""Context parallelism: `parallel.cp` devices share each sequence.

Each holds a consecutive part of it, and only attention needs more. For that, the devices trade:
each gives up most of its heads, and gets the whole sequence for the rest. So every device runs the
usual kernel on an equal load, and windows and masks work as they are.

The cp devices are neighbours along the mesh's fsdp axis, so the weights know nothing of this.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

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
