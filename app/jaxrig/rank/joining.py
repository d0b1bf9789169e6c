"""Join the job when JAX is imported, and check the backend when it starts."""

import hashlib
import os
import socket
import time
from collections.abc import Callable
from typing import Any

from jaxrig.hooks import startup
from jaxrig.rank import channel
from jaxrig.rank.ending import OnRequest
from jaxrig.rank.script_environ import GPUS
from jaxrig.rank.spec import RankSpec
from jaxrig.util.errors import UsageError, say, warn

_FOREVER_SECONDS = 30 * 24 * 3600  # the launcher watches the ranks, and can say more than JAX
_CACHE_KEYS = "jaxrig/cache_keys"  # at the coordinator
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


def join(spec: RankSpec) -> None:
    import jax

    startup.let_gloo_listen_on(spec.own_address)
    if spec.processes == 1:  # its CPU devices need no sockets, which only slow them
        jax.config.update("jax_cpu_collectives_implementation", None)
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
        manager = OnRequest()
        startup.replace_preemption_manager(manager)
        channel.each_beat(lambda: {"swallows_sigterm": manager.swallows_sigterm()})

    # Scripts for several hosts call it themselves, and JAX raises on a second call.
    def already_joined(*arguments: Any, **keywords: Any) -> None:
        if (arguments or keywords) and spec.rank == 0:
            say("note: jaxrig has set up jax.distributed; the script's arguments are not used")

    startup.replace_initialize(already_joined)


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
    import jax

    try:
        hardware = startup.topology().fingerprint()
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

    client = startup.coordinator()
    client.key_value_set(f"{_CACHE_KEYS}/{spec.rank}", _cache_key())
    client.wait_at_barrier(_CACHE_KEYS, int(spec.join_seconds * 1000))
    if len({key for _, key in client.key_value_dir_get(f"{_CACHE_KEYS}/")}) > 1:
        jax.config.update("jax_enable_compilation_cache", False)
        if spec.rank == 0:
            say("note: the compile cache is off for this run: the ranks' GPUs or flags differ")


def start_backend(spec: RankSpec, listed: str | None, backends: Callable[[], Any]) -> Any:
    """`listed` is the list of GPUs that the rank started with."""
    import jax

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
    picks_gpus = os.environ.get(GPUS) != listed or jax.config.read(_VISIBLE_GPUS) != "all"
    if spec.as_under_python and picks_gpus:
        count_is_free = True
    started = _start_gpus(spec, backends) if spec.platform == "gpu" else backends()
    _check_backend(spec, startup.backend(), count_is_free)
    if spec.compare_cache_keys:
        compare_cache_keys(spec)
    return started
