"""Arrays that are on all devices for the step, and on the first alone for the script.

The script is given the first device's replica of each result, which is no copy. So its evaluation,
its sampling and its checkpoints are those of one device, and nothing that it mixes can clash. The
other replicas hang on that array and die with it, and the step finds them there when it comes back.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrig.hooks import steps

_AXIS = "batch"
_REPLICATED = "_jaxrig_replicated"  # an attribute of the script's array


class Replicas:
    def __init__(self, devices: Sequence[Any]) -> None:
        self.count = len(devices)
        self._mesh = Mesh(devices, (_AXIS,))
        self._first = jax.device_put(np.zeros(()), devices[0]).sharding
        self.everywhere = NamedSharding(self._mesh, PartitionSpec())

    def split_along(self, axis: int) -> NamedSharding:
        return NamedSharding(self._mesh, PartitionSpec(*[None] * axis, _AXIS))

    def can_take(self, value: Any) -> bool:
        """Whether it is on the host, or where a script for one device has its arrays."""
        if hasattr(value, _REPLICATED) or not isinstance(value, jax.Array):
            return True
        return value.sharding.is_equivalent_to(self._first, value.ndim)

    def replicated(self, value: Any) -> Any:
        """The first replica is the array's own buffer, so to donate the one donates the other."""
        if (known := getattr(value, _REPLICATED, None)) is not None:
            if value.is_deleted():  # JAX may crash on an array that has lost one replica
                raise RuntimeError(f"Array has been deleted with shape={value.aval.str_short()}.")
            return known
        if not isinstance(value, jax.Array):
            return value
        if steps.is_key(value):
            return steps.key_like(value, self.replicated(steps.key_bits(value)))
        copies = jax.device_put(value, self.everywhere)
        others = [shard.data for shard in copies.addressable_shards[1:]]
        whole = steps.joined(copies, [value, *others])
        setattr(value, _REPLICATED, whole)
        return whole

    def for_script(self, result: Any, aval: Any, committed: bool) -> Any:
        if steps.is_key(result):
            bits = steps.key_bits(result)
            plain = jax.core.ShapedArray(bits.shape, bits.dtype)
            return steps.key_like(result, self.for_script(bits, plain, committed))
        first = steps.first_replica(result, aval, self._first, committed)
        setattr(first, _REPLICATED, result)
        return first
