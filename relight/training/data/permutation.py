"""Shuffles an epoch for `Sampler` without storing the order, so its size costs no memory.

A Feistel network maps each position directly to the index of the sample at that position.
"""

import hashlib
import math

import numpy as np
from numpy.typing import NDArray

ROUNDS = 8

Numbers = NDArray[np.uint64]


def permuted(positions: range, size: int, key: str) -> list[int]:
    """Return the items at `positions` in the permutation of `range(size)` that `key` selects."""
    round_keys = np.frombuffer(hashlib.shake_128(key.encode()).digest(8 * ROUNDS), dtype="<u8")
    values = np.arange(positions.start, positions.stop, dtype=np.uint64)
    values = _feistel(values, size, round_keys)
    # The network permutes a grid that is a little larger than `size`. Sending the values that
    # land outside through it again, until they are inside, keeps it one to one.
    while (outside := values >= size).any():
        values[outside] = _feistel(values[outside], size, round_keys)
    result: list[int] = values.tolist()
    return result


def _feistel(values: Numbers, size: int, round_keys: Numbers) -> Numbers:
    side = np.uint64(math.isqrt(size - 1) + 1)
    row, column = np.divmod(values, side)
    for key in round_keys:
        row, column = column, (row + _scrambled(column + key) % side) % side
    return np.asarray(row * side + column)


def _scrambled(values: Numbers) -> Numbers:
    """Mix the bits of each value with SplitMix64's finaliser."""
    values = (values ^ (values >> 30)) * 0xBF58476D1CE4E5B9
    values = (values ^ (values >> 27)) * 0x94D049BB133111EB
    return np.asarray(values ^ (values >> 31), dtype=np.uint64)
