"""Sequences for training and validation, from files or a seed. Needs no JAX.

The files form one stream of tokens, cut into windows. Sequence n of a run is a fixed function of
n and the seed, so every rank reads only its own rows and any number of ranks sees the same data.
A held-out share is the last windows of the stream, so it does not depend on how files divide it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from jaxrig.config.schema import Config
from jaxrig.data import tokenizer
from jaxrig.data.order import ORDERS
from jaxrig.data.shards import Shard
from jaxrig.data.stream import Stream
from jaxrig.errors import UsageError, say, warn

__all__ = ["Corpus", "Files", "Rows", "Shard", "Synthetic", "Windows"]
__all__ += ["has_validation", "identity", "open_corpus", "open_validation", "prepare"]

DEFAULT_HELD_OUT = 0.01
_VALIDATION_SEED = 0


class Corpus(Protocol):
    def sequence(self, number: int) -> np.ndarray:
        """The seq_len + 1 tokens of the run's sequence `number`."""


class Synthetic:
    def __init__(self, config: Config) -> None:
        self.config = config

    def sequence(self, number: int) -> np.ndarray:
        generator = np.random.default_rng([self.config.train.seed, number])
        return generator.integers(self.config.model.vocab, size=self.config.train.seq_len + 1)


class Windows:
    """Some windows of a stream, in an order that is new in each epoch."""

    def __init__(
        self, stream: Stream, first: int, windows: int, seed: int, order: str = "strided"
    ) -> None:
        self.stream, self.first, self.windows, self.seed = stream, first, windows, seed
        self.seq_len, self._order = stream.config.train.seq_len, ORDERS[order]

    def sequence(self, number: int) -> np.ndarray:
        epoch, index = divmod(number, self.windows)
        window = self.first + self._order(index, self.windows, self.seed, epoch)
        return self.stream.read(window * self.seq_len, self.seq_len + 1)


class Files(Windows):
    """The windows of data.path that are for training."""

    def __init__(self, config: Config) -> None:
        stream = Stream(config)
        windows = _count_windows(stream)
        self.held_out = _held_out_windows(config, windows)
        super().__init__(
            stream, 0, windows - self.held_out, config.train.seed, config.data.ordering
        )
        self.vocab, self.shards, self.starts = config.model.vocab, stream.shards, stream.starts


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
    return Synthetic(config) if config.data.synthetic else Files(config)


def has_validation(config: Config) -> bool:
    """Whether the settings call for a validation loss. No file is touched."""
    if config.train.eval_every == 0:
        return False
    return config.data.validation is not None or _held_out_share(config) > 0


def open_validation(config: Config) -> Windows | None:
    """None where there is no validation, or too little data for one that was not asked for."""
    if not has_validation(config):
        return None
    return validation_of(config, None if config.data.validation else Files(config), {})


def validation_of(
    config: Config, training: Corpus | None, trained: Mapping[str, int]
) -> Windows | None:
    """`trained` tells, by a stream's digest, how many of its first tokens earlier runs drew on.

    The order is fixed but spread, so that the first few sequences come from all over the data.
    """
    if not has_validation(config):
        return None
    if config.data.validation is not None:
        stream = Stream(config, "data.validation")
        return Windows(stream, 0, _count_windows(stream), _VALIDATION_SEED)
    assert isinstance(training, Files)
    if not training.held_out:
        return None
    end = training.windows + training.held_out
    unseen = -(-trained.get(training.stream.digest(), 0) // training.seq_len)
    first = max(training.windows, unseen)
    if first >= end:
        raise UsageError(
            f"the run in {config.checkpoint.dir} has already trained on the end of data.path, "
            "which would now be held out for validation",
            remedy="give other text as data.validation, or set train.eval_every=0",
        )
    return Windows(training.stream, first, end - first, _VALIDATION_SEED)


def prepare(config: Config) -> None:
    """In the launcher, before any rank starts: tokenize, check, and say what will be read."""
    trained = set()
    if not config.data.synthetic:
        training = Files(config)
        training.stream.check()
        trained = {path.resolve() for path in training.stream.found.kinds}
        if config.data.path is not None or training.stream.entry:
            say(training.stream.report())
        if training.held_out:
            total = training.windows + training.held_out
            say(f"validation: the last {training.held_out:,} of {total:,} sequences are held out")
        elif _held_out_share(config):
            say("validation: none, because the data has only one sequence")
    if config.data.validation is not None and (validation := open_validation(config)):
        validation.stream.check()
        say(validation.stream.report())
        if both := [path for path in validation.stream.found.kinds if path.resolve() in trained]:
            warn(f"{both[0]} is also trained on, so the validation loss will be too low")
    elif config.train.eval_every and not has_validation(config):
        warn("train.eval_every has no effect: no data is held out, and data.validation is not set")


def identity(config: Config, training: Corpus | None = None) -> dict[str, Any]:
    """By config key, what gives a position in the data its meaning."""
    path = tokens = None
    share = 0.0
    training = training or open_corpus(config)
    if isinstance(training, Files):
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


@dataclass(frozen=True)
class Rows:
    """A global batch that reads only the rows it is asked for."""

    corpus: Corpus
    first: int
    count: int

    def __getitem__(self, index: tuple[slice, slice]) -> np.ndarray:
        rows = range(self.first, self.first + self.count)[index[0]]
        return np.stack([self.corpus.sequence(row) for row in rows])[:, index[1]]
