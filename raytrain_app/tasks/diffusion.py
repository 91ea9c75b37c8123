"""The `diffusion` task: denoising diffusion or flow matching of a `target`, with or without a condition `x`.

The names follow the papers. `x0` is the clean target, `eps` is the noise, and `x_t` is their mixture at time `t`.
"""

import io
import itertools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor, nn

from raytrain_app.config.schema import NonNegative, Positive, Text
from raytrain_app.core.contract import Noise, Samples, Task
from raytrain_app.core.metrics import Term
from raytrain_app.core.notes import Note
from raytrain_app.core.spec import DataSpec, Table, Tokens
from raytrain_app.errors import JobError, format_list
from raytrain_app.models.denoiser import Denoiser
from raytrain_app.tasks.checks import as_batch, ignored_input_notes, optional_kwarg, shaped_like
from raytrain_app.tasks.gaussian import (
    NUM_TRAIN_TIMESTEPS,
    Gaussian,
    discrete_timesteps,
    sampling_timesteps,
    unsqueeze_like,
)
from raytrain_app.tasks.loss_checks import loss_notes
from raytrain_app.tasks.losses import ScoredSettings, find_loss, find_metrics
from raytrain_app.tasks.pictures import rescaling_notes

# Each objective has these samplers, of which the first is its default.
_SAMPLERS = {"ddpm": ("ddim", "ddpm"), "flow": ("euler",)}
_DEFAULT_SAMPLING_STEPS = {"ddim": 50, "ddpm": NUM_TRAIN_TIMESTEPS, "euler": 50}
# `picture` samples with this many steps.
_PREVIEW_SAMPLING_STEPS = 20
# These are the numbers of axes in a batch of images and in a batch of volumes.
_IMAGE_NDIM = 4
_VOLUME_NDIM = 5


class DiffusionSettings(ScoredSettings):
    """The keys of the `diffusion` task. docs/tasks.md explains each."""

    objective: Literal["ddpm", "flow"] = "ddpm"
    noise_schedule: Literal["linear", "cosine"] = "linear"
    loss: Text | None = None
    loss_weight: NonNegative = 1.0
    clip: Positive | None = None


class _ModelOutput(NamedTuple):
    """The model's output, split into its two halves if it has twice the target's channels."""

    # This is eps for the `ddpm` objective, and the velocity for `flow`.
    prediction: Tensor
    learned_variance: Tensor | None


class _ObjectiveResult(NamedTuple):
    """The losses of the `ddpm` or the `flow` objective on one micro-batch."""

    losses: dict[str, Tensor]
    # This is a function, so that x0 is computed only when a custom loss or a metric needs it.
    predict_x0: Callable[[], Tensor]


class DiffusionTask(Task):
    """Trains a model to denoise the target.

    With `ddpm`, the model gets an integer timestep and predicts eps. With `flow`, it gets a time from 0 (clean) to
    1000 (noise) and predicts the velocity, which is `eps - x0`.
    """

    Settings = DiffusionSettings
    default_model = Denoiser

    def __init__(self, settings: DiffusionSettings, data: DataSpec) -> None:
        super().__init__(settings, data)
        if not data.columns["target"].shape:
            raise JobError("Diffusion needs a target with channels, not a single number. Store it as a list of one.")
        self._gaussian = Gaussian(settings.noise_schedule)
        self._metric_fns = find_metrics(settings.metrics)
        self._custom_loss_fn = find_loss(settings.loss, "task.loss") if settings.loss else None
        self.metrics = [Term(name, kind="target") for name in self._metric_fns]
        # `val/loss` is the MSE alone, unless the job has a custom loss. Only a learned variance gives a vb term.
        self.terms = [
            Term("mse", kind="target"),
            Term("vb", kind="target", scored=bool(settings.loss), optional=True),
        ]
        if self._custom_loss_fn is not None:
            self.terms.append(Term("custom", kind="target", weight=settings.loss_weight))

    @classmethod
    def layout(cls, settings: DiffusionSettings) -> Table:
        tokens = {"target": Tokens("target", mask="loss_mask")}
        return Table(columns=("target",), tokens=tokens, optional=("x",), noised=("target",))

    def offered_arguments(self) -> dict[str, Any]:
        columns = self.data.columns
        target_shape = columns["target"].shape
        x_shape = columns["x"].shape if "x" in columns else None
        return {"target_shape": target_shape, "x_shape": x_shape, "spatial_dim": len(target_shape) - 1}

    def losses(self, model: nn.Module, samples: Samples) -> dict[str, Tensor]:
        x0 = samples["target"].float()
        time = samples.noise.uniform()
        eps = samples.noise.normal(*x0.shape[1:])
        objective = self._flow_objective if self.settings.objective == "flow" else self._ddpm_objective
        losses, predict_x0 = objective(model, x0=x0, eps=eps, time=time, condition=samples.get("x"))

        mask = samples.masks.get("target")
        if self._custom_loss_fn is not None:
            losses["custom"] = self._custom_loss_fn(predict_x0(), x0, mask)
        if samples.validating:
            for name, metric_fn in self._metric_fns.items():
                losses[f"val/{name}"] = metric_fn(predict_x0(), x0, mask)
        return losses

    def job_notes(self) -> list[Note]:
        settings = self.settings
        notes = []
        if settings.objective == "flow" and settings.noise_schedule != "linear":
            notes.append(Note("task.noise_schedule has no effect with task.objective: flow. Remove it, or use ddpm."))
        if not settings.loss and settings.loss_weight != 1:
            notes.append(Note("task.loss_weight has no effect without task.loss. Remove it, or name a loss."))
        if settings.loss and settings.loss_weight == 0:
            notes.append(Note("task.loss has no effect on training, because task.loss_weight is 0."))
        return notes

    def model_notes(self, model: nn.Module, samples: Samples) -> list[Note]:
        if type(self).losses is not DiffusionTask.losses:
            # A subclass may call the model in another way.
            return []
        x0 = samples["target"].float()
        time = samples.noise.uniform()
        eps = samples.noise.normal(*x0.shape[1:])
        x_t = torch.lerp(x0, eps, unsqueeze_like(time, x0))
        t = NUM_TRAIN_TIMESTEPS * time if self.settings.objective == "flow" else discrete_timesteps(time)
        condition = samples.get("x")
        if condition is not None and condition.dtype == torch.uint8:
            # The conversion in `_call_model` would count as a use.
            condition = condition.float()

        def call_model(t: Tensor, conditioned: Tensor | None) -> Tensor:
            return self._call_model(model, x_t.clone(), t, conditioned).prediction

        notes = ignored_input_notes(call_model, {"t": t, "conditioned": condition})
        if condition is not None and "x" in self.data.picture_columns and self.settings.model:
            notes += rescaling_notes(lambda: call_model(t, condition.clone()), condition)
        for loss_fn in (self._custom_loss_fn, *self._metric_fns.values()):
            # The noised target stands in for a prediction of the clean one.
            notes += loss_notes(loss_fn, x_t, x0)
        return notes

    def predict(  # type: ignore[override]
        self,
        model: nn.Module,
        *,
        x: ArrayLike | None = None,
        count: int | None = None,
        sampler: str | None = None,
        steps: int | None = None,
        seed: int | None = None,
    ) -> np.ndarray:
        """Returns a sample for each condition in `x`. An unconditional model returns one, or a batch of `count`."""
        samplers = _SAMPLERS[self.settings.objective]
        sampler = sampler or samplers[0]
        if sampler not in samplers:
            raise JobError(
                f"A {self.settings.objective} model has no sampler {sampler}. Choose: {format_list(samplers)}."
            )
        if steps is None:
            steps = _DEFAULT_SAMPLING_STEPS[sampler]
        if not 1 <= steps <= NUM_TRAIN_TIMESTEPS:
            raise JobError(f"steps is {steps}. Choose from 1 to {NUM_TRAIN_TIMESTEPS}.")
        is_conditional = "x" in self.data.columns
        has_condition = x is not None
        if has_condition != is_conditional or (has_condition and count is not None):
            raise JobError("Pass x to a conditional model, and only there. Pass count only to an unconditional one.")
        if count is not None and not (isinstance(count, int | np.integer) and count >= 0):
            raise JobError(f"count is {count!r}. Pass a whole number of samples.")

        device = next(model.parameters()).device
        if has_condition:
            condition, is_single = as_batch(x, name="x", data=self.data, device=device)
            batch_size = len(condition)
        else:
            condition = None
            is_single = count is None
            batch_size = 1 if count is None else count
        if batch_size == 0:
            return np.zeros((0, *self.data.columns["target"].shape), np.float32)
        noise = Noise.seeded(seed, batch_size, device)
        generated = self._sample(model, condition, noise, sampler=sampler, steps=steps).cpu().numpy()
        return generated[0] if is_single else generated

    def picture(self, model: nn.Module, samples: Samples) -> bytes | None:
        """Returns a grid with a row of conditions, a row of generated samples and a row of targets.

        The conditions are shown only if they have the targets' size. The targets' range sets the brightness.
        """
        target = samples["target"].float().nan_to_num()
        if target.ndim not in (_IMAGE_NDIM, _VOLUME_NDIM):
            return None
        condition = samples.get("x")
        sampler = _SAMPLERS[self.settings.objective][0]
        generated = self._sample(model, condition, samples.noise, sampler=sampler, steps=_PREVIEW_SAMPLING_STEPS)
        rows = [generated, target]
        if condition is not None and condition.shape[2:] == target.shape[2:]:
            rows.insert(0, condition)
        return _render_grid(rows, black=target.min(), white=target.max())

    def _flow_objective(
        self, model: nn.Module, *, x0: Tensor, eps: Tensor, time: Tensor, condition: Tensor | None
    ) -> _ObjectiveResult:
        """Returns the squared error of the predicted velocity. `time` is `[B]`, between 0 and 1."""
        sigma = unsqueeze_like(time, x0)
        x_t = torch.lerp(x0, eps, sigma)
        velocity = self._call_model(model, x_t, NUM_TRAIN_TIMESTEPS * time, condition).prediction
        losses = {"mse": (velocity - (eps - x0)).square()}
        return _ObjectiveResult(losses, predict_x0=lambda: x_t - sigma * velocity)

    def _ddpm_objective(
        self, model: nn.Module, *, x0: Tensor, eps: Tensor, time: Tensor, condition: Tensor | None
    ) -> _ObjectiveResult:
        """Returns the squared error of the predicted eps, and the vb term if the model learns its variance."""
        t = discrete_timesteps(time)
        x_t = self._gaussian.q_sample(x0, eps, t)
        predicted_eps, learned_variance = self._call_model(model, x_t, t, condition)
        losses = {"mse": (predicted_eps - eps).square()}
        if learned_variance is not None:
            losses["vb"] = self._gaussian.vb_term(
                x0, x_t, t, predicted_eps=predicted_eps, learned_variance=learned_variance
            )
        return _ObjectiveResult(losses, predict_x0=lambda: self._gaussian.predict_x0(x_t, predicted_eps, t))

    def _call_model(self, model: nn.Module, x_t: Tensor, t: Tensor, condition: Tensor | None) -> _ModelOutput:
        """Calls the model, checks the shape of its output, and returns that output in fp32."""
        if condition is not None and condition.dtype == torch.uint8:
            condition = condition.float()
        output = model(x_t, t, **optional_kwarg(model, "conditioned", condition))
        learned_variance = None
        shape_with_variance = (len(x_t), 2 * x_t.shape[1], *x_t.shape[2:])
        if self.settings.objective == "ddpm" and isinstance(output, Tensor) and output.shape == shape_with_variance:
            output, learned_variance = output.float().chunk(2, dim=1)
        return _ModelOutput(shaped_like(output, x_t, "the target"), learned_variance)

    def _sample(self, model: nn.Module, condition: Tensor | None, noise: Noise, sampler: str, steps: int) -> Tensor:
        """Starts from pure noise, and denoises it in this number of steps."""
        shape = self.data.columns["target"].shape
        x_t = noise.normal(*shape)
        for timestep, prev_timestep in itertools.pairwise(sampling_timesteps(steps)):
            t = torch.full((len(x_t),), timestep, device=x_t.device)
            if sampler == "euler":
                # Timesteps run from 999 down to -1, and a flow model's time runs from 1000 down to 0.
                velocity = self._call_model(model, x_t, t + 1.0, condition).prediction
                x_t = x_t - velocity * (timestep - prev_timestep) / NUM_TRAIN_TIMESTEPS
                continue

            t_prev = torch.full_like(t, prev_timestep)
            eps, learned_variance = self._call_model(model, x_t, t, condition)
            x0 = self._clip(self._gaussian.predict_x0(x_t, eps, t))
            if sampler == "ddim":
                if self.settings.clip:
                    # Clipping has changed x0, so eps is derived again to agree with it.
                    eps = self._gaussian.predict_eps(x_t, x0, t)
                x_t = self._gaussian.q_sample(x0, eps, t_prev)
            else:
                posterior = self._gaussian.q_posterior(x0, x_t, t, t_prev=t_prev, learned_variance=learned_variance)
                x_t = posterior.mean
                if prev_timestep >= 0:  # The last step adds no noise.
                    x_t = x_t + (posterior.log_variance / 2).exp() * noise.normal(*shape)
        return self._clip(x_t)

    def _clip(self, values: Tensor) -> Tensor:
        limit = self.settings.clip
        return values.clamp(-limit, limit) if limit else values


def _render_grid(rows: list[Tensor], black: Tensor, white: Tensor) -> bytes:
    """Returns a PNG in which each batch of `rows` is a row of images. Values from `black` to `white` span its range."""
    strips = [torch.cat(_as_rgb(batch).unbind(), dim=2) for batch in rows]
    grid = torch.cat(strips, dim=1).permute(1, 2, 0)
    grid = (grid - black) / (white - black + 1e-12)
    grid = grid.nan_to_num().clamp(0, 1)
    pixels = (255 * grid).byte().cpu().numpy()
    png = io.BytesIO()
    Image.fromarray(pixels).save(png, "PNG")
    return png.getvalue()


def _as_rgb(batch: Tensor) -> Tensor:
    """Returns `[B, 3, height, width]`. It takes a volume's middle slice, and the first channel unless there are 3."""
    if batch.ndim == _VOLUME_NDIM:
        batch = batch[:, :, batch.shape[2] // 2]
    if batch.shape[1] != 3:
        batch = batch[:, :1].expand(-1, 3, -1, -1)
    return batch.float()
