"""The objectives with which a policy can learn a chunk: flow matching, DDPM and plain regression.

All three call the network in the same way. Its time runs from 0 (noise) to 1 (clean), and it predicts the clean chunk
x0. To predict the velocity or eps, it would have to carry all the noise through a trunk that may be narrower than
the chunk.

Two things keep a short training's samples as precise as regression's, and neither changes the distribution that is
learnt. Once a chunk is even a little clean, the network can read the answer from it and need not learn the observation,
so `time_power` draws more of the times near pure noise. A squared error is ruled by the values that nothing can
predict, such as the moment at which a gripper closes, so `weigh_by_uncertainty` gives those less of the gradient.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from raytrain_app.core.contract import Noise
from raytrain_app.tasks.gaussian import NUM_TRAIN_TIMESTEPS, Gaussian, discrete_timesteps, sampling_timesteps

# This is a call of the network. It takes a noisy chunk and its `[B]` times, and returns the predicted x0.
Denoise = Callable[[Tensor, Tensor], Tensor]
# No error is expected to be smaller than this, in normalised units. That bounds the weight of any value.
_MIN_EXPECTED_ERROR = 0.01


class NoisyChunk(NamedTuple):
    """The network's input in training: chunks `[B, horizon, width]`, and their `[B]` times."""

    x_t: Tensor
    time: Tensor


class Flow:
    """Flow matching along a straight line from the noise to the chunk. The other objectives override its methods."""

    def __init__(self, time_power: float = 1.0) -> None:
        self._time_power = time_power

    def add_noise(self, x0: Tensor, noise: Noise) -> NoisyChunk:
        """Draws a time for each sample, and mixes its chunk with the noise of that time."""
        time = noise.uniform() ** self._time_power
        eps = noise.normal(*x0.shape[1:])
        return NoisyChunk(torch.lerp(eps, x0, time[:, None, None]), time)

    def loss(self, error: Tensor) -> Tensor:
        """Returns the loss of each element, given the predicted x0 minus the true one."""
        return error.square()

    def sample(self, denoise: Denoise, draw_noise: Callable[[], Tensor], steps: int) -> Tensor:
        """Generates a chunk by Euler's method. Each call of `draw_noise` returns new noise of the chunk's shape."""
        x_t = draw_noise()
        for step in range(steps):
            time = x_t.new_full((len(x_t),), step / steps)
            x0 = denoise(x_t, time)
            remaining_steps = steps - step
            x_t = torch.lerp(x_t, x0, 1 / remaining_steps)
        return x_t


class Ddpm(Flow):
    """Denoising diffusion with a cosine schedule and ancestral sampling."""

    def __init__(self, time_power: float = 1.0) -> None:
        super().__init__(time_power)
        self._gaussian = Gaussian("cosine")

    def add_noise(self, x0: Tensor, noise: Noise) -> NoisyChunk:
        t = discrete_timesteps(noise.uniform())
        eps = noise.normal(*x0.shape[1:])
        return NoisyChunk(self._gaussian.q_sample(x0, eps, t), _network_time(t))

    def sample(self, denoise: Denoise, draw_noise: Callable[[], Tensor], steps: int) -> Tensor:
        x_t = draw_noise()
        for timestep, prev_timestep in itertools.pairwise(sampling_timesteps(steps)):
            t = torch.full((len(x_t),), timestep, device=x_t.device)
            x0 = denoise(x_t, _network_time(t))
            if prev_timestep >= 0:
                posterior = self._gaussian.q_posterior(x0, x_t, t, t_prev=torch.full_like(t, prev_timestep))
                x_t = posterior.mean + (posterior.log_variance / 2).exp() * draw_noise()
        return x0


class Regression(Flow):
    """Predicts the chunk in one call, with an absolute error. The network always gets zeros at time 0."""

    def add_noise(self, x0: Tensor, noise: Noise) -> NoisyChunk:
        return NoisyChunk(torch.zeros_like(x0), time=x0.new_zeros(len(x0)))

    def loss(self, error: Tensor) -> Tensor:
        return error.abs()

    def sample(self, denoise: Denoise, draw_noise: Callable[[], Tensor], steps: int) -> Tensor:
        # The noise is drawn only for its shape.
        zeros = torch.zeros_like(draw_noise())
        return denoise(zeros, zeros.new_zeros(len(zeros)))


OBJECTIVES: dict[str, type[Flow]] = {"flow": Flow, "ddpm": Ddpm, "regression": Regression}


def weigh_by_uncertainty(squared_error: Tensor, uncertainty: Tensor) -> Tensor:
    """Returns `squared_error`, with a gradient that divides each element by the error that the network expects there.

    `uncertainty` is the network's estimate of that error, before a softplus. The function that is differentiated is
    least where the estimate is the root mean squared error, and x0 is the mean. An absolute error would be as precise,
    but it is least at the median, so sampling would lose the rarer ways to do a task.
    """
    expected_error = functional.softplus(uncertainty.float()) + _MIN_EXPECTED_ERROR
    weighted = (squared_error / expected_error + expected_error) / 2
    return squared_error.detach() + (weighted - weighted.detach())


def _network_time(t: Tensor) -> Tensor:
    """Converts diffusion timesteps, which grow with the noise, to the network's time, which is 0 for pure noise."""
    return 1 - (t + 1) / NUM_TRAIN_TIMESTEPS
