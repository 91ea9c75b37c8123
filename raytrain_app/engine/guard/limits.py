"""The limits on drops and skips, which keep a guarded run from failing in silence."""

from collections import Counter, deque
from collections.abc import Mapping
from typing import Any

from raytrain_app.config.schema import Guard
from raytrain_app.engine.guard.step import StepResult
from raytrain_app.engine.state import TrainState
from raytrain_app.errors import Diverged

# A drop rate over fewer steps than this says too little to warn about.
_MIN_STEPS_TO_WARN = 10

_ADVICE_BY_CAUSE = {
    "nonfinite_input": "The data holds NaN or infinity. Repair it, or leave those episodes or rows out.",
    "unreadable": "Those samples cannot be read. Repair them, or the dataset or the data.transform that fails on them.",
    "nonfinite_loss": "The model may have diverged: lower optim.lr, scale the data, or leave fp16.",
    "nonfinite_grad": "Look for a square root, logarithm or division at zero in the model, or lower optim.lr.",
    "crash": "Those rows end their process. Repair them or the model, or use guard.policy=drop_samples.",
    "oom": "Lower train.micro_batch_size, or use scaling.shard, a smaller model or guard.policy=drop_samples.",
    "outlier": "The data holds absurd values, such as a sensor's code for no reading. Repair them, or mask them.",
    "spike": "Raise guard.spike_factor, or lower optim.lr.",
}
_NOTHING_TO_LEARN = (
    "No sample had a token, or no loss reached a parameter. Check the masks, and for a detach() or no_grad."
)


class DropLimits:
    """Warns about a run that drops samples or skips steps too often, and ends it if that goes too far.

    It reads only values that are the same on all ranks, so they all warn and fail at the same step.
    """

    def __init__(self, settings: Guard) -> None:
        self._settings = settings
        # This counts the steps that were skipped since the last update, by their cause.
        self._consecutive_skips: Counter[str] = Counter()
        self._last_skip_detail = ""
        # For each recent step, this has the fraction of its samples that were dropped or skipped.
        self._recent_drop_rates: deque[float] = deque(maxlen=settings.window)
        self._next_warning_step = 0

    def check_step(self, result: StepResult, state: TrainState) -> str | None:
        """Records a step. Raises Diverged if the run is over a limit, and otherwise returns a warning or None."""
        self._check_consecutive_skips(result, state)
        return self._check_drop_rate(result, state.step)

    def check_end(self, state: TrainState) -> None:
        """Raises Diverged if a run has reached its last step without a single update."""
        if state.updates:
            return
        reason = self._diagnose_skips(state) if self._consecutive_skips else _NOTHING_TO_LEARN
        raise Diverged(f"The run applied no update in {state.step} steps. {reason}")

    def state_dict(self) -> dict[str, Any]:
        return {
            "streak": dict(self._consecutive_skips),
            "recent": list(self._recent_drop_rates),
            "warn_at": self._next_warning_step,
            "detail": self._last_skip_detail,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._consecutive_skips = Counter(state_dict["streak"])
        self._recent_drop_rates = deque(state_dict["recent"], maxlen=self._settings.window)
        self._next_warning_step = state_dict["warn_at"]
        self._last_skip_detail = state_dict["detail"]

    def _check_consecutive_skips(self, result: StepResult, state: TrainState) -> None:
        if result.action == "applied":
            self._consecutive_skips.clear()
        elif result.action == "skipped":
            self._consecutive_skips[result.cause] += 1
            self._last_skip_detail = result.detail

        skips = self._consecutive_skips.total()
        max_skips = self._settings.max_consecutive_skips
        if max_skips and skips >= max_skips:
            raise Diverged(
                f"Stopped at step {state.step}: {skips} steps in a row were skipped, which is "
                f"guard.max_consecutive_skips. {self._diagnose_skips(state)}"
            )

    def _check_drop_rate(self, result: StepResult, step: int) -> str | None:
        settings = self._settings
        self._recent_drop_rates.append(result.discarded_samples / max(1, result.global_batch_size))
        if not result.discarded_samples:
            return None
        recent_steps = len(self._recent_drop_rates)
        drop_rate = sum(self._recent_drop_rates) / recent_steps
        summary = f"{drop_rate:.1%} of the samples in the last {recent_steps} steps were dropped or skipped"

        # Several skips in a row are left to `guard.max_consecutive_skips`, which comes with a better diagnosis.
        is_in_run_of_skips = self._consecutive_skips.total() > 1
        is_window_full = recent_steps == settings.window
        if is_window_full and not is_in_run_of_skips and _exceeds(drop_rate, settings.max_drop_rate):
            raise Diverged(
                f"Stopped at step {step}: {summary}, which is over guard.max_drop_rate. "
                "incidents.jsonl names them. Repair the data or the model, or raise that limit."
            )

        has_enough_steps = recent_steps >= min(_MIN_STEPS_TO_WARN, settings.window)
        if has_enough_steps and step >= self._next_warning_step and _exceeds(drop_rate, settings.warn_drop_rate):
            # The warnings grow ever rarer, so that they do not flood the console of a long run.
            self._next_warning_step = max(2 * step, step + settings.window)
            return f"HIGH DROP RATE at step {step}: {summary}. incidents.jsonl names them."
        return None

    def _diagnose_skips(self, state: TrainState) -> str:
        """Returns sentences that say why the latest steps were skipped, and what the user can do about it."""
        skips_by_cause = self._consecutive_skips.most_common()
        causes = ", ".join(f"{cause} in {count}" for cause, count in skips_by_cause)
        detail = f" ({self._last_skip_detail})" if self._last_skip_detail else ""
        last_update = f"The last of {state.updates} updates had learning rate {state.lr:.3g}. " if state.updates else ""
        if state.is_finite():
            main_cause, _ = skips_by_cause[0]
            advice = _ADVICE_BY_CAUSE[main_cause]
        else:
            advice = "The weights are no longer finite: the model diverged. Lower optim.lr."
        return f"Causes: {causes}{detail}. {last_update}{advice} incidents.jsonl names the samples."


def _exceeds(drop_rate: float, limit: float | None) -> bool:
    """Returns whether a rate is over a limit. A limit of None or 0 is switched off."""
    if not limit:
        return False
    return drop_rate > limit
