"""`jaxrig tune`: search for settings, and write the winner as a Hydra option."""

import os

from jaxrig.bench import trials, tuning
from jaxrig.commands.invocation import Invocation
from jaxrig.config import overrides as words
from jaxrig.config.arms import Arm
from jaxrig.job import files
from jaxrig.job.site import joined
from jaxrig.launch.launcher import own_run_dir
from jaxrig.plan import planner
from jaxrig.report import bench_text
from jaxrig.report.bench_result import TuneResult
from jaxrig.util import paths
from jaxrig.util.errors import say


def _show(result: TuneResult, invocation: Invocation) -> None:
    if invocation.json:
        print(paths.to_json(result))
    else:
        bench_text.show_tune(result)


def _claim_for_estimate(invocation: Invocation) -> None:
    first = Arm("", words.grid(invocation.overrides)[0])
    named = planner.resolve(first, dict(os.environ), invocation.script).config.run_dir
    if named:
        files.claim_for_arms(own_run_dir(named, "tune"), "tune.json")


def main(invocation: Invocation) -> int:
    overrides, script = invocation.overrides, invocation.script
    if words.value_of(overrides, "target.gpu"):
        _claim_for_estimate(invocation)
        result = tuning.by_estimate(overrides, script)
        _show(result, invocation)
        default = next(plan for plan in result["arms"] if plan["name"] == "default")
        return 0 if any(plan["fits"] for plan in result["arms"]) and not default["error"] else 1
    with joined(words.grid(overrides)[0]) as site:
        try:
            result = tuning.by_measuring(site, overrides, script)
        except trials.Stopped as stop:
            say("stopped")
            return stop.code
        if site.leads:
            _show(result, invocation)
    default_failed = result["arms"] and result["arms"][0]["verdict"] == "failed"
    return 1 if default_failed else 0
