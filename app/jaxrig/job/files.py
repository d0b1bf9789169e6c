"""Keep a run's files from overwriting a user's own in the same folder.

`run_dir=.` is a natural thing to type, and config.yaml a natural name for a file of one's own. A
script may also write into JAXRIG_RUN_DIR. So each file is judged by its content, each time.
"""

import json
import re
from pathlib import Path

import yaml

from jaxrig.errors import warn
from jaxrig.folders import refuse_foreign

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


def check(folder: Path, trains: bool) -> None:
    """Refuse a folder with a user's file under a name that cannot give way."""
    foreign = []
    if not find(folder, "environment.json"):  # no run has been here, so no log is ours
        ranks = (path for path in folder.glob("rank-*") if _RANK_FILE.fullmatch(path.name))
        foreign += [path for path in ranks if path.is_file() and path.stat().st_size]
    if trains:
        metrics = (folder / name for name in _OUR_KEYS if name.startswith("metrics"))
        foreign += [path for path in metrics if path.exists() and not _is_ours(path, path.name)]
    refuse_foreign(foreign, "run_dir")
