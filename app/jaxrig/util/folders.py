"""Folders that jaxrig shares with its user and with other jobs: whose a file is, and locks."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from jaxrig.util.errors import UsageError, say, warn

LOCK = ".jaxrig.lock"
RUN_LOCK = ".jaxrig.run"  # not LOCK, since a rank takes that one where run_dir is checkpoint.dir
_claimed: dict[Path, BaseFileLock] = {}


def read_record(path: Path, *keys: str) -> dict[str, Any]:
    """A JSON file is jaxrig's if it has the keys that jaxrig writes there. Another reads as {}."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) and record.keys() >= set(keys) else {}


def stamps(paths: Iterable[Path]) -> list[tuple[str, int, int, int]]:
    """What tells that a file changed. `cp -p` and `rsync` keep all but its change time."""
    found = [(str(path.resolve()), path.stat()) for path in paths]
    return [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in found]


def refuse_foreign(paths: Iterable[Path], key: str) -> None:
    """`paths` are the user's, and in the way. `key` is the setting that names their folder."""
    foreign = sorted(paths)
    if foreign:
        raise UsageError(
            f"jaxrig did not write {foreign[0]}, and would change it",
            remedy=f"move it, or set {key} to a new or empty folder",
        )


def take_lock(path: Path, seconds: float = 0) -> BaseFileLock | None:
    """None if another process still has it after `seconds`; -1 waits for good.

    It is held until it is released or dropped, or until its process ends, however that ends.
    """
    lock = FileLock(path, thread_local=False)
    try:
        lock.acquire(seconds)
    except Timeout:
        return None
    except OSError as error:
        warn(f"{path.parent} cannot be locked ({error.strerror}): give it to one job only")
    return lock


@contextlib.contextmanager
def only_one(lock: Path, doing: str) -> Iterator[None]:
    """One process at a time."""
    held = take_lock(lock)
    if held is None:
        say(f"waiting for another process that is {doing}")
        held = take_lock(lock, -1)
    assert held is not None
    try:
        yield
    finally:
        held.release()


def claim_run_dir(folder: Path) -> None:
    """Keep other jobs' results out, until `release_run_dirs` or the end of this process."""
    folder = folder.resolve()
    if folder in _claimed:
        return
    lock = take_lock(folder / RUN_LOCK)
    if lock is None:
        raise UsageError(
            f"another job is writing to {folder}",
            remedy="wait for that job or stop it, or set run_dir to another folder",
        )
    _claimed[folder] = lock


def release_run_dirs() -> None:
    while _claimed:
        _claimed.popitem()[1].release()
