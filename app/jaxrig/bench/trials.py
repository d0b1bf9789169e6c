"""Run trials in fresh processes, and keep each one as it ends."""

import hashlib
import json
import math
import os
import random
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import mean
from typing import Any

from jaxrig.bench import scrape, statistics
from jaxrig.bench.losses import Curve
from jaxrig.bench.statistics import Schedule
from jaxrig.config.arms import Arm
from jaxrig.flags.check import Setting
from jaxrig.job.prepare import CACHE_SWITCH, CACHE_VARIABLE, prepare
from jaxrig.job.resolve import Job
from jaxrig.job.site import Site
from jaxrig.launch import failure
from jaxrig.launch.launcher import launch
from jaxrig.launch.supervisor import Outcome
from jaxrig.plan import hlo, planner
from jaxrig.report.bench import TimedBy
from jaxrig.rewrite import record
from jaxrig.util import paths, units
from jaxrig.util.errors import UsageError, say, warn
from jaxrig.util.paths import PROGRAMS_VARIABLE
from jaxrig.util.versions import UPGRADE

TRIAL = "jaxrig.train.loop:trial"
TRIAL_FORMAT = 1
_MOST_READ_BYTES = 2**20  # a larger file is known by its size and date


@dataclass(frozen=True)
class Entrant:
    arm: Arm
    site: Site  # with the arm's view of the user's environment
    job: Job
    reuses: bool = False  # whether a trial may run a program that an earlier one compiled


def _is_on(job: Job, variable: str, default: str) -> bool:
    value = job.environment.variable_values.get(variable, default)
    return value.lower() in ("1", "true", "t", "yes", "y", "on")


def _may_reuse(job: Job) -> bool:
    if _is_on(job, "JAX_ENABLE_PGLE", "false"):  # its program comes of the trial's own profile
        return False
    if not job.script:  # a rewritten one is measured, and may be compiled again, as it starts
        return job.config.launch.compile_cache and not job.config.rewrite.edits_loss
    # A script reuses through JAX's cache, which `prepare` leaves on only where it is safe.
    return job.shape.hosts == 1 and _is_on(job, CACHE_SWITCH, "true")


def _with_cache(job: Job, folder: Path | None) -> Job:
    why, variables = "bench.compiles", dict(job.environment.variables)
    variables[CACHE_SWITCH] = Setting("true" if folder else "false", why)
    if folder:
        variables[CACHE_VARIABLE] = Setting(str(folder), why)
    else:
        variables.pop(CACHE_VARIABLE, None)
    return replace(job, environment=replace(job.environment, variables=variables))


def enter(site: Site, arm: Arm, script: tuple[str, ...]) -> Entrant:
    """Bad input in any arm is refused here, before the first trial."""
    environ = arm.environ(site.environ)
    environ.pop(PROGRAMS_VARIABLE, None)
    site = replace(site, environ=environ)
    as_run = prepare(site, arm.overrides, script, timed=True)
    # The user's cache would give all trials one compile, whose luck would go unseen.
    job = _with_cache(as_run, None)
    no_checkpoints = replace(job.config.checkpoint, dir=None)
    job = replace(job, config=replace(job.config, checkpoint=no_checkpoints))
    if script:
        scrape.patterns(job.config.bench)
    else:
        job.sizing.prepare(job.config)
    return Entrant(arm, site, job, _may_reuse(as_run))


def with_programs(entrant: Entrant, folder: Path) -> Entrant:
    """For one trial, which loads its programs from the folder, or else compiles them into it."""
    site, job = entrant.site, entrant.job
    if not job.script:
        environ = {**site.environ, PROGRAMS_VARIABLE: str(folder)}
        return replace(entrant, site=replace(site, environ=environ))
    return replace(entrant, job=_with_cache(job, folder))


def warn_of(entrants: Sequence[Entrant]) -> None:
    for note in dict.fromkeys(note for each in entrants for note in each.job.environment.notes):
        warn(note)


def identity(entrant: Entrant, program: str | None = None) -> str:
    """Equal for arms that run alike. With its program's fingerprint, fewer settings matter."""
    config, environment = entrant.job.config.settings(), entrant.job.environment
    del config["parallel"]["fill"]  # the sizes that it led to are there
    for in_environment in ("xla", "nccl", "env"):
        del config[in_environment]
    settings = environment.flag_values | environment.variable_values
    if program:
        settings = planner.run_time_settings(environment)
    return repr([config, entrant.job.shape.devices, sorted(settings.items()), program])


def twins(entrants: Sequence[Entrant], programs: Sequence[str | None]) -> dict[int, Entrant]:
    """By index, the arms that equal an earlier one, and that one. One given twice is no twin."""
    first: dict[str, Entrant] = {}
    found = {}
    for index, (entrant, program) in enumerate(zip(entrants, programs, strict=True)):
        original = first.setdefault(identity(entrant, program), entrant)
        same_words = [
            other
            for other in entrants
            if (other.arm.overrides, other.arm.own_flags)
            == (entrant.arm.overrides, entrant.arm.own_flags)
        ]
        if original is not entrant and len(same_words) == 1:
            found[index] = original
    return found


class Stopped(Exception):
    def __init__(self, signal: int) -> None:
        self.code = 128 + signal


@dataclass(frozen=True, kw_only=True)
class Trial:
    format: int = TRIAL_FORMAT
    cause: str | None = None  # why it failed
    step_seconds: float | None = None
    timed_by: TimedBy = "steps"
    losses: list[float | None] = field(default_factory=list)
    tokens_per_step: int | None = None
    compile_seconds: float | None = None
    warmup_seconds: float | None = None
    peak_bytes: int | None = None
    wall_seconds: float = 0.0
    reused: bool = False  # whether it ran a program that an earlier trial compiled
    program: str | None = None  # the fingerprint of a workload's step
    modules: dict[str, str | None] = field(default_factory=dict)  # the user's, with their stamps
    rounding_error: float | None = 0.0  # rewrites.json's worst_error; None: it was not measured
    # Of a script, as in `scrape.Printed`:
    form: str = ""
    misread: float = 0.0  # how far off the logarithm of `step_seconds` may be
    loss_steps: list[str] = field(default_factory=list)
    loss_rounding: float = 0.0

    @property
    def curve(self) -> Curve:
        return Curve(self.losses, self.loss_steps, self.loss_rounding)


def _of_script(entrant: Entrant, outcome: Outcome, folder: Path) -> Trial:
    placement, bench = entrant.job.placement, entrant.job.config.bench
    own = range(placement.first_rank, placement.first_rank + len(placement.devices))
    told = [asdict(scrape.scrape(folder / f"rank-{rank}.log", bench)) for rank in own]
    everyone = entrant.site.peers.exchange(told)
    ranks = [scrape.Printed(**rank) for launcher in everyone for rank in launcher]

    def worth(rank: scrape.Printed) -> tuple[bool, bool]:
        """The first rank with losses speaks for all, unless another's are not finite."""
        return any(loss is None or not math.isfinite(loss) for loss in rank.losses), bool(
            rank.losses
        )

    speaker = max(ranks, key=worth)
    trial = Trial(
        step_seconds=outcome.seconds,
        timed_by="wall",
        losses=list(speaker.losses),
        loss_steps=speaker.loss_steps,
        loss_rounding=speaker.loss_rounding,
    )
    timed = [rank for rank in ranks if rank.seconds]
    if not timed:
        return trial
    skip = min(1 + bench.warmup, min(len(rank.seconds) for rank in timed) // 2)
    seconds = statistics.trial_seconds([rank.seconds[skip:] for rank in timed])
    if not seconds:
        return trial
    error = max(mean(rank.time_errors[skip:] or [0.0]) for rank in timed)
    return replace(
        trial,
        step_seconds=seconds,
        timed_by="printed",
        form=timed[0].form,
        misread=-math.log1p(-error),
        warmup_seconds=None if timed[0].time_errors else max(sum(r.seconds[:skip]) for r in timed),
    )


def _of_workload(outcome: Outcome) -> Trial:
    if not all("result" in said for said in outcome.reports.values()):
        return Trial(cause="a rank exited before its last step")
    results = [said["result"] for said in outcome.reports.values()]
    ready = [said["ready"] for said in outcome.reports.values()]
    return Trial(
        step_seconds=statistics.trial_seconds([result["seconds"] for result in results]),
        losses=results[0]["losses"],
        tokens_per_step=ready[0]["tokens_per_step"],
        compile_seconds=max(each["compile_seconds"] for each in ready),
        warmup_seconds=max(result["warmup_seconds"] for result in results),
        peak_bytes=max(result["peak_bytes"] for result in results),
        reused=ready[0].get("reused", False),
    )


def stamp(name: str) -> str | None:
    """What changes when a file does. None if there is no such file."""
    try:
        if not os.path.isfile(name):
            return None
        status = os.stat(name)
        if status.st_size > _MOST_READ_BYTES:
            return f"{status.st_size} {status.st_mtime_ns}"
        return hashlib.sha256(Path(name).read_bytes()).hexdigest()
    except OSError:
        return None


def _holds_files(folder: Path) -> bool:
    return folder.is_dir() and any(folder.iterdir())


def _run(entrant: Entrant, folder: Path, programs: Path | None) -> Trial:
    cached = programs is not None and _holds_files(programs)
    if programs:
        programs.mkdir(parents=True, exist_ok=True)
        entrant = with_programs(entrant, programs)
    site, job = entrant.site, entrant.job
    if site.leads:
        shutil.rmtree(folder, ignore_errors=True)  # the logs of a trial that was cut short
    site.peers.exchange(None)
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(len(job.placement.devices)):
        (folder / f"rank-{job.placement.first_rank + index}.log").unlink(missing_ok=True)
    limit = job.config.bench.timeout_seconds
    outcome = launch(site, job, TRIAL, folder, echo=False, limit_seconds=limit)
    if outcome.stopped_by:
        raise Stopped(outcome.stopped_by)
    if failed := outcome.failure:
        remedy = failure.remedy(failed, bool(job.script) and job.placement.processes > 1)
        trial = Trial(cause="; ".join(filter(None, [f"{failed.line} (logs: {folder})", remedy])))
    elif job.script:
        trial = replace(_of_script(entrant, outcome, folder), reused=cached)
    else:
        trial = _of_workload(outcome)

    if rewrites := outcome.reports.get(0, {}).get("rewrites"):
        trial = replace(trial, rounding_error=rewrites["record"]["worst_error"])
        if site.leads:
            paths.write_json(folder / record.FILE, rewrites["record"])
    program = None
    if site.leads and programs and not cached and (programs / paths.STEP_TEXT).exists():
        program = hlo.fingerprint((programs / paths.STEP_TEXT).read_text())
    imported = outcome.reports.get(0, {}).get("done", {}).get("modules", [])
    return replace(
        trial,
        wall_seconds=outcome.seconds,
        program=site.peers.first(program),
        modules={name: stamp(name) for name in imported},
    )


def schedule_of(entrants: Sequence[Entrant]) -> Schedule:
    job = entrants[0].job
    autotuned = job.platform == "gpu" and any(entrant.reuses for entrant in entrants)
    return Schedule(job.config.bench, len(entrants) - 1, autotuned)


class Rounds:
    """In a round, each arm still in the race has one trial, in an order shuffled anew."""

    def __init__(
        self, entrants: Sequence[Entrant], folder: Path, schedule: Schedule | None = None
    ) -> None:
        self.entrants, self.folder, self.site = entrants, folder, entrants[0].site
        self.schedule = schedule or schedule_of(entrants)
        self.trials: list[list[Trial]] = [[] for _ in entrants]
        self.number = 0
        self.replayed_seconds = 0.0  # what the trials of an interrupted run took

    def failed(self, index: int) -> bool:
        return any(trial.cause for trial in self.trials[index])

    def trial_wall_seconds(self) -> float:
        walls = [t.wall_seconds for trials in self.trials for t in trials if not t.cause]
        return mean(walls) if walls else 0.0

    def forecast(self, index: int, rounds: int) -> float:
        """The seconds of an arm's next trials, by its own so far, or else by the other arms'."""
        own = self.trials[index]
        known = own or [trial for trials in self.trials for trial in trials if not trial.cause]
        compiled = [trial for trial in known if not trial.reused]
        if not compiled:
            return rounds * self.trial_wall_seconds()
        fresh = again = mean(trial.wall_seconds for trial in compiled)
        if reused := [trial.wall_seconds for trial in known if trial.reused]:
            again = mean(reused)
        elif self.entrants[index].reuses:
            again -= mean(trial.compile_seconds or 0.0 for trial in compiled)
        compiles = [self.schedule.compile_of(done) for done in range(len(own) + rounds)]
        new = len(set(compiles) - set(compiles[: len(own)]))
        return new * fresh + (rounds - new) * again

    def order(self, indices: Sequence[int]) -> list[int]:
        """Starts a round. All launchers get the same order."""
        self.number += 1
        return self.site.peers.first(random.sample(indices, len(indices)))

    def _stored(self, path: Path) -> dict[str, Any] | None:
        stored = json.loads(path.read_text()) if self.site.leads and path.exists() else None
        if stored and stored["format"] != TRIAL_FORMAT:
            raise UsageError(f"{path} has format {stored['format']}", remedy=UPGRADE)
        return self.site.peers.first(stored)

    def _programs(self, index: int) -> Path | None:
        """The folder of the compile whose turn it is. None compiles afresh, and keeps nothing."""
        entrant, own = self.entrants[index], self.trials[index]
        if not entrant.reuses:
            return None
        compiles = self.folder / "programs" / f"arm-{index}"
        if entrant.job.script and own:
            if own[0].timed_by == "wall":  # which includes the compile, so every trial needs one
                return None
            # A script that left our cache empty may use its own, with one program for all trials.
            if not _holds_files(compiles / "compile-0"):
                return None
        return compiles / f"compile-{self.schedule.compile_of(len(own))}"

    def discard_programs(self) -> None:
        """They are large, and of no use once every launcher has run its last trial."""
        self.site.peers.exchange(None)
        shutil.rmtree(self.folder / "programs", ignore_errors=True)

    def run(self, index: int, trials_left: int | None = None) -> None:
        folder = self.folder / f"arm-{index}-round-{self.number}"
        if stored := self._stored(folder / "trial.json"):
            trial = Trial(**stored)
            self.replayed_seconds += trial.wall_seconds
        else:
            trial = _run(self.entrants[index], folder, self._programs(index))
        self.trials[index].append(trial)
        if not self.site.leads:
            return
        if not stored:
            paths.write_json(folder / "trial.json", asdict(trial))
        line = f"round {self.number}  {self.entrants[index].arm.name}  "
        line += f"failed: {trial.cause}" if trial.cause else units.seconds(trial.step_seconds)
        if stored:
            line += "  (from the interrupted run)"
        elif trials_left:
            line += f"  ({trials_left} to go)"
        say(line)
