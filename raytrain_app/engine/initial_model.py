"""The model with which a run began, for a rollback to step 0 and for judging whether the run has diverged.

A run that trains all of its model builds it again, so that it need keep no copy. A fine-tuning run keeps a copy of what
it trains, so that it need not build its base again.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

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
from raytrain_app.engine.sharded_build import BuiltRows, build_deferred
from raytrain_app.engine.state import TrainState
from raytrain_app.engine.warm_start import warm_start
from raytrain_app.model_state.base.record import BaseRecord
from raytrain_app.model_state.deferred.tensor import values_of
from raytrain_app.model_state.saved import SavedModel, open_saved
from raytrain_app.model_state.shards import RowShard, is_sharded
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


class SecondModel(NamedTuple):
    """The values of a model that has been built on the host, for copying into the one that trains."""

    run_model: RunModel
    # These are its `model_entries`, without the parameters that the run has sharded.
    whole_entries: dict[str, Any]
    rows: BuiltRows
    # This says what `run.init_from` has done.
    message: str

    def entries(self) -> dict[str, Any]:
        return self.whole_entries | {f"model/{name}": rows for name, rows in self.rows.rows.items()}

    def agreed_entries(self, base_names: Collection[str]) -> dict[str, Any]:
        """Returns the entries with rank 0's values in the sharded parameters. Every rank must call it."""
        self.rows.agree(base_names)
        return self.entries()


def build_second_model(
    task: Task,
    config: ResolvedConfig,
    state: TrainState,
    group: Group,
    *,
    record: BaseRecord | None,
    earlier: SavedModel | None,
    omitted: Collection[str] = (),
) -> SecondModel:
    """Builds the model with the weights of `earlier`. Of a sharded parameter, it keeps only this rank's rows."""
    sharded_names = [name for name, parameter in state.model.named_parameters() if is_sharded(parameter)]

    def build() -> tuple[RunModel, dict[str, Any], str]:
        message = ""
        if state.base is not None or (earlier is not None and earlier.base is not None):
            run_model = build_on_host(task, config, record=record, earlier=earlier)
            buffers = Buffers(run_model.built.model)
            if run_model.warm_start is not None:
                run_model.warm_start.tell(buffers)
                message = run_model.warm_start.message
        else:
            run_model = RunModel(build_model(task, config, _HOST), frozen=None, warm_start=None)
            buffers = Buffers(run_model.built.model)
            if earlier is not None:
                count = len(task.data.embodiments)
                message = warm_start(run_model.built.model, earlier, buffers=buffers, embodiment_count=count)
        return run_model, model_entries(buffers, omitted), message

    def keep_own_rows(built: tuple[RunModel, dict[str, Any], str]) -> SecondModel:
        run_model, entries, message = built
        sharded = {name: entries.pop(f"model/{name}") for name in sharded_names if name not in omitted}
        whole = {key: values_of(value) if isinstance(value, Tensor) else value for key, value in entries.items()}
        return SecondModel(run_model, whole, BuiltRows(sharded, group), message)

    if not sharded_names:
        return keep_own_rows(build())
    second, _ = build_deferred(build, finish=keep_own_rows)
    return second


def initial_parameters(task: Task, config: ResolvedConfig, state: TrainState, group: Group) -> list[Tensor | RowShard]:
    """Returns the trained parameters of step 0, or this rank's rows of them, on the host. It runs no collective."""
    first = _first_model(task, config, state, group)
    entries = first.entries() if isinstance(first, SecondModel) else first
    return [entries[f"model/{name}"] for name, parameter in state.model.named_parameters() if parameter.requires_grad]


def initial_snapshot(task: Task, config: ResolvedConfig, state: TrainState, buffers: Buffers, group: Group) -> Snapshot:
    """Returns the run's first state, on the host. Every rank must call it."""
    with group.sync_errors("while building the initial model again"):
        first = _first_model(task, config, state, group)
    # A model's own code may draw other weights on each rank.
    entries = first.agreed_entries(base_names=()) if isinstance(first, SecondModel) else first
    rows = {key: value for key, value in entries.items() if isinstance(value, RowShard)}
    # The probe does not run again, so what it has found about the model must stay known.
    known = {"changing_tensors": sorted(buffers.changing_names), "is_model_examined": buffers.is_examined}
    parcel = _Parcel(state.initial_values | {key: entries[key] for key in entries if key not in rows} | known)
    hand_over({"state": parcel}, group, source=0, receivers=list(range(1, group.world_size)))
    return split_state({"state": parcel.state_dict() | rows})


def _first_model(task: Task, config: ResolvedConfig, state: TrainState, group: Group) -> SecondModel | dict[str, Any]:
    """Returns the entries that a fine-tuning run has kept, or else builds the model again."""
    base = state.base
    # A rank that has resumed or joined has not read `run.init_from`.
    if base is not None and (base.warm_start is not None or not config.run.init_from):
        return base.initial_entries
    record, omitted = (base.record, base.names) if base else (None, set())
    earlier = open_earlier_run(config)
    return build_second_model(task, config, state, group, record=record, earlier=earlier, omitted=omitted)


class _Parcel:
    """A state dict in the form of a `Stateful` part, which is what `hand_over` sends."""

    def __init__(self, state_dict: dict[str, Any]) -> None:
        self._state_dict = state_dict

    def state_dict(self) -> dict[str, Any]:
        return self._state_dict

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._state_dict = dict(state_dict)
