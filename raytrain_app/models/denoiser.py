"""The diffusion task's default: dilated residual convolutions, at any size, in up to three dimensions."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain_app.models.mlp import TimeEmbedding

_CONVOLUTIONS = (nn.Conv1d, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class Block(nn.Module):
    def __init__(self, dimensions: int, width: int, dilation: int) -> None:
        super().__init__()
        kernel = 3 if dimensions else 1
        self.norm = nn.GroupNorm(1, width)
        self.first = _CONVOLUTIONS[dimensions](width, width, kernel, padding="same", dilation=dilation)
        self.modulate = nn.Linear(width, 2 * width)
        self.second = _CONVOLUTIONS[dimensions](width, width, 1)

    def forward(self, hidden: Tensor, context: Tensor) -> Tensor:
        scale, shift = _per_channel(self.modulate(context), hidden).chunk(2, dim=1)
        return hidden + self.second(functional.silu(self.first(self.norm(hidden)) * (1 + scale) + shift))


class Denoiser(nn.Module):
    """A condition of the target's size joins it as channels. Any other is flattened and joins the timestep."""

    def __init__(
        self,
        target_shape: tuple[int, ...],
        x_shape: tuple[int, ...] | None,
        width: int = 32,
        depth: int = 4,
        learn_variance: bool = False,
    ) -> None:
        super().__init__()
        channels, dimensions = target_shape[0], len(target_shape) - 1
        if dimensions > 3:
            raise ValueError(f"the default model takes [channels] and up to 3 more dimensions, not {target_shape}")
        aligned = x_shape[0] if x_shape and x_shape[1:] == target_shape[1:] else 0
        self.time = TimeEmbedding(width, 1e-3, 0.3)
        self.condition = None if aligned or x_shape is None else nn.Linear(math.prod(x_shape), width)
        self.encode = _CONVOLUTIONS[dimensions](channels + aligned, width, 3 if dimensions else 1, padding="same")
        self.blocks = nn.ModuleList(Block(dimensions, width, 2 ** (layer % 3)) for layer in range(depth))
        self.decode = _CONVOLUTIONS[dimensions](width, channels * (1 + learn_variance), 1)
        self.gains = nn.Linear(width, 2 * channels)

    def forward(self, noised: Tensor, timestep: Tensor, conditioned: Tensor | None = None) -> Tensor:
        context, inputs = self.time(timestep), noised
        if conditioned is not None and self.condition is not None:
            context = context + self.condition(conditioned.reshape(len(noised), -1).float())
        elif conditioned is not None:
            inputs = torch.cat([noised, conditioned.float()], dim=1)
        context = functional.silu(context)
        hidden = self.encode(inputs[..., None] if inputs.ndim == 2 else inputs)
        for block in self.blocks:
            hidden = block(hidden, context)
        output = self.decode(hidden).reshape(len(noised), -1, *noised.shape[2:])
        # Late in the schedule the noise is nearly the input, so that gets a path of its own.
        skip, gain = _per_channel(self.gains(context), noised).chunk(2, dim=1)
        channels = noised.shape[1]
        return torch.cat([output[:, :channels] * (1 + gain) + skip * noised, output[:, channels:]], dim=1)


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.reshape(*values.shape, *[1] * (like.ndim - 2))
