"""Chooses the few batches that stand for a whole run.

Each rank's batch is as large as the shard of a real worker, even if the job has one worker or a hundred. A model then
meets the batch sizes and needs the memory that it will in training.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from raytrain_app.commands.dry_run.placement import worker_range
from raytrain_app.core.batch import Batch
from raytrain_app.data.plan import DataShard, SampleIndices, TrainingPlan, ValidationPlan
from raytrain_app.data.source import PreparedSource
from raytrain_app.data.split import Subset
from raytrain_app.job.resolved import ResolvedJob
from raytrain_app.utils.hashing import keyed_hash

# This many rows stand for each embodiment of each source, so that one bad row does not leave it untried.
_EXAMPLES_EACH = 2
_ROWS_PER_SCAN = 1 << 20


class _Example(NamedTuple):
    source: int
    # This is the row's position in the source's training or validation subset.
    position: int


class DryRunBatches:
    """The batches of every rank, which are loaded where they are asked for.

    1. The first step takes the job's first batch, in the shards of its fewest workers, which are the largest.
    2. The next steps, up to `validation_step`, hold rows of every source and embodiment.
    3. One step follows the validation and ends with a checkpoint, and one follows the resume.

    After the first step, the two ranks stand for the first and the last of the job's most workers.
    """

    def __init__(self, job: ResolvedJob, world_size: int, gpus: int) -> None:
        self._job = job
        self._world_size = world_size
        self._batch_size = job.config.train.batch_size
        self._fewest_workers, self._most_workers = worker_range(job.config.scaling, gpus)
        sources = job.mixture.sources
        sizes = [len(source.training) for source in sources]
        self._plan = TrainingPlan(sizes, job.weights, self._batch_size, job.config.run.seed)

        self._training_examples: list[_Example] = []
        self._validation_examples: list[_Example] = []
        for index, (source, weight) in enumerate(zip(sources, job.weights, strict=True)):
            if weight:
                self._training_examples += _find_examples(index, source, source.training)
            self._validation_examples += _find_examples(index, source, source.validation)

        # This is how many samples each rank takes in a step after the first.
        self._shard_sizes = [self._shard(rank, self._most_workers).size(self._batch_size) for rank in range(world_size)]
        self.validation_step = 1 + math.ceil(len(self._training_examples) / sum(self._shard_sizes))
        self.checkpoint_step = self.validation_step + 1
        self.last_step = self.checkpoint_step + 1

    @property
    def validates(self) -> bool:
        return bool(self._validation_examples)

    @property
    def first_shard_size(self) -> int:
        return self._shard(0, self._fewest_workers).size(self._batch_size)

    def training(self, rank: int, steps_taken: int) -> Iterator[Batch]:
        for step in range(steps_taken + 1, self.last_step + 1):
            workers = self._fewest_workers if step == 1 else self._most_workers
            # For a job with one worker, each rank takes a whole batch of its own.
            batch_number = (step - 1) * self._world_size + rank if workers == 1 else step - 1
            shard = self._shard(rank, workers)
            indices = self._plan.indices(batch_number, batch_number + 1, shard, self._job.mixture.shuffles)
            if step > 1:
                examples = self._deal(self._training_examples, rank, batch_number=step - 2)
                indices.source[: len(examples)] = [example.source for example in examples]
                indices.position[: len(examples)] = [example.position for example in examples]
            yield self._job.mixture.load(indices, is_validation=False)

    def validation(self, rank: int) -> Iterator[Batch]:
        """Yields the job's first and last validation batches, and then rows of every source and embodiment."""
        plan = ValidationPlan([len(source.validation) for source in self._job.mixture.sources], self._batch_size)
        batch_numbers = sorted({0, plan.batches - 1})
        # For a job with one worker, the ranks divide the batches between them, and not the rows of each batch.
        own_batch_numbers = batch_numbers[rank :: self._world_size] if self._most_workers == 1 else batch_numbers
        for batch_number in own_batch_numbers:
            indices = plan.indices(batch_number, batch_number + 1, self._shard(rank, self._most_workers))
            yield self._job.mixture.load(indices, is_validation=True)

        is_all_seen = plan.batches == len(batch_numbers) and self._most_workers <= self._world_size
        if is_all_seen:
            return
        batch_count = math.ceil(len(self._validation_examples) / sum(self._shard_sizes))
        for batch_number in range(batch_count):
            examples = self._deal(self._validation_examples, rank, batch_number)
            if examples:
                yield self._load(examples, is_validation=True)

    def example_rows(self, max_rows: int) -> Batch:
        """Returns a few held-out rows, or training rows if nothing is held out."""
        examples = self._validation_examples or self._training_examples
        # Taking the first row of each embodiment and source first covers as many of them as possible.
        spread_examples = [*examples[::_EXAMPLES_EACH], *examples[1::_EXAMPLES_EACH]]
        return self._load(spread_examples[:max_rows], is_validation=self.validates)

    def _shard(self, rank: int, workers: int) -> DataShard:
        return DataShard(rank=0 if rank == 0 else workers - 1, world_size=workers)

    def _deal(self, examples: Sequence[_Example], rank: int, batch_number: int) -> Sequence[_Example]:
        """Returns the examples that fall to this rank's batch, when they fill the ranks' batches in turn."""
        start = batch_number * sum(self._shard_sizes) + sum(self._shard_sizes[:rank])
        return examples[start : start + self._shard_sizes[rank]]

    def _load(self, examples: Sequence[_Example], is_validation: bool) -> Batch:
        source_ids = np.array([example.source for example in examples])
        positions = np.array([example.position for example in examples])
        indices = SampleIndices(source=source_ids, position=positions, key=keyed_hash(source_ids, positions))
        return self._job.mixture.load(indices, is_validation)


def _find_examples(source_index: int, source: PreparedSource, subset: Subset) -> list[_Example]:
    """Returns the first few rows of each embodiment that the subset has."""
    codes = source.store.arrays.get("#embodiment")
    # The store of a source that is read in place holds only a sample, in another order.
    if codes is None or source.in_place is not None:
        return [_Example(source_index, position) for position in range(min(_EXAMPLES_EACH, len(subset)))]

    positions_by_code: dict[int, list[int]] = {}
    for start in range(0, len(subset), _ROWS_PER_SCAN):
        positions = np.arange(start, min(start + _ROWS_PER_SCAN, len(subset)))
        block_codes = codes[subset.rows(positions)]
        for code in set(np.unique(block_codes).tolist()) - positions_by_code.keys():
            positions_by_code[code] = positions[block_codes == code][:_EXAMPLES_EACH].tolist()
        if len(positions_by_code) == len(source.labels("embodiment")):
            break
    return [_Example(source_index, position) for found in positions_by_code.values() for position in found]
