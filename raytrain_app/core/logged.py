"""Checks what a callback passes to `run.log`. A bad value costs a warning, and never the run."""

import math
import numbers
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from raytrain_app.core.metrics import Term

# A row of metrics may have these keys of its own, besides those that the task's terms give it.
_OWN_KEYS = {
    *("global_step", "epoch", "goodput", "val/loss", "val/samples", "val/samples_dropped"),
    *(f"train/{name}" for name in ("loss", "updates", "lr", "grad_norm", "loss_scale", "mfu")),
    *("train/steps_per_sec", "train/samples_per_sec"),
}
# wandb keeps the keys that start with an underscore for itself.
_OWN_PREFIXES = (
    *("_", "best/", "badput/", "guard/", "guard_", "memory/", "ofu/", "ofu_", "time/", "time_rank/"),
    *("train_stats_", "train_tokens", "val_stats_"),
)
_MAX_KEY_LENGTH = 200
# JSON readers keep whole numbers up to this size exactly.
_MAX_EXACT_INTEGER = 2**53


class LoggedValues:
    """Collects the numbers that one call of the hooks logs, and the complaints about all else."""

    def __init__(self, terms: Sequence[Term]) -> None:
        self.values: dict[str, float] = {}
        self.problems: list[str] = []
        self._terms = terms

    def add(self, callback_name: str, values: Any) -> None:
        if not isinstance(values, Mapping):
            self.problems.append(f"{callback_name} passed run.log a {type(values).__name__}. Pass a dict of numbers.")
            return
        for key, value in values.items():
            problem = key_problem(key, self._terms)
            number = _as_number(value)
            if problem is None and number is None:
                problem = f"its value is a {type(value).__name__}, and not one real number"
            if problem is not None:
                self.problems.append(
                    f"{callback_name} logs {repr(key)[:_MAX_KEY_LENGTH]}, which is left out: {problem}."
                )
            elif number is not None and math.isfinite(number):
                self.values[key] = number


def key_problem(key: Any, terms: Sequence[Term]) -> str | None:
    """Returns why a callback cannot log under this key, if it cannot."""
    if not isinstance(key, str) or not key or not key.isprintable() or len(key) > _MAX_KEY_LENGTH:
        return f"a key must be printable text of up to {_MAX_KEY_LENGTH} characters"
    if key in _OWN_KEYS or key.startswith(_OWN_PREFIXES) or any(key in _keys_of(term) for term in terms):
        return "that name is taken by the run's own metrics"
    return None


def _keys_of(term: Term) -> tuple[str, ...]:
    if term.is_metric:
        return term.name, f"{term.name}_ratio"
    return f"train/{term.name}_loss", f"val/{term.name}_loss"


def _as_number(value: Any) -> float | None:
    """Takes a Python number, or a tensor or an array with one element."""
    with suppress(Exception):
        if hasattr(value, "item"):
            value = value.item()
        if isinstance(value, numbers.Integral) and abs(int(value)) <= _MAX_EXACT_INTEGER:
            return int(value)
        if isinstance(value, numbers.Real):
            return float(value)
    return None
