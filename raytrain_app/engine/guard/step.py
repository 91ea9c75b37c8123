"""The guarded step: one optimiser update that survives bad samples and running out of memory.

A step is a loop of tries, and a healthy step needs only the first. Each try goes like this:

1. The ranks sum their token counts, because each loss term is a mean over the tokens of the global batch.
2. Each rank runs the forward and backward passes, and the gradients are reduced. An exception is caught and kept.
3. The status all-reduce tells every rank whether any rank met a fault.
4. If none did, the update is applied and the step is over.
5. Otherwise the ranks undo the try and change something, such as their samples or their micro-batch size.

The step ends without an update when a rank gives up, when most samples are bad, or when no tokens are left.

Every branch that leads to a collective depends only on the result of an earlier collective. All ranks therefore take
the same path, and none is left waiting for the others.

A step changes the state only after its last collective. If a rank is lost, each of the others has therefore taken
the step either whole or not at all. By then it also knows all ranks' sums and events, so none of those is lost.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from raytrain_app.config.schema import Guard
from raytrain_app.core.batch import Batch
from raytrain_app.engine.crashes.screening import drop_convicted_rows
from raytrain_app.engine.guard.handler import FaultHandler
from raytrain_app.engine.guard.layers import LoneRowNorm
from raytrain_app.engine.guard.lookahead import Lookahead
from raytrain_app.engine.guard.outliers import OutlierWatch
from raytrain_app.engine.guard.recovery import NO_ROWS, Event, RankEvents, Recovery, SkipCause
from raytrain_app.engine.guard.status import GlobalCounts, GlobalStatus, all_reduce_counts, all_reduce_status
from raytrain_app.engine.guard.unreadable import find_fatal_read
from raytrain_app.engine.memory import MicroBatch
from raytrain_app.engine.parallel.group import Group, PeerLost
from raytrain_app.engine.parallel.replica import BackwardResult, Replica
from raytrain_app.engine.state import TrainState
from raytrain_app.engine.tally import Tally
from raytrain_app.engine.trainer_io import Signals


@dataclass
class StepResult:
    """What became of one step. Fields are the same on every rank unless they are said to be this rank's."""

    # A "skipped" step met a fault. An "empty" step met none, but had nothing to learn from.
    action: Literal["applied", "skipped", "empty"]
    # These are the rows that this rank trained on, and their losses and token counts as `[rows, terms]`.
    rows: np.ndarray
    losses: np.ndarray
    tokens: np.ndarray
    # These are this rank's drops, retries and skips.
    events: list[Event]
    global_batch_size: int
    # This counts the samples of the global batch that were dropped, or all of them if the step was skipped.
    discarded_samples: int
    # A signal is set here if any rank set it.
    signals: Signals
    grad_norm: float = math.nan
    # For a skipped step, these are the kind of fault and any more that is known about it.
    cause: str = ""
    detail: str = ""
    # This is the size that fitted in this rank's memory.
    micro_batch_size: int | None = None
    # This flags each trained parameter that any rank's loss reached. It is None if no backward pass was healthy.
    used_parameters: np.ndarray | None = None
    # This is the `Tally` of the rows that all ranks trained on. It is None unless the step was applied.
    tally: np.ndarray | None = None
    # These two have an item for each rank. They are empty if no rank had an event or changed its micro-batch size.
    all_events: list[RankEvents] = field(default_factory=list)
    micro_batch_states: list[dict[str, Any]] = field(default_factory=list)


class _News(NamedTuple):
    """What a rank tells the others about a step that was not plainly healthy."""

    events: RankEvents
    micro_batch: MicroBatch
    skip_cause: SkipCause | None = None


class GuardedStep:
    """Takes training steps. Every rank must call it for every step, even with an empty shard."""

    def __init__(self, replica: Replica, state: TrainState, settings: Guard, group: Group) -> None:
        self._replica = replica
        self._task_runner = replica.task_runner
        self._state = state
        self._policy = settings.policy
        self._group = group
        self._lookahead = Lookahead(replica.task_runner)
        self._outlier_watch = OutlierWatch(replica, settings)
        self._tally = Tally(self._task_runner.task.data, self._task_runner.terms)
        self._fault_handler = FaultHandler(replica, state, settings, group)

    def __call__(self, batch: Batch, signals: Signals | None = None, next_batch: Batch | None = None) -> StepResult:
        """Takes one step on this rank's shard, `batch`.

        `signals` travel with the step's own all-reduces. If every rank names its `next_batch`, the next step saves an
        all-reduce. The next call must then pass that very batch.

        If it raises PeerLost, the state is as it was before the call.
        """
        recovery = self._begin(batch)
        try:
            return self._try_until_done(recovery, signals, next_batch)
        except PeerLost:
            self._state.step -= 1
            self._replica.buffers.restore()
            raise

    def forget_next_batch(self) -> None:
        """Lets the next call pass another batch than the `next_batch` of the last."""
        self._lookahead.discard()

    def _try_until_done(self, recovery: Recovery, signals: Signals | None, next_batch: Batch | None) -> StepResult:
        counts = self._lookahead.pop_global_counts()
        if counts is None:  # Otherwise the previous step has checked and counted this batch.
            counts = self._check_and_count(recovery, signals)

        while self._should_try(counts):
            if recovery.has_lone_row:
                with self._task_runner.eager_mode(), LoneRowNorm():
                    result = self._forward_backward(recovery, counts, next_batch)
            else:
                result = self._forward_backward(recovery, counts, next_batch)
            recovery.outliers = self._outlier_watch.find_rows(recovery)
            status = self._all_reduce_status(recovery, result, signals)
            if self._is_healthy(status):
                return self._apply(recovery, counts, result, status)

            self._replica.buffers.restore()
            # The retry may need the device memory that the next batch would take.
            self._lookahead.discard()
            next_batch = None
            self._fault_handler.handle(recovery, counts=counts, result=result, status=status)
            counts = all_reduce_counts(self._group, recovery, signals)

        return self._end_without_update(recovery, counts, counts.signals)

    def _begin(self, batch: Batch) -> Recovery:
        """Advances the step count, saves the buffers, and returns the settings for the first try."""
        self._outlier_watch.check_injected_faults()
        self._state.step += 1
        batch = self._task_runner.fault_injector.begin_step(self._state.step, batch)
        self._replica.buffers.save()
        return Recovery(
            batch=batch,
            tokens=self._task_runner.count_tokens(batch),
            policy=self._policy,
            micro_batch_size=self._task_runner.crashes.limit(self._state.micro_batch.size()),
            loss_scale=self._state.loss_scale.value,
        )

    def _check_and_count(self, recovery: Recovery, signals: Signals | None) -> GlobalCounts:
        """Drops the rows that are known to be bad before any pass, and sums what the ranks have left."""
        drop_convicted_rows(self._task_runner, recovery)
        recovery.drop_bad_inputs()
        failure = find_fatal_read(recovery.batch, self._task_runner.task.data)
        counts = all_reduce_counts(self._group, recovery, signals, has_fatal_read=failure is not None)
        if counts.any_fatal_read:
            self._group.raise_if_any_failed(failure, when=f"at step {self._state.step}")
        return counts

    def _should_try(self, counts: GlobalCounts) -> bool:
        if counts.any_gave_up or counts.most_samples_are_bad:
            return False
        return self._task_runner.has_trained_tokens(counts.tokens)

    def _forward_backward(self, recovery: Recovery, counts: GlobalCounts, next_batch: Batch | None) -> BackwardResult:
        """Computes the gradient of the remaining samples, and prepares the next batch while the device is busy."""

        def overlap() -> None:
            self._outlier_watch.compare_statistics()
            self._lookahead.prepare(next_batch, step=self._state.step + 1, micro_batch_size=recovery.micro_batch_size)

        return self._replica.forward_backward(
            recovery.batch,
            recovery.rows,
            micro_batch_size=recovery.micro_batch_size,
            token_weights=self._task_runner.token_weights(counts.tokens),
            loss_scale=recovery.loss_scale,
            overlap_fn=overlap,
        )

    def _all_reduce_status(self, recovery: Recovery, result: BackwardResult, signals: Signals | None) -> GlobalStatus:
        if result.errors or result.loss_is_nonfinite.any():
            tally = self._tally.zeros(recovery.batch)
        else:
            rows = recovery.rows
            tally = self._tally.count(recovery.batch, rows, losses=result.losses, tokens=recovery.tokens[rows])
        status = all_reduce_status(
            self._group,
            result,
            has_rows=len(recovery.rows) > 0,
            has_buffers=self._replica.buffers.has_state,
            has_model_changes=not result.errors and self._replica.model_sync.has_changes_to_tell(),
            has_outliers=len(recovery.outliers) > 0,
            signals=signals,
            next_counts=self._lookahead.pop_local_counts(),
            tally=tally,
            has_news=bool(recovery.events) or self._next_micro_batch(recovery) != self._state.micro_batch,
        )
        self._lookahead.set_global_counts(status.next_counts)
        return status

    def _is_healthy(self, status: GlobalStatus) -> bool:
        if status.any_error or status.any_nonfinite_loss or status.any_outlier or math.isinf(status.grad_norm):
            return False
        return status.grad_norm <= self._state.spike_detector.threshold()

    def _apply(
        self, recovery: Recovery, counts: GlobalCounts, result: BackwardResult, status: GlobalStatus
    ) -> StepResult:
        """Ends the step after a healthy try, by applying its gradient."""
        if not status.used_parameters.any():
            # The loss reached no parameter on any rank, so there is no gradient to apply.
            self._replica.buffers.restore()
            step_result = self._end_without_update(recovery, counts, status.signals)
            step_result.used_parameters = status.used_parameters
            return step_result

        # A rank whose micro-batch size changes has news.
        news = self._share_news(recovery, self._next_micro_batch(recovery)) if status.any_news else []
        # Each rank has updated its buffers from its own samples. One rank's are copied to keep the replicas identical.
        self._replica.model_sync.copy_after_step(
            source=status.first_rank_with_rows, any_changes_to_tell=status.any_model_changes
        )
        self._state.apply_update(
            used_parameters=status.used_parameters,
            grad_norm=status.grad_norm,
            loss_scale=recovery.loss_scale,
        )
        if news:
            self._state.micro_batch.load_state_dict(news[self._group.rank].micro_batch.state_dict())
        return StepResult(
            action="applied",
            rows=recovery.rows,
            losses=result.losses,
            tokens=recovery.tokens[recovery.rows],
            events=recovery.events,
            global_batch_size=counts.batch_size,
            discarded_samples=counts.batch_size - counts.remaining_samples,
            signals=status.signals,
            grad_norm=status.grad_norm,
            micro_batch_size=recovery.micro_batch_size,
            used_parameters=status.used_parameters,
            tally=status.tally,
            all_events=[item.events for item in news],
            micro_batch_states=[item.micro_batch.state_dict() for item in news],
        )

    def _end_without_update(self, recovery: Recovery, counts: GlobalCounts, signals: Signals) -> StepResult:
        """Ends the step as "skipped" if a fault is to blame, and otherwise as "empty"."""
        no_rows_by_term = recovery.tokens[:0]
        result = StepResult(
            action="empty",
            rows=NO_ROWS,
            losses=no_rows_by_term,
            tokens=no_rows_by_term,
            events=recovery.events,
            global_batch_size=counts.batch_size,
            discarded_samples=0,
            signals=signals,
        )
        is_skipped = counts.remaining_samples < counts.batch_size or counts.any_gave_up
        local_cause = None
        micro_batch = self._state.micro_batch
        if is_skipped:
            local_cause = recovery.mark_skipped("most of the batch is bad" if counts.most_samples_are_bad else "")
        if is_skipped and recovery.size_after_oom:
            micro_batch = self._next_micro_batch(recovery)
        news = self._share_news(recovery, micro_batch, local_cause)
        result.all_events = [item.events for item in news]
        result.micro_batch_states = [item.micro_batch.state_dict() for item in news]
        if not is_skipped:
            return result

        self._state.micro_batch.load_state_dict(micro_batch.state_dict())
        if recovery.spike_norm:
            # Skipped spikes enter the median too, so that a lasting rise of the norm is accepted in the end.
            self._state.spike_detector.record(recovery.spike_norm)
        causes = [item.skip_cause for item in news if item.skip_cause is not None]
        result.action = "skipped"
        result.discarded_samples = counts.batch_size
        result.cause = causes[0].kind
        result.detail = causes[0].detail
        return result

    def _share_news(self, recovery: Recovery, micro_batch: MicroBatch, cause: SkipCause | None = None) -> list[_News]:
        events = RankEvents(self._group.rank, recovery.events, recovery.batch.tags if recovery.events else {})
        return self._group.all_gather_object(_News(events, micro_batch, cause))

    def _next_micro_batch(self, recovery: Recovery) -> MicroBatch:
        """Returns what later steps will have learnt from whether this one ran out of memory."""
        micro_batch = replace(self._state.micro_batch)
        if recovery.size_after_oom:
            micro_batch.record_oom(self._state.step, smaller_size=recovery.size_after_oom)
        else:
            micro_batch.record_success(self._state.step, shard_size=len(recovery.batch))
        return micro_batch
