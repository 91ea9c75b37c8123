"""Where an attempt's weights come from, and the words that announce it."""

from collections.abc import Callable
from typing import Any

import torch

from raytrain_app.config.resolved import ResolvedConfig
from raytrain_app.engine.checkpoint.saver import Saver
from raytrain_app.engine.parallel.group import Group
from raytrain_app.engine.parallel.replica import Replica
from raytrain_app.engine.precision import Precision
from raytrain_app.engine.state import TrainState
from raytrain_app.engine.trainer_io import TrainerIO
from raytrain_app.engine.warm_start import warm_start
from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location


def resume_or_warm_start(
    config: ResolvedConfig,
    *,
    replica: Replica,
    state: TrainState,
    saver: Saver,
    group: Group,
    io: TrainerIO,
    warn: Callable[[str], None],
) -> str:
    """Returns a sentence that says where the weights came from. Every rank must call it."""
    if saver.resume(warn=warn):
        if state.step > config.train.steps:
            raise JobError(f"This run is already at step {state.step}. Raise train.steps, or use a new run.name.")
        if io.has_corrected_data and state.was_saved_by_version_1:
            # A validation loss on data that was misread cannot be compared with those to come.
            state.best = None
        return f"Resumed from the checkpoint at step {state.step:,}."

    if not config.run.init_from:
        return ""
    with group.sync_errors("while reading run.init_from"):
        message = warm_start(
            state.model,
            Location.of(config.run.init_from),
            buffers=replica.buffers,
            embodiment_count=len(replica.task_runner.task.data.embodiments),
        )
    state.reset_ema()
    return message


def describe_model(state: TrainState, precision: Precision) -> dict[str, Any]:
    parameter_count = sum(parameter.numel() for parameter in state.parameters)
    return {"model": type(state.model).__name__, "params": parameter_count, "precision": precision.name}


def describe_training(model_info: dict[str, Any], device: torch.device, world_size: int) -> str:
    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    noun = "workers" if world_size > 1 else "worker"
    workers = f"{world_size} {device_name} {noun}"
    return f"Training {model_info['params']:,} parameters in {model_info['precision']} on {workers}."
