"""The keys of the `diffusion` task. docs/diffusion.md explains each."""

import os
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from raytrain_app.config.schema import NonNegative, Positive, Text
from raytrain_app.errors import JobError
from raytrain_app.tasks.gaussian import BETA_END, BETA_START, NUM_TRAIN_TIMESTEPS
from raytrain_app.tasks.losses import ScoredSettings

_Beta = Annotated[float, Field(gt=0, lt=1)]
_BETA_KEYS = ("beta_start", "beta_end")
_DDPM_KEYS = ("noise_schedule", *_BETA_KEYS, "rescale_betas_zero_snr", "prediction_type", "snr_gamma")


class DiffusionSettings(ScoredSettings):
    objective: Literal["ddpm", "flow"] = "ddpm"
    noise_schedule: Literal["linear", "scaled_linear", "cosine"] = "linear"
    loss: Text | None = None
    loss_weight: NonNegative = 1.0
    clip: Positive | None = None
    beta_start: _Beta = BETA_START
    beta_end: _Beta = BETA_END
    num_train_timesteps: Annotated[int, Field(ge=2, le=1_000_000)] = NUM_TRAIN_TIMESTEPS
    rescale_betas_zero_snr: bool = False
    prediction_type: Literal["epsilon", "v_prediction", "sample"] = "epsilon"
    snr_gamma: Positive | None = None
    condition_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    null_condition: float | None = None
    caption_column: Text | None = None

    @property
    def pretrained_name(self) -> str | None:
        """Returns `model` if it names a Hugging Face model or folder, and None if it names a factory."""
        if self.model and (":" not in self.model or os.path.isdir(self.model)):
            return self.model
        return None


def check_settings(settings: DiffusionSettings) -> None:
    """Raises JobError for keys that cannot be used together."""
    if settings.objective == "ddpm" and settings.rescale_betas_zero_snr and settings.prediction_type == "epsilon":
        raise JobError(
            "With task.rescale_betas_zero_snr, the last timestep is pure noise, so predicting that noise says nothing "
            "about the target. Set task.prediction_type to v_prediction or sample."
        )
    if settings.caption_column and (settings.loss or settings.metrics):
        raise JobError(
            "task.loss and task.metrics compare a prediction with the target, and a Stable Diffusion pipeline predicts "
            "only latents. Remove them."
        )


def idle_key_warnings(settings: DiffusionSettings) -> Iterator[str]:
    if settings.objective == "flow":
        for key in _changed_keys(settings, _DDPM_KEYS):
            yield f"task.{key} has no effect with task.objective: flow. Remove it, or use ddpm."
    elif settings.noise_schedule == "cosine":
        for key in _changed_keys(settings, _BETA_KEYS):
            yield f"task.{key} has no effect with task.noise_schedule: cosine. Remove it."
    if not settings.loss and settings.loss_weight != 1:
        yield "task.loss_weight has no effect without task.loss. Remove it, or name a loss."
    if settings.loss and settings.loss_weight == 0:
        yield "task.loss has no effect on training, because task.loss_weight is 0."
    if settings.null_condition is not None and settings.caption_column:
        yield "task.null_condition has no effect, because a dropped caption becomes the empty prompt. Remove it."
    elif settings.null_condition is not None and not settings.condition_dropout:
        yield "task.null_condition has no effect without task.condition_dropout. Remove it, or set that key."
    if settings.clip and settings.caption_column:
        yield "task.clip applies to the pipeline's latents, which have no fixed range, and not to pixels. Remove it."


def _changed_keys(settings: DiffusionSettings, keys: tuple[str, ...]) -> list[str]:
    return [key for key in keys if getattr(settings, key) != DiffusionSettings.model_fields[key].default]
