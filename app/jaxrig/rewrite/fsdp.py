"""Split the batch and the state of a script for one device over all of this process's devices.

Every large array of floats gets a sharding from its shape alone, as it is made. So a weight, its
gradient and its moments agree, and no device holds the state whole, however the script makes it.
XLA adds the collectives that keep each program's meaning, so a poor guess only costs speed.

`data_parallel` is the case in which no array counts as large. A call that has no split array runs
on the first device, as it was written to.
"""

import math
import weakref
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding

from jaxrig.hooks import dispatch, jaxprs, steps
from jaxrig.hooks.dispatch import Call
from jaxrig.rewrite import batch, options
from jaxrig.rewrite.gathering import Gatherer
from jaxrig.rewrite.record import Record
from jaxrig.rewrite.settings import Settings
from jaxrig.util import units
from jaxrig.util.errors import UsageError

_AXIS = "jaxrig_fsdp"
_ORDERED = "JAX refuses an ordered print or callback on several devices"
_FP32_BYTES = 4  # sizes count in fp32, so that a weight and its bf16 copy are split alike
_NARROW = 8  # an axis this much shorter than the longest may count layers, which a scan slices


class _Split(NamedTuple):
    changes: steps.Parameters | None = None  # to a step's call
    detail: str = ""
    reason: str | None = None  # why there are none


def _is_ours(sharding: Any) -> bool:
    if not isinstance(sharding, NamedSharding) or sharding.mesh.axis_names != (_AXIS,):
        return False
    return "host" not in (sharding.memory_kind or "")


def _pinned(value: Any) -> Sharding | None:
    """Where an array must stay. JAX moves any other to where it is needed."""
    return value.sharding if isinstance(value, jax.Array) and value.committed else None


def _is_split_by_us(value: Any) -> bool:
    return _is_ours(_pinned(value)) and not value.sharding.is_fully_replicated


def _on_first_device(call: Call) -> Call:
    """It donates nothing, since JAX may crash on an array that has lost one replica."""
    firsts = [dispatch.first_replica(x) if _is_ours(_pinned(x)) else x for x in call.arguments]
    return Call(firsts, call.parameters | {"donated_invars": (False,) * len(firsts)})


def _moved(value: Any, wanted: Any) -> Any:
    now = _pinned(value)
    if now is None or not isinstance(wanted, Sharding) or now.is_equivalent_to(wanted, value.ndim):
        return value
    return jax.device_put(value, wanted)


def _places(call: Call) -> list[Any]:
    """Among other things, each mesh that it names, and the sharding of each device."""
    parameters = call.parameters
    found = [*map(_pinned, call.arguments), parameters["ctx_mesh"]]
    found += [*parameters["in_shardings"], *parameters["out_shardings"]]
    found += [
        each.params.get(key)
        for each in batch.placements(call.jaxpr)
        for key in ("sharding", "mesh")
    ]
    return [each.mesh if isinstance(each, NamedSharding) else each for each in found]


class Sharder:
    def __init__(self, settings: Settings, record: Record) -> None:
        self._settings, self._record = settings, record
        self.splits_state = settings.fsdp
        self._has_seen_one = False
        self._latest = _Split()
        self._is_withdrawn = False  # once a step has shown shardings of the script's own
        self._splits: weakref.WeakKeyDictionary[Any, _Split] = weakref.WeakKeyDictionary()

    @cached_property
    def _mesh(self) -> Mesh:
        return Mesh(jax.local_devices(), (_AXIS,))

    @cached_property
    def _useless(self) -> str | None:
        if jax.process_count() > 1:
            return "the job has several processes"
        return "there is only one device" if self._mesh.size == 1 else None

    def _split_along(self, axis: int | None) -> NamedSharding:
        spec = () if axis is None else (*[None] * axis, _AXIS)
        return NamedSharding(self._mesh, PartitionSpec(*spec))

    def _at_rest(self, aval: Any) -> NamedSharding:
        is_float = hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.floating)
        least = max(self._settings.min_bytes, 1) if self.splits_state else math.inf
        if not is_float or aval.size * _FP32_BYTES < least:
            return self._split_along(None)
        even = [axis for axis, size in enumerate(aval.shape) if size % self._mesh.size == 0]
        wide = [axis for axis in even if aval.shape[axis] * _NARROW >= max(aval.shape)]
        return self._split_along(next(iter(wide or even), None))

    def _is_split(self, aval: Any) -> bool:
        return not self._at_rest(aval).is_fully_replicated

    def _places_new_arrays(self) -> bool:
        has_default = jax.config.jax_default_device is not None
        return not (has_default or steps.is_aside() or self._is_withdrawn or self._useless)

    def _obstacle(self, call: Call) -> str | None:
        """To placing a call at all."""
        if any(isinstance(each, jax.Ref) for each in (*call.arguments, *call.jaxpr.consts)):
            return "it takes a jax.Ref, which cannot be moved"
        first = {self._mesh.devices[0]}
        pinned = filter(None, map(_pinned, call.arguments))
        is_elsewhere = any(not _is_ours(each) and each.device_set != first for each in pinned)
        if is_elsewhere or batch.shards_itself(call.parameters):
            return batch.PLACES_ITSELF
        return None

    def _on_mesh(self, call: Call, changes: steps.Parameters) -> Call:
        if call.is_ordered:
            raise UsageError(
                f"rewrite=fsdp spreads {call.parameters['name']} over {self._mesh.size} devices, "
                "where JAX refuses an ordered print or callback",
                remedy="drop its ordered=True, or use rewrite=[fast,remat] on one device",
            )
        arguments = list(map(_moved, call.arguments, changes["in_shardings"]))
        return Call(arguments, call.parameters | changes)

    def _handed_over(self, call: Call) -> Call:
        """Arrays that would have been free to move go where the script has its own."""
        ours = list(self._mesh.devices)
        elsewhere: Sharding | None = None
        for place in _places(call):
            if isinstance(place, Mesh) and not place.empty and list(place.devices.flat) != ours:
                elsewhere = NamedSharding(place, PartitionSpec())
            elif isinstance(place, SingleDeviceSharding) and place.device_set != {ours[0]}:
                elsewhere = place
        moved = [
            _moved(x, stated if isinstance(stated, Sharding) else elsewhere)
            if _is_ours(_pinned(x))
            else x
            for x, stated in zip(call.arguments, call.parameters["in_shardings"], strict=True)
        ]
        return call._replace(arguments=moved)

    def _any_call(self, call: Call) -> Call:
        """An initializer, an evaluation, or a single operation."""
        pinned = list(map(_pinned, call.arguments))
        has_ours, results = any(map(_is_ours, pinned)), call.jaxpr.out_avals
        makes_split = self._places_new_arrays() and any(map(self._is_split, results))
        makes_split = makes_split and not call.is_ordered
        if not has_ours and (any(pinned) or not makes_split):
            return call
        if self._obstacle(call):
            return self._handed_over(call)
        donates = any(call.parameters["donated_invars"]) and not call.is_ordered
        if not (makes_split or donates or any(map(_is_split_by_us, call.arguments))):
            return _on_first_device(call)
        pairs = zip(pinned, call.jaxpr.in_avals, strict=True)
        given = tuple(now if _is_ours(now) else self._at_rest(aval) for now, aval in pairs)
        returned = tuple(map(self._at_rest, results))
        return self._on_mesh(call, {"in_shardings": given, "out_shardings": returned})

    def _transfer(self, array: Any) -> NamedSharding | None:
        is_taken = self._places_new_arrays() and self._is_split(array)
        return self._at_rest(array) if is_taken else None

    def _note(self, name: str, detail: str = "", reason: str | None = None) -> None:
        self._has_seen_one = True
        self._record.add_whole(
            "fsdp" if self.splits_state else "data_parallel", name, detail, reason
        )

    def _split_step(self, call: Call) -> _Split:
        jaxpr, name, count = call.jaxpr, call.parameters["name"], self._mesh.size
        axes, avals = batch.axes(jaxpr, call.arguments), jaxpr.in_avals
        examples, whole = batch.examples(jaxpr, axes), None
        if not examples:
            whole = batch.NO_BATCH
        elif examples % count:
            whole = f"a batch of {examples} does not divide by {count} devices"
        state = [aval for index, aval in enumerate(avals) if index not in axes]
        size = sum(aval.size * aval.dtype.itemsize for aval in state if self._is_split(aval))
        if not size and (whole or call.is_ordered):
            return _Split(reason=f"{name} is not split: {whole or _ORDERED}")
        given = list(map(self._at_rest, avals))
        changes: steps.Parameters = {"out_shardings": tuple(map(self._at_rest, jaxpr.out_avals))}
        if whole:
            detail = (
                f"{units.size(size)} of {name}'s state is split over {count} devices, but {whole}"
            )
            return _Split(changes | {"in_shardings": tuple(given)}, detail)
        for index, axis in axes.items():
            given[index] = self._split_along(axis)
        gatherer = Gatherer(examples=examples, at_rest=self._at_rest, split_along=self._split_along)
        changes["jaxpr"], _ = gatherer.edit(jaxpr, [index in axes for index in range(len(avals))])
        flags = options.thresholds(jaxpr, self._settings.assumed_flags, count if size else 1)
        changes["compiler_options_kvs"] = options.merged(call, flags)
        also = f"and {units.size(size)} of its state are" if size else "is"
        detail = f"{name}'s {batch.describe(jaxpr, axes)} {also} split over {count} devices"
        return _Split(changes | {"in_shardings": tuple(given)}, detail)

    def gathered_again(self, step: Call) -> int:
        """The bytes of its state, if a loop in it would gather one weight in each iteration.

        That is where whole weights are faster: over microbatches, or over a recurrence. Frozen
        weights would stay as the script holds them, so with those it is 0.
        """
        if self._useless or self._obstacle(step):
            return 0
        jaxpr, axes = step.jaxpr, batch.axes(step.jaxpr, step.arguments)
        state = {n: a for n, a in enumerate(jaxpr.in_avals) if n not in axes and self._is_split(a)}
        if not axes or state.keys() & batch.not_state(jaxpr):
            return 0
        shapes = {aval.shape for aval in state.values()}
        for scan in (each for each in jaxprs.equations_of(jaxpr) if each.primitive.name == "scan"):
            constants = scan.invars[: jaxprs.scan_parts(scan)[0]]
            if any(each.aval.shape in shapes for each in constants):
                return sum(aval.size * aval.dtype.itemsize for aval in state.values())
        return 0

    def withdraws(self, step: Call) -> bool:
        """Whether it stops placing new arrays now. JAX's caches must then forget how it did."""
        if self._is_withdrawn or self._useless or self._obstacle(step) != batch.PLACES_ITSELF:
            return False
        self._is_withdrawn = True
        return True

    def step(self, call: Call) -> Call:
        name = call.parameters["name"]
        if obstacle := self._useless or self._obstacle(call):
            self._latest = _Split(reason=f"{name} is not split: {obstacle}")
            return self._any_call(call)
        if call.jaxpr not in self._splits:
            self._splits[call.jaxpr] = self._split_step(call)
        self._latest = self._splits[call.jaxpr]
        changes = self._latest.changes
        return self._on_mesh(call, changes) if changes else self._any_call(call)

    def tell(self, name: str) -> None:
        """Of the latest step, once that is the one that will run."""
        self._note(name, self._latest.detail, self._latest.reason)

    def install(self) -> list[steps.Undo]:
        """All but the hook for `step`."""
        return [
            dispatch.on_call(self._any_call),
            dispatch.on_transfer(self._transfer),
            dispatch.hide_from_types(_is_ours),
            dispatch.fill_whole(_is_ours),
            *dispatch.pose_as_one_device(_is_ours),
        ]

    def finish(self) -> None:
        if not self._has_seen_one:
            self._note("", reason=f"no step was split: {batch.NO_STEP}")
