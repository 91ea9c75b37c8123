"""Checks on what a user's model returns."""

from typing import Any

from torch import Tensor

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
