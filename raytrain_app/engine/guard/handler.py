"""Deciding what to change after a failed try, so that the next try can succeed."""

import math
from contextlib import nullcontext
from functools import partial

import numpy as np

from raytrain_app.config.schema import Guard
from raytrain_app.engine.crashes.blame import blame_training_row
from raytrain_app.engine.guard.layers import LoneRowNorm
from raytrain_app.engine.guard.recovery import NO_ROWS, Recovery
from raytrain_app.engine.guard.search import RowSearch, SearchResult, classify_fault
from raytrain_app.engine.guard.status import GlobalCounts, GlobalStatus
from raytrain_app.engine.memory import split_into_micro_batches
from raytrain_app.engine.parallel.group import Group
from raytrain_app.engine.parallel.replica import BackwardResult, Replica
from raytrain_app.engine.precision import MIN_LOSS_SCALE
from raytrain_app.engine.state import TrainState
from raytrain_app.engine.task_runner import MicroBatchError


class FaultHandler:
    """Finds out why a try failed, and writes the remedy into the step's `Recovery`."""

    def __init__(self, replica: Replica, state: TrainState, settings: Guard, group: Group) -> None:
        self._replica = replica
        self._state = state
        self._policy = settings.policy
        self._group = group

    def handle(self, recovery: Recovery, *, counts: GlobalCounts, result: BackwardResult, status: GlobalStatus) -> None:
        """Prepares the next try, or gives up on the step. Every rank must call it, whichever rank met the fault."""
        if status.any_error:
            self._handle_errors(recovery, result)
        elif status.any_outlier:
            recovery.drop_outliers()
        else:
            self._handle_bad_numbers(recovery, counts=counts, result=result, status=status)

    def _handle_errors(self, recovery: Recovery, result: BackwardResult) -> None:
        """Recovers from running out of memory. Raises any other exception on all ranks, unless recovery caused it."""
        failure = None
        # A try stops at its first exception that is not about memory, so there is at most one, and it comes last.
        for error in result.errors:
            if error.failure is None:
                recovery.handle_oom(error)
            elif recovery.may_have_caused(error):
                self._handle_small_batch(recovery, error)
            else:
                failure = blame_training_row(self._replica, error, recovery.batch, recovery.rows)
        self._group.raise_if_any_failed(failure, when=f"at step {self._state.step}")

    def _handle_small_batch(self, recovery: Recovery, error: MicroBatchError) -> None:
        """Handles a model that refuses a micro-batch which recovery has made small, as BatchNorm refuses one row."""
        if recovery.size_after_oom == 1:
            # BatchNorm cannot train on single rows throughout. The step is saved only if one row took the memory.
            if not self._drop_rows_that_do_not_fit(recovery):
                recovery.give_up_on_small_batch(error)
        elif len(error.rows) == 1 and not recovery.has_lone_row:
            recovery.allow_lone_row(error)
        else:
            recovery.give_up_on_small_batch(error)

    def _drop_rows_that_do_not_fit(self, recovery: Recovery) -> bool:
        """Runs each row of the micro-batch that last ran out of memory alone. Returns whether any was dropped."""
        rows_before = len(recovery.rows)
        term_weights = self._replica.task_runner.term_weights
        last_oom = next(event for event in reversed(recovery.events) if event.kind == "oom")
        for row in last_oom.rows:
            while row in recovery.rows:
                with LoneRowNorm():
                    result = self._replica.local_forward_backward(
                        recovery.batch, np.array([row]), token_weights=term_weights, loss_scale=1.0
                    )
                if not result.errors or result.errors[0].failure is not None:
                    break
                recovery.handle_oom(result.errors[0])
        return len(recovery.rows) < rows_before

    def _handle_bad_numbers(
        self, recovery: Recovery, *, counts: GlobalCounts, result: BackwardResult, status: GlobalStatus
    ) -> None:
        """Handles a loss, gradient or buffer that is not finite, or a spike in the gradient's norm.

        It searches for the samples that cause the fault. If there are none, it lowers the fp16 loss scale, or else
        retries once.
        """
        kind = classify_fault(has_nonfinite_loss=status.any_nonfinite_loss, grad_norm=status.grad_norm)
        if kind == "spike" and recovery.spike_norm is None:
            recovery.spike_norm = status.grad_norm

        can_lower_scale = self._state.loss_scale.dynamic and recovery.loss_scale > MIN_LOSS_SCALE
        may_be_overflow = kind == "nonfinite_grad" and can_lower_scale
        # The scale may have to be halved many times. The samples need to be cleared of blame only the first time.
        is_known_overflow = may_be_overflow and recovery.has_overflowed
        if not is_known_overflow:
            search = self._search(recovery, kind=kind, counts=counts, result=result)
            recovery.apply_search(search, kind)
            if self._group.any(search.found_cause):
                return

        if may_be_overflow:
            recovery.has_overflowed = True
            recovery.loss_scale = max(recovery.loss_scale / 2, MIN_LOSS_SCALE)
        else:
            self._retry_once(recovery, kind=kind, result=result, status=status)

    def _search(self, recovery: Recovery, *, kind: str, counts: GlobalCounts, result: BackwardResult) -> SearchResult:
        """Runs this rank's remaining samples again, without the other ranks, to find those that cause the fault."""
        loss_scale = recovery.loss_scale
        if self._state.loss_scale.dynamic and kind != "spike":
            # No sound gradient overflows at the lowest scale, so only a sample's own fault still shows.
            loss_scale = MIN_LOSS_SCALE
        run_rows = partial(
            self._replica.local_forward_backward,
            recovery.batch,
            token_weights=self._replica.task_runner.token_weights(counts.tokens),
            loss_scale=loss_scale,
        )
        search = RowSearch(
            run_rows,
            max_grad_norm=self._state.spike_detector.threshold() if kind == "spike" else math.inf,
            # The search may stop once most of the global batch is bad, because the step is then skipped.
            max_bad_samples=(counts.remaining_samples - counts.bad_samples) / 2,
        )
        micro_batches = split_into_micro_batches(recovery.rows, recovery.micro_batch_size)
        rows_with_bad_loss = NO_ROWS
        if kind == "nonfinite_loss":
            # The try has shown where to look. A bad gradient elsewhere will show in the next try.
            rows_with_bad_loss = recovery.rows[result.loss_is_nonfinite]
            micro_batches = [rows for rows in micro_batches if np.isin(rows, rows_with_bad_loss).any()]

        if self._policy == "drop_samples":
            return search.find_rows(micro_batches)
        # The other policies drop the whole shard or the step, so they only ask whether any sample is bad.
        if len(rows_with_bad_loss):
            return SearchResult({kind: rows_with_bad_loss.tolist()})
        with LoneRowNorm() if recovery.has_lone_row else nullcontext():
            return search.find_micro_batch(micro_batches)

    def _retry_once(self, recovery: Recovery, *, kind: str, result: BackwardResult, status: GlobalStatus) -> None:
        """Handles a fault that no sample causes by itself. It may be chance, so it gets one retry before a skip."""
        # A spike is not chance: the same samples would give the same norm again.
        recovery.gave_up = recovery.has_retried or kind == "spike" or self._policy == "skip_step"
        recovery.has_retried = True

        # A bad loss is recorded by the ranks that had it. A bad gradient is common to all, so rank 0 records it.
        has_nonfinite_loss = bool(result.loss_is_nonfinite.any())
        should_record = has_nonfinite_loss if status.any_nonfinite_loss else self._group.rank == 0
        if should_record:
            recovery.record_event(
                kind,
                action="skipped" if recovery.gave_up else "retried",
                detail="no sample causes it alone",
                is_local=has_nonfinite_loss,
            )
