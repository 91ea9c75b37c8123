"""Forward passes for torch's dropout and attention, whose masks come from the samples' keys.

Torch draws one mask for a whole micro-batch, so a sample's would depend on the worker count and on any retry. The
tensors here are `[sequence, B, width]`, as they are in ACT.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain_app.core.contract import Noise


def replace_forward(stack: ExitStack, module: nn.Module, forward: Callable[..., Any]) -> None:
    """Gives the module another forward pass until the stack is closed."""
    module.forward = forward
    stack.callback(delattr, module, "forward")


def dropout(layer: nn.Dropout, noise: Noise, values: Tensor) -> Tensor:
    if not layer.training or not layer.p:
        return values
    return _drop(values.transpose(0, 1), layer.p, noise).transpose(0, 1)


def attention(
    layer: nn.MultiheadAttention, noise: Noise | None, query: Tensor, key: Tensor, value: Tensor, hidden: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """`hidden` is `[B, keys]`, and is true for the keys that get no attention."""
    if noise is None or not layer.training or not layer.dropout:
        return nn.MultiheadAttention.forward(layer, query, key, value, key_padding_mask=hidden, need_weights=False)

    def to_heads(values: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.linear(values, weight, bias).unflatten(-1, (layer.num_heads, -1)).permute(1, 2, 0, 3)

    queries, keys, values = map(
        to_heads, (query, key, value), layer.in_proj_weight.chunk(3), layer.in_proj_bias.chunk(3)
    )
    scores = (queries / math.sqrt(layer.head_dim)) @ keys.transpose(-2, -1)
    if hidden is not None:
        scores = scores.masked_fill(hidden[:, None, None], -torch.inf)
    mixed = _drop(scores.softmax(dim=-1), layer.dropout, noise) @ values
    return functional.linear(mixed.permute(2, 0, 1, 3).flatten(2), layer.out_proj.weight, layer.out_proj.bias), None


def _drop(values: Tensor, probability: float, noise: Noise) -> Tensor:
    """The first axis of `values` runs over the samples."""
    return values * (noise.uniform(*values.shape[1:]) >= probability) / (1 - probability)
