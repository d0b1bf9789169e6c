"""Change how a script's calls are placed, and leave their running to JAX.

Each hook is on the Python path that a call takes when JAX's C++ cache cannot serve it. JAX then
caches the changed executable, so later calls cost the host what they would without a hook.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax._src import array, core, dispatch, effects, pjit
from jax._src.interpreters import mlir
from jax._src.lax import lax

from jaxrig.hooks import jaxprs, steps

_SLICES_FOR_A_TRANSFER = "_multi_slice"  # its results are shards already


class Call(NamedTuple):
    arguments: Sequence[Any]  # flat
    parameters: steps.Parameters

    @property
    def jaxpr(self) -> jaxprs.Jaxpr:
        return self.parameters["jaxpr"]

    @property
    def is_ordered(self) -> bool:
        """Whether it has an effect that JAX refuses on several devices."""
        ordered = effects.ordered_effects.filter_in(self.jaxpr.effects)
        return bool(effects.shardable_ordered_effects.filter_not_in(ordered))

    def lower(self) -> Any:
        """JAX keeps what is compiled from this, for the call itself."""
        return pjit._resolve_and_lower(
            list(map(pjit.convert_to_metaty, self.arguments)),
            **self.parameters,
            lowering_platforms=None,
            lowering_parameters=mlir.LoweringParameters(),
            pgle_profiler=None,
        )


def on_step(adjust: Callable[[Call], Call | None]) -> steps.Undo:
    """When a step has been traced, for a call or for `.lower()`. None has it traced again."""
    infer = pjit._infer_params
    is_step: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()

    def inferring(*given: Any) -> Any:
        traced, arguments = infer(*given)
        jaxpr = traced.params["jaxpr"]
        if not core.trace_state_clean() or steps.is_aside():
            return traced, arguments
        if jaxpr not in is_step:
            is_step[jaxpr] = steps.is_step(jaxpr)
        if not is_step[jaxpr]:
            return traced, arguments
        call = adjust(Call(arguments, traced.params))
        if call is None:
            jax.clear_caches()
            return inferring(*given)
        return traced._replace(params=call.parameters), list(call.arguments)

    return steps.patch(pjit, "_infer_params", inferring)


def on_call(adjust: Callable[[Call], Call]) -> steps.Undo:
    """Before any jitted function or eager operation runs."""
    run = pjit._pjit_call_impl_python

    def running(*arguments: Any, **parameters: Any) -> Any:
        call = Call(arguments, parameters)
        if not steps.is_aside() and parameters["name"] != _SLICES_FOR_A_TRANSFER:
            call = adjust(call)
        return run(*call.arguments, **call.parameters)

    return steps.patch(pjit, "_pjit_call_impl_python", running)


def on_transfer(place: Callable[[Any], Any]) -> steps.Undo:
    """`place` gives a sharding, or None, for an array of the host that is put on no named device.
    Pickle restores arrays that way."""
    put = dispatch._batched_device_put_impl

    def putting(*arrays: Any, devices: Sequence[Any], **more: Any) -> Any:
        chosen = [
            place(array) if device is None and not isinstance(array, jax.Array) else device
            for array, device in zip(arrays, devices, strict=True)
        ]
        return put(*arrays, devices=chosen, **more)

    return steps.patch(dispatch, "_batched_device_put_impl", putting)


def first_replica(replicated: Any) -> Any:
    """An array on its first buffer. No public function makes one that is free to move."""
    if not isinstance(replicated, array.ArrayImpl):  # a key
        return type(replicated)(replicated._impl, first_replica(replicated._base_array))
    shard = replicated.addressable_data(0)
    aval = core.ShapedArray(shard.shape, shard.dtype, replicated.weak_type)
    return array.ArrayImpl(aval, shard.sharding, [shard], committed=False, _skip_checks=True)


def pose_as_one_device(is_ours: Callable[[Any], bool]) -> list[steps.Undo]:
    """Such an array names the first device as its own, and gives dlpack a whole copy there."""
    kind: Any = array.ArrayImpl
    device, export, place = kind.device, kind.__dlpack__, kind.__dlpack_device__

    def first(x: Any) -> Any:
        return x.addressable_data(0) if is_ours(x.sharding) else x

    def exporting(x: Any, **named: Any) -> Any:
        return export(jax.device_put(x, x.device) if is_ours(x.sharding) else x, **named)

    return [
        steps.patch(kind, "device", property(lambda x: device.__get__(first(x)))),
        steps.patch(kind, "__dlpack__", exporting),
        steps.patch(kind, "__dlpack_device__", lambda x: place(first(x))),
    ]


def hide_from_types(is_hidden: Callable[[Any], bool]) -> steps.Undo:
    """An array with such a sharding has the type that it would have on one device. Otherwise a
    step is traced and compiled again when its counter comes back on a mesh."""
    update = core.update_aval_with_sharding

    def updating(aval: Any, sharding: Any, *more: Any, **named: Any) -> Any:
        return update(aval, None if is_hidden(sharding) else sharding, *more, **named)

    return steps.patch(core, "update_aval_with_sharding", updating)


def fill_whole(is_ours: Callable[[Any], bool]) -> steps.Undo:
    """`zeros_like` makes one shard by an eager operation, which `on_call` would shard in turn."""
    full = lax.full

    def filling(*arguments: Any, sharding: Any = None, **named: Any) -> Any:
        return full(*arguments, sharding=None if is_ours(sharding) else sharding, **named)

    return steps.patch(lax, "full", filling)
