"""One pass over a differentiated function and all the levels in it: attention first, then bf16."""

import weakref
from collections.abc import Sequence
from typing import Any

from jaxrig.hooks import jaxprs
from jaxrig.hooks.jaxprs import Atom, Equation, Jaxpr
from jaxrig.rewrite import attention, bf16, flash, record
from jaxrig.rewrite.attention import Mismatch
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


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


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
    def __init__(self, settings: Settings, eager: bool, batched: bool) -> None:
        """`eager`: the gradient is taken outside any jit. `batched`: inside a vmap."""
        self.settings, self.eager, self.batched = settings, eager, batched
        self.entries: list[Entry] = []
        self.used_patterns: set[str] = set()
        self._known = Known()

    @property
    def has_changed(self) -> bool:
        return not all(entry.reason for entry in self.entries)

    def _entry(self, enclosing: Sequence[Equation], equation: Equation, **fields: Any) -> None:
        shapes = " x ".join(str(list(atom.aval.shape)) for atom in equation.invars[:2])
        sources = filter(None, map(jaxprs.source, (equation, *reversed(enclosing))))
        fields.setdefault("source", next(sources, None))
        self.entries.append(Entry(scope=jaxprs.scope(enclosing, equation), shape=shapes, **fields))

    def _exclusion(self, body: Body, *equations: Equation) -> str | None:
        for equation in equations:
            if pattern := jaxprs.matching_pattern(self.settings.exclude, body.enclosing, equation):
                self.used_patterns.add(pattern)
                return f"rewrite.exclude has {pattern}"
        return None

    def _with_flash(self, body: Body) -> list[Equation]:
        replacements: dict[Equation, list[Equation]] = {}
        for candidate in attention.find(body):
            fields: dict[str, Any] = {"rewrite": "flash", "operation": "attention"}
            try:
                if exclusion := self._exclusion(body, candidate.first, candidate.second):
                    raise Mismatch(exclusion)
                if self.batched:  # JAX batches cuDNN's call only in some layouts, and says so late
                    raise Mismatch("the gradient is taken inside vmap")
                equations, form = flash.fuse(body, self._known, candidate, self.settings)
            except Mismatch as mismatch:
                fields["reason"] = mismatch.reason
                if source := mismatch.place and jaxprs.source(mismatch.place):
                    fields["source"] = source
            except Exception as error:
                fields["reason"] = f"fusing it raised {one_line(error)}"
            else:
                replacements[candidate.second], fields["detail"] = equations, str(form)
            self._entry(body.enclosing, candidate.first, **fields)
        edited = [new for old in body.equations for new in replacements.get(old, [old])]
        return jaxprs.alive(edited, body.results)

    def _in_bf16(self, body: Body, equation: Equation, sensitive: dict[Any, str]) -> list[Equation]:
        reason = self._exclusion(body, equation)
        reason = bf16.obstacle(body, equation, self.settings.min_flops, sensitive) or reason
        operation = bf16.OPERATIONS[equation.primitive.name]
        self._entry(body.enclosing, equation, rewrite="bf16", operation=operation, reason=reason)
        return [equation] if reason else bf16.lowered(equation)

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
        known, key = _edited_before.setdefault(jaxpr, {}), (self.settings, self.batched, *learned)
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

    def _not_entered(self, body: Body, equation: Equation) -> None:
        where = "a linear solve" if is_solver(equation) else equation.primitive.name
        for inner in jaxprs.everything_in(equation) if self.settings.bf16 else ():
            if operation := bf16.OPERATIONS.get(inner.primitive.name):
                small = bf16.flops(inner) < self.settings.min_flops
                reason = record.SMALL if small else f"it is inside {where}"
                enclosing = (*body.enclosing, equation)
                self._entry(enclosing, inner, rewrite="bf16", operation=operation, reason=reason)

    def _edit(self, jaxpr: Jaxpr, body: Body) -> Jaxpr:
        """The same object if nothing in it has changed."""
        start = len(self.entries)
        equations = self._with_flash(body) if self.settings.flash else body.equations
        sensitive = bf16.needing_precision(body)
        edited = []
        for equation in equations:
            name, is_original = equation.primitive.name, id(equation) in body.position
            if is_original and name in bf16.OPERATIONS and self.settings.bf16:
                edited += self._in_bf16(body, equation, sensitive)
            elif is_original and name in _LEVELS and not is_solver(equation):
                edited.append(self._entered(body, equation))
            else:
                edited.append(equation)
                if is_original:
                    self._not_entered(body, equation)
        if all(entry.reason for entry in self.entries[start:]):
            return jaxpr
        return jaxprs.rebuilt(jaxpr, edited, body.results)

    def edit(self, jaxpr: Jaxpr) -> Jaxpr:
        """Of a function whose arguments are all differentiated."""
        learned = list(map(jaxprs.is_float, jaxprs.opened(jaxpr).invars))
        return self._edit(jaxpr, Body(jaxpr, learned, eager=self.eager))


def _same_shape(var: Atom, atom: Atom) -> bool:
    return getattr(var.aval, "shape", None) == getattr(atom.aval, "shape", ())
