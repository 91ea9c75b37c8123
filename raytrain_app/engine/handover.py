"""Copies the trainer's state from the rank that is furthest to those that are behind it or have just joined."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raytrain_app.engine.checkpoint import division
from raytrain_app.engine.checkpoint.checkpoints import Snapshot
from raytrain_app.engine.checkpoint.stateful import Stateful, load_snapshot, split_state
from raytrain_app.engine.parallel.group import Group
from raytrain_app.model_state.stored import StoredTensor

# A request has the position of a tensor in the state, and the start and the stop of its elements.
_REQUEST_SHAPE = torch.Size([3])
_NO_MORE_REQUESTS = -1


class _TensorLayout(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    # A newcomer asks for the values of such a tensor while it loads them.
    is_large: bool


def hand_over(
    parts: Mapping[str, Stateful],
    group: Group,
    *,
    source: int,
    receivers: list[int],
    newcomers: Collection[int] = (),
    load: Callable[[Snapshot], None] | None = None,
) -> None:
    """Loads the source's state into the receivers' parts. Every rank must call it.

    A receiver loads nothing until it has everything, so its own state stays whole if the source is lost on the way.
    The receivers in `newcomers` have no state to protect. They load a large state as it arrives, and need no memory
    for a second copy. If this raises PeerLost, their parts may hold a mixture of two states. `load`, if it is given,
    does the loading.
    """
    live_state = Snapshot(tensors={}, values={})
    if group.rank == source:
        live_state = split_state({name: part.state_dict() for name, part in parts.items()})
    is_large_state = not division.is_small(live_state.tensors)
    layouts = {
        name: _TensorLayout(tensor.shape, tensor.dtype, is_large_state and tensor.nbytes >= division.MIN_DIVIDED_BYTES)
        for name, tensor in live_state.tensors.items()
    }
    values, layouts = group.all_gather_object((live_state.values, layouts))[source]
    askers = sorted(newcomers) if any(layout.is_large for layout in layouts.values()) else []

    if group.rank == source:
        for name, tensor in live_state.tensors.items():
            if ranks := [rank for rank in receivers if rank not in askers or not layouts[name].is_large]:
                group.send(tensor, ranks)
        _answer_requests(list(live_state.tensors.values()), group, askers)
    elif group.rank in receivers:
        tensors: dict[str, Any] = {}
        for position, (name, layout) in enumerate(layouts.items()):
            if layout.is_large and group.rank in askers:
                request = partial(_request, group, source, position, layout.dtype)
                tensors[name] = StoredTensor(layout.shape, layout.dtype, request)
            else:
                tensors[name] = group.receive(layout.shape, layout.dtype, source)
        load = load or partial(load_snapshot, parts=parts)
        load(Snapshot(tensors, values))
        if group.rank in askers:
            group.send(torch.full(_REQUEST_SHAPE, _NO_MORE_REQUESTS), [source])


def _request(group: Group, source: int, position: int, dtype: torch.dtype, start: int, stop: int) -> Tensor:
    group.send(torch.tensor([position, start, stop]), [source])
    return group.receive(torch.Size([stop - start]), dtype, source)


def _answer_requests(tensors: Sequence[Tensor], group: Group, askers: Sequence[int]) -> None:
    """Serves the ranks in turn, so that none waits for long."""
    waiting = list(askers)
    while waiting:
        rank = waiting.pop(0)
        position, start, stop = group.receive(_REQUEST_SHAPE, torch.int64, rank).tolist()
        if position != _NO_MORE_REQUESTS:
            group.send(tensors[position].reshape(-1)[start:stop], [rank])
            waiting.append(rank)
