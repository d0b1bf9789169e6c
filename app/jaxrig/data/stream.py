"""The files of data.path or data.validation, as one stream of tokens.

Each file stays open, so a run outlives one that is moved, deleted, or replaced by a rename. One
that is overwritten in place cannot be read as it was, and is refused at the next read.
"""

import bisect
import collections
import contextlib
import hashlib
import itertools
import os
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxrig.config.schema import Config
from jaxrig.data import documents, files, tokenizer
from jaxrig.data.records import READERS
from jaxrig.data.shards import Shard, spread, token_shard
from jaxrig.util import text
from jaxrig.util.errors import UsageError

MOST_OPEN = 256  # of a stream's files; a process may commonly have 1,024
_SAMPLE_BLOCKS, _SAMPLE_BYTES = 4, 4096
_LISTED = 4  # names on one line of the report
_CHECKED_BLOCKS, _CHECKED_TOKENS = 256, 1 << 17  # of ids, before the start
_DIGEST_BLOCKS, _DIGEST_TOKENS = 128, 1 << 12
_MASK_BLOCKS, _MASK_TOKENS = 4, 64


class Held:
    """A file of tokens, as it was when the run began."""

    def __init__(self, shard: Shard, stays_open: bool) -> None:
        self.shard, self._descriptor = shard, None
        if stays_open:
            self._descriptor = os.open(shard.path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
        with self._opened() as descriptor:
            self._status = os.fstat(descriptor)
            self._checksum = self._sample(descriptor)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[int]:
        if self._descriptor is not None:
            yield self._descriptor
            return
        with self.shard.path.open("rb") as file:
            yield file.fileno()

    def _sample(self, descriptor: int) -> int:
        blocks = spread(self._status.st_size, _SAMPLE_BLOCKS, _SAMPLE_BYTES)
        return zlib.crc32(b"".join(os.pread(descriptor, size, start) for start, size in blocks))

    def _change(self, descriptor: int) -> str | None:
        then, now = self._status, os.fstat(descriptor)
        if now.st_size < then.st_size:
            return "was cut short or overwritten"
        if now.st_size == then.st_size:
            return None if now.st_mtime_ns == then.st_mtime_ns else "was overwritten"
        only_grew = self._sample(descriptor) == self._checksum
        return None if only_grew else "was overwritten"

    def read(self, start: int, count: int) -> np.ndarray:
        shard, width = self.shard, self.shard.dtype.itemsize
        try:
            with self._opened() as descriptor:
                content = os.pread(descriptor, count * width, shard.offset + start * width)
                change = self._change(descriptor)
        except OSError as error:
            change = f"became unreadable ({error.strerror})"
        if change:
            raise UsageError(
                f"{shard.path} {change} during the run",
                remedy="put it back, or keep the new one, and run the same command again",
            )
        return np.frombuffer(content, shard.dtype).astype(np.int64)


class Stream:
    """Of documents or token files. `conversations.Chats` is one of conversations."""

    def __init__(self, config: Config, key: str = "data.path") -> None:
        self.config, self.key = config, key
        self.pattern = config.data.path if key == "data.path" else config.data.validation
        self.entry: documents.Entry | None = None
        try:
            self.found = files.of_key(config.data, key)
            self.is_tokens = files.TOKENS in self.found.kinds.values()
            self.shards = [shard for shard in self._shards() if shard.tokens]
            self._held = [Held(shard, n < MOST_OPEN) for n, shard in enumerate(self.shards)]
        except OSError as error:
            raise UsageError(
                f"cannot read {error.filename}: {error.strerror}", remedy=f"check {key}"
            ) from None
        self.starts = [0, *itertools.accumulate(shard.tokens for shard in self.shards)]
        self.tokens = self.starts[-1]

    def _shards(self) -> list[Shard]:
        kinds = self.found.kinds
        if self.is_tokens or not kinds:
            return [token_shard(path, self.config.data.dtype) for path in kinds]
        if tokenizer.source(self.config) is None and not READERS.keys() & kinds.values():
            in_place = [_text_shard(path) for path in kinds]
            if all(in_place):
                return [shard for shard in in_place if shard]
        shard, self.entry = documents.tokenized(kinds, self.config)
        return [shard]

    def read(self, start: int, count: int) -> np.ndarray:
        parts = []
        while count:
            which = bisect.bisect_right(self.starts, start) - 1
            shard, local = self.shards[which], start - self.starts[which]
            part = self._held[which].read(local, min(count, shard.tokens - local))
            self._check_ids(part, shard, local)
            parts.append(part)
            start, count = start + len(part), count - len(part)
        return np.concatenate(parts)

    def _check_ids(self, ids: np.ndarray, shard: Shard, start: int) -> None:
        model = self.config.model
        if ids.min() >= 0 and ids.max() < model.vocab:
            return
        first = np.flatnonzero((ids < 0) | (ids >= model.vocab))[0]
        remedy = "raise model.vocab to the tokenizer's size"
        if ids[first] < 0:
            remedy = "give the input ids, not labels with masked places"
        elif model.pretrained:
            remedy = f"use the tokenizer of {model.pretrained}"
        where = shard.path if shard.path in self.found.kinds else self.pattern
        raise UsageError(
            f"{where} has token id {ids[first]} at position {start + first}, outside the model's "
            f"vocabulary of {model.vocab}",
            remedy=remedy + (", or check data.dtype" if self.is_tokens else ""),
        )

    def end_tokens(self) -> list[int]:
        """Those that jaxrig put at the ends of its texts."""
        return self.entry["end_tokens"] if self.entry else []

    def check(self) -> None:
        """What is too slow for every rank. A rank still checks each id that it reads."""
        if self.pattern is not None and not self.is_tokens:
            for shard in self.shards:
                if shard.path in self.found.kinds:  # and not in the cache
                    documents.check_text(shard.path)
        if self.is_tokens:
            self._check_masks()
        if self.config.model.vocab < 256 or any(s.dtype != np.uint8 for s in self.shards):
            for start, count in spread(self.tokens, _CHECKED_BLOCKS, _CHECKED_TOKENS):
                self.read(start, count)

    def _check_masks(self) -> None:
        for shard, held in zip(self.shards, self._held, strict=True):
            blocks = spread(shard.tokens, _MASK_BLOCKS, _DIGEST_TOKENS)
            if shard.tokens >= _MASK_TOKENS and max(held.read(*at).max() for at in blocks) == 1:
                raise UsageError(
                    f"{shard.path} holds only ones and zeros, as a mask does",
                    remedy=f"name the files of token ids alone in {self.key}",
                )
        for path, reason in self.found.left_out.items():
            is_padding = reason == files.NOT_IDS and "attention" in str(path).lower()
            if is_padding and _has_zeros(path):
                raise UsageError(
                    f"the mask {path} says that the ids beside it are padded, and every id would "
                    "be trained on",
                    remedy="save input_ids[attention_mask == 1] instead, or give the text",
                )

    def digest(self) -> str:
        """Of the tokens, so that it is the same for any path and any form of them."""
        digest = hashlib.sha256()
        for start, count in spread(self.tokens, _DIGEST_BLOCKS, _DIGEST_TOKENS):
            digest.update(self.read(start, count).astype("<u4").tobytes())
        return f"{self.tokens} tokens, digest {digest.hexdigest()[:12]}"

    def left_out(self) -> list[str]:
        return [f"{names}: {reason}" for reason, names in _grouped(self.found.left_out).items()]

    def _file_lines(self, forms: dict[Path, str]) -> list[str]:
        lines = [f"  read {names} ({form})" for form, names in _grouped(forms).items()]
        return lines + [f"  left out {line}" for line in self.left_out()]

    def report(self) -> str:
        """What was read and how, and what was left out and why."""
        forms = {
            path: kind if kind in READERS else "text" for path, kind in self.found.kinds.items()
        }
        amount = f"{self.tokens:,} tokens"
        if self.is_tokens:
            forms = {shard.path: shard.form for shard in self.shards}
        elif self.entry is None:
            amount += ": UTF-8 bytes"
        else:
            count = self.entry["documents"]
            amount += f" of {count:,} document{'s' * (count != 1)}: {self.entry['description']}"
        if self.pattern is None:
            return f"{self.key}: Python's library source, {amount}"
        lines = [f"{self.key}: {amount}", *self._file_lines(forms)]
        if self.entry and self.entry["empty"]:
            lines.append(f"  left out records with no text: {self.entry['empty']:,}")
        return "\n".join(lines)


def _has_zeros(mask: Path) -> bool:
    try:
        return not np.load(mask, mmap_mode="r").all()
    except (ValueError, EOFError):  # a bare array, whose width is unknown
        return False


def _text_shard(path: Path) -> Shard | None:
    """The file's own bytes; None where they must first be unpacked, or turned into UTF-8."""
    with path.open("rb") as file:
        start = file.read(text.HEAD_BYTES)
    if start != text.head(path) or text.encoding_of(start) != "utf-8":
        return None
    if text.foreign_format(start) or b"\0" in start:
        documents.check_text(path)
    return Shard(path, np.dtype(np.uint8), 0, path.stat().st_size)


def _grouped(labels: dict[Path, str]) -> dict[str, str]:
    """For each label, the first few of its files."""
    groups = collections.defaultdict(list)
    for path, label in labels.items():
        groups[label].append(str(path))
    return {
        label: ", ".join(names[:_LISTED])
        + (f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else "")
        for label, names in groups.items()
    }
