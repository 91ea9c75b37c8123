"""Collects what `best/` and `final/` hold, and what a checkpoint needs in order to be used like them."""

from collections.abc import Mapping
from typing import Any

from raytrain_app.config.resolved import ResolvedConfig
from raytrain_app.core.contract import Task
from raytrain_app.engine.checkpoint.spare import Export
from raytrain_app.engine.state import TrainState
from raytrain_app.model_state import checkpoint_files

# These are the sections of the job that `raytrain eval` reads.
_SCORING_SECTIONS = {"run", "task", "data", "finetune", "train", "scaling"}


def make_export(task: Task, config: ResolvedConfig, state: TrainState, scores: Mapping[str, Any]) -> Export:
    meta = {"step": state.step, "updates": state.updates, **scores, **_describe_model(task, config, state)}
    base = state.describe_base()
    if base is not None:
        meta["base"] = base
    return Export(weights=state.copy_weights(base), meta=meta)


def describe_run(task: Task, config: ResolvedConfig, state: TrainState) -> dict[str, Any]:
    """Returns the entry of a checkpoint with which it can be loaded and scored without its run's folder."""
    return {
        "format_version": _checkpoint_version(config),
        "meta": _describe_model(task, config, state),
        "job": config.model_dump(mode="json", include=_SCORING_SECTIONS),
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
    return checkpoint_files.FORMAT_VERSION if is_new else 1
