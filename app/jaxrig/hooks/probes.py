"""Come by the real values of a function that JAX only ever shows as tracers.

A *probe* is an equation that holds a note and takes the function's inputs. Nothing uses its result,
so JAX drops it before it compiles, and the program is what it would have been. But it stays in the
step's jaxpr, and follows the inputs through any vmap. So when the step is called, its arguments and
that jaxpr are all that is needed to compute them.

`watch` looks at a step's first call, and at later ones ever more rarely. Between those, calls take
JAX's C++ path as ever, and are only counted. If the look changes how the function is traced, JAX's
caches are cleared and the step is traced again, before it has run.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax._src import api, core, pjit, stages
from jax._src.interpreters import partial_eval
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jaxrig.hooks import jaxprs, steps
from jaxrig.util.errors import UsageError

NAME = "jaxrig_probe"
FIRST_INTERVAL = 100  # calls; each later look comes after twice as many in all
_LOOPS = ("scan", "fori_loop", "while_loop", "map")  # of jax.lax


class Mapped(NamedTuple):
    """A vmap around the function."""

    name: Any
    size: int
    axes: tuple[int | None, ...]  # of each input


class Note(Protocol):
    def look_eagerly(self, inputs: Sequence[Any], mapped: tuple[Mapped, ...]) -> None: ...

    def confirm(self) -> None:
        """The latest look holds for it."""

    def outdated(self) -> str | None:
        """Why the function would no longer be traced as it was, if so."""


class Outdated(UsageError):
    """JAX was handed a jaxpr, and no function that could be traced again."""


def _eagerly(*inputs: Any, note: Note, mapped: tuple[Mapped, ...]) -> Any:
    note.look_eagerly(inputs, mapped)
    return np.False_


def _batched(data: Any, inputs: Any, axes: Any, *, note: Note, mapped: Any) -> tuple[Any, None]:
    around = Mapped(data.name, data.size, tuple(axes))
    return _probe.bind(*inputs, note=note, mapped=(*mapped, around)), None


def _differentiated(inputs: Any, _: Any, **params: Any) -> tuple[Any, Any]:
    return _probe.bind(*inputs, **params), ad.Zero(jax.core.ShapedArray((), jax.dtypes.float0))


_probe = Primitive(NAME)
_probe.def_impl(_eagerly)
_probe.def_abstract_eval(lambda *_, **__: jax.core.ShapedArray((), np.dtype(bool)))
batching.fancy_primitive_batchers[_probe] = _batched
ad.primitive_jvps[_probe] = _differentiated
jax.interpreters.mlir.register_lowering(
    _probe, jax.interpreters.mlir.lower_fun(lambda *_, **__: False, multiple_results=False)
)


def place(note: Note, inputs: Sequence[Any]) -> None:
    _probe.bind(*map(jax.lax.stop_gradient, inputs), note=note, mapped=())


_notes: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


def notes_in(jaxpr: jaxprs.Jaxpr) -> list[Any]:
    if jaxpr not in _notes:
        probes = (each for each in jaxprs.equations_of(jaxpr) if each.primitive is _probe)
        _notes[jaxpr] = [each.params["note"] for each in probes]
    return _notes[jaxpr]


@contextlib.contextmanager
def folding() -> Iterator[None]:
    """In the trace that is open, compute at once whatever has no traced input and no matmul.

    An eager gradient does so too, and its loss may rely on that, as by splitting a global key.
    """
    trace, kind = core.trace_ctx.trace, partial_eval.DynamicJaxprTrace
    stage = kind.process_primitive

    def process(self: Any, primitive: Any, inputs: Any, params: Any, /) -> Any:
        if self is not trace or any(isinstance(x, jax.core.Tracer | jax.Ref) for x in inputs):
            return stage(self, primitive, inputs, params)
        inner = [each for each in params.values() if hasattr(each, "eqns")]
        names = {primitive.name} | jaxprs.primitives(*inner)
        has_effects = any(each.effects for each in inner)
        if has_effects or not inputs or names.intersection(jaxprs.PRODUCTS):
            return stage(self, primitive, inputs, params)
        with core.eval_context():
            return primitive.bind(*inputs, **params)

    kind.process_primitive = process  # type: ignore[method-assign]
    try:
        yield
    finally:
        kind.process_primitive = stage  # type: ignore[method-assign]


@dataclass
class Count:
    """Of one function's calls."""

    calls: int = 0
    next_look: int = 0

    @property
    def is_due(self) -> bool:
        return self.calls >= self.next_look

    def looked(self) -> None:
        if self.is_due:
            self.next_look = max(2 * self.calls, FIRST_INTERVAL)


# A step's jaxpr, its arguments, and the shardings that it states for them or None.
Look = Callable[[jaxprs.Jaxpr, Sequence[Any], Sequence[Any]], None]


def _abstract(value: Any) -> Any:
    """So that no array is kept alive."""
    if not isinstance(value, jax.Array):
        return value
    sharding = value.sharding if value.committed else None
    weak = value.aval.weak_type
    return jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=sharding, weak_type=weak)


def _is_outdated(jaxpr: jaxprs.Jaxpr) -> bool:
    return any(note.outdated() for note in notes_in(jaxpr))


def _accept(jaxpr: jaxprs.Jaxpr) -> None:
    """A step that has been traced again."""
    for note in notes_in(jaxpr):
        if why := note.outdated():
            raise Outdated(
                f"rewrite=: {why}, and the step cannot be traced again",
                remedy="call it through jax.jit, or name that line in rewrite.exclude",
            )
        note.confirm()


def _after_each_call(hook: Callable[..., None] | None) -> None:
    api._post_hook_state.set_global(hook)
    api._post_hook_state.set_local(hook)


def _ignore(_: Any) -> None:
    pass


class _Watch(threading.local):
    ahead_of_time = False


@dataclass
class _Ahead:
    """A step that is compiled by `.lower().compile()`."""

    trace_again: Callable[[], Any]
    params: steps.Parameters
    constants: list[Any]
    compile_again: Callable[[Any], Any] | None = None
    count: Count | None = None
    successor: Any = None


def watch(look: Look) -> steps.Undo:
    counts: weakref.WeakKeyDictionary[Any, Count] = weakref.WeakKeyDictionary()
    seen: weakref.WeakSet[Any] = weakref.WeakSet()
    thread = _Watch()
    infer, trace = pjit._infer_params, pjit.jit_trace
    lower, compile_, call = stages.Traced.lower, stages.Lowered.compile, stages.Compiled.__call__

    def look_at(params: steps.Parameters, arguments: Sequence[Any]) -> bool:
        """Whether the step must be traced again."""
        stated = [
            x if isinstance(x, jax.sharding.Sharding) else None for x in params["in_shardings"]
        ]
        look(params["jaxpr"], arguments, stated)
        if not _is_outdated(params["jaxpr"]):
            return False
        jax.clear_caches()
        return True

    def counting(jitted: Any, *rest: Any) -> None:
        """JAX calls this after each call that its C++ cache has served."""
        if jax.config.jax_debug_nans or jax.config.jax_debug_infs:  # whose place it takes
            api._nan_check_posthook(jitted, *rest)
        count = counts.get(getattr(jitted, "_fun", counting))
        if count is not None:
            count.calls += 1
            if count.is_due:  # the next call then comes through `inferring`
                jitted._clear_cache()

    def inferring(function: Any, *rest: Any) -> Any:
        traced, arguments = infer(function, *rest)
        is_call = core.trace_state_clean() and not thread.ahead_of_time and not steps.is_aside()
        if not is_call or not notes_in(traced.params["jaxpr"]):
            return traced, arguments
        count = counts.setdefault(function, Count())
        if traced.params["jaxpr"] not in seen or count.is_due:
            if look_at(traced.params, arguments):
                traced, arguments = infer(function, *rest)
                _accept(traced.params["jaxpr"])
            seen.add(traced.params["jaxpr"])
            count.looked()
        count.calls += 1
        return traced, arguments

    def tracing(jitted: Any, /, *arguments: Any, **keywords: Any) -> Any:
        before, thread.ahead_of_time = thread.ahead_of_time, True
        try:
            traced: Any = trace(jitted, *arguments, **keywords)
        finally:
            thread.ahead_of_time = before
        if core.trace_state_clean() and notes_in(traced.jaxpr):
            leaves, structure = jax.tree.flatten((arguments, keywords))
            shapes, mesh = list(map(_abstract, leaves)), jax.sharding.get_mesh()

            def again() -> Any:
                arguments, keywords = jax.tree.unflatten(structure, shapes)
                with jax.set_mesh(mesh):
                    return tracing(jitted, *arguments, **keywords)

            traced.jaxrig = _Ahead(again, traced._params, list(traced._consts))
        return traced

    def lowering(traced: Any, *arguments: Any, **keywords: Any) -> Any:
        lowered: Any = lower(traced, *arguments, **keywords)
        lowered.jaxrig = getattr(traced, "jaxrig", None)
        return lowered

    def compiling(lowered: Any, *arguments: Any, **keywords: Any) -> Any:
        compiled: Any = compile_(lowered, *arguments, **keywords)
        if ahead := getattr(lowered, "jaxrig", None):
            compiled.jaxrig = _Ahead(
                ahead.trace_again,
                ahead.params,
                ahead.constants,
                lambda traced: traced.lower().compile(*arguments, **keywords),
                Count(),
            )
        return compiled

    def calling(compiled: Any, /, *arguments: Any, **keywords: Any) -> Any:
        ahead = getattr(compiled, "jaxrig", None)
        if ahead is None:
            return call(compiled, *arguments, **keywords)
        if ahead.successor is None and ahead.count.is_due:
            ahead.count.looked()
            if look_at(ahead.params, [*ahead.constants, *jax.tree.leaves((arguments, keywords))]):
                traced = ahead.trace_again()
                _accept(traced.jaxpr)
                ahead.successor = ahead.compile_again(traced)
                ahead.successor.jaxrig.count = ahead.count
        if ahead.successor is not None:
            return calling(ahead.successor, *arguments, **keywords)
        ahead.count.calls += 1
        return call(compiled, *arguments, **keywords)

    def retrying(loop: Callable[..., Any]) -> Callable[..., Any]:
        """Outside any jit, a loop has traced its body by the time that it is looked at."""

        @functools.wraps(loop)
        def retried(*arguments: Any, **keywords: Any) -> Any:
            with contextlib.suppress(Outdated):
                return loop(*arguments, **keywords)
            return loop(*arguments, **keywords)

        return retried

    patches: list[tuple[Any, str, Any]] = [
        # Each change of jax_debug_nans would take `counting` away.
        (api, "_post_hook_state", SimpleNamespace(set_global=_ignore, set_local=_ignore)),
        (pjit, "_infer_params", inferring),
        (pjit, "jit_trace", tracing),
        (stages.Traced, "lower", lowering),
        (stages.Lowered, "compile", compiling),
        (stages.Compiled, "__call__", calling),
        *((jax.lax, name, retrying(getattr(jax.lax, name))) for name in _LOOPS),
    ]
    _after_each_call(counting)
    undos = [steps.patch(*each) for each in patches]

    def undo() -> None:
        for each in undos:
            each()
        _after_each_call(None)

    return undo
