"""Checks on what a user's model returns, and on what `predict` is given."""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from raytrain_app.core.spec import DataSpec
from raytrain_app.core.tokens import as_array
from raytrain_app.errors import JobError


def shaped_like(output: Any, target: Tensor, what: str) -> Tensor:
    """The model's output in fp32. Any other shape than the target's is an error, never a broadcast."""
    if not isinstance(output, Tensor):
        raise JobError(f"The model returned {type(output).__name__}. It must return a tensor shaped like {what}.")
    if output.shape != target.shape:
        raise JobError(
            f"The model returned shape {list(output.shape)}, but {what} has shape {list(target.shape)}. "
            "Make the model return exactly that shape."
        )
    return output.float()


def keyword(model: nn.Module, name: str, value: Tensor | None) -> dict[str, Tensor | None]:
    """`name=value` for the model's call. A model without that parameter, such as an nn.Sequential, is spared a None."""
    return {name: value} if value is not None or _takes(getattr(model.forward, "__func__", model.forward), name) else {}


@lru_cache(16)
def _takes(forward: Callable[..., Any], name: str) -> bool:
    try:
        parameters = inspect.signature(forward).parameters
    except ValueError:  # a scripted module
        return True
    return name in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def as_batch(values: Any, name: str, data: DataSpec, device: torch.device) -> tuple[Tensor, bool]:
    """One sample or a batch of them as a batch, and whether it was one sample."""
    column = data.columns[name]
    tensor = torch.tensor(as_array(values).astype(column.dtype), device=device)
    if column.shape not in (tensor.shape, tensor.shape[1:]):
        raise JobError(
            f"{name} has shape {list(tensor.shape)}. The model takes {list(column.shape)}, or a batch of that."
        )
    single = tensor.shape == column.shape
    return tensor[None] if single else tensor, single
