"""Sequences for training and validation, from files or a seed. Needs no JAX.

The files form one stream of tokens, cut into windows. Sequence n of a run is a fixed function of
n and the seed, so every rank reads only its own rows and any number of ranks sees the same data.
A held-out share is the last whole windows, so it does not depend on how files divide the stream.
The tail after those is trained on, in a window that the stream's start fills up.
"""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxrig.config.schema import Config
from jaxrig.data import data_sets, files, tokenizer
from jaxrig.data.batch import ORDERS, Batch, isolated_row, packed_row
from jaxrig.data.conversations import Chats, Conversations, Packed, for_validation
from jaxrig.data.records import READERS
from jaxrig.data.stream import Stream
from jaxrig.util.errors import UsageError, say, warn

DEFAULT_HELD_OUT = 0.01
_VALIDATION_SEED = 0


class Synthetic:
    def __init__(self, config: Config) -> None:
        self.config = config

    def sequence(self, number: int) -> Any:
        generator, data = np.random.default_rng([self.config.train.seed, number]), self.config.data
        tokens = generator.integers(self.config.model.vocab, size=self.config.train.seq_len + 1)
        if data.conversations or data.isolates:  # for the same program as on real ones
            whole = [(tokens, np.ones_like(tokens))]
            return packed_row(whole, self.config.train.seq_len, data.isolates)
        return tokens


class Windows:
    """Some windows of a stream, in an order that is new in each epoch."""

    def __init__(
        self, stream: Stream, first: int, windows: int, seed: int, order: str = "strided"
    ) -> None:
        self.stream, self.first, self.windows, self.seed = stream, first, windows, seed
        self.seq_len, self._order = stream.config.train.seq_len, ORDERS[order]
        self._end = _end_of_documents(stream) if stream.config.data.isolates else None

    def sequence(self, number: int) -> Any:
        epoch, index = divmod(number, self.windows)
        tokens = self._window(self._order(index, self.windows, self.seed, epoch))
        return tokens if self._end is None else isolated_row(tokens, self._end)

    def _window(self, index: int) -> np.ndarray:
        return self.stream.read((self.first + index) * self.seq_len, self.seq_len + 1)


class Files(Windows):
    """The windows of data.path that are for training."""

    def __init__(self, config: Config) -> None:
        stream = Stream(config)
        windows = _count_windows(stream)
        self.held_out = _held_out_windows(config, windows)
        self.whole = windows - self.held_out
        self._tail = windows * config.train.seq_len  # where it starts
        has_tail = self._tail < stream.tokens - 1 and config.data.split != "end"
        super().__init__(stream, 0, self.whole + has_tail, config.train.seed, config.data.ordering)
        self.in_use = self.whole * self.seq_len  # tokens, from the stream's start

    def _window(self, index: int) -> np.ndarray:
        if index < self.whole:
            return super()._window(index)
        tail = self.stream.read(self._tail, self.stream.tokens - self._tail)
        return np.concatenate([tail, self.stream.read(0, self.seq_len + 1 - len(tail))])


Training = Files | Conversations
Corpus = Training | Synthetic  # `sequence(n)` gives seq_len + 1 tokens, or one row of a Batch


def _end_of_documents(stream: Stream) -> int:
    has_tokenizer = tokenizer.source(stream.config) is not None
    if stream.is_tokens and has_tokenizer:
        return tokenizer.load(stream.config).end
    if stream.entry and (has_tokenizer or READERS.keys() >= {*stream.found.kinds.values()}):
        return stream.entry["end_tokens"][0]
    raise UsageError(
        f"data.isolate needs a token at the end of each document, and {stream.key} has none known",
        remedy="set data.tokenizer, or give the documents as records, such as JSONL",
    )


def _count_windows(stream: Stream) -> int:
    seq_len = stream.config.train.seq_len
    windows = (stream.tokens - 1) // seq_len
    if windows < 1:
        amount = f"has only {stream.tokens} tokens" if stream.tokens else "is empty"
        raise UsageError(
            f"{stream.key}={stream.pattern} {amount}; a sequence takes {seq_len + 1}",
            left_out="; ".join(stream.left_out()),
            remedy="give more data, or lower train.seq_len",
        )
    return windows


def _held_out_share(config: Config) -> float:
    data, every = config.data, config.train.eval_every
    if data.validation is not None or data.synthetic or every == 0:
        return 0.0
    if data.held_out is not None:
        return data.held_out
    return DEFAULT_HELD_OUT if config.model.pretrained or every else 0.0


def _held_out_windows(config: Config, windows: int) -> int:
    share = _held_out_share(config)
    if share and windows > 1:
        return max(1, int(share * windows))
    if share and (config.data.held_out or config.train.eval_every):
        raise UsageError(
            f"data.path={config.data.path} has only one sequence, so none can be held out",
            remedy="give more data or data.validation, lower train.seq_len, or set "
            "train.eval_every=0",
        )
    return 0


def open_corpus(config: Config) -> Corpus:
    if config.data.synthetic:
        return Synthetic(config)
    if config.data.conversations and config.data.path is not None:
        return Conversations(config, _held_out_share(config))
    data = config.data
    if (
        data.conversations
        or data.loss == "answers"
        or data.chat_template
        or any(data.columns.values())
    ):
        Stream(config)  # a fault in the files comes first
        raise UsageError(
            f"the settings are for conversations, and data.path={config.data.path} holds none",
            remedy="leave out data.loss, data.chat_template, data.columns and data.conversations, "
            "or give conversations (docs/fine-tuning.md)",
        )
    return Files(config)


def _has_validation(config: Config) -> bool:
    """Whether the settings call for a validation loss. No file is touched."""
    if config.train.eval_every == 0:
        return False
    return config.data.validation is not None or _held_out_share(config) > 0


def validation_of(
    config: Config, training: Corpus | None, trained: Mapping[str, int]
) -> Windows | Packed | None:
    """`trained` has, by a stream's digest, the highest `in_use` of the earlier runs.

    The order is fixed but spread, so that the first few sequences come from all over the data.
    """
    if not _has_validation(config):
        return None
    if config.data.validation is not None:
        return _validation_files(config)
    assert isinstance(training, Training)
    if not training.held_out:
        return None
    seen = trained.get(training.stream.digest(), 0)
    if isinstance(training, Conversations):
        if len(unseen := training.unseen(seen)):
            return for_validation(training.stream, unseen)
    else:
        first = max(training.whole, math.ceil(seen / training.seq_len))
        if count := max(training.whole + training.held_out - first, 0):
            return Windows(training.stream, first, count, _VALIDATION_SEED)
    raise UsageError(
        f"the run in {config.checkpoint.dir} has already trained on the part of data.path "
        "that would now be held out for validation",
        remedy="give other text as data.validation, or set train.eval_every=0",
    )


def _validation_files(config: Config) -> Windows | Packed:
    key = "data.validation"
    if files.are_conversations(config.data, key):
        scored = Chats(replace(config, data=replace(config.data, conversations=True)), key)
        scored.refuse_if_empty()
        return for_validation(scored, np.flatnonzero(scored.fits))
    stream = Stream(config, key)
    return Windows(stream, 0, _count_windows(stream), _VALIDATION_SEED)


def _report(config: Config, training: Training) -> None:
    if config.data.path is not None or training.stream.entry:
        say(training.stream.report())
    unit, count = "sequence", training.windows
    if isinstance(training, Conversations):
        unit, count = "conversation", len(training.trained)
        rows = f"{training.windows:,} rows of {training.seq_len}"
        say(f"  packed into {rows}, {training.fill:.1%} full")
    if training.held_out:
        total = count + training.held_out
        say(f"validation: {training.held_out:,} of {total:,} {unit}s are held out")
    elif _held_out_share(config):
        say(f"validation: none, because the data has only one {unit}")


def summary(training: Corpus) -> dict[str, Any] | None:
    """What summary.json says of the data."""
    if isinstance(training, Conversations):
        unit, trained, left_out = "conversations", len(training.trained), training.stream.unusable()
    elif isinstance(training, Files):
        unit, trained = "sequences", training.windows
        left_out = {"no_text": training.stream.entry["empty"] if training.stream.entry else 0}
    else:
        return None
    return {
        "unit": unit,
        "trained": trained,
        "held_out": training.held_out,
        "left_out": left_out,
        "left_out_files": len(training.stream.found.left_out),
        "seq_len": training.seq_len,
    }


def _refuse_unsettled(config: Config) -> None:
    """`plan` may lack the data, so the choices that suit it have passed over these faults."""
    for key, name in (("data.path", config.data.path), ("data.validation", config.data.validation)):
        if data_sets.pinned(name, key) != name:
            raise UsageError(
                f"{key}={name}: the hub did not answer at first", remedy="run it again"
            )
    if config.data.path is not None and not config.data.conversations:
        with contextlib.suppress(OSError):  # which the stream explains
            files.are_conversations(config.data, "data.path")


def prepare(config: Config) -> Corpus:
    """In the launcher, before any rank starts: tokenize, check, and say what will be read."""
    _refuse_unsettled(config)
    training = open_corpus(config)
    if isinstance(training, Training):
        training.stream.check()
        _report(config, training)
    if config.data.validation is not None and _has_validation(config):
        validation = _validation_files(config)
        validation.stream.check()
        say(validation.stream.report())
    elif config.train.eval_every and not _has_validation(config):
        warn("train.eval_every has no effect: no data is held out, and data.validation is not set")
    return training


def identity(config: Config, training: Corpus | None = None) -> dict[str, Any]:
    """By config key, what gives a position in the data its meaning."""
    path = tokens = None
    share = 0.0
    training = training or open_corpus(config)
    if isinstance(training, Training):
        path = training.stream.digest()
        tokens = None if training.stream.is_tokens else tokenizer.digest(config)
        share = _held_out_share(config) if training.held_out else 0.0
    return {
        "data.path": path,
        "data.synthetic": config.data.synthetic,
        "data.tokenizer": tokens,
        "data.held_out": share,
        "data.order": config.data.ordering,
        "train.seed": config.train.seed,
        "train.seq_len": config.train.seq_len,
    }


def stacked(rows: list[Any]) -> Any:
    """Sequences as one array, or as one Batch."""
    if not isinstance(rows[0], Batch):
        return np.stack(rows)
    return Batch(*(None if part[0] is None else np.stack(part) for part in zip(*rows, strict=True)))


@dataclass(frozen=True)
class Rows:
    """A global batch that reads only the rows it is asked for, and each only once."""

    corpus: Corpus
    first: int
    count: int
    part: str | None = None  # of a Batch
    _read: dict[range, Any] = field(default_factory=dict, compare=False, repr=False)

    def __getitem__(self, index: tuple[slice, slice]) -> np.ndarray:
        rows = range(self.first, self.first + self.count)[index[0]]
        if rows not in self._read:
            self._read[rows] = stacked([self.corpus.sequence(row) for row in rows])
        whole = self._read[rows]
        return (getattr(whole, self.part) if self.part else whole)[:, index[1]]

    def parts(self, like: Batch) -> Batch:
        """One for each part that `like` has. They share what is read."""
        named = like._asdict().items()
        return Batch(*(None if x is None else replace(self, part=name) for name, x in named))
