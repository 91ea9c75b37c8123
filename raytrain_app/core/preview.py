"""Builds a throwaway copy of a user's model in the driver, to see what it is made of."""

import copy
import random
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import nn

from raytrain_app.integrations import recognition


def preview_model(factory: Callable[..., Any], arguments: Mapping[str, Any]) -> nn.Module | None:
    """Returns the factory's model, which may have no weights and must not be changed or run.

    The result is None if the factory fails. Training builds the model again, and reports that failure.
    """
    if isinstance(factory, nn.Module):
        return factory
    model = None
    with preserved_generators():
        # torch warns of each tensor that a factory loads into a model without weights.
        with suppress(Exception), torch.device("meta"), warnings.catch_warnings(action="ignore"):
            model = factory(**arguments)
        # `from_pretrained` refuses the meta device. It maps its files into memory, and reads no weight that keeps
        # its stored type.
        if model is None and recognition.is_library_imported():
            with suppress(Exception):
                model = factory(**arguments)
    return model if isinstance(model, nn.Module) else None


def without_weights(model: nn.Module | None) -> nn.Module | None:
    """Returns a copy, because a factory may return a module that the user still holds."""
    if model is None:
        return None
    with suppress(Exception):
        pretrained = recognition.pretrained_parameters(model)
        copies: dict[int, torch.Tensor] = {id(buffer): buffer.to("meta") for buffer in model.buffers()}
        for parameter in model.parameters():
            empty = nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
            if parameter in pretrained:
                recognition.mark_pretrained(empty)
            copies[id(parameter)] = empty
        return copy.deepcopy(model, copies)
    return None


@contextmanager
def preserved_generators(device: torch.device | None = None) -> Iterator[None]:
    """Gives the random generators of Python, NumPy, the CPU and the device their states back afterwards."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    cuda_devices = [device] if device is not None and device.type == "cuda" else []
    try:
        with torch.random.fork_rng(cuda_devices, device_type="cuda"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
