"""`jaxrig run -m`: one run for each combination of the sweeps, one after another."""

import hashlib
import os
import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from jaxrig.commands import run
from jaxrig.commands.invocation import Invocation
from jaxrig.config.overrides import Override, Overrides, grid, merged, swept
from jaxrig.job.prepare import prepare
from jaxrig.job.site import survey
from jaxrig.util import folders
from jaxrig.util.errors import UsageError, say, tell, warn

_LONGEST_FOLDER = 80
_STOPPED = {128 + number for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}


@dataclass(frozen=True)
class Run:
    name: str
    overrides: Overrides


def _folders(names: Sequence[str]) -> list[str]:
    """By values and not by position, so that an edited sweep resumes no other run's checkpoint."""
    found = []
    for index, name in enumerate(names):
        exact = name.replace(" ", ",")
        folder = re.sub(r"[^\w=,.+-]", "_", exact, flags=re.ASCII)[:_LONGEST_FOLDER]
        if folder != exact:
            folder += f"-{hashlib.sha256(os.fsencode(name)).hexdigest()[:8]}"
        if repeats := names[:index].count(name):
            folder += f"@{repeats + 1}"
        found.append(folder)
    return found


def runs(invocation: Invocation) -> list[Run]:
    """Bad settings in any of them are refused here, before the first one starts."""
    sweeps = {override.key for override in swept(invocation.overrides)}
    combinations = grid(invocation.overrides)
    names = [
        " ".join(f"{o.key}={o.text}" for o in overrides if o.key in sweeps)
        for overrides in combinations
    ]
    configs = [prepare(survey(each), each, invocation.script).config for each in combinations]
    for key, places in (
        ("run_dir", [config.run_dir for config in configs]),
        ("checkpoint.dir", [config.checkpoint.dir for config in configs]),
    ):
        real = [os.path.realpath(os.path.expanduser(place)) for place in places if place]
        if len(set(real)) == len(real):  # each has its own already
            continue
        for index, (place, folder) in enumerate(zip(places, _folders(names), strict=True)):
            if place:
                own = Override(key, os.path.join(place, folder))
                combinations[index] = merged(combinations[index], [own])
    return [Run(name, overrides) for name, overrides in zip(names, combinations, strict=True)]


def _refuse_busy_folders(planned: Sequence[Run]) -> None:
    """The same sweep, started twice, would otherwise take turns in each other's folders."""
    for each in planned:
        site = survey(each.overrides)
        if site.cluster.index or not site.config.run_dir:
            continue
        folder = Path(site.config.run_dir).expanduser()
        if (folder / folders.RUN_LOCK).exists():
            folders.claim_run_dir(folder)
            folders.release_run_dirs()


def main(invocation: Invocation) -> int:
    if not swept(invocation.overrides):
        warn("-m has nothing to sweep: write key=a,b, or choice(a,b) under env. and xla.flags.")
        return run.main(invocation)
    planned, failed = runs(invocation), []
    _refuse_busy_folders(planned)
    for number, each in enumerate(planned, 1):
        tell(f"run {number} of {len(planned)}: {each.name}")
        try:
            code = run.main(replace(invocation, overrides=each.overrides))
        except UsageError as error:
            say(f"error: {error}")
            code = 2
        folders.release_run_dirs()
        if code in _STOPPED:
            return code
        if code:
            failed.append((each.name, code))
    for name, code in failed:
        say(f"failed with exit code {code}: {name}")
    return failed[0][1] if failed else 0
