"""Trains and samples a Stable Diffusion pipeline, whose UNet denoises the latents of pictures given their captions."""

import warnings
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from raytrain_app.core.contract import Noise, Samples, to_device
from raytrain_app.core.spec import CaptionedTable, DataSpec, Tokens
from raytrain_app.core.tokens import as_array
from raytrain_app.errors import JobError
from raytrain_app.integrations.caption_tokenizer import CaptionTokenizer
from raytrain_app.integrations.diffusers_inputs import denoiser_inputs
from raytrain_app.integrations.diffusers_models import Pretrained
from raytrain_app.models.text_to_image import TextToImage
from raytrain_app.tasks.diffusion.calling import split_output
from raytrain_app.tasks.diffusion.grid import render_grid
from raytrain_app.tasks.diffusion.process import Denoise, Process, Sampling, guided
from raytrain_app.tasks.diffusion.routing import check_available
from raytrain_app.tasks.diffusion.settings import DiffusionSettings

DEFAULT_CAPTION_COLUMN = "text"
# This is the default of diffusers' pipeline.
DEFAULT_GUIDANCE_SCALE = 7.5
FROZEN_PARTS = ("vae.*", "text_encoder.*")
_PICTURE_AXES = 3

Prompts = str | Sequence[str]


def captioned_layout(caption_column: str, pretrained: Pretrained) -> CaptionedTable:
    return CaptionedTable(
        columns=("target", caption_column),
        tokens={"target": Tokens("target", mask="loss_mask")},
        noised=("target",),
        caption_column=caption_column,
        pipeline=pretrained.name,
        revision=pretrained.revision,
        tokenizer_fingerprint=CaptionTokenizer(pretrained.name, pretrained.revision).fingerprint,
    )


def describe(model: nn.Module) -> dict[str, str]:
    """The tokenizer belongs to the base, and the checksums of the weights do not cover it."""
    return {"vocabulary": cast(TextToImage, model).tokenizer.vocabulary_checksum}


def require_as_described(model: nn.Module, description: object, name: str) -> None:
    if description != describe(model):
        raise JobError(
            f"The base model has changed: the tokenizer of {name} is not the one that this run was trained with, so "
            "prompts would get other ids. Put the earlier tokenizer back."
        )


class LatentDiffusion:
    """The part of the task that is particular to a `TextToImage` model."""

    def __init__(self, settings: DiffusionSettings, data: DataSpec, process: Process) -> None:
        self._settings = settings
        self._process = process
        self._caption_column = str(settings.caption_column)
        self._shape = data.columns["target"].shape
        if len(self._shape) != _PICTURE_AXES or self._shape[0] not in (1, 3):
            raise JobError(
                f"target has shape {list(self._shape)}, and a Stable Diffusion pipeline takes pictures of [3, height, "
                "width]. To train its UNet on latents that you have computed, set task.model_args.subfolder to unet."
            )

    def build_model(self, pretrained: Pretrained) -> TextToImage:
        networks = pretrained.load_networks()
        model = TextToImage(**networks._asdict(), tokenizer=CaptionTokenizer(pretrained.name, pretrained.revision))
        inputs = denoiser_inputs(networks.unet)
        check_available(inputs)
        _, height, width = self._shape
        if inputs.reads_labels or inputs.in_channels != model.latent_shape(height, width)[0]:
            raise JobError(f"task.model: the UNet of {pretrained.name} needs more than latents and a caption.")
        if height % model.scale or width % model.scale:
            raise JobError(
                f"The pictures are {width} x {height} pixels, and the VAE of {pretrained.name} needs sides that are "
                f"multiples of {model.scale}. Set data.image_size to such a size."
            )
        return model

    def losses(self, module: nn.Module, samples: Samples) -> dict[str, Tensor]:
        model = cast(TextToImage, module)
        x0 = model.encode_pictures(samples["target"], samples.noise.normal)
        draws = self._process.draw(samples, x0)
        empty_ids = samples.move(model.empty_prompt_ids)
        ids = torch.where(draws.is_dropped[:, None], empty_ids, samples[self._caption_column])
        result = self._process.losses(self._bind(model, ids), x0, draws, validating=samples.validating)
        return {name: self._spread_over_pixels(values, model.scale) for name, values in result.losses.items()}

    def predict(
        self,
        module: nn.Module,
        *,
        prompt: Prompts | None,
        negative_prompt: Prompts | None,
        latents: ArrayLike | None,
        count: int | None,
        guidance_scale: float,
        sampling: Sampling,
        seed: int | None,
    ) -> np.ndarray:
        """Returns a picture for each prompt. With one string and no `count`, the result has no batch axis."""
        model = cast(TextToImage, module)
        if count is not None and not isinstance(prompt, str):
            raise JobError("Pass count only with one prompt, as a string.")
        if negative_prompt is not None and guidance_scale == 1:
            warnings.warn("negative_prompt has no effect with a guidance_scale of 1.", stacklevel=2)
        prompts = _as_texts(prompt, "prompt", copies=1 if count is None else count)
        negative_prompts = _as_texts(negative_prompt or "", "negative_prompt", copies=len(prompts))
        if len(negative_prompts) != len(prompts):
            raise JobError(f"negative_prompt has {len(negative_prompts)} texts. Pass one, or one for each prompt.")
        if not prompts:
            return np.zeros((0, 3, *self._shape[1:]), np.float32)

        device = next(model.parameters()).device
        conditional = self._bind(model, _tokenize(model, prompts, device))
        unconditional = self._bind(model, _tokenize(model, negative_prompts, device))
        noise = Noise.seeded(seed, len(prompts), device)
        x_t = noise.normal(*model.latent_shape(*self._shape[1:]))
        if latents is not None:
            x_t = _as_latents(latents, like=x_t)
        generated = self._process.sample(guided(conditional, unconditional, guidance_scale), x_t, noise, sampling)
        pictures = model.decode(generated).cpu().numpy()
        return pictures[0] if isinstance(prompt, str) and count is None else pictures

    def picture(self, module: nn.Module, samples: Samples) -> bytes:
        """Returns a row of pictures that were generated from the samples' captions, above the samples themselves."""
        model = cast(TextToImage, module)
        ids = samples[self._caption_column]
        empty_ids = samples.move(model.empty_prompt_ids).expand_as(ids)
        denoise = guided(self._bind(model, ids), self._bind(model, empty_ids), DEFAULT_GUIDANCE_SCALE)
        x_t = samples.noise.normal(*model.latent_shape(*self._shape[1:]))
        generated = model.decode(self._process.sample(denoise, x_t, samples.noise, self._process.preview_sampling()))
        return render_grid([generated, samples["target"]], black=torch.tensor(-1.0), white=torch.tensor(1.0))

    def _bind(self, model: TextToImage, ids: Tensor) -> Denoise:
        text_states = model.encode_text(ids)
        return lambda x_t, t: split_output(model(x_t, t, text_states), x_t, self._settings)

    def _spread_over_pixels(self, losses: Tensor, scale: int) -> Tensor:
        """Gives each pixel the mean loss of its latents, because tokens and `loss_mask` are those of the picture."""
        means = losses.mean(dim=1, keepdim=True)
        return means.repeat_interleave(scale, dim=2).repeat_interleave(scale, dim=3).expand(-1, *self._shape)


def _as_texts(value: Prompts | None, name: str, copies: int) -> list[str]:
    if isinstance(value, str):
        return [value] * copies
    if not isinstance(value, list | tuple) or not all(isinstance(text, str) for text in value):
        raise JobError(f"This model makes pictures from text. Pass {name} as a string or a list of strings.")
    return list(value)


def _tokenize(model: TextToImage, texts: list[str], device: torch.device) -> Tensor:
    ids, is_cut = model.tokenizer.encode(texts)
    if is_cut.any():
        text = f"The text encoder reads {model.tokenizer.length} tokens, and the rest of a longer prompt is cut off."
        warnings.warn(text, stacklevel=2)
    return to_device(ids, device)


def _as_latents(values: ArrayLike, like: Tensor) -> Tensor:
    latents = torch.tensor(as_array(values)).to(like)
    if latents.shape != like.shape:
        raise JobError(f"latents has shape {list(latents.shape)}. Pass noise of shape {list(like.shape)}.")
    return latents
