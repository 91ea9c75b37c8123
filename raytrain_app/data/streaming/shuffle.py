"""The order of a source's rows when only a few shards can be at hand at once.

Each epoch deals the shards out to windows, and shuffles the rows of each window together. The shards are first cut
into as many runs of neighbours as a window has places, and every window gets one shard of each run. So a window spans
the whole source, also if that is sorted by class or by date.

The order is a pure function of the key and the shards' sizes. It needs the size of a shard only once it reaches that
shard's window, so a run can start before its tar files have been counted.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

import numpy as np

from raytrain_app.utils.hashing import keyed_hash, permute

UNCOUNTED = -1
_NO_SHARD = -1
# Each use of `keyed_hash` mixes in its own number, so that they are independent.
_SHARDS = 0
_ROWS = 1
# The next window is fetched once this share of a window has been read. By then no reader needs the previous one.
FETCH_AHEAD_AT = 0.5


class Shards(Protocol):
    """What the shuffle asks of a source."""

    @property
    def training_sizes(self) -> np.ndarray:
        """The number of rows that each shard has to train on, or `UNCOUNTED`."""

    def count(self, shards: Sequence[int]) -> None:
        """Fills in `training_sizes` for at least these shards."""

    def fetch_ahead(self, shards: Sequence[int]) -> None:
        """Is told which shards will be needed next."""


@dataclass(frozen=True, eq=False)
class ShardShuffle:
    shards: Shards
    # The position in the source's training subset at which each shard's rows start.
    start_positions: np.ndarray
    # A window has this many shards.
    width: int
    # All readers must be within this many rows of each other, or else they evict each other's shards. It is None if
    # the whole source fits in the cache.
    max_rows_ahead: int | None

    def locate(self, ordinals: np.ndarray, key: int) -> tuple[np.ndarray, np.ndarray]:
        """Takes how many samples the source has supplied before each one. Returns their epochs and their positions."""
        last_ordinal = int(ordinals.max())
        first_ends = self._window_ends(self._windows(key, epoch=0), past=last_ordinal)
        # If the last ordinal is within the counted windows of the first epoch, then so are all, and the sum is unused.
        epochs, offsets = np.divmod(ordinals, first_ends[-1])
        positions = np.empty_like(ordinals)
        for epoch in np.unique(epochs).tolist():
            windows = self._windows(key, epoch)
            in_epoch = np.flatnonzero(epochs == epoch)
            ends = self._window_ends(windows, past=int(offsets[in_epoch].max()))
            starts = np.concatenate([[0], ends[:-1]])
            numbers = np.searchsorted(ends, offsets[in_epoch], side="right")
            for number in np.unique(numbers).tolist():
                selected = in_epoch[numbers == number]
                row_key = keyed_hash(key, _ROWS, epoch, number)
                positions[selected] = self._positions(windows[number], offsets[selected] - starts[number], row_key)

        # The loops have ended at the window of the last sample.
        share_read = (offsets[selected].max() - starts[number]) / (ends[number] - starts[number])
        # Samples of several windows already need all the room that there is.
        if share_read >= FETCH_AHEAD_AT and len(selected) == len(ordinals):
            following = windows[number + 1] if number + 1 < len(windows) else self._windows(key, epoch + 1)[0]
            self.shards.fetch_ahead(following[following != _NO_SHARD].tolist())
        return epochs, positions

    def _windows(self, key: int, epoch: int) -> np.ndarray:
        return _deal(len(self.shards.training_sizes), self.width, key, epoch)

    def _window_ends(self, windows: np.ndarray, past: int) -> np.ndarray:
        """Returns where in the epoch each window ends. It may stop at any window that ends beyond `past`."""
        while True:
            sizes = np.where(windows == _NO_SHARD, 0, self.shards.training_sizes[windows])
            uncounted = np.flatnonzero((sizes == UNCOUNTED).any(axis=1))
            counted = uncounted[0] if len(uncounted) else len(windows)
            ends = np.cumsum(sizes[:counted].sum(axis=1))
            if counted == len(windows) or (counted and ends[-1] > past):
                return ends
            self.shards.count(windows[counted][sizes[counted] == UNCOUNTED].tolist())

    def _positions(self, window: np.ndarray, offsets: np.ndarray, key: np.ndarray) -> np.ndarray:
        shards = window[window != _NO_SHARD]
        sizes = self.shards.training_sizes[shards]
        ends = np.cumsum(sizes)
        shuffled = permute(offsets, int(ends[-1]), key)
        places = np.searchsorted(ends, shuffled, side="right")
        return self.start_positions[shards[places]] + shuffled - (ends - sizes)[places]


@lru_cache(256)
def _deal(shard_count: int, width: int, key: int, epoch: int) -> np.ndarray:
    """Returns the shards of an epoch's windows, as an array of `[windows, width]` that is padded with `_NO_SHARD`."""
    window_count = -(-shard_count // width)
    run_bounds = np.arange(width + 1) * shard_count // width
    numbers, runs = np.divmod(np.arange(window_count * width), width)
    places = permute(numbers, window_count, keyed_hash(key, _SHARDS, epoch, runs))
    shards = run_bounds[runs] + places
    return np.where(shards < run_bounds[runs + 1], shards, _NO_SHARD).reshape(window_count, width)
