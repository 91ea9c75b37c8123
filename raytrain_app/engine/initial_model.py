"""The model with which a run began. It is built again when it is needed, so that no run has to keep a copy."""

import torch
from torch import nn

from raytrain_app.config.resolved import ResolvedConfig
from raytrain_app.core.contract import Task
from raytrain_app.engine.guard.buffers import Buffers
from raytrain_app.engine.model import build_model
from raytrain_app.engine.warm_start import warm_start
from raytrain_app.utils.storage import Location


def build_initial_model(task: Task, config: ResolvedConfig) -> tuple[nn.Module, Buffers]:
    """Returns the model of step 0, on the host, and its buffers."""
    model = build_model(task, config, torch.device("cpu")).model
    buffers = Buffers(model)
    if config.run.init_from:
        folder = Location.of(config.run.init_from)
        warm_start(model, folder, buffers=buffers, embodiment_count=len(task.data.embodiments))
    return model, buffers
