"""Arrays that take no memory, for the state of a script that is only being planned.

Planning needs the shapes and shardings of a step's arguments, not their values. So once a script
has made a few hundred MiB of floating-point arrays, each further large one is a stand-in: pages
that the kernel has promised but never touched, which read as zeros.

An array is made by a program, by a transfer, or from a callback. No public hook sees the first two
when they come from an eager operation, such as the `zeros_like` in an optimizer's `init`. So this
module replaces two of JAX's own functions, and `planning` a third.
"""

import math
import mmap
import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import array as jax_array
from jax._src import stages
from jax._src.interpreters import pxla
from jax.sharding import NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding

from jaxrig.hooks import steps

_LARGE_BYTES = 2**18
_REAL_BYTES = 2**28  # a script that needs no more than this runs as it always does
_MAP_NORESERVE = 0x4000  # Linux; the mmap module has it from Python 3.13
_made_bytes = 0
_held: dict[int, int] = {}  # the bytes on one device of each large array, by its id


def float_bytes(avals: Sequence[Any]) -> int:
    """Integers are always computed: tokens and labels may decide a shape."""
    typed = (aval for aval in avals if hasattr(aval, "dtype"))
    return sum(a.size * a.dtype.itemsize for a in typed if jnp.issubdtype(a.dtype, jnp.floating))


def is_large(avals: Sequence[Any]) -> bool:
    return float_bytes(avals) >= _LARGE_BYTES


def _holding(arrays: list[Any]) -> list[Any]:
    for each in arrays:
        if is_large([each]):
            _held[id(each)] = math.prod(each.sharding.shard_shape(each.shape)) * each.dtype.itemsize
            weakref.finalize(each, _held.pop, id(each), None)
    return arrays


def is_open(sharding: Sharding) -> bool:
    """Whether it leaves an axis for XLA to choose."""
    return any(axis is PartitionSpec.UNCONSTRAINED for axis in getattr(sharding, "spec", ()))


def _over_budget(avals: Sequence[Any], shardings: Sequence[Sharding]) -> bool:
    """Whether these arrays must be stand-ins. If not, they count against the budget."""
    global _made_bytes
    if not is_large(avals) or steps.is_aside():  # a rewrite needs the true numbers of a mask
        return False
    size = 0
    for aval, sharding in zip(avals, shardings, strict=True):
        copies = sharding.num_devices * math.prod(sharding.shard_shape(aval.shape))
        size += float_bytes([aval]) * copies // max(aval.size, 1)
    if _made_bytes + size > _REAL_BYTES:
        return True
    _made_bytes += size
    return False


def _untouched(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < mmap.PAGESIZE:
        return np.zeros(shape, dtype)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    return np.frombuffer(pages, np.uint8).view(dtype).reshape(shape)


def stand_in(aval: Any, sharding: Sharding, committed: bool = True) -> Any:
    if jnp.issubdtype(aval.dtype, jax.dtypes.prng_key):
        kind = aval.dtype._impl
        keys = jax.random.wrap_key_data(
            jnp.zeros(aval.shape + kind.key_shape, np.uint32), impl=kind
        )
        return jax.device_put(keys, sharding) if committed else keys
    devices = list(sharding.addressable_devices_indices_map(aval.shape))
    shard = _untouched(sharding.shard_shape(aval.shape), aval.dtype)  # the CPU takes it uncopied
    return pxla.batched_device_put(aval, sharding, [shard] * len(devices), devices, committed)


class Skippable(stages.Executable):
    """A program before the step, which is run or skipped call by call, and compiled only if needed.

    JAX caches its own executables in C++, where later calls would not be seen.
    """

    def __init__(
        self, lowering: Any, compile_for_cpu: Any, never_run: bool, compiles: bool
    ) -> None:
        self._lowering, self._compile, self._never_run = lowering, compile_for_cpu, never_run
        self._compiles = compiles  # on the CPU
        self.out_avals = lowering.compile_args["global_out_avals"]
        self.most_held = 0  # on one device after a call, with its arguments and its results

    @cached_property
    def _real(self) -> Any:
        return self._compile()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    @cached_property
    def _out_shardings(self) -> list[Sharding]:
        """As the program states them. Those of large results that it leaves open, XLA chooses."""
        devices = list(self._lowering._device_list)
        stated = self._lowering.compile_args["out_shardings"]
        if len(devices) == 1:
            default: Sharding = SingleDeviceSharding(devices[0])
        else:
            default = NamedSharding(self._mesh(devices), PartitionSpec())
        shardings = []
        for aval, sharding in zip(self.out_avals, stated, strict=True):
            if isinstance(sharding, NamedSharding) and not is_open(sharding):
                shardings.append(pxla.maybe_concretize_mesh(sharding, self._lowering._device_list))
            elif len(devices) == 1 or not is_large([aval]) or not self._compiles:
                shardings.append(default)
            else:
                return self._real._out_shardings
        return shardings

    def _mesh(self, devices: list[Any]) -> Any:
        known = self._lowering.compile_args
        given = (*known["in_shardings"], *known["out_shardings"])
        meshes = [known.get("context_mesh"), *(getattr(each, "mesh", None) for each in given)]
        usable = (m for m in meshes if isinstance(m, jax.sharding.Mesh) and m.size == len(devices))
        return next(usable, None) or jax.sharding.Mesh(devices, "devices")

    def _skip(self) -> list[Any] | None:
        if not self._never_run and not _over_budget(self.out_avals, self._out_shardings):
            return None
        committed = self._lowering.compile_args["committed"]
        pairs = zip(self.out_avals, self._out_shardings, strict=True)
        return [stand_in(aval, sharding, committed) for aval, sharding in pairs]

    def _counted(self, results: Any) -> Any:
        _holding(results)
        self.most_held = max(self.most_held, sum(_held.copy().values()))
        return results

    def unsafe_call(self, *arguments: Any) -> Any:
        return self._counted(self._skip() or self._real.unsafe_call(*arguments))

    def call(self, *arguments: Any) -> Any:
        return self._counted(self._skip() or self._real.call(*arguments))

    def shard_const_args(self, constants: Any) -> Any:
        return self._real.shard_const_args(constants) if constants else []

    def create_cpp_call(self, *_: Any, **__: Any) -> None:
        """None tells JAX to go through `call`."""

    def xla_extension_executable(self) -> Any:
        return self._real.xla_extension_executable()


def install() -> None:
    shard_args, from_callback = pxla.shard_args, jax_array.make_array_from_callback

    def shard_unless_large(
        shardings: Any, layouts: Any, copying: Any, arrays: Any, *more: Any, **named: Any
    ) -> list[Any]:
        results = []
        for sharding, layout, copy, array in zip(shardings, layouts, copying, arrays, strict=True):
            moves = getattr(array, "sharding", None) != sharding
            if moves and hasattr(array, "dtype") and _over_budget([jax.typeof(array)], [sharding]):
                results.append(stand_in(_aval(array.shape, array.dtype, sharding), sharding))
            else:
                results += shard_args([sharding], [layout], [copy], [array], *more, **named)
        return _holding(results)

    def from_callback_unless_large(
        shape: Any, sharding: Any, data_callback: Any, *more: Any, **named: Any
    ) -> Any:
        if isinstance(sharding, Sharding) and math.prod(shape) >= _LARGE_BYTES // 4:
            index = next(iter(sharding.addressable_devices_indices_map(tuple(shape)).values()))
            aval = _aval(shape, jnp.result_type(data_callback(index)), sharding)
            if _over_budget([aval], [sharding]):
                return stand_in(aval, sharding)
        return from_callback(shape, sharding, data_callback, *more, **named)

    pxla.shard_args = shard_unless_large
    jax_array.make_array_from_callback = from_callback_unless_large
    jax.make_array_from_callback = from_callback_unless_large


def _aval(shape: Any, dtype: Any, sharding: Sharding) -> Any:
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    return jax.typeof(jax.ShapeDtypeStruct(shape, dtype, sharding=sharding))
