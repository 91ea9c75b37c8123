"""One rank's batches, for training or for validation.

Many batches are loaded together as one block, because each block costs Ray Data about 20 ms.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from raytrain_app.core.batch import Batch
from raytrain_app.data.mixture import Mixture
from raytrain_app.data.plan import DataShard, Plan, ValidationPlan

_BLOCK_BYTES = 16 << 20
_MAX_BATCHES_PER_BLOCK = 256
# Blocks are smaller when the rank loads them itself, because its step waits for the whole block.
_MAX_BATCHES_PER_IN_PROCESS_BLOCK = 16
# This is a rough allowance for a sample's tags and token counts.
_OVERHEAD_BYTES_PER_SAMPLE = 64


@dataclass(frozen=True)
class BatchStream:
    """A rank's shards of the batches numbered from `start` up to, but not including, `stop`.

    Iterating loads them in this process. Ray Data instead runs `load` in other processes, for each range that
    `blocks` yields, and the rank passes the results to `rebatch`.
    """

    mixture: Mixture
    plan: Plan
    shard: DataShard
    start: int
    stop: int

    @property
    def batch_bytes(self) -> int:
        """The approximate size of this rank's shard of one batch."""
        sample_bytes = _OVERHEAD_BYTES_PER_SAMPLE
        for column in self.mixture.spec.columns.values():
            sample_bytes += np.dtype(column.dtype).itemsize * math.prod(column.shape)
        return sample_bytes * self._shard_size(batch_number=0)

    def blocks(self, max_batches: int = _MAX_BATCHES_PER_BLOCK) -> Iterator[tuple[int, int]]:
        """Yields the start and the stop of each block's range of batches. A rank with an empty shard has no blocks."""
        batch_bytes = self.batch_bytes
        if batch_bytes == 0:
            return
        batches_per_block = max(1, min(max_batches, _BLOCK_BYTES // batch_bytes))
        for block_start in range(self.start, self.stop, batches_per_block):
            yield block_start, min(block_start + batches_per_block, self.stop)

    def load(self, start: int, stop: int) -> Batch:
        """Returns this rank's samples of the batches in `range(start, stop)`, as one block."""
        indices = self.plan.indices(start, stop, self.shard)
        return self.mixture.load(indices, is_validation=isinstance(self.plan, ValidationPlan))

    def rebatch(self, blocks: Iterable[Batch]) -> Iterator[Batch]:
        """Cuts the blocks into batches. Ray Data may have regrouped the rows, so a batch can span several blocks."""
        remaining_blocks = iter(blocks)
        # The buffer starts as an empty block that has every column, which also serves a rank with an empty shard.
        buffer = self.load(start=0, stop=0)
        offset = 0
        for batch_number in range(self.start, self.stop):
            shard_size = self._shard_size(batch_number)
            while len(buffer) - offset < shard_size:
                leftover = buffer.take(slice(offset, None))
                block = next(remaining_blocks)
                buffer = Batch.join([leftover, block]) if len(leftover) else block
                offset = 0
            yield buffer.take(slice(offset, offset + shard_size))
            offset += shard_size

    def __iter__(self) -> Iterator[Batch]:
        ranges = self.blocks(max_batches=_MAX_BATCHES_PER_IN_PROCESS_BLOCK)
        return self.rebatch(self.load(start, stop) for start, stop in ranges)

    def _shard_size(self, batch_number: int) -> int:
        return self.shard.size(self.plan.global_batch_size(batch_number))
