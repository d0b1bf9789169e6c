"""An arm, settled into the job that its trials run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from jaxrig.bench import scrape
from jaxrig.config.arms import Arm
from jaxrig.errors import warn
from jaxrig.flags.check import Setting
from jaxrig.job.prepare import CACHE_SWITCH, CACHE_VARIABLE, Job, prepare
from jaxrig.job.site import Site
from jaxrig.paths import PROGRAMS_VARIABLE
from jaxrig.plan import planner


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
    if not job.script:
        return job.config.launch.compile_cache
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
