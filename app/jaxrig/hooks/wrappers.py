"""Time what `nnx.jit` and `eqx.filter_jit` cost the host at each call of a step.

They take a model apart and put it together again in Python, which JAX's C++ cache cannot spare.
A plan stops inside the step's first call. So that call is made again from there, with JAX's part
cut down to what its cache would do: flatten the arguments, and unflatten the results.
"""

import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
from jax._src import pjit
from jax.sharding import SingleDeviceSharding

from jaxrig.hooks import stand_ins, steps

# Where their wrappers' classes are, and the name that users know them by.
_LIBRARIES = {"flax.nnx.transforms.compilation": "nnx.jit", "equinox._jit": "eqx.filter_jit"}
_CALLS = 5
_again = jax.make_user_context(False)  # JAX refuses a call from inside one with the same context


class Wrappers:
    def __init__(self) -> None:
        self._unwatched = dict(_LIBRARIES)
        self._open: list[tuple[str, Callable[[], Any]]] = []  # calls, from the outermost
        self._traced: dict[Any, Any] = {}  # within those, by function
        infer = pjit._infer_params

        def inferring(function: Any, *rest: Any) -> Any:
            traced = infer(function, *rest)
            if self._open:
                self._traced[function] = traced
            return traced

        steps.patch(pjit, "_infer_params", inferring)

    def _noting(self, name: str, call: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*arguments: Any, **keywords: Any) -> Any:
            self._open.append((name, functools.partial(call, *arguments, **keywords)))
            try:
                return call(*arguments, **keywords)
            finally:
                self._open.pop()
                if not self._open:
                    self._traced.clear()

        return noted

    def watch_imported(self) -> None:
        for module in self._unwatched.keys() & sys.modules.keys():
            name = self._unwatched.pop(module)
            for kind in vars(sys.modules[module]).values():
                if isinstance(kind, type) and "Wrap" in kind.__name__ and "__call__" in vars(kind):
                    type.__setattr__(kind, "__call__", self._noting(name, kind.__call__))

    def timed(self) -> tuple[str, float] | None:
        """The wrapper whose call is open, and its seconds. The script must not go on afterwards."""
        if not self._open:
            return None
        first = SingleDeviceSharding(jax.local_devices()[0])

        def inferring(function: Any, _: Any, *given: Any) -> Any:
            jax.tree.flatten(given)
            return self._traced[function]

        @functools.cache
        def results(jaxpr: Any) -> list[Any]:
            return [stand_ins.stand_in(aval, first, committed=False) for aval in jaxpr.out_avals]

        def running(*_: Any, jaxpr: Any, **__: Any) -> Any:
            return results(jaxpr), None, None, []

        undos = [
            steps.patch(pjit, "_infer_params", inferring),
            steps.patch(pjit, "_pjit_call_impl_python", running),
        ]
        (name, call), times = self._open[0], []
        try:
            with _again(True):
                for _ in range(_CALLS):
                    start = time.perf_counter()
                    call()
                    times.append(time.perf_counter() - start)
        finally:
            for undo in undos:
                undo()
        return name, min(times)
