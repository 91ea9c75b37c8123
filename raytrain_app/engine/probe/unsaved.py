"""Finds state that training changes and that the model's output depends on, but that no export holds."""

import numpy as np

from raytrain_app.core.batch import Batch
from raytrain_app.core.notes import Note
from raytrain_app.engine.modes import eval_mode
from raytrain_app.engine.probe.independence import score_rows
from raytrain_app.engine.probe.snapshot import TASK_PREFIX, Snapshot
from raytrain_app.engine.task_runner import TaskRunner
from raytrain_app.errors import format_list

_MAX_LISTED_NAMES = 6
# Both passes do the same arithmetic, so this allows only for kernels that are not deterministic.
_TOLERANCE = 1e-4


def unsaved_state_notes(task_runner: TaskRunner, batch: Batch, snapshot: Snapshot) -> list[Note]:
    """Call it after a pass in training mode, and restore the snapshot afterwards. A cache gets no warning."""
    model = task_runner.model
    saved_names = model.state_dict().keys()
    names = [name for name in snapshot.changed_names() if name not in saved_names and not name.startswith(TASK_PREFIX)]
    # A module's extra state may hold any of its attributes.
    owners = tuple(name.removesuffix("_extra_state") for name in saved_names if name.endswith("_extra_state"))
    names = [name for name in names if not name.startswith(owners)]
    if not names:
        return []

    def losses_with(changed_names: list[str]) -> np.ndarray:
        snapshot.restore(but_for=changed_names)
        with eval_mode(model):
            return score_rows(task_runner, batch, range(len(batch)))

    after = losses_with(names)
    before = losses_with([])
    if np.allclose(after, before, rtol=_TOLERANCE, atol=0, equal_nan=True):
        return []
    # A model that draws from a source of its own gives other results each time, and then nothing can be concluded.
    if not np.array_equal(before, losses_with([]), equal_nan=True):
        return []
    text = (
        f"Training changes {format_list(names, _MAX_LISTED_NAMES)} in task.model, which its state_dict lacks. The "
        "exported model will give other outputs than the trained one. Keep that state in a persistent buffer."
    )
    return [Note(text)]
