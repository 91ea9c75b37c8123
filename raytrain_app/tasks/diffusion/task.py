"""The `diffusion` task itself."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from raytrain_app.core.contract import Noise, Samples, SettingDefaults, Task
from raytrain_app.core.metrics import Term
from raytrain_app.core.notes import Note
from raytrain_app.core.spec import DataSpec, Table, Tokens
from raytrain_app.errors import JobError
from raytrain_app.integrations import diffusers_models
from raytrain_app.integrations.diffusers_inputs import stock_model, switch_off_label_dropout
from raytrain_app.integrations.diffusers_models import Pretrained, find_pretrained, find_scheduler
from raytrain_app.models.denoiser import Denoiser
from raytrain_app.tasks.checks import as_batch
from raytrain_app.tasks.diffusion import conditions, latent, schedules
from raytrain_app.tasks.diffusion.calling import Caller
from raytrain_app.tasks.diffusion.grid import IMAGE_NDIM, VOLUME_NDIM, render_grid
from raytrain_app.tasks.diffusion.model_notes import call_notes, factory_schedule_notes
from raytrain_app.tasks.diffusion.process import Process, Sampling, check_guidance_scale, guided
from raytrain_app.tasks.diffusion.settings import DiffusionSettings, check_settings, idle_key_warnings
from raytrain_app.tasks.gaussian import unsqueeze_like
from raytrain_app.tasks.loss_checks import loss_notes
from raytrain_app.tasks.losses import find_loss, find_metrics


class DiffusionTask(Task):
    """Trains a model to denoise the target.

    With `ddpm`, the model gets an integer timestep and predicts what `prediction_type` names. With `flow`, it gets a
    time from 0 (clean) to 1000 (noise) and predicts the velocity, which is `eps - x0`.
    """

    Settings = DiffusionSettings
    default_model = Denoiser

    def __init__(self, settings: DiffusionSettings, data: DataSpec) -> None:
        super().__init__(settings, data)
        if not data.columns["target"].shape:
            raise JobError("Diffusion needs a target with channels, not a single number. Store it as a list of one.")
        check_settings(settings)
        self._process = Process(settings)
        is_text_to_image = self._is_named(settings) and settings.caption_column
        self._latent = latent.LatentDiffusion(settings, data, self._process) if is_text_to_image else None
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
    def _is_named(cls, settings: DiffusionSettings) -> bool:
        """Returns whether `task.model` is a folder or a Hub name. A subclass may give it a meaning of its own."""
        return settings.pretrained_name is not None and cls.model_factory is DiffusionTask.model_factory

    @cached_property
    def _pretrained(self) -> Pretrained:
        return find_pretrained(self.settings.model, self.settings.model_args)

    @classmethod
    def default_settings(cls, settings: DiffusionSettings) -> SettingDefaults:
        """Takes the schedule from a pretrained model, unless the job sets its own."""
        if not cls._is_named(settings):
            return SettingDefaults()
        pretrained = find_pretrained(str(settings.model), settings.model_args)
        scheduler = find_scheduler(pretrained.name, pretrained.revision)
        values = schedules.adopted_settings(settings, scheduler)
        if pretrained.is_text_to_image:
            values["caption_column"] = settings.caption_column or latent.DEFAULT_CAPTION_COLUMN
            # The pipeline never clips its latents, whatever its scheduler's file says.
            values.pop("clip", None)
        return SettingDefaults(values, freeze=latent.FROZEN_PARTS if pretrained.is_text_to_image else ())

    @classmethod
    def layout(cls, settings: DiffusionSettings) -> Table:
        if not settings.caption_column:
            tokens = {"target": Tokens("target", mask="loss_mask")}
            return Table(columns=("target",), tokens=tokens, optional=("x",), noised=("target",))
        pretrained = find_pretrained(str(settings.model), settings.model_args) if cls._is_named(settings) else None
        if pretrained is None or not pretrained.is_text_to_image:
            raise JobError(
                "task.caption_column needs a Stable Diffusion pipeline in task.model. Name one, or remove it."
            )
        return latent.captioned_layout(settings.caption_column, pretrained)

    def offered_arguments(self) -> dict[str, Any]:
        columns = self.data.columns
        target_shape = columns["target"].shape
        x_shape = columns["x"].shape if "x" in columns else None
        return {"target_shape": target_shape, "x_shape": x_shape, "spatial_dim": len(target_shape) - 1}

    def model_factory(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        if self._latent is not None:
            return partial(self._latent.build_model, self._pretrained), {}
        if self._is_named(self.settings):
            # A run that has trained the whole model is scored without its source, so that is not looked for yet.
            return lambda: self._pretrained.load_denoiser(), {}
        factory, arguments = super().model_factory()
        if factory is Denoiser and self._drops_x:
            arguments = {"learn_null": True} | arguments
        return factory, arguments

    def build_model(self) -> nn.Module:
        model = super().build_model()
        if self._latent is None and self._has_built_in_losses:
            conditions.check_null(self._caller(model))
            if stock_model(model) is not None:
                switch_off_label_dropout(model)
        return model

    def describe_model(self, model: nn.Module) -> Any:
        if self._latent is not None:
            return latent.describe(model)
        is_named_denoiser = self._is_named(self.settings) and stock_model(model) is model
        return diffusers_models.describe(model) if is_named_denoiser else None

    def rebuild_model(self, description: Any) -> nn.Module:
        if description is None or self._latent is not None or not self._is_named(self.settings):
            return self.reload_model(description)
        return diffusers_models.rebuild(description)

    def reload_model(self, description: Any) -> nn.Module:
        model = self.build_model()
        if self._latent is not None:
            latent.require_as_described(model, description, name=self.settings.model)
        return model

    def trains_pretrained_weights(self) -> bool:
        return self._is_named(self.settings) or super().trains_pretrained_weights()

    def losses(self, model: nn.Module, samples: Samples) -> dict[str, Tensor]:
        if self._latent is not None:
            return self._latent.losses(model, samples)
        caller = self._caller(model)
        if "x" in samples:
            conditions.check_training_conditions(caller, samples.host.inputs["x"])
        x0 = samples["target"].float()
        draws = self._process.draw(samples, x0)
        denoise = caller.bind(samples.get("x"), draws.is_dropped if self._drops_x else None)
        losses, predict_x0 = self._process.losses(denoise, x0, draws, validating=samples.validating)

        mask = samples.masks.get("target")
        if self._custom_loss_fn is not None:
            losses["custom"] = self._custom_loss_fn(predict_x0(), x0, mask)
        if samples.validating:
            for name, metric_fn in self._metric_fns.items():
                losses[f"val/{name}"] = metric_fn(predict_x0(), x0, mask)
        return losses

    def job_notes(self) -> list[Note]:
        notes = [Note(text) for text in idle_key_warnings(self.settings)]
        if self.settings.condition_dropout and not self._drops_x and self._latent is None:
            notes.append(Note("task.condition_dropout has no effect, because the data has no column x. Remove it."))
        if self._is_named(self.settings):
            # Only a job that is scored gets here without its source, because `default_settings` needs that too.
            with suppress(JobError):
                pretrained = self._pretrained
                scheduler = find_scheduler(pretrained.name, pretrained.revision)
                notes += schedules.pretrained_schedule_notes(
                    self.settings, pretrained.name, scheduler, pretrained.class_name
                )
        return notes

    def model_notes(self, model: nn.Module, samples: Samples) -> list[Note]:
        if self._latent is not None or not self._has_built_in_losses:
            return []
        x0 = samples["target"].float()
        time, eps, _ = self._process.draw(samples, x0)
        x_t = torch.lerp(x0, eps, unsqueeze_like(time, x0))
        has_pictures = "x" in self.data.picture_columns
        notes = call_notes(self._caller(model), samples, x_t, self._process.model_time(time), has_pictures=has_pictures)
        if not self._is_named(self.settings):
            notes += factory_schedule_notes(model, self.settings)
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
        guidance_scale: float | None = None,
        prompt: latent.Prompts | None = None,
        negative_prompt: latent.Prompts | None = None,
        latents: ArrayLike | None = None,
    ) -> np.ndarray:
        """Returns a sample for each condition or prompt. An unconditional model returns one, or a batch of `count`."""
        sampling = self._process.choose_sampling(sampler, steps)
        if guidance_scale is None:
            guidance_scale = 1.0 if self._latent is None else latent.DEFAULT_GUIDANCE_SCALE
        check_guidance_scale(guidance_scale)
        if count is not None and not (isinstance(count, int | np.integer) and count >= 0):
            raise JobError(f"count is {count!r}. Pass a whole number of samples.")
        if self._latent is None:
            if any(value is not None for value in (prompt, negative_prompt, latents)):
                raise JobError("Pass prompt, negative_prompt and latents only to a Stable Diffusion pipeline.")
            return self._generate(model, x, count, guidance_scale=guidance_scale, sampling=sampling, seed=seed)
        if x is not None:
            raise JobError("This model makes pictures from text. Pass prompt in place of x.")
        return self._latent.predict(
            model,
            prompt=prompt,
            negative_prompt=negative_prompt,
            latents=latents,
            count=count,
            guidance_scale=guidance_scale,
            sampling=sampling,
            seed=seed,
        )

    def picture(self, model: nn.Module, samples: Samples) -> bytes | None:
        """Returns a grid with a row of conditions, a row of generated samples and a row of targets.

        The conditions are shown only if they have the targets' size. The targets' range sets the brightness.
        """
        if self._latent is not None:
            return self._latent.picture(model, samples)
        target = samples["target"].float().nan_to_num()
        if target.ndim not in (IMAGE_NDIM, VOLUME_NDIM):
            return None
        condition = samples.get("x")
        denoise = self._caller(model).bind(condition)
        x_t = samples.noise.normal(*target.shape[1:])
        rows = [self._process.sample(denoise, x_t, samples.noise, self._process.preview_sampling()), target]
        if condition is not None and condition.shape[2:] == target.shape[2:]:
            rows.insert(0, condition)
        return render_grid(rows, black=target.min(), white=target.max())

    @property
    def _drops_x(self) -> bool:
        return bool(self.settings.condition_dropout) and "x" in self.data.columns

    @property
    def _has_built_in_losses(self) -> bool:
        """This is false for a subclass that computes the losses, which may call the model in another way."""
        return type(self).losses is DiffusionTask.losses

    def _caller(self, model: nn.Module) -> Caller:
        return Caller(model, self.settings, self.data)

    def _generate(
        self,
        model: nn.Module,
        x: ArrayLike | None,
        count: int | None,
        *,
        guidance_scale: float,
        sampling: Sampling,
        seed: int | None,
    ) -> np.ndarray:
        if (x is not None) != ("x" in self.data.columns) or (x is not None and count is not None):
            raise JobError("Pass x to a conditional model, and only there. Pass count only to an unconditional one.")
        caller = self._caller(model)
        if guidance_scale != 1:
            conditions.check_guidance(caller)
        device = next(model.parameters()).device
        if x is not None:
            condition, is_single = as_batch(x, name="x", data=self.data, device=device)
            conditions.check_classes(caller, condition.cpu().numpy())
            batch_size = len(condition)
        else:
            condition = None
            is_single = count is None
            batch_size = 1 if count is None else count
        shape = self.data.columns["target"].shape
        if batch_size == 0:
            return np.zeros((0, *shape), np.float32)

        denoise = caller.bind(condition)
        if guidance_scale != 1:
            all_rows = torch.ones(batch_size, dtype=torch.bool, device=device)
            denoise = guided(denoise, caller.bind(condition, is_dropped=all_rows), guidance_scale)
        noise = Noise.seeded(seed, batch_size, device)
        generated = self._process.sample(denoise, noise.normal(*shape), noise, sampling).cpu().numpy()
        return generated[0] if is_single else generated
