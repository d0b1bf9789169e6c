"""Run the step of a script that was written for one device on all of this process's devices.

The step's jaxpr is not edited. It is compiled with its batch split and all else replicated, and
XLA adds the collectives that keep its meaning: a mean over the batch, batch norm and random numbers
are those of one device. So XLA computes the same under any guess of what the batch is.

The script is given the first device's replica of each result, which is no copy. So its evaluation,
its sampling and its checkpoints are those of one device, and nothing that it mixes can clash. The
other replicas hang on that array and die with it, and the step finds them there when it comes back.
So any call may also run on the first device as it is written, and does where in doubt.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrig.hooks import steps
from jaxrig.rewrite import batch
from jaxrig.rewrite.record import Record, one_line

_AXIS = "batch"
_REPLICATED = "_jaxrig_replicated"  # an attribute of the script's array
_AHEAD_OF_TIME = "it is compiled ahead of time, by .lower()"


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


@dataclass
class _Split:
    """It must not hold the jaxpr, by which it is kept."""

    axes: dict[int, int]  # of the batch's arrays, by their index among the arguments
    shardings: dict[str, tuple[Any, ...]]  # of the arguments and of the results
    detail: str
    has_run: bool = False


class Splitter:
    def __init__(self, record: Record, devices: Sequence[Any] = ()) -> None:
        """Without `devices`, it takes all of the process's when the first step comes."""
        self._record, self._devices = record, devices
        self._has_seen_one = False
        self._splits: weakref.WeakKeyDictionary[Any, _Split | None] = weakref.WeakKeyDictionary()

    @cached_property
    def _replicas(self) -> Replicas:
        return Replicas(self._devices or jax.local_devices())

    def _note(self, name: str, detail: str = "", reason: str | None = None) -> None:
        self._has_seen_one = True
        self._record.add_whole("data_parallel", name, detail, reason)

    def _leave(self, name: str, why: str) -> None:
        self._note(name, reason=f"{name} is not split: {why}")

    def _obstacle(self, arguments: Sequence[Any], parameters: steps.Parameters) -> str | None:
        jaxpr = parameters["jaxpr"]
        if self._replicas.count == 1:
            return "there is only one device"
        if any(isinstance(each, jax.Ref) for each in (*arguments, *jaxpr.consts)):
            return "it takes a jax.Ref, which cannot be moved"
        if batch.shards_itself(parameters) or not all(map(self._replicas.can_take, arguments)):
            return batch.PLACES_ITSELF
        return None

    def _choose(self, arguments: Sequence[Any], parameters: steps.Parameters) -> _Split | None:
        jaxpr, name, replicas = parameters["jaxpr"], parameters["name"], self._replicas
        if obstacle := self._obstacle(arguments, parameters):
            self._leave(name, obstacle)
            return None
        axes = batch.axes(jaxpr, arguments)
        if not axes:
            self._leave(name, batch.NO_BATCH)
            return None
        examples = batch.examples(jaxpr, axes)
        if examples % replicas.count:
            self._leave(name, f"a batch of {examples} does not divide by {replicas.count} devices")
            return None
        given = [replicas.everywhere] * len(arguments)
        for index, axis in axes.items():
            given[index] = replicas.split_along(axis)
        returned = (replicas.everywhere,) * len(jaxpr.out_avals)
        detail = f"{name}'s {batch.describe(jaxpr, axes)} is split over {replicas.count} devices"
        return _Split(axes, {"in_shardings": tuple(given), "out_shardings": returned}, detail)

    def _run(
        self, split: _Split, arguments: Sequence[Any], parameters: steps.Parameters
    ) -> list[Any]:
        replicas, placed = self._replicas, list(arguments)
        for index, argument in enumerate(arguments):
            if index in split.axes:
                placed[index] = jax.device_put(argument, split.shardings["in_shardings"][index])
            else:
                placed[index] = replicas.replicated(argument)
        committed = any(getattr(each, "committed", False) for each in arguments)
        results = steps.run(placed, parameters | split.shardings)
        pairs = zip(results, parameters["jaxpr"].out_avals, strict=True)
        return [replicas.for_script(result, aval, committed) for result, aval in pairs]

    def _take(self, arguments: Sequence[Any], parameters: steps.Parameters) -> list[Any] | None:
        jaxpr, name = parameters["jaxpr"], parameters["name"]
        if jaxpr not in self._splits:
            is_step = steps.is_step(jaxpr)
            self._splits[jaxpr] = self._choose(arguments, parameters) if is_step else None
        split = self._splits[jaxpr]
        if split is None or steps.states_shardings(parameters):  # as the call of `_run` does
            return None
        if not all(map(self._replicas.can_take, arguments)):
            self._leave(name, batch.PLACES_ITSELF)
            return None
        if split.has_run:
            return self._run(split, arguments, parameters)
        self._note(name, split.detail)  # ahead of the compile, where a plan ends
        try:
            results = self._run(split, arguments, parameters)
        except Exception as error:  # a fault of the script's own is raised again by JAX
            if any(isinstance(each, jax.Array) and each.is_deleted() for each in arguments):
                raise  # they were donated, so there is no second try
            self._splits[jaxpr] = None
            self._record.withdraw(name, split.detail)
            self._leave(name, f"on {self._replicas.count} devices it raised {one_line(error)}")
            return None
        split.has_run = True
        return results

    def _on_first_lowering(self, name: str, devices: int) -> None:
        if not self._has_seen_one:  # a call would have come through `_take` first
            self._leave(name, _AHEAD_OF_TIME if devices == 1 else batch.PLACES_ITSELF)

    def install(self) -> steps.Undo:
        stop_taking = steps.intercept(self._take)
        stop_watching = steps.watch_first_step(self._on_first_lowering)

        def undo() -> None:
            stop_taking()
            stop_watching()

        return undo

    def finish(self) -> None:
        if not self._has_seen_one:
            self._note("", reason=f"no batch was split: {batch.NO_STEP}")
