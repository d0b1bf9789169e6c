"""The order in which an epoch reads its sequences: a permutation that needs no table.

Any rank can so find any step's rows at once, however large the data is.
"""

import hashlib
import math

import numpy as np

_ROUNDS = 8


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
