"""Telling a model that has blown up from a loss that is only noisy, or that rises for a while.

`LossWatch` follows the loss of every step, which costs a few microseconds. The losses alone cannot tell a broken
model from bad data, so they only raise a suspicion. The model is then scored again on a batch on which it has done
well before, and `LossWatch.judge` gives the verdict from that score. A model may also have forgotten that batch because
the data has changed, which `LossWatch.accept_shift` tells from the loss of the initial weights.
"""

import math
import statistics
from collections import deque
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

# A loss is high, or has exploded, if it is this many units above the first loss. See `LossWatch.level`.
HIGH = 10
_EXPLODED = 100
# No calm step has a loss that is this many units above the first.
_NEVER_CALM = 3
# The norm of the weights has run away if it is this many times the first one.
_WEIGHT_GROWTH = 10

# One sample's loss says little. In the steps that hold this many samples, a higher loss may replace the first.
_OPENING_SAMPLES = 16
# A loss that is this many units higher than the first is an outlier or an explosion, and does not replace it.
_OPENING_JUMP = 1e4
# The first loss may itself be an outlier, which shows when there are this many to compare.
_LOSSES_TO_CHECK_FIRST = 5
_RECENT_STEPS = 25

# The model is examined after this many steps in a row in which it overflowed.
_OVERFLOWS_TO_EXAMINE = 3
# It is also examined at this interval, for as long as its loss has not recovered.
_STEPS_TO_EXAMINE = 200
# While the weights look ordinary, a loss gets at least this many steps to recover.
_MIN_PATIENCE = 1000
# Half of a sound model's steps reach the level of recovery, so it does not miss that this many times in a row.
_STEPS_TO_COLLAPSE = 20
# Noise seldom raises the loss for this many steps in a row.
_STEPS_TO_RUN_AWAY = 3
# When the loss has been raised for so many steps, the data may have become harder.
_STEPS_TO_SUSPECT_SHIFT = (20, 200, 2000)


@dataclass
class Trouble:
    """A stretch of steps that began with a high loss or an overflow, and from which the loss has not recovered."""

    first_step: int
    # This is the median loss before it, or None if the run had no loss yet.
    loss_before: float | None
    peak_loss: float = 0.0
    steps: int = 0
    overflows_in_a_row: int = 0
    skips_in_a_row: int = 0


class LossWatch:
    """Follows the global loss. It reads only values that are the same on all ranks, so they all decide alike."""

    def __init__(self, max_loss_rise: float | None = HIGH) -> None:
        self._tolerance = math.inf if max_loss_rise is None else max_loss_rise / HIGH
        self.first_loss: float | None = None
        self.first_weight_norm = 0.0
        self.trouble: Trouble | None = None
        # This is true once two steps in a row have been in trouble, which may have left a mark on the EMA.
        self.has_had_trouble = False
        # This is true after a step whose loss calls for asking whether the data has become harder.
        self.may_have_shifted = False
        self._opening_samples = 0
        self._loss_count = 0
        # This counts the steps in a row in trouble, or with a median loss over one unit above the first.
        self._raised_steps = 0
        self._lowest_median: float | None = None
        self._recent_losses: deque[float] = deque(maxlen=_RECENT_STEPS)

    def level(self, units: float) -> float:
        """Returns the loss that is this many units above the first. It is infinite while there is no first loss.

        The unit is the size of the first loss, but at least 1, because a loss may start near zero or below it.
        `guard.max_loss_rise` stretches all levels alike.
        """
        if self.first_loss is None:
            return math.inf
        return self._above(self.first_loss, units)

    def record_loss(self, step: int, loss: float, *, samples: int, has_overflowed: bool) -> bool:
        """Records an applied step, and returns whether it was calm, which speaks for the weights that it began with.

        `has_overflowed` says that some samples were dropped for a loss or a gradient that was not finite.
        """
        if self.first_loss is None:
            self.first_loss = loss
        is_opening = self._opening_samples < _OPENING_SAMPLES
        if is_opening:
            self._opening_samples += samples
        self._loss_count += 1

        if loss <= self._recovery_level():
            is_calm = self._record_ordinary_loss(loss)
        else:
            is_calm = False
            self._raised_steps += 1
            trouble = self._extend_trouble(step)
            trouble.peak_loss = max(trouble.peak_loss, loss)
            trouble.skips_in_a_row = 0
            trouble.overflows_in_a_row = trouble.overflows_in_a_row + 1 if has_overflowed else 0
        has_jumped = is_opening and self.level(1) < loss <= self.level(_OPENING_JUMP)
        self.may_have_shifted = has_jumped or self._raised_steps in _STEPS_TO_SUSPECT_SHIFT
        return is_calm

    def record_overflow(self, step: int) -> None:
        """Records a step that was skipped for a loss or a gradient that was not finite."""
        trouble = self._extend_trouble(step)
        trouble.skips_in_a_row += 1
        trouble.overflows_in_a_row = 0
        self.may_have_shifted = False

    @property
    def is_suspicious(self) -> bool:
        """Whether the step that has just been recorded calls for an examination."""
        trouble = self.trouble
        if trouble is None or self.may_have_shifted:
            return self.may_have_shifted
        has_overflowed = _OVERFLOWS_TO_EXAMINE in (trouble.overflows_in_a_row, trouble.skips_in_a_row)
        return has_overflowed or trouble.steps % _STEPS_TO_EXAMINE == 0

    @property
    def has_collapsed(self) -> bool:
        """Whether the loss has exploded and has stayed up since, as it does when the explosion kills every ReLU."""
        trouble = self.trouble
        return trouble is not None and trouble.steps >= _STEPS_TO_COLLAPSE and trouble.peak_loss > self.level(_EXPLODED)

    def has_run_away(self, weight_norm: float) -> bool:
        """Returns whether the weights have grown huge and stay worse than at the start.

        This is how a blow-up looks when normalisation layers or a loss such as cross-entropy keep the loss moderate.
        """
        return self._raised_steps >= _STEPS_TO_RUN_AWAY and self._have_weights_grown(weight_norm)

    def judge(self, score: float, weight_norm: float, *, is_last: bool) -> str | None:
        """Returns how the model has diverged, or None if it is sound or may yet recover.

        `score` is its loss on the batch of the last calm step, and is infinite if most of those samples overflow.
        """
        if math.isinf(score):
            return "its loss is not finite, even on samples that are sound"
        if self.first_loss is None:
            return None
        if not is_last and not self._is_past_recovery(score, self._have_weights_grown(weight_norm)):
            return None

        usual_loss = statistics.median(self._recent_losses) if self._recent_losses else self.first_loss
        if score > self.level(HIGH):
            return f"its loss has risen to {score:.3g}, from {self.first_loss:.3g} at the start of the run"
        if self.trouble is not None and self.has_collapsed and score > self._recovery_level():
            return (
                f"its loss rose from {usual_loss:.3g} to {self.trouble.peak_loss:.3g}, "
                f"and has come back only to {score:.3g}"
            )
        highest_score = self.level(1 if self.has_run_away(weight_norm) else _NEVER_CALM)
        if score > highest_score and self._have_weights_grown(weight_norm):
            return (
                f"its weights have grown {weight_norm / self.first_weight_norm:,.0f} times, and its loss has risen to "
                f"{score:.3g}, from {self.first_loss:.3g} at the start of the run"
            )
        return None

    def describe_setback(self, score: float) -> str | None:
        """Returns how the loss has got much worse, if it has, for a model that does not count as diverged."""
        if self.first_loss is None or not self._recent_losses or math.isinf(self._tolerance):
            return None
        median = statistics.median(self._recent_losses)
        if median > self.level(1) or score > self.level(_NEVER_CALM):
            return f"has risen to {max(median, score):.3g}, from {self.first_loss:.3g} at the start of the run"
        halfway = self._halfway_back_from(self._lowest_median)
        # With small batches even the median wanders, so all recent losses must agree.
        if halfway is not None and min(self._recent_losses) > halfway:
            return f"had fallen from {self.first_loss:.3g} to {self._lowest_median:.3g}, and is back at {median:.3g}"
        return None

    def accept_shift(self, initial_score: float | None) -> bool:
        """Returns whether the data has become harder, and if so takes its loss as the first loss.

        `initial_score` is the loss of the initial weights on the latest batch. If that is high, the model is no cause.
        """
        if initial_score is None or initial_score <= self.level(1):
            return False
        self.first_loss = initial_score
        self.trouble = None
        self.has_had_trouble = False
        self._raised_steps = 0
        self._lowest_median = None
        self._recent_losses.clear()
        return True

    def is_ema_spoilt(self, ema_score: float, score: float) -> bool:
        """Returns whether the EMA still holds an explosion from which the weights themselves have recovered."""
        if math.isinf(ema_score):
            return True
        return self.has_had_trouble and ema_score > self.level(1) and ema_score > HIGH * abs(score)

    def state_dict(self) -> dict[str, Any]:
        return {
            "first_loss": self.first_loss,
            "first_weight_norm": self.first_weight_norm,
            "opening_samples": self._opening_samples,
            "recent_losses": list(self._recent_losses),
            "trouble": None if self.trouble is None else asdict(self.trouble),
            "has_had_trouble": self.has_had_trouble,
            "may_have_shifted": self.may_have_shifted,
            "loss_count": self._loss_count,
            "raised_steps": self._raised_steps,
            "lowest_median": self._lowest_median,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.first_loss = state_dict["first_loss"]
        self.first_weight_norm = state_dict["first_weight_norm"]
        self._opening_samples = state_dict["opening_samples"]
        self._recent_losses = deque(state_dict["recent_losses"], maxlen=_RECENT_STEPS)
        self.trouble = None if state_dict["trouble"] is None else Trouble(**state_dict["trouble"])
        self.has_had_trouble = state_dict["has_had_trouble"]
        self.may_have_shifted = state_dict["may_have_shifted"]
        self._loss_count = state_dict["loss_count"]
        self._raised_steps = state_dict["raised_steps"]
        self._lowest_median = state_dict["lowest_median"]

    def _above(self, loss: float, units: float) -> float:
        return loss + units * self._tolerance * max(1.0, abs(loss))

    def _have_weights_grown(self, weight_norm: float) -> bool:
        return weight_norm > _WEIGHT_GROWTH * self.first_weight_norm > 0

    def _record_ordinary_loss(self, loss: float) -> bool:
        """Records a loss that is no trouble, and returns whether it is calm."""
        self.trouble = None
        recent = self._recent_losses
        recent.append(loss)
        if self._loss_count == len(recent) == _LOSSES_TO_CHECK_FIRST:
            # An outlier in the first batch would otherwise hide every later explosion.
            next_highest = max(list(recent)[1:])
            if recent[0] > self._above(next_highest, _EXPLODED):
                self.first_loss = next_highest
        median = statistics.median(recent)
        if len(recent) == _RECENT_STEPS and (self._lowest_median is None or median < self._lowest_median):
            self._lowest_median = median
        is_raised = median > self.level(1)
        self._raised_steps = self._raised_steps + 1 if is_raised else 0
        return loss <= self.level(1) or (loss <= 2 * median and not is_raised)

    def _halfway_back_from(self, low_loss: float | None) -> float | None:
        """Returns the loss halfway between this one and the first, or None if the run has not halved its loss."""
        if low_loss is None or self.first_loss is None:
            return None
        progress = self.first_loss - low_loss
        return low_loss + progress / 2 if progress > abs(self.first_loss) / 2 else None

    def _extend_trouble(self, step: int) -> Trouble:
        if self.trouble is None:
            loss_before = statistics.median(self._recent_losses) if self._recent_losses else None
            self.trouble = Trouble(first_step=step, loss_before=loss_before)
        else:
            self.has_had_trouble = True
        self.trouble.steps += 1
        return self.trouble

    def _recovery_level(self) -> float:
        """Returns the highest loss that is no trouble. After an explosion, half of the progress must be regained."""
        trouble = self.trouble
        if trouble is None or trouble.peak_loss <= self.level(_EXPLODED):
            return self.level(HIGH)
        halfway = self._halfway_back_from(trouble.loss_before)
        return self.level(HIGH) if halfway is None else halfway

    def _is_past_recovery(self, score: float, have_weights_grown: bool) -> bool:
        """Returns whether waiting is pointless. It costs only time, because the last healthy checkpoint is kept."""
        trouble = self.trouble
        if trouble is None:
            return False
        if trouble.overflows_in_a_row or trouble.skips_in_a_row:
            return score > self.level(_EXPLODED)
        if have_weights_grown and score > self.level(_EXPLODED) and trouble.steps >= _STEPS_TO_EXAMINE:
            return True
        # Starting again would have taken the run as far by now.
        return trouble.steps >= max(_MIN_PATIENCE, trouble.first_step)
