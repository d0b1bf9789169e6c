"""The list of passes, and how a function on its way into a gradient comes to go through them.

Linen, NNX, Equinox, Haiku and Keras all differentiate by `jax.grad`, `jax.value_and_grad` or
`jax.vjp`. There the function is traced to a jaxpr, edited, and evaluated in its place, so JAX
differentiates the edited one. Whatever takes no gradient, as the optimizer, is never
seen. If any of that raises, the script's own function runs.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
from jax.extend.core import jaxpr_as_fun

from jaxrig.hooks import jaxprs, probes, steps
from jaxrig.rewrite import activations, bf16, flash, fp8, measuring, remat, select
from jaxrig.rewrite.body import Body
from jaxrig.rewrite.editing import Editor, Pass
from jaxrig.rewrite.fitting import Fitter, Gauge
from jaxrig.rewrite.fsdp import Sharder
from jaxrig.rewrite.judging import Judge, Note
from jaxrig.rewrite.record import Entry, Measured, Record, one_line
from jaxrig.rewrite.settings import Settings

# In the order in which they edit.
PASSES = [flash.PASS, select.PASS, fp8.PASS, bf16.PASS, activations.PASS]
# Where JAX raises on the result, they are dropped in this order.
_BY_SUSPICION = [fp8.PASS, flash.PASS, activations.PASS, select.PASS, bf16.PASS, remat.PASS]

_NO_GRADIENT = "no function went through jax.grad, jax.value_and_grad or jax.vjp"
Function = Callable[..., Any]
Derive = Callable[[Function], Any]
Tell = Callable[[Measured | None], None]  # lists a function
# cuDNN's attention has no second derivative, and no forward one. A gradient inside these is left.
_OTHER_DERIVATIVES = ("hessian", "jacfwd", "jacobian", "jacrev", "jvp", "linearize")


# JAX keys its caches by this, so a jitted gradient that is called, and later differentiated, is
# traced again for that.
_differentiating = jax.make_user_context(False)


def _innermost(function: Any) -> Any:
    function = inspect.unwrap(function)
    return _innermost(function.func) if isinstance(function, functools.partial) else function


def _name(function: Function) -> str:
    inner = _innermost(function)
    return getattr(inner, "__name__", type(inner).__name__)


def _definition(function: Function) -> str | None:
    code = getattr(_innermost(function), "__code__", None)
    return f"{jaxprs.short_name(code.co_filename)}:{code.co_firstlineno}" if code else None


class _Call(NamedTuple):
    """Of a gradient. Calls that are equal are listed and counted as one."""

    name: str
    definition: str | None
    shapes: tuple[str, ...]
    chosen: tuple[int, ...]  # the arguments that are differentiated
    has_aux: bool
    eager: bool  # outside any jit


# From a function's jaxpr, its arguments and how many of its results have a gradient, to another.
Edit = Callable[[jaxprs.Jaxpr, list[Any], int], jaxprs.Jaxpr]


def _edited(function: Function, call: _Call, edit: Edit) -> Function:
    """Only the chosen arguments are traced. The others stay what they are, as under JAX, and so
    does whatever is no array among the results."""
    chosen = call.chosen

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
            with probes.folding() if call.eager else contextlib.nullcontext():
                results, shape = jax.tree.flatten(function(*given, **keywords))
            return [each for each in results if isinstance(each, jax.core.Tracer)]

        jaxpr, returned = jax.make_jaxpr(flat)(*leaves), shape.unflatten(results)
        primal = jax.tree.leaves(returned[0] if call.has_aux else returned)
        losses = sum(isinstance(each, jax.core.Tracer) for each in primal)
        computed = iter(jaxpr_as_fun(edit(jaxpr, leaves, losses))(*leaves))
        return shape.unflatten(
            [next(computed) if isinstance(each, jax.core.Tracer) else each for each in results]
        )

    return edited


def _noting(transformation: Function) -> Function:
    @functools.wraps(transformation)
    def noting(fun: Function, *more: Any, **named: Any) -> Any:
        @functools.wraps(fun, updated=())
        def noted(*arguments: Any, **keywords: Any) -> Any:
            with _differentiating(True):
                return fun(*arguments, **keywords)

        return transformation(noted, *more, **named)

    return noting


class Rewriter:
    def __init__(self, settings: Settings, record: Record) -> None:
        self.settings, self.record = settings, record
        asked = [each for each in PASSES if each.name in settings.passes]
        self._passes = [] if settings.obstacle else asked
        self._has_seen_one = False
        self._left_alone: set[Any] = set()  # eager gradients, which would be traced at every step
        self._unused_patterns = set(settings.exclude)
        self._judge = (
            Judge(settings.tolerance, settings.fp8_tolerance) if settings.tolerance else None
        )
        self._eager_counts: dict[_Call, probes.Count] = {}
        self._untold: dict[_Call, Tell] = {}  # functions that wait to be measured

    def recompute(self, what: str) -> None:
        """In all that is traced from now on."""
        self.settings = replace(self.settings, recomputed=what)
        self._passes = list(dict.fromkeys([*self._passes, remat.PASS]))

    def _whole(self, reason: str, source: str | None = None) -> Entry:
        name = min(self.settings.passes, default=remat.PASS.name)
        return Entry(rewrite=name, operation="function", source=source, reason=reason)

    def _entries(self, editor: Editor) -> list[Entry]:
        """With each pattern that has excluded nothing, since it may be a slip."""
        self._unused_patterns -= editor.used_patterns
        patterns = sorted(self._unused_patterns) if editor.changes() else []
        unused = [self._whole(f"rewrite.exclude's {each} names no matmul") for each in patterns]
        return unused + editor.entries

    def _note(
        self, editor: Editor, body: Body, jaxpr: jaxprs.Jaxpr, losses: int, tell: Tell
    ) -> Note:
        assert self._judge is not None
        opened = jaxprs.opened(jaxpr)
        function = measuring.Function(
            level=body.level,
            inputs=[*opened.constvars, *opened.invars],
            losses=body.results[:losses],
            roundings=editor.roundings,
            eager=editor.eager,
        )
        return Note(self._judge, function, tell)

    def _with_passes(
        self, passes: Sequence[Pass], call: _Call, failures: list[Entry], editors: list[Editor]
    ) -> Edit:
        """Each Editor is added to `editors`. Its line waits until it has been measured."""
        mapped, judge = steps.mapped_sizes(), self._judge
        kept = judge.kept if judge else {}
        count = self._eager_counts.setdefault(call, probes.Count()) if call.eager else None

        def edit(jaxpr: jaxprs.Jaxpr, arguments: list[Any], losses: int) -> jaxprs.Jaxpr:
            before, editor = len(kept), Editor(passes, self.settings, call.eager, mapped, kept)
            editors.append(editor)
            edited, body = editor.edit(jaxpr)
            entries, changes = failures + self._entries(editor), list(editor.changes().values())

            def tell(measured: Measured | None) -> None:
                self._untold.pop(call, None)
                self.record.add(call.name, entries, changes, measured, key=call)

            if count and not count.is_due:
                return edited
            self._untold[call] = tell
            if judge and editor.roundings:
                note = self._note(editor, body, jaxpr, losses, tell)
                probes.place(note, [*jaxpr.consts, *arguments])
            if call.eager and len(kept) > before:  # it was measured just now
                return edit(jaxpr, arguments, losses)
            return edited

        return edit

    def _tell_unmeasured(self, call: _Call, editor: Editor) -> None:
        if call in self._untold and not editor.roundings:
            self._untold[call](None)
        elif call in self._untold and self._judge is None:
            self._untold[call](Measured(obstacle=self.settings.unmeasured))

    def _attempt(self, derive: Derive, function: Function, call: _Call) -> tuple[Any, bool]:
        """With all passes, then without one after another of those that have changed something."""
        failures: list[Entry] = []
        passes = list(self._passes)
        while passes:
            editors: list[Editor] = []
            edit = self._with_passes(tuple(passes), call, failures, editors)
            try:
                result = derive(_edited(function, call, edit))
            except Exception as error:
                self._untold.pop(call, None)
                changes = editors[-1].changes() if editors else {}
                suspects = [each for each in _BY_SUSPICION if each.name in changes]
                doing = suspects[0].doing if suspects else "rewriting"
                reason = f"{doing} {call.name} raised {one_line(error)}"
                failures.append(self._whole(reason, call.definition))
                if not suspects:
                    break
                passes.remove(suspects[0])
            else:
                self._tell_unmeasured(call, editors[-1])
                return result, bool(editors[-1].changes())
        result = derive(function)  # a fault of the script's own is raised here, as it would be
        self.record.add(call.name, failures, key=call)
        return result, False

    def differentiate(
        self, derive: Derive, function: Function, chosen: Sequence[int], given: Any, has_aux: bool
    ) -> Any:
        """`derive` applies JAX's own transformation to a function, and calls it with `given`."""
        if _differentiating.value or steps.is_aside() or not self._passes:
            return derive(function)
        self._has_seen_one = True
        shapes = tuple(str(getattr(leaf, "shape", "")) for leaf in jax.tree.leaves(given))
        eager = not steps.under_jit()
        call = _Call(_name(function), _definition(function), shapes, tuple(chosen), has_aux, eager)
        with _differentiating(True):
            if call in self._left_alone:
                return derive(function)
            result, changed = self._attempt(derive, function, call)
        if eager:
            self._eager_counts[call].looked()
            self._eager_counts[call].calls += 1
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
                has_aux = more[0] if more else named.get("has_aux", False)
                return self.differentiate(derive, fun, chosen, (arguments, keywords), has_aux)

            return derivative

        return rewriting

    def vjp(self, transformation: Function) -> Function:
        @functools.wraps(transformation)
        def rewriting(fun: Function, *primals: Any, **named: Any) -> Any:
            def derive(function: Function) -> Any:
                return transformation(function, *primals, **named)

            has_aux = named.get("has_aux", False)
            return self.differentiate(derive, fun, range(len(primals)), primals, has_aux)

        return rewriting

    def install(self) -> Callable[[], None]:
        """Returns what puts JAX's own functions back."""
        wrappers = {"grad": self.gradient, "value_and_grad": self.gradient, "vjp": self.vjp}
        wrappers |= dict.fromkeys(_OTHER_DERIVATIVES, _noting)
        if self.settings.obstacle and not self.settings.remat:
            wrappers = {}
        originals = {name: getattr(jax, name) for name in wrappers}
        for name, wrap in wrappers.items():
            setattr(jax, name, wrap(originals[name]))
        stop_watching = probes.watch(self._judge.look) if self._judge else None

        def undo() -> None:
            vars(jax).update(originals)
            if stop_watching:
                stop_watching()

        return undo

    def finish(self) -> None:
        for tell in list(self._untold.values()):
            tell(Measured(obstacle="it was traced, and never called"))
        if self.settings.passes and not self._has_seen_one:
            self.record.add("", [self._whole(self.settings.obstacle or _NO_GRADIENT)])


class Rewrites:
    """Those of one process, from JAX's import to the end. A rank or a plan makes one."""

    def __init__(
        self,
        settings: Settings,
        on_change: Callable[[str, dict[str, Any]], None] = lambda *_: None,
        gauge: Gauge | None = None,
    ) -> None:
        """The script must not have taken its names from JAX yet."""
        self._record = Record(on_change)
        self._parts: list[Fitter | Rewriter] = []
        rewriter = Rewriter(settings, self._record)
        if settings.splits or settings.remat or settings.donate or settings.fp8_flags:
            sharder = Sharder(settings, self._record) if settings.splits else None
            self._parts.append(Fitter(settings, self._record, rewriter.recompute, sharder, gauge))
        if settings.passes or settings.remat:
            self._parts.append(rewriter)
        self._undos = [part.install() for part in self._parts]

    def remove(self) -> None:
        for undo in reversed(self._undos):
            undo()

    def finish(self) -> dict[str, Any]:
        """The whole record, which says so too if nothing came to be rewritten."""
        for part in self._parts:
            part.finish()
        return self._record.to_json()
