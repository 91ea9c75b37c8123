"""Sums a task's batch statistics over the global batch, for a loss such as the load balance of a mixture of experts."""

from collections.abc import Sequence

import numpy as np

from raytrain_app.core.batch import Batch
from raytrain_app.engine.guard.buffers import Buffers
from raytrain_app.engine.memory import free_unused_memory
from raytrain_app.engine.parallel.group import Group
from raytrain_app.engine.task_runner import MicroBatchError, TaskRunner


def share_batch_statistics(
    task_runner: TaskRunner, group: Group, buffers: Buffers, batch: Batch, micro_batches: Sequence[np.ndarray]
) -> list[MicroBatchError]:
    """Sets `task_runner.statistics` by a forward pass without gradients. Every rank must call it, in every try.

    Returns the errors of this pass, which the guard handles like those of the training pass.
    """
    task_runner.statistics = None
    size = task_runner.task.batch_statistics_size(task_runner.model)
    if not size or (group.world_size == 1 and len(micro_batches) == 1):
        return []

    sums = np.zeros(size)
    errors = []
    for rows in micro_batches:
        try:
            sums += task_runner.compute_statistics(batch.take(rows))
        except Exception as error:
            errors.append(task_runner.describe_error(error, rows))
            break
    if errors:
        free_unused_memory(task_runner.device)
    buffers.restore()
    task_runner.statistics = group.all_reduce(sums)
    return errors
