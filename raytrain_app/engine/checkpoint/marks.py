"""Which checkpoints hold a healthy model.

A checkpoint may be written just before a blow-up shows, so it counts as healthy only once calm steps have followed it.
"""

from collections.abc import Iterable, Mapping
from typing import Any

# This is the name of the marks among the trainer's parts.
PART = "checkpoint_marks"
_CALM_STEPS_NEEDED = 3
_MAX_HEALTHY_STEPS = 100


class CheckpointMarks:
    """Knows checkpoints by their steps. Some of them may have been deleted, or never have been written in full."""

    def __init__(self) -> None:
        self._healthy_steps: list[int] = []
        # For each checkpoint that is yet to be judged, this has the number of calm steps that it still needs.
        self._waiting: dict[int, int] = {}
        # Nothing is known about the checkpoints before this step, because an earlier release wrote them.
        self.first_marked_step = 0

    def add(self, step: int) -> None:
        """Notes that a checkpoint is being saved."""
        if step not in self._healthy_steps:
            self._waiting[step] = _CALM_STEPS_NEEDED

    def add_unmarked(self, step: int) -> None:
        """Notes that the run has resumed from a checkpoint without marks. It may be the only one there is."""
        self.first_marked_step = step
        self._waiting[step] = 1

    def mark_healthy(self, step: int) -> None:
        self._waiting.pop(step, None)
        self._healthy_steps = sorted({*self._healthy_steps, step})[-_MAX_HEALTHY_STEPS:]

    def record_step(self, *, is_calm: bool) -> None:
        if not is_calm:
            self._waiting.clear()
        for step in list(self._waiting):
            self._waiting[step] -= 1
            if not self._waiting[step]:
                self.mark_healthy(step)

    def is_healthy(self, step: int) -> bool:
        return step in self._healthy_steps

    def steps_to_keep(self, stored_steps: Iterable[int]) -> set[int]:
        """Returns the last healthy checkpoint, and the one that is next to be judged, which is to take its place."""
        steps = sorted(stored_steps)
        healthy = [step for step in steps if self.is_healthy(step)]
        unmarked = [step for step in steps if step < self.first_marked_step]
        waiting = [step for step in steps if step in self._waiting and step > max(healthy, default=0)]
        return {*(healthy[-1:] or unmarked), *waiting[:1]}

    def state_dict(self) -> dict[str, Any]:
        return {
            "healthy": list(self._healthy_steps),
            "waiting": [list(item) for item in self._waiting.items()],
            "first_marked_step": self.first_marked_step,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._healthy_steps = list(state_dict["healthy"])
        self._waiting = dict(state_dict["waiting"])
        self.first_marked_step = state_dict["first_marked_step"]


def steps_to_keep(values: Mapping[str, Any], stored_steps: Iterable[int]) -> set[int]:
    """Returns the steps of the checkpoints that must not be deleted. `values` are those of the newest checkpoint."""
    marks = CheckpointMarks()
    if PART in values:
        marks.load_state_dict(values[PART])
    return marks.steps_to_keep(stored_steps)
