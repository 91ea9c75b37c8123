"""What remains to be done between one step and the next."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

# The work is done in this order. Whatever ends one piece may make only later ones due.
_ORDER = (
    "discard_snapshots",
    "on_train_start",
    "examine",
    "on_step_end",
    "validate",
    "on_validation_end",
    "choose_best",
    "export_best",
    "examine_end",
    "on_train_end",
    "snapshot",
    "send_metrics",
    "save",
)


@dataclass
class Due:
    """The trainer sets these flags when it has taken a step, and clears each one when that work is done.

    A rank may be lost at any moment. The flags are therefore part of the state, and whoever holds it does the rest.
    """

    examine: bool = False
    validate: bool = False
    choose_best: bool = False
    export_best: bool = False
    # This is the examination of a last step, for a step that has turned out to be the last.
    examine_end: bool = False
    # These store the weights for closed-loop evaluation, and delete those of steps that have been undone.
    snapshot: bool = False
    discard_snapshots: bool = False
    send_metrics: bool = False
    save: bool = False
    # These are the callbacks' hooks.
    on_train_start: bool = False
    on_step_end: bool = False
    on_validation_end: bool = False
    on_train_end: bool = False
    # This is set once the model is known to have diverged, and takes the place of all other work.
    roll_back: bool = False

    # These are no work of their own. The first says that the metrics close a logging window.
    log: bool = False
    stop: bool = False

    def count(self) -> int:
        """Returns how much work is left. It only falls between two steps, so it tells which rank is ahead.

        The flags are its binary digits, so that each piece of work outweighs all that it may make due.
        """
        if self.roll_back:
            return -1
        return sum(getattr(self, name) << digit for digit, name in enumerate(reversed(_ORDER)))

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        for name, value in state_dict.items():
            setattr(self, name, value)
