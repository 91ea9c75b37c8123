"""Stateless randomness: everything random in a run is a hash of the seed and a position."""

import numpy as np
from numpy.typing import ArrayLike

# The constants of Steele, Lea and Flood's SplitMix64.
GOLDEN = 0x9E3779B97F4A7C15
ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
LAST_SHIFT = 31


def keyed_hash(*parts: ArrayLike) -> np.ndarray:
    """A 64-bit hash of non-negative integers, broadcast over arrays. It has at least one dimension."""
    state = np.zeros(1, np.uint64)
    for part in parts:
        state = state + (np.atleast_1d(part).astype(np.uint64) + np.uint64(1)) * np.uint64(GOLDEN)
        for shift, multiplier in ROUNDS:
            state = (state ^ (state >> np.uint64(shift))) * np.uint64(multiplier)
        state ^= state >> np.uint64(LAST_SHIFT)
    return state


def uniform(keys: np.ndarray, draw: int) -> np.ndarray:
    """A number from 0 up to 1 for each key."""
    return (keyed_hash(keys, draw) >> np.uint64(11)) * 2.0**-53


def permute(positions: np.ndarray, size: int, key: np.ndarray) -> np.ndarray:
    """Where a shuffle of `range(size)` sends `positions`, without building it. `key` broadcasts against them.

    A Feistel network permutes the next power of four, and values that land beyond `size` go through it again.
    """
    half = np.uint64(max(1, ((size - 1).bit_length() + 1) // 2))
    low = (np.uint64(1) << half) - np.uint64(1)
    values = positions.astype(np.uint64)
    keys = np.broadcast_to(key, values.shape)
    pending = np.arange(len(values))
    while len(pending):
        left, right, own = values[pending] >> half, values[pending] & low, keys[pending]
        for turn in range(6):
            left, right = right, left ^ (keyed_hash(own + (right << np.uint64(3)) + np.uint64(turn)) & low)
        values[pending] = (left << half) | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)
