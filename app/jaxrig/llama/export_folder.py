"""What is in an `export.dir`, and which of it a new export may replace.

An export may be the only copy of a model, since its run prunes old steps. So its record names the
run and the kind, and has a digest of each file. Only a file that still has that digest, and only
for the same run and kind, is replaced.

Earlier releases recorded just the step and the names. Such an export is known by making it again:
see `_same_content`.
"""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxrig.llama import config_json, peft
from jaxrig.llama.pretrained import INDEX, digest_of
from jaxrig.train import checkpoint_folder
from jaxrig.util import folders, paths
from jaxrig.util.errors import UsageError
from jaxrig.util.folders import read_record, refuse_foreign
from jaxrig.util.versions import UPGRADE

EXPORT_FORMAT = 1
RECORD = "jaxrig-export.json"
MODEL, ADAPTER = "model", "adapter"  # the kinds
_LOCK = ".jaxrig.export"
_UNFINISHED = ".jaxrig-export"  # opens the names of what an export has not yet moved in
# Transformers would load one of these in place of the export, or on top of it.
_MODEL_FILES = ("model*.safetensors", INDEX, config_json.CONFIG, peft.CONFIG, peft.WEIGHTS)
_ANOTHER_FOLDER = "set export.dir to a new folder, or delete this one if you no longer need it"

# Writes a step into a folder, like the export that is there. Returns the step's source files.
Remake = Callable[[int, Path], dict[str, Path]]


@contextlib.contextmanager
def claimed(out: Path) -> Iterator[None]:
    """For one export at a time. The lock's file goes too, since the folder may be published."""
    lock = folders.take_lock(out / _LOCK)
    if lock is None:
        raise UsageError(
            f"another export is writing to {out}",
            remedy="wait for it, or set export.dir to another folder",
        )
    try:
        yield
    finally:
        (out / _LOCK).unlink(missing_ok=True)
        lock.release()


@contextlib.contextmanager
def scratch(out: Path) -> Iterator[Path]:
    """A folder on the same disk. Those that a killed export left are removed."""
    for path in out.glob(f"{_UNFINISHED}*"):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    with tempfile.TemporaryDirectory(dir=out, prefix=f"{_UNFINISHED}-") as name:
        yield Path(name)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def files_in(folder: Path) -> dict[str, Path]:
    """By the paths within it. An export has one level of folders, and no link is followed."""
    found: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        if path.is_dir() and not path.is_symlink():
            found |= {f"{path.name}/{inner.name}": inner for inner in sorted(path.glob("*"))}
        else:
            found[path.name] = path
    return found


def _same_content(found: Path, remade: Path, source: Path | None) -> bool:
    """Whether an earlier release's file holds nothing but what its step gives.

    The releases differ in which JSON keys they add to the source's file, so each value counts as
    theirs if the source or the new export has it.
    """
    originals = [path for path in (remade, source) if path and path.exists()]
    if _digest(found) in map(_digest, originals):
        return True
    if found.suffix == ".safetensors" and remade.exists():
        with contextlib.suppress(UsageError):
            return digest_of([found]) == digest_of([remade])
    values = read_record(found)
    if not values or not originals:
        return False
    new, came_with = read_record(remade), {}
    if source:
        came_with = read_record(source)
    if (new.keys() & came_with.keys()) - values.keys():
        return False
    return all(
        value == came_with.get(key) or (key in new and value == new[key])
        for key, value in values.items()
    )


class Destination:
    """`export.dir`, under its lock. `checkpoints` is the folder of the run that is exported."""

    def __init__(self, out: Path, checkpoints: Path, kind: str) -> None:
        self.out, self.checkpoints, self.kind = out, checkpoints, kind
        self._run = checkpoint_folder.run_id(checkpoints)
        self._replaced: dict[str, str] = {}  # each file that may go, and its digest
        self._stamps: dict[str, Any] = {}

    def check(self, remake: Remake) -> None:
        """Refuse a folder in which anything would be lost."""
        record = read_record(self.out / RECORD, "format", "step", "files")
        if not record:
            refuse_foreign(self.out.glob("[!.]*"), "export.dir")
            return
        if record["format"] != EXPORT_FORMAT:
            raise UsageError(
                f"{self.out} has export format {record['format']}, and this jaxrig reads "
                f"{EXPORT_FORMAT}",
                remedy=f"{UPGRADE}, or set export.dir to a new folder",
            )
        present = {
            name: path for name, path in files_in(self.out).items() if name in record["files"]
        }
        models = {path for pattern in _MODEL_FILES for path in self.out.glob(pattern)}
        refuse_foreign(models.difference(present.values()), "export.dir")
        refuse_foreign([path for path in present.values() if not path.is_file()], "export.dir")
        if not present:
            return
        self._check_kind(record)
        self._stamps = {name: folders.stamps([path]) for name, path in present.items()}
        if "run" in record:
            self._check_run(record)
            self._replaced = {name: _digest(path) for name, path in present.items()}
            written = {*record.get("sha256", {}).items(), *record.get("replaces", {}).items()}
            self._refuse_changed([name for name, _ in self._replaced.items() - written])
        else:
            self._check_by_remaking(record["step"], present, remake)
            self._replaced = {name: _digest(path) for name, path in present.items()}

    def _check_kind(self, record: dict[str, Any]) -> None:
        theirs = ADAPTER if peft.WEIGHTS in record["files"] else MODEL
        if theirs != self.kind:
            raise UsageError(
                f"{self.out} holds an exported {theirs}, which the {self.kind} would replace",
                remedy=_ANOTHER_FOLDER,
            )

    def _check_run(self, record: dict[str, Any]) -> None:
        if record["run"] != self._run or self._is_of_a_copy(record):
            raise UsageError(
                f"{self.out} holds the export of another run",
                exported=f"step {record['step']} of what was then in {record.get('checkpoints')}",
                remedy=_ANOTHER_FOLDER,
            )

    def _is_of_a_copy(self, record: dict[str, Any]) -> bool:
        """A copied folder has its original's id, and each of the two may have trained on."""
        original = Path(record.get("checkpoints", self.checkpoints))
        if read_record(original / checkpoint_folder.MANIFEST).get("run") != self._run:
            return False
        if original.samefile(self.checkpoints):
            return False
        ours = checkpoint_folder.steps(self.checkpoints).get(record["step"])
        theirs = checkpoint_folder.steps(original).get(record["step"])
        if ours is None or theirs is None:
            return True
        return checkpoint_folder.record_of(ours) != checkpoint_folder.record_of(theirs)

    def _check_by_remaking(self, step: int, present: dict[str, Path], remake: Remake) -> None:
        if step not in checkpoint_folder.steps(self.checkpoints):
            raise UsageError(
                f"{self.out} holds an export of step {step} by an earlier jaxrig, and "
                f"{self.checkpoints} has no such step to show that it is this run's",
                remedy=_ANOTHER_FOLDER,
            )
        with scratch(self.out) as remade:
            source = remake(step, remade)
            for name, path in present.items():
                if not _same_content(path, remade / name, source.get(name)):
                    raise UsageError(
                        f"{path} is not what step {step} of {self.checkpoints} gives: it was "
                        "changed, or is another run's",
                        remedy=_ANOTHER_FOLDER,
                    )

    def _refuse_changed(self, names: list[str]) -> None:
        if names:
            raise UsageError(
                f"{self.out / min(names)} was changed after it was exported, and would be replaced",
                remedy="move it away, or set export.dir to a new folder",
            )

    def refuse_in_the_way(self, names: Iterable[str]) -> None:
        new = [self.out / name for name in names if name not in self._replaced]
        refuse_foreign([path for path in new if os.path.lexists(path)], "export.dir")
        inner = {path.parent for path in new} - {self.out}
        refuse_foreign(
            [path for path in inner if path.is_symlink() or path.is_file()], "export.dir"
        )

    def move_in(self, ready: Path, step: int) -> None:
        digests = {name: _digest(path) for name, path in files_in(ready).items()}
        self.refuse_in_the_way(digests)
        left = {name: self.out / name for name in self._replaced if (self.out / name).exists()}
        self._refuse_changed(  # while the export ran
            [name for name, path in left.items() if folders.stamps([path]) != self._stamps[name]]
        )
        record = {
            "format": EXPORT_FORMAT,
            "run": self._run,
            "checkpoints": str(self.checkpoints),
            "step": step,
            "files": list(digests),
            "sha256": digests,
        }
        # Should we be killed, the files of both exports are known to the next.
        both = {"files": sorted(digests | self._replaced), "replaces": self._replaced}
        paths.write_json(self.out / RECORD, record | both)
        for path in left.values():
            path.unlink()
            if not any(path.parent.iterdir()):  # never the export's own, which has its record
                path.parent.rmdir()
        for name in digests:
            (self.out / name).parent.mkdir(exist_ok=True)
            shutil.copymode(self.out / RECORD, ready / name)  # safetensors writes for the owner
            os.replace(ready / name, self.out / name)
        paths.write_json(self.out / RECORD, record)
