"""See at a script's first step whether the job's devices do different work.

A script may name `jax.process_index` only to print it. Run in ranks, it then trains one copy in
each, or feeds all of them the same examples. Its source cannot tell that, but its step can.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxrig.hooks import dispatch, jaxprs, startup, steps
from jaxrig.rank.spec import RankSpec
from jaxrig.rewrite import batch
from jaxrig.util.errors import UsageError, warn

Refuse = Callable[[UsageError], None]  # ends the rank; the script might catch what is raised
_FOREVER_MILLISECONDS = 24 * 3600 * 1000  # the launcher watches the ranks


def _copies(name: str, spec: RankSpec) -> UsageError:
    return UsageError(
        f"{name} runs on one device, so each of the {spec.processes} ranks would train a copy of "
        "its own",
        remedy="choose rewrite=data_parallel or fsdp to split it over a host's GPUs, "
        "launch.mode=per_node to run it as under python, or launch.mode=per_gpu if each rank is "
        "meant to have a step of its own, as for seeds",
    )


def _same_examples(spec: RankSpec) -> UsageError:
    return UsageError(
        f"the first and the last of the {spec.processes} ranks give their step the same examples",
        remedy="split the data by jax.process_index(), or choose launch.mode=per_node to run it "
        "on one host as under python, or launch.mode=per_gpu if the same data is meant",
    )


def watch_devices(spec: RankSpec, refuse: Refuse) -> steps.Undo:
    def tell(name: str, devices: int) -> None:
        count = jax.device_count()  # the script may have hidden some
        if devices > 1 or count == 1:
            return
        if spec.processes == 1:
            warn(
                f"{name} runs on 1 of the {count} devices; "
                "rewrite=auto or rewrite=data_parallel uses them all"
            )
        elif spec.automatic:
            refuse(_copies(name, spec))
        elif spec.rank == 0:
            warn(
                f"{name} runs on 1 of the job's {count} devices, so each of the {spec.processes} "
                "ranks trains a copy of its own. On one host, rewrite=data_parallel in place of "
                "launch.mode trains one model on all"
            )

    return steps.watch_first_step(tell)


class _Comparison:
    """Of the first rank's part of a step's arguments with the last rank's. Both come to one end."""

    def __init__(self, spec: RankSpec, arguments: Sequence[Any]) -> None:
        self._rank, self._other = spec.rank, spec.processes - 1 - spec.rank
        self._arguments = arguments
        self._client = startup.coordinator()

    def is_split(self, index: int) -> bool:
        """Whether the two hold different parts of it."""
        array = self._arguments[index]
        if not isinstance(array, jax.Array) or array.is_fully_addressable:
            return False
        parts: Mapping[Any, Any] = array.sharding.devices_indices_map(array.shape)
        by_rank = {device.process_index: part for device, part in parts.items()}
        if self._rank not in by_rank or self._other not in by_rank:
            return False
        return by_rank[self._rank] != by_rank[self._other]

    def own_part(self, index: int) -> np.ndarray:
        array = self._arguments[index]
        part = array.addressable_data(0)
        is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(part) if is_key else part)

    def is_same(self, index: int) -> bool:
        digest = hashlib.sha256(self.own_part(index).tobytes()).hexdigest()
        key = f"jaxrig/first_step/{index}"
        self._client.key_value_set(f"{key}/{self._rank}", digest)
        others = self._client.blocking_key_value_get(f"{key}/{self._other}", _FOREVER_MILLISECONDS)
        return digest == others


def _is_constant(values: np.ndarray) -> bool:
    return values.size == 0 or bool((values == values.flat[0]).all())


def _repeats_examples(spec: RankSpec, arguments: Sequence[Any], jaxpr: Any) -> bool:
    primitives = jaxprs.primitives(jaxpr)
    comparison = _Comparison(spec, arguments)
    split = [index for index in range(len(arguments)) if comparison.is_split(index)]
    data = sorted(set(split).intersection(batch.not_state(jaxpr)))
    if not data or "axis_index" in primitives:  # by which a device may pick or make its own
        return False
    # Under pmap, frozen weights look like a batch, and a batch may look like state.
    compared = split if "shard_map" in primitives else data
    by_size = sorted(compared, key=lambda index: (index not in data, arguments[index].size))
    if not all(map(comparison.is_same, by_size)):
        return False
    return not all(_is_constant(comparison.own_part(index)) for index in data)  # a benchmark's


def watch_examples(spec: RankSpec, refuse: Refuse) -> None:
    """For ranks that were not asked for by name."""
    if spec.rank not in (0, spec.processes - 1):
        return
    has_seen_one = False

    def look(call: dispatch.Call) -> dispatch.Call:
        nonlocal has_seen_one
        if not has_seen_one and steps.is_step(call.jaxpr):
            has_seen_one = True
            if _repeats_examples(spec, call.arguments, call.jaxpr):
                refuse(_same_examples(spec))
        return call

    dispatch.on_call(look)
