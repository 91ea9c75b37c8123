"""Acting on the driver's findings: suspects are run alone, and convicted rows are not run at all.

Screening runs no collective and leaves no trace. If a suspect is at fault, the process dies in it.

A row that has died alone is run again after a witness, which is another row. If the process survives the witness, the
model does not crash on every row. The witness also moves the suspect to another place in the order of passes, so that
a kill which comes at the same point of each start does not hit the same row twice.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from raytrain_app.core.batch import Batch
from raytrain_app.core.crashes import row_ids
from raytrain_app.engine.crashes.watch import CrashWatch
from raytrain_app.engine.guard.recovery import Recovery
from raytrain_app.engine.parallel.replica import Replica
from raytrain_app.engine.probe.samples import MIN_ROWS
from raytrain_app.engine.probe.snapshot import Snapshot
from raytrain_app.engine.task_runner import MicroBatchError, TaskRunner, find_unusable_rows

# This runs some rows of a batch on this rank alone, and returns the exception if there is one.
TryRows = Callable[[Batch, np.ndarray], MicroBatchError | None]


def screen_step(replica: Replica, step: int, batch: Batch, next_batch: Batch | None) -> None:
    """Comes before each training step. The next batch may have to supply a witness."""
    replica.task_runner.crashes.begin("training", step, batch)
    _screen_for_training(replica, batch, [batch] if next_batch is None else [batch, next_batch])


def screen_validation(task_runner: TaskRunner, step: int, batch: Batch, *, is_first_batch: bool) -> None:
    """Comes before each validation batch."""
    task_runner.crashes.begin("validation", step, batch, is_first_batch=is_first_batch)
    _screen(task_runner, batch, [batch], partial(try_validation_pass, task_runner))


def batches_for_probe(replica: Replica, step: int, batches: Sequence[Batch]) -> Sequence[Batch]:
    """Returns the shards of this step and the next, without the rows that are unreadable or may end the process."""
    watch = replica.task_runner.crashes
    watch.begin("probe", step, batches[0])
    batches = [batch.without_unreadable() for batch in batches]
    if not watch.findings.convicted and not watch.findings.suspects:
        return [batch for batch in batches if len(batch)] or batches
    for batch in batches:
        _screen_for_training(replica, batch, batches)
    batches = [watch.findings.without_convicted(batch) for batch in batches]
    # The probe also runs the model in ways that screening does not, so it avoids the suspects if it can.
    trusted = [batch.take(np.delete(np.arange(len(batch)), watch.suspect_rows(batch))) for batch in batches]
    if sum(map(len, trusted)) >= MIN_ROWS:
        batches = trusted
    return [batch for batch in batches if len(batch)] or batches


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


def _screen_for_training(replica: Replica, batch: Batch, witness_pool: Sequence[Batch]) -> None:
    if not replica.task_runner.crashes.suspect_rows(batch):
        return
    replica.buffers.save()
    # These are the last step's. Each try of a step computes its own.
    replica.task_runner.statistics = None
    _screen(replica.task_runner, batch, witness_pool, partial(try_training_pass, replica))


def _screen(task_runner: TaskRunner, batch: Batch, witness_pool: Sequence[Batch], try_rows: TryRows) -> None:
    """Runs each suspect alone. An exception is left for the real pass to meet."""
    watch = task_runner.crashes
    unreadable_rows = batch.unreadable_rows()
    suspects = [batch.take(np.array([row])) for row in watch.suspect_rows(batch) if row not in unreadable_rows]
    if not suspects:
        return
    (lone_deaths,) = watch.lone_deaths(suspects[0])
    witness_passes = len(lone_deaths)
    while watch.passes_survived + witness_passes in lone_deaths:
        witness_passes += 1
    witnesses = []
    if witness_passes:
        witness = _choose_witness(watch, suspects[0], witness_pool)
        if witness is None:
            # This rank has no other row, so the number of deaths alone has to decide.
            watch.passes_survived += witness_passes
        else:
            witnesses = [witness] * witness_passes

    snapshot = Snapshot(task_runner.model, task_runner.task, task_runner.device)
    with snapshot.watch():
        for sample in (*witnesses, *suspects):
            if try_rows(sample, np.array([0])) is not None:
                # BatchNorm refuses a single sample. The row's own copy is company that cannot be to blame.
                try_rows(sample, np.array([0, 0]))
            watch.mark_cleared(sample)
        snapshot.restore()


def _choose_witness(watch: CrashWatch, suspect: Batch, pool: Sequence[Batch]) -> Batch | None:
    """Returns the other row that has died alone least often, among those that the guard would let the model see.

    Of several such rows it takes the last, because rows that end their process may lie side by side.
    """
    (suspect_id,) = row_ids(suspect)
    candidates = []
    for number, batch in enumerate(pool):
        is_usable = ~watch.findings.is_convicted(batch)
        is_usable[find_unusable_rows(batch)] = False
        for row, (row_id, deaths) in enumerate(zip(row_ids(batch), watch.lone_deaths(batch), strict=True)):
            if is_usable[row] and row_id != suspect_id:
                candidates.append((-len(deaths), number, row))
    if not candidates:
        return None
    _, number, row = max(candidates)
    return pool[number].take(np.array([row]))
