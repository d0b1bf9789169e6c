"""`jaxrig.data`."""

from pathlib import Path
from typing import TypedDict

from jaxrig.text import encoding_of

MODULES = {"text": "jaxrig.text"}
NAMES = {
    "hub": {name: f"{__name__}:{name}" for name in ("FORMAT", "Listing")},
    "needs": {"only_one": "jaxrig.folders:only_one"},
    "text": {name: f"{__name__}:{name}" for name in ("marked_encoding", "packing")},
}
_PACKINGS = {b"\x1f\x8b": "gzip", b"BZh": "bzip2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
FORMAT = 1


class Listing(TypedDict):
    format: int
    folder: str
    files: dict[str, int | None]
    expires: float | None


def marked_encoding(start: bytes) -> str | None:
    return None if encoding_of(start).startswith("utf-8") else encoding_of(start)


def packing(path: Path) -> str | None:
    with path.open("rb") as file:
        return next((n for magic, n in _PACKINGS.items() if file.peek().startswith(magic)), None)
