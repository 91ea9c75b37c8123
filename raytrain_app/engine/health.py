"""Decides whether the model has diverged, and which checkpoints and exports can be trusted.

It joins three pieces: `guard/divergence.py` follows the loss, `guard/examination.py` scores the model when there is a
doubt, and `checkpoint/marks.py` remembers the healthy checkpoints. `rollback.py` acts on the verdict.
"""

import math
from collections.abc import Mapping
from typing import Any

from raytrain_app.config.resolved import ResolvedConfig
from raytrain_app.core.batch import Batch
from raytrain_app.engine.checkpoint.marks import CheckpointMarks
from raytrain_app.engine.due import Due
from raytrain_app.engine.guard.divergence import HIGH, LossWatch
from raytrain_app.engine.guard.examination import Examiner
from raytrain_app.engine.guard.limits import DropLimits
from raytrain_app.engine.guard.step import StepResult
from raytrain_app.engine.initial_model import initial_parameters
from raytrain_app.engine.meter import Meter
from raytrain_app.engine.parallel.group import Group
from raytrain_app.engine.parallel.replica import Replica
from raytrain_app.engine.state import TrainState
from raytrain_app.engine.tally import Tally
from raytrain_app.engine.trainer_io import TrainerIO
from raytrain_app.errors import Diverged

NOT_FINITE = "its weights or optimiser state are not finite"
_OVERFLOW_KINDS = ("nonfinite_loss", "nonfinite_grad")


class Health:
    """Sets `Due.examine` when there is a doubt about the model, and `Due.roll_back` when it has diverged."""

    def __init__(
        self,
        config: ResolvedConfig,
        *,
        replica: Replica,
        state: TrainState,
        limits: DropLimits,
        meter: Meter,
        due: Due,
        group: Group,
        io: TrainerIO,
    ) -> None:
        self._last_step = config.train.steps
        self._state = state
        self._limits = limits
        self._meter = meter
        self._due = due
        self._group = group
        self._io = io
        self._tally = Tally(replica.task_runner.task.data, replica.task_runner.terms)
        self._examiner = Examiner(replica, state, group, batches=lambda steps_taken: io.batches(steps_taken))
        self._initial_weights = lambda: initial_parameters(replica.task_runner.task, config, state, group)
        self.watch = LossWatch(config.guard.max_loss_rise)
        self.marks = CheckpointMarks()
        # This says how the model has diverged, while `Due.roll_back` is set.
        self.verdict = ""
        # This is true from a resume in trouble with a lower `optim.lr`, until the model is cleared or rolled back.
        self.is_rate_lowered = False
        # The limits blame the data, so what they say waits until the model has been cleared.
        self._held_warning: str | None = None
        self._held_error: str | None = None

    def start(self) -> None:
        """Takes note of the state that a run starts from, or has gone back to.

        It runs no collective, except under `shard: full`.
        """
        state = self._state
        if state.step and not self.watch.first_weight_norm:
            # The checkpoint is of a release that did not watch the loss. The best loss stands in for the first.
            self.marks.add_unmarked(state.step)
            self.watch.first_loss = state.best
        if not self.watch.first_weight_norm:
            self.watch.first_weight_norm = self._examiner.weight_norm()
        if state.step == self._last_step and not self.marks.is_healthy(state.step):
            self._due.examine = self._may_have_diverged

    def note_lower_rate(self) -> None:
        """Has a checkpoint that was saved in trouble judged at once, since the user has given up on that rate."""
        if self.watch.trouble is not None and self._may_have_diverged:
            self.is_rate_lowered = True
            self._due.examine = True

    def record_step(self, batch: Batch, result: StepResult) -> None:
        """Follows a step, and checks the guard's limits. It runs no collective."""
        is_suspicious = self._follow_loss(batch, result)
        try:
            self._held_warning = self._limits.check_step(result, self._state)
        except Diverged as error:
            self._held_error = str(error)

        is_last = self._state.step == self._last_step
        is_stopping_in_trouble = self._due.stop and self.watch.trouble is not None
        is_data_blamed = bool(self._held_error or self._held_warning) and self.watch.trouble is not None
        has_doubt = is_suspicious or is_last or is_stopping_in_trouble or is_data_blamed
        self._due.examine = has_doubt and self._may_have_diverged
        if not self._due.examine:
            self._release_limits()

    def note_early_stop(self) -> None:
        """Has the step that has turned out to be the last examined as any last step is."""
        self._due.examine_end = self._may_have_diverged

    def examine(self) -> None:
        """Does the work of `Due.examine`, or else that of `Due.examine_end`. Every rank must call it."""
        state = self._state
        is_early_end = not self._due.examine
        is_last = is_early_end or state.step == self._last_step
        score = self._score(of_ema=False)
        ema_score = self._score(of_ema=True) if is_last and state.ema is not None else None
        # Different hardware may round a norm differently, so rank 0 judges for all.
        verdict = self._group.all_gather_object(self._judge(score, is_last=is_last or self.is_rate_lowered))[0]
        is_finite = score is not None and math.isfinite(score) and NOT_FINITE not in (verdict or "")
        if is_finite and (verdict or self.watch.may_have_shifted) and self._has_data_shifted():
            verdict = None

        self._due.examine = False
        if is_early_end:
            self._due.examine_end = False
        if verdict:
            self.declare_divergence(verdict)
            return
        self.is_rate_lowered = False
        self._release_limits()
        if is_last and score is not None and (setback := self.watch.describe_setback(score)):
            self._meter.warn(f"The training loss {setback}. If the data has not become harder, lower optim.lr.")
        if is_last:
            self.marks.mark_healthy(state.step)
        if score is not None and ema_score is not None and self.watch.is_ema_spoilt(ema_score, score):
            state.reset_ema()
            self._meter.warn(
                f"The weights have recovered from a blow-up, but their EMA has not: its loss is {ema_score:.3g}, "
                f"and theirs is {score:.3g}. The EMA has been replaced by the last weights. Consider a lower optim.lr."
            )

    def declare_divergence(self, verdict: str) -> None:
        """Makes a rollback the only work that is due. All ranks must agree on it."""
        self.verdict = verdict
        self._due.roll_back = True

    def may_export_best(self, loss: float, *, has_dropped_rows: bool) -> bool:
        """Returns whether the weights that gave this validation loss are fit to export. Every rank must call it."""
        if not self._may_have_diverged:
            return True
        # Different hardware may round a norm differently, and all ranks must agree.
        has_run_away = self._group.any(self.watch.has_run_away(self._examiner.weight_norm()))
        if has_run_away or self.watch.has_collapsed or not self._state.is_finite():
            return False
        high_loss = self.watch.level(HIGH)
        scores = []
        if loss > high_loss or has_dropped_rows:
            scores.append(self._score(of_ema=True))
        if self._state.ema is not None:
            # Validation has scored only the EMA, which lags. The export holds the weights themselves too.
            scores.append(self._score(of_ema=False))
        return all(score is None or score < high_loss for score in scores)

    def state_dict(self) -> dict[str, Any]:
        return {
            **self.watch.state_dict(),
            **self._examiner.state_dict(),
            "verdict": self.verdict,
            "is_rate_lowered": self.is_rate_lowered,
            "held_warning": self._held_warning,
            "held_error": self._held_error,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.watch.load_state_dict(state_dict)
        self._examiner.load_state_dict(state_dict)
        self.verdict = state_dict["verdict"]
        self.is_rate_lowered = state_dict["is_rate_lowered"]
        self._held_warning = state_dict["held_warning"]
        self._held_error = state_dict["held_error"]

    @property
    def _may_have_diverged(self) -> bool:
        """A model that has had no update is as it was built, so its faults are a matter for the limits."""
        return self._io.judges_divergence and self._state.updates > 0

    def _follow_loss(self, batch: Batch, result: StepResult) -> bool:
        """Returns whether the step calls for an examination."""
        step = self._state.step
        if result.tally is not None:
            is_calm = self.watch.record_loss(
                step,
                self._tally.mean_loss(result.tally),
                samples=result.global_batch_size - result.discarded_samples,
                has_overflowed=any(
                    event.kind in _OVERFLOW_KINDS for rank in result.all_events for event in rank.events
                ),
            )
            self.marks.record_step(is_calm=is_calm)
            self._examiner.record_step(batch, result)
            if is_calm:
                self._examiner.take_latest_as_calm()
        elif result.cause in _OVERFLOW_KINDS:
            # The weights stay as they are, so the next applied step will speak for them or against them.
            self.watch.record_overflow(step)
        else:
            return False
        return self.watch.is_suspicious

    def _has_data_shifted(self) -> bool:
        """Returns whether the loss is high because of the data. Every rank must call it."""
        if self.watch.trouble is not None and self.watch.trouble.skips_in_a_row:
            return False
        if not self.watch.accept_shift(self._examiner.score_initial_weights(self._initial_weights)):
            return False
        self._examiner.take_latest_as_calm()
        return True

    def _score(self, *, of_ema: bool) -> float | None:
        return self._examiner.score(of_ema=of_ema, high_loss=self.watch.level(1))

    def _judge(self, score: float | None, *, is_last: bool) -> str | None:
        if not self._state.is_finite():
            verdict: str | None = NOT_FINITE
        elif score is None:
            return None
        else:
            verdict = self.watch.judge(score, self._examiner.weight_norm(), is_last=is_last)
        skips = self.watch.trouble.skips_in_a_row if self.watch.trouble else 0
        if verdict and skips > 1:
            return f"{verdict}, and {skips} steps in a row were skipped"
        return verdict

    def _release_limits(self) -> None:
        if self._held_error:
            raise Diverged(self._held_error)
        if self._held_warning:
            self._meter.warn(self._held_warning)
            self._held_warning = None
