"""The bytes and the text of a user's file, packed or not."""

import contextlib
import io
import json
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from xopen import xopen

from jaxrig.util.errors import UsageError

HEAD_BYTES = 4096
BLOCK = 1 << 20
PACKED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
_PZSTD = b"\x50\x2a\x4d\x18"  # a zstd file that opens with a skippable frame, which xopen misses
_FOREIGN = {b"PK\x03\x04": "zip", b"%PDF-": "PDF", b"ARROW1": "Arrow", b"\x89HDF": "HDF5"}
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def foreign_format(start: bytes) -> str | None:
    return next((name for magic, name in _FOREIGN.items() if start.startswith(magic)), None)


def encoding_of(start: bytes) -> str:
    """What a byte-order mark names, else UTF-8. A guess, which has its byte order, is not taken."""
    encoding = json.detect_encoding(start)
    return "utf-8" if encoding.endswith(("-le", "-be")) else encoding


def decode(content: bytes) -> str:
    return content.decode(encoding_of(content))


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The unpacked content. xopen gets no name to go by, since names often lie."""
    with path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as raw:
        form: Any = "zst" if raw.peek().startswith(_PZSTD) else None
        with xopen(raw, "rb", threads=0, format=form) as file:
            try:
                yield file
            except (UsageError, UnicodeError):
                raise
            except Exception as error:  # each of xopen's unpackers has errors of its own
                if file is raw:
                    raise
                raise UsageError(
                    f"{path} is a damaged or unfinished packed file: {error}",
                    remedy="download or pack it again",
                ) from None


def head(path: Path) -> bytes:
    with open_bytes(path) as file:
        return refuse_pointer(path, file.read(HEAD_BYTES))


def refuse_pointer(path: Path, start: bytes) -> bytes:
    if start.startswith(_LFS_POINTER):
        raise UsageError(
            f"{path} is a Git LFS pointer, not the data", remedy="run `git lfs pull` in its folder"
        )
    return start


@contextlib.contextmanager
def open_text(path: Path, newline: str | None = "") -> Iterator[IO[str]]:
    start = head(path)
    encoding = encoding_of(start)
    if foreign_format(start) or "\0" in start.decode(encoding, "replace"):
        raise UsageError(
            f"{path} is not UTF-8 text: it looks like "
            f"{foreign_format(start) or 'binary or UTF-16'} data",
            remedy="give text, JSONL, JSON, CSV or Parquet, or token ids as a .npy or .bin file",
        )
    with open_bytes(path) as file:
        try:
            yield io.TextIOWrapper(file, encoding, newline=newline)
        except UnicodeDecodeError as error:
            raise UsageError(
                f"{path} is not {error.encoding.upper()}: line {_first_bad_line(path, encoding)} "
                f"has the byte 0x{error.object[error.start]:02x}",
                remedy="save it as UTF-8, or convert it from the encoding that it has, as in: "
                f"iconv -f WINDOWS-1252 -t UTF-8 {shlex.quote(str(path))}",
            ) from None


def _first_bad_line(path: Path, encoding: str) -> int:
    with open_bytes(path) as file:
        decoded, lines = io.TextIOWrapper(file, encoding, "replace"), 1
        while block := decoded.read(BLOCK):
            good, bad, _ = block.partition("\ufffd")
            lines += good.count("\n")
            if bad:
                break
        return lines
