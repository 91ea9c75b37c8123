"""Saves models in the forms that diffusers opens. Each function returns the Python that opens what it has written."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from raytrain_app.errors import JobError, format_list
from raytrain_app.integrations.diffusers_inputs import diffusers_class, stock_model
from raytrain_app.integrations.diffusers_models import Networks, Pretrained
from raytrain_app.integrations.extras import import_extra
from raytrain_app.integrations.huggingface import describe_failure
from raytrain_app.integrations.merging import MERGE_ADVICE
from raytrain_app.integrations.model_comparison import compare
from raytrain_app.integrations.saved_models import MAX_SHARD_SIZE

_COMMAND = "raytrain export"
_ADAPTER_NAME = "default"
_MAX_LISTED_NAMES = 5
# diffusers finds a file of this name by itself, except in its offline mode.
_LORA_FILE = "pytorch_lora_weights.safetensors"


def save_model(model: Any, folder: Path, shown_as: str) -> str:
    """Saves a model that has no adapter, and opens it again to check it."""
    if stock_model(model) is not None:
        # The configuration names the model's class, and a subclass that adds no `forward` is not needed to open it.
        model.__class__ = diffusers_class(model)
    name = type(model).__name__
    advice = "Build the model from a configuration that describes it, or open it with raytrain_app.load."
    try:
        model.save_pretrained(folder, max_shard_size=MAX_SHARD_SIZE)
        opened = type(model).from_pretrained(folder, ignore_mismatched_sizes=True, low_cpu_mem_usage=False)
    except (RuntimeError, TypeError, ValueError) as error:
        raise JobError(f"diffusers cannot save this {name} and open it ({describe_failure(error)}). {advice}") from None
    if names := compare(model, opened).different:
        raise JobError(
            f"diffusers would not open this model as it is, because it differs from a {name} of its configuration "
            f"in: {format_list(names, _MAX_LISTED_NAMES)}. {advice}"
        )
    module = type(model).__module__
    return f"{'diffusers' if module.startswith('diffusers.') else module}.{name}.from_pretrained({shown_as!r})"


def loading_call(base: Pretrained) -> str:
    """Returns the Python that loads the base as training did."""
    options = "".join(f", {key}={value!r}" for key, value in base.options.items() if value is not None)
    return f"diffusers.{base.class_name or 'StableDiffusionPipeline'}.from_pretrained({base.name!r}{options})"


def save_scheduler(config: Mapping[str, Any], folder: Path, shown_as: str) -> str:
    _build_scheduler(config).save_pretrained(folder)
    return f"diffusers.{config['_class_name']}.from_pretrained({shown_as!r})"


def save_unconditional_index(model: Any, folder: Path, shown_as: str) -> str:
    """Makes a pipeline of a folder that holds a UNet and a scheduler. diffusers finds both in the top folder."""
    index = {
        "_class_name": "DDPMPipeline",
        "_diffusers_version": import_extra("diffusers", needed_by=_COMMAND).__version__,
        "scheduler": ["diffusers", "DDPMScheduler"],
        "unet": ["diffusers", type(model).__name__],
    }
    (folder / "model_index.json").write_text(json.dumps(index, indent=2))
    return f"diffusers.DDPMPipeline.from_pretrained({shown_as!r})"


def save_pipeline(
    base: Pretrained, networks: Networks, scheduler: Mapping[str, Any], folder: Path, shown_as: str
) -> str:
    """Saves the base pipeline with these parts in place of its own. Its tokenizer and its safety checker stay."""
    pipeline_class = import_extra("diffusers", needed_by=_COMMAND).StableDiffusionPipeline
    # The pipeline insists on this offset. It has no effect on trailing timesteps.
    parts = networks._asdict() | {"scheduler": _build_scheduler({**scheduler, "steps_offset": 1})}
    try:
        pipeline = pipeline_class.from_pretrained(base.name, **parts, **base.options)
    except (OSError, ValueError) as error:
        raise JobError(f"Cannot load the other parts of {base.name} ({describe_failure(error)}).") from None
    pipeline.save_pretrained(folder, max_shard_size=MAX_SHARD_SIZE)
    return f"diffusers.StableDiffusionPipeline.from_pretrained({shown_as!r})"


def save_pipeline_lora(base: Pretrained, unet: Any, folder: Path, shown_as: str) -> str:
    """The file carries peft's configuration. Without it, diffusers would take alpha to be the rank."""
    peft = import_extra("peft", needed_by=_COMMAND)
    pipeline_class = import_extra("diffusers", needed_by=_COMMAND).StableDiffusionPipeline
    pipeline_class.save_lora_weights(
        folder,
        weight_name=_LORA_FILE,
        unet_lora_layers=peft.get_peft_model_state_dict(unet, save_embedding_layers=False),
        unet_lora_adapter_metadata=unet.peft_config[_ADAPTER_NAME].to_dict(),
    )
    weights, alphas, metadata = pipeline_class.lora_state_dict(
        str(folder), weight_name=_LORA_FILE, return_lora_metadata=True
    )
    load = partial(pipeline_class.load_lora_into_unet, weights, alphas, adapter_name=_ADAPTER_NAME, metadata=metadata)
    _require_same_adapters(unet, load)
    return f"pipeline = {loading_call(base)}\npipeline.load_lora_weights({shown_as!r}, weight_name={_LORA_FILE!r})"


def save_model_lora(model: Any, folder: Path, shown_as: str) -> str:
    """Only some of diffusers' models load adapters themselves. Those of the others are saved for peft."""
    if hasattr(model, "save_lora_adapter"):
        model.save_lora_adapter(folder, adapter_name=_ADAPTER_NAME)
        options = {"prefix": None, "weight_name": _LORA_FILE, "adapter_name": _ADAPTER_NAME}
        _require_same_adapters(model, lambda opened: opened.load_lora_adapter(str(folder), **options))
        return f"base_model.load_lora_adapter({shown_as!r}, prefix=None, weight_name={_LORA_FILE!r})"

    from safetensors.torch import save_file

    peft = import_extra("peft", needed_by=_COMMAND)
    weights = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    weights = {f"base_model.model.{name}": tensor.contiguous() for name, tensor in weights.items()}
    save_file(weights, folder / peft.utils.SAFETENSORS_WEIGHTS_NAME, metadata={"format": "pt"})
    model.peft_config[_ADAPTER_NAME].save_pretrained(str(folder))
    _require_same_adapters(model, lambda opened: peft.PeftModel.from_pretrained(opened, str(folder)))
    return f"peft.PeftModel.from_pretrained(base_model, {shown_as!r})"


def _require_same_adapters(model: Any, load: Callable[[Any], Any]) -> None:
    """Has `load` add the saved adapters to a new model. diffusers only logs a weight that it finds no place for."""
    opened = type(model).from_config(model.config)
    try:
        load(opened)
    except (RuntimeError, TypeError, ValueError) as error:
        raise JobError(f"diffusers cannot open these adapters ({describe_failure(error)}). {MERGE_ADVICE}") from None
    if names := [name for name in compare(model, opened).different if ".lora_" in name or name.endswith(".scaling")]:
        raise JobError(
            f"diffusers would open other adapters than these: {format_list(names, _MAX_LISTED_NAMES)}. {MERGE_ADVICE}"
        )


def _build_scheduler(config: Mapping[str, Any]) -> Any:
    scheduler_class = getattr(import_extra("diffusers", needed_by=_COMMAND), config["_class_name"])
    return scheduler_class.from_config(dict(config))
