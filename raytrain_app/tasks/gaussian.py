"""The arithmetic of denoising diffusion.

After Ho, Jain and Abbeel (2020); Nichol and Dhariwal (2021) for the cosine schedule and the learned variance;
and Song, Meng and Ermon (2021) for DDIM.
"""

import math

import numpy as np
import torch
from torch import Tensor

STEPS = 1000
_HALF_BIN = 1 / 255  # of 8-bit values that span -1 to 1


class Gaussian:
    """Timesteps `t` are `[B]` integers from 0, and -1 is the clean data."""

    def __init__(self, schedule: str) -> None:
        if schedule == "linear":
            betas = np.linspace(1e-4, 0.02, STEPS)
        else:
            curve = np.cos((np.arange(STEPS + 1) / STEPS + 0.008) / 1.008 * math.pi / 2) ** 2
            betas = np.minimum(1 - curve[1:] / curve[:-1], 0.999)
        # Kept as logarithms in float64: near t = 0, one minus the signal has few digits left in float32.
        self._log_signal = torch.tensor(np.concatenate([[0.0], np.cumsum(np.log1p(-betas))]))

    def _shares(self, t: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
        """The shares of signal and noise in the variance at `t`, in float64, shaped to multiply `like`."""
        self._log_signal = self._log_signal.to(t.device)
        log = self._log_signal[t + 1].reshape(-1, *[1] * (like.ndim - 1))
        return log.exp(), -log.expm1()

    def q_sample(self, clean: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        signal, rest = self._shares(t, clean)
        return signal.sqrt().float() * clean + rest.sqrt().float() * noise

    def predict_x0(self, noised: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        signal, rest = self._shares(t, noised)
        return (noised - rest.sqrt().float() * noise) / signal.sqrt().float()

    def noise(self, noised: Tensor, clean: Tensor, t: Tensor) -> Tensor:
        signal, rest = self._shares(t, noised)
        return (noised - signal.sqrt().float() * clean) / rest.sqrt().float()

    def posterior(
        self, clean: Tensor, noised: Tensor, t: Tensor, earlier: Tensor, learned: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The mean and log-variance at `earlier`. `learned`, from -1 to 1, moves that variance up to beta."""
        (signal, rest), (signal_before, rest_before) = self._shares(t, noised), self._shares(earlier, noised)
        beta = 1 - signal / signal_before
        mean = (signal_before.sqrt() * beta / rest).float() * clean
        mean = mean + ((1 - beta).sqrt() * rest_before / rest).float() * noised
        # The last step's variance is zero, and takes that of the step before it.
        first = self._log_signal[1:3].expm1()
        smallest = -(self._log_signal[2] - self._log_signal[1]).expm1() * first[0] / first[1]
        log_variance = torch.where(rest_before > 0, beta * rest_before / rest, smallest).log().float()
        if learned is not None:
            log_variance = log_variance + (learned + 1) / 2 * (beta.log().float() - log_variance)
        return mean, log_variance

    def variational(self, clean: Tensor, noised: Tensor, t: Tensor, noise: Tensor, learned: Tensor) -> Tensor:
        """Bits per element. It trains the variance alone: the predicted `noise` is detached."""
        true_mean, true_log = self.posterior(clean, noised, t, t - 1)
        mean, log = self.posterior(self.predict_x0(noised, noise.detach(), t), noised, t, t - 1, learned)
        divergence = (log - true_log + (true_log - log).expm1() + (true_mean - mean).square() * (-log).exp()) / 2
        # At t = 0 it is the likelihood of the value's 8-bit bin. The outermost bins reach to infinity.
        upper, lower = ((clean - mean + edge) * (-log / 2).exp() for edge in (_HALF_BIN, -_HALF_BIN))
        side = torch.where(clean > mean, -1.0, 1.0)  # differences of the nearer tail keep their digits
        inside = side * (_normal_cdf(side * upper) - _normal_cdf(side * lower))
        mass = torch.where(clean < -0.999, _normal_cdf(upper), torch.where(clean > 0.999, _normal_cdf(-lower), inside))
        last = (t == 0).reshape(-1, *[1] * (clean.ndim - 1))
        return torch.where(last, -mass.clamp(min=1e-12).log(), divergence) / math.log(2)


def _normal_cdf(value: Tensor) -> Tensor:
    return torch.special.erfc(-value / math.sqrt(2)) / 2


def visited(steps: int) -> list[int]:
    """Evenly spaced timesteps from the noisiest down, and then -1."""
    return [round(STEPS * (steps - step) / steps) - 1 for step in range(steps + 1)]
