"""Documents become one file of tokens, once.

The cache's entry is named after all that decides its content, so a changed file or tokenizer finds
none. It appears by a rename when it is whole, so an interruption leaves nothing to be found.
The tokenizer's threads encode a few batches while this thread reads the next, so memory is flat.
Tokens give the text away, so an entry is for its owner alone.
"""

import collections
import contextlib
import hashlib
import json
import os
import re
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypedDict, TypeVar

import numpy as np

from jaxrig.config.schema import Config
from jaxrig.data import tokenizer
from jaxrig.data.records import READERS
from jaxrig.data.shards import Shard
from jaxrig.data.tokenizer import Encoder, Piece
from jaxrig.util import text
from jaxrig.util.errors import UsageError, say, warn
from jaxrig.util.folders import only_one, read_record, stamps
from jaxrig.util.paths import (
    OTHERS,
    PRIVATE_FILE,
    make_private,
    private_dir,
    writable_dir,
    write_json,
)

FORMAT = 1  # raise it when the same files would give other tokens
_PIECE_CHARS = 1 << 14
_BATCH_CHARS = 1 << 21
_BATCHES_IN_FLIGHT = 2
_PROGRESS_SECONDS = 5
_CHECK_ONCE_BYTES = 1 << 24
# Where a long text can be cut with no effect on its tokens, and a lead-in that ends likewise.
_CUTS = ((re.compile(r"\w(?= \w)"), "a"), (re.compile(r"\S\n(?=\S)"), "a\n"))
Found = TypeVar("Found")


class Entry(TypedDict):
    """What the cache says of a file of tokens."""

    format: int
    dtype: str
    tokens: int
    documents: int
    empty: int  # records with no text, which are skipped
    description: str
    end_tokens: list[int]


def _name(paths: Iterable[Path], *settings: object) -> str:
    return hashlib.sha256(json.dumps([FORMAT, stamps(paths), settings]).encode()).hexdigest()[:24]


def entry_path(name: str) -> Path:
    """An entry's file of tokens. Its other files differ from it in their suffix."""
    return private_dir("tokens") / f"{name}.bin"


def check_text(path: Path) -> None:
    """Refuse a file, which is to be read in place as bytes, unless all of it is UTF-8."""
    checked = None
    if path.stat().st_size > _CHECK_ONCE_BYTES:
        checked = entry_path(_name([path])).with_suffix(".utf8")
        if checked.exists():
            return
    with text.open_text(path) as file:
        while file.read(text.BLOCK):
            pass
    if checked:
        with contextlib.suppress(OSError):
            checked.touch(PRIVATE_FILE)


def made_once(path: Path, find: Callable[[], Found | None], make: Callable[[], Found]) -> Found:
    """The cache's entry at `path`. Of several processes that miss it, one makes it."""
    if entry := find():
        return entry
    writable_dir(path.parent, "JAXRIG_CACHE_DIR")
    with only_one(path.with_suffix(".lock"), "tokenizing these files"):
        entry = find() or make()
        make_private(path.parent.glob(f"{path.stem}.*"))
    return entry


def tokenized(kinds: dict[Path, str], config: Config) -> tuple[Shard, Entry]:
    name = _name(kinds, list(kinds.values()), config.data.field, tokenizer.digest(config))
    path = entry_path(name)
    entry = made_once(path, lambda: _stored(path), lambda: _store(path, kinds, config))
    return Shard(path, np.dtype(entry["dtype"]), 0, entry["tokens"]), entry


def _stored(path: Path) -> Entry | None:
    entry: Any = read_record(path.with_suffix(".json"), *Entry.__annotations__)
    if not entry or not path.exists():
        return None
    whole = path.stat().st_size == entry["tokens"] * np.dtype(entry["dtype"]).itemsize
    return entry if whole else None


def check_vocabulary(config: Config, encoder: Encoder) -> None:
    """A pretrained model may lack rows for added tokens that no text has: its ids are checked."""
    if config.data.tokenizer and not config.model.pretrained and encoder.size > config.model.vocab:
        raise UsageError(
            f"data.tokenizer={config.data.tokenizer} has {encoder.size} tokens, more than the "
            f"model's vocabulary of {config.model.vocab}",
            remedy=f"set model.vocab={encoder.size}",
        )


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
def appearing_whole(path: Path, sources: Iterable[Path]) -> Iterator[Path]:
    """Where to write what becomes `path` at the end. Call it under the entry's lock."""
    for killed in path.parent.glob(f"{path.stem}.*.partial"):
        killed.unlink(missing_ok=True)
    partial = path.with_suffix(f".{os.urandom(4).hex()}.partial")
    try:
        partial.touch(PRIVATE_FILE)
        _refuse_leak(partial, sources)
        yield partial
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


def _store(path: Path, kinds: dict[Path, str], config: Config) -> Entry:
    encoder = tokenizer.load(config)
    check_vocabulary(config, encoder)
    with appearing_whole(path, kinds) as partial:
        entry = write_tokens(partial, kinds, config.data.field, encoder)
    write_json(path.with_suffix(".json"), entry)
    return entry


def write_tokens(path: Path, kinds: dict[Path, str], field: str | None, encoder: Encoder) -> Entry:
    reader = _Reader(kinds, field, as_bytes=isinstance(encoder, tokenizer.Bytes))
    tokens = 0
    began = told = time.monotonic()
    with path.open("wb") as file:
        for ids in _encoded(_batches(reader.pieces()), encoder):
            file.write(ids.data)
            tokens += len(ids)
            if time.monotonic() - told > _PROGRESS_SECONDS:
                told = time.monotonic()
                say(
                    f"tokenizing file {reader.files} of {len(kinds)}: {reader.documents:,} "
                    f"documents, {tokens:,} tokens, {tokens / (told - began):,.0f} a second"
                )
        file.flush()
        os.fsync(file.fileno())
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
