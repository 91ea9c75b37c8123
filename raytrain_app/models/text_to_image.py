"""The networks of a Stable Diffusion pipeline as one module, in which only the UNet trains."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from raytrain_app.integrations.caption_tokenizer import CaptionTokenizer


class TextToImage(nn.Module):
    """A UNet that denoises the latents of a frozen VAE, given the states of a frozen text encoder."""

    # `finetune.lora` adds its adapters to this submodule.
    lora_target = "unet"

    def __init__(self, unet: Any, vae: Any, text_encoder: Any, tokenizer: CaptionTokenizer) -> None:
        super().__init__()
        self.unet = unet
        self.vae = vae.requires_grad_(False).eval()
        self.text_encoder = text_encoder.requires_grad_(False).eval()
        self.tokenizer = tokenizer
        # One latent stands for this many pixels along each side.
        self.scale = 2 ** (len(vae.config.block_out_channels) - 1)
        self.empty_prompt_ids = tokenizer.encode([""]).ids

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.vae.eval()
        self.text_encoder.eval()
        return self

    def forward(self, noised: Tensor, timestep: Tensor, text_states: Tensor) -> Tensor:
        return self.unet(noised, timestep, encoder_hidden_states=text_states).sample

    @torch.no_grad()
    def encode_text(self, ids: Tensor) -> Tensor:
        return self.text_encoder(ids)[0]

    @torch.no_grad()
    def encode_pictures(self, pictures: Tensor, draw_normal: Callable[..., Tensor]) -> Tensor:
        """Draws latents from the VAE's posterior. `draw_normal` takes the shape of one sample's latents."""
        pictures = pictures.float().expand(-1, self.vae.config.in_channels, -1, -1)
        posterior = self.vae.encode(pictures).latent_dist
        latents = posterior.mean.float() + posterior.std.float() * draw_normal(*posterior.mean.shape[1:])
        return latents * self.vae.config.scaling_factor

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        """Returns pictures from -1 to 1. They are decoded one at a time, because that takes much memory."""
        unscaled = latents / self.vae.config.scaling_factor
        pictures = [self.vae.decode(each).sample for each in unscaled.split(1)]
        return torch.cat(pictures).float().clamp(-1, 1)

    def latent_shape(self, height: int, width: int) -> tuple[int, int, int]:
        return self.vae.config.latent_channels, height // self.scale, width // self.scale
