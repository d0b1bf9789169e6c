"""`jaxrig bench` compares settings by running them; `jaxrig tune` writes the best as a preset."""

import os
from collections.abc import Callable
from typing import Any

from jaxrig.bench import comparison, machine, trials, tuning
from jaxrig.commands.invocation import Invocation
from jaxrig.config.arms import Arm
from jaxrig.config.overrides import grid, value_of
from jaxrig.job import files
from jaxrig.job.site import Site, joined
from jaxrig.launch.launcher import own_run_dir
from jaxrig.plan import planner
from jaxrig.report.bench import show, show_ceilings, show_tune
from jaxrig.util import paths
from jaxrig.util.errors import UsageError, say


def _show(result: Any, invocation: Invocation, as_text: Callable[[Any], None]) -> None:
    if invocation.json:
        print(paths.to_json(result))
    else:
        as_text(result)


def _ceilings(site: Site, invocation: Invocation) -> int:
    if invocation.script:
        raise UsageError("bench.ceilings runs no script", remedy="leave one of them out")
    result = machine.measure(site, invocation.overrides)
    if isinstance(result, int):
        return result
    _show(result, invocation, show_ceilings)
    return 0


def main(invocation: Invocation) -> int:
    with joined(grid(invocation.overrides)[0]) as site:
        if site.config.bench.ceilings:
            return _ceilings(site, invocation)
        try:
            result = comparison.compare(site, invocation.overrides, invocation.script)
        except trials.Stopped as stop:
            say("stopped; the same command goes on from the finished trials")
            return stop.code
        if site.leads:
            _show(result, invocation, show)
    return 0 if result["winner"] else 1


def _tune_by_estimate(invocation: Invocation) -> int:
    first = Arm("", grid(invocation.overrides)[0])
    named = planner.job_of(first, dict(os.environ), invocation.script).config.run_dir
    if named:
        files.claim_for_arms(own_run_dir(named, "tune"), "tune.json")
    result = tuning.by_estimate(invocation.overrides, invocation.script)
    _show(result, invocation, show_tune)
    default = next(plan for plan in result["arms"] if plan["name"] == "default")
    return 0 if any(plan["fits"] for plan in result["arms"]) and not default["error"] else 1


def tune(invocation: Invocation) -> int:
    if value_of(invocation.overrides, "target.gpu"):
        return _tune_by_estimate(invocation)
    with joined(grid(invocation.overrides)[0]) as site:
        try:
            result = tuning.by_measuring(site, invocation.overrides, invocation.script)
        except trials.Stopped as stop:
            say("stopped")
            return stop.code
        if site.leads:
            _show(result, invocation, show_tune)
    default_failed = result["arms"] and result["arms"][0]["verdict"] == "failed"
    return 1 if default_failed else 0
