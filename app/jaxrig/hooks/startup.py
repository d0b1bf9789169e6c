"""The private names of JAX that a rank relies on, each with its reason."""

import importlib
from typing import Any

from jaxrig.util.errors import UsageError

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


def get(name: str) -> Any:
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
        get(name)
