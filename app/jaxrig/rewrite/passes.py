"""Catch a function on its way into `jax.grad`, `jax.value_and_grad` or `jax.vjp`.

Linen, NNX, Equinox, Haiku and Keras all differentiate through these. The function is traced to a
jaxpr, edited, and evaluated in its place, so JAX differentiates the edited one. The optimizer, an
evaluation and anything else outside it are never seen. If any of that raises, the script's own
function runs.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax._src.core import unsafe_am_i_under_a_jit, unsafe_am_i_under_a_vmap
from jax.extend.core import jaxpr_as_fun

from jaxrig.hooks import cudnn_call, jaxprs, steps
from jaxrig.rewrite.editing import Editor, one_line
from jaxrig.rewrite.record import Entry, Record
from jaxrig.rewrite.settings import Settings

Function = Callable[..., Any]
Derive = Callable[[Function], Any]
# cuDNN's attention has no second derivative, and no forward one. A gradient inside these is left.
_OTHER_DERIVATIVES = ("hessian", "jacfwd", "jacobian", "jacrev", "jvp", "linearize")


class _Thread(threading.local):
    differentiating = False


_thread = _Thread()


@contextlib.contextmanager
def _differentiating() -> Iterator[None]:
    before, _thread.differentiating = _thread.differentiating, True
    try:
        yield
    finally:
        _thread.differentiating = before


def _innermost(function: Any) -> Any:
    function = inspect.unwrap(function)
    return _innermost(function.func) if isinstance(function, functools.partial) else function


def _name(function: Function) -> str:
    inner = _innermost(function)
    return getattr(inner, "__name__", type(inner).__name__)


def _definition(function: Function) -> str | None:
    code = getattr(_innermost(function), "__code__", None)
    return f"{jaxprs.short_name(code.co_filename)}:{code.co_firstlineno}" if code else None


def _edited(function: Function, chosen: Sequence[int], editor: Editor) -> Function:
    """Only the `chosen` arguments are traced. The others stay what they are, as under JAX, and so
    does whatever is no array among the results."""

    def edited(*arguments: Any, **keywords: Any) -> Any:
        structure: Any
        leaves, structure = jax.tree.flatten([arguments[index] for index in chosen])
        results: list[Any] = []
        shape: Any = None

        def flat(*traced: Any) -> list[Any]:
            nonlocal results, shape
            given = list(arguments)
            for index, argument in zip(chosen, structure.unflatten(traced), strict=True):
                given[index] = argument
            results, shape = jax.tree.flatten(function(*given, **keywords))
            return [each for each in results if isinstance(each, jax.core.Tracer)]

        jaxpr = editor.edit(jax.make_jaxpr(flat)(*leaves))
        computed = iter(jaxpr_as_fun(jaxpr)(*leaves))
        return shape.unflatten(
            [next(computed) if isinstance(each, jax.core.Tracer) else each for each in results]
        )

    return edited


def _noting(transformation: Function) -> Function:
    @functools.wraps(transformation)
    def noting(fun: Function, *more: Any, **named: Any) -> Any:
        @functools.wraps(fun, updated=())
        def noted(*arguments: Any, **keywords: Any) -> Any:
            with _differentiating():
                return fun(*arguments, **keywords)

        return transformation(noted, *more, **named)

    return noting


class Rewriter:
    def __init__(self, settings: Settings, record: Record) -> None:
        self.settings, self.record = settings, record
        self.has_seen_one = False
        self._left_alone: set[Any] = set()  # eager gradients, which would be traced at every step
        self._unused_patterns = set(settings.exclude)

    def _whole(self, reason: str, source: str | None = None) -> Entry:
        return Entry(
            rewrite=self.settings.first, operation="function", source=source, reason=reason
        )

    def _entries(self, editor: Editor) -> list[Entry]:
        """With each pattern that has excluded nothing, since it may be a slip."""
        self._unused_patterns -= editor.used_patterns
        patterns = sorted(self._unused_patterns) if editor.has_changed else []
        unused = [self._whole(f"rewrite.exclude's {each} names no matmul") for each in patterns]
        return unused + editor.entries

    def _attempt(
        self, derive: Derive, function: Function, chosen: Sequence[int], eager: bool
    ) -> Any:
        """With all the rewrites, then without flash if that may be at fault, then with none."""
        settings, failures = self.settings, []
        while settings.edits_loss:
            editor = Editor(settings, eager, batched=unsafe_am_i_under_a_vmap())
            try:
                result = derive(_edited(function, chosen, editor))
            except Exception as error:
                had_fused = any(e.rewrite == "flash" and not e.reason for e in editor.entries)
                doing = "fusing the attention of" if had_fused else "rewriting"
                reason = f"{doing} {_name(function)} raised {one_line(error)}"
                failures.append(self._whole(reason, _definition(function)))
                settings = replace(settings, flash=False, bf16=settings.bf16 and had_fused)
            else:
                self.record.add(_name(function), failures + self._entries(editor))
                return result, editor.has_changed
        result = derive(function)  # a fault of the script's own is raised here, as it would be
        self.record.add(_name(function), failures)
        return result, False

    def differentiate(
        self, derive: Derive, function: Function, chosen: Sequence[int], given: Any
    ) -> Any:
        """`derive` applies JAX's own transformation to a function, and calls it with `given`."""
        if _thread.differentiating or steps.is_aside():
            return derive(function)
        self.has_seen_one = True
        eager = not unsafe_am_i_under_a_jit()
        shapes = tuple(str(getattr(leaf, "shape", "")) for leaf in jax.tree.leaves(given))
        call = (_name(function), _definition(function), shapes)
        with _differentiating():
            if eager and call in self._left_alone:
                return derive(function)
            result, changed = self._attempt(derive, function, chosen, eager)
        if eager and not changed:
            self._left_alone.add(call)
        return result

    def gradient(self, transformation: Function) -> Function:
        @functools.wraps(transformation)
        def rewriting(fun: Function, argnums: Any = 0, *more: Any, **named: Any) -> Function:
            @functools.wraps(transformation(fun, argnums, *more, **named))
            def derivative(*arguments: Any, **keywords: Any) -> Any:
                def derive(function: Function) -> Any:
                    return transformation(function, argnums, *more, **named)(*arguments, **keywords)

                chosen = list(argnums) if isinstance(argnums, Sequence) else [argnums]
                return self.differentiate(derive, fun, chosen, (arguments, keywords))

            return derivative

        return rewriting

    def vjp(self, transformation: Function) -> Function:
        @functools.wraps(transformation)
        def rewriting(fun: Function, *primals: Any, **named: Any) -> Any:
            def derive(function: Function) -> Any:
                return transformation(function, *primals, **named)

            return self.differentiate(derive, fun, range(len(primals)), primals)

        return rewriting

    def install(self) -> Callable[[], None]:
        """Only public names of JAX are replaced. Returns what puts them back."""
        wrappers = {"grad": self.gradient, "value_and_grad": self.gradient, "vjp": self.vjp}
        wrappers |= dict.fromkeys(_OTHER_DERIVATIVES, _noting)
        originals = {name: getattr(jax, name) for name in wrappers}
        for name, wrap in wrappers.items():
            setattr(jax, name, wrap(originals[name]))
        if self.settings.flash and self.settings.capability:
            cudnn_call.install()
        return lambda: vars(jax).update(originals)


_NO_GRADIENT = "no function went through jax.grad, jax.value_and_grad or jax.vjp"


class Rewrites:
    def __init__(
        self, settings: Settings, on_change: Callable[[str, dict[str, Any]], None] = lambda *_: None
    ) -> None:
        """JAX must be imported, and the script must not have taken its names from it yet."""
        self.settings, self.record = settings, Record(on_change)
        self._rewriter = None
        if settings.edits_loss and not settings.obstacle:
            self._rewriter = Rewriter(settings, self.record)
            self._rewriter.install()
        self._splitter = None
        if settings.data_parallel:
            from jaxrig.rewrite import data_parallel

            self._splitter = data_parallel.Splitter(self.record)
            self._splitter.install()

    def finish(self) -> dict[str, Any]:
        """The whole record, which says so too if nothing came to be rewritten."""
        if self.settings.edits_loss and not (self._rewriter and self._rewriter.has_seen_one):
            reason = self.settings.obstacle or _NO_GRADIENT
            entry = Entry(rewrite=self.settings.first, operation="function", reason=reason)
            self.record.add("", [entry])
        if self._splitter:
            self._splitter.finish()
        return self.record.to_json()
