"""Finds state that training changes and that the model's output depends on, but that no checkpoint or export holds."""

from typing import NamedTuple

import numpy as np

from raytrain_app.core.batch import Batch
from raytrain_app.core.notes import Note
from raytrain_app.engine.guard.buffers import Buffers
from raytrain_app.engine.modes import eval_mode
from raytrain_app.engine.probe.independence import score_rows
from raytrain_app.engine.probe.snapshot import TASK_PREFIX, Snapshot
from raytrain_app.engine.task_runner import TaskRunner
from raytrain_app.errors import format_list
from raytrain_app.model_state.slots import find_slots

_MAX_LISTED_NAMES = 6
# Both passes do the same arithmetic, so this allows only for kernels that are not deterministic.
_TOLERANCE = 1e-4


class _Losses(NamedTuple):
    evaluation: np.ndarray
    training: np.ndarray


def unsaved_state_notes(task_runner: TaskRunner, buffers: Buffers, batch: Batch, snapshot: Snapshot) -> list[Note]:
    """Call it after a pass in training mode, and restore the snapshot afterwards. A cache gets no warning."""
    model = task_runner.model
    names = _unsaved_names(task_runner, buffers, snapshot)
    if not names:
        return []

    def losses_with(changed_names: list[str]) -> _Losses:
        snapshot.restore(but_for=changed_names)
        with eval_mode(model):
            evaluation = score_rows(task_runner, batch, range(len(batch)))
        snapshot.restore(but_for=changed_names)
        return _Losses(evaluation, training=score_rows(task_runner, batch, range(len(batch))))

    after = losses_with(names)
    before = losses_with([])
    if _are_close(after.evaluation, before.evaluation) and _are_close(after.training, before.training):
        return []
    # A model that draws from a source of its own gives other results each time, and then nothing can be concluded.
    if not np.array_equal(before, losses_with([]), equal_nan=True):
        return []
    consequence = "A run that resumes or retries a step will end with other weights"
    if not _are_close(after.evaluation, before.evaluation):
        consequence += ", and the exported model will give other outputs than the trained one"
    text = (
        f"Training changes {format_list(names, _MAX_LISTED_NAMES)} in task.model, which cannot be saved as it is. "
        f"{consequence}. Keep that state in a buffer that __init__ registers, if need be as None, or cover it with "
        "both get_extra_state and set_extra_state."
    )
    return [Note(text)]


def _unsaved_names(task_runner: TaskRunner, buffers: Buffers, snapshot: Snapshot) -> list[str]:
    """Returns what the pass changed, apart from registered tensors and whatever `set_extra_state` puts back."""
    # Only the tensors that the model was built with are guarded and saved.
    late_names = find_slots(task_runner.model).keys() - buffers.slots.keys()
    saved_names = {*task_runner.model.state_dict(), *buffers.slots} - late_names
    names = [name for name in snapshot.changed_names() if name not in saved_names and not name.startswith(TASK_PREFIX)]
    if not names:
        return []
    values_after_pass = snapshot.changed_attributes()
    snapshot.restore(but_for=names)
    values_now = snapshot.changed_attributes()
    still_changed = set(snapshot.changed_names())
    return [name for name in names if name in still_changed and values_now.get(name) is values_after_pass.get(name)]


def _are_close(first: np.ndarray, second: np.ndarray) -> bool:
    return np.allclose(first, second, rtol=_TOLERANCE, atol=0, equal_nan=True)
