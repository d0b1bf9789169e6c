"""`jaxrig plan`: compile for GPUs that need not be present."""

import os

from jaxrig.commands.invocation import Invocation
from jaxrig.config import arms
from jaxrig.hardware import cuda
from jaxrig.job import files
from jaxrig.launch.launcher import own_run_dir
from jaxrig.plan import planner
from jaxrig.report.plan import page, show
from jaxrig.util import paths
from jaxrig.util.errors import UsageError, say, warn
from jaxrig.util.versions import versions

PLAN_FORMAT = 1
_ESTIMATED = (
    *("step_seconds", "exposed_comm_seconds", "mfu", "to_fit", "timelines"),
    *("step_seconds_range", "time_seconds", "slowed_seconds", "kernels", "temporaries"),
)


def main(invocation: Invocation) -> int:
    environ = dict(os.environ)
    jobs = [
        (arm.name, planner.job_of(arm, environ, invocation.script))
        for arm in arms.for_plan(invocation.overrides, environ)
    ]
    cuda.require_build("compiling for a GPU")
    for note in dict.fromkeys(note for _, job in jobs for note in job.environment.notes):
        warn(note)
    run_dir = own_run_dir(jobs[0][1].config.run_dir, "plan")
    files.claim_for_arms(run_dir, "plan.json", "plan.html")
    say(f"compiling {len(jobs)} arm{'s' * (len(jobs) > 1)}")
    if invocation.script:
        say("the script runs up to its step, once for each arm; its output goes to the arm's log")
    plans = planner.plan_all(jobs, run_dir)
    result = {
        "format": PLAN_FORMAT,
        "estimated": _ESTIMATED,
        "versions": versions(),
        "arms": plans,
    }
    paths.write_json(run_dir / "plan.json", result)
    paths.write_text(run_dir / "plan.html", page(result))
    refused = all(plan["remedy"] for plan in plans)  # the fault is the script's, in every arm
    if invocation.json:
        brief = [
            {key: value for key, value in plan.items() if key != "timelines"} for plan in plans
        ]
        print(paths.to_json(result | {"arms": brief}))
    elif not refused:
        show(result)
    if refused:
        raise UsageError(
            plans[0]["error"] or "", remedy=plans[0]["remedy"], log=str(run_dir / "arm-0.log")
        )
    say(f"page: {run_dir / 'plan.html'}")
    return 1 if all(plan["error"] for plan in plans) else 0
