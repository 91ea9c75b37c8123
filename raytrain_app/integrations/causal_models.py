"""Loads a causal language model by its Hugging Face name or folder, and rebuilds it for an export.

The name may also be that of a peft adapter, which names its base model.
"""

import copy
import inspect
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from raytrain_app.errors import JobError
from raytrain_app.integrations.huggingface import describe_failure, find_file, from_pretrained, import_transformers
from raytrain_app.integrations.recognition import language_model

_KEY = "task.model"
# A model's description is its configuration. That of an adapter is stored inside it, under this key.
_ADAPTER_KEY = "raytrain_adapter"
# Besides a model's own folder, these files of transformers read its configuration or the options of `from_pretrained`.
_SHARED_SOURCES = ("modeling_*.py", "configuration_utils.py", "masking_utils.py", "models/auto/auto_factory.py")


def adapter_base(name: str) -> str | None:
    """Returns the name of the base model if `name` holds only a peft adapter, and otherwise None."""
    if find_file(name, "config.json", _KEY):
        return None
    path = find_file(name, "adapter_config.json", _KEY)
    if path is None:
        return None
    try:
        base = json.loads(Path(path).read_bytes())["base_model_name_or_path"]
    except (ValueError, KeyError, TypeError):
        base = None
    if not base:
        raise JobError(f"{_KEY}: {path} names no base model. Set base_model_name_or_path in it.")
    return base


def load_config(name: str, arguments: Mapping[str, Any]) -> Any:
    return from_pretrained("AutoConfig", adapter_base(name) or name, _KEY, **arguments)


def load_model(name: str, /, **arguments: Any) -> nn.Module:
    """Loads the model, in fp32 unless the arguments give a `dtype`. Of an adapted model, only the adapter trains."""
    base = adapter_base(name)
    model = from_pretrained("AutoModelForCausalLM", base or name, _KEY, **({"dtype": torch.float32} | arguments))
    if base is None:
        return model
    peft = _import_peft()
    try:
        is_prompt = peft.PeftConfig.from_pretrained(name).is_prompt_learning
        # peft refuses to load a learnt prompt as trainable, although it trains like any other parameter.
        adapted = peft.PeftModel.from_pretrained(model, name, is_trainable=not is_prompt)
    except Exception as error:
        raise JobError(f"{_KEY}: cannot load the adapter {name} onto {base} ({describe_failure(error)}).") from None
    if is_prompt:
        adapted.prompt_encoder.requires_grad_(True)
    return adapted


def from_config(config: Any) -> nn.Module:
    """Builds a model with the layers of this configuration, and none of its weights."""
    return import_transformers(_KEY).AutoModelForCausalLM.from_config(copy.deepcopy(config))


def describe(model: Any) -> dict[str, Any]:
    """Returns JSON values from which `rebuild` makes a result of `load_model` again, without its weights."""
    base = language_model(model) or model
    description = json.loads(base.config.to_json_string(use_diff=False))
    if base is not model:
        # The adapter's target modules are a set.
        description[_ADAPTER_KEY] = json.loads(json.dumps(model.active_peft_config.to_dict(), default=sorted))
    return description


def rebuild(description: Mapping[str, Any]) -> nn.Module:
    transformers = import_transformers(_KEY)
    values = dict(description)
    adapter = values.pop(_ADAPTER_KEY, None)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**values))
    if adapter is None:
        return model
    peft = _import_peft()
    return peft.get_peft_model(model, peft.get_peft_config(adapter))


def context_length(config: Any) -> int | None:
    """Returns the length of the longest sequence that the model was made for, if its configuration gives one."""
    length = getattr(config.get_text_config(), "max_position_embeddings", None)
    # XLNet writes -1 for no limit.
    return length if length and length > 0 else None


def has_rotary_positions(config: Any) -> bool:
    """Returns whether the model computes its positions, so that it also runs on sequences beyond its context."""
    return bool(getattr(config.get_text_config(), "rope_parameters", None))


def unread_options(config: Any, names: Iterable[str]) -> list[str]:
    """Returns those of the names that transformers never reads for this kind of model.

    A configuration stores any keyword that it is given, and some models accept any, so neither reveals a misspelling.
    A name is therefore looked for in the library's source.
    """
    undeclared = [name for name in names if not hasattr(type(config), name) and name not in config.attribute_map]
    if not undeclared or not type(config).__module__.startswith("transformers."):
        return []
    library = Path(import_transformers(_KEY).__file__).parent
    files = list(Path(inspect.getfile(type(config))).parent.glob("*.py"))
    for pattern in _SHARED_SOURCES:
        files.extend(library.glob(pattern))
    words = set(re.findall(r"\w+", " ".join(file.read_text(encoding="utf-8") for file in files)))
    return [name for name in undeclared if name not in words]


def _import_peft() -> Any:
    try:
        import peft
    except ImportError:
        raise JobError(f"{_KEY} names a peft adapter. Run `pip install peft`.") from None
    return peft
