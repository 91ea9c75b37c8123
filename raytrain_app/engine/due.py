"""What remains to be done between one step and the next."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any


@dataclass
class Due:
    """The trainer sets these flags when it has taken a step, and clears each one when that work is done.

    A rank may be lost at any moment. The flags are therefore part of the state, and whoever holds it does the rest.
    """

    examine: bool = False
    validate: bool = False
    export_best: bool = False
    send_metrics: bool = False
    save: bool = False
    # This is set once the model is known to have diverged, and takes the place of all other work.
    roll_back: bool = False

    # These are no work of their own. The first says that the metrics close a logging window.
    log: bool = False
    stop: bool = False

    def count(self) -> int:
        """Returns how much work is left. It only falls between two steps, so it tells which rank is ahead."""
        if self.roll_back:
            return -1
        return sum([self.examine, self.validate, self.export_best, self.send_metrics, self.save])

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        for name, value in state_dict.items():
            setattr(self, name, value)
