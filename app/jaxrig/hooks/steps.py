"""Which of a script's programs is its step, and what is a rewrite's own work.

Every program is lowered by one Python function, whether it comes from `jax.jit`, `nnx.jit`,
`eqx.filter_jit` or Keras. So a step can be seen there, with no wrapper around each call.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import jax
from jax._src import core, sharding_impls, source_info_util
from jax._src.interpreters import pxla

from jaxrig.hooks import jaxprs

_THREAD = "jaxrig-rewrite"
QUICK_COMPILE = {"xla_backend_optimization_level": 0}
Result = TypeVar("Result")
Parameters = dict[str, Any]  # of JAX's jit primitive: jaxpr, name, in_shardings and so on
Undo = Callable[[], None]


def patch(owner: Any, name: str, replacement: Any) -> Undo:
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    return lambda: setattr(owner, name, original)


class _Work(threading.local):
    is_own = False


_work = _Work()


@contextlib.contextmanager
def own_work() -> Iterator[None]:
    """For what a rewrite runs on the script's own thread, devices and mesh."""
    before, _work.is_own = _work.is_own, True
    try:
        with jax.debug_nans(False), jax.debug_infs(False), jax.transfer_guard("allow"):
            yield
    finally:
        _work.is_own = before


def is_aside() -> bool:
    """Whether the caller runs for a rewrite, and so is no part of the script."""
    return _work.is_own or threading.current_thread().name.startswith(_THREAD)


def aside(function: Callable[[], Result]) -> Result:
    """Compute on the host's CPU while JAX is in the middle of tracing the script. JAX keeps its
    traces, meshes and axis names for each thread, so a new thread has none of them."""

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


def compiled_aside(function: Callable[..., Any], *examples: Any) -> Callable[..., Any]:
    """Inside `aside`. It gives NumPy's arrays."""
    program = jax.jit(function).lower(*examples).compile(QUICK_COMPILE)
    return lambda *arguments: jax.device_get(program(*arguments))


def under_jit() -> bool:
    return core.unsafe_am_i_under_a_jit()


def mapped_sizes() -> tuple[int, ...]:
    """Of each vmap around the caller."""
    traces = core.unsafe_get_trace_stack(core.trace_ctx.trace)
    return tuple(trace.axis_data.size for trace in traces if hasattr(trace, "axis_data"))


def in_eager_gradient() -> bool:
    """Whether JAX is running a backward pass piece by piece, outside any jit."""
    return jaxprs.BACKWARD in str(source_info_util.current_name_stack())


def is_step(jaxpr: jaxprs.Jaxpr) -> bool:
    """Whether it holds a backward pass, and is neither a piece of an eager one nor a rewrite's."""
    return not is_aside() and not in_eager_gradient() and jaxprs.has_backward_pass(jaxpr)


def is_compiled_step(text: str) -> bool:
    """The same of a compiled program, in which the bare mark is also the name of an operation."""
    return f"{jaxprs.BACKWARD}jvp(" in text


def on_lowering(see: Callable[[str, jaxprs.Jaxpr, Callable[..., Any]], Any]) -> Undo:
    """`see` gets each program's name, its jaxpr and what lowers it, and returns the lowering."""
    lower = pxla.lower_sharding_computation

    def lowering(jaxpr: Any, api: str, name: str, *more: Any, **named: Any) -> Any:
        this = partial(lower, jaxpr, api, name, *more, **named)
        return this() if is_aside() else see(name, jaxpr, this)

    return patch(pxla, "lower_sharding_computation", lowering)


def watch_first_step(tell: Callable[[str, int], None]) -> Undo:
    """`tell` gets its name and the number of its devices, when it is lowered."""
    told = False

    def see(name: str, jaxpr: jaxprs.Jaxpr, lower: Callable[..., Any]) -> Any:
        nonlocal told
        lowering = lower()
        if not told and is_step(jaxpr):
            told = True
            tell(name, lowering.compile_args["num_devices"])
        return lowering

    return on_lowering(see)


def states_shardings(parameters: Parameters) -> bool:
    """Whether the call has shardings or a mesh of its own."""
    stated = {*parameters["in_shardings"], *parameters["out_shardings"]}
    if not all(isinstance(each, sharding_impls.UnspecifiedValue) for each in stated):
        return True
    return not parameters["ctx_mesh"].empty
