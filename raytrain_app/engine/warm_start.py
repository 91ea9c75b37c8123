"""Loads the weights of the earlier run that `run.init_from` names."""

import torch
from torch import Tensor, nn

from raytrain_app.engine.guard.buffers import Buffers
from raytrain_app.engine.model import format_layers
from raytrain_app.errors import JobError, format_differences
from raytrain_app.export import find_export, read_meta
from raytrain_app.model_state.exported import is_extra_state_key, read_state, resize_slots
from raytrain_app.model_state.slots import overwrite
from raytrain_app.model_state.sparse import is_sparse
from raytrain_app.utils.storage import Location


def warm_start(model: nn.Module, folder: Location, *, buffers: Buffers, embodiment_count: int) -> str:
    """Loads an earlier run's weights by name, and returns sentences about it. New layers keep their initial values."""
    export = find_export(folder)
    meta = read_meta(export)
    old_state = read_state(export, meta, device=buffers.device)
    resize_slots(model, old_state.resized, buffers.device)
    old_weights = old_state.state_dict | old_state.buffers
    new_buffers = {name: buffer for name, buffer in model.named_buffers() if name in old_state.buffers}
    new_weights = model.state_dict() | new_buffers
    old_embodiment_count = len(meta["data"]["embodiments"])

    common_names = [name for name in new_weights if name in old_weights]
    # Extra state has no fixed shape. Its module decides what it accepts.
    tensor_names = [name for name in common_names if isinstance(new_weights[name], Tensor)]
    tensor_names = [name for name in tensor_names if not is_extra_state_key(name)]
    for name in tensor_names:
        old = old_weights[name]
        new = new_weights[name]
        if _has_row_count(old, old_embodiment_count) and _has_row_count(new, embodiment_count):
            old_weights[name] = _extend_table(old, new)

    old_shapes = {name: list(old_weights[name].shape) for name in tensor_names}
    new_shapes = {name: list(new_weights[name].shape) for name in tensor_names}
    if not tensor_names or old_shapes != new_shapes:
        differences = format_differences(old_shapes, new_shapes) or "  No tensor has the same name in both."
        raise JobError(
            f"run.init_from: the weights in {export} do not fit this model. Use that run's task.model and "
            f"task.model_args.\n{differences}"
        )
    model.load_state_dict({name: old_weights[name] for name in common_names}, strict=False)
    for name, buffer in new_buffers.items():
        overwrite(buffer, old_weights[name])
    # This run's exports must hold these too, even if its own steps leave them as they are.
    buffers.set_changing([*buffers.changing_names, *old_state.buffers, *old_state.resized])
    buffers.take_checksums()

    new_layers = format_layers(name for name in new_weights if name not in old_weights)
    unused_layers = format_layers(name for name in old_weights if name not in new_weights)
    return f"Started from the weights in {export}. New layers: {new_layers}. Left out: {unused_layers}."


def _has_row_count(tensor: Tensor, row_count: int) -> bool:
    return not is_sparse(tensor) and tensor.ndim > 0 and len(tensor) == row_count


def _extend_table(old: Tensor, new: Tensor) -> Tensor:
    """Adds the new embodiments' initial rows to an old table that has a row for each embodiment.

    The earlier run's embodiments keep their positions. A table whose rows have changed shape is returned as it is.
    """
    if old.shape[1:] != new.shape[1:]:
        return old
    return torch.cat([old, new[len(old) :].cpu()])
