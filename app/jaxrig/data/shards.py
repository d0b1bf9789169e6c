"""Files of token ids: NumPy's, llm.c's, Megatron's, and bare arrays.

A bare array does not say how wide its ids are, and a wrong width raises no error: uint32 read as
uint16 is each id and then a zero, which a model learns with a pleasing loss. But ids are far below
2**32, so the upper bytes of wide ones are nearly empty, and a sample shows that.
"""

import os
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxrig.util import text
from jaxrig.util.errors import UsageError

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
_GZIP = b"\x1f\x8b\x08"
_LLM_C_HEADER_BYTES = 1024  # 256 int32s: magic, version, count, and zeros
_LLM_C_DTYPES = {(20240520, 1): "uint16", (20240801, 7): "uint32"}
_LLM_C_MAGICS = range(20240000, 20300000)  # they are dates
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents
_MEGATRON_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_LARGEST_ID = 1 << 20  # four times the largest vocabularies in use
_SAMPLE_BLOCKS, _SAMPLE_BYTES = 4, 1 << 14
_FEW_BYTES, _MANY_BYTES = 32, 2048  # below these, a pattern or a frequency may be chance


@dataclass(frozen=True)
class Shard:
    """The tokens of one file."""

    path: Path
    dtype: np.dtype[Any]
    offset: int
    tokens: int
    form: str = "text"  # how it was read, for the user


def spread(total: int, blocks: int, size: int) -> Iterator[tuple[int, int]]:
    """The starts and lengths of blocks from the first item to the last: all, if there are few."""
    if total <= blocks * size:
        yield from ((start, min(size, total - start)) for start in range(0, total, size))
    else:
        yield from ((n * (total - size) // (blocks - 1), size) for n in range(blocks))


def token_shard(path: Path, dtype: str) -> Shard:
    """`dtype` is data.dtype, which counts only where the file does not say."""
    with path.open("rb") as file:
        start = text.refuse_pointer(path, file.read(text.HEAD_BYTES))
    if path.suffix.lower() in text.PACKED_SUFFIXES or start.startswith(_GZIP):
        raise UsageError(f"{path} is packed, and token files are read in place", remedy="unpack it")
    if start.startswith(b"\x93NUMPY"):
        return _npy(path)
    if foreign := text.foreign_format(start):
        raise UsageError(
            f"{path} holds {foreign} data, not token ids", remedy="write them with numpy.save"
        )
    if path.with_suffix(".idx").exists():
        return _megatron(path, path.with_suffix(".idx"))
    if len(start) >= 12 and int.from_bytes(start[:4], "little") in _LLM_C_MAGICS:
        known = struct.unpack_from("<ii", start) in _LLM_C_DTYPES
        if known or not any(start[_LLM_C_HEADER_BYTES // 2 : _LLM_C_HEADER_BYTES]):
            return _llm_c(path, start)
    is_text = dtype == "uint8" or _apparent_dtype(_sample(path, path.stat().st_size)) == "uint8"
    if header := _foreign_header(path, start, is_text):
        raise UsageError(
            f"{path} opens with {header}, and not with token ids",
            remedy="read the ids with the tool that wrote them, and write them with numpy.save",
        )
    if path.suffix.lower() == ".npy" and dtype == "auto":
        raise UsageError(
            f"{path} is not a NumPy array: it has no header",
            remedy="if it holds bare ids, as OLMo's files do, set data.dtype=uint16 or uint32",
        )
    return _bare(path, dtype)


def _counts_the_rest(count: int, rest: int) -> bool:
    return any(count * width == rest for width in _WIDTHS)


def _foreign_header(path: Path, start: bytes, is_text: bool) -> str | None:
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


def _npy(path: Path) -> Shard:
    try:
        array = np.load(path, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise UsageError(
            f"{path} is not a NumPy array: {error}", remedy="write token ids with numpy.save"
        ) from None
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
        raise UsageError(
            f"{path} does not hold integer token ids in row order (its dtype is {array.dtype})",
            remedy="save numpy.ascontiguousarray(tokens, dtype='int32')",
        )
    return Shard(path, array.dtype, array.offset, array.size, f"NumPy, {array.dtype.name}")


def _whole(shard: Shard, says: str) -> Shard:
    held = max(0, shard.path.stat().st_size - shard.offset)
    if held != shard.tokens * shard.dtype.itemsize:
        raise UsageError(
            f"{shard.path} holds {held // shard.dtype.itemsize:,} tokens, but {says} says "
            f"{shard.tokens:,}",
            remedy="download or write it again: it is cut short, or the two do not belong together",
        )
    return shard


def _llm_c(path: Path, start: bytes) -> Shard:
    magic, version, count = struct.unpack_from("<iii", start)
    dtype = _LLM_C_DTYPES.get((magic, version))
    if dtype is None:
        raise UsageError(
            f"{path} has an llm.c header (magic {magic}, version {version}) that is not one of "
            "training tokens",
            remedy="give the training shards, or write the ids with numpy.save",
        )
    shard = Shard(path, np.dtype(dtype), _LLM_C_HEADER_BYTES, count, f"llm.c, {dtype}")
    return _whole(shard, "its llm.c header")


def _megatron(path: Path, index: Path) -> Shard:
    """After its header, an index has each sequence's length (int32), then its offset (int64)."""
    unreadable = UsageError(
        f"{index} is not a whole Megatron index (MMIDIDX, version 1) of integer tokens",
        remedy=f"write it again, or move it away to read {path.name} as a bare array",
    )
    with index.open("rb") as file:
        try:
            magic, version, code, count, _ = _MEGATRON_HEADER.unpack(
                file.read(_MEGATRON_HEADER.size)
            )
            if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_DTYPES:
                raise unreadable
            last_length = last_offset = 0
            if count:
                file.seek(_MEGATRON_HEADER.size + 4 * (count - 1))
                (last_length,) = struct.unpack("<i", file.read(4))
                file.seek(8 * (count - 1), 1)
                (last_offset,) = struct.unpack("<q", file.read(8))
        except (struct.error, ValueError, OSError):
            raise unreadable from None
    dtype = np.dtype(_MEGATRON_DTYPES[code])
    tokens = last_offset // dtype.itemsize + last_length
    return _whole(Shard(path, dtype, 0, tokens, f"Megatron, {dtype}"), index.name)


def _bare(path: Path, given: str) -> Shard:
    size = path.stat().st_size
    sample = _sample(path, size)
    seen = _apparent_dtype(sample)
    if seen is None and given == "uint8" and _alternates(sample):
        seen = "uint16"
    if seen in ("float32", "float64"):
        raise UsageError(
            f"{path} seems to hold {seen} numbers, not integer token ids",
            remedy="convert them to int32, and write them with numpy.save",
        )
    if given == "auto" and seen == "uint8":
        raise UsageError(
            f"{path} seems to hold text or one-byte ids, not uint16 token ids",
            remedy="set data.dtype=uint8, or data.dtype=uint16 if that is what they are",
        )
    if given != "auto" and seen and np.dtype(seen).itemsize > np.dtype(given).itemsize:
        raise UsageError(
            f"{path} seems to hold {seen} token ids, but data.dtype is {given}",
            remedy=f"set data.dtype={seen}; if they are {given}, write them with numpy.save",
        )
    dtype = np.dtype(seen or "uint16") if given == "auto" else np.dtype(given)
    tokens, spare = divmod(size, dtype.itemsize)
    if spare:
        raise UsageError(
            f"{path} is not a whole number of {dtype} tokens",
            remedy="set data.dtype, or write the file again if it was cut short",
        )
    judged = ", judged by its bytes" if given == "auto" else ""
    return Shard(path, dtype, 0, tokens, f"{dtype}{judged}")


def _sample(path: Path, size: int) -> bytes:
    """Blocks from all over the file, which start and end where an id of any width does."""
    blocks = []
    with path.open("rb") as file:
        for start, count in spread(size // 8, _SAMPLE_BLOCKS, _SAMPLE_BYTES // 8):
            file.seek(start * 8)
            blocks.append(file.read(count * 8))
    return b"".join(blocks)


def _apparent_dtype(sample: bytes) -> str | None:
    """None where nothing speaks against uint16."""
    if len(sample) < _FEW_BYTES or not any(sample):
        return None
    pairs = np.frombuffer(sample, "<u2")
    # With a vocabulary of a few ids, such as DNA's, two of them look like one wide id.
    few_ids = pairs.max() < _LARGEST_ID >> 16 and pairs[1::2].any()
    for dtype in ("int64", "int32"):
        ids = np.frombuffer(sample, dtype)
        if not few_ids and ids.min() > -_LARGEST_ID and ids.max() < _LARGEST_ID:
            return dtype
    if len(np.unique(pairs)) < _FEW_BYTES // 4:
        return None
    for dtype in ("float32", "float64"):
        values = np.frombuffer(sample, dtype)
        with np.errstate(invalid="ignore"):
            if ((values >= 0) & (values < _LARGEST_ID) & (values == np.floor(values))).all():
                return dtype
    if len(sample) >= _MANY_BYTES and not _alternates(sample):
        broken = sample.decode(errors="replace").count("\ufffd")
        if broken <= 6 * _SAMPLE_BLOCKS:  # each end of a block may cut a character
            return "uint8"
    return None


def _alternates(sample: bytes) -> bool:
    """Whether even and odd bytes differ in their values, as the two halves of uint16 ids do."""
    if len(sample) >= _FEW_BYTES and any(sample) and not any(sample[1::2]):
        return True
    if len(sample) < _MANY_BYTES:
        return False
    ranges = np.frombuffer(sample, np.uint8) // 16
    even, odd = (np.bincount(ranges[half::2], minlength=16) for half in (0, 1))
    return bool(np.abs(even - odd).sum() > len(sample) / 8)
