"""Compute on the host's CPU while JAX is in the middle of tracing the script.

JAX keeps its traces, meshes and axis names for each thread, so a new thread has none of them.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax

_THREAD = "jaxrig-rewrite"
_QUICK_COMPILE = {"xla_backend_optimization_level": 0}
Result = TypeVar("Result")


def is_here() -> bool:
    """Whether the caller runs for a rewrite, and so is no part of the script."""
    return threading.current_thread().name.startswith(_THREAD)


def run(function: Callable[[], Result]) -> Result:
    def on_cpu() -> Result:
        with (
            jax.default_device(jax.local_devices(backend="cpu")[0]),
            jax.default_matmul_precision("highest"),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.transfer_guard("allow"),
        ):
            return function()

    with ThreadPoolExecutor(1, _THREAD) as thread:
        return thread.submit(on_cpu).result()


def compiled(function: Callable[..., Any], *examples: Any) -> Callable[..., Any]:
    """Inside `run`. It gives NumPy's arrays."""
    program = jax.jit(function).lower(*examples).compile(_QUICK_COMPILE)
    return lambda *arguments: jax.device_get(program(*arguments))
