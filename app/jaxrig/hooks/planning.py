"""Give a script CPU devices in place of the target's GPUs, and catch its step before it runs.

The step is caught where JAX lowers a program, which `jax.jit`, `nnx.jit`, `eqx.filter_jit`, `pmap`
and `.lower()` all come through. It is lowered for CUDA there, and compiled by the compile-only
client. Both are private to JAX. The public route, wrapping `jax.jit` and going through
`jax.export`, does not see the eager operations that make a state, and refuses a step with a host
callback such as `jax.debug.print`.
"""

import copy
import inspect
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import jax
from jax._src import sharding_impls, xla_bridge
from jax._src.interpreters import mlir
from jax.experimental import topologies

from jaxrig.hardware.catalog import GpuModel
from jaxrig.hardware.inventory import Shape
from jaxrig.hooks import cudnn_call, jaxprs, stand_ins, startup, steps
from jaxrig.hooks.wrappers import Wrappers
from jaxrig.util.errors import UsageError

_JAX_FOLDER = jaxprs.jax_folder()
_GPU_ONLY = ("dot_product_attention", "pallas_call", "ffi_call", "scaled_matmul", "te_", "triton")
_MOST_CPU_FLOPS = 2e10  # a program before the step that needs more is skipped
# Whatever the script has set. A program compiled without a GPU must not reach a compile cache.
_FIXED = {"jax_enable_compilation_cache": False, "jax_enable_pgle": False}


def target_config(gpu: GpuModel) -> str:
    """XLA's GpuTargetConfigProto as text. A field left out can silently change the program.

    Without `runtime_version`, for one, XLA takes CUDA for too old and turns FP8 matmuls into bf16.
    """
    major, minor = gpu.capability
    features = "ACCELERATED_FEATURES" if major in (9, 10) else "NONE"
    return f"""
    platform_name: "CUDA"
    device_description_str: "{gpu.name}"
    gpu_device_info {{
      cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {features} }}
      core_count: {gpu.cores}
      fpus_per_core: {gpu.fpus_per_core}
      clock_rate_ghz: {gpu.clock_ghz}
      device_memory_size: {gpu.memory_bytes}
      memory_bandwidth: {round(gpu.memory_bytes_per_second)}
      l2_cache_size: {gpu.l2_bytes}
      threads_per_warp: 32
      threads_per_block_limit: 1024
      threads_per_core_limit: {gpu.threads_per_core}
      shared_memory_per_block: 49152
      shared_memory_per_block_optin: {gpu.shared_bytes_per_block}
      shared_memory_per_core: {gpu.shared_bytes_per_core}
      registers_per_block_limit: 65536
      registers_per_core_limit: 65536
      block_dim_limit_x: 2147483647
      block_dim_limit_y: 65535
      block_dim_limit_z: 65535
      dnn_version: "9.23.0"
      runtime_version: "12.9.0"
      device_interconnect_info {{ active_links: {gpu.nvlinks} }}
    }}
    """


def absent_gpus(gpu: GpuModel, hosts: int, per_host: int) -> list[Any]:
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=target_config(gpu), topology=f"{hosts}x1x{per_host}"
    )
    return list(topology.devices)


@dataclass(frozen=True)
class Step:
    name: str
    jaxpr: Any
    lowering: Any

    @property
    def device_ids(self) -> list[int]:
        """In the order of the program's partitions."""
        if self.lowering._device_list is None:  # lowered on an abstract mesh
            return list(range(self.lowering.compile_args["num_devices"]))
        return [device.id for device in self.lowering._device_list]

    def compile(self, gpu: GpuModel, shape: Shape, options: Any) -> Any:
        _fix_config()
        gpus = absent_gpus(gpu, shape.hosts, shape.per_host)
        chosen = tuple(gpus[index] for index in self.device_ids)
        known = self.lowering.compile_args
        moved = {"backend": gpus[0].client, "host_callbacks": []}
        for side in ("in", "out"):
            pairs = zip(known[f"{side}_shardings"], known[f"global_{side}_avals"], strict=True)
            moved[f"{side}_shardings"] = [_on(chosen, sharding, aval) for sharding, aval in pairs]
        lowering = copy.copy(self.lowering)
        lowering._device_list, lowering.compile_args = None, known | moved
        return type(lowering).compile(lowering, options, device_assignment=chosen)

    @property
    def offloads(self) -> bool:
        """Whether an argument or a result is in the host's memory."""
        known = self.lowering.compile_args
        shardings = (*known["in_shardings"], *known["out_shardings"])
        return any("host" in str(getattr(each, "memory_kind", "")) for each in shardings)


def _on(gpus: tuple[Any, ...], sharding: Any, aval: Any) -> Any:
    """The same split, of the absent GPUs."""
    if not isinstance(sharding, jax.sharding.Sharding) or stand_ins.is_open(sharding):
        return sharding_impls.UNSPECIFIED
    return sharding_impls.GSPMDSharding(
        gpus, sharding._to_xla_hlo_sharding(getattr(aval, "ndim", 0))
    )


def _fix_config() -> None:
    for name, value in _FIXED.items():
        jax.config.update(name, value)


def _asked_by_jax() -> bool:
    """Whether the caller's caller is JAX itself, which must see the devices as they are."""
    return sys._getframe(2).f_code.co_filename.startswith(_JAX_FOLDER)


def _pose_as(gpu: GpuModel) -> None:
    """A script that chooses its kernels by the platform must choose those of the target."""

    def on_cpu(function: Any) -> Any:
        """For a function whose last argument is a backend's name."""

        def call(*arguments: Any, **named: Any) -> Any:
            bound = inspect.signature(function).bind(*arguments, **named)
            if bound.arguments.get("backend") in ("gpu", "cuda"):
                bound.arguments["backend"] = "cpu"
            return function(*bound.args, **bound.kwargs)

        return call

    device: Any = jax.Device
    platform = device.platform
    device.platform = property(lambda self: platform.__get__(self) if _asked_by_jax() else "gpu")
    device.device_kind = gpu.name  # Pallas lowers its kernels for this
    device.compute_capability = "{}.{}".format(*gpu.capability)
    for name in ("devices", "local_devices", "device_count", "local_device_count"):
        setattr(jax, name, on_cpu(getattr(jax, name)))
    jax.default_backend = lambda: "cpu" if _asked_by_jax() else "gpu"
    cudnn_call.check_against(gpu.capability)


def stand_in_devices(gpu: GpuModel, count: int, before_start: Callable[[], None]) -> None:
    """One process has all the devices, whatever platform, count or cluster the script asks for."""

    def start(backends: Callable[[], Any]) -> Any:
        before_start()
        _fix_config()
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_platform_name", "")
        jax.config.update("jax_num_cpu_devices", count)
        return backends()

    def initialize(*_: Any, **__: Any) -> None:
        """There is no cluster to join, and looking for one may query a cloud's metadata address."""

    startup.before_backend(start)
    startup.replace_initialize(initialize)
    _pose_as(gpu)


def _allow_host_callbacks() -> None:
    """Lowering `jax.debug.print` asks for the backend, and is refused the CPU's for CUDA."""
    get_backend = mlir.ModuleContext.get_backend

    def any_backend(context: Any, optional: bool = False) -> Any:
        return get_backend(context, optional) if optional else xla_bridge.get_backend()

    mlir.ModuleContext.get_backend = any_backend  # type: ignore[method-assign, assignment]


class Watch:
    """Sees each program that the script is about to compile."""

    def __init__(
        self,
        wanted: str | None,
        on_step: Callable[[Step, Any], NoReturn],
        flops: Callable[[Any], int | None],
    ) -> None:
        self.wanted, self.on_step, self._flops = wanted, on_step, flops
        self.seen: list[str] = []  # the script's own jitted functions
        self.lowered: Step | None = None  # a step that the script has not compiled yet
        self.eager_gradient = False
        self.wrappers = Wrappers()
        self.before: list[tuple[stand_ins.Skippable, Callable[[], Step]]] = []  # large programs
        try:
            steps.on_lowering(self._on_lowering)
            _allow_host_callbacks()
            stand_ins.install()
        except AttributeError as error:
            raise UsageError(
                f"jax {jax.__version__} has moved what planning a script needs: {error}",
                remedy="plan with the JAX that jaxrig pins",
            ) from None

    def _is_step(self, name: str, jaxpr: Any) -> bool:
        if self.wanted:
            return self.wanted.rpartition(".")[2] == name.rpartition(".")[2]
        self.eager_gradient |= steps.in_eager_gradient()
        return steps.is_step(jaxpr)

    def _on_lowering(self, name: str, jaxpr: Any, lower: Callable[..., Any]) -> Any:
        self.wrappers.watch_imported()
        where = jaxprs.origin(jaxpr)
        if f"{_JAX_FOLDER}_src{os.sep}pmap.py" in where:  # JAX hides the function's own name
            name, where = "pmap", ""
        if _JAX_FOLDER not in where and name not in self.seen:
            self.seen.append(name)
        if self._is_step(name, jaxpr):
            lowering = lower(lowering_platforms=("cuda",))
            self.lowered = step = Step(name, jaxpr, lowering)
            lowering.compile = lambda options=None, **_: self.on_step(step, options)
            return lowering
        on_cpu = not any(each.startswith(_GPU_ONLY) for each in jaxprs.primitives(jaxpr))
        lowering = lower() if on_cpu else lower(lowering_platforms=("cuda",))
        never_run = not on_cpu or (self._flops(jaxpr) or 0) > _MOST_CPU_FLOPS
        if never_run or stand_ins.is_large(jaxpr.out_avals):
            compile_for_cpu = lowering.compile

            def for_gpu() -> Step:
                return Step(name, jaxpr, lower(lowering_platforms=("cuda",)))

            def skippable(*options: Any, **named: Any) -> stand_ins.Skippable:
                real = partial(compile_for_cpu, *options, **named)
                self.before.append(
                    (stand_ins.Skippable(lowering, real, never_run, on_cpu), for_gpu)
                )
                return self.before[-1][0]

            lowering.compile = skippable
        return lowering
