"""Collects what `best/` and `final/` hold, and what a checkpoint needs in order to be used like them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from raytrain_app.config.resolved import ResolvedConfig
from raytrain_app.core.contract import Task
from raytrain_app.engine.checkpoint.spare import Export
from raytrain_app.engine.guard.buffers import Buffers
from raytrain_app.engine.state import TrainState
from raytrain_app.errors import JobError, format_list
from raytrain_app.model_state.exported import (
    EXTRA_FILE_STEM,
    dense_tensors_of,
    extra_tensors,
    is_extra_state_key,
    keys_of_tensors,
)
from raytrain_app.model_state.shards import RowShard, is_sharded
from raytrain_app.model_state.stored import as_entry

# These are the sections of the job that `raytrain eval` reads.
_SCORING_SECTIONS = {"run", "task", "data", "finetune", "train", "scaling"}
_MAX_LISTED_NAMES = 4


def make_export(
    task: Task, config: ResolvedConfig, state: TrainState, buffers: Buffers, scores: Mapping[str, Any]
) -> Export:
    """The export's tensors are the live ones. It runs no collective."""
    meta = {"step": state.step, "updates": state.updates, **scores, **_describe_model(task, config, state)}
    base = state.describe_base()
    if base is not None:
        meta["base"] = base
    return Export(weights=export_weights(state, buffers, base), meta=meta)


def export_weights(
    state: TrainState, buffers: Buffers, base: Mapping[str, Any] | None = None
) -> dict[str, dict[str, Tensor | RowShard]]:
    """Returns an export's live tensors, by file: `model`, and `ema` and `extra` if there are any.

    Tied weights appear under each name. With the result of `describe_base`, the base is left out.
    """
    model = state.model
    omitted_keys = keys_of_tensors(model, set(base["tensors"]).difference(base["changed"])) if base else set()

    def without_base(state_dict: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in state_dict.items() if key not in omitted_keys}

    def dense_entries() -> dict[str, Tensor | RowShard]:
        tensors = dense_tensors_of(without_base(model.state_dict()))
        return {key: as_entry(tensor) for key, tensor in tensors.items()}

    weights = {"model": dense_entries()}
    if state.ema is not None and state.is_sharded:
        weights["ema"] = weights["model"] | without_base(sharded_averages(state))
    elif state.ema is not None:
        with state.use_ema_weights():
            weights["ema"] = dense_entries()
    changed = [buffers.slots[name] for name in buffers.changing_names]
    if extra := extra_tensors(without_base(model.state_dict()), changed=changed, resized=buffers.resized_slots()):
        weights[EXTRA_FILE_STEM] = extra
    return weights


def require_exportable_shards(state: TrainState) -> None:
    """Raises JobError if a sharded run could not export its model. Every rank must call it."""
    sharded_averages(state)
    tensors: dict[str, Any] = dense_tensors_of(state.model.state_dict())
    moved = [key for key, tensor in tensors.items() if is_sharded(tensor) and not tensor.placements[-1].is_shard(0)]
    if moved:
        raise JobError(
            f"task.model's state_dict rearranges the rows of {format_list(moved, _MAX_LISTED_NAMES)}, which lie on "
            "different workers under scaling.shard: full. Have it return the parameters themselves, or set "
            "scaling.shard to optimizer."
        )


def sharded_averages(state: TrainState) -> dict[str, Tensor | RowShard]:
    """Returns this rank's rows of the EMA, under the keys of the model's state dict.

    Raises JobError if the state dict has tensors that it computes in place of trained parameters.
    """
    model = state.model
    averages = {id(model.get_parameter(name)): average for name, average in state.ema_entries().items()}
    if not averages:
        return {}
    with torch.no_grad():
        tensors = dense_tensors_of(model.state_dict(keep_vars=True))
    own_ids = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    computed = [key for key, tensor in tensors.items() if id(tensor) not in own_ids and not is_extra_state_key(key)]
    if computed and not averages.keys() <= {id(tensor) for tensor in tensors.values()}:
        raise JobError(
            f"task.model's state_dict computes {format_list(computed, _MAX_LISTED_NAMES)} in place of trained "
            "parameters, and a sharded run cannot do that for the EMA. Have it return the parameters themselves, or "
            "set train.ema_decay to null or scaling.shard to none."
        )
    return {key: averages[id(tensor)] for key, tensor in tensors.items() if id(tensor) in averages}


def describe_run(task: Task, config: ResolvedConfig, state: TrainState) -> dict[str, Any]:
    """Returns the entry of a checkpoint with which it can be loaded and scored without its run's folder."""
    sections = _SCORING_SECTIONS | {"evaluate"} if config.evaluate.envs else _SCORING_SECTIONS
    return {
        "format_version": _checkpoint_version(config),
        "meta": _describe_model(task, config, state),
        "job": config.model_dump(mode="json", include=sections),
    }


def _describe_model(task: Task, config: ResolvedConfig, state: TrainState) -> dict[str, Any]:
    meta = {
        "seed": config.run.seed,
        "task": config.task,
        "model": task.describe_model(state.model),
        "data": task.data.model_dump(mode="json"),
    }
    if config.finetune.is_active:
        meta["finetune"] = config.finetune.model_dump(mode="json", exclude={"moved"})
    return meta


def _checkpoint_version(config: ResolvedConfig) -> int:
    """A release that knows only version 1 would resume without the base, or would drop state that it does not know."""
    optim = config.optim
    has_other_optimizer = optim.name not in ("adamw", "sgd") or optim.args or optim.groups
    has_other_monitor = (config.checkpoint.monitor, config.checkpoint.mode) != ("val/loss", "min")
    has_hooks = config.callbacks or config.train.early_stopping
    is_new = config.finetune.is_active or has_other_optimizer or has_other_monitor or has_hooks
    return 2 if is_new else 1
