"""Which matmuls must stay in fp32, by `measuring`, and when that is asked.

A function is first traced as if none had to. Its probe has it measured before the step runs, and
again at growing intervals, since weights drift. A matmul that is kept once stays kept.
"""

import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import jit
from jax.experimental import multihost_utils

from jaxrig.hooks import jaxprs, probes, steps
from jaxrig.rewrite import activations, fp8
from jaxrig.rewrite.body import Site
from jaxrig.rewrite.measuring import Function, Unmeasurable, Value, Walk
from jaxrig.rewrite.record import Measured, one_line, would_be_off

_SUSPECTS = 8  # of the matmuls that lead to a large error, the latest ones are tried alone
_LARGEST_ERROR = 1e6  # stands for one that is not finite


class _Program:
    """It must not hold a step's jaxpr, by which it is kept."""

    def __init__(
        self,
        sites: Sequence[Site],
        walk: Callable[[Walk, Sequence[Any]], Any],
        arguments: Sequence[Any],
        shardings: Sequence[Any],
    ) -> None:
        def errors(switches: Any, *arguments: Any) -> Any:
            walked = Walk({site: switches[index] for index, site in enumerate(sites)})
            walk(walked, arguments)
            self.causes = walked.causes
            return walked.vector()

        self.sites = sites
        traced = jit(errors, in_shardings=(None, *shardings))
        lowered = traced.lower(np.ones(len(sites), bool), *arguments)
        self._compiled = lowered.compile(steps.QUICK_COMPILE | {"xla_gpu_autotune_level": 0})

    def errors(self, rounded: Collection[Site], arguments: Sequence[Any]) -> np.ndarray:
        found = self._compiled(np.array([site in rounded for site in self.sites]), *arguments)
        if not (found.is_fully_addressable or found.is_fully_replicated):
            found = multihost_utils.process_allgather(found, tiled=True)
        return np.nan_to_num(np.asarray(found), nan=_LARGEST_ERROR, posinf=_LARGEST_ERROR)


@dataclass(eq=False, repr=False)
class Note:
    """What a probe holds."""

    judge: "Judge"
    function: Function
    tell: Callable[[Measured], None]

    def look_eagerly(self, inputs: Sequence[Any], mapped: tuple[probes.Mapped, ...]) -> None:
        def walk(walked: Walk, arguments: Sequence[Any]) -> None:
            walked.probe(self.function, arguments, mapped)

        def program() -> _Program:
            return _Program(list(self.function.sites), walk, inputs, [None] * len(inputs))

        self.judge.measure([self], program, inputs)

    def confirm(self) -> None:
        self.tell(self.judge.latest)

    def outdated(self) -> str | None:
        if self.function.eager:  # whoever placed it sees to that
            return None
        for site, equation in self.function.sites.items():
            if site in self.judge.kept:
                return f"rounded, {jaxprs.source(equation)} {would_be_off(self.judge.kept[site])}"
        return None


class Judge:
    """Of one process."""

    def __init__(self, tolerance: float, fp8_tolerance: float) -> None:
        self._tolerance, self._fp8_tolerance = tolerance, fp8_tolerance
        self.kept: dict[Site, float] = {}  # with the error of each
        self.latest = Measured()
        self._programs: weakref.WeakKeyDictionary[Any, _Program] = weakref.WeakKeyDictionary()

    def _keep_until(
        self, tolerance: float, sites: set[Site], program: _Program, arguments: Sequence[Any]
    ) -> float:
        """Keep of these sites until no error is past the tolerance. Returns the largest then."""
        while rounded := sites - self.kept.keys():
            errors = program.errors(rounded, arguments)
            errors = errors * [not rounded.isdisjoint(causes) for causes in program.causes]
            if not (errors > tolerance).any():
                return float(errors.max(initial=0))
            first = int(np.argmax(errors > tolerance))
            suspects = [site for site in program.causes[first] if site in rounded][-_SUSPECTS:]
            alone = {site: program.errors([site], arguments) for site in suspects}
            guilty = [site for site in suspects if alone[site].max() > tolerance]
            for site in guilty:
                self.kept[site] = float(alone[site].max())
            if not guilty:  # they are too much only together, and an activation costs least
                cheap = [site for site in suspects if site.part == activations.NAME]
                worst = max(cheap or suspects, key=lambda site: alone[site][first])
                self.kept[worst] = float(errors[first])
        return 0.0

    def _worst_left(self, program: _Program, arguments: Sequence[Any]) -> float:
        """Of bf16. FP8 is judged apart, or its errors would hide those."""
        in_fp8 = {site for site in program.sites if site.part == fp8.NAME}
        worst = self._keep_until(self._tolerance, set(program.sites) - in_fp8, program, arguments)
        self._keep_until(self._fp8_tolerance, in_fp8, program, arguments)
        return worst

    def measure(
        self, notes: Sequence[Note], program: Callable[[], _Program], arguments: Sequence[Any]
    ) -> None:
        try:
            with steps.own_work():
                self.latest = Measured(worst=self._worst_left(program(), arguments))
        except Unmeasurable as error:
            self.latest = Measured(obstacle=str(error))
        except Exception as error:  # the script works without it
            self.latest = Measured(obstacle=f"measuring raised {one_line(error)}")
        for note in notes:
            if self.kept.keys().isdisjoint(note.function.sites):
                note.confirm()

    def look(self, jaxpr: jaxprs.Jaxpr, arguments: Sequence[Any], shardings: Sequence[Any]) -> None:
        """At a step that is about to run."""
        notes = probes.notes_in(jaxpr)

        def walk(walked: Walk, arguments: Sequence[Any]) -> None:
            walked.level(jaxpr, list(map(Value, arguments)), results=False)

        def program() -> _Program:
            if jaxpr not in self._programs:
                sites = dict.fromkeys(s for note in notes for s in note.function.sites)
                self._programs[jaxpr] = _Program(list(sites), walk, arguments, shardings)
            return self._programs[jaxpr]

        self.measure(notes, program, arguments)
