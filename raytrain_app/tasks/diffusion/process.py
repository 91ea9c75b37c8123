"""The objectives and the samplers of the `diffusion` task, for any function that denoises."""

import itertools
import math
from collections.abc import Callable
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from raytrain_app.core.contract import Noise, Samples
from raytrain_app.errors import JobError, format_list
from raytrain_app.tasks.diffusion.settings import DiffusionSettings
from raytrain_app.tasks.gaussian import Gaussian, discrete_timesteps, sampling_timesteps, unsqueeze_like

# Each objective has these samplers, of which the first is its default.
_SAMPLERS = {"ddpm": ("ddim", "ddpm"), "flow": ("euler",)}
# The `ddpm` sampler visits every timestep, and the others this many.
_DEFAULT_SAMPLING_STEPS = 50
_PREVIEW_SAMPLING_STEPS = 20


class ModelOutput(NamedTuple):
    """The model's output in fp32, split into its two halves if it has twice the target's channels."""

    # This is what `task.prediction_type` names for the `ddpm` objective, and the velocity for `flow`.
    prediction: Tensor
    learned_variance: Tensor | None


# This is a call of the model, with its condition. It takes x_t and the `[B]` times.
Denoise = Callable[[Tensor, Tensor], ModelOutput]


class Draws(NamedTuple):
    """The random numbers of one micro-batch."""

    # This is `[B]`, between 0 and 1.
    time: Tensor
    eps: Tensor
    # These `[B]` flags mark the samples that lose their condition.
    is_dropped: Tensor


class ObjectiveResult(NamedTuple):
    """The losses of the `ddpm` or the `flow` objective on one micro-batch."""

    losses: dict[str, Tensor]
    # This is a function, so that x0 is computed only when a custom loss or a metric needs it.
    predict_x0: Callable[[], Tensor]


class Sampling(NamedTuple):
    sampler: str
    steps: int


class Process:
    """Adds noise to a target and removes it again, as the task's settings say."""

    def __init__(self, settings: DiffusionSettings) -> None:
        self._settings = settings
        self._timesteps = settings.num_train_timesteps
        self._gaussian = Gaussian(
            settings.noise_schedule,
            timesteps=settings.num_train_timesteps,
            beta_start=settings.beta_start,
            beta_end=settings.beta_end,
            zero_terminal_snr=settings.rescale_betas_zero_snr,
        )

    def draw(self, samples: Samples, x0: Tensor) -> Draws:
        """Dropout is drawn last, so that it changes neither the times nor the noise. Validation drops nothing."""
        time = samples.noise.uniform()
        eps = samples.noise.normal(*x0.shape[1:])
        if self._settings.condition_dropout and not samples.validating:
            return Draws(time, eps, is_dropped=samples.noise.uniform() < self._settings.condition_dropout)
        return Draws(time, eps, is_dropped=torch.zeros_like(time, dtype=torch.bool))

    def model_time(self, time: Tensor) -> Tensor:
        """Returns the `t` that the model is given for times between 0 and 1."""
        if self._settings.objective == "flow":
            return self._timesteps * time
        return discrete_timesteps(time, self._timesteps)

    def losses(self, denoise: Denoise, x0: Tensor, draws: Draws, *, validating: bool) -> ObjectiveResult:
        """Returns the squared error of the prediction, and the vb term if the model learns its variance."""
        t = self.model_time(draws.time)
        if self._settings.objective == "flow":
            return _flow_losses(denoise, x0, draws, t)

        x_t = self._gaussian.q_sample(x0, draws.eps, t)
        prediction, learned_variance = denoise(x_t, t)
        losses = {"mse": (prediction - self._target(x0, draws.eps, t)).square()}
        # Validation is not weighted, so that runs with different values of gamma can be compared.
        if self._settings.snr_gamma and not validating:
            losses["mse"] = losses["mse"] * unsqueeze_like(self._min_snr_weights(t, self._settings.snr_gamma), x0)
        if learned_variance is not None:
            predicted_x0 = self._predict_x0(x_t, prediction.detach(), t)
            losses["vb"] = self._gaussian.vb_term_from_x0(x0, x_t, t, predicted_x0, learned_variance)
        return ObjectiveResult(losses, predict_x0=lambda: self._predict_x0(x_t, prediction, t))

    def choose_sampling(self, sampler: str | None, steps: int | None) -> Sampling:
        """Checks the arguments of `predict`, and fills in their defaults."""
        samplers = _SAMPLERS[self._settings.objective]
        sampler = sampler or samplers[0]
        if sampler not in samplers:
            raise JobError(
                f"A {self._settings.objective} model has no sampler {sampler}. Choose: {format_list(samplers)}."
            )
        if steps is None:
            steps = self._timesteps if sampler == "ddpm" else min(_DEFAULT_SAMPLING_STEPS, self._timesteps)
        if not 1 <= steps <= self._timesteps:
            raise JobError(f"steps is {steps}. Choose from 1 to {self._timesteps}.")
        return Sampling(sampler, steps)

    def preview_sampling(self) -> Sampling:
        return self.choose_sampling(None, min(_PREVIEW_SAMPLING_STEPS, self._timesteps))

    def sample(self, denoise: Denoise, x_t: Tensor, noise: Noise, sampling: Sampling) -> Tensor:
        """Denoises `x_t`, which is pure noise."""
        for timestep, prev_timestep in itertools.pairwise(sampling_timesteps(sampling.steps, self._timesteps)):
            t = torch.full((len(x_t),), timestep, device=x_t.device)
            if sampling.sampler == "euler":
                # Timesteps run from 999 down to -1, and a flow model's time runs from 1000 down to 0.
                velocity = denoise(x_t, t + 1.0).prediction
                x_t = x_t - velocity * (timestep - prev_timestep) / self._timesteps
                continue

            t_prev = torch.full_like(t, prev_timestep)
            prediction, learned_variance = denoise(x_t, t)
            x0 = self._clip(self._predict_x0(x_t, prediction, t))
            if sampling.sampler == "ddim":
                x_t = self._gaussian.q_sample(x0, self._predict_eps(x_t, prediction, x0, t), t_prev)
            else:
                posterior = self._gaussian.q_posterior(x0, x_t, t, t_prev=t_prev, learned_variance=learned_variance)
                x_t = posterior.mean
                if prev_timestep >= 0:  # The last step adds no noise.
                    x_t = x_t + (posterior.log_variance / 2).exp() * noise.normal(*x_t.shape[1:])
        return self._clip(x_t)

    def _target(self, x0: Tensor, eps: Tensor, t: Tensor) -> Tensor:
        if self._settings.prediction_type == "v_prediction":
            return self._gaussian.velocity(x0, eps, t)
        return x0 if self._settings.prediction_type == "sample" else eps

    def _predict_x0(self, x_t: Tensor, prediction: Tensor, t: Tensor) -> Tensor:
        if self._settings.prediction_type == "sample":
            return prediction
        if self._settings.prediction_type == "v_prediction":
            return self._gaussian.predict_x0_from_v(x_t, prediction, t)
        return self._gaussian.predict_x0(x_t, prediction, t)

    def _predict_eps(self, x_t: Tensor, prediction: Tensor, x0: Tensor, t: Tensor) -> Tensor:
        """If clipping has changed x0, eps is derived from it, so that the two agree."""
        if self._settings.clip or self._settings.prediction_type == "sample":
            return self._gaussian.predict_eps(x_t, x0, t)
        if self._settings.prediction_type == "v_prediction":
            return self._gaussian.predict_eps_from_v(x_t, prediction, t)
        return prediction

    def _min_snr_weights(self, t: Tensor, gamma: float) -> Tensor:
        """Gives the squared error of x0 the weight min(SNR, gamma), as Hang et al. (2023) do.

        The squared error of eps is that of x0 times the SNR, and the squared error of v is that times the SNR plus 1.
        """
        snr = self._gaussian.snr(t)
        weights = snr.clamp(max=gamma)
        if self._settings.prediction_type == "v_prediction":
            weights = weights / (snr + 1)
        elif self._settings.prediction_type == "epsilon":
            # A steep schedule's SNR may underflow to zero, where this form still has the limit of 1.
            weights = (gamma / snr).clamp(max=1)
        return weights.float()

    def _clip(self, values: Tensor) -> Tensor:
        limit = self._settings.clip
        return values.clamp(-limit, limit) if limit else values


def guided(conditional: Denoise, unconditional: Denoise, scale: float) -> Denoise:
    """Returns classifier-free guidance (Ho and Salimans, 2022). A learned variance is that of the conditional call."""
    if scale == 1:
        return conditional

    def denoise(x_t: Tensor, t: Tensor) -> ModelOutput:
        output = conditional(x_t, t)
        baseline = unconditional(x_t, t).prediction
        return output._replace(prediction=baseline + scale * (output.prediction - baseline))

    return denoise


def check_guidance_scale(scale: object) -> None:
    if not (isinstance(scale, Real) and 0 <= float(scale) < math.inf):
        raise JobError(f"guidance_scale is {scale!r}. Pass a number of at least 0, where 1 means no guidance.")


def _flow_losses(denoise: Denoise, x0: Tensor, draws: Draws, t: Tensor) -> ObjectiveResult:
    sigma = unsqueeze_like(draws.time, x0)
    x_t = torch.lerp(x0, draws.eps, sigma)
    velocity = denoise(x_t, t).prediction
    losses = {"mse": (velocity - (draws.eps - x0)).square()}
    return ObjectiveResult(losses, predict_x0=lambda: x_t - sigma * velocity)
