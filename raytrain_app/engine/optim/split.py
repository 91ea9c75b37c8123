"""Runs a user's optimiser in a sharded run, where each rank steps the whole parameters that it owns.

The factory gets all parameters on every rank, so its groups and attributes are the same on all. The other ranks'
parameters are then taken out of the groups, and out of every dict that has them as keys. A checkpoint puts the ranks'
items of those dicts together again, so it holds what an unsharded run would have stored.
"""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raytrain_app.config.resolved import ResolvedOptim
from raytrain_app.engine.optim.custom import CustomOptimizer
from raytrain_app.engine.optim.groups import Group
from raytrain_app.engine.optim.local_weights import parameter_like
from raytrain_app.errors import JobError
from raytrain_app.model_state.shards import RowShard


class PartDescription(NamedTuple):
    """What the other ranks must know of one rank's state in order to save their own."""

    # This is the JSON of all that belongs to no divided parameter.
    common: str
    # For each dict in the optimiser, this has the JSON of the rank's items by their parameters' names.
    items: list[dict[str, Any]]
    entry_bytes: dict[str, int]


class _Part(NamedTuple):
    description: PartDescription
    common_entries: dict[str, Any]
    # These are the lists in the common JSON that hold each dict's items.
    item_lists: list[list[Any]]
    own_entries: dict[str, Tensor]


class SplitOptimizer(CustomOptimizer):
    """`shapes` has the whole shape of each parameter that has one owner, and `owned` names those of this rank."""

    def __init__(
        self,
        groups: Sequence[Group],
        settings: ResolvedOptim,
        seed: int,
        *,
        shapes: Mapping[str, torch.Size],
        owned: Collection[str],
    ) -> None:
        self._divided = set(shapes)
        self._elsewhere = self._divided.difference(owned)
        # These are the groups' lists of parameters, each with all that it held before the others' were taken out.
        self._full_lists: list[tuple[list[Tensor], list[Tensor]]] = []
        self._descriptions: Sequence[PartDescription] | None = None
        with_stand_ins = []
        for group in groups:
            parameters = dict(group.parameters)
            for name in self._elsewhere.intersection(parameters):
                # A factory may sort the parameters by their shapes. This stand-in has the shape and takes no memory.
                parameters[name] = parameter_like(parameters[name], parameters[name].new_zeros(()).expand(shapes[name]))
            with_stand_ins.append(replace(group, parameters=parameters))
        super().__init__(with_stand_ins, settings, seed)

    def step(self, update: int) -> None:
        self._descriptions = None
        super().step(update)

    def describe_part(self) -> PartDescription | None:
        return self._encode().description if self._has_stepped else None

    def take_descriptions(self, descriptions: Sequence[PartDescription | None]) -> None:
        """Takes every rank's `describe_part`, which `state_dict` needs. Raises JobError if they do not fit together."""
        self._descriptions = [description for description in descriptions if description is not None]
        if len({description.common for description in self._descriptions}) > 1:
            raise refusal(self._settings, "it keeps a value that depends on several parameters")

    def state_dict(self) -> dict[str, Any]:
        if not self._has_stepped:
            return {}
        if self._descriptions is None:
            raise RuntimeError("The ranks must call prepare_state_dict before they save a split optimiser.")
        part = self._encode()
        for position, item_list in enumerate(part.item_lists):
            items = {name: item for each in self._descriptions for name, item in each.items[position].items()}
            item_list.extend(items[name] for name in self._parameters if name in items)
        entries = part.common_entries
        no_bytes = torch.empty(0, dtype=torch.uint8)
        for description in self._descriptions:
            for key, byte_count in description.entry_bytes.items():
                entries[key] = RowShard(part.own_entries.get(key, no_bytes), torch.Size([byte_count]), first_row=0)
        return entries

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._descriptions = None
        super().load_state_dict(state_dict)

    def _decode(self, state_dict: Mapping[str, Any]) -> None:
        self._codec.load(state_dict, skipped=self._elsewhere)
        self._take_out_others()

    def _build(self) -> None:
        self._full_lists = []
        super()._build()
        self._take_out_others()

    def _take_out_others(self) -> None:
        others = {id(self._parameters[name]) for name in self._elsewhere}
        self._full_lists = [(group["params"], list(group["params"])) for group in self.optimizers[0].param_groups]
        for parameters, _ in self._full_lists:
            parameters[:] = [parameter for parameter in parameters if id(parameter) not in others]
        self._codec.drop_items(self._elsewhere)

    @contextmanager
    def _with_all_parameters(self) -> Iterator[None]:
        own_lists = [list(parameters) for parameters, _ in self._full_lists]
        for parameters, full_list in self._full_lists:
            parameters[:] = full_list
        try:
            yield
        finally:
            for (parameters, _), own_list in zip(self._full_lists, own_lists, strict=True):
                parameters[:] = own_list

    def _encode(self) -> _Part:
        with self._with_all_parameters():
            saved = self._codec.save_apart(self._divided)
        description = PartDescription(
            common=json.dumps(saved.common["optimizer"]),
            items=saved.items,
            entry_bytes={key: len(tensor) for key, tensor in saved.item_entries.items()},
        )
        return _Part(description, saved.common, saved.item_lists, saved.item_entries)


def refusal(settings: ResolvedOptim, reason: str, error: Exception | None = None) -> JobError:
    return JobError(
        f"optim.name: {settings.name} cannot be used with scaling.shard, because {reason}. In a sharded run each "
        "worker steps only some of the parameters. Choose an optimiser that updates each parameter by itself, such "
        "as adamw or muon, or set `scaling.shard: none`." + (f"\n{error}" if error else "")
    )
