"""`jaxrig run`: train the workload, or run a script."""

import os
import shlex
import time
from pathlib import Path
from typing import Any

from jaxrig.commands.invocation import Invocation
from jaxrig.config.overrides import single
from jaxrig.job import files, preflight, record
from jaxrig.job.prepare import prepare, too_few_cores
from jaxrig.job.resolve import Job
from jaxrig.job.site import Site, joined
from jaxrig.launch import failure, terminal
from jaxrig.launch.launcher import launch, shared_run_dir
from jaxrig.launch.progress import Progress, describe_rates
from jaxrig.launch.supervisor import Outcome
from jaxrig.util import paths, units
from jaxrig.util.errors import say, tell, warn

TRAIN = "jaxrig.train.loop:train"


def _print_summary(job: Job, summary: dict[str, Any], run_dir: Path) -> None:
    if summary["last_loss"] is not None:
        memory = "per GPU" if job.platform == "gpu" else "per process"
        tell(
            f"loss {summary['first_loss']:.4f} -> {summary['last_loss']:.4f}\n"
            f"{units.seconds(summary['step_seconds'])} per step  {describe_rates(job, summary)}\n"
            f"compile {summary['compile_seconds']:.1f} s  "
            f"peak memory {units.size(summary['peak_bytes'])} {memory}\n"
            + (units.CPU_NOTICE if job.platform == "cpu" else f"Measured on {summary['gpu']}.")
        )
    elif summary["status"] == "finished" and not job.script:
        key = "train.epochs" if job.config.train.epochs else "train.steps"
        say(f"nothing to do: the checkpoint is at step {summary['last_step']}; raise {key}")
    say(f"results: {run_dir}")


def _report(job: Job, failed: failure.Failure) -> str:
    per_gpu = job.config.launch.mode == "per_gpu" and job.placement.processes > 1
    return failure.report(failed, per_gpu and bool(job.script))


def _with_restarts(site: Site, job: Job, run_dir: Path, progress: Progress) -> tuple[Outcome, int]:
    restart, limit = 0, job.config.launch.restarts
    while True:
        outcome = launch(site, job, TRAIN, run_dir, on_event=progress, restart=restart)
        failed = outcome.failure
        if not failed or not failed.retry or outcome.stopped_by or restart == limit:
            return outcome, restart
        restart += 1
        warn(f"{failed.cause}; restart {restart} of {limit}")
        if failed.details and not failed.shown:
            say(failed.details.rstrip())


def _announce(site: Site, job: Job) -> None:
    for note in dict.fromkeys([*job.environment.notes, *too_few_cores(job.placement)]):
        warn(note)
    say(record.headline(site, job))


def _write_summary(job: Job, summary: dict[str, Any], run_dir: Path, failed: bool) -> None:
    try:
        paths.write_json(files.path_for(run_dir, "summary.json"), summary)
    except OSError:
        if not failed:  # a full disk may be the very failure that is about to be reported
            raise
    if not failed:
        _print_summary(job, summary, run_dir)


def _report_stop(job: Job, outcome: Outcome) -> None:
    for rank, said in sorted(outcome.reports.items()):
        if details := said.get("failed", {}).get("details"):
            say(f"while stopping, rank {rank} {said['failed']['what']}\n{details.rstrip()}")
            break
    saved = outcome.reports.get(0, {}).get("result", {}).get("last_step")
    folder = job.config.checkpoint.dir
    if saved and folder:
        say(f"stopped; step {saved} is saved; to go on, add {_word('checkpoint.dir', folder)}")
    else:
        say("stopped")


def _word(key: str, path: str | Path) -> str:
    """An override for a shell. Relative, it also holds outside the container."""
    path = Path(path).expanduser()
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    return shlex.quote(f"{key}={path}")


def _say_where_it_is_saved(job: Job, run_dir: Path) -> None:
    if job.script or job.config.checkpoint.dir is None:
        return
    saved = _word("checkpoint.dir", job.config.checkpoint.dir)
    if not job.builtin:
        say(f"saved; to go on from there, add {saved}")
        return
    command = os.environ.get("JAXRIG_COMMAND") or "jaxrig"
    target = _word("export.dir", paths.unused(run_dir / "hf"))
    say(f"saved; to get it in Hugging Face's format, run:\n{command} export {saved} {target}")


def _shows_answers(job: Job) -> bool:
    config = job.config
    tunes = job.builtin and config.model.pretrained and config.data.path
    return bool(tunes and config.data.conversations and config.generate.samples)


def _run(invocation: Invocation) -> int:
    overrides = single(invocation.overrides)
    with joined(overrides) as site:
        job, data = preflight.checked(prepare(site, overrides, invocation.script))
        run_dir = shared_run_dir(site, "run")
        if site.leads:
            _announce(site, job)
            record.write_setup(site, job, run_dir)
        # After config.yaml is written, so that a repeat gets a folder of its own.
        job = preflight.with_checkpoints(site, job, run_dir)
        progress, started = Progress(job, run_dir), time.time()
        outcome, restarts = _with_restarts(site, job, run_dir, progress)
    status = "stopped" if outcome.stopped_by else "failed" if outcome.failure else "finished"
    if site.leads:
        summary = progress.summary(outcome, status, restarts) | {"data": data}
        _write_summary(job, summary, run_dir, failed=bool(outcome.failure))
    if status != "finished" and job.config.profile and any(run_dir.glob("profile/rank-*")):
        say(f"for the trace that was taken, run: jaxrig explain {shlex.quote(str(run_dir))}")
    if outcome.stopped_by:
        _report_stop(job, outcome)
        return 128 + outcome.stopped_by
    if outcome.failure:
        say(_report(job, outcome.failure))
        return outcome.failure.code
    if job.config.profile and site.leads:
        from jaxrig.commands import explain

        explain.after_run(run_dir, started)
    stopped_by = None
    if site.leads and _shows_answers(job) and summary["last_loss"] is not None:
        from jaxrig.commands import generate

        stopped_by = generate.after_run(site, job)
    if site.leads:
        _say_where_it_is_saved(job, run_dir)
    return 128 + stopped_by if stopped_by and invocation.multirun else 0  # a sweep must not go on


def main(invocation: Invocation) -> int:
    with terminal.unblocked():
        return _run(invocation)
