"""Saves a trained model that holds diffusers' networks, with a scheduler that matches its training."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from raytrain_app.core.contract import Task
from raytrain_app.errors import JobError
from raytrain_app.integrations import diffusers_export
from raytrain_app.integrations.diffusers_inputs import is_diffusers_model, stock_model
from raytrain_app.integrations.diffusers_models import Networks, find_pretrained, find_scheduler
from raytrain_app.models.text_to_image import TextToImage
from raytrain_app.tasks.diffusion.calling import Caller
from raytrain_app.tasks.diffusion.routing import Route
from raytrain_app.tasks.diffusion.schedules import differs_from, scheduler_config
from raytrain_app.tasks.diffusion.settings import DiffusionSettings
from raytrain_app.tasks.diffusion.task import DiffusionTask


def save_pretrained(task: Task, model: nn.Module, folder: Path, *, as_adapter: bool, shown_as: str) -> str:
    """Writes the model or its adapters into a local folder. Returns the Python that opens it as `shown_as`."""
    if isinstance(model, TextToImage):
        return _save_text_to_image(task.settings, model, folder, as_adapter=as_adapter, shown_as=shown_as)

    network = _only_network(model)
    save = diffusers_export.save_model_lora if as_adapter else diffusers_export.save_model
    lines = [save(network, folder, shown_as)]
    if not isinstance(task, DiffusionTask):
        return lines[0]

    settings = task.settings
    target_shape = task.data.columns["target"].shape
    learns_variance = network.config.get("out_channels") == 2 * target_shape[0]
    scheduler = scheduler_config(settings, "DDPMScheduler", learns_variance=learns_variance)
    lines.append(diffusers_export.save_scheduler(scheduler, folder, shown_as))
    if stock_model(model) is None or type(task).losses is not DiffusionTask.losses:
        return "\n".join(lines)

    caller = Caller(model, settings, task.data)
    is_unconditional_unet = caller.route is Route.NONE and type(network).__name__ == "UNet2DModel"
    if is_unconditional_unet and settings.objective == "ddpm" and not as_adapter:
        # The pipeline takes the size of its pictures from here.
        _, height, width = target_shape
        network.register_to_config(sample_size=height if height == width else [height, width])
        network.save_config(folder)
        lines.append(diffusers_export.save_unconditional_index(network, folder, shown_as))
    return "\n".join([*lines, *_condition_comments(caller)])


def base_lines(task: Task, model: nn.Module, base: Mapping[str, Any]) -> list[str]:
    """Returns the Python that makes the `base_model` of a single network's adapters. `base` is the run's record."""
    if isinstance(model, TextToImage):
        return []
    if type(task).model_factory is not DiffusionTask.model_factory or not task.settings.pretrained_name:
        return [f"# base_model is the model that task.model builds from {base['name']}."]
    pretrained = find_pretrained(task.settings.model, task.settings.model_args | {"revision": base["revision"]})
    return [f"base_model = {diffusers_export.loading_call(pretrained)}"]


def _save_text_to_image(
    settings: DiffusionSettings, model: TextToImage, folder: Path, *, as_adapter: bool, shown_as: str
) -> str:
    if settings.objective == "flow":
        raise JobError("A StableDiffusionPipeline cannot sample a model that was trained with task.objective: flow.")
    # The pipeline's other parts must come from the commit that the model was loaded from.
    base = find_pretrained(str(settings.model), settings.model_args | {"revision": model.tokenizer.revision})
    scheduler = scheduler_config(settings, "DDIMScheduler") | {"clip_sample": False}
    if not as_adapter:
        networks = Networks(unet=model.unet, vae=model.vae, text_encoder=model.text_encoder)
        return diffusers_export.save_pipeline(base, networks, scheduler, folder, shown_as)

    lines = diffusers_export.save_pipeline_lora(base, model.unet, folder, shown_as)
    scheduler_line = diffusers_export.save_scheduler(scheduler, folder, shown_as)
    if differs_from(settings, find_scheduler(base.name, base.revision)):
        warnings.warn(f"The adapters were trained on another schedule than {base.name}'s. Use theirs.", stacklevel=2)
        return f"{lines}\npipeline.scheduler = {scheduler_line}"
    return lines


def _only_network(model: nn.Module) -> Any:
    """Returns the diffusers model that has all of the model's weights."""
    parameters = set(model.parameters())
    for name, module in model.named_modules():
        if is_diffusers_model(module) and set(module.parameters()) == parameters:
            if name:
                warnings.warn(f"The `forward` of task.model is not exported, only its submodule {name}.", stacklevel=2)
            return module
    raise JobError(
        "task.model has weights outside its diffusers model, or several such models, so diffusers cannot open it. "
        "Call save_pretrained on the parts of raytrain_app.load(...).model."
    )


def _condition_comments(caller: Caller) -> list[str]:
    """diffusers' files have no place for these facts."""
    if caller.route is Route.NONE:
        return []
    place = (
        "as further channels after the noised sample" if caller.route is Route.CHANNELS else f"as {caller.route.value}"
    )
    comments = [f"# Pass x {place}."]
    if caller.settings.condition_dropout:
        comments.append(f"# For guidance, the null condition is x filled with {caller.null:g}.")
    return comments
