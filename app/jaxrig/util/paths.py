"""Folders and files that jaxrig writes."""

import contextlib
import itertools
import json
import os
import re
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxrig.util.errors import UsageError

STEP_TEXT = "step.hlo"  # the compiled step, beside a profile or a kept program
PROGRAMS_VARIABLE = "JAXRIG_PROGRAMS"  # the folder in which an arm's ranks keep their programs
MOUNTS_VARIABLE = "JAXRIG_NEEDS_MOUNTS"  # Compose sets it: its containers are thrown away
PRIVATE_FILE, _PRIVATE_FOLDER = 0o600, 0o700
OTHERS = 0o077  # what a mode allows to all but the owner


def conf_dir() -> Path:
    """The packaged YAML files: inside an installed wheel, or beside app/ in a checkout."""
    package = Path(__file__).resolve().parents[1]
    if (package / "conf").is_dir():
        return package / "conf"
    return package.parents[1] / "conf"


def cache_dir() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("JAXRIG_CACHE_DIR") or Path(home, "jaxrig")).absolute()


def private_dir(name: str) -> Path:
    """A folder of the cache that only this user can read, for what is made from their files.

    In a cache that several users share, the first has `name`, and each other one `name-UID`.
    A folder that cannot be made is left for whoever writes to it to report.
    """
    folder = cache_dir() / name
    with contextlib.suppress(OSError):
        folder.mkdir(_PRIVATE_FOLDER, parents=True, exist_ok=True)
        if folder.stat().st_mode & OTHERS:
            make_private(folder.iterdir())
        if folder.stat().st_uid != os.getuid():
            folder = folder.with_name(f"{name}-{os.getuid()}")
            folder.mkdir(_PRIVATE_FOLDER, exist_ok=True)
        folder.chmod(_PRIVATE_FOLDER)
    return folder


def make_private(paths: Iterable[Path]) -> None:
    """Those of other users stay as they are, and so do links."""
    for path in paths:
        with contextlib.suppress(OSError):
            status = path.lstat()
            if status.st_uid == os.getuid() and not path.is_symlink():
                path.chmod(status.st_mode & _PRIVATE_FOLDER)


def presets_dir() -> Path:
    return Path(os.environ.get("JAXRIG_PRESETS") or "presets").absolute()


def refuse_url(path: str, key: str) -> None:
    """As a path, `gs://bucket` would become a local folder named `gs:`."""
    if re.match(r"\s*[A-Za-z][\w+.-]+://", path):
        raise UsageError(
            f"{key}={path} is an address, and jaxrig writes only to file systems",
            remedy="give a folder; a bucket can be mounted as one (gcsfuse, Mountpoint for S3)",
        )


def _refuse_unmounted(folder: Path, key: str) -> None:
    import psutil  # only a container needs it, and every rank imports this module

    mounts = {Path(mount.mountpoint) for mount in psutil.disk_partitions(all=True)} - {Path("/")}
    if not any(folder.resolve().is_relative_to(mount) for mount in mounts):
        raise UsageError(
            f"{folder} is inside the container, and would be lost with it",
            remedy=f"set {key} to a folder under outputs/, or mount this one",
        )


def writable_dir(path: str | Path, key: str) -> Path:
    """Make the folder and prove that it takes data. `key` is the setting that moves it."""
    refuse_url(str(path), key)
    folder = Path(path).expanduser().absolute()
    if os.environ.get(MOUNTS_VARIABLE):
        _refuse_unmounted(folder, key)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"\0")
    except OSError as error:
        raise UsageError(
            f"cannot write to {folder}: {error.strerror}",
            remedy=f"free space or fix its owner (this is user {os.getuid()}), or set {key}",
        ) from None
    return folder


def new_run_dir(kind: str) -> Path:
    """A folder of its own under outputs/, even for two jobs that start in the same second."""
    stem = writable_dir("outputs", "run_dir") / f"{kind}-{time.strftime('%Y%m%d-%H%M%S')}"
    folder, number = stem, 1
    while True:
        try:
            folder.mkdir()
            return folder
        except FileExistsError:
            number += 1
            folder = stem.with_name(f"{stem.name}-{number}")


def unused(path: Path) -> Path:
    """That name, or the first of NAME-2, NAME-3 ... that nothing has."""
    numbered = (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], numbered) if not os.path.lexists(each))


def write_bytes(path: Path, content: bytes) -> None:
    """All or nothing: a reader, or a crash, never sees half a file."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and value - value != 0 else value


def to_json(value: Any, indent: int | None = 2) -> str:
    """Strict JSON: NaN and infinity become null."""
    return json.dumps(_finite(value), indent=indent)


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value) + "\n")
