"""Holds out rows of a table that is read in shards.

The held-out rows come from few shards, so that a validation reads few. Those shards keep about half of their rows for
training, so that a class which lies in one shard is still learnt.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from raytrain_app.data.split import ShardSubset, ShuffledSubset, Split, split_rows
from raytrain_app.data.streaming.shuffle import UNCOUNTED

# A file whose format does not say how many rows it has numbers them from its own number times this.
ROWS_PER_FILE = 10**9
_HELD_OUT_SHARE = 0.5


class ShardSplit(NamedTuple):
    split: Split
    # This says how many rows of each shard are held out.
    validation_sizes: np.ndarray


def spread(count: int, among: int) -> list[int]:
    """Returns up to `count` evenly spaced numbers below `among`. Two or more include the first and the last."""
    return sorted(set(np.linspace(among - 1, 0, min(count, among)).round().astype(int).tolist()))


def validation_shard_count(shard_count: int, fraction: float) -> int:
    return min(shard_count, math.ceil(round(shard_count * fraction / _HELD_OUT_SHARE, 6)))


def split_shards(
    start_rows: np.ndarray, sizes: np.ndarray, total_rows: int, chosen: Sequence[int], fraction: float
) -> ShardSplit:
    """Holds out rows of the `chosen` shards, which are counted. `total_rows` is an estimate unless all shards are.

    It holds out less than the fraction if those shards are too few for it.
    """
    chosen_rows = max(1, int(sizes[list(chosen)].sum()))
    max_share = _HELD_OUT_SHARE if len(chosen) < validation_shard_count(len(sizes), fraction) else (1 + fraction) / 2
    share = min(fraction * total_rows / chosen_rows, max(fraction, max_share))
    training_parts: dict[int, ShuffledSubset] = {}
    validation_parts: dict[int, ShuffledSubset] = {}
    validation_sizes = sizes.copy() if fraction == 1 else np.zeros_like(sizes)
    for shard in chosen:
        if fraction < 1 and sizes[shard]:
            training, validation = split_rows(int(sizes[shard]), share)
            assert isinstance(training, ShuffledSubset) and isinstance(validation, ShuffledSubset)
            training_parts[shard] = training
            validation_parts[shard] = validation
            validation_sizes[shard] = len(validation)

    held_out = int(validation_sizes.sum())
    spans = np.where(sizes == UNCOUNTED, ROWS_PER_FILE, sizes - validation_sizes)
    is_estimate = bool((sizes == UNCOUNTED).any())
    split = Split(
        training=ShardSubset(start_rows, _starts(spans), training_parts, total_rows - held_out, is_estimate),
        validation=ShardSubset(start_rows, _starts(validation_sizes), validation_parts, held_out),
    )
    return ShardSplit(split, validation_sizes)


def _starts(sizes: np.ndarray) -> np.ndarray:
    return np.cumsum(sizes) - sizes
