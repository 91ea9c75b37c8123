"""Which samples make up each batch: a pure function of the seed, the sources and the batch's number.

So the only data state of a run is its step, and the worker count decides only who computes which sample.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from raytrain_app.utils.hashing import keyed_hash, permute

_SHUFFLE, _TRAINING_NOISE, _VALIDATION_NOISE = range(3)


@dataclass(frozen=True)
class SampleIndices:
    """Samples as `position`s in their `source`'s training or validation part, with the `key` to their noise."""

    source: np.ndarray
    position: np.ndarray
    key: np.ndarray


@dataclass(frozen=True)
class DataShard:
    """Rank r of w takes places r, r + w, ... of a global batch, so every rank sees the whole mix."""

    rank: int = 0
    world_size: int = 1

    def count(self, batch_size: int) -> int:
        return len(range(self.rank, batch_size, self.world_size))


class TrainingPlan:
    def __init__(self, sizes: Sequence[int], weights: Sequence[float], batch_size: int, seed: int) -> None:
        self._sizes, self._batch_size, self._seed = list(sizes), batch_size, seed
        exact = [Fraction(str(weight)) for weight in weights]
        scale = np.lcm.reduce(np.array([each.denominator for each in exact], object))
        self._weights = [int(each * scale) for each in exact]

    def size(self, batch: int) -> int:
        return self._batch_size

    def indices(self, first: int, last: int, share: DataShard) -> SampleIndices:
        """A rank's samples of batches `first` up to `last`, counted from 0."""
        batches = np.arange(first, last)
        bounds = np.array([batch * self._batch_size for batch in range(first, last + 1)], object)
        taken = np.stack(_quotas(bounds, self._weights), axis=1).astype(np.int64)  # [batches + 1, sources]
        counts = np.diff(taken, axis=0).ravel()
        source = np.repeat(np.tile(np.arange(len(self._sizes)), len(batches)), counts)
        ordinal = np.repeat(taken[:-1].ravel() - (np.cumsum(counts) - counts), counts) + np.arange(len(source))
        places = np.arange(share.rank, self._batch_size, share.world_size)
        own = (np.arange(len(batches))[:, None] * self._batch_size + places).ravel()
        source, ordinal = source[own], ordinal[own]
        position = np.empty_like(ordinal)
        for each in np.unique(source):
            epoch, within = np.divmod(ordinal[source == each], self._sizes[each])
            position[source == each] = permute(within, self._sizes[each], keyed_hash(self._seed, _SHUFFLE, each, epoch))
        return SampleIndices(
            source, position, keyed_hash(self._seed, _TRAINING_NOISE, batches[:, None], places).ravel()
        )


def _quotas(totals: np.ndarray, weights: list[int]) -> list[np.ndarray]:
    """How many of the stream's first `totals` samples come from each source.

    Halving the sources and rounding at each level keeps every count rising and within a few samples of its share.
    """
    if len(weights) == 1:
        return [totals]
    half, whole = len(weights) // 2, max(1, sum(weights))
    left = (2 * totals * sum(weights[:half]) + whole) // (2 * whole)
    return _quotas(left, weights[:half]) + _quotas(totals - left, weights[half:])


class ValidationPlan:
    """Every held-out row once, in order, with noise that belongs to the row."""

    def __init__(self, sizes: Sequence[int], batch_size: int) -> None:
        self._ends, self._batch_size = np.cumsum(sizes), batch_size
        self._starts = self._ends - sizes
        self.rows = int(self._ends[-1])
        self.batches = -(-self.rows // batch_size)

    def size(self, batch: int) -> int:
        return min(self._batch_size, self.rows - batch * self._batch_size)

    def indices(self, first: int, last: int, share: DataShard) -> SampleIndices:
        places = np.arange(share.rank, self._batch_size, share.world_size)
        own = (np.arange(first, last)[:, None] * self._batch_size + places).ravel()
        own = own[own < self.rows]
        source = np.searchsorted(self._ends, own, side="right")
        position = own - self._starts[source]
        return SampleIndices(source, position, keyed_hash(_VALIDATION_NOISE, source, position))


Plan = TrainingPlan | ValidationPlan
