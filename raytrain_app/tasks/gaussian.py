"""The arithmetic of denoising diffusion.

It follows Ho, Jain and Abbeel (2020). The cosine schedule and the learned variance are from Nichol and Dhariwal
(2021), and DDIM is from Song, Meng and Ermon (2021). As in those papers, `x0` is the clean data, `eps` is standard
normal noise, and `x_t` is their mixture at timestep `t`. The velocity `v` is that of Salimans and Ho (2022).
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

NUM_TRAIN_TIMESTEPS = 1000
STEPS = NUM_TRAIN_TIMESTEPS  # This released name stays importable.

BETA_START = 1e-4
BETA_END = 0.02
_COSINE_OFFSET = 0.008
_COSINE_MAX_BETA = 0.999

# The likelihood at t = 0 assumes 8-bit data that runs from -1 to 1. This is half the width of one of its 256 bins.
_HALF_BIN = 1 / 255
# A value of greater magnitude than this is in the first or the last bin.
_OUTER_BIN_THRESHOLD = 0.999
# A bin's probability is clamped to this, so that its logarithm is finite.
_MIN_PROBABILITY = 1e-12


class Posterior(NamedTuple):
    """A normal distribution over the sample at an earlier timestep."""

    mean: Tensor
    log_variance: Tensor


class Gaussian:
    """A Gaussian diffusion process with a "linear", a "scaled_linear" or a "cosine" schedule.

    Timesteps are `[B]` integers that count from 0. The timestep -1 stands for the clean data.
    """

    def __init__(
        self,
        schedule: str,
        *,
        timesteps: int = NUM_TRAIN_TIMESTEPS,
        beta_start: float = BETA_START,
        beta_end: float = BETA_END,
        zero_terminal_snr: bool = False,
    ) -> None:
        if schedule == "linear":
            betas = np.linspace(beta_start, beta_end, timesteps)
        elif schedule == "scaled_linear":
            betas = np.linspace(math.sqrt(beta_start), math.sqrt(beta_end), timesteps) ** 2
        else:
            betas = _cosine_betas(timesteps)
        # These are logarithms in float64, because near t = 0 `1 - alphas_cumprod` has few digits left in float32.
        # The entry for timestep t is at index t + 1, after the entry for the clean data.
        self._log_alphas_cumprod = torch.tensor(np.concatenate([[0.0], np.cumsum(np.log1p(-betas))]))
        if zero_terminal_snr:
            self._log_alphas_cumprod[1:] = _with_zero_terminal_snr(self._log_alphas_cumprod[1:])

    def q_sample(self, x0: Tensor, eps: Tensor, t: Tensor) -> Tensor:
        """Returns x_t, which is the data with the noise of timestep `t` added."""
        alpha_cumprod, one_minus_alpha_cumprod = self._alphas_cumprod(t, x0)
        return alpha_cumprod.sqrt().float() * x0 + one_minus_alpha_cumprod.sqrt().float() * eps

    def predict_x0(self, x_t: Tensor, eps: Tensor, t: Tensor) -> Tensor:
        """Solves `q_sample` for x0."""
        alpha_cumprod, one_minus_alpha_cumprod = self._alphas_cumprod(t, x_t)
        return (x_t - one_minus_alpha_cumprod.sqrt().float() * eps) / alpha_cumprod.sqrt().float()

    def predict_eps(self, x_t: Tensor, x0: Tensor, t: Tensor) -> Tensor:
        """Solves `q_sample` for eps."""
        alpha_cumprod, one_minus_alpha_cumprod = self._alphas_cumprod(t, x_t)
        return (x_t - alpha_cumprod.sqrt().float() * x0) / one_minus_alpha_cumprod.sqrt().float()

    def velocity(self, x0: Tensor, eps: Tensor, t: Tensor) -> Tensor:
        """Returns v, which is what a model with v-prediction learns."""
        return self.q_sample(eps, -x0, t)

    def predict_x0_from_v(self, x_t: Tensor, v: Tensor, t: Tensor) -> Tensor:
        """The pair of x_t and v is a rotation of the pair of x0 and eps, and this turns it back."""
        return self.q_sample(x_t, -v, t)

    def predict_eps_from_v(self, x_t: Tensor, v: Tensor, t: Tensor) -> Tensor:
        return self.q_sample(v, x_t, t)

    def snr(self, t: Tensor) -> Tensor:
        """Returns the signal-to-noise ratio of each timestep, as `[B]` in float64."""
        alpha_cumprod, one_minus_alpha_cumprod = self._alphas_cumprod(t, t)
        return alpha_cumprod / one_minus_alpha_cumprod

    def q_posterior(
        self, x0: Tensor, x_t: Tensor, t: Tensor, t_prev: Tensor, learned_variance: Tensor | None = None
    ) -> Posterior:
        """Returns the distribution of the sample at `t_prev`, given x_t and x0. `t_prev` is any timestep before `t`.

        `learned_variance` interpolates the log-variance, from the posterior's own at -1 to that of beta at 1.
        """
        alpha_cumprod, one_minus_alpha_cumprod = self._alphas_cumprod(t, x_t)
        alpha_cumprod_prev, one_minus_alpha_cumprod_prev = self._alphas_cumprod(t_prev, x_t)
        beta = 1 - alpha_cumprod / alpha_cumprod_prev

        x0_coefficient = alpha_cumprod_prev.sqrt() * beta / one_minus_alpha_cumprod
        x_t_coefficient = (1 - beta).sqrt() * one_minus_alpha_cumprod_prev / one_minus_alpha_cumprod
        mean = x0_coefficient.float() * x0 + x_t_coefficient.float() * x_t

        variance = beta * one_minus_alpha_cumprod_prev / one_minus_alpha_cumprod
        # A step to the clean data has a variance of zero, which has no logarithm. It takes that of t = 1 instead.
        variance = torch.where(one_minus_alpha_cumprod_prev > 0, variance, self._min_posterior_variance())
        log_variance = variance.log().float()
        if learned_variance is not None:
            fraction = (learned_variance + 1) / 2
            log_variance = log_variance + fraction * (beta.log().float() - log_variance)
        return Posterior(mean, log_variance)

    def vb_term(self, x0: Tensor, x_t: Tensor, t: Tensor, predicted_eps: Tensor, learned_variance: Tensor) -> Tensor:
        """Returns the term of the variational bound for timestep `t`, in bits per element.

        It trains only the variance, because `predicted_eps` is detached.
        """
        predicted_x0 = self.predict_x0(x_t, predicted_eps.detach(), t)
        return self.vb_term_from_x0(x0, x_t, t, predicted_x0=predicted_x0, learned_variance=learned_variance)

    def vb_term_from_x0(
        self, x0: Tensor, x_t: Tensor, t: Tensor, predicted_x0: Tensor, learned_variance: Tensor
    ) -> Tensor:
        """Returns `vb_term` for a prediction of x0, which is detached too."""
        true_posterior = self.q_posterior(x0, x_t, t, t_prev=t - 1)
        predicted_x0 = predicted_x0.detach()
        model_posterior = self.q_posterior(predicted_x0, x_t, t, t_prev=t - 1, learned_variance=learned_variance)
        kl = _normal_kl(true_posterior, model_posterior)
        # At t = 0, the term is the negative log-likelihood of the data instead.
        decoder_nll = _discretised_normal_nll(x0, model_posterior)
        nats = torch.where(unsqueeze_like(t == 0, x0), decoder_nll, kl)
        return nats / math.log(2)

    # These are the released names, which a user's own diffusion task may call.
    noised = q_sample
    clean = predict_x0
    noise = predict_eps
    posterior = q_posterior
    variational = vb_term

    def _alphas_cumprod(self, t: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        """Returns `alphas_cumprod` at `t`, and one minus it. Both are float64, and broadcast against `reference`."""
        self._log_alphas_cumprod = self._log_alphas_cumprod.to(t.device)
        log_alpha_cumprod = unsqueeze_like(self._log_alphas_cumprod[t + 1], reference)
        return log_alpha_cumprod.exp(), -log_alpha_cumprod.expm1()

    def _min_posterior_variance(self) -> Tensor:
        """Returns the posterior variance of the step from t = 1 to t = 0, which is the smallest that is not zero."""
        # Sliced like this, the indices are timesteps.
        log_alphas_cumprod = self._log_alphas_cumprod[1:3]
        alphas_cumprod_minus_one = log_alphas_cumprod.expm1()
        beta = -(log_alphas_cumprod[1] - log_alphas_cumprod[0]).expm1()
        return beta * alphas_cumprod_minus_one[0] / alphas_cumprod_minus_one[1]


def discrete_timesteps(uniform: Tensor, timesteps: int = NUM_TRAIN_TIMESTEPS) -> Tensor:
    """Maps numbers that are uniform between 0 and 1 to uniformly drawn training timesteps."""
    return (timesteps * uniform).long().clamp(max=timesteps - 1)


def sampling_timesteps(steps: int, timesteps: int = NUM_TRAIN_TIMESTEPS) -> list[int]:
    """Returns `steps` evenly spaced timesteps from the noisiest down, and then -1. diffusers calls this "trailing"."""
    return [round(timesteps * (steps - step) / steps) - 1 for step in range(steps + 1)]


visited = sampling_timesteps  # This released name stays importable.


def unsqueeze_like(values: Tensor, reference: Tensor) -> Tensor:
    """Appends axes of size 1 to `[B]` values, so that they broadcast against the reference."""
    trailing_axes = (1,) * (reference.ndim - 1)
    return values.reshape(-1, *trailing_axes)


def _with_zero_terminal_snr(log_alphas_cumprod: Tensor) -> Tensor:
    """Shifts and scales the signal's amplitude so that it starts as before and ends at zero (Lin et al., 2024)."""
    amplitudes = (log_alphas_cumprod / 2).exp()
    scale = amplitudes[0] / (amplitudes[0] - amplitudes[-1])
    return 2 * ((amplitudes - amplitudes[-1]) * scale).log()


def _cosine_betas(timesteps: int) -> np.ndarray:
    times = np.arange(timesteps + 1) / timesteps
    alphas_cumprod = np.cos((times + _COSINE_OFFSET) / (1 + _COSINE_OFFSET) * math.pi / 2) ** 2
    return np.minimum(1 - alphas_cumprod[1:] / alphas_cumprod[:-1], _COSINE_MAX_BETA)


def _normal_kl(q: Posterior, p: Posterior) -> Tensor:
    """Returns KL(q || p) for each element, in nats."""
    variance_term = p.log_variance - q.log_variance + (q.log_variance - p.log_variance).expm1()
    mean_term = (q.mean - p.mean).square() * (-p.log_variance).exp()
    return (variance_term + mean_term) / 2


def _discretised_normal_nll(x0: Tensor, distribution: Posterior) -> Tensor:
    """Returns the negative log-probability of each element's 8-bit bin, in nats."""

    def standardised_edge(offset: float) -> Tensor:
        return (x0 - distribution.mean + offset) * (-distribution.log_variance / 2).exp()

    upper = standardised_edge(_HALF_BIN)
    lower = standardised_edge(-_HALF_BIN)
    # Above the mean both values of the CDF are close to 1, and their difference would lose its digits. Such a bin is
    # mirrored into the lower tail.
    sign = torch.where(x0 > distribution.mean, -1.0, 1.0)
    probability = sign * (_normal_cdf(sign * upper) - _normal_cdf(sign * lower))
    # The first and the last bin reach to infinity.
    first_bin_probability = _normal_cdf(upper)
    last_bin_probability = _normal_cdf(-lower)
    probability = torch.where(x0 > _OUTER_BIN_THRESHOLD, last_bin_probability, probability)
    probability = torch.where(x0 < -_OUTER_BIN_THRESHOLD, first_bin_probability, probability)
    return -probability.clamp(min=_MIN_PROBABILITY).log()


def _normal_cdf(value: Tensor) -> Tensor:
    return torch.special.erfc(-value / math.sqrt(2)) / 2
