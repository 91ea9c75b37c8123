"""Collects what `best/` and `final/` hold."""

from collections.abc import Mapping
from typing import Any

from raytrain_app.config.resolved import ResolvedConfig
from raytrain_app.core.contract import Task
from raytrain_app.engine.checkpoint.spare import Export
from raytrain_app.engine.state import TrainState


def make_export(task: Task, config: ResolvedConfig, state: TrainState, scores: Mapping[str, Any]) -> Export:
    meta = {
        "step": state.step,
        "updates": state.updates,
        **scores,
        "seed": config.run.seed,
        "task": config.task,
        "model": task.describe_model(state.model),
        "data": task.data.model_dump(mode="json"),
    }
    if config.finetune.is_active:
        meta["finetune"] = config.finetune.model_dump(mode="json")
    return Export(weights=state.copy_weights(), meta=meta)
