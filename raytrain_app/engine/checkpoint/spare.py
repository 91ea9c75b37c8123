"""The copy that every rank keeps of an export that rank 0 could not store at once, in case rank 0 is lost."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from raytrain_app.engine.handover import hand_over
from raytrain_app.engine.parallel.group import Group


class Export(NamedTuple):
    """The contents of `final/` or `best/`."""

    # In a sharded run, a RowShard stands for each tensor of which the rank has only some rows.
    weights: dict[str, dict[str, Any]]
    meta: dict[str, Any]


class SpareExport:
    """No checkpoint holds this copy, and none needs to: a checkpoint is written only after the exports before it."""

    def __init__(self) -> None:
        self.name = ""
        self.export: Export | None = None
        # Whether this rank's own writer has been given the export.
        self.is_submitted = False
        self._stored_step: int | None = None

    def keep(self, name: str, export: Export, is_submitted: bool) -> None:
        self.name = name
        self.export = export
        self.is_submitted = is_submitted
        self._stored_step = None

    def clear(self) -> None:
        self.export = None
        self._stored_step = None

    def mark_stored(self, export: Export) -> None:
        """Frees the copy. The writer's thread calls this, and the other ranks learn of it when they regroup."""
        if export is self.export:
            self._stored_step = export.meta["step"]
            self.export = None

    def share(self, group: Group) -> None:
        """Hands the copy to the ranks that lack it, or frees it if it is stored. Every rank must call it."""
        # The writer's thread may free the copy at any moment.
        own = _Parcel(self.name, self.export)
        own_step = -1 if own.export is None else own.export.meta["step"]
        standings = group.all_gather_object((own_step, self._stored_step))
        steps = [step for step, _ in standings]
        newest_step = max(steps)
        if newest_step < 0:
            return
        if any(stored_step == newest_step for _, stored_step in standings):
            self.export = None
            return
        receivers = [rank for rank, step in enumerate(steps) if step != newest_step]
        if receivers:
            hand_over({"export": own}, group, source=steps.index(newest_step), receivers=receivers)
        if group.rank in receivers and own.export is not None:
            self.keep(own.name, own.export, is_submitted=False)


class _Parcel:
    """An export in the form of a `Stateful` part, which is what `hand_over` sends."""

    def __init__(self, name: str, export: Export | None) -> None:
        self.name = name
        self.export = export

    def state_dict(self) -> dict[str, Any]:
        assert self.export is not None
        state_dict: dict[str, Any] = {"name": self.name, "meta": self.export.meta}
        for weights_name, tensors in self.export.weights.items():
            state_dict |= {f"{weights_name}/{key}": tensor for key, tensor in tensors.items()}
        return state_dict

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        weights: dict[str, dict[str, Tensor]] = {}
        for stored_key, value in state_dict.items():
            weights_name, slash, key = stored_key.partition("/")
            if slash:
                weights.setdefault(weights_name, {})[key] = value
        self.name = state_dict["name"]
        self.export = Export(weights, state_dict["meta"])
