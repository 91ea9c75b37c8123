"""Finds the tensors that a forward pass changes, so that even the largest are guarded from the first step on."""

from contextlib import suppress

from torch import Tensor

from raytrain_app.core.batch import Batch
from raytrain_app.engine.guard.buffers import Buffers
from raytrain_app.engine.probe.independence import score_rows
from raytrain_app.engine.probe.snapshot import Snapshot
from raytrain_app.engine.task_runner import TaskRunner
from raytrain_app.model_state.slots import has_same_bits, layout_of


def find_changing_tensors(task_runner: TaskRunner, buffers: Buffers, batch: Batch, snapshot: Snapshot) -> set[str]:
    """Returns their names. Call it after a pass in training mode, and restore the snapshot afterwards."""
    written_ids = snapshot.written_ids()
    changed_names = set(snapshot.changed_names())
    changed = [slot for name, slot in buffers.slots.items() if name in changed_names or id(slot.get()) in written_ids]
    names = {slot.name for slot in changed if slot.is_persistent}
    suspects = [slot for slot in changed if not slot.is_persistent]
    if not suspects:
        return names

    def values_after(row: int) -> list[Tensor | None]:
        snapshot.restore()
        score_rows(task_runner, batch, [row] * len(batch))
        tensors = [slot.get() for slot in suspects]
        return [None if tensor is None else tensor.detach().to("cpu", copy=True) for tensor in tensors]

    # A cache follows the shapes of the inputs, which are the same in both passes. State follows their values.
    with suppress(Exception):
        for slot, first, last in zip(suspects, values_after(0), values_after(len(batch) - 1), strict=True):
            if layout_of(first) == layout_of(last) and not has_same_bits(first, last):
                names.add(slot.name)
    return names
