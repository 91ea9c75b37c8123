"""Saves models in the forms that diffusers opens. Each function returns the Python that opens what it has written."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from raytrain_app.errors import JobError
from raytrain_app.integrations.diffusers_models import Networks, Pretrained
from raytrain_app.integrations.extras import import_extra
from raytrain_app.integrations.huggingface import describe_failure

_COMMAND = "raytrain export"
_ADAPTER_NAME = "default"
# diffusers finds a file of this name by itself, except in its offline mode.
_LORA_FILE = "pytorch_lora_weights.safetensors"


def save_model(model: Any, folder: Path, shown_as: str) -> str:
    model.save_pretrained(folder)
    return f"diffusers.{type(model).__name__}.from_pretrained({shown_as!r})"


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
    pipeline.save_pretrained(folder)
    return f"diffusers.StableDiffusionPipeline.from_pretrained({shown_as!r})"


def save_pipeline_lora(base: Pretrained, unet: Any, folder: Path, shown_as: str) -> str:
    """The file carries peft's configuration. Without it, diffusers would take alpha to be the rank."""
    peft = import_extra("peft", needed_by=_COMMAND)
    import_extra("diffusers", needed_by=_COMMAND).StableDiffusionPipeline.save_lora_weights(
        folder,
        weight_name=_LORA_FILE,
        unet_lora_layers=peft.get_peft_model_state_dict(unet, save_embedding_layers=False),
        unet_lora_adapter_metadata=unet.peft_config[_ADAPTER_NAME].to_dict(),
    )
    revision = f", revision={base.revision!r}" if base.revision else ""
    return (
        f"pipeline = diffusers.StableDiffusionPipeline.from_pretrained({base.name!r}{revision})\n"
        f"pipeline.load_lora_weights({shown_as!r}, weight_name={_LORA_FILE!r})"
    )


def save_model_lora(model: Any, folder: Path, shown_as: str) -> str:
    """Only some of diffusers' models load adapters themselves. Those of the others are saved for peft."""
    if hasattr(model, "save_lora_adapter"):
        model.save_lora_adapter(folder, adapter_name=_ADAPTER_NAME)
        return f"base_model.load_lora_adapter({shown_as!r}, prefix=None, use_safetensors=True)"

    from safetensors.torch import save_file

    peft = import_extra("peft", needed_by=_COMMAND)
    weights = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    weights = {f"base_model.model.{name}": tensor.contiguous() for name, tensor in weights.items()}
    save_file(weights, folder / peft.utils.SAFETENSORS_WEIGHTS_NAME, metadata={"format": "pt"})
    model.peft_config[_ADAPTER_NAME].save_pretrained(str(folder))
    return f"peft.PeftModel.from_pretrained(base_model, {shown_as!r})"


def _build_scheduler(config: Mapping[str, Any]) -> Any:
    scheduler_class = getattr(import_extra("diffusers", needed_by=_COMMAND), config["_class_name"])
    return scheduler_class.from_config(dict(config))
