"""Take a differentiated function, and all the levels in it, through a list of passes.

A level is the function itself, or the inside of a jit, a scan, a remat, a cond or a shard_map. Each
pass takes a level's equations from the pass before it, hands on those that are to stand, and notes
what it changed and what it left. A new pass is a file with a `Pass`, a line in `passes.PASSES`, and
a switch of the same name under `rewrite` in the config.
"""

import math
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from jaxrig.hooks import jaxprs
from jaxrig.hooks.jaxprs import Atom, Equation, Jaxpr
from jaxrig.rewrite.body import Body, Known, Level, Outer, Site, is_solver
from jaxrig.rewrite.record import Entry, would_be_off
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
    edit: Callable[["Editor", Body, Iterable[Equation]], Iterable[Equation]] | None = None
    finish: Callable[["Editor", Jaxpr], Jaxpr] | None = None  # of the whole, after all levels
    summary: Callable[[Sequence[Entry]], str]  # of its own entries, where it has changed any
    doing: str = "rewriting"  # a function's name follows, if JAX raises on the result


@dataclass(frozen=True, kw_only=True)
class Rounding:
    """What a pass does to one of the script's equations, in fp32 arrays, for `measuring`."""

    site: Site  # all of one site are taken or left together
    level: Level
    equation: Equation
    rounded: Callable[..., Any]  # its result
    # Where a stretch of equations ends in it: their inputs, and their result as it was.
    inputs: Sequence[Atom] | None = None
    exact: Callable[..., Any] | None = None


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
    if equation.primitive.name != "scan":
        return len(equation.invars)
    return jaxprs.scan_parts(equation)[0]


class Editor:
    def __init__(
        self,
        passes: Sequence[Pass],
        settings: Settings,
        eager: bool,
        mapped: tuple[int, ...],
        errors: Mapping[Site, float],
    ) -> None:
        """`eager`: the gradient is taken outside any jit. `mapped`: the sizes of the vmaps around
        it. `errors`: of the matmuls that are to stay in fp32."""
        self.passes, self.settings, self.eager = passes, settings, eager
        self.batched, self._mapped, self._errors = bool(mapped), mapped, dict(errors)
        self.roundings: list[Rounding] = []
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

    def sized(self, product: Equation) -> int:
        """Its FLOPs, for all examples of a vmap around the gradient."""
        return jaxprs.flops(product) * math.prod(self._mapped)

    def takes(self, body: Body, product: Equation) -> bool:
        """Whether it is a model's: the trained one's, its frozen copy's or a teacher's."""
        if body.site(product) in body.learned_sites:
            return True
        return jaxprs.products(product) > 1 and all(map(body.is_data, product.invars))

    def error(self, *sites: Site) -> float | None:
        """The largest that has been measured past the tolerance."""
        return max((self._errors[site] for site in sites if site in self._errors), default=None)

    def kept(self, body: Body, *products: Equation) -> str | None:
        """The reason, if one of them must stay in fp32."""
        error = self.error(*map(body.site, products))
        return None if error is None else f"in bf16 it {would_be_off(error)}"

    def rounds(self, body: Body, site: Site, equation: Equation, **how: Any) -> None:
        """Have it measured."""
        self.roundings.append(Rounding(site=site, level=body.level, equation=equation, **how))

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
        return self._edit(
            jaxpr, Body(jaxpr, learned, outer=outer, enclosing=enclosing, parent=body)
        )

    def _remembered(self, jaxpr: Jaxpr, learned: list[bool], enclosing: Sequence[Any]) -> Jaxpr:
        known = _edited_before.setdefault(jaxpr, {})
        key = (*self.passes, self.settings, self._mapped, *self._errors, *learned)
        if key not in known:
            start, rounded = len(self.entries), len(self.roundings)
            edited = self._edit(jaxpr, Body(jaxpr, learned, enclosing=enclosing))
            changed = None if edited is jaxpr else edited
            known[key] = changed, self.entries[start:], self.roundings[rounded:]
            del self.entries[start:], self.roundings[rounded:]
        edited, entries, roundings = known[key]
        self.roundings += roundings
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
            if each.edit:
                equations = each.edit(self, body, equations)
        edited = []
        for equation in equations:
            if body.is_original(equation) and is_entered(equation):
                equation = self._entered(body, equation)
            edited.append(equation)
        if all(entry.reason for entry in self.entries[start:]):
            return jaxpr
        return jaxprs.rebuilt(jaxpr, edited, body.results)

    def edit(self, jaxpr: Jaxpr) -> tuple[Jaxpr, Body]:
        """Of a function whose arguments are all differentiated. The Body is of the original."""
        learned = list(map(jaxprs.is_float, jaxprs.opened(jaxpr).invars))
        body = Body(jaxpr, learned, eager=self.eager)
        edited = self._edit(jaxpr, body)
        for each in self.passes:
            if each.finish:
                edited = each.finish(self, edited)
        return edited, body


def _same_shape(var: Atom, atom: Atom) -> bool:
    return getattr(var.aval, "shape", None) == getattr(atom.aval, "shape", ())
