"""The default policy's image encoders. Each maps uint8 images `[N, 3, size, size]` to features `[N, FEATURES]`."""

import inspect
import json
import math
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain_app.errors import JobError
from raytrain_app.integrations.huggingface import from_pretrained, import_transformers
from raytrain_app.integrations.image_encoders import (
    ENCODER_KEY,
    IMAGENET_STATISTICS,
    copy_mapped_weights,
    pixel_statistics,
    unfreeze_feature_layers,
)

_KEYPOINTS = 32
# Each keypoint has two coordinates and a value.
FEATURES = 3 * _KEYPOINTS
# This multiplies the logits of the spatial softmax. A larger value concentrates it on fewer pixels.
_INVERSE_TEMPERATURE = 3.0
# The coordinates of a keypoint run from minus this to plus this.
_MAX_COORDINATE = 2


class Keypoints(nn.Module):
    """Reduces a feature map to the coordinates and values of learnt keypoints. Average pooling would lose positions.

    This is the spatial softmax of Levine, Finn, Darrell and Abbeel (2016).
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        # This makes two maps for each keypoint: the logits that locate it, and the values that are read there.
        self.maps = nn.Conv2d(channels, 2 * _KEYPOINTS, kernel_size=1)

    def forward(self, features: Tensor) -> Tensor:
        logit_maps, value_maps = self.maps(features).float().chunk(2, dim=1)
        height, width = logit_maps.shape[2:]
        # With standardised logits, a small object stands out from the first step. Otherwise it takes thousands.
        logits = functional.layer_norm(logit_maps.flatten(2), [height * width])
        attention = (_INVERSE_TEMPERATURE * logits).softmax(dim=-1).view_as(logit_maps)

        y_grid = torch.linspace(-_MAX_COORDINATE, _MAX_COORDINATE, height, device=attention.device)
        x_grid = torch.linspace(-_MAX_COORDINATE, _MAX_COORDINATE, width, device=attention.device)
        expected_y = (attention.sum(dim=3) * y_grid).sum(dim=2)
        expected_x = (attention.sum(dim=2) * x_grid).sum(dim=2)
        expected_value = (attention * value_maps).sum(dim=(2, 3))
        return torch.cat([expected_y, expected_x, expected_value], dim=1)


class SmallEncoder(nn.Module):
    """A convolutional network of three layers that is trained from scratch."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, width, kernel_size=6, stride=4, padding=1),
            nn.GroupNorm(num_groups=4, num_channels=width),
            nn.SiLU(),
            nn.Conv2d(width, width, kernel_size=3, padding=1),
            nn.SiLU(),
            nn.Conv2d(width, width, kernel_size=3, padding=2, dilation=2),
            nn.SiLU(),
            Keypoints(width),
        )

    def forward(self, images: Tensor) -> Tensor:
        pixels = images / 127.5 - 1  # The pixels then run from -1 to 1.
        pixels = pixels.contiguous(memory_format=torch.channels_last)
        return self.layers(pixels)


class PretrainedEncoder(nn.Module):
    """A convolutional network or vision transformer from Hugging Face, followed by a head that is trained."""

    def __init__(self, name: str, size: int, stored: Mapping[str, Any] | None = None, trains: bool = False) -> None:
        """Builds the model called `name`, for square images whose side is `size`. It is frozen unless it `trains`.

        `stored` is a result of `configuration`. With it nothing is downloaded, and the caller must load the weights.
        """
        super().__init__()
        transformers = import_transformers(ENCODER_KEY)
        if stored:
            model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**stored))
            # The true statistics are buffers, so they are loaded with the weights.
            statistics = IMAGENET_STATISTICS
        else:
            model = from_pretrained("AutoModel", name, ENCODER_KEY)
            statistics = pixel_statistics(name)
        # Of a model that also reads text, such as CLIP, only the vision part is kept.
        backbone = getattr(model, "vision_model", model)
        self.backbone = backbone.requires_grad_(False).eval().float()
        copy_mapped_weights(self.backbone)
        self._trains = trains
        self.register_buffer("mean", 255 * torch.tensor(statistics.mean).reshape(-1, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(statistics.std).reshape(-1, 1, 1))

        # Some vision transformers need this option for images of another size than they were trained on.
        self._forward_options: dict[str, Any] = {}
        if "interpolate_pos_encoding" in inspect.signature(self.backbone.forward).parameters:
            self._forward_options["interpolate_pos_encoding"] = True
        if trains:
            unfreeze_feature_layers(self.backbone)
        try:
            with torch.no_grad():
                feature_map = self._feature_map(torch.zeros(1, 3, size, size))
            self.head = Keypoints(channels=feature_map.shape[1])
        except (TypeError, ValueError, RuntimeError, AttributeError) as error:
            raise JobError(
                f"{ENCODER_KEY}: {name} cannot encode an image of size {size} ({str(error)[:200]}). "
                "Name a vision model, and set task.image_size to one that it takes."
            ) from None

    def configuration(self) -> dict[str, Any]:
        """Returns the backbone's whole configuration as JSON values, for an export."""
        return json.loads(self.backbone.config.to_json_string(use_diff=False))

    def train(self, mode: bool = True) -> Self:
        """Keeps the backbone in evaluation mode, even if it trains.

        Its BatchNorm and dropout would otherwise make the result depend on how a batch is split.
        """
        self.training = mode
        for module in self.backbone.modules():
            # transformers checkpoints only a block whose own flag is set.
            is_block = self._trains and hasattr(module, "gradient_checkpointing")
            module.training = mode and is_block
        return self

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self._feature_map(images))

    def _feature_map(self, images: Tensor) -> Tensor:
        """Returns the backbone's standardised output, as `[N, channels, height, width]`."""
        pixels = (images - self.get_buffer("mean")) / self.get_buffer("std")
        with torch.set_grad_enabled(self._trains and torch.is_grad_enabled()):
            features = self.backbone(pixel_values=pixels, **self._forward_options).last_hidden_state
        if features.ndim == 3:
            # A transformer returns a sequence of any class tokens, followed by a square grid of patches.
            side = math.isqrt(features.shape[1])
            patches = features[:, -side * side :]
            features = patches.transpose(1, 2).unflatten(2, (side, side))
        return functional.group_norm(features, num_groups=1)
