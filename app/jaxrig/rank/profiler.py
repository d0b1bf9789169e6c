"""Trace a few steady steps of a script that knows nothing of it.

With profile=true, what `jax.jit` and `jax.pmap` return counts its calls, and so does a compiled
function. Flax and Equinox go through these. A function is steady once a call of it has compiled
nothing. The first steady one is traced, and if it has no backward pass (it may only prepare data),
so is the first that has. All ranks count alike, so they trace the same steps.
"""

import contextlib
import functools
import re
import shutil
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from jaxrig.hooks import steps
from jaxrig.util import paths
from jaxrig.util.errors import warn

STEPS = 6  # `explain` reads from one step's start to the next, and ranks start the first apart
_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


def options() -> Any:
    """Tracing each Python call would slow the host, and so show idle time that is not there."""
    chosen = jax.profiler.ProfileOptions()
    chosen.python_tracer_level = 0
    return chosen


@dataclass
class _Function:
    text: Callable[[], str]  # of its compiled program
    calls: int = 0  # since it last compiled
    judged: bool = False


def _program_named(name: str) -> str:
    """The largest loaded program of that name. This compiles nothing."""

    def letters(text: str) -> str:
        return re.sub(r"[\W_]", "", text)

    wanted = (letters(f"jit {name}"), letters(f"pmap {name}"))
    loaded = jax.local_devices()[0].client.live_executables()
    modules = (module for executable in loaded for module in executable.hlo_modules())
    texts = (module.to_string() for module in modules if letters(module.name) in wanted)
    return max(texts, key=len, default="")


class Profiler:
    def __init__(self, run_dir: str, rank: int) -> None:
        self._folder, self._rank = Path(run_dir, "profile"), rank
        self._own_folder = self._folder / f"rank-{rank}"
        self._written: set[Path] = set()  # the folder of the latest trace
        self._compiles = 0
        self._step: _Function | None = None  # the latest that was chosen
        self._steps_left = 0  # while the trace runs
        self._is_final = False  # whether no other function will be chosen
        self._result: Any = None

    def on_duration(self, event: str, *_: Any, **__: Any) -> None:
        self._compiles += event == _COMPILE_EVENT

    def call(self, function: _Function, run: Callable[[], Any]) -> Any:
        over = self._is_final and not self._steps_left
        if over or threading.current_thread() is not threading.main_thread():
            return run()
        compiles, result = self._compiles, run()
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(result)):
            return result  # called inside another jitted function
        function.calls = function.calls + 1 if compiles == self._compiles else 0
        if function is self._step and self._steps_left:
            self._result = result
            if self._steps_left == 1:
                self.stop()
            else:
                self._steps_left -= 1
        elif not self._is_final and not function.judged and function.calls > _pgle_calls():
            self._judge(function, result)
        return result

    def _judge(self, function: _Function, result: Any) -> None:
        function.judged = True
        text = ""
        with contextlib.suppress(RuntimeError):  # not every backend gives its programs out
            text = function.text()
        trains = steps.is_compiled_step(text)
        if self._step and not trains:
            return
        self.stop()
        for superseded in self._written:
            shutil.rmtree(superseded, ignore_errors=True)
        jax.block_until_ready(result)
        try:
            _start_trace(self._own_folder, profiler_options=options())
        except RuntimeError:
            self.give_way()
            return
        self._step, self._steps_left, self._is_final = function, STEPS, trains
        if self._rank == 0 and text:
            self._folder.mkdir(parents=True, exist_ok=True)
            paths.write_text(self._folder / paths.STEP_TEXT, text)

    def stop(self) -> None:
        if self._steps_left:
            with contextlib.suppress(RuntimeError):  # the script has donated it since
                jax.block_until_ready(self._result)
            self._steps_left, self._result = 0, None
            before = set(self._own_folder.glob("plugins/profile/*"))
            try:
                jax.profiler.stop_trace()
            except RuntimeError as error:  # the training is worth more than its trace
                warn(f"the trace was not written: {error}")
            self._written = set(self._own_folder.glob("plugins/profile/*")) - before

    def give_way(self) -> None:
        """JAX takes one trace at a time, and the script wants one of its own."""
        if not self._step and not self._is_final and self._rank == 0:
            warn("the script takes a trace itself, so profile=true takes none")
        self.stop()
        self._is_final = True


def _pgle_calls() -> int:
    """PGLE takes traces of the first calls itself, and compiles again after them."""
    values = jax.config.values
    return values["jax_pgle_profiling_runs"] + 1 if values["jax_enable_pgle"] else 0


class _Counted:
    """A jitted function in all but its type."""

    def __init__(self, jitted: Any, profiler: Profiler) -> None:
        self._jitted, self._profiler = jitted, profiler
        functools.update_wrapper(self, jitted)
        self.__wrapped__ = getattr(jitted, "__wrapped__", jitted)
        inner = self.__wrapped__
        while isinstance(inner, functools.partial):
            inner = inner.func
        self._function = _Function(lambda: _program_named(getattr(inner, "__name__", "unknown")))

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._profiler.call(self._function, lambda: self._jitted(*arguments, **keywords))

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._jitted, name)

    def __reduce__(self) -> Any:
        return self._jitted.__reduce__()


def _counting(transform: Any, profiler: Profiler) -> Any:
    @functools.wraps(transform)
    def counting(*arguments: Any, **keywords: Any) -> Any:
        if not arguments and "fun" not in keywords:  # as in @jax.jit(donate_argnums=0)
            return functools.partial(counting, **keywords)
        return _Counted(transform(*arguments, **keywords), profiler)

    return counting


def _giving_way(start: Any, profiler: Profiler) -> Any:
    @functools.wraps(start)
    def giving_way(*arguments: Any, **keywords: Any) -> Any:
        profiler.give_way()
        return start(*arguments, **keywords)

    return giving_way


_start_trace = jax.profiler.start_trace


def install(run_dir: str, rank: int) -> Profiler:
    """Only public names of JAX are replaced. Its own functions do not go through them."""
    profiler = Profiler(run_dir, rank)
    jax.monitoring.register_event_duration_secs_listener(profiler.on_duration)
    jax.jit, jax.pmap = _counting(jax.jit, profiler), _counting(jax.pmap, profiler)
    jax.profiler.start_trace = _giving_way(jax.profiler.start_trace, profiler)
    jax.profiler.trace = _giving_way(jax.profiler.trace, profiler)
    call = jax.stages.Compiled.__call__
    functions: weakref.WeakKeyDictionary[Any, _Function] = weakref.WeakKeyDictionary()

    def counted_call(compiled: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if compiled not in functions:
            weak = weakref.proxy(compiled)
            functions[compiled] = _Function(lambda: weak.as_text() or "", calls=-1)
        return profiler.call(functions[compiled], lambda: call(compiled, *arguments, **keywords))

    jax.stages.Compiled.__call__ = counted_call  # type: ignore[method-assign,assignment]
    return profiler
