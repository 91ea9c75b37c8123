"""One rank's batches. They are loaded many to a block, since each block costs Ray Data some 20 ms."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from raytrain_app.core.batch import Batch
from raytrain_app.data.mixture import Mixture
from raytrain_app.data.plan import DataShard, Plan, ValidationPlan

_BLOCK_BYTES = 16 << 20
_BLOCK_BATCHES = 256


@dataclass(frozen=True)
class BatchStream:
    """Batches `first` up to `last`. Iterating loads them in this process; Ray Data runs `load` elsewhere."""

    mixture: Mixture
    plan: Plan
    share: DataShard
    first: int
    last: int

    @property
    def batch_bytes(self) -> int:
        sample = sum(np.dtype(c.dtype).itemsize * math.prod(c.shape) for c in self.mixture.spec.columns.values())
        return (sample + 64) * self.share.count(self.plan.size(0))

    def blocks(self, most: int = _BLOCK_BATCHES) -> Iterator[tuple[int, int]]:
        """Ranges of batches. A rank that has no place in a batch has none."""
        if self.batch_bytes:
            length = max(1, min(most, _BLOCK_BYTES // self.batch_bytes))
            yield from ((start, min(start + length, self.last)) for start in range(self.first, self.last, length))

    def load(self, first: int, last: int) -> Batch:
        return self.mixture.load(self.plan.indices(first, last, self.share), isinstance(self.plan, ValidationPlan))

    def rebatch(self, blocks: Iterable[Batch]) -> Iterator[Batch]:
        """Cuts rows into batches, however they were grouped on their way here."""
        incoming = iter(blocks)
        held, start = self.load(0, 0), 0
        for number in range(self.first, self.last):
            count = self.share.count(self.plan.size(number))
            while len(held) - start < count:
                rest, start = held.take(slice(start, None)), 0
                held = Batch.join([rest, next(incoming)]) if len(rest) else next(incoming)
            yield held.take(slice(start, start := start + count))

    def __iter__(self) -> Iterator[Batch]:
        return self.rebatch(self.load(first, last) for first, last in self.blocks(16))
