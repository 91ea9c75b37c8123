"""Acting on the driver's findings: suspects are run alone, and convicted rows are not run at all.

Screening runs no collective and leaves no trace. If a suspect is at fault, the process dies in it.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from raytrain_app.core.batch import Batch
from raytrain_app.engine.guard.recovery import Recovery
from raytrain_app.engine.parallel.replica import Replica
from raytrain_app.engine.probe.samples import MIN_ROWS
from raytrain_app.engine.probe.snapshot import Snapshot
from raytrain_app.engine.task_runner import MicroBatchError, TaskRunner

# This runs some rows of a batch on this rank alone, and returns the exception if there is one.
TryRows = Callable[[Batch, np.ndarray], MicroBatchError | None]


def screen_step(replica: Replica, step: int, batch: Batch) -> None:
    """Comes before each training step."""
    replica.task_runner.crashes.begin("training", step, batch)
    _screen_for_training(replica, batch)


def screen_validation(task_runner: TaskRunner, step: int, batch: Batch, *, is_first_batch: bool) -> None:
    """Comes before each validation batch."""
    task_runner.crashes.begin("validation", step, batch, is_first_batch=is_first_batch)
    _screen(task_runner, batch, partial(try_validation_pass, task_runner))


def batches_for_probe(replica: Replica, step: int, batches: Sequence[Batch]) -> Sequence[Batch]:
    """Returns the shards of this step and the next, without the rows that may end the process."""
    watch = replica.task_runner.crashes
    watch.begin("probe", step, batches[0])
    if not watch.findings.convicted and not watch.findings.suspects:
        return batches
    batches = [batch.take(np.flatnonzero(~watch.findings.is_convicted(batch))) for batch in batches]
    trusted = [batch.take(np.delete(np.arange(len(batch)), watch.suspect_rows(batch))) for batch in batches]
    if sum(map(len, trusted)) >= MIN_ROWS:
        return [batch for batch in trusted if len(batch)]
    # The probe settles the modes of the model's parts, so it cannot go without rows.
    for batch in batches:
        _screen_for_training(replica, batch)
    return batches


def drop_convicted_rows(task_runner: TaskRunner, recovery: Recovery) -> None:
    """Applies the guard's policy to the convicted rows of a step."""
    watch = task_runner.crashes
    for conviction, rows in watch.convicted_rows(recovery.batch, recovery.rows).items():
        recovery.drop_crashing_rows(rows, phase=conviction.phase, detail=conviction.detail)
    if notice := watch.take_limit_notice():
        recovery.record_event("crash", action="retried", detail=notice)


def try_training_pass(replica: Replica, batch: Batch, rows: np.ndarray) -> MicroBatchError | None:
    """The buffers must have been saved, because the pass ends by restoring them."""
    term_weights = replica.task_runner.term_weights
    result = replica.local_forward_backward(
        batch.take(rows), np.arange(len(rows)), token_weights=term_weights, loss_scale=1.0
    )
    return result.errors[0] if result.errors else None


@torch.no_grad()
def try_validation_pass(task_runner: TaskRunner, batch: Batch, rows: np.ndarray) -> MicroBatchError | None:
    try:
        task_runner.compute_losses(batch.take(rows)).cpu()
    except Exception as error:
        return task_runner.describe_error(error, rows)
    return None


def _screen_for_training(replica: Replica, batch: Batch) -> None:
    if not replica.task_runner.crashes.suspect_rows(batch):
        return
    replica.buffers.save()
    # These are the last step's. Each try of a step computes its own.
    replica.task_runner.statistics = None
    _screen(replica.task_runner, batch, partial(try_training_pass, replica))


def _screen(task_runner: TaskRunner, batch: Batch, try_rows: TryRows) -> None:
    """Runs each suspect alone. An exception is left for the real pass to meet."""
    suspect_rows = task_runner.crashes.suspect_rows(batch)
    if not suspect_rows:
        return
    snapshot = Snapshot(task_runner.model, task_runner.task, task_runner.device)
    with snapshot.watch():
        for row in suspect_rows:
            if try_rows(batch, np.array([row])) is not None:
                # BatchNorm refuses a single sample. The row's own copy is company that cannot be to blame.
                try_rows(batch, np.array([row, row]))
            task_runner.crashes.mark_cleared(batch.take(np.array([row])))
        snapshot.restore()
