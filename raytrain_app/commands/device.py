"""Chooses the device for a command that runs a model in this process."""

import torch

from raytrain_app.config.schema import Scaling


def local_device(scaling: Scaling) -> torch.device:
    """Returns the first GPU, or the CPU if there is none or the job turns GPUs off."""
    if scaling.gpu is not False and torch.cuda.is_available():
        return torch.device("cuda:0")
    return torch.device("cpu")
