"""Diffusion and flow matching of a `target`, with or without a condition `x`."""

import io
import itertools
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor, nn

from raytrain_app.config.schema import NonNegative, Positive, Text
from raytrain_app.core.contract import Noise, Samples, Task
from raytrain_app.core.metrics import Term
from raytrain_app.core.spec import DataSpec, Table, Tokens
from raytrain_app.errors import JobError, format_list
from raytrain_app.models.denoiser import Denoiser
from raytrain_app.tasks.checks import as_batch, keyword, shaped_like
from raytrain_app.tasks.gaussian import STEPS, Gaussian, visited
from raytrain_app.tasks.losses import ScoredSettings, find_loss, find_metrics

_SAMPLERS = {"ddpm": {"ddim": 50, "ddpm": STEPS}, "flow": {"euler": 50}}  # with their default steps
_PICTURE_STEPS = 20


class DiffusionSettings(ScoredSettings):
    objective: Literal["ddpm", "flow"] = "ddpm"
    noise_schedule: Literal["linear", "cosine"] = "linear"
    loss: Text | None = None
    loss_weight: NonNegative = 1.0
    clip: Positive | None = None


class DiffusionTask(Task):
    """With `flow`, the model gets a time from 0 (clean) to 1000 (noise) and predicts noise minus target."""

    Settings = DiffusionSettings
    default_model = Denoiser

    def __init__(self, settings: DiffusionSettings, data: DataSpec) -> None:
        super().__init__(settings, data)
        if not data.columns["target"].shape:
            raise JobError("Diffusion needs a target with channels, not a single number. Store it as a list of one.")
        self._gaussian = Gaussian(settings.noise_schedule)
        self._scores = find_metrics(settings.metrics)
        self.metrics = [Term(name, "target") for name in self._scores]
        self.terms = [Term("mse", "target"), Term("vb", "target", scored=bool(settings.loss), optional=True)]
        self._loss = settings.loss and find_loss(settings.loss, "task.loss")
        if self._loss:
            self.terms.append(Term("custom", "target", settings.loss_weight))

    @classmethod
    def layout(cls, settings: DiffusionSettings) -> Table:
        return Table(("target",), {"target": Tokens("target", mask="loss_mask")}, optional=("x",))

    def offered_arguments(self) -> dict[str, Any]:
        target, x = self.data.columns["target"].shape, self.data.columns.get("x")
        return {"target_shape": target, "x_shape": x and x.shape, "spatial_dim": len(target) - 1}

    def losses(self, model: nn.Module, samples: Samples) -> dict[str, Tensor]:
        target, x = samples["target"].float(), samples.get("x")
        time, noise = samples.noise.uniform(), samples.noise.normal(*target.shape[1:])
        estimate: Callable[[], Tensor]
        if self.settings.objective == "flow":
            share = time.reshape(-1, *[1] * (target.ndim - 1))
            noised = torch.lerp(target, noise, share)
            velocity, _ = self._call(model, noised, STEPS * time, x)
            losses, estimate = {"mse": (velocity - (noise - target)).square()}, lambda: noised - share * velocity
        else:
            t = (STEPS * time).long().clamp(max=STEPS - 1)
            noised = self._gaussian.q_sample(target, noise, t)
            guess, learned = self._call(model, noised, t, x)
            losses, estimate = {"mse": (guess - noise).square()}, lambda: self._gaussian.predict_x0(noised, guess, t)
            if learned is not None:
                losses["vb"] = self._gaussian.variational(target, noised, t, guess, learned)
        if self._loss:
            losses["custom"] = self._loss(estimate(), target, samples.masks.get("target"))
        if samples.validating:
            losses |= {
                f"val/{name}": score(estimate(), target, samples.masks.get("target"))
                for name, score in self._scores.items()
            }
        return losses

    def _call(self, model: nn.Module, noised: Tensor, t: Tensor, x: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The prediction, and the learned variance if the model returns twice the channels."""
        condition = x.float() if x is not None and x.dtype == torch.uint8 else x
        output, learned = model(noised, t, **keyword(model, "conditioned", condition)), None
        doubled = (len(noised), 2 * noised.shape[1], *noised.shape[2:])
        if self.settings.objective == "ddpm" and isinstance(output, Tensor) and output.shape == doubled:
            output, learned = output.float().chunk(2, dim=1)
        return shaped_like(output, noised, "the target"), learned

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
        """A sample for each condition in `x`. An unconditional model gives one, or a batch of `count`."""
        samplers, device = _SAMPLERS[self.settings.objective], next(model.parameters()).device
        sampler = sampler or next(iter(samplers))
        if sampler not in samplers:
            raise JobError(
                f"A {self.settings.objective} model has no sampler {sampler}. Choose: {format_list(samplers)}."
            )
        if not 1 <= (steps := samplers[sampler] if steps is None else steps) <= STEPS:
            raise JobError(f"steps is {steps}. Choose from 1 to {STEPS}.")
        if (x is None) == ("x" in self.data.columns) or (x is not None and count is not None):
            raise JobError("Pass x to a conditional model, and only there. Pass count only to an unconditional one.")
        condition, single = (None, count is None) if x is None else as_batch(x, "x", self.data, device)
        noise = Noise.seeded(seed, (count or 1) if condition is None else len(condition), device)
        sample = self._sample(model, condition, noise, sampler, steps).cpu().numpy()
        return sample[0] if single else sample

    def picture(self, model: nn.Module, samples: Samples) -> bytes | None:
        """Of volumes it shows the middle slice. The targets' range sets the brightness."""
        target, x = samples["target"].float().nan_to_num(), samples.get("x")
        if target.ndim not in (4, 5):
            return None
        sample = self._sample(model, x, samples.noise, next(iter(_SAMPLERS[self.settings.objective])), _PICTURE_STEPS)
        rows = [*([x] if x is not None and x.shape[2:] == target.shape[2:] else []), sample, target]
        rows = [row[:, :, row.shape[2] // 2] if row.ndim == 5 else row for row in rows]
        rows = [(row if row.shape[1] == 3 else row[:, :1].expand(-1, 3, -1, -1)).float() for row in rows]
        grid = torch.cat([torch.cat(list(row), dim=2) for row in rows], dim=1).permute(1, 2, 0)
        grid = ((grid - target.min()) / (target.max() - target.min() + 1e-12)).nan_to_num().clamp(0, 1)
        png = io.BytesIO()
        Image.fromarray((255 * grid).byte().cpu().numpy()).save(png, "PNG")
        return png.getvalue()

    def _sample(self, model: nn.Module, x: Tensor | None, noise: Noise, sampler: str, steps: int) -> Tensor:
        shape, gaussian, clip = self.data.columns["target"].shape, self._gaussian, self.settings.clip
        sample = noise.normal(*shape)
        for now, then in itertools.pairwise(visited(steps)):
            t, earlier = (torch.full((len(sample),), each, device=sample.device) for each in (now, then))
            if sampler == "euler":
                sample = sample - self._call(model, sample, t + 1.0, x)[0] * (now - then) / STEPS
                continue
            guess, learned = self._call(model, sample, t, x)
            clean = gaussian.predict_x0(sample, guess, t)
            clean = clean.clamp(-clip, clip) if clip else clean
            if sampler == "ddim":
                sample = gaussian.q_sample(clean, gaussian.noise(sample, clean, t) if clip else guess, earlier)
            else:
                sample, log_variance = gaussian.posterior(clean, sample, t, earlier, learned)
                sample = sample + (log_variance / 2).exp() * noise.normal(*shape) if then >= 0 else sample
        return sample.clamp(-clip, clip) if clip else sample
