"""The default policy's image encoders. Each maps uint8 images `[N, 3, size, size]` to features `[N, FEATURES]`."""

import inspect
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain_app.errors import JobError
from raytrain_app.integrations.huggingface import from_pretrained, import_transformers

_KEYPOINTS = 32
# Each keypoint has two coordinates and a value.
FEATURES = 3 * _KEYPOINTS
# This multiplies the logits of the spatial softmax. A larger value concentrates it on fewer pixels.
_INVERSE_TEMPERATURE = 3.0
# The coordinates of a keypoint run from minus this to plus this.
_MAX_COORDINATE = 2
# Error messages name this key of the job.
_ENCODER_KEY = "task.model_args.encoder"


class _PixelStatistics(NamedTuple):
    """The mean and standard deviation of each colour channel, for pixels that run from 0 to 1."""

    mean: Sequence[float]
    std: Sequence[float]


_IMAGENET_STATISTICS = _PixelStatistics(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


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
    """A frozen convolutional network or vision transformer from Hugging Face, followed by a head that is trained."""

    def __init__(self, name: str, size: int, stored: Mapping[str, Any] | None = None) -> None:
        """Builds the model called `name`, for square images whose side is `size`.

        `stored` is a result of `configuration`. With it nothing is downloaded, and the caller must load the weights.
        """
        super().__init__()
        transformers = import_transformers(_ENCODER_KEY)
        if stored:
            model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**stored))
            # The true statistics are buffers, so they are loaded with the weights.
            statistics = _IMAGENET_STATISTICS
        else:
            model = from_pretrained("AutoModel", name, _ENCODER_KEY)
            statistics = _read_pixel_statistics(transformers, name)
        # Of a model that also reads text, such as CLIP, only the vision part is kept.
        backbone = getattr(model, "vision_model", model)
        self.backbone = backbone.requires_grad_(False).eval().float()
        self.register_buffer("mean", 255 * torch.tensor(statistics.mean).reshape(-1, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(statistics.std).reshape(-1, 1, 1))

        # Some vision transformers need this option for images of another size than they were trained on.
        self._forward_options: dict[str, Any] = {}
        if "interpolate_pos_encoding" in inspect.signature(self.backbone.forward).parameters:
            self._forward_options["interpolate_pos_encoding"] = True
        try:
            feature_map = self._feature_map(torch.zeros(1, 3, size, size))
            self.head = Keypoints(channels=feature_map.shape[1])
        except (TypeError, ValueError, RuntimeError, AttributeError) as error:
            raise JobError(
                f"{_ENCODER_KEY}: {name} cannot encode an image of size {size} ({str(error)[:200]}). "
                "Name a vision model, and set task.image_size to one that it takes."
            ) from None

    def configuration(self) -> dict[str, Any]:
        """Returns the backbone's whole configuration as JSON values, for an export."""
        return json.loads(self.backbone.config.to_json_string(use_diff=False))

    def train(self, mode: bool = True) -> Self:
        """Sets the mode of this module alone, so that the frozen backbone stays in evaluation mode."""
        self.training = mode
        return self

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self._feature_map(images))

    @torch.no_grad()
    def _feature_map(self, images: Tensor) -> Tensor:
        """Returns the backbone's standardised output, as `[N, channels, height, width]`."""
        pixels = (images - self.get_buffer("mean")) / self.get_buffer("std")
        features = self.backbone(pixel_values=pixels, **self._forward_options).last_hidden_state
        if features.ndim == 3:
            # A transformer returns a sequence of any class tokens, followed by a square grid of patches.
            side = math.isqrt(features.shape[1])
            patches = features[:, -side * side :]
            features = patches.transpose(1, 2).unflatten(2, (side, side))
        return functional.group_norm(features, num_groups=1)


def _read_pixel_statistics(transformers: Any, name: str) -> _PixelStatistics:
    """Returns the statistics that a model's image processor uses, or those of ImageNet if it does not give them."""
    try:
        settings, _ = transformers.ImageProcessingMixin.get_image_processor_dict(name)
        return _PixelStatistics(mean=settings["image_mean"], std=settings["image_std"])
    except (OSError, KeyError):
        return _IMAGENET_STATISTICS
