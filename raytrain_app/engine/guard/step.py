"""The guarded step: optimistic when healthy, careful after a fault.

Every branch here is taken on the result of a collective, so all ranks take it together.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from raytrain_app.config.schema import Guard
from raytrain_app.core.batch import Batch
from raytrain_app.engine.guard.lookahead import Lookahead
from raytrain_app.engine.guard.recovery import NOBODY, Event, Recovery
from raytrain_app.engine.guard.search import search
from raytrain_app.engine.memory import split
from raytrain_app.engine.parallel.group import Group
from raytrain_app.engine.parallel.replica import BackwardResult, Replica
from raytrain_app.engine.precision import LOWEST_SCALE
from raytrain_app.engine.state import TrainState


@dataclass
class StepResult:
    """`rows`, `losses`, `tokens` and `events` are this rank's. The rest is the same on every rank."""

    action: Literal["applied", "skipped", "empty"]
    rows: np.ndarray  # those that were trained on
    losses: np.ndarray
    tokens: np.ndarray
    events: list[Event]
    offered: int
    lost: int
    signals: np.ndarray
    norm: float = math.nan
    cause: str = ""
    detail: str = ""
    size: int | None = None  # the micro-batch size that fitted on this rank


@dataclass
class _Count:
    """Sums over all ranks, known before each attempt."""

    offered: int
    live: int
    blamed: int
    gave_up: int
    tokens: np.ndarray
    signals: np.ndarray


@dataclass
class _Verdict:
    """What all ranks found in an attempt."""

    mishap: bool
    bad_loss: bool
    norm: float
    first_with_rows: int
    used: np.ndarray


class GuardedStep:
    def __init__(self, replica: Replica, state: TrainState, settings: Guard, group: Group) -> None:
        self._replica, self._state, self._settings, self._group = replica, state, settings, group
        self._term_weights = np.array([term.weight for term in replica.objective.terms])
        self._ahead = Lookahead(replica.objective)

    def __call__(self, batch: Batch, signals: tuple[bool, ...] = (), upcoming: Batch | None = None) -> StepResult:
        """Takes the next step. `signals` ride along, and come back true where any rank's was.

        If every rank gives its `upcoming` batch, and then passes that, a healthy step needs only one vote.
        """
        replica, state = self._replica, self._state
        state.step += 1
        batch = replica.objective.fault_injector.begin_step(state.step, batch)
        tokens, prefetched_counts = replica.objective.tokens(batch), self._ahead.take()
        recovery = Recovery(
            batch, self._settings.policy, state.micro_batch.size(), state.loss_scale.value, bool(prefetched_counts)
        )
        look_ahead = partial(self._ahead.look, upcoming, state.step + 1, recovery.size)
        replica.buffers.save()
        while True:
            count = (
                _Count(prefetched_counts[0], prefetched_counts[0], 0, 0, prefetched_counts[1], NOBODY)
                if prefetched_counts
                else self._count(recovery, tokens, signals)
            )
            most_are_bad, prefetched_counts = count.blamed > count.live, None
            if count.gave_up or most_are_bad or not count.tokens[self._term_weights != 0].any():
                return self._skip(recovery, count, tokens, most_are_bad)

            weights = np.divide(self._term_weights, count.tokens, np.zeros(len(count.tokens)), where=count.tokens > 0)
            result = replica.forward_backward(batch, recovery.rows, recovery.size, weights, recovery.scale, look_ahead)
            verdict, count.signals = self._vote(result, bool(len(recovery.rows)), signals)
            norm = verdict.norm

            if not (verdict.mishap or verdict.bad_loss or math.isinf(norm) or norm > state.spikes.limit()):
                if not verdict.used.any():  # the loss reaches no parameter, so there is nothing to apply
                    replica.buffers.restore()
                    return self._skip(recovery, count, tokens, False)
                self._group.broadcast(replica.buffers.persistent(), verdict.first_with_rows)
                state.apply(replica.gradients.tensors, verdict.used, norm, recovery.scale)
                self._learn_size(recovery, len(batch))
                lost = count.offered - count.live
                kept = (recovery.rows, result.losses, tokens[recovery.rows], recovery.events)
                return StepResult("applied", *kept, count.offered, lost, count.signals, norm, size=recovery.size)

            replica.buffers.restore()
            self._ahead.forget()  # a retry may need its memory
            look_ahead = partial(self._ahead.look, None, 0, None)
            if verdict.mishap:
                self._after_mishap(recovery, result)
            else:
                self._after_bad_numbers(recovery, result, batch, weights, count, verdict.bad_loss, norm)

    def _count(self, recovery: Recovery, tokens: np.ndarray, signals: tuple[bool, ...]) -> _Count:
        own = [len(tokens), len(recovery.rows), recovery.blamed, recovery.gave_up]
        sums, totals, wishes = self._group.sums(own, tokens[recovery.rows].sum(0), signals)
        offered, live, blamed, gave_up = map(int, sums)
        return _Count(offered, live, blamed, gave_up, totals, wishes > 0)

    def _vote(self, result: BackwardResult, has_rows: bool, signals: tuple[bool, ...]) -> tuple[_Verdict, np.ndarray]:
        group = self._group
        # Ranks on different hardware may round the norm differently, so all go by rank 0's.
        norm = result.norm if group.rank == 0 or math.isinf(result.norm) else 0
        ranks = np.arange(group.size if self._replica.buffers.persistent() else 1)
        votes = [bool(result.mishaps), result.bad_losses.any(), norm], (ranks == group.rank) & has_rows, result.used
        (mishap, bad_loss, norm), with_rows, used, wishes, ahead = group.sums(*votes, signals, self._ahead.offer())
        self._ahead.agree(ahead)
        return _Verdict(bool(mishap), bool(bad_loss), float(norm), int(with_rows.argmax()), used > 0), wishes > 0

    def _after_mishap(self, recovery: Recovery, result: BackwardResult) -> None:
        recovery.out_of_memory([mishap for mishap in result.mishaps if not mishap.failure])
        fatal = [mishap.failure for mishap in result.mishaps if mishap.failure and not recovery.refused(mishap)]
        self._group.raise_any(fatal[0] if fatal else None, f"at step {self._state.step}")

    def _after_bad_numbers(
        self,
        recovery: Recovery,
        result: BackwardResult,
        batch: Batch,
        weights: np.ndarray,
        count: _Count,
        bad_loss: bool,
        norm: float,
    ) -> None:
        """Blames samples if any can be found, else the loss scale, else chance, once."""
        policy, state = self._settings.policy, self._state
        kind = "nonfinite_loss" if bad_loss else "nonfinite_grad" if math.isinf(norm) else "spike"
        recovery.spike = recovery.spike or (norm if kind == "spike" else None)
        may_overflow = kind == "nonfinite_grad" and state.loss_scale.dynamic and recovery.scale > LOWEST_SCALE
        if not (may_overflow and recovery.overflowing):
            scale = LOWEST_SCALE if state.loss_scale.dynamic and kind != "spike" else recovery.scale
            findings = search(
                lambda rows: self._replica.probe(batch, rows, weights, scale),
                split(recovery.rows, recovery.size),
                limit=state.spikes.limit() if kind == "spike" else math.inf,
                enough=(count.live - count.blamed) / 2 if policy == "drop_samples" else 0,
                bisect=policy == "drop_samples",
            )
            if not findings.blamed and policy != "drop_samples" and result.bad_losses.any():
                findings.blamed[kind] = recovery.rows[result.bad_losses].tolist()  # these policies do not ask twice
            recovery.found(findings)
            if findings.refusal:
                recovery.gave_up = True
                recovery.note(kind, "skipped", f"the model refused the search's small batch: {findings.refusal}")
            if self._group.sum([findings.count + bool(findings.refusal)])[0]:
                return
        if may_overflow:
            recovery.overflowing, recovery.scale = True, max(recovery.scale / 2, LOWEST_SCALE)
            return
        recovery.gave_up = recovery.retried or kind == "spike" or policy == "skip_step"
        recovery.retried = True
        local = bool(result.bad_losses.any())
        if local or (not bad_loss and self._group.rank == 0):
            recovery.note(kind, "skipped" if recovery.gave_up else "retried", "no sample causes it alone", local)

    def _learn_size(self, recovery: Recovery, share: int) -> None:
        if recovery.oom_size:
            self._state.micro_batch.failed(self._state.step, recovery.oom_size)
        else:
            self._state.micro_batch.fitted(self._state.step, share)

    def _skip(self, recovery: Recovery, count: _Count, tokens: np.ndarray, most_are_bad: bool) -> StepResult:
        outcome = StepResult("empty", NOBODY, tokens[:0], tokens[:0], recovery.events, count.offered, 0, count.signals)
        if count.live == count.offered and not count.gave_up:
            return outcome  # nothing to learn from is no fault
        if recovery.oom_size:
            self._learn_size(recovery, len(tokens))
        if recovery.spike:
            self._state.spikes.add(recovery.spike)  # so that a lasting rise becomes the new normal
        decisive = [event for event in recovery.events if event.action != "retried"]
        for event in decisive:
            event.action = "skipped"
            event.detail = event.detail or ("most of the batch is bad" if most_are_bad else "")
        causes = [
            each for rank in self._group.all_gather_object([(e.kind, e.detail) for e in decisive[-1:]]) for each in rank
        ]
        outcome.action, outcome.lost = "skipped", count.offered
        outcome.cause, outcome.detail = causes[0]
        return outcome
