"""Join the job when JAX is imported, and check the backend when it starts.

JAX is not imported ahead of a script, which may still set JAX_* variables. `internals.py` lists
the private names of JAX that this relies on, and why.
"""

import atexit
import os
import socket
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from typing import Any

from jaxrig.hooks import startup
from jaxrig.rank import channel
from jaxrig.rank.script_environ import GPUS
from jaxrig.rank.spec import RankSpec
from jaxrig.util.errors import UsageError, say, warn

_FOREVER_SECONDS = 30 * 24 * 3600  # the launcher watches the ranks, and can say more than JAX
_VISIBLE_GPUS = "jax_cuda_visible_devices"


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _wait_for_coordinator(spec: RankSpec) -> None:
    """gRPC backs off for a second when its first call finds nobody."""
    while spec.rank:
        try:
            socket.create_connection(spec.coordinator, 2).close()
            return
        except OSError:
            time.sleep(0.01)


def _join(spec: RankSpec) -> None:
    import jax

    channel.emit("joining")
    _wait_for_coordinator(spec)
    jax.config.update("jax_check_proxy_envs", False)  # no_grpc_proxy is set
    jax.distributed.initialize(
        coordinator_address=_address(*spec.coordinator),
        coordinator_bind_address=_address(spec.bind, spec.coordinator[1]),
        num_processes=spec.processes,
        process_id=spec.rank,
        local_device_ids=None if spec.as_under_python else list(spec.local_devices),
        cluster_detection_method="deactivate",  # it may query a cloud's metadata address
        initialization_timeout=int(spec.join_seconds) + 60,
        shutdown_timeout_seconds=_FOREVER_SECONDS,
    )
    channel.emit("joined")

    if spec.preemption_on_request and not jax.config.values["jax_enable_preemption_service"]:
        from jaxrig.rank.ending import OnRequest

        jax._src.distributed.global_state.preemption_sync_manager = manager = OnRequest()
        channel.each_beat(lambda: {"swallows_sigterm": manager.swallows_sigterm()})

    # Scripts for several hosts call it themselves, and JAX raises on a second call.
    def already_joined(*arguments: Any, **keywords: Any) -> None:
        if (arguments or keywords) and spec.rank == 0:
            say("note: jaxrig has set up jax.distributed; the script's arguments are not used")

    jax.distributed.initialize = already_joined
    jax._src.distributed.initialize = already_joined


def _check_backend(spec: RankSpec, backend: Any, count_is_free: bool) -> None:
    got = (backend.platform, backend.local_device_count(), backend.device_count())
    planned = (spec.platform, len(spec.local_devices), spec.devices)
    if got[0] != planned[0] or (got != planned and not count_is_free):
        raise UsageError(
            "rank {} got {} with {} of {} devices, but {} with {} of {} was planned".format(
                spec.rank, *got, *planned
            ),
            remedy="run `jaxrig doctor`. Usual causes: a CUDA toolkit on LD_LIBRARY_PATH, or a "
            "script that sets JAX_PLATFORMS, CUDA_VISIBLE_DEVICES or jax_cuda_visible_devices",
        )


def _keep_own_gpu(spec: RankSpec) -> None:
    """JAX's own setting picks a card as CUDA_VISIBLE_DEVICES does, and is put back likewise."""
    import jax

    own, chosen = ",".join(map(str, spec.local_devices)), jax.config.read(_VISIBLE_GPUS)
    if spec.local_processes == 1 or chosen == own:
        return
    jax.config.update(_VISIBLE_GPUS, own)
    first_to_notice = 1 if chosen == "0" else 0
    if spec.rank == first_to_notice:
        warn(f"the script's {_VISIBLE_GPUS} is not used: each rank has a GPU of its own already")


def _start_gpus(spec: RankSpec, backends: Callable[[], Any]) -> Any:
    _keep_own_gpu(spec)
    try:
        return backends()
    except RuntimeError:
        from jaxrig.hardware import cuda

        if fault := cuda.fault():
            raise channel.Fatal(fault.cause, fault.remedy) from None
        raise


def _cache_key() -> str:
    """The parts of the compile cache's key that each rank takes from its own GPU and flags."""
    import hashlib

    import jax

    topology_of = startup.get("jax._src.lib:xla_client.get_topology_for_devices")
    # This runs inside the call that starts the backend, which jax.devices() would make again.
    devices = startup.get("jax._src.xla_bridge:_default_backend").devices()
    try:
        hardware = topology_of(devices).fingerprint()
    except jax.errors.JaxRuntimeError:  # then JAX's key holds only the devices' kinds
        hardware = None
    flags = [word for word in os.environ["XLA_FLAGS"].split() if not word.startswith("--xla_dump")]
    return hashlib.sha256(repr([hardware, flags]).encode()).hexdigest()


def compare_cache_keys(spec: RankSpec) -> None:
    """Turn the compile cache off unless all ranks have one key.

    Only rank 0 writes the cache. A rank with another key misses where rank 0 hits, and then waits
    for ever for rank 0's share of the autotuning. The launcher has compared what NVML told it,
    but the key holds the PCIe link's speed at the moment when XLA looked.
    """
    import jax

    client = startup.get("jax._src.distributed:global_state.client")
    client.key_value_set(f"jaxrig/cache_keys/{spec.rank}", _cache_key())
    client.wait_at_barrier("jaxrig/cache_keys", int(spec.join_seconds * 1000))
    if len({key for _, key in client.key_value_dir_get("jaxrig/cache_keys/")}) > 1:
        jax.config.update("jax_enable_compilation_cache", False)
        if spec.rank == 0:
            say("note: the compile cache is off for this run: the ranks' GPUs or flags differ")


def _picks_gpus(listed: str | None) -> bool:
    """Whether the script has chosen cards. `listed` is the list that the rank started with."""
    import jax

    return os.environ.get(GPUS) != listed or jax.config.read(_VISIBLE_GPUS) != "all"


def _watch_backend(spec: RankSpec, on_backend: Callable[[], None], listed: str | None) -> None:
    import jax
    from jax._src import xla_bridge
    from jax._src.lib import _jax

    backends = xla_bridge.backends
    # Left alone, gloo listens wherever the host's name resolves to, if it resolves.
    _jax.make_gloo_tcp_collectives = partial(
        _jax.make_gloo_tcp_collectives, hostname=spec.own_address
    )

    def first_backends() -> Any:
        xla_bridge.backends = backends
        on_backend()
        own_count = (
            "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
            or jax.config.jax_num_cpu_devices >= 0
        )
        if spec.platform == "cpu" and not own_count:
            jax.config.update("jax_num_cpu_devices", len(spec.local_devices))
        count_is_free = own_count and spec.platform == "cpu" and not spec.task
        if count_is_free and spec.processes > 1 and spec.rank == 0:
            # Said first: once the backend has started, another rank's error may end this one.
            warn(
                f"the script sets its own number of CPU devices, which each of {spec.processes} "
                "processes gets; launch.mode=per_node runs it in one"
            )
        if spec.as_under_python and _picks_gpus(listed):
            count_is_free = True
        started = _start_gpus(spec, backends) if spec.platform == "gpu" else backends()
        _check_backend(spec, xla_bridge._default_backend, count_is_free)
        if spec.compare_cache_keys:
            compare_cache_keys(spec)
        return started

    xla_bridge.backends = first_backends


class AfterImport:
    """An import finder that calls `before` and `then` around the first `import jax`."""

    def __init__(self, before: Callable[[], None], then: Callable[[], None]) -> None:
        self.before, self.then, self.pid, self.looking = before, then, os.getpid(), False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != "jax" or self.looking or os.getpid() != self.pid:
            return None
        self.looking = True
        try:
            found = find_spec(name)
        finally:
            self.looking = False
        if found and found.loader:
            execute = found.loader.exec_module

            def exec_module(module: Any) -> None:
                self.before()
                execute(module)
                sys.meta_path.remove(self)
                self.then()

            found.loader.exec_module = exec_module  # type: ignore[method-assign]
        return found


def install(
    spec: RankSpec,
    on_backend: Callable[[], None],
    before_import: Callable[[], None] = lambda: None,
    after_import: Callable[[], None] = lambda: None,
) -> None:
    listed = os.environ.get(GPUS)

    def then() -> None:
        startup.check()
        _watch_backend(spec, on_backend, listed)
        _join(spec)
        after_import()

    sys.meta_path.insert(0, AfterImport(before_import, then))


def skip_barrier() -> None:
    """Let this process exit without waiting for the other ranks."""
    if clean_up := getattr(sys.modules.get("jax._src.api"), "clean_up", None):
        atexit.unregister(clean_up)
