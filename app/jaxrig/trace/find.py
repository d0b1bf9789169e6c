"""From what the user names to the trace file of each rank.

JAX writes <folder>/plugins/profile/<time>/<host>.xplane.pb, and jaxrig gives each rank the folder
<run_dir>/profile/rank-N.
"""

import json
import re
from pathlib import Path

from jaxrig.job import files
from jaxrig.trace.reader import REMEDY
from jaxrig.util.errors import UsageError

_SUFFIX = ".xplane.pb"
_FOR_VIEWERS = ".trace.json.gz"
_MOST_LISTED = 3


def _rank_and_root(trace: Path) -> tuple[int | None, Path]:
    """The rank, where the path tells it, and the folder that holds all ranks' traces."""
    folder = trace.parent
    if folder.parent.parts[-2:] == ("plugins", "profile"):
        folder = folder.parents[2]
    if named := re.fullmatch(r"rank[-_]?(\d+)", folder.name):
        return int(named[1]), folder.parent
    return None, folder


def run_dir_of(trace: Path) -> Path | None:
    root = _rank_and_root(trace)[1]
    ours = root.name == "profile" and files.find(root.parent, "environment.json")
    return root.parent if ours else None


def _processes(run_dir: Path | None) -> int | None:
    summary = files.find(run_dir, "summary.json") if run_dir else None
    return json.loads(summary.read_bytes()).get("processes") if summary else None


def _in_folder(folder: Path) -> list[Path]:
    found = sorted(folder.glob(f"profile/rank-*/**/*{_SUFFIX}"))
    found = found or sorted(folder.rglob(f"*{_SUFFIX}"))
    if not found:
        raise UsageError(f"{folder} holds no trace", remedy=REMEDY)
    choices = sorted({_rank_and_root(trace)[1] for trace in found})
    if len(choices) == 1 and "plugins" not in found[0].parts:  # loose files need not be of one run
        choices = found if _rank_and_root(found[0])[0] is None else choices
    if len(choices) > 1:
        raise UsageError(
            f"{folder} holds the traces of {len(choices)} runs",
            remedy=f"name one, such as {' or '.join(map(str, choices[-_MOST_LISTED:]))}",
        )
    return found


def traces(path: Path) -> dict[int, Path]:
    """By rank. Of several traces in one place, the newest."""
    if path.is_file():
        beside = path.with_name(path.name.replace(_FOR_VIEWERS, _SUFFIX))
        return {_rank_and_root(path)[0] or 0: beside if beside.is_file() else path}
    if not path.is_dir():
        raise UsageError(f"there is no file or folder {path}", remedy=REMEDY)
    found = _in_folder(path)  # in order of time, which is in their folders' names
    ranks = {_rank_and_root(trace)[0]: trace for trace in found}
    if None in ranks:  # a file for each host
        return dict(enumerate(trace for trace in found if trace.parent == found[-1].parent))
    processes = _processes(run_dir_of(found[0]))  # an earlier run here may have had more
    known = {rank: trace for rank, trace in ranks.items() if rank is not None}
    current = {rank: trace for rank, trace in known.items() if not processes or rank < processes}
    return dict(sorted((current or known).items()))
