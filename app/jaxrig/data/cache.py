"""The cache of tokens. An entry is a JSON record, and files of the same name with other suffixes.

It is named after all that decides its content, so a changed file or tokenizer finds none. Each file
appears by a rename when it is whole, and the record last, so an interruption leaves nothing to be
found. Tokens give the text away, so an entry is for its owner alone.
"""

import contextlib
import hashlib
import json
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, TypeVar

from jaxrig.util import paths
from jaxrig.util.errors import UsageError
from jaxrig.util.folders import only_one, read_record
from jaxrig.util.paths import OTHERS

PROGRESS_SECONDS = 5  # between the lines that tell of an entry in the making
Entry = TypeVar("Entry")
Sizes = Callable[[Entry], dict[str, int]]  # the bytes that a record says its files have, by suffix


def entry_path(key: list[Any]) -> Path:
    """An entry's file of tokens. `key` is all that decides its content."""
    name = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:24]
    return paths.private_dir("tokens") / f"{name}.bin"


def _stored(path: Path, kind: type[Entry], sizes: Sizes[Entry]) -> Entry | None:
    entry: Any = read_record(path.with_suffix(".json"), *kind.__annotations__)
    if not entry:
        return None
    for suffix, size in sizes(entry).items():
        file = path.with_suffix(suffix)
        if not file.exists() or file.stat().st_size != size:
            return None
    return entry


def made_once(
    path: Path, kind: type[Entry], sizes: Sizes[Entry], make: Callable[[], Entry]
) -> Entry:
    """The record of the entry at `path`. Of several processes that miss it, one makes it."""
    if entry := _stored(path, kind, sizes):
        return entry
    paths.writable_dir(path.parent, "JAXRIG_CACHE_DIR")
    with only_one(path.with_suffix(".lock"), "tokenizing these files"):
        if entry := _stored(path, kind, sizes):
            return entry
        for killed in path.parent.glob(f"{path.stem}.*.partial"):
            killed.unlink(missing_ok=True)
        entry = make()
        paths.write_json(path.with_suffix(".json"), entry)
        paths.make_private(path.parent.glob(f"{path.stem}.*"))
    return entry


def _refuse_leak(partial: Path, sources: Iterable[Path]) -> None:
    """A Windows share, a FAT disk or a mounted bucket gives all its files one mode."""
    if not (partial.stat().st_mode & OTHERS and partial.parent.stat().st_mode & OTHERS):
        return
    for source in sources:
        if not source.stat().st_mode & stat.S_IROTH:
            raise UsageError(
                f"{source} is private, and others could read its tokens in {partial.parent}",
                remedy="set JAXRIG_CACHE_DIR to a folder on a file system with Unix permissions",
            )


@contextlib.contextmanager
def appearing_whole(path: Path, sources: Iterable[Path]) -> Iterator[IO[bytes]]:
    """A file that becomes `path` at the end."""
    partial = path.with_suffix(f".{os.urandom(4).hex()}.partial")
    try:
        partial.touch(paths.PRIVATE_FILE)
        _refuse_leak(partial, sources)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.filename and Path(error.filename) in sources:
            raise
        raise UsageError(
            f"cannot write tokens to {path.parent}: {error.strerror}",
            remedy="free space, or set JAXRIG_CACHE_DIR",
        ) from None
    finally:
        partial.unlink(missing_ok=True)
