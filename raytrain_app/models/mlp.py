"""The supervised task's default model, and the residual blocks and time embedding that other models reuse."""

import math

import torch
from torch import Tensor, nn


class Block(nn.Module):
    """A residual block of two linear layers, with the normalisation first."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, width),
            nn.SiLU(),
            nn.Linear(width, width),
        )

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.layers(hidden)


def trunk(width: int, depth: int) -> nn.Sequential:
    """Returns a stack of `depth` residual blocks."""
    blocks = [Block(width) for _ in range(depth)]
    return nn.Sequential(*blocks)


class TimeEmbedding(nn.Module):
    """A sinusoidal embedding of a time, followed by a linear layer.

    It has `bands` frequencies, spaced geometrically from `slowest` to `fastest` radians per unit of time.
    """

    def __init__(self, width: int, slowest: float, fastest: float, bands: int = 16) -> None:
        super().__init__()
        # These are the `start`, `end` and `steps` of `torch.logspace`.
        self.exponents = (math.log10(slowest), math.log10(fastest), bands)
        self.project = nn.Linear(2 * bands, width)

    def forward(self, time: Tensor) -> Tensor:
        frequencies = torch.logspace(*self.exponents, device=time.device)
        angles = time.float().reshape(-1, 1) * frequencies
        return self.project(torch.cat([angles.sin(), angles.cos()], dim=1))


class Mlp(nn.Module):
    """A residual multilayer perceptron that maps an input of any fixed shape to an output of any other."""

    def __init__(
        self, x_shape: tuple[int, ...], target_shape: tuple[int, ...], width: int = 128, depth: int = 2
    ) -> None:
        super().__init__()
        self.target_shape = target_shape
        self.encode = nn.Linear(math.prod(x_shape), width)
        self.time = TimeEmbedding(width, slowest=1e-3, fastest=1.0)
        self.trunk = trunk(width, depth)
        self.decode = nn.Linear(width, math.prod(target_shape))

    def forward(self, x: Tensor, timestep: Tensor | None = None) -> Tensor:
        batch_size = len(x)
        hidden = self.encode(x.reshape(batch_size, -1).float())
        if timestep is not None:
            hidden = hidden + self.time(timestep)
        output = self.decode(self.trunk(hidden))
        return output.reshape(batch_size, *self.target_shape)
