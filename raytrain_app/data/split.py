"""Divides a source's rows between training and validation.

The split does not depend on `run.seed`, so that runs on the same data can be compared. A subset maps its own
positions, from 0 up to its length, to rows of the store. It never holds a list of all its rows.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from raytrain_app.utils.hashing import keyed_hash, permute

# Limiting the denominator makes the float 0.1 exactly one tenth.
_MAX_DENOMINATOR = 10**6


@dataclass(frozen=True)
class EpisodeSubset:
    """Some whole episodes of a store."""

    # The row of the store at which each episode starts.
    start_rows: np.ndarray
    # The position in this subset at which each episode starts, and then the subset's length.
    start_positions: np.ndarray

    @classmethod
    def from_lengths(cls, start_rows: np.ndarray, lengths: np.ndarray) -> "EpisodeSubset":
        return cls(start_rows=start_rows, start_positions=np.concatenate([[0], np.cumsum(lengths)]))

    def __len__(self) -> int:
        return int(self.start_positions[-1])

    def rows(self, positions: np.ndarray) -> np.ndarray:
        """Returns the store's row for each position in this subset."""
        episodes = np.searchsorted(self.start_positions, positions, side="right") - 1
        return self.start_rows[episodes] + positions - self.start_positions[episodes]


@dataclass(frozen=True)
class ShuffledSubset:
    """A slice of one fixed shuffle of a table's rows. Taking every nth row could fall in step with their order."""

    total_rows: int
    start: int
    length: int

    def __len__(self) -> int:
        return self.length

    def rows(self, positions: np.ndarray) -> np.ndarray:
        """Returns the store's row for each position in this subset. A subset of all the rows keeps their order."""
        if self.length == self.total_rows:
            return positions
        return permute(self.start + positions, self.total_rows, keyed_hash(0))


@dataclass(frozen=True)
class ShardSubset:
    """Some rows of a table that is read in shards.

    A shard that has not been counted takes up more positions than it can have rows, so its own are not all in use.
    """

    # The source's row at which each shard starts.
    start_rows: np.ndarray
    # The position in this subset at which each shard starts.
    start_positions: np.ndarray
    # This has the subset's part of each shard that is split, by the shard's number. It has all or none of any other.
    split_shards: Mapping[int, ShuffledSubset]
    length: int
    # This is true if the length was worked out from the sizes of the files.
    is_estimate: bool = False

    def __len__(self) -> int:
        return self.length

    def rows(self, positions: np.ndarray) -> np.ndarray:
        """Returns the source's row for each position in this subset."""
        shards = np.searchsorted(self.start_positions, positions, side="right") - 1
        rows_in_shard = positions - self.start_positions[shards]
        for shard in np.unique(shards).tolist():
            if shard in self.split_shards:
                rows_in_shard[shards == shard] = self.split_shards[shard].rows(rows_in_shard[shards == shard])
        return self.start_rows[shards] + rows_in_shard


Subset = EpisodeSubset | ShuffledSubset | ShardSubset


class Split(NamedTuple):
    """Two subsets that together hold each row of a store once."""

    training: Subset
    validation: Subset


def split_episodes(episode_starts: np.ndarray, validation_fraction: float) -> Split:
    """Holds out evenly spaced episodes: at a fraction of 0.1, the 10th, the 20th and so on.

    `episode_starts` has the first row of each episode, and then the number of rows.
    """
    fraction = Fraction(validation_fraction).limit_denominator(_MAX_DENOMINATOR)
    # Element n is how many of the first n episodes are held out.
    held_out_counts = np.arange(len(episode_starts)) * fraction.numerator // fraction.denominator
    is_held_out = np.diff(held_out_counts) > 0
    # With too few episodes for the fraction to reach one, the last is held out.
    if validation_fraction and len(is_held_out) > 1 and not is_held_out.any():
        is_held_out[-1] = True
    # The first episode is always trained on, so the training subset is never empty.
    is_held_out[0] = False

    start_rows = episode_starts[:-1]
    lengths = np.diff(episode_starts)
    return Split(
        training=EpisodeSubset.from_lengths(start_rows[~is_held_out], lengths[~is_held_out]),
        validation=EpisodeSubset.from_lengths(start_rows[is_held_out], lengths[is_held_out]),
    )


def split_rows(total_rows: int, validation_fraction: float) -> Split:
    """Holds out a fixed random choice of rows. Any fraction above 0 takes at least one, if that leaves one to train."""
    validation_rows = 0
    if validation_fraction:
        validation_rows = max(1, round(total_rows * validation_fraction))
        validation_rows = min(validation_rows, total_rows - 1)
    return _split_shuffled(total_rows, validation_rows)


def hold_out_all(total_rows: int) -> Split:
    """Returns the split of a source that is used only for validation."""
    return _split_shuffled(total_rows, validation_rows=total_rows)


def _split_shuffled(total_rows: int, validation_rows: int) -> Split:
    return Split(
        training=ShuffledSubset(total_rows, start=validation_rows, length=total_rows - validation_rows),
        validation=ShuffledSubset(total_rows, start=0, length=validation_rows),
    )
