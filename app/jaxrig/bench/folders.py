"""The folder of a bench, and whether the trials in it still speak for today's command."""

import hashlib
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from jaxrig.bench.trials import Entrant, stamp
from jaxrig.config import secrets
from jaxrig.job import record
from jaxrig.job.site import Site
from jaxrig.launch.launcher import shared_run_dir
from jaxrig.util import paths
from jaxrig.util.errors import UsageError
from jaxrig.util.folders import LOCK, read_record, refuse_foreign, take_lock
from jaxrig.util.versions import versions

SETUP_FORMAT = 1
_CODE = (".py", ".so", ".yaml", ".yml", ".toml", ".gin", ".json", ".cfg", ".ini")
_NOT_CODE = ("outputs", "__pycache__", "node_modules", "site-packages", "wandb")
_MOST_FILES = 50_000  # to look through; past them, nothing is resumed
# What a new terminal, container or allocation changes.
_PASSING_VARIABLES = (
    *("_", "SHLVL", "PWD", "OLDPWD", "HOSTNAME", "TMPDIR", "COLUMNS", "LINES", "LS_COLORS"),
    *("TERM", "COLORTERM", "TMUX", "STY", "WINDOW", "DISPLAY", "SSH_", "XDG_", "DBUS_", "GPG_"),
    *("VSCODE_", "MAKE", "MFLAGS", "SLURM", "SRUN_", "OMPI_", "PMI", "KUBERNETES_", "PYTEST_"),
)
_held: list[object] = []  # locks, until this process ends


def _files_under(root: str, results: str | None) -> Iterator[str]:
    for folder, children, names in os.walk(root):
        holds_no_code = "pyvenv.cfg" in names or "setup.json" in names or folder == results
        if holds_no_code and folder != root:
            children.clear()
            continue
        children[:] = [name for name in children if name[0] != "." and name not in _NOT_CODE]
        yield from (os.path.join(folder, name) for name in names)


def _code(entrant: Entrant) -> dict[str, str | None]:
    """The files that a trial may read: those near the user's code, and those that are named."""
    script, config = entrant.job.script, entrant.job.config
    named = [*script, *(word.partition("=")[2] for word in script), config.data.path or ""]
    stamps = {name: stamp(name) for name in named}
    if not script and config.workload["_target_"].startswith("jaxrig."):  # none of the user's
        return stamps
    roots = {os.getcwd(), *entrant.site.environ.get("PYTHONPATH", "").split(os.pathsep)} - {""}
    if script and os.path.exists(script[0]):
        roots.add(os.path.dirname(os.path.realpath(script[0])))
    results = config.run_dir and os.path.abspath(os.path.expanduser(config.run_dir))
    ours = ("setup.json", "bench.json", "trial.json")
    for root in roots:
        for count, name in enumerate(_files_under(os.path.abspath(root), results)):
            if count > _MOST_FILES:
                return {"too many files to tell": os.urandom(8).hex()}
            if name.endswith(_CODE) and os.path.basename(name) not in ours:
                stamps[name] = stamp(name)
    return stamps


def _installed() -> list[str]:
    """The names of the packages' records hold their versions."""
    records = (record for entry in sys.path for record in Path(entry).glob("*.dist-info"))
    return sorted(record.name for record in records)


def _signature(entrants: Sequence[Entrant]) -> str:
    """Trials are reused only for the same arms, code, variables and machine."""
    first = entrants[0]
    arms = [
        [
            each.arm.name,
            replace(each.job.config, run_dir=None).settings(),
            secrets.revealed(each.job.environment.values()),  # a wrong token's failures must go
        ]
        for each in entrants
    ]
    variables = {
        name: value
        for name, value in first.site.environ.items()
        if not name.startswith(_PASSING_VARIABLES)
    }
    machine = record.hardware(first.site, first.job) | {"hostname": None}  # new in each container
    facts = [arms, first.job.script, _code(first), variables, machine, versions(), _installed()]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def _still_holds(folder: Path, signature: str) -> bool:
    """A script may import from anywhere, so each trial has also noted what it did import."""
    if read_record(folder / "setup.json").get("signature") != signature:
        return False
    trials = map(read_record, folder.glob("trials/*/trial.json"))
    imported = {item for trial in trials for item in trial.get("modules", {}).items()}
    return all(stamp(name) == then for name, then in imported)


def _lock(folder: Path) -> bool:
    _held.append(take_lock(folder / LOCK))
    return _held[-1] is not None


def refuse_others(folder: Path, result: str, written: Iterable[str]) -> None:
    """Unless jaxrig's own `result` is there, files that match `written` are the user's."""
    if not read_record(folder / result, "format").keys() & {"versions", "signature"}:
        refuse_foreign(
            (path for each in (result, *written) for path in folder.glob(each)), "run_dir"
        )


def _unfinished(kind: str, signature: str) -> str | None:
    for folder in sorted(Path("outputs").glob(f"{kind}-*"), reverse=True):
        finished = (folder / f"{kind}.json").exists()
        if not finished and _still_holds(folder, signature) and _lock(folder):
            return str(folder)
    return None


def open_folder(site: Site, kind: str, entrants: Sequence[Entrant]) -> Path:
    """The folder of an unfinished comparison of the same arms, or else a new one."""
    signature, resumed = _signature(entrants) if site.leads else "", None
    if site.leads and site.config.run_dir is None:
        resumed = _unfinished(kind, signature)
    if resumed := site.peers.first(resumed):
        return paths.writable_dir(resumed, "run_dir")
    folder = shared_run_dir(site, kind)
    if not site.leads:
        return folder
    refuse_others(folder, "setup.json", ["trials", f"{kind}.json", f"{kind}.csv", f"{kind}.html"])
    used = (folder / "setup.json").exists()
    if (used and not _still_holds(folder, signature)) or not _lock(folder):
        raise UsageError(
            f"{folder} holds a {kind} of other arms, code or hardware, or one still running",
            remedy="set run_dir to another folder",
        )
    paths.write_json(folder / "setup.json", {"format": SETUP_FORMAT, "signature": signature})
    return folder
