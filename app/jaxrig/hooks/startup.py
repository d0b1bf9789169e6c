"""JAX's start and end in a process: its import, its coordinator, its backend, its barrier at exit.

This is imported ahead of a script, which may still set JAX_* variables, so it imports JAX late.
"""

import atexit
import importlib
import os
import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from typing import Any

from jaxrig.util.errors import UsageError

# What a rank relies on, and why.
NEEDED = {
    "jax._src.xla_bridge:backends": "to act when the backend starts, for which JAX has no hook",
    "jax._src.xla_bridge:_default_backend": "to check that the backend is the planned one",
    "jax._src.lib:_jax.make_gloo_tcp_collectives": "to tell CPU ranks where to listen",
    "jax._src.distributed:initialize": "to let a script call it a second time",
    "jax._src.distributed:global_state.client": "to compare cache keys and tell of faults",
    "jax._src.distributed:global_state.preemption_sync_manager": "to let a script save on SIGTERM",
    "jax._src.lib:_jax.create_preemption_sync_manager": "to let a script save on SIGTERM",
    "jax._src.lib:xla_client.get_topology_for_devices": "to compare the ranks' cache keys",
    "jax._src.api:clean_up": "to let a failed rank exit without waiting for the others",
}


def _get(name: str) -> Any:
    """One of NEEDED, as it is now."""
    module, path = name.split(":")
    try:
        found = importlib.import_module(module)
        for attribute in path.split("."):
            found = getattr(found, attribute)
    except (ImportError, AttributeError):
        version = importlib.import_module("jax").__version__
        raise UsageError(
            f"jax {version} has no {module}.{path}, which jaxrig needs {NEEDED[name]}",
            remedy="install the JAX that jaxrig pins, or a newer jaxrig",
        ) from None
    return found


def check() -> None:
    """Fail at the start, and not in the middle of a job, on a JAX that has moved any of them."""
    for name in NEEDED:
        _get(name)


class _Finder:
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


def around_import(before: Callable[[], None], then: Callable[[], None]) -> None:
    """Have these called around the first `import jax`."""
    sys.meta_path.insert(0, _Finder(before, then))


def before_backend(start: Callable[[Callable[[], Any]], Any]) -> None:
    """`start` is called in place of the backend's start, which it gets and must return from."""
    from jax._src import xla_bridge

    backends = xla_bridge.backends

    def first_backends() -> Any:
        xla_bridge.backends = backends
        return start(backends)

    xla_bridge.backends = first_backends


def backend() -> Any:
    """Also inside the call that starts it, which `jax.devices()` would make again."""
    return _get("jax._src.xla_bridge:_default_backend")


def topology() -> Any:
    return _get("jax._src.lib:xla_client.get_topology_for_devices")(backend().devices())


def coordinator() -> Any:
    """This process's client of the coordinator's service. None before it has joined."""
    return _get("jax._src.distributed:global_state.client")


def replace_initialize(initialize: Callable[..., None]) -> None:
    import jax
    from jax._src import distributed

    jax.distributed.initialize = distributed.initialize = initialize


def let_gloo_listen_on(address: str) -> None:
    """Left alone, it listens wherever the host's name resolves to, if it resolves."""
    from jax._src.lib import _jax

    _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname=address)


def start_preemption_manager() -> Any:
    manager = _get("jax._src.lib:_jax.create_preemption_sync_manager")()
    manager.initialize(coordinator())
    return manager


def replace_preemption_manager(manager: Any) -> None:
    from jax._src import distributed

    distributed.global_state.preemption_sync_manager = manager


def skip_barrier() -> None:
    """Let this process exit without waiting for the other ranks."""
    if clean_up := getattr(sys.modules.get("jax._src.api"), "clean_up", None):
        atexit.unregister(clean_up)
