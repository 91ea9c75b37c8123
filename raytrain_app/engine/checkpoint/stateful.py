"""The parts of the trainer that a checkpoint holds, and where their state goes in it.

A checkpoint has one entry for each named part. To save a new part, give it the two methods of `Stateful`, and add it
to the mapping that `Trainer` hands to its `Saver`.
"""

from collections.abc import Mapping
from typing import Any, Protocol

from torch import Tensor

from raytrain_app.engine.checkpoint.checkpoints import Snapshot
from raytrain_app.engine.parallel.group import Group
from raytrain_app.model_state.part_files import copy_pieces_to_host
from raytrain_app.model_state.shards import RowShard
from raytrain_app.model_state.stored import StoredTensor

# A tensor is stored under the name `PART/KEY`. Only this part's tensors are stored under their bare keys.
# It is also the only part that may be given a `StoredTensor`, since the others' tensors are small.
_UNPREFIXED_PART = "state"


class Stateful(Protocol):
    """A part of the trainer whose state must survive a restart."""

    def state_dict(self) -> Any:
        """Returns the part's state as JSON values. If that is a dict, its top-level values may also be tensors.

        It must be the same on every rank and need no collective, so that any survivor can save it or hand it over.
        The tensors may be the live ones, as in PyTorch. All else must be a copy, because it is written while training
        goes on. In a sharded run, a `RowShard` takes the place of each tensor of which the rank has only some rows.
        """

    def load_state_dict(self, state_dict: Any) -> None:
        """Takes over a stored state, in place. It must run no collective."""


class PerRank:
    """Stores a part whose state differs between the ranks, as a list with one item for each rank.

    Every rank keeps the whole list, so that a replacement can take over the item of a rank that has died.
    """

    def __init__(self, part: Stateful, group: Group) -> None:
        self._part = part
        self._group = group
        # Whoever changes the part on any rank must update this list on all ranks.
        self.items = [part.state_dict()] * group.world_size

    def share(self) -> None:
        """Fills the list from the ranks' parts. Every rank must call it."""
        self.items = self._group.all_gather_object(self._part.state_dict())

    def state_dict(self) -> list[Any]:
        return list(self.items)

    def load_state_dict(self, state_dict: list[Any]) -> None:
        self.items = list(state_dict)
        self.take_own_item()

    def take_own_item(self) -> None:
        """Loads this rank's item. With another world size the items fit no rank, so the part keeps its own state."""
        if len(self.items) == self._group.world_size:
            self._part.load_state_dict(self.items[self._group.rank])


class Merged:
    """Stores several parts in one entry. Their state dicts must have no key in common."""

    def __init__(self, *parts: Stateful) -> None:
        self._parts = parts

    def state_dict(self) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for part in self._parts:
            merged |= part.state_dict()
        return merged

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        for part in self._parts:
            part.load_state_dict(state_dict)


def make_snapshot(state_dicts: Mapping[str, Any]) -> Snapshot:
    """Returns the parts' state with copies of their tensors on the host."""
    live_state = split_state(state_dicts)
    return Snapshot(tensors=copy_pieces_to_host(live_state.tensors), values=live_state.values)


def split_state(state_dicts: Mapping[str, Any]) -> Snapshot:
    """Separates the parts' tensors from their JSON values."""
    tensors = {}
    values: dict[str, Any] = {}
    for name, state_dict in state_dicts.items():
        if not isinstance(state_dict, Mapping):
            values[name] = state_dict
            continue
        prefix = "" if name == _UNPREFIXED_PART else f"{name}/"
        values[name] = {}
        for key, value in state_dict.items():
            if isinstance(value, Tensor | RowShard | StoredTensor):
                tensors[prefix + key] = value
            else:
                values[name][key] = value
    return Snapshot(tensors=tensors, values=values)


def load_snapshot(snapshot: Snapshot, parts: Mapping[str, Stateful]) -> None:
    """Loads each part from its entry. A part that has no entry is newer than the snapshot, and is left as it is."""
    for name, part in parts.items():
        if name not in snapshot.values:
            continue
        state_dict = snapshot.values[name]
        if isinstance(state_dict, Mapping):
            state_dict = {**state_dict, **_tensors_of(name, snapshot)}
        part.load_state_dict(state_dict)


def _tensors_of(part_name: str, snapshot: Snapshot) -> dict[str, Any]:
    """Returns one part's tensors, under the keys that they had in its state dict."""
    tensors = {}
    for stored_name, tensor in snapshot.tensors.items():
        owner, _, key = stored_name.partition("/")
        if owner not in snapshot.values:
            owner = _UNPREFIXED_PART
            key = stored_name
        if owner == part_name:
            tensors[key] = tensor.read() if isinstance(tensor, StoredTensor) and owner != _UNPREFIXED_PART else tensor
    return tensors
