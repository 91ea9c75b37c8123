"""Follows the monitored metric: chooses the weights for `best/`, and ends a run that has stopped improving."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from raytrain_app.config.resolved import ResolvedConfig
from raytrain_app.core.selection import DEFAULT_MONITOR, LOWEST_LOSS_KEY, PATIENCE_KEY, Best, EarlyStop, is_better
from raytrain_app.core.sim import is_success_key
from raytrain_app.engine.state import TrainState

_DEFAULT_CRITERION = [DEFAULT_MONITOR, "min"]


class Selection:
    """It reads only values that are the same on all ranks, and runs no collective."""

    def __init__(self, config: ResolvedConfig, state: TrainState) -> None:
        self._monitor = config.checkpoint.monitor
        self._mode = config.checkpoint.mode
        self._patience = config.train.early_stopping
        self._stop_settings = {
            PATIENCE_KEY: config.train.early_stopping,
            "train.steps": config.train.steps,
            "callbacks": list(config.callbacks),
        }
        self._state = state
        self.best: Best | None = None
        self.stop: EarlyStop | None = None
        # These are the monitor and the mode that the state was made under. It is None until `start`.
        self._criterion: list[str] | None = None
        # `best/` may be from a step that a rollback has undone. Early stopping goes only by the steps that were kept,
        # or else it would end a run that is regaining that ground.
        self._value_to_beat: float | None = None
        self._validations_since = 0

    def start(self) -> str | None:
        """Fits the state that has just been loaded to this job. Returns a warning if the monitor has changed."""
        state = self._state
        criterion = [self._monitor, self._mode]
        if self._criterion is None and state.best is not None and criterion == _DEFAULT_CRITERION:
            # An earlier release stored only the lowest loss.
            self.keep_if_better(Best(self._monitor, self._mode, value=state.best, val_loss=state.best, step=None))
            self._value_to_beat = state.best if state.step else None
        earlier = self._criterion or (_DEFAULT_CRITERION if state.step else criterion)
        self._criterion = criterion
        if self.stop is not None and (earlier != criterion or not self.stop.holds_for(self._stop_settings)):
            self.stop = None
        if earlier == criterion or state.best is None:
            return None
        return (
            f"checkpoint.monitor was {earlier[0]} ({earlier[1]}), and is now {self._monitor} ({self._mode}). "
            "best/ is chosen afresh from the next validation on, and early stopping counts from there."
        )

    def keep_if_better(self, best: Best) -> None:
        """Takes note of a `best/` that the loaded checkpoint does not know."""
        has_same_criterion = (best.monitor, best.mode) == (self._monitor, self._mode)
        if has_same_criterion and self._beats_best(best.value):
            self.best = best

    def is_improvement(self, metrics: Mapping[str, float]) -> bool:
        """Returns whether a validation would set any record, if its weights are fit to export."""
        if "val/loss" not in metrics or not self._state.updates:
            return False
        if is_better(metrics["val/loss"], self._state.best, "min"):
            return True
        value = metrics.get(self._monitor)
        return value is not None and (is_better(value, self._value_to_beat, self._mode) or self._beats_best(value))

    def record_validation(self, metrics: Mapping[str, float], *, is_improvement: bool) -> bool:
        """Returns whether the weights are to become `best/`."""
        state = self._state
        if state.updates:
            self._validations_since += 1
        if not is_improvement:
            return False
        loss = metrics["val/loss"]
        if is_better(loss, state.best, "min"):
            state.best = loss
        value = metrics.get(self._monitor)
        if value is None:
            return False
        if is_better(value, self._value_to_beat, self._mode):
            self._value_to_beat = value
            self._validations_since = 0
        if not self._beats_best(value):
            return False
        self.best = Best(self._monitor, self._mode, value=value, val_loss=loss, step=state.step)
        return True

    def missing_value_warning(self, metrics: Mapping[str, float]) -> str | None:
        if is_success_key(self._monitor):
            # The driver chooses `best/`.
            return None
        if self._monitor in metrics or (self._monitor == DEFAULT_MONITOR and self._patience is None):
            return None
        return (
            f"A validation has no finite {self._monitor}, which checkpoint.monitor names. "
            "Such a validation never becomes best/, and counts as no better for train.early_stopping."
        )

    def stop_for_patience(self) -> EarlyStop | None:
        """Returns the stop that early stopping calls for after the validation that has just been recorded."""
        if self._patience is None or self._validations_since < self._patience:
            return None
        count = self._validations_since
        validations = "the last validation" if count == 1 else f"the last {count:,} validations"
        reason = f"{self._monitor} did not improve in {validations} ({PATIENCE_KEY})"
        return EarlyStop(self._state.step, reason, settings={PATIENCE_KEY: self._patience})

    def stop_for_callback(self, name: str) -> EarlyStop:
        settings = {key: value for key, value in self._stop_settings.items() if key != PATIENCE_KEY}
        return EarlyStop(self._state.step, f"the callback {name} called run.stop()", settings)

    def gauges(self) -> dict[str, float]:
        """Returns the metrics that describe `best/`."""
        best = self.best
        gauges: dict[str, float] = {}
        if best is not None and best.step is not None:
            gauges["best/step"] = best.step
        if best is not None and best.key != LOWEST_LOSS_KEY:
            gauges[best.key] = best.value
        return gauges

    def export_scores(self) -> dict[str, Any]:
        """Returns what the meta.json of `best/` says about the choice."""
        assert self.best is not None
        return {
            "val/loss": self.best.val_loss,
            "monitor": self._monitor,
            "mode": self._mode,
            self._monitor: self.best.value,
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            "criterion": self._criterion,
            "best": None if self.best is None else asdict(self.best),
            "value_to_beat": self._value_to_beat,
            "validations_since": self._validations_since,
            "stop": None if self.stop is None else asdict(self.stop),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """What was found under another monitor or mode is left out."""
        self._criterion = state_dict["criterion"]
        is_comparable = self._criterion == [self._monitor, self._mode]
        self.best = Best(**state_dict["best"]) if is_comparable and state_dict["best"] else None
        self._value_to_beat = state_dict["value_to_beat"] if is_comparable else None
        self._validations_since = state_dict["validations_since"] if is_comparable else 0
        self.stop = EarlyStop(**state_dict["stop"]) if state_dict["stop"] else None

    def _beats_best(self, value: float) -> bool:
        return is_better(value, None if self.best is None else self.best.value, self._mode)
