"""Loads an image classifier by its Hugging Face name or folder, and reads and writes image processors."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import nn

from raytrain_app.errors import JobError
from raytrain_app.integrations.huggingface import find_file, from_pretrained, import_transformers
from raytrain_app.integrations.library_models import bare_model, main_input

_KEY = "task.model"
_DESCRIPTION_KEY = "image_classifier"
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_PROBE_SIZE = (224, 224)
# A mean or a deviation that is measured in float32 is good to about this many decimals.
_DECIMALS = 6


class Processing(NamedTuple):
    """What an image processor does to a picture. `mean` and `std` are for pixels from 0 to 1."""

    mean: list[float]
    std: list[float]
    # This is the shorter side of the result.
    side: int
    reorders_channels: bool


def require_classifier(name: str) -> None:
    """Raises JobError unless the name is that of a model which transformers can give a head for image classes."""
    config = from_pretrained("AutoConfig", name, _KEY)
    if type(config) not in import_transformers(_KEY).MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        raise JobError(
            f"{_KEY}: {name} is a {config.model_type} model, and the supervised task loads only image classifiers by "
            "name. Name a function that builds it, as package.module:name."
        )


def load_model(name: str, /, **arguments: Any) -> nn.Module:
    """Loads the model in fp32. It gets a new head, unless its own has the number of outputs that is asked for."""
    defaults = {"dtype": torch.float32, "ignore_mismatched_sizes": True}
    if "id2label" in arguments:
        arguments["id2label"] = _class_names(arguments["id2label"], arguments.get("num_labels"))
        defaults["label2id"] = {label: class_id for class_id, label in arguments["id2label"].items()}
    return from_pretrained("AutoModelForImageClassification", name, _KEY, **(defaults | arguments))


def _class_names(given: Any, num_labels: int | None) -> dict[int, str]:
    """transformers only counts the names, so names from 1 would each be given to the wrong class."""
    key = "task.model_args.id2label"
    # A job's keys have been through JSON.
    names = {str(class_id): str(name) for class_id, name in given.items()} if isinstance(given, Mapping) else {}
    if not names or names.keys() != set(map(str, range(len(names)))):
        raise JobError(f"{key} must name every class id from 0, as in {{0: cat, 1: dog}}. It is {given!r}.")
    if num_labels not in (None, len(names)):
        raise JobError(f"{key} names {len(names)} classes, and num_labels is {num_labels}. Leave num_labels out.")
    return {class_id: names[str(class_id)] for class_id in range(len(names))}


def describe(model: Any) -> dict[str, Any]:
    """Returns JSON values from which `rebuild` makes a result of `load_model` again, without its weights."""
    return {_DESCRIPTION_KEY: json.loads(model.config.to_json_string(use_diff=False))}


def is_description(description: Any) -> bool:
    return isinstance(description, Mapping) and _DESCRIPTION_KEY in description


def rebuild(description: Mapping[str, Any]) -> nn.Module:
    transformers = import_transformers(_KEY)
    config = transformers.AutoConfig.for_model(**description[_DESCRIPTION_KEY])
    return transformers.AutoModelForImageClassification.from_config(config)


def source_name(model: nn.Module) -> str | None:
    """Returns the name or folder that one of transformers' own image models came from, or None for any other model."""
    return (bare_model(model).config.name_or_path or None) if main_input(model) == "pixel_values" else None


def has_processor(name: str) -> bool:
    return any(find_file(name, file_name, _KEY) for file_name in _PROCESSOR_FILES)


def find_processing(name: str) -> Processing | None:
    """Returns what a model's image processor does, or None if it has none.

    It is measured on plain pictures, because each processor has options of its own for scaling.
    """
    if not has_processor(name):
        return None
    processor = from_pretrained("AutoImageProcessor", name, _KEY)
    is_grey = getattr(from_pretrained("AutoConfig", name, _KEY), "num_channels", 3) == 1
    pictures = [Image.new("L" if is_grey else "RGB", _PROBE_SIZE, colour) for colour in ("black", "white", "red")]
    pixels = processor(pictures, return_tensors="pt")["pixel_values"].double().numpy()
    height, width = pixels.shape[-2:]
    black, white, red = pixels[..., height // 2, width // 2]
    std = 1 / (white - black)
    mean = 0 - black * std
    return Processing(
        mean=mean.round(_DECIMALS).tolist(),
        std=std.round(_DECIMALS).tolist(),
        side=min(height, width),
        reorders_channels=not is_grey and not np.allclose(red * std + mean, (1, 0, 0), atol=0.01),
    )


def save_processor(
    folder: Path, *, shape: Sequence[int], resize: str | None, mean: Sequence[float], std: Sequence[float]
) -> None:
    """Writes an image processor that gives a model the inputs that training gave it. `shape` is that of the images.

    The model's original processor would not, because it resizes and crops even an image of the training size. This one
    changes only an image of another size, as `resize` says. It crops if training resized nothing.
    """
    channels, height, width = shape
    channels = max(channels, len(mean))
    size = {"height": height, "width": width}
    if resize == "pad":
        # The central crop pads an image that is too small, with black.
        size = {"max_height": height, "max_width": width}
    elif resize != "squeeze" and height == width:
        size = {"shortest_edge": height}
    settings = {
        # This is transformers' plain processor, which any model can have.
        "image_processor_type": "BitImageProcessor",
        "do_convert_rgb": channels > 1,
        "do_resize": True,
        "size": size,
        "resample": Image.Resampling.BILINEAR.value,
        "do_center_crop": True,
        "crop_size": {"height": height, "width": width},
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": np.broadcast_to(mean, channels).tolist(),
        "image_std": np.broadcast_to(std, channels).tolist(),
    }
    (folder / _PROCESSOR_FILES[0]).write_text(json.dumps(settings, indent=2) + "\n")
