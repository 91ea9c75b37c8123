"""The diffusion task's default model: dilated residual convolutions, for targets of any size."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain_app.models.mlp import TimeEmbedding

# The keys are numbers of spatial dimensions. A plain vector has none, and is treated as a sequence of length 1.
_CONVOLUTIONS = {0: nn.Conv1d, 1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
# Successive blocks cycle through these dilations.
_DILATIONS = (1, 2, 4)


class Block(nn.Module):
    """A residual block of two convolutions. The context scales and shifts the channels between them, as in FiLM."""

    def __init__(self, dimensions: int, width: int, dilation: int) -> None:
        super().__init__()
        convolution = _CONVOLUTIONS[dimensions]
        self.norm = nn.GroupNorm(num_groups=1, num_channels=width)
        self.first = convolution(width, width, _kernel_size(dimensions), padding="same", dilation=dilation)
        self.modulate = nn.Linear(width, 2 * width)
        self.second = convolution(width, width, kernel_size=1)

    def forward(self, hidden: Tensor, context: Tensor) -> Tensor:
        scale, shift = _unsqueeze_like(self.modulate(context), hidden).chunk(2, dim=1)
        update = self.first(self.norm(hidden))
        update = functional.silu(update * (1 + scale) + shift)
        return hidden + self.second(update)


class Denoiser(nn.Module):
    """Denoises a target `[channels, ...]` that has up to three spatial dimensions.

    A condition with the target's spatial size is concatenated to the input as channels. Any other condition is
    flattened, and its embedding is added to the timestep's. With `learn_variance`, the output has twice the channels.
    With `learn_null`, a learnt embedding marks the samples whose condition was dropped.
    """

    def __init__(
        self,
        target_shape: tuple[int, ...],
        x_shape: tuple[int, ...] | None,
        width: int = 32,
        depth: int = 4,
        learn_variance: bool = False,
        learn_null: bool = False,
    ) -> None:
        super().__init__()
        channels = target_shape[0]
        dimensions = len(target_shape) - 1
        if dimensions not in _CONVOLUTIONS:
            raise ValueError(f"the default model takes [channels] and up to 3 more dimensions, not {target_shape}")
        convolution = _CONVOLUTIONS[dimensions]
        condition_channels = 0
        if x_shape and x_shape[1:] == target_shape[1:]:
            condition_channels = x_shape[0]
        out_channels = 2 * channels if learn_variance else channels

        self.time = TimeEmbedding(width, slowest=1e-3, fastest=0.3)
        self.condition: nn.Linear | None = None
        if x_shape is not None and not condition_channels:
            self.condition = nn.Linear(math.prod(x_shape), width)
        self.encode = convolution(channels + condition_channels, width, _kernel_size(dimensions), padding="same")
        self.blocks = nn.ModuleList()
        for layer in range(depth):
            self.blocks.append(Block(dimensions, width, dilation=_DILATIONS[layer % len(_DILATIONS)]))
        self.decode = convolution(width, out_channels, kernel_size=1)
        # For each channel, this gives the gain of the skip connection and the gain of the convolutions' output.
        self.gains = nn.Linear(width, 2 * channels)
        self.null = nn.Parameter(torch.randn(width)) if learn_null else None

    def forward(
        self, noised: Tensor, timestep: Tensor, conditioned: Tensor | None = None, is_dropped: Tensor | None = None
    ) -> Tensor:
        """`noised` is x_t, and `conditioned` is the condition. `is_dropped` is `[B]` flags, and needs `learn_null`."""
        batch_size, channels, *spatial_shape = noised.shape
        context = self.time(timestep)
        if self.null is not None and is_dropped is not None:
            context = context + is_dropped[:, None] * self.null
        inputs = noised
        if conditioned is not None:
            if self.condition is None:
                inputs = torch.cat([noised, conditioned.float()], dim=1)
            else:
                context = context + self.condition(conditioned.reshape(batch_size, -1).float())
        context = functional.silu(context)
        if not spatial_shape:
            inputs = inputs[..., None]

        hidden = self.encode(inputs)
        for block in self.blocks:
            hidden = block(hidden, context)
        output = self.decode(hidden).reshape(batch_size, -1, *spatial_shape)

        # At late timesteps eps is nearly equal to x_t, so a skip connection leads from the input to the prediction.
        skip_gain, output_gain = _unsqueeze_like(self.gains(context), noised).chunk(2, dim=1)
        prediction = output[:, :channels] * (1 + output_gain) + skip_gain * noised
        learned_variance = output[:, channels:]  # This is empty unless the variance is learned.
        return torch.cat([prediction, learned_variance], dim=1)


def _kernel_size(dimensions: int) -> int:
    return 3 if dimensions else 1


def _unsqueeze_like(values: Tensor, reference: Tensor) -> Tensor:
    """Appends axes of size 1 to `[B, channels]` values, so that they broadcast over the reference's spatial axes."""
    spatial_axes = (1,) * (reference.ndim - 2)
    return values.reshape(*values.shape, *spatial_axes)
