"""Reads what a pretrained image encoder expects of its input, from the files of its folder or Hub repository.

It reads the image processor's settings and does not run the processor, because some processors need torchvision.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from raytrain_app.errors import JobError
from raytrain_app.integrations.huggingface import find_file

ENCODER_KEY = "task.model_args.encoder"
_BYTE_RANGE = 255


class PixelStatistics(NamedTuple):
    """The mean and standard deviation of each colour channel, for pixels that run from 0 to 1."""

    mean: Sequence[float]
    std: Sequence[float]


IMAGENET_STATISTICS = PixelStatistics(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


def pixel_statistics(name: str) -> PixelStatistics:
    """Returns the statistics that a model's image processor uses, or those of ImageNet if it does not give them."""
    settings = _processor_settings(name)
    mean = settings.get("image_mean") or IMAGENET_STATISTICS.mean
    std = settings.get("image_std") or IMAGENET_STATISTICS.std
    if settings.get("do_normalize") is False:
        mean, std = 0, 1
    # The processor multiplies a pixel that runs from 0 to 1 by this, before it normalises.
    gain = _BYTE_RANGE * (settings.get("rescale_factor") or 1 / _BYTE_RANGE)
    if settings.get("do_rescale") is False:
        gain = _BYTE_RANGE
    return PixelStatistics(mean=_by_channel(mean, gain), std=_by_channel(std, gain))


def own_size(name: str) -> int | None:
    """Returns the shorter side of the images that a model's processor makes, or else the side in its configuration."""
    settings = _processor_settings(name)
    config = read_json(name, "config.json", ENCODER_KEY)
    sizes = [
        settings.get("crop_size") if settings.get("do_center_crop") is not False else None,
        settings.get("size"),
        (config.get("vision_config") or config).get("image_size"),
    ]
    for size in sizes:
        sides = size.values() if isinstance(size, Mapping) else size if isinstance(size, list) else [size]
        if side := min(filter(None, sides), default=None):
            return int(side)
    return None


def copy_mapped_weights(model: nn.Module) -> None:
    """Moves the weights that `from_pretrained` has mapped from a file into torch's own memory.

    The guard watches a frozen weight there at no cost. It would copy and compare a mapped one in every step.
    """
    for parameter in model.parameters():
        # A subclass stands for a tensor that has not been built yet.
        if type(parameter) is nn.Parameter and not parameter.untyped_storage().resizable():
            parameter.data = parameter.data.clone()


def unfreeze_feature_layers(backbone: Any) -> None:
    """Unfreezes what the feature map depends on. A pooling head is removed, so that it gets no adapters either."""
    pooler = getattr(backbone, "pooler", None)
    # The models whose pooler has weights treat it as optional.
    if isinstance(pooler, nn.Module) and next(pooler.parameters(), None) is not None:
        backbone.pooler = None
    # This is SigLIP's.
    if getattr(backbone, "use_head", False):
        backbone.use_head = False
        backbone.head = None
    # A mask token is for pretraining, and CLIP normalises only its pooled output.
    unused = ["mask_token", *(["post_layernorm"] if backbone.config.model_type == "clip_vision_model" else [])]
    for name, parameter in backbone.named_parameters():
        parameter.requires_grad = not any(part in unused for part in name.split("."))


def read_json(name: str, file_name: str, key: str) -> dict[str, Any]:
    """Returns a file of a model's folder or Hub repository, which is empty if there is no such file."""
    path = Path(name, file_name) if Path(name).is_dir() else find_file(name, file_name, key)
    if path is None or not Path(path).is_file():
        return {}
    try:
        return dict(json.loads(Path(path).read_bytes()))
    except (ValueError, TypeError) as error:
        raise JobError(f"{key}: {file_name} of {name} is damaged ({error}). Download the model again.") from None


def _processor_settings(name: str) -> dict[str, Any]:
    own_file = read_json(name, "preprocessor_config.json", ENCODER_KEY)
    return own_file or read_json(name, "processor_config.json", ENCODER_KEY).get("image_processor", {})


def _by_channel(values: Any, gain: float) -> list[float]:
    return [value / gain for value in (values if isinstance(values, Sequence) else [values] * 3)]
