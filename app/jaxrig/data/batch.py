"""Rows: what a step trains on, how texts are packed into them, and the order of an epoch.

That order is a permutation that needs no table. Any rank can so find any step's rows at once,
however large the data is.
"""

import bisect
import hashlib
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_ROUNDS = 8  # of the shuffle


class Batch(NamedTuple):
    """The arrays are NumPy's or JAX's, each [rows, seq_len].

    Its loss is a sum over the tokens that count, divided by `count()`. So masks, microbatches,
    devices and validation all add up sums, and divide once. A part that is None is not in the
    compiled program at all.
    """

    tokens: Any
    targets: Any  # what follows each token
    weights: Any = None  # 1 where a target counts, else 0. None: all count.
    segments: Any = None  # a token attends only to those with its own number. None: to all.
    positions: Any = None  # for RoPE. None: they count from the row's start.

    @classmethod
    def of(cls, rows: Any) -> "Batch":
        """Plain text travels as one array, [rows, seq_len + 1]."""
        return rows if isinstance(rows, cls) else cls(rows[:, :-1], rows[:, 1:])

    def count(self) -> Any:  # type: ignore[override]
        return self.targets.size if self.weights is None else self.weights.sum()

    def of_rows(self, counted: np.ndarray) -> "Batch":
        """With only those rows counting. For NumPy's arrays."""
        weights = np.ones_like(self.targets) if self.weights is None else self.weights
        return self._replace(weights=weights * counted[:, None])


def pack(lengths: np.ndarray, room: int) -> tuple[np.ndarray, np.ndarray]:
    """The items in the order of their rows, and where each row starts in that order.

    The longest go first, each into the fullest row that takes it. Only the distinct amounts of
    free room are searched, and there are at most `room` of those, so the time is linear.
    """
    row_of, rows = np.empty(len(lengths), np.int64), 0
    amounts: list[int] = []
    rows_with: defaultdict[int, list[int]] = defaultdict(list)
    for item in np.argsort(-lengths.astype(np.int64), kind="stable"):
        length = int(lengths[item])
        place = bisect.bisect_left(amounts, length)
        if place == len(amounts):
            row, free, rows = rows, room, rows + 1
        else:
            free = amounts[place]
            row = rows_with[free].pop()
            if not rows_with[free]:
                del amounts[place]
        row_of[item], left = row, free - length
        if left:
            if not rows_with[left]:
                bisect.insort(amounts, left)
            rows_with[left].append(row)
    starts = np.concatenate([[0], np.cumsum(np.bincount(row_of, minlength=rows))])
    return np.argsort(row_of, kind="stable"), starts


def packed_row(texts: Sequence[tuple[np.ndarray, np.ndarray]], room: int, isolate: bool) -> Batch:
    """Of each text's ids and whether each counts. Its last token is only a target, and its first
    only an input. The padding is segment 0."""
    row, at = Batch(*np.zeros((len(Batch._fields), room), np.int32)), 0
    for number, (ids, counted) in enumerate(texts, 1):
        own = slice(at, at + len(ids) - 1)
        row.tokens[own], row.targets[own], row.weights[own] = ids[:-1], ids[1:], counted[1:]
        row.segments[own], row.positions[own] = number, np.arange(len(ids) - 1)
        at = own.stop
    return row if isolate else row._replace(segments=None, positions=None)


def isolated_row(window: np.ndarray, end: int) -> Batch:
    """Of seq_len + 1 tokens of a stream. Nothing predicts the token that follows an end."""
    tokens, places = window[:-1], np.arange(len(window) - 1)
    opens = np.concatenate([[True], tokens[:-1] == end])
    positions = places - np.maximum.accumulate(np.where(opens, places, 0))
    return Batch(tokens, window[1:], (tokens != end).astype(np.int32), np.cumsum(opens), positions)


def shuffled(index: int, count: int, seed: int, epoch: int) -> int:
    """A Feistel network permutes the numbers of an even count of bits, whatever hash it mixes in.
    A result that is too large goes through it again, which permutes those below `count`."""
    bits = max((count.bit_length() + 1) // 2, 2)
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for number in range(_ROUNDS):
            mixed = hashlib.blake2b(f"{seed} {epoch} {number} {right}".encode(), digest_size=8)
            left, right = right, left ^ (int.from_bytes(mixed.digest()) & mask)
        index = left << bits | right
        if index < count:
            return index


def strided(index: int, count: int, seed: int, epoch: int) -> int:
    """A long stride, prime to the count. It spreads well, but every epoch is much like the last."""
    shift, jitter = np.random.default_rng([seed, epoch]).random(2)
    stride = int(count * (0.6 + 0.03 * jitter))
    while math.gcd(stride, count) != 1:
        stride += 1
    return (int(shift * count) + index * stride) % count


ORDERS = {"shuffled": shuffled, "strided": strided}
