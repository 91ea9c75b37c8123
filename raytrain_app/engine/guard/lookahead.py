"""Counting the next step's tokens during this step, so that the counts need no all-reduce of their own."""

import numpy as np

from raytrain_app.core.batch import Batch
from raytrain_app.engine.guard.status import GlobalCounts
from raytrain_app.engine.task_runner import TaskRunner, find_unusable_rows

# The counts travel as one vector. It holds a flag that is 1 on a rank that has not counted its next batch, then the
# number of samples, and then the number of tokens of each term.
_UNCOUNTED = 0
_SAMPLES = 1
_TOKENS = slice(2, None)


class Lookahead:
    """Checks, counts and prefetches the next batch while the device computes this one.

    During one step, the guard calls `prepare`, adds `pop_local_counts` to the status all-reduce, and hands the sum to
    `set_global_counts`. The next step begins with `pop_global_counts`.

    This works only if every rank expects to train on all of its next shard. Otherwise there are no global counts, and
    the next step checks and counts its batch itself.
    """

    def __init__(self, task_runner: TaskRunner) -> None:
        self._task_runner = task_runner
        self._no_counts = np.zeros(_TOKENS.start + len(task_runner.terms))
        self._no_counts[_UNCOUNTED] = 1
        self._local_counts = self._no_counts
        self._global_counts: GlobalCounts | None = None

    def prepare(self, batch: Batch | None, step: int, micro_batch_size: int | None) -> None:
        """Counts `batch`, which `step` will train on, and starts to copy it to the device."""
        if batch is None or self._task_runner.fault_injector.is_due(step) or len(find_unusable_rows(batch)):
            return
        if self._task_runner.crashes.has_convicted_rows(batch):
            return
        counts = np.zeros(len(self._no_counts))
        counts[_SAMPLES] = len(batch)
        counts[_TOKENS] = self._task_runner.count_tokens(batch).sum(axis=0)
        self._local_counts = counts
        # A batch that is split into micro-batches is copied in pieces, so a copy of the whole would go unused.
        if micro_batch_size is None or len(batch) <= micro_batch_size:
            self._task_runner.prefetcher.start(batch)

    def pop_local_counts(self) -> np.ndarray:
        """Returns this rank's counts as a vector for the status all-reduce, and forgets them."""
        counts = self._local_counts
        self._local_counts = self._no_counts
        return counts

    def set_global_counts(self, sums: np.ndarray) -> None:
        """Keeps the sum of the ranks' vectors, if every rank counted and the batch has something to train on."""
        if sums[_UNCOUNTED] or not self._task_runner.has_trained_tokens(sums[_TOKENS]):
            self._global_counts = None
            return
        batch_size = int(sums[_SAMPLES])
        self._global_counts = GlobalCounts(batch_size=batch_size, remaining_samples=batch_size, tokens=sums[_TOKENS])

    def pop_global_counts(self) -> GlobalCounts | None:
        """Returns the counts of the step that is beginning, if the previous step summed them, and forgets them."""
        counts = self._global_counts
        self._global_counts = None
        return counts

    def discard(self) -> None:
        """Forgets the next batch's counts, and frees its copy on the device."""
        self._local_counts = self._no_counts
        self._global_counts = None
        self._task_runner.prefetcher.clear()
