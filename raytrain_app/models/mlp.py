"""Residual multilayer perceptrons."""

import math

import torch
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.layers(hidden)


def trunk(width: int, depth: int) -> nn.Sequential:
    return nn.Sequential(*(Block(width) for _ in range(depth)))


class TimeEmbedding(nn.Module):
    """Sines and cosines of a time, at frequencies from `slowest` to `fastest` radians per unit."""

    def __init__(self, width: int, slowest: float, fastest: float, bands: int = 16) -> None:
        super().__init__()
        self.exponents = (math.log10(slowest), math.log10(fastest), bands)
        self.project = nn.Linear(2 * bands, width)

    def forward(self, time: Tensor) -> Tensor:
        angles = time.float().reshape(-1, 1) * torch.logspace(*self.exponents, device=time.device)
        return self.project(torch.cat([angles.sin(), angles.cos()], dim=1))


class Mlp(nn.Module):
    """The supervised task's default: any fixed shape to any other."""

    def __init__(
        self, x_shape: tuple[int, ...], target_shape: tuple[int, ...], width: int = 128, depth: int = 2
    ) -> None:
        super().__init__()
        self.target_shape = target_shape
        self.encode = nn.Linear(math.prod(x_shape), width)
        self.time = TimeEmbedding(width, 1e-3, 1.0)
        self.trunk = trunk(width, depth)
        self.decode = nn.Linear(width, math.prod(target_shape))

    def forward(self, x: Tensor, timestep: Tensor | None = None) -> Tensor:
        hidden = self.encode(x.reshape(len(x), -1).float())
        if timestep is not None:
            hidden = hidden + self.time(timestep)
        return self.decode(self.trunk(hidden)).reshape(len(x), *self.target_shape)
