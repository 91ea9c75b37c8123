"""Which checkpoints hold a healthy model.

A checkpoint may be written just before a blow-up shows, so it counts as healthy only once calm steps have followed it.
"""

from collections.abc import Iterable, Mapping
from typing import Any

# This is the name of the marks among the trainer's parts.
PART = "checkpoint_marks"
_CALM_STEPS_NEEDED = 3
_MAX_STRETCHES = 1000


class CheckpointMarks:
    """Knows checkpoints by their steps. Some of them may have been deleted, or never have been written in full."""

    def __init__(self) -> None:
        # Each item has the first and the last step of a stretch of healthy checkpoints. An outage may keep any number
        # of checkpoints from being stored, so the last one that was stored may be far back.
        self._stretches: list[tuple[int, int]] = []
        # This is true if any step since the last stretch was not calm.
        self._is_stretch_over = False
        # For each checkpoint that is yet to be judged, this has the number of calm steps that it still needs.
        self._waiting: dict[int, int] = {}
        # Nothing is known about the checkpoints before this step, because an earlier release wrote them.
        self.first_marked_step = 0

    def add(self, step: int) -> None:
        """Notes that a checkpoint is being saved."""
        if not self.is_healthy(step):
            self._waiting[step] = _CALM_STEPS_NEEDED

    def add_unmarked(self, step: int) -> None:
        """Notes that the run has resumed from a checkpoint without marks. It may be the only one there is."""
        self.first_marked_step = step
        self._waiting[step] = 1

    def mark_healthy(self, step: int) -> None:
        self._waiting.pop(step, None)
        if self.is_healthy(step):
            return
        if self._stretches and not self._is_stretch_over:
            first, last = self._stretches.pop()
            self._stretches.append((min(first, step), max(last, step)))
        else:
            self._stretches = [*self._stretches, (step, step)][-_MAX_STRETCHES:]
        self._is_stretch_over = False

    def record_step(self, *, is_calm: bool) -> None:
        if not is_calm:
            # A checkpoint that was saved out of turn is not waiting, and must not fall within a stretch either.
            self._is_stretch_over = True
            self._waiting.clear()
        for step in list(self._waiting):
            self._waiting[step] -= 1
            if not self._waiting[step]:
                self.mark_healthy(step)

    def is_healthy(self, step: int) -> bool:
        return any(first <= step <= last for first, last in self._stretches)

    def steps_to_keep(self, stored_steps: Iterable[int]) -> set[int]:
        """Returns the last healthy checkpoint, and the one that is next to be judged, which is to take its place."""
        steps = sorted(stored_steps)
        healthy = [step for step in steps if self.is_healthy(step)]
        unmarked = [step for step in steps if step < self.first_marked_step]
        waiting = [step for step in steps if step in self._waiting and step > max(healthy, default=0)]
        return {*(healthy[-1:] or unmarked), *waiting[:1]}

    def state_dict(self) -> dict[str, Any]:
        return {
            "healthy": [list(stretch) for stretch in self._stretches],
            "is_stretch_over": self._is_stretch_over,
            "waiting": [list(item) for item in self._waiting.items()],
            "first_marked_step": self.first_marked_step,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._stretches = [(first, last) for first, last in state_dict["healthy"]]
        self._is_stretch_over = state_dict["is_stretch_over"]
        self._waiting = dict(state_dict["waiting"])
        self.first_marked_step = state_dict["first_marked_step"]


def steps_to_keep(values: Mapping[str, Any], stored_steps: Iterable[int]) -> set[int]:
    """Returns the steps of the checkpoints that must not be deleted. `values` are those of the newest checkpoint."""
    marks = CheckpointMarks()
    if PART in values:
        marks.load_state_dict(values[PART])
    return marks.steps_to_keep(stored_steps)
