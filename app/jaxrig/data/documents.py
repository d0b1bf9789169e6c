"""Documents become one file of tokens, once.

The tokenizer's threads encode a few batches while this thread reads the next, so memory is flat.
"""

import collections
import contextlib
import re
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypedDict

import numpy as np

from jaxrig.config.schema import Config
from jaxrig.data import cache, tokenizer
from jaxrig.data.records import READERS
from jaxrig.data.shards import Shard
from jaxrig.data.tokenizer import Encoder, Piece
from jaxrig.util import text
from jaxrig.util.errors import say, warn
from jaxrig.util.folders import stamps
from jaxrig.util.paths import (
    PRIVATE_FILE,
)

FORMAT = 1  # raise it when the same files would give other tokens
_CSV_FORMAT = "2"  # likewise, where only tables would
_PIECE_CHARS = 1 << 14
_BATCH_CHARS = 1 << 21
_BATCHES_IN_FLIGHT = 2
_CHECK_ONCE_BYTES = 1 << 24
# Where a long text can be cut with no effect on its tokens, and a lead-in that ends likewise.
_CUTS = ((re.compile(r"\w(?= \w)"), "a"), (re.compile(r"\S\n(?=\S)"), "a\n"))


class Entry(TypedDict):
    """What the cache says of a file of tokens."""

    format: int
    dtype: str
    tokens: int
    documents: int
    empty: int  # records with no text, which are skipped
    description: str
    end_tokens: list[int]


def check_text(path: Path) -> None:
    """Refuse a file, which is to be read in place as bytes, unless all of it is UTF-8."""
    checked = None
    if path.stat().st_size > _CHECK_ONCE_BYTES:
        checked = cache.entry_path([FORMAT, stamps([path]), []]).with_suffix(".utf8")
        if checked.exists():
            return
    with text.open_text(path) as file:
        while file.read(text.BLOCK):
            pass
    if checked:
        with contextlib.suppress(OSError):
            checked.touch(PRIVATE_FILE)


def tokenized(kinds: dict[Path, str], config: Config) -> tuple[Shard, Entry]:
    settings = [list(kinds.values()), config.data.field, tokenizer.digest(config)]
    if "CSV" in kinds.values():
        settings.append(_CSV_FORMAT)
    path = cache.entry_path([FORMAT, stamps(kinds), settings])

    def sizes(entry: Entry) -> dict[str, int]:
        return {".bin": entry["tokens"] * np.dtype(entry["dtype"]).itemsize}

    def make() -> Entry:
        encoder = tokenizer.load(config)
        tokenizer.check_vocabulary(config, encoder)
        return write_tokens(path, kinds, config.data.field, encoder)

    entry = cache.made_once(path, Entry, sizes, make)
    return Shard(path, np.dtype(entry["dtype"]), 0, entry["tokens"]), entry


def write_tokens(path: Path, kinds: dict[Path, str], field: str | None, encoder: Encoder) -> Entry:
    reader = _Reader(kinds, field, as_bytes=isinstance(encoder, tokenizer.Bytes))
    tokens = 0
    began = told = time.monotonic()
    with cache.appearing_whole(path, kinds) as file:
        for ids in _encoded(_batches(reader.pieces()), encoder):
            file.write(ids.data)
            tokens += len(ids)
            if time.monotonic() - told > cache.PROGRESS_SECONDS:
                told = time.monotonic()
                say(
                    f"tokenizing file {reader.files} of {len(kinds)}: {reader.documents:,} "
                    f"documents, {tokens:,} tokens, {tokens / (told - began):,.0f} a second"
                )
    return Entry(
        format=FORMAT,
        dtype=encoder.dtype.name,
        tokens=tokens,
        documents=reader.documents,
        empty=reader.empty,
        description=encoder.description,
        end_tokens=[encoder.end],
    )


class _Reader:
    """The files as pieces of about one size. It counts what it has read."""

    def __init__(self, kinds: dict[Path, str], field: str | None, as_bytes: bool) -> None:
        self.kinds, self.field, self.as_bytes = kinds, field, as_bytes
        self.files = self.documents = self.empty = 0

    def pieces(self) -> Iterator[Piece]:
        for path, kind in self.kinds.items():
            self.files += 1
            if kind in READERS:
                yield from self._records(READERS[kind](path, self.field))
            elif self.as_bytes:
                yield from self._bytes(path)
            else:
                yield from self._text(path)

    def _records(self, records: Iterator[str | None]) -> Iterator[Piece]:
        texts: list[str] = []
        size = 0
        for record in records:
            if not record or record.isspace():
                self.empty += 1
                continue
            if len(record) > _BATCH_CHARS:  # a tokenizer needs many times the size of its input
                if texts:
                    yield Piece(texts)
                texts, size = [], 0
                starts = range(0, len(record), _PIECE_CHARS)
                yield from self._in_parts(record[at : at + _PIECE_CHARS] for at in starts)
                continue
            self.documents += 1
            texts.append(record)
            size += len(record)
            if size >= _PIECE_CHARS:
                yield Piece(texts)
                texts, size = [], 0
        if texts:
            yield Piece(texts)

    def _bytes(self, path: Path) -> Iterator[Piece]:
        """Just what the file would give if it were plain UTF-8, and read in place."""
        self.documents += 1
        with text.open_text(path) as file:
            while block := file.read(text.BLOCK):
                yield Piece([block], ends=False)

    def _text(self, path: Path) -> Iterator[Piece]:
        """A text file is one document, whatever its size."""
        with text.open_text(path, newline=None) as file:
            yield from self._in_parts(iter(lambda: file.read(_PIECE_CHARS), ""))

    def _in_parts(self, blocks: Iterator[str]) -> Iterator[Piece]:
        rest, lead_in = next(blocks, ""), None
        for block in blocks:
            cut = _cut(block)
            if cut is None and len(rest) < _BATCH_CHARS:
                rest += block
                continue
            position, next_lead_in = cut or (0, "")
            yield Piece([rest + block[:position]], lead_in, ends=False)
            rest, lead_in = block[position:], next_lead_in
        if rest:
            self.documents += 1
            yield Piece([rest], lead_in)


def _cut(block: str) -> tuple[int, str] | None:
    for pattern, lead_in in _CUTS:
        if found := pattern.search(block):
            return found.end(), lead_in
    return None


def _batches(pieces: Iterator[Piece]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += sum(map(len, piece.texts))
        if size >= _BATCH_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encoded(batches: Iterator[list[Piece]], encoder: Encoder) -> Iterator[np.ndarray]:
    waiting: collections.deque[Future[np.ndarray]] = collections.deque()
    with ThreadPoolExecutor(_BATCHES_IN_FLIGHT) as pool:
        for batch in batches:
            waiting.append(pool.submit(_encode, batch, encoder))
            if len(waiting) > _BATCHES_IN_FLIGHT:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


def _encode(batch: list[Piece], encoder: Encoder) -> np.ndarray:
    try:
        return encoder.encode(batch)
    except (UnicodeEncodeError, TypeError):  # which one depends on the library's version
        mended = [piece._replace(texts=list(map(_mended, piece.texts))) for piece in batch]
        if mended == batch:
            raise
        warn("some documents have half of a character, such as \\ud83d alone; it became U+FFFD")
        return encoder.encode(mended)


def _mended(document: str) -> str:
    return re.sub("[\ud800-\udfff]", "\ufffd", document)
