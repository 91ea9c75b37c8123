"""The limits that keep a guarded run from failing in silence."""

from collections import Counter, deque

from raytrain_app.config.schema import Guard
from raytrain_app.engine.guard.step import StepResult
from raytrain_app.engine.state import TrainState
from raytrain_app.errors import Diverged

_WARN_AFTER = 10  # steps, before which a rate says little

_ADVICE = {
    "nonfinite_input": "The data holds NaN or infinity. Repair it, or leave those episodes or rows out.",
    "nonfinite_loss": "The model may have diverged: lower optim.lr, scale the data, or leave fp16.",
    "nonfinite_grad": "Look for a square root, logarithm or division at zero in the model, or lower optim.lr.",
    "oom": "Lower train.micro_batch_size, or use a smaller model or guard.policy=drop_samples.",
    "spike": "Raise guard.spike_factor, or lower optim.lr.",
}
_NOTHING_TO_LEARN = (
    "No sample had a token, or no loss reached a parameter. Check the masks, and for a detach() or no_grad."
)


class Limits:
    """It sees only what is the same on all ranks, so they all warn and fail at the same step."""

    def __init__(self, settings: Guard) -> None:
        self._settings = settings
        self.streak: Counter[str] = Counter()  # the causes of the skips since the last update
        self.recent: deque[float] = deque(maxlen=settings.window)  # the share lost of each step
        self.warn_at = 0
        self.detail = ""

    def check(self, outcome: StepResult, state: TrainState) -> str | None:
        """Raises Diverged, or may return a warning."""
        settings = self._settings
        if outcome.action == "applied":
            self.streak.clear()
        elif outcome.action == "skipped":
            self.streak[outcome.cause] += 1
            self.detail = outcome.detail
        if 0 < settings.max_consecutive_skips <= self.streak.total():
            raise Diverged(
                f"Stopped at step {state.step}: {self.streak.total()} steps in a row were skipped, which is "
                f"guard.max_consecutive_skips. {self._diagnosis(state)}"
            )
        self.recent.append(outcome.lost / max(1, outcome.offered))
        if not outcome.lost:
            return None
        rate = sum(self.recent) / len(self.recent)
        text = f"{rate:.1%} of the samples in the last {len(self.recent)} steps were dropped or skipped"
        # A run of skips is the other limit's business.
        if self.streak.total() <= 1 and len(self.recent) == settings.window and rate > (settings.max_drop_rate or 1):
            raise Diverged(
                f"Stopped at step {state.step}: {text}, which is over guard.max_drop_rate. "
                "incidents.jsonl names them. Repair the data or the model, or raise that limit."
            )
        ripe = len(self.recent) >= min(_WARN_AFTER, settings.window)
        if ripe and rate > (settings.warn_drop_rate or 1) and state.step >= self.warn_at:
            self.warn_at = max(2 * state.step, state.step + settings.window)
            return f"HIGH DROP RATE at step {state.step}: {text}. incidents.jsonl names them."
        return None

    def check_end(self, state: TrainState) -> None:
        if not state.updates:
            why = self._diagnosis(state) if self.streak else _NOTHING_TO_LEARN
            raise Diverged(f"The run applied no update in {state.step} steps. {why}")

    def _diagnosis(self, state: TrainState) -> str:
        causes = ", ".join(f"{cause} in {count}" for cause, count in self.streak.most_common())
        past = f"The last of {state.updates} updates had learning rate {state.lr:.3g}. " if state.updates else ""
        if state.finite():
            advice = _ADVICE[self.streak.most_common(1)[0][0]]
        else:
            advice = "The weights are no longer finite: the model diverged. Lower optim.lr."
        detail = f" ({self.detail})" if self.detail else ""
        return f"Causes: {causes}{detail}. {past}{advice} incidents.jsonl names the samples."
