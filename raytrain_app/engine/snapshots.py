"""The trainer's part in closed-loop evaluation: it stores its weights, and never waits for their scores."""

from collections.abc import Mapping
from typing import Any

from raytrain_app.config.resolved import ResolvedConfig
from raytrain_app.core.sim import is_success_key, scored_steps, scores_file, snapshot_folders
from raytrain_app.utils.storage import Location


class Snapshots:
    """Knows when a snapshot is due, and which have been taken. It runs no collective."""

    def __init__(self, config: ResolvedConfig) -> None:
        self.is_active = bool(config.evaluate.envs)
        # The driver then writes `best/`, as a copy of the snapshot with the best score.
        self.choose_best = self.is_active and is_success_key(config.checkpoint.monitor)
        self.every = config.evaluate.every if self.is_active else None
        self.steps: list[int] = []

    def state_dict(self) -> dict[str, Any]:
        return {"steps": list(self.steps)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.steps = list(state_dict["steps"])


def discard_after(run: Location, step: int) -> None:
    """Deletes the snapshots and the scores of the steps that a resume or a rollback has undone.

    The snapshots go first. The driver withdraws a score that it has just stored if it then finds the snapshot gone.
    """
    for later_step, folder in snapshot_folders(run):
        if later_step > step:
            (folder / "meta.json").delete()
            folder.delete()
    for later_step in scored_steps(run):
        if later_step > step:
            scores_file(run, later_step).delete()
