"""The list of passes, and how a function on its way into a gradient comes to go through them.

Linen, NNX, Equinox, Haiku and Keras all differentiate by `jax.grad`, `jax.value_and_grad` or
`jax.vjp`. There the function is traced to a jaxpr, edited, and evaluated in its place, so JAX
differentiates the edited one. The optimizer, an evaluation and anything else outside it are never
seen. If any of that raises, the script's own function runs.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from jaxrig.hooks import jaxprs, steps
from jaxrig.rewrite import bf16, flash
from jaxrig.rewrite.data_parallel import Splitter
from jaxrig.rewrite.editing import Editor
from jaxrig.rewrite.record import Entry, Record, one_line
from jaxrig.rewrite.settings import Settings

PASSES = [flash.PASS, bf16.PASS]  # in the order in which they edit

_NO_GRADIENT = "no function went through jax.grad, jax.value_and_grad or jax.vjp"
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
        self._passes = [each for each in PASSES if each.name in settings.passes]
        self._has_seen_one = False
        self._left_alone: set[Any] = set()  # eager gradients, which would be traced at every step
        self._unused_patterns = set(settings.exclude)

    def _whole(self, reason: str, source: str | None = None) -> Entry:
        return Entry(
            rewrite=self._passes[-1].name, operation="function", source=source, reason=reason
        )

    def _entries(self, editor: Editor) -> list[Entry]:
        """With each pattern that has excluded nothing, since it may be a slip."""
        self._unused_patterns -= editor.used_patterns
        patterns = sorted(self._unused_patterns) if editor.changes() else []
        unused = [self._whole(f"rewrite.exclude's {each} names no matmul") for each in patterns]
        return unused + editor.entries

    def _attempt(
        self, derive: Derive, function: Function, chosen: Sequence[int], eager: bool
    ) -> Any:
        """With all passes, then without the first as long as that may be at fault."""
        name, failures = _name(function), []
        for dropped, first in enumerate(self._passes):
            editor = Editor(self._passes[dropped:], self.settings, eager, steps.mapped_sizes(), {})
            try:
                result = derive(_edited(function, chosen, editor))
            except Exception as error:
                is_suspect = first.name in editor.changes()
                doing = first.doing if is_suspect else "rewriting"
                reason = f"{doing} {name} raised {one_line(error)}"
                failures.append(self._whole(reason, _definition(function)))
                if not is_suspect:
                    break
            else:
                changes = list(editor.changes().values())
                self.record.add(name, failures + self._entries(editor), changes)
                return result, bool(changes)
        result = derive(function)  # a fault of the script's own is raised here, as it would be
        self.record.add(name, failures)
        return result, False

    def differentiate(
        self, derive: Derive, function: Function, chosen: Sequence[int], given: Any
    ) -> Any:
        """`derive` applies JAX's own transformation to a function, and calls it with `given`."""
        if _thread.differentiating or steps.is_aside():
            return derive(function)
        self._has_seen_one = True
        eager = not steps.under_jit()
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
        if self.settings.obstacle:
            wrappers = {}
        originals = {name: getattr(jax, name) for name in wrappers}
        for name, wrap in wrappers.items():
            setattr(jax, name, wrap(originals[name]))
        return lambda: vars(jax).update(originals)

    def finish(self) -> None:
        if not self._has_seen_one:
            self.record.add("", [self._whole(self.settings.obstacle or _NO_GRADIENT)])


class Rewrites:
    """Those of one process, from JAX's import to the end. A rank or a plan makes one."""

    def __init__(
        self, settings: Settings, on_change: Callable[[str, dict[str, Any]], None] = lambda *_: None
    ) -> None:
        """The script must not have taken its names from JAX yet."""
        self._record = Record(on_change)
        self._parts: list[Rewriter | Splitter] = []
        if settings.passes:
            self._parts.append(Rewriter(settings, self._record))
        if settings.data_parallel:
            self._parts.append(Splitter(self._record))
        for part in self._parts:
            part.install()

    def finish(self) -> dict[str, Any]:
        """The whole record, which says so too if nothing came to be rewritten."""
        for part in self._parts:
            part.finish()
        return self._record.to_json()
