"""Conversations for training and validation, packed whole into rows. Needs no JAX.

The rows are a fixed function of the conversations' lengths, so all ranks make the same ones, and a
place in the data is still a count of rows. Each epoch reads them in a new order.

A conversation is held out if the hash of its messages is high. So its place in the file does not
matter, adding others does not move it to the other side, and its copies are on its own side.
"""

import math
import textwrap
from typing import Any

import numpy as np

from jaxrig.config.schema import Config
from jaxrig.data import chat_cache, packing
from jaxrig.data.batch import Batch
from jaxrig.data.packing import ORDERS
from jaxrig.data.records import READERS
from jaxrig.data.shards import Shard
from jaxrig.data.stream import Stream
from jaxrig.util.errors import UsageError

_HASHES = 2**32
_TOO_LONG = "conversations longer than a row, which are left out"


class Chats(Stream):
    """Its values are those of the cache: twice an id, and one more where that counts."""

    def __init__(self, config: Config, key: str = "data.path") -> None:
        super().__init__(config, key)
        self.lengths = np.fromfile(self._path.with_suffix(".lengths"), chat_cache.DTYPE)
        self.ends = np.cumsum(self.lengths, dtype=np.int64)
        self.fits = (self.lengths > 1) & (self.lengths <= config.train.seq_len + 1)

    def _shards(self) -> list[Shard]:
        self.found.leave_out(
            "not conversations", lambda path: self.found.kinds[path] not in READERS
        )
        self._path, self.chats = chat_cache.tokenized(self.found.kinds, self.config)
        return [Shard(self._path, chat_cache.DTYPE, 0, self.chats["tokens"])]

    def _check_ids(self, ids: np.ndarray, shard: Shard, start: int) -> None:
        super()._check_ids(ids >> 1, shard, start)

    def end_tokens(self) -> list[int]:
        return self.chats["end_tokens"]

    def conversation(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Its ids, and whether each counts."""
        length = int(self.lengths[number])
        values = self.read(int(self.ends[number]) - length, length)
        return values >> 1, values & 1

    def hashes(self) -> np.ndarray:
        return np.fromfile(self._path.with_suffix(".hashes"), chat_cache.DTYPE).astype(np.int64)

    def unusable(self) -> dict[str, int]:
        """How many conversations are left out, by the reason."""
        remarks = self.chats["remarks"]
        too_long = int(np.count_nonzero(self.lengths > self.config.train.seq_len + 1))
        return {
            "too_long": too_long + remarks.get(chat_cache.FAR_TOO_LONG, 0),
            "no_answer": remarks.get(chat_cache.NO_ANSWER, 0) + int((self.lengths <= 1).sum()),
        }

    @property
    def total(self) -> int:
        """The conversations in the files, usable or not."""
        return int(self.fits.sum()) + sum(self.unusable().values())

    def _remarks(self) -> list[str]:
        remarks = [f"{what}: {count:,}" for what, count in self.chats["remarks"].items()]
        if too_long := np.count_nonzero(self.lengths > self.config.train.seq_len + 1):
            enough = int(self.lengths.max()) // 2 * 2
            remarks.append(f"{_TOO_LONG}: {too_long:,}; train.seq_len={enough} takes them all")
        return remarks

    def refuse_if_many_are_left_out(self) -> None:
        unusable, most = self.unusable(), self.config.data.most_left_out
        left_out = sum(unusable.values())
        if left_out <= most * self.total:
            return
        mend = "give each an assistant's answer"
        if unusable["too_long"] > unusable["no_answer"]:
            mend = "raise train.seq_len, or shorten them"
        raise UsageError(
            f"{left_out:,} of the {self.total:,} conversations of {self.key}={self.pattern} would "
            f"be left out, which is over {most:.0%}",
            found="; ".join(self._remarks()),
            remedy=f"{mend}; to train without them, set "
            f"data.most_left_out={math.ceil(100 * left_out / self.total) / 100:g}",
        )

    def refuse_if_empty(self) -> None:
        if not self.fits.any():
            raise UsageError(
                f"{self.key}={self.pattern} has no conversation to use",
                found="; ".join(self._remarks()),
                remedy="give conversations with an assistant's answer, or raise train.seq_len",
            )

    def report(self) -> str:
        chats, used = self.chats, int(self.fits.sum())
        amount = f"{int(self.lengths[self.fits].sum()):,} tokens of {used:,} conversations"
        if used < self.total:
            amount += f" ({self.total - used:,} more are left out)"
        lines = [
            f"{self.key}: {amount}; {chats['counted'] / self.tokens:.0%} of them count in the loss",
            *self._file_lines(self.found.kinds),
            *(f"  {remark}" for remark in self._remarks()),
        ]
        if self.key == "data.path":
            lines += ["  the first, with what counts in «marks»:"]
            lines += [textwrap.indent(chats["example"].rstrip(), "  | ", lambda _: True)]
        return "\n".join(lines)


class Packed:
    """Those of the conversations `numbers` that fit a row."""

    def __init__(self, stream: Chats, numbers: Any, seed: int, order: str) -> None:
        self.stream, self.seed, self._order = stream, seed, ORDERS[order]
        self.seq_len, numbers = stream.config.train.seq_len, np.asarray(numbers, np.int64)
        numbers = numbers[stream.fits[numbers]]
        places = stream.lengths[numbers] - 1
        in_rows, self._starts = packing.pack(places, self.seq_len)
        self.numbers, self.windows = numbers[in_rows], len(self._starts) - 1
        self.fill = int(places.sum()) / max(self.windows * self.seq_len, 1)

    def sequence(self, number: int) -> Batch:
        epoch, index = divmod(number, self.windows)
        row = self._order(index, self.windows, self.seed, epoch)
        own = self.numbers[self._starts[row] : self._starts[row + 1]]
        texts = list(map(self.stream.conversation, own))
        return packing.packed_row(texts, self.seq_len, self.stream.config.data.isolates)


class Conversations(Packed):
    """Those of data.path that are for training. About `share` of them are held out.

    Each has a key, and those with the highest keys are held out. `in_use` is the highest key that
    is trained on, so a resume can tell which ones its earlier runs have never seen.
    """

    def __init__(self, config: Config, share: float) -> None:
        stream = Chats(config)
        stream.refuse_if_empty()
        usable = np.flatnonzero(stream.fits)
        if config.data.split == "end":
            self._keys = stream.ends
            wanted = max(1, int(share * len(usable)))
        else:
            self._keys = stream.hashes()
            wanted = max(1, int((self._keys[usable] >= (1 - share) * _HASHES).sum()))
        keys = self._keys[usable]
        is_held = keys >= np.sort(keys)[-wanted]
        if not share or is_held.all():
            is_held[:] = False
        self.trained, self.rest = usable[~is_held], usable[is_held]
        self.held_out = len(self.rest)
        super().__init__(stream, self.trained, config.train.seed, config.data.ordering)
        self.in_use = int(self._keys[self.trained].max())

    def unseen(self, in_use: int) -> np.ndarray:
        """The held-out conversations that a run with that `in_use` did not train on."""
        return self.rest[self._keys[self.rest] > in_use]


def for_validation(stream: Chats, numbers: np.ndarray) -> Packed:
    """train.eval_sequences of them, from all over. Which ones does not depend on the packing."""
    wanted = min(len(numbers), stream.config.train.eval_sequences)
    return Packed(stream, numbers[np.arange(wanted) * len(numbers) // wanted], 0, "strided")
