"""Image encoders. Each takes `[N, 3, size, size]` bytes and gives `[N, FEATURES]`."""

import inspect
import json
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

import torch
from torch import Tensor, nn

from raytrain_app.errors import JobError
from raytrain_app.integrations.huggingface import from_pretrained, import_transformers

_POINTS = 32
_SHARPNESS = 3.0
FEATURES = 3 * _POINTS
_KEY = "task.model_args.encoder"


class Keypoints(nn.Module):
    """Where each of some learnt features is in a feature map, and how strong. An average would lose the places.

    The spatial softmax is from Levine, Finn, Darrell and Abbeel (2016).
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.maps = nn.Conv2d(channels, 2 * _POINTS, 1)

    def forward(self, features: Tensor) -> Tensor:
        where, what = self.maps(features).float().chunk(2, dim=1)
        # Standardised, a small object stands out from the first step. Otherwise it takes thousands to be noticed.
        logits = nn.functional.layer_norm(where.flatten(2), [math.prod(where.shape[2:])])
        attention = (_SHARPNESS * logits).softmax(-1).view_as(where)
        down, across = (torch.linspace(-2, 2, size, device=where.device) for size in where.shape[2:])
        places = [(attention.sum(3) * down).sum(2), (attention.sum(2) * across).sum(2)]
        return torch.cat([*places, (attention * what).sum((2, 3))], dim=1)


class SmallEncoder(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(3, width, 6, stride=4, padding=1), nn.GroupNorm(4, width), nn.SiLU()),
            *(nn.Conv2d(width, width, 3, padding=1), nn.SiLU()),
            *(nn.Conv2d(width, width, 3, padding=2, dilation=2), nn.SiLU()),
            Keypoints(width),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.layers((images / 127.5 - 1).contiguous(memory_format=torch.channels_last))


class PretrainedEncoder(nn.Module):
    """A frozen convolutional network or vision transformer from Hugging Face, under a head that is trained."""

    def __init__(self, name: str, size: int, stored: Mapping[str, Any] | None = None) -> None:
        """With a `stored` configuration nothing is downloaded, and the caller loads the weights."""
        super().__init__()
        mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
        transformers = import_transformers(_KEY)
        if stored:
            self.backbone = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**stored))
        else:
            self.backbone = from_pretrained("AutoModel", name, _KEY)
            with suppress(OSError, KeyError):
                settings = transformers.ImageProcessingMixin.get_image_processor_dict(name)[0]
                mean, std = settings["image_mean"], settings["image_std"]
        self.backbone = getattr(self.backbone, "vision_model", self.backbone).requires_grad_(False).eval().float()
        for buffer, values in (("mean", mean), ("std", std)):
            self.register_buffer(buffer, 255 * torch.tensor(values).reshape(-1, 1, 1))
        parameters = inspect.signature(self.backbone.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in parameters else {}
        try:
            self.head = Keypoints(self._features(torch.zeros(1, 3, size, size)).shape[1])
        except (TypeError, ValueError, RuntimeError, AttributeError) as error:
            raise JobError(
                f"{_KEY}: {name} cannot encode an image of size {size} ({str(error)[:200]}). "
                "Name a vision model, and set task.image_size to one that it takes."
            ) from None

    def configuration(self) -> dict[str, Any]:
        return json.loads(self.backbone.config.to_json_string(use_diff=False))

    def train(self, mode: bool = True) -> Self:
        self.training = mode  # the backbone stays in evaluation mode
        return self

    @torch.no_grad()
    def _features(self, images: Tensor) -> Tensor:
        pixels = (images - self.get_buffer("mean")) / self.get_buffer("std")
        features = self.backbone(pixel_values=pixels, **self._options).last_hidden_state
        if features.ndim == 3:  # patches, after any class tokens
            side = math.isqrt(features.shape[1])
            features = features[:, -side * side :].transpose(1, 2).unflatten(2, (side, side))
        return nn.functional.group_norm(features, 1)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self._features(images))
