"""Turns `finetune.lora` into peft's `LoraConfig`, and refuses the options that a guarded run cannot honour."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from raytrain_app.errors import JobError, suggest_nearest
from raytrain_app.integrations.extras import import_extra

KEY = "finetune.lora"
_NEEDS_PREPARATION = "needs a pass over the data before training"
_NEEDS_OWN_LOSS = "needs a loss term of its own"
_NEEDS_QUANTISATION = "is for a quantised base, which is not supported"
_UNSUPPORTED_INITIALISATIONS = {
    "astra": _NEEDS_PREPARATION,
    "corda": _NEEDS_PREPARATION,
    "eva": _NEEDS_PREPARATION,
    "lora_ga": _NEEDS_PREPARATION,
    "loftq": _NEEDS_QUANTISATION,
}
_UNSUPPORTED_OPTIONS = {f"{name}_config": reason for name, reason in _UNSUPPORTED_INITIALISATIONS.items()} | {
    "alora_invocation_tokens": "works only through the forward pass of a PeftModel",
    "arrow_config": "routes between adapters that are already trained",
    "inference_mode": "would freeze the adapters",
    "kasa_config": _NEEDS_OWN_LOSS,
    "layer_replication": "changes the base's architecture",
    "megatron_config": "is for a sharded base, which is not supported",
    "monteclora_config": _NEEDS_OWN_LOSS,
    "runtime_config": "moves weights between devices, which the trainer does itself",
    "use_qalora": _NEEDS_QUANTISATION,
    "velora_config": "gives gradients that depend on how a batch is split",
}
_NAME_LISTS = ("modules_to_save", "target_parameters")
_NAME_LISTS_OR_REGEXES = ("target_modules", "exclude_modules")
_CHOICES = {"bias": ("none", "all", "lora_only"), "peft_type": ("LORA",)}


def import_peft() -> Any:
    return import_extra("peft", needed_by=KEY)


def lora_config(options: Mapping[str, Any]) -> Any:
    """Returns a new `LoraConfig`, or raises JobError. It needs no model."""
    config_class = import_peft().LoraConfig
    defaults = {field.name: field.default for field in dataclasses.fields(config_class)}
    for name, value in options.items():
        if name not in defaults:
            raise JobError(f"{KEY}.{name} is not an option of peft's LoraConfig. {_suggest_option(name, defaults)}")
        if expected := _expected_value(name, value, defaults[name]):
            raise JobError(f"{KEY}.{name} is {value!r}. It must be {expected}.")
        if reason := _why_unsupported(name, value):
            raise JobError(f"{KEY}.{name}: {value!r} {reason}. Leave it out.")
    try:
        # peft edits the lists and dicts that it is given.
        return config_class(**copy.deepcopy(dict(options)))
    except (TypeError, ValueError) as error:
        raise JobError(f"{KEY}: {error}") from None


def _suggest_option(name: str, known_names: Mapping[str, Any]) -> str:
    usual_names = {"rank": "r", "alpha": "lora_alpha", "dropout": "lora_dropout"}
    return suggest_nearest(usual_names.get(name, name), known_names)


def _expected_value(name: str, value: Any, default: Any) -> str | None:
    """Says what a wrong value should have been. peft checks few types, and reads any text as true."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    is_name_list = isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)
    if name == "r":
        return None if is_number and isinstance(value, int) and value > 0 else "a whole number above 0"
    if name == "lora_alpha":
        return None if is_number and value > 0 else "a number above 0"
    if name == "lora_dropout":
        return None if is_number and 0 <= value < 1 else "at least 0 and below 1"
    if name in _CHOICES:
        return None if value in _CHOICES[name] else " or ".join(_CHOICES[name])
    if name in _NAME_LISTS:
        return None if value is None or is_name_list else "a list of names"
    if name in _NAME_LISTS_OR_REGEXES:
        return None if isinstance(value, str | None) or is_name_list else "a list of names, or a regular expression"
    if name in ("rank_pattern", "alpha_pattern"):
        return None if isinstance(value, Mapping) else "a mapping from names to numbers"
    if name == "init_lora_weights":
        return None if isinstance(value, bool | str) else "true, false or the name of a method"
    if isinstance(default, bool) and not isinstance(value, bool):
        return "true or false"
    return None


def _why_unsupported(name: str, value: Any) -> str | None:
    if name == "init_lora_weights":
        return _UNSUPPORTED_INITIALISATIONS.get(value)
    # An empty dict switches some of these on, with their defaults. peft itself writes one for `loftq_config`.
    is_off = value is None or value is False or (name == "loftq_config" and not value)
    return None if is_off else _UNSUPPORTED_OPTIONS.get(name)
