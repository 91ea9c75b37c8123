"""Copies the trainer's state from the rank that is furthest to those that are behind it or have just joined."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from raytrain_app.engine.checkpoint.checkpoints import Snapshot
from raytrain_app.engine.checkpoint.stateful import Stateful, load_snapshot, split_state
from raytrain_app.engine.parallel.group import Group


class _TensorLayout(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype


def hand_over(parts: Mapping[str, Stateful], group: Group, *, source: int, receivers: list[int]) -> None:
    """Loads the source's state into the receivers' parts. Every rank must call it.

    A receiver loads nothing until it has everything, so its own state stays whole if the source is lost on the way.
    """
    live_state = Snapshot(tensors={}, values={})
    if group.rank == source:
        live_state = split_state({name: part.state_dict() for name, part in parts.items()})
    layouts = {name: _TensorLayout(tensor.shape, tensor.dtype) for name, tensor in live_state.tensors.items()}
    values, layouts = group.all_gather_object((live_state.values, layouts))[source]

    if group.rank == source:
        for tensor in live_state.tensors.values():
            group.send(tensor, receivers)
    elif group.rank in receivers:
        tensors = {name: group.receive(layout.shape, layout.dtype, source) for name, layout in layouts.items()}
        load_snapshot(Snapshot(tensors, values), parts)
