"""What is in a `checkpoint.dir`, and which of it is jaxrig's. Needs no JAX.

    jaxrig.json     the format version, the run's id, and the model that the checkpoints belong to
    100/            step 100, as Orbax writes it: state/ and data/
    100.damaged/    a step that did not load, set aside
    jaxrig.source/  the config and tokenizer that the model came with, for `jaxrig export`;
                    a later run that has other ones keeps them in a folder inside
    .jaxrig.lock    locked by the rank that writes here
    .jaxrig.steps   locked while an export reads a step, and while steps are removed

Users keep their own things here too, so nothing counts as a step by its name alone.
"""

import contextlib
import hashlib
import os
import re
import shutil
from pathlib import Path
from typing import Any

from filelock import BaseFileLock

from jaxrig import migrations
from jaxrig.config.schema import Config
from jaxrig.config.sizing import Sizing
from jaxrig.migrations import SOURCE, Step
from jaxrig.util import folders, paths
from jaxrig.util.errors import UsageError
from jaxrig.util.versions import UPGRADE

CHECKPOINT_FORMAT = 1
MANIFEST = "jaxrig.json"
STATE, DATA = "state", "data"  # the two items of a step

_ID_BYTES = 16
_STEPS_LOCK = ".jaxrig.steps"
_LOCK_PATIENCE_SECONDS = 3  # the ranks of a killed job take a moment to go
_OTHER_NAME = "-jaxrig"  # follows a step's number where the user has a folder of that name
_STEP = re.compile(rf"([1-9][0-9]*)(?:{_OTHER_NAME})?")
_UNFINISHED = re.compile(rf"{_STEP.pattern}\.orbax-checkpoint-tmp(?:-[0-9]+)?")
_APART = re.compile(r"[0-9a-f]{16}/|\.")  # in the source: a later run's files, and hidden ones
_STEP_ENTRIES = ("_CHECKPOINT_METADATA", "commit_success.txt", STATE, DATA)
_STATE_MARKS = ("_METADATA", "manifest.ocdbt")
_ANOTHER_FOLDER = "set checkpoint.dir to another folder, or run the model that wrote it"


def _is_step(path: Path) -> bool:
    """Any two of Orbax's files will do, so that a damaged step is still known for one."""
    marks = [path / STATE / name for name in _STATE_MARKS]
    marks += [path / "_CHECKPOINT_METADATA", path / DATA / "metadata"]
    return sum(map(os.path.exists, marks)) >= 2


def steps(folder: Path) -> dict[int, Path]:
    """The saved steps, oldest first."""
    found = {}
    for path in folder.iterdir():
        if (name := _STEP.fullmatch(path.name)) and _is_step(path):
            found[int(name[1])] = path
    return dict(sorted(found.items()))


def record_of(step: Path) -> dict[str, Any]:
    """What was saved beside the state; {} if that is damaged."""
    return folders.read_record(step / DATA / "metadata")


def newest(config: Config) -> Step | None:
    """The step that a run would resume from."""
    folder = Path(config.checkpoint.dir or "").expanduser()
    if config.checkpoint.dir is None or not folder.is_dir():
        return None
    for number, path in reversed(steps(folder).items()):
        if record := record_of(path):
            return migrations.step(number, record)
    return None


def _files_in(folder: Path) -> dict[str, Path]:
    """By their paths within it, without those of later runs."""
    found = {str(path.relative_to(folder)): path for path in sorted(folder.rglob("[!.]*"))}
    return {name: path for name, path in found.items() if path.is_file() and not _APART.match(name)}


def source_of(folder: Path, step: Step) -> dict[str, Path]:
    """The files that the step was trained with."""
    return _files_in(folder / step.source) if step.source else {}


def keep_source(folder: Path, files: dict[str, bytes]) -> str | None:
    """Those of the earlier steps stay as they are. Returns the place, for a step's record."""
    place = SOURCE
    if not steps(folder):
        shutil.rmtree(folder / SOURCE, ignore_errors=True)  # of a run whose save never finished
    elif files != {name: path.read_bytes() for name, path in _files_in(folder / SOURCE).items()}:
        place += f"/{hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()[:16]}"
    for name, content in files.items():
        (folder / place / name).parent.mkdir(parents=True, exist_ok=True)
        paths.write_bytes(folder / place / name, content)
    return place if files else None


def keeping_steps(folder: Path) -> contextlib.AbstractContextManager[None]:
    """No job removes a step meanwhile."""
    if not os.access(folder, os.W_OK):
        return contextlib.nullcontext()
    return folders.only_one(folder / _STEPS_LOCK, "exporting or removing these steps")


def refuse_unreadable(folder: Path, step: Path | None = None) -> None:
    """What this host cannot open may be whole. A closed step would not even be seen as one."""

    def fail(error: OSError) -> None:
        raise error

    try:
        for path in folder.iterdir():
            if _STEP.fullmatch(path.name) and path.is_dir():
                os.listdir(path)
        for inner, _, names in os.walk(step, onerror=fail) if step else ():
            for name in names:
                with open(os.path.join(inner, name), "rb") as file:
                    file.read(1)
    except FileNotFoundError:
        pass
    except OSError as error:
        raise UsageError(
            f"cannot read {error.filename or step}: {error.strerror}",
            remedy=f"make it readable for user {os.getuid()}, or run this as the folder's owner",
        ) from None


def name_for(folder: Path, step: int) -> str:
    return f"{step}{_OTHER_NAME}" if os.path.lexists(folder / str(step)) else str(step)


def _remove(step: Path) -> None:
    for name in _STEP_ENTRIES:
        if (step / name).is_dir():
            shutil.rmtree(step / name, ignore_errors=True)
        else:
            (step / name).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        step.rmdir()


def prune(folder: Path, keep: int) -> None:
    """Remove the oldest steps. What a user has put into one stays, and so does a linked one.

    During an export they all stay, until the next save.
    """
    old = [path for path in steps(folder).values() if not path.is_symlink()][:-keep]
    lock = folders.take_lock(folder / _STEPS_LOCK) if old else None
    if lock is None:
        return
    try:
        for path in old:
            _remove(path)
    finally:
        lock.release()


def remove_unfinished(folder: Path) -> None:
    """What a crash during a save left. Call it only under the lock."""
    for path in folder.iterdir():
        if _UNFINISHED.fullmatch(path.name):
            shutil.rmtree(path, ignore_errors=True)


def set_aside(step: Path) -> Path:
    return step.rename(paths.unused(step.with_name(f"{step.name}.damaged")))


def claim(folder: Path) -> BaseFileLock:
    """The rank that writes keeps the lock. A launcher lets go of it at once."""
    lock = folders.take_lock(folder / folders.LOCK, _LOCK_PATIENCE_SECONDS)
    if lock is None:
        raise UsageError(
            f"another job is saving to {folder}",
            remedy="stop that job, or set checkpoint.dir to another folder",
        )
    return lock


def check_unlocked(folder: Path) -> None:
    if (folder / folders.LOCK).exists():
        claim(folder).release()


def identity(config: Config, sizing: Sizing) -> dict[str, Any]:
    """What a checkpoint belongs to."""
    return {"workload._target_": config.workload["_target_"]} | sizing.describe(config).identity


def read_identity(folder: Path) -> dict[str, Any]:
    """What the folder's checkpoints belong to."""
    manifest = folders.read_record(folder / MANIFEST, "format", "identity")
    if not manifest:
        raise UsageError(
            f"{folder} holds checkpoints without a readable {MANIFEST}", remedy=_ANOTHER_FOLDER
        )
    found = manifest["format"]
    if found != CHECKPOINT_FORMAT:
        raise UsageError(
            f"{folder} has checkpoint format {found}, and this jaxrig reads {CHECKPOINT_FORMAT}",
            remedy=UPGRADE,
        )
    return manifest["identity"]


def run_id(folder: Path) -> str:
    """Of the run that saved the folder's steps. It stays through a resume and a move."""
    last = list(steps(folder).values())[-1]
    marks = [folders.read_record(last / "_CHECKPOINT_METADATA"), record_of(last)]
    return migrations.run_id(folders.read_record(folder / MANIFEST), marks)


def write_identity(folder: Path, identity: dict[str, Any]) -> None:
    """A folder with no step begins a new run."""
    run = run_id(folder) if steps(folder) else os.urandom(_ID_BYTES).hex()
    manifest = {"format": CHECKPOINT_FORMAT, "run": run, "identity": identity}
    paths.write_json(folder / MANIFEST, manifest)


def check_manifest(folder: Path, ours: dict[str, Any]) -> None:
    """Refuse a folder whose checkpoints differ from `ours` in anything that both state."""
    if not steps(folder):
        return
    theirs = read_identity(folder)
    for key, here in ours.items():
        there = theirs.get(key, here)
        if there == here:
            continue
        if isinstance(here, dict) and isinstance(there, dict):
            key = next(name for name in here | there if here.get(name) != there.get(name))
            there, here = there.get(key), here.get(key)
        raise UsageError(
            f"{folder} holds checkpoints of a different model: {key} is {there} there, "
            f"and {here} here",
            remedy=_ANOTHER_FOLDER,
        )
