"""The headers of other tools, which a bare array's reader would take for token ids."""

import os
import re
import struct
from pathlib import Path

_MARKS = {
    rb"LITPKDS": "a header of lit-gpt's packed datasets",
    rb"GGUF": "a GGUF header",
    rb"MMIDIDX|TNTIDX": "the header of an index",
    rb'....\0\0\0\0\{"': "a safetensors header",
}
_NAMED = re.compile(rb"[A-Z_]{6}")  # one in a million files of ids opens so
_PADDED_BYTES, _USED_BYTES = 1024, 64  # llm.c's layout, which others copy with their own magic
_WIDTHS = (2, 4, 8)
_FEWEST_BYTES = 256  # in less, an id may well equal the count


def _counts_the_rest(count: int, rest: int) -> bool:
    return any(count * width == rest for width in _WIDTHS)


def foreign_header(path: Path, start: bytes, is_text: bool) -> str | None:
    """What the file opens with, if not ids. `start` is its first bytes."""
    for mark, name in _MARKS.items():
        if re.match(mark, start, re.DOTALL):
            return name
    if is_text or len(start) < _FEWEST_BYTES:
        return None
    if named := _NAMED.match(start):
        return f"a header ({named[0].decode()}...)"
    size, numbers = path.stat().st_size, struct.unpack_from("<4I", start)
    with path.open("rb") as file:
        if re.match(rb"\x80[\2-\5]", start) and os.pread(file.fileno(), 1, size - 1) == b".":
            return "a Python pickle"
        last_offset = int.from_bytes(os.pread(file.fileno(), 4, 4 * numbers[0] + 4), "little")
    if numbers[1] == 4 * (numbers[0] + 2) and last_offset == size:
        return "a table of offsets, as LitData and MosaicML's streaming write it"
    padded = not any(start[_USED_BYTES:_PADDED_BYTES])
    if padded and any(n and _counts_the_rest(n, size - _PADDED_BYTES) for n in numbers):
        return f"a header of {_PADDED_BYTES} bytes"
    if any(_counts_the_rest(int.from_bytes(start[:n], "little"), size - n) for n in (4, 8)):
        return "the count of its tokens"
    return None
