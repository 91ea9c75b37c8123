"""Stateless randomness. Everything random in a run is a hash of the seed and a position.

Any worker can therefore compute any step's samples and noise, and a checkpoint needs no generator state for them.
"""

import numpy as np
from numpy.typing import ArrayLike

# These are the constants of Steele, Lea and Flood's SplitMix64. Each mixing round has a shift and a multiplier.
GOLDEN_GAMMA = 0x9E3779B97F4A7C15
MIXING_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
LAST_SHIFT = 31

_FLOAT64_PRECISION_BITS = 53
_FEISTEL_ROUNDS = 6
# This many bits hold the number of a Feistel round.
_ROUND_NUMBER_BITS = 3


def keyed_hash(*parts: ArrayLike) -> np.ndarray:
    """Returns a 64-bit hash of non-negative integers. Arrays broadcast, and the result has at least one dimension."""
    state = np.zeros(1, np.uint64)
    for part in parts:
        # Adding one keeps a part of zero from leaving the state at zero.
        counter = np.atleast_1d(part).astype(np.uint64) + np.uint64(1)
        state = state + counter * np.uint64(GOLDEN_GAMMA)
        for shift, multiplier in MIXING_ROUNDS:
            state = (state ^ (state >> np.uint64(shift))) * np.uint64(multiplier)
        state ^= state >> np.uint64(LAST_SHIFT)
    return state


def uniform(keys: np.ndarray, draw: int) -> np.ndarray:
    """Returns a float64 in [0, 1) for each key. Each value of `draw` gives independent numbers for the same keys."""
    top_bits = keyed_hash(keys, draw) >> np.uint64(64 - _FLOAT64_PRECISION_BITS)
    return top_bits * 2.0**-_FLOAT64_PRECISION_BITS


def permute(positions: np.ndarray, size: int, key: np.ndarray) -> np.ndarray:
    """Returns where a shuffle of `range(size)` sends `positions`, without building the whole shuffle.

    `key` selects the shuffle, and broadcasts against `positions`. A Feistel network permutes the numbers below the
    next power of four. A value that lands at `size` or beyond goes through it again, which is called cycle walking.
    """
    index_bits = (size - 1).bit_length()
    half_bits = np.uint64(max(1, (index_bits + 1) // 2))
    values = positions.astype(np.uint64)
    keys = np.broadcast_to(key, values.shape)
    pending = np.arange(len(values))
    while len(pending):
        permuted = _feistel(values[pending], keys[pending], half_bits)
        values[pending] = permuted
        pending = pending[permuted >= size]
    return values.astype(np.int64)


def _feistel(values: np.ndarray, keys: np.ndarray, half_bits: np.uint64) -> np.ndarray:
    """Applies a keyed permutation to numbers that have twice `half_bits` bits."""
    half_mask = (np.uint64(1) << half_bits) - np.uint64(1)
    left = values >> half_bits
    right = values & half_mask
    for round_number in range(_FEISTEL_ROUNDS):
        round_input = keys + (right << np.uint64(_ROUND_NUMBER_BITS)) + np.uint64(round_number)
        next_right = left ^ (keyed_hash(round_input) & half_mask)
        left = right
        right = next_right
    return (left << half_bits) | right
