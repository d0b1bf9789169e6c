"""Take a differentiated function, and all the levels in it, through a list of passes.

A level is the function itself, or the inside of a jit, a scan, a remat, a cond or a shard_map. Each
pass takes a level's equations from the pass before it, hands on those that are to stand, and notes
what it changed and what it left. A new pass is a file with a `Pass`, a line in `passes.PASSES`, and
a switch of the same name under `rewrite` in the config.
"""

import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from jaxrig.hooks import jaxprs
from jaxrig.hooks.jaxprs import Atom, Equation, Jaxpr
from jaxrig.rewrite.body import Body, Known, Outer, is_solver
from jaxrig.rewrite.record import Entry
from jaxrig.rewrite.settings import Settings

# What is entered, and the parameter that has its jaxpr. A custom derivative is not: its rule was
# written for its own arithmetic.
_LEVELS = {
    "checkpoint": "jaxpr",
    "closed_call": "call_jaxpr",
    "cond": "branches",
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "scan": "jaxpr",
    "shard_map": "jaxpr",
}
# Outside any jit, each gradient is traced anew. JAX compiles a level again unless it is the same
# object as the last time.
_edited_before: weakref.WeakKeyDictionary[Jaxpr, dict[Any, Any]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, kw_only=True)
class Pass:
    name: str
    edit: Callable[["Editor", Body, Iterable[Equation]], Iterable[Equation]]
    summary: Callable[[Sequence[Entry]], str]  # of its own entries, where it has changed any
    doing: str = "rewriting"  # a function's name follows, if JAX raises on the result


def _runs_of(path: str) -> set[str]:
    """a/b/c gives a, a/b, b/c and so on, so that a pattern may name any stretch of it."""
    parts = path.split("/")
    ends = range(1, len(parts) + 1)
    return {"/".join(parts[start:end]) for end in ends for start in range(end)}


def _matching(
    patterns: Sequence[str], enclosing: Sequence[Equation], equation: Equation
) -> str | None:
    """The first pattern that names one of its scopes, files, lines or functions."""
    if not patterns:
        return None
    scopes = jaxprs.scope(enclosing, equation)
    names = _runs_of(scopes) | _runs_of(scopes.replace("(", "/").replace(")", ""))
    for each in (*enclosing, equation):
        for frame in jaxprs.frames(each):
            file = os.path.basename(frame.file_name)
            names |= _runs_of(frame.file_name) | _runs_of(frame.function_name.replace(".", "/"))
            names |= {frame.function_name, f"{file}:{frame.line_num}"}
            names.add(f"{jaxprs.short_name(frame.file_name)}:{frame.line_num}")
    for pattern in patterns:
        if any(fnmatchcase(name, pattern.removeprefix("./").rstrip("/")) for name in names):
            return pattern
    return None


def is_entered(equation: Equation) -> bool:
    return equation.primitive.name in _LEVELS and not is_solver(equation)


def _unchanging_arguments(equation: Equation) -> int:
    """How many of a level's first arguments equal the enclosing level's values."""
    params = equation.params
    if equation.primitive.name != "scan":
        return len(equation.invars)
    if "num_consts" in params:
        return params["num_consts"]
    constants, *_ = params["ft_in"].update(equation.invars).unpack()
    return len(list(constants))


class Editor:
    def __init__(
        self, passes: Sequence[Pass], settings: Settings, eager: bool, batched: bool
    ) -> None:
        """`eager`: the gradient is taken outside any jit. `batched`: inside a vmap."""
        self.passes, self.settings, self.eager, self.batched = passes, settings, eager, batched
        self.entries: list[Entry] = []
        self.used_patterns: set[str] = set()
        self.known = Known()

    def changes(self) -> dict[str, str]:
        """The summary of each pass that has changed something, by its name, the last one first."""
        found = {}
        for each in reversed(self.passes):
            own = [entry for entry in self.entries if entry.rewrite == each.name]
            if not all(entry.reason for entry in own):
                found[each.name] = each.summary(own)
        return found

    def note(self, enclosing: Sequence[Equation], equation: Equation, **fields: Any) -> None:
        shapes = " x ".join(str(list(atom.aval.shape)) for atom in equation.invars[:2])
        sources = filter(None, map(jaxprs.source, (equation, *reversed(enclosing))))
        fields.setdefault("source", next(sources, None))
        self.entries.append(Entry(scope=jaxprs.scope(enclosing, equation), shape=shapes, **fields))

    def exclusion(self, body: Body, *equations: Equation) -> str | None:
        for equation in equations:
            if pattern := _matching(self.settings.exclude, body.enclosing, equation):
                self.used_patterns.add(pattern)
                return f"rewrite.exclude has {pattern}"
        return None

    def _inner_level(self, body: Body, equation: Equation, jaxpr: Jaxpr) -> Jaxpr:
        parameters = jaxprs.opened(jaxpr).invars
        arguments: Sequence[Atom] = equation.invars[len(equation.invars) - len(parameters) :]
        unchanging = _unchanging_arguments(equation)
        learned = [body.is_learned(atom) for atom in arguments]
        if equation.primitive.name == "scan" and any(learned):  # what it carries comes to be so
            carried = zip(arguments[unchanging:], parameters[unchanging:], strict=True)
            for index, (atom, var) in enumerate(carried, unchanging):
                learned[index] |= jaxprs.is_float(var) and atom.aval.shape == var.aval.shape
        enclosing = (*body.enclosing, equation)
        if self.eager:
            return self._remembered(jaxpr, learned, enclosing)
        pairs = zip(parameters[:unchanging], arguments, strict=False)
        outer = {var: Outer(body, atom) for var, atom in pairs if _same_shape(var, atom)}
        return self._edit(jaxpr, Body(jaxpr, learned, outer=outer, enclosing=enclosing))

    def _remembered(self, jaxpr: Jaxpr, learned: list[bool], enclosing: Sequence[Any]) -> Jaxpr:
        known = _edited_before.setdefault(jaxpr, {})
        key = (*self.passes, self.settings, self.batched, *learned)
        if key not in known:
            start = len(self.entries)
            edited = self._edit(jaxpr, Body(jaxpr, learned, enclosing=enclosing))
            known[key] = (None if edited is jaxpr else edited), self.entries[start:]
            del self.entries[start:]
        edited, entries = known[key]
        self.entries += entries
        return jaxpr if edited is None else edited

    def _entered(self, body: Body, equation: Equation) -> Equation:
        name = _LEVELS[equation.primitive.name]
        inner = equation.params[name]
        if isinstance(inner, tuple):
            edited: Any = tuple(self._inner_level(body, equation, each) for each in inner)
        else:
            edited = self._inner_level(body, equation, inner)
        return equation.replace(params=equation.params | {name: edited})

    def _edit(self, jaxpr: Jaxpr, body: Body) -> Jaxpr:
        """The same object if nothing in it has changed."""
        start = len(self.entries)
        equations: Iterable[Equation] = body.equations
        for each in self.passes:
            equations = each.edit(self, body, equations)
        edited = []
        for equation in equations:
            if body.is_original(equation) and is_entered(equation):
                equation = self._entered(body, equation)
            edited.append(equation)
        if all(entry.reason for entry in self.entries[start:]):
            return jaxpr
        return jaxprs.rebuilt(jaxpr, edited, body.results)

    def edit(self, jaxpr: Jaxpr) -> Jaxpr:
        """Of a function whose arguments are all differentiated."""
        learned = list(map(jaxprs.is_float, jaxprs.opened(jaxpr).invars))
        return self._edit(jaxpr, Body(jaxpr, learned, eager=self.eager))


def _same_shape(var: Atom, atom: Atom) -> bool:
    return getattr(var.aval, "shape", None) == getattr(atom.aval, "shape", ())
