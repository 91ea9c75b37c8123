"""Validation of one rank's rows. It runs no collective, so each rank recovers from its faults by itself.

Under `shard: full`, a rank that has finished serves its rows of the weights from the collective that follows.
"""

import math
from collections.abc import Iterable
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch

from raytrain_app.core.batch import Batch
from raytrain_app.core.contract import Samples
from raytrain_app.core.metrics import LossSums
from raytrain_app.engine.crashes.blame import blame_validation_row
from raytrain_app.engine.crashes.screening import screen_validation
from raytrain_app.engine.guard import unreadable
from raytrain_app.engine.guard.layers import LoneRowNorm
from raytrain_app.engine.guard.outliers import find_validation_outliers
from raytrain_app.engine.guard.recovery import NO_ROWS, OUTLIER_DETAIL, Event, RankEvents
from raytrain_app.engine.guard.search import RowSearch
from raytrain_app.engine.memory import free_unused_memory, halve, split_into_micro_batches
from raytrain_app.engine.meter import Meter
from raytrain_app.engine.modes import eval_mode
from raytrain_app.engine.parallel.replica import BackwardResult
from raytrain_app.engine.task_runner import MAX_DETAIL_LENGTH, MicroBatchError, TaskRunner, find_nonfinite_inputs

_MAX_IMAGE_SAMPLES = 4


class ValidationResult(NamedTuple):
    """One rank's part of a validation."""

    sums: LossSums
    events: list[RankEvents]


def validate(
    task_runner: TaskRunner,
    batches: Iterable[Batch],
    step: int,
    micro_batch_size: int | None,
    meter: Meter,
    make_image: bool = False,
) -> ValidationResult:
    """Returns the sums over every row that gives a finite loss, and events that name the other rows.

    With `make_image`, the task also draws the first few samples, and the meter gets the image.
    """
    sums = meter.new_validation_sums()
    events = []
    needs_image = make_image
    with eval_mode(task_runner.model):
        for batch_number, batch in enumerate(batches):
            screen_validation(task_runner, step, batch, is_first_batch=batch_number == 0)
            micro_batch_size = task_runner.crashes.limit(micro_batch_size)
            batch = task_runner.fault_injector.begin_validation(step, batch)
            scorer = _BatchScorer(task_runner, batch, micro_batch_size=micro_batch_size, sums=sums)
            scorer.run()
            # If this batch had to lower the size, the next one starts from the lower size.
            micro_batch_size = scorer.micro_batch_size
            if scorer.events:
                events.append(RankEvents(meter.rank, scorer.events, batch.tags))
            if needs_image and len(batch):
                meter.image = _make_image(task_runner, batch, meter)
                needs_image = False
    return ValidationResult(sums, events)


class _BatchScorer:
    """Adds one batch's losses to `sums`. It leaves out bad samples, and retries after running out of memory."""

    def __init__(self, task_runner: TaskRunner, batch: Batch, *, micro_batch_size: int | None, sums: LossSums) -> None:
        self.micro_batch_size = micro_batch_size
        self.events: list[Event] = []
        self._task_runner = task_runner
        self._batch = batch
        self._sums = sums
        self._tokens = task_runner.count_tokens(batch, validating=True)
        self._is_loss_term = [not term.is_metric for term in task_runner.terms]
        self._initial_micro_batch_size = micro_batch_size
        self._rows_that_failed_alone: set[int] = set()
        # This is a stack of the micro-batches that have yet to be scored.
        self._pending: list[np.ndarray] = []

    def run(self) -> None:
        good_rows = self._drop_bad_inputs(self._drop_convicted_rows(np.arange(len(self._batch))))
        self._push(split_into_micro_batches(good_rows, self.micro_batch_size))

        while self._pending:
            rows = self._pending.pop()
            if self.micro_batch_size and len(rows) > self.micro_batch_size:
                # The size has been lowered since these rows were pushed.
                self._push(split_into_micro_batches(rows, self.micro_batch_size))
                continue
            losses_or_error = self._forward(rows)
            if isinstance(losses_or_error, np.ndarray):
                self._add_losses(rows, losses_or_error)
            elif losses_or_error.failure is None:
                self._handle_oom(losses_or_error)
            else:
                raise blame_validation_row(self._task_runner, losses_or_error, self._batch, good_rows).to_exception()

    def _drop_bad_inputs(self, rows: np.ndarray) -> np.ndarray:
        """Returns those of the rows that could be read and are finite."""
        if failure := unreadable.find_fatal_read(self._batch, self._task_runner.task.data):
            raise failure.to_exception()
        for reason, bad_rows in unreadable.rows_by_reason(self._batch, among=rows).items():
            self._record_event(unreadable.KIND, "dropped", bad_rows, detail=reason)
        readable_rows = np.setdiff1d(rows, self._batch.unreadable_rows())
        nonfinite_rows = np.intersect1d(find_nonfinite_inputs(self._batch), readable_rows)
        if len(nonfinite_rows):
            self._record_event("nonfinite_input", "dropped", nonfinite_rows)
        return np.setdiff1d(readable_rows, nonfinite_rows)

    def _drop_convicted_rows(self, rows: np.ndarray) -> np.ndarray:
        """Returns the rows that are not known to end their process."""
        watch = self._task_runner.crashes
        for conviction, convicted_rows in watch.convicted_rows(self._batch, rows).items():
            self._record_event("crash", "dropped", convicted_rows, detail=conviction.detail)
            rows = np.setdiff1d(rows, convicted_rows)
        if notice := watch.take_limit_notice():
            self._record_event("crash", "retried", NO_ROWS, detail=notice)
        return rows

    @torch.no_grad()
    def _forward(self, rows: np.ndarray) -> np.ndarray | MicroBatchError:
        try:
            # A BatchNorm without running statistics uses the batch's in validation too.
            with LoneRowNorm() if len(rows) == 1 else nullcontext():
                return self._task_runner.compute_losses(self._batch.take(rows)).cpu().numpy()
        except Exception as error:
            return self._task_runner.describe_error(error, rows)

    def _add_losses(self, rows: np.ndarray, losses: np.ndarray) -> None:
        """Adds the rows whose losses are finite. A row with a metric that is not finite loses only that metric."""
        is_finite = np.isfinite(losses)
        is_good_row = is_finite[:, self._is_loss_term].all(axis=1)
        if not is_good_row.any() and len(rows) > 1:
            self._leave_out_spoilers(rows)
            return
        loss_by_row = losses[:, self._is_loss_term].sum(axis=1)
        outliers = find_validation_outliers(self._task_runner, self._batch, rows[is_good_row], loss_by_row[is_good_row])
        if len(outliers):
            self._leave_out("outlier", outliers, rows, detail=OUTLIER_DETAIL)
            return

        finite_losses = np.where(is_finite, losses, 0)
        finite_tokens = np.where(is_finite, self._tokens[rows], 0)
        good_rows = rows[is_good_row]
        self._sums.add(
            self._batch.tags["embodiment"][good_rows],
            finite_losses[is_good_row],
            finite_tokens[is_good_row],
            mode=self._batch.tags["mode"][good_rows],
            source=self._batch.tags["source"][good_rows],
        )
        if not is_good_row.all():
            self._record_event("nonfinite_loss", "dropped", rows[~is_good_row])

    def _leave_out_spoilers(self, rows: np.ndarray) -> None:
        """Handles rows whose losses are all bad. One sample may have spoilt the others, which are then scored again."""
        search = RowSearch(self._run_for_search, max_grad_norm=math.inf, max_bad_samples=math.inf)
        bad_rows = search.find_rows([rows]).bad_rows.get("nonfinite_loss")
        if bad_rows:
            self._leave_out("nonfinite_loss", np.sort(bad_rows), rows)
        else:
            self._push(np.array_split(rows, 2))

    def _run_for_search(self, rows: np.ndarray) -> BackwardResult:
        losses_or_error = self._forward(rows)
        if isinstance(losses_or_error, np.ndarray):
            return BackwardResult(losses=losses_or_error[:, self._is_loss_term])
        return BackwardResult(losses=np.zeros((0, 0)), errors=[losses_or_error])

    def _leave_out(self, kind: str, bad_rows: np.ndarray, rows: np.ndarray, detail: str = "") -> None:
        """Names `bad_rows`, and makes the rest of `rows` the next to be scored."""
        self._record_event(kind, "dropped", bad_rows, detail=detail)
        self._push(split_into_micro_batches(np.setdiff1d(rows, bad_rows), self.micro_batch_size))

    def _handle_oom(self, error: MicroBatchError) -> None:
        """Retries at half the size, or drops a sample that has twice failed to fit alone, as training does."""
        free_unused_memory(self._task_runner.device)
        rows = error.rows
        if len(rows) == 1:
            row = int(rows[0])
            if row in self._rows_that_failed_alone:
                self._record_event("oom", "dropped", rows, detail=f"does not fit alone: {error.detail}")
                # The sample was at fault and not the size.
                self.micro_batch_size = self._initial_micro_batch_size
                return
            self._rows_that_failed_alone.add(row)
        self._record_event("oom", "retried", rows, detail=error.detail)
        self.micro_batch_size = halve(len(rows))
        self._push([rows])

    def _push(self, micro_batches: list[np.ndarray]) -> None:
        """Makes these micro-batches the next to be scored, in this order."""
        self._pending.extend(reversed(micro_batches))

    def _record_event(self, kind: str, action: str, rows: np.ndarray, detail: str = "") -> None:
        self.events.append(Event(kind=kind, action=action, phase="validation", rows=rows, detail=detail))


@torch.no_grad()
def _make_image(task_runner: TaskRunner, batch: Batch, meter: Meter) -> bytes | None:
    """Returns the task's image of the first few samples. It is only telemetry, so a failure is only a warning."""
    watch = task_runner.crashes
    batch = batch.without_unreadable()
    rows = np.flatnonzero(~watch.findings.is_convicted(batch))[:_MAX_IMAGE_SAMPLES]
    # Screening draws no picture, so it cannot show that a suspect is safe to draw.
    if not len(rows) or watch.suspect_rows(batch):
        return None
    try:
        batch = batch.take(rows)
        samples = Samples(batch, task_runner.device, validating=True)
        with task_runner.model_in_use(), watch.running(batch):
            return task_runner.task.picture(task_runner.model, samples)
    except Exception as error:
        meter.warn(f"No sample picture could be made: {type(error).__name__}: {str(error)[:MAX_DETAIL_LENGTH]}")
        return None
