"""What a step takes of a device's memory, for a run and for a plan. Imports no JAX at first."""

import gc
import math
from typing import Any

NEAR_LIMIT = 0.9  # of the pool: above it XLA gives up overlap, and an allocation may still fail


def held_bytes() -> int:
    """Of all the arrays that the script holds on the first device."""
    import jax

    gc.collect()
    first, sizes = jax.local_devices()[0], {}
    for array in jax.live_arrays():
        if first in array.sharding.device_set:
            shard = next(each.data for each in array.addressable_shards if each.device == first)
            sizes[shard.unsafe_buffer_pointer()] = math.prod(shard.shape) * array.dtype.itemsize
    return sum(sizes.values())


def parts(compiled: Any) -> dict[str, int]:
    """They add up to its peak on one device."""
    totals = compiled.memory_analysis()
    return {
        "arguments": totals.argument_size_in_bytes,
        "results": totals.output_size_in_bytes - totals.alias_size_in_bytes,
        "temporaries": totals.temp_size_in_bytes,
    }
