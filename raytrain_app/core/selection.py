"""Which model a run has chosen for `best/`, and why the run has ended before its last step."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

DEFAULT_MONITOR = "val/loss"
# This is the lowest validation loss so far, whichever metric is monitored.
LOWEST_LOSS_KEY = "best/val_loss"
PATIENCE_KEY = "train.early_stopping"

_LOWER_IS_BETTER = {"loss", "error", "err", "mse", "mae", "rmse", "smoothl1", "nll", "perplexity", "ppl", "wer", "fid"}
_HIGHER_IS_BETTER = {"accuracy", "acc", "f1", "auc", "auroc", "recall", "precision", "iou", "miou", "psnr", "ssim"}
_HIGHER_IS_BETTER |= {"bleu", "rouge", "success", "reward", "r2"}


@dataclass(frozen=True)
class Best:
    """The validation whose weights `best/` holds. Checkpoints and summary.json store these fields."""

    monitor: str
    mode: str
    value: float
    # This is None if closed-loop scores have made the choice, at a step without a validation.
    val_loss: float | None
    # This is None if an earlier release made the choice.
    step: int | None

    @classmethod
    def from_meta(cls, meta: Mapping[str, Any]) -> "Best":
        """Reads the meta.json of `best/`. That of an earlier release names no monitor."""
        monitor = meta.get("monitor", DEFAULT_MONITOR)
        val_loss = meta.get("val/loss")
        return cls(monitor, meta.get("mode", "min"), value=meta[monitor], val_loss=val_loss, step=meta["step"])

    @property
    def key(self) -> str:
        return best_key(self.monitor)

    def describe(self) -> str:
        origin = "has" if self.step is None else f"is from step {self.step:,}, which has"
        extreme = "lowest" if self.mode == "min" else "highest"
        return f"best/ {origin} the {extreme} {self.monitor}, {self.value:.4g}."


@dataclass(frozen=True)
class EarlyStop:
    """The end of a run before `train.steps`. Checkpoints and summary.json store these fields."""

    step: int
    # This completes the sentence "The run stopped early, because ...".
    reason: str
    # These are the job keys that the stop rests on, with the values that they had.
    settings: dict[str, Any]

    def holds_for(self, settings: Mapping[str, Any]) -> bool:
        """Returns whether a job with these values of the keys stays stopped. Otherwise it goes on from this step."""
        if PATIENCE_KEY in self.settings:
            patience = settings[PATIENCE_KEY]
            return patience is not None and patience <= self.settings[PATIENCE_KEY]
        has_same_callbacks = settings["callbacks"] == self.settings["callbacks"]
        return has_same_callbacks and settings["train.steps"] <= self.settings["train.steps"]

    @property
    def way_to_go_on(self) -> str:
        return f"raise or remove {PATIENCE_KEY}" if PATIENCE_KEY in self.settings else "raise train.steps"


def describe_choices(summary: Mapping[str, Any]) -> list[str]:
    """Returns sentences about the early stop and the `best/` of a run, from its summary.json."""
    sentences = []
    if summary.get("early_stop"):
        sentences.append(f"The run stopped early, because {EarlyStop(**summary['early_stop']).reason}.")
    if summary.get("best"):
        sentences.append(Best(**summary["best"]).describe())
    return sentences


def best_key(monitor: str) -> str:
    """Returns the metric that has the monitor's value for `best/`, such as `best/val_accuracy`."""
    return f"best/{monitor.replace('/', '_')}"


def is_better(value: float, than: float | None, mode: str) -> bool:
    if than is None:
        return True
    return value < than if mode == "min" else value > than


def usual_mode(metric: str) -> str | None:
    """Returns "min" or "max" if the metric's name leaves no doubt about which way is better."""
    group, _, _ = metric.partition("/")
    # The rest of such a key is the name of a source, an embodiment or an environment, which says nothing.
    words = set(re.split(r"[^a-z0-9]+", (group if "loss" in group or "success" in group else metric).lower()))
    if words & _LOWER_IS_BETTER and not words & _HIGHER_IS_BETTER:
        return "min"
    if words & _HIGHER_IS_BETTER and not words & _LOWER_IS_BETTER:
        return "max"
    return None
