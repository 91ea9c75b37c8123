"""Lets the `supervised` task train transformers' image models as they are, on the inputs that they were pretrained on.

Images reach a task from -1 to 1, and each pretrained model expects a normalisation of its own. The driver reads that
from the model's image processor, once, and writes it into the job. Workers and exports then need no processor.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from raytrain_app.config.references import factory_arguments, import_object
from raytrain_app.core.notes import Note
from raytrain_app.core.preview import preview_model
from raytrain_app.core.spec import DataSpec
from raytrain_app.errors import JobError, format_list
from raytrain_app.integrations import image_classifiers
from raytrain_app.integrations.classifier_configs import head_modules
from raytrain_app.integrations.recognition import may_use_library, pretrained_parameters
from raytrain_app.tasks.supervised_scoring import ImageNormalisation, SupervisedSettings

_KEY = "task.image_normalisation"
# This leaves images from -1 to 1.
UNCHANGED = ImageNormalisation(mean=[0.5], std=[0.5])
# A pretrained model gets a warning if the images' shorter side is under this share of the one that it learnt on.
_MIN_SIZE_SHARE = 0.5
_MAX_LISTED_NAMES = 4


def default_settings(settings: SupervisedSettings, model: nn.Module | None) -> dict[str, Any]:
    """Returns the normalisation of the model's image processor, if the model has one and the job gives none."""
    if settings.hub_model:
        image_classifiers.require_classifier(settings.hub_model)
    if settings.image_normalisation is not None:
        return {}
    name = settings.hub_model or _source_of(model)
    processing = image_classifiers.find_processing(name) if name else None
    if processing is None:
        return {}
    if processing.reorders_channels:
        raise JobError(
            f"The image processor of {name} reorders the channels, which {_KEY} cannot do. Reorder them in a "
            "module of your own that calls the model, and name that in task.model."
        )
    return {"image_normalisation": ImageNormalisation(mean=processing.mean, std=processing.std)}


def preview_classifier(settings: SupervisedSettings) -> nn.Module | None:
    """Returns a factory's model if it may be one of transformers', to see which inputs it expects.

    Only a job with `cross_entropy` is looked at, so that a job with another loss keeps the inputs that it has had.
    """
    if not settings.model or settings.hub_model or not settings.uses_cross_entropy:
        return None
    factory = import_object(settings.model, "task.model")
    if isinstance(factory, nn.Module):
        return factory
    if not may_use_library(factory):
        return None
    # No row has been read yet, and these values do not change where the model comes from.
    stand_ins = {"num_classes": 2, "target_shape": (2,), "x_shape": (3, 224, 224)}
    return preview_model(factory, factory_arguments(factory, settings.model_args, stand_ins))


def _source_of(model: nn.Module | None) -> str | None:
    return None if model is None else image_classifiers.source_name(model)


def load_arguments(settings: SupervisedSettings, data: DataSpec, output_shape: tuple[int, ...]) -> dict[str, Any]:
    """Returns the options with which a named model is loaded. Its head gets an output for each class."""
    x_shape = data.columns["x"].shape
    if len(x_shape) != 3 or "timestep" in data.columns:
        raise JobError(
            f"task.model names an image classifier, which takes only [channels, height, width] in x. x has shape "
            f"{list(x_shape)}, and the columns are: {', '.join(data.columns)}. For another model, name a factory."
        )
    if len(output_shape) != 1:
        raise JobError(
            "task.model names an image classifier, which returns one list of scores for each image. Set task.loss to "
            "cross_entropy, and give each row one label. To predict quantities, make target a list of them."
        )
    if settings.model_args.keys() & {"num_labels", "id2label"}:
        return dict(settings.model_args)
    return {"num_labels": output_shape[0], **settings.model_args}


def normalise(pictures: Tensor, normalisation: ImageNormalisation) -> Tensor:
    """Takes pictures from -1 to 1. Three means turn a grey picture into three channels."""
    channels = []
    for index in range(max(len(normalisation.mean), pictures.shape[1])):
        mean = normalisation.mean[index % len(normalisation.mean)]
        std = normalisation.std[index % len(normalisation.std)]
        # Python numbers need no copy to the device.
        channels.append((pictures[:, index % pictures.shape[1]] - (2 * mean - 1)) / (2 * std))
    return torch.stack(channels, dim=1)


def job_notes(settings: SupervisedSettings, data: DataSpec, hub_model: str | None) -> list[Note]:
    """Warns of arrays that may have been meant as images. Floats for a named model may be its processor's output."""
    if settings.image_normalisation is None or "x" in data.picture_columns:
        return []
    if data.columns["x"].dtype == "float32" and (hub_model or _source_of(preview_classifier(settings))):
        return []
    text = (
        f"{_KEY} has no effect, because x holds arrays, which reach the model as they are. "
        "Give the images themselves, such as files or Pillow images, or normalise the arrays yourself."
    )
    return [Note(text)]


def unloaded_notes(model: nn.Module, name: str) -> list[Note]:
    """Names the parts of a named model's backbone that start at random. Only its head is meant to."""
    pretrained = pretrained_parameters(model)
    head = {parameter for module in head_modules(model) for parameter in module.parameters(recurse=False)}
    # peft's names for an adapter's weights, and for its copy of a layer, have the name of the adapter in them.
    names = [
        parameter_name
        for parameter_name, parameter in model.named_parameters()
        if parameter not in pretrained and parameter not in head and "default" not in parameter_name.split(".")
    ]
    if not names:
        return []
    text = (
        f"These weights of the backbone start at random, because {name} lacks them or has them in another shape: "
        f"{format_list(names, _MAX_LISTED_NAMES)}. Check task.model_args."
    )
    return [Note(text)]


def model_notes(
    model: nn.Module, settings: SupervisedSettings, data: DataSpec, call_model: Callable[[], Any]
) -> list[Note]:
    """Compares what a pretrained image model is given with what its processor would give it."""
    name = image_classifiers.source_name(model)
    if name is None or "x" not in data.picture_columns:
        return []
    channels, height, width = data.columns["x"].shape
    try:
        call_model()
    except ValueError as error:
        raise JobError(
            f"{name} refuses the images in x, which are {width} x {height} pixels with {channels} channels: {error} "
            "If it needs another size, set data.image_size to that."
        ) from None

    processing = image_classifiers.find_processing(name)
    notes = []
    if processing is None:
        if settings.image_normalisation is None:
            text = f"{name} has no image processor, so it gets images from -1 to 1. Set {_KEY} to what it learnt on."
            notes.append(Note(text))
        return notes
    if settings.image_normalisation is None and {*processing.mean, *processing.std} != {0.5}:
        text = (
            f"{name} was pretrained on normalised images, and gets them from -1 to 1. "
            f"Set {_KEY} to {{mean: {processing.mean}, std: {processing.std}}}."
        )
        notes.append(Note(text))
    if min(height, width) < _MIN_SIZE_SHARE * processing.side:
        text = (
            f"The images in x are {width} x {height} pixels, and {name} was pretrained on {processing.side}. "
            f"Its features are weaker on small images. Set data.image_size to {processing.side}."
        )
        notes.append(Note(text))
    return notes
