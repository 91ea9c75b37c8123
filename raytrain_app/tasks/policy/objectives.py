"""The ways to learn a chunk. In each, time runs from noise at 0 to the chunk at 1, and the network predicts the chunk.

Predicting the velocity or the noise would make it carry all the noise through a trunk that may be narrower.
"""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from raytrain_app.core.contract import Noise
from raytrain_app.tasks.gaussian import STEPS, Gaussian, visited

Denoise = Callable[[Tensor, Tensor], Tensor]  # from a noised chunk and its times to the clean one


class Flow:
    def noised(self, clean: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        time = noise.uniform()
        return torch.lerp(noise.normal(*clean.shape[1:]), clean, time[:, None, None]), time

    def loss(self, error: Tensor) -> Tensor:
        return error.square()

    def sample(self, denoise: Denoise, draw: Callable[[], Tensor], steps: int) -> Tensor:
        chunk = draw()
        for step in range(steps):  # Euler
            chunk = torch.lerp(chunk, denoise(chunk, chunk.new_full((len(chunk),), step / steps)), 1 / (steps - step))
        return chunk


class Ddpm(Flow):
    def __init__(self) -> None:
        self._process = Gaussian("cosine")

    def noised(self, clean: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        t = (noise.uniform() * STEPS).long().clamp(max=STEPS - 1)
        return self._process.q_sample(clean, noise.normal(*clean.shape[1:]), t), 1 - (t + 1) / STEPS

    def sample(self, denoise: Denoise, draw: Callable[[], Tensor], steps: int) -> Tensor:
        chunk = draw()
        for now, earlier in itertools.pairwise(visited(steps)):
            t = torch.full((len(chunk),), now, device=chunk.device)
            clean = denoise(chunk, 1 - (t + 1) / STEPS)
            if earlier >= 0:
                mean, log_variance = self._process.posterior(clean, chunk, t, torch.full_like(t, earlier))
                chunk = mean + (log_variance / 2).exp() * draw()
        return clean


class Regression(Flow):
    def noised(self, clean: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(clean), clean.new_zeros(len(clean))

    def loss(self, error: Tensor) -> Tensor:
        return error.abs()

    def sample(self, denoise: Denoise, draw: Callable[[], Tensor], steps: int) -> Tensor:
        nothing = torch.zeros_like(draw())
        return denoise(nothing, nothing.new_zeros(len(nothing)))


OBJECTIVES: dict[str, type[Flow]] = {"flow": Flow, "ddpm": Ddpm, "regression": Regression}
