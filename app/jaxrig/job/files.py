"""Keep a command's files from overwriting a user's own in the same folder.

`run_dir=.` is a natural thing to type, and config.yaml a natural name for a file of one's own. A
script may also write into JAXRIG_RUN_DIR. So each file is judged by its content, each time.
"""

import json
import os
import re
from pathlib import Path

import yaml

from jaxrig.util import paths
from jaxrig.util.errors import warn
from jaxrig.util.folders import read_record, refuse_foreign

# The keys that every version of jaxrig has written to each file.
_OUR_KEYS = {
    "config.yaml": {"gpu", "xla", "nccl", "launch", "run_dir"},
    "environment.json": {"env", "origins", "hardware"},
    "versions.json": {"python", "jaxlib"},
    "summary.json": {"format", "status", "wall_seconds", "restarts"},
    "rewrites.json": {"format", "summary", "changed", "left"},
    "metrics.jsonl": {"step", "loss", "seconds"},
    "metrics.replaced.jsonl": {"step", "loss", "seconds"},
}
_RANK_FILE = re.compile(r"rank-\d+\.(log|flags\.json)")
_LARGEST_BYTES = 2**22
# The same for the files that do not give way to a user's, by how their names end.
_RESULT_KEYS = {
    "plan.json": ("format", "estimated", "versions", "arms"),
    "setup.json": ("format", "signature"),
    "bench.json": ("format", "versions", "arms", "winner"),
    "tune.json": ("format", "versions", "arms", "method"),
    "ceilings.json": ("format", "versions", "matmuls"),
    "explain.json": ("format", "shares", "advice"),
    ".flags.json": ("XLA_FLAGS", "origins"),
}
# What the other results have near their start.
_RESULT_MARKS = {
    ".html": b"<title>jaxrig ",
    ".csv": b",interval_low,interval_high,XLA_FLAGS,measured_on",
    ".hlo": b"HloModule ",
}
_START_BYTES = 1024
_ARM_FILE = re.compile(r"arm-\d+\.(hlo|log)")
_PLANNED_HERE = ".jaxrig.arms"  # an interrupted plan leaves arms' files, and no plan.json


def _is_ours(path: Path, name: str) -> bool:
    if name == "config.yaml" and not find(path.parent, "environment.json"):
        return False  # a user's copy of some run's config
    try:
        with path.open("rb") as file:
            text = file.readline(_LARGEST_BYTES) if "jsonl" in name else file.read(_LARGEST_BYTES)
        if "jsonl" in name and not text.endswith(b"\n") and text[:7] == b'{"step"'[: len(text)]:
            return True  # empty, or cut short by a crash
        content = yaml.safe_load(text) if name.endswith(".yaml") else json.loads(text)
    except (OSError, ValueError, RecursionError, yaml.YAMLError):
        return False
    return isinstance(content, dict) and _OUR_KEYS[name] <= content.keys()


def _candidates(folder: Path, name: str) -> tuple[Path, Path]:
    return folder / name, folder / f"jaxrig-{name}"


def find(folder: Path, name: str) -> Path | None:
    """jaxrig's file of that name, if it has written one."""
    ours = (path for path in _candidates(folder, name) if path.is_file() and _is_ours(path, name))
    return next(ours, None)


def path_for(folder: Path, name: str) -> Path:
    """Where to write jaxrig's file: under its name, or beside a user's that has the name."""
    usual, beside = _candidates(folder, name)
    if not usual.exists() or (usual.is_file() and _is_ours(usual, name)):
        return usual
    warn(f"{usual} is not jaxrig's, and stays as it is; see {beside.name}")
    return beside


def _is_result(path: Path) -> bool:
    for ending, keys in _RESULT_KEYS.items():
        if path.name.endswith(ending):
            return bool(read_record(path, *keys))
    try:
        with path.open("rb") as file:
            return _RESULT_MARKS[path.suffix] in file.read(_START_BYTES)
    except OSError:
        return False


def foreign_results(folder: Path, *names: str) -> list[Path]:
    """The user's files, among those that a command would write under these names."""
    present = [folder / name for name in names if os.path.lexists(folder / name)]
    return [path for path in present if not _is_result(path)]


def check_results(folder: Path, *names: str) -> None:
    refuse_foreign(foreign_results(folder, *names), "run_dir")


def claim_for_arms(folder: Path, *names: str) -> None:
    """Like `check_results`, for a command that also writes each arm's program and log."""
    check_results(folder, *names)
    arms = [path for path in folder.glob("arm-*") if _ARM_FILE.fullmatch(path.name)]
    finished = _is_result(folder / "plan.json") or _is_result(folder / "tune.json")
    if not finished and not (folder / _PLANNED_HERE).exists():
        refuse_foreign(arms, "run_dir")
    check_results(folder, *(path.name for path in arms if path.suffix == ".hlo"))
    (folder / _PLANNED_HERE).touch()


def check(folder: Path, trains: bool) -> None:
    """Refuse a folder with a user's file under a name that cannot give way."""
    foreign = []
    if not find(folder, "environment.json"):  # no run has been here, so no log is ours
        ranks = (path for path in folder.glob("rank-*") if _RANK_FILE.fullmatch(path.name))
        foreign += [path for path in ranks if path.is_file() and path.stat().st_size]
        foreign += folder.glob(f"profile/{paths.STEP_TEXT}")
    flags = [path.name for path in folder.glob("rank-*.json") if _RANK_FILE.fullmatch(path.name)]
    foreign += foreign_results(folder, *flags, f"profile/{paths.STEP_TEXT}")
    if trains:
        foreign += [path for path in folder.glob("tensorboard") if not path.is_dir()]
        metrics = (folder / name for name in _OUR_KEYS if name.startswith("metrics"))
        foreign += [path for path in metrics if path.exists() and not _is_ours(path, path.name)]
    refuse_foreign(foreign, "run_dir")
