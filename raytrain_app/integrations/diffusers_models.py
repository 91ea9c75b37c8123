"""Loads a diffusers model or a Stable Diffusion pipeline by its folder or Hub name, and reads its scheduler's file."""

import inspect
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from raytrain_app.errors import JobError, format_list, suggest_nearest
from raytrain_app.integrations.extras import import_extra
from raytrain_app.integrations.hub import pinned_revision
from raytrain_app.integrations.huggingface import describe_failure, from_pretrained

_KEY = "task.model"
_TEXT_TO_IMAGE_CLASS = "StableDiffusionPipeline"
_SCHEDULER_FILE = "scheduler_config.json"
# These entries of `task.model_args` choose the files. Any other one replaces a value of the model's configuration.
_PIPELINE_OPTIONS = ("revision", "variant")
_MODEL_OPTIONS = (*_PIPELINE_OPTIONS, "subfolder", "ignore_mismatched_sizes", "low_cpu_mem_usage")


class Networks(NamedTuple):
    """The networks of a Stable Diffusion pipeline."""

    unet: nn.Module
    vae: nn.Module
    text_encoder: nn.Module


@dataclass(frozen=True)
class Pretrained:
    """What a folder or a Hub name holds."""

    name: str
    # These are the keyword arguments of `from_pretrained`.
    options: dict[str, Any]
    # A single denoiser has a class. A Stable Diffusion pipeline has the contents of its model_index.json instead.
    class_name: str | None = None
    index: dict[str, Any] | None = None

    @property
    def is_text_to_image(self) -> bool:
        return self.index is not None

    @property
    def revision(self) -> str | None:
        """While a run's model is built again, this is the commit from which it was first loaded."""
        return pinned_revision(self.name) or self.options.get("revision")

    def load_denoiser(self) -> nn.Module:
        model_class = _model_class(self.class_name)
        _check_options(self.options, [*_MODEL_OPTIONS, *inspect.signature(model_class).parameters])
        return self._load(model_class, **self.options)

    def load_networks(self) -> Networks:
        """Loads the parts of a pipeline that training needs. Its safety checker is not one of them."""
        assert self.index is not None, "only a pipeline has several networks"
        class_names = {part: self.index[part][1] for part in Networks._fields}
        if class_names["vae"] != "AutoencoderKL":
            raise JobError(f"{_KEY}: the VAE of {self.name} is an {class_names['vae']}. It must be an AutoencoderKL.")
        unet = self._load(_model_class(class_names["unet"]), subfolder="unet", **self.options)
        vae = self._load(_model_class(class_names["vae"]), subfolder="vae", **self.options)
        text_encoder = from_pretrained(
            class_names["text_encoder"], self.name, _KEY, subfolder="text_encoder", dtype=torch.float32, **self.options
        )
        if getattr(text_encoder.config, "use_attention_mask", False):
            raise JobError(f"{_KEY}: the text encoder of {self.name} needs an attention mask, and is given only ids.")
        return Networks(unet=unet, vae=vae, text_encoder=text_encoder)

    def _load(self, model_class: Any, **options: Any) -> nn.Module:
        try:
            return model_class.from_pretrained(self.name, **options)
        except MemoryError:
            raise
        except Exception as error:
            # A damaged file or a wrong option raises an exception of whichever library met it.
            reason = describe_failure(error)
            raise JobError(f"{_KEY}: cannot load {self.name} ({reason}). Check it, and task.model_args.") from None


def find_pretrained(name: str, model_args: Mapping[str, Any]) -> Pretrained:
    """Reads only small JSON files. Of a pipeline that has just one network, the result is that network."""
    options = dict(model_args)
    revision = pinned_revision(name) or options.get("revision")
    index = None if options.get("subfolder") else _read_json(name, "model_index.json", revision)
    if index is not None and index.get("_class_name") == _TEXT_TO_IMAGE_CLASS:
        _check_options(options, list(_PIPELINE_OPTIONS))
        return Pretrained(name, options, index=index)
    if index is not None:
        part = _only_network(name, index)
        # Older pipelines keep all their files in the top folder.
        if _read_json(name, f"{part}/config.json", revision) is not None:
            options["subfolder"] = part

    file_name = f"{options['subfolder']}/config.json" if options.get("subfolder") else "config.json"
    config = _read_json(name, file_name, revision)
    if config is None or "_class_name" not in config:
        # huggingface_hub reports a refusal or a lost connection as a file that is missing from its cache.
        doubt = "" if os.path.isdir(name) else " It is no folder, and the Hub may be out of reach or need a login."
        raise JobError(
            f"{_KEY}: found no {file_name} of a diffusers model in {name}.{doubt} Give the folder or the Hugging Face "
            "name of a model or a pipeline, or a class as in diffusers:UNet2DModel."
        )
    return Pretrained(name, options, class_name=config["_class_name"])


def find_scheduler(name: str, revision: str | None = None) -> dict[str, Any] | None:
    """Returns the configuration of the scheduler that is stored with a model or with its pipeline, or None."""
    file_names = [f"scheduler/{_SCHEDULER_FILE}", _SCHEDULER_FILE]
    if Path(name, "../model_index.json").is_file():
        file_names.append(f"../scheduler/{_SCHEDULER_FILE}")
    configs = (_read_json(name, file_name, revision) for file_name in file_names)
    return next((config for config in configs if config is not None), None)


def describe(model: Any) -> dict[str, Any]:
    """Returns JSON values from which `rebuild` makes the model again, without its weights."""
    config = json.loads(model.to_json_string())
    config.pop("_name_or_path", None)
    return config


def rebuild(description: Mapping[str, Any]) -> nn.Module:
    return _model_class(description["_class_name"]).from_config(dict(description))


def _only_network(name: str, index: Mapping[str, Any]) -> str:
    parts = [part for part, entry in index.items() if isinstance(entry, list) and all(entry) and part != "scheduler"]
    if len(parts) == 1:
        return parts[0]
    denoiser = "transformer" if "transformer" in parts else "unet"
    raise JobError(
        f"{_KEY}: {name} is a {index.get('_class_name')}, with {format_list(parts)}. Of pipelines with several parts, "
        f"only a {_TEXT_TO_IMAGE_CLASS} can be trained from pictures. To train its denoiser on latents that you have "
        f"computed, set task.model_args.subfolder to {denoiser}."
    )


def _check_options(options: Mapping[str, Any], known_names: list[str]) -> None:
    """diffusers passes over a keyword that it does not know."""
    for option in options:
        if option not in known_names:
            suggestion = suggest_nearest(option, known_names)
            raise JobError(f"task.model_args.{option}: the model takes no such argument. {suggestion}")


def _model_class(class_name: Any) -> Any:
    diffusers = import_extra("diffusers", needed_by=_KEY)
    model_class = getattr(diffusers, str(class_name), None)
    if not (isinstance(model_class, type) and issubclass(model_class, diffusers.ModelMixin)):
        raise JobError(f"{_KEY}: diffusers has no model called {class_name}. Upgrade it, or load it in a factory.")
    return model_class


def _read_json(name: str, file_name: str, revision: str | None) -> dict[str, Any] | None:
    """Returns a file of a folder or a Hub repository, or None if there is no such file."""
    path = os.path.join(name, file_name) if os.path.isdir(name) else _download(name, file_name, revision)
    if path is None or not os.path.isfile(path):
        return None
    try:
        content = json.loads(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        raise JobError(f"{_KEY}: cannot read {path} ({describe_failure(error)}). Repair it.") from None
    if not isinstance(content, dict):
        raise JobError(f"{_KEY}: {path} does not hold a JSON object. Repair it.")
    return content


def _download(name: str, file_name: str, revision: str | None) -> str | None:
    hub = import_extra("huggingface_hub", needed_by=_KEY)
    try:
        return hub.hf_hub_download(name, file_name, revision=revision)
    except hub.errors.EntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise JobError(
            f"{_KEY}: {name} is no folder, and cannot be read from Hugging Face ({describe_failure(error)}). "
            "Give a pretrained model's folder or name, or a class as in diffusers:UNet2DModel."
        ) from None
