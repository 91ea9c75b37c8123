"""The model with which a run began, for a rollback to step 0 and for judging whether the run has diverged.

A run that trains all of its model builds it again, so that it need keep no copy. A fine-tuning run keeps a copy of what
it trains, so that it need not build its base again.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from raytrain_app.config.resolved import ResolvedConfig
from raytrain_app.config.schema import replace_keys
from raytrain_app.core.contract import Task
from raytrain_app.engine.checkpoint.checkpoints import Snapshot
from raytrain_app.engine.checkpoint.stateful import split_state
from raytrain_app.engine.guard.buffers import Buffers
from raytrain_app.engine.handover import hand_over
from raytrain_app.engine.model import build_model
from raytrain_app.engine.model_checkpoint import model_entries
from raytrain_app.engine.parallel.group import Group
from raytrain_app.engine.run_model import RunModel, build_run_model
from raytrain_app.engine.state import TrainState
from raytrain_app.engine.warm_start import warm_start
from raytrain_app.model_state.base.record import BaseRecord
from raytrain_app.model_state.saved import SavedModel, open_saved
from raytrain_app.utils.storage import Location

_HOST = torch.device("cpu")


def open_earlier_run(config: ResolvedConfig) -> SavedModel | None:
    return open_saved(Location.of(config.run.init_from)) if config.run.init_from else None


def build_on_host(
    task: Task, config: ResolvedConfig, *, record: BaseRecord | None, earlier: SavedModel | None
) -> RunModel:
    """Builds a second model, in fp32, from which values can be copied into the one that trains."""
    config = replace_keys(config, {"train.precision": "fp32", "finetune.frozen_dtype": "fp32"})
    return build_run_model(task, config, _HOST, record=record, earlier=earlier)


def initial_parameters(task: Task, config: ResolvedConfig, state: TrainState) -> nn.Module:
    """Returns a module whose parameters are the trained ones of step 0, on the host."""
    entries = _initial_entries(task, config, state)
    names = [name for name, parameter in state.model.named_parameters() if parameter.requires_grad]
    return nn.ParameterList(entries[f"model/{name}"] for name in names)


def initial_snapshot(task: Task, config: ResolvedConfig, state: TrainState, buffers: Buffers, group: Group) -> Snapshot:
    """Returns the run's first state, on the host. Every rank must call it."""
    with group.sync_errors("while building the initial model again"):
        entries = _initial_entries(task, config, state)
    # The probe does not run again, so what it has found about the model must stay known.
    known = {"changing_tensors": sorted(buffers.changing_names), "is_model_examined": buffers.is_examined}
    parcel = _Parcel(state.initial_values | entries | known)
    # A model's own code may draw other weights on each rank.
    hand_over({"state": parcel}, group, source=0, receivers=list(range(1, group.world_size)))
    return split_state({"state": parcel.state_dict()})


def _initial_entries(task: Task, config: ResolvedConfig, state: TrainState) -> dict[str, Any]:
    base = state.base
    # A rank that has resumed or joined has not read `run.init_from`.
    if base is not None and (base.warm_start is not None or not config.run.init_from):
        return base.initial_entries
    earlier = open_earlier_run(config)
    if base is not None or (earlier is not None and earlier.base is not None):
        model = build_on_host(task, config, record=base.record if base else None, earlier=earlier).built.model
        return model_entries(Buffers(model), omitted=base.names if base else ())
    model = build_model(task, config, _HOST).model
    buffers = Buffers(model)
    if earlier is not None:
        warm_start(model, earlier, buffers=buffers, embodiment_count=len(task.data.embodiments))
    return model_entries(buffers)


class _Parcel:
    """A state dict in the form of a `Stateful` part, which is what `hand_over` sends."""

    def __init__(self, state_dict: dict[str, Any]) -> None:
        self._state_dict = state_dict

    def state_dict(self) -> dict[str, Any]:
        return self._state_dict

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._state_dict = dict(state_dict)
