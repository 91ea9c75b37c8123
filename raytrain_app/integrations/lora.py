"""Adds LoRA adapters to a model with peft, which is an optional dependency."""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from raytrain_app.errors import JobError, format_list, suggest_nearest
from raytrain_app.integrations.lora_config import KEY, import_peft, lora_config

_ADAPTER = "default"
# For these values of `task_type`, peft also trains whichever of these heads the model has.
_HEADS = {"SEQ_CLS": ("classifier", "score"), "TOKEN_CLS": ("classifier", "score"), "QUESTION_ANS": ("qa_outputs",)}
# peft warns that it has set this option to suit a layer, such as GPT-2's Conv1D, which leaves nothing to do.
_SETTLED_WARNING = "fan_in_fan_out"
_MAX_LISTED_LAYERS = 3


def add_lora(model: nn.Module, options: Mapping[str, Any]) -> list[str]:
    """Adds the adapter `default` in place, and freezes the rest. Returns warnings for the user.

    `options` are those of `peft.LoraConfig`. The model ends up as it would inside the result of `get_peft_model`.
    """
    if any("peft_config" in vars(module) for module in model.modules()):
        raise JobError(
            f"{KEY}: task.model already has peft adapters. To go on training those, leave {KEY} out. To train new "
            "ones on top, merge the old ones first, with `raytrain export --merge` or peft's merge_and_unload."
        )
    peft = import_peft()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        config = lora_config(options)
        unknown_names = dict(_unknown_names(model, options))
        # The wrappers for other task types change nothing in the model, and need methods that a user's model lacks.
        wrap = peft.get_peft_model if options.get("task_type") in _HEADS else peft.PeftModel
        layer_names = _layer_names(model)
        try:
            wrap(model, config)
        except (KeyError, TypeError, ValueError, re.error) as error:
            reason = next(iter(unknown_names.values()), None) or _describe_failure(error, config, layer_names)
            raise JobError(reason) from None

    for (option, name), reason in unknown_names.items():
        # In a mixture of experts, peft turns the names that the experts' layers once had into fused parameters.
        is_converted = option == "target_modules" and config.target_parameters and name not in config.target_modules
        if not is_converted:
            raise JobError(reason)
    _require_listed_layers(model, options.get("layers_to_transform"))
    if getattr(config, "target_modules_to_tie", None):
        raise JobError(
            f"{KEY}.ensure_weight_tying: peft ties the embedding's adapters through their memory alone, which moving "
            "or loading them undoes. List the embedding in modules_to_save, or leave ensure_weight_tying out."
        )
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.layer.MultiheadAttention):
            module.forward = partial(_attend, module)

    messages = [str(each.message) for each in caught if issubclass(each.category, UserWarning | RuntimeWarning)]
    messages = [f"{KEY}: {message}" for message in messages if _SETTLED_WARNING not in message]
    return [*dict.fromkeys(messages), *_bypassed_adapter_warnings(model)]


def _unknown_names(model: nn.Module, options: Mapping[str, Any]) -> Iterator[tuple[tuple[str, str], str]]:
    """Yields each option and listed name that matches nothing, with an error message. peft ignores such a name."""
    module_names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    parameter_names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    optional_heads = _HEADS.get(options.get("task_type") or "", ())
    for option in ("target_modules", "exclude_modules", "modules_to_save", "target_parameters"):
        names = options.get(option) or ()
        is_parameter = option == "target_parameters"
        known_names = parameter_names if is_parameter else module_names
        for name in () if isinstance(names, str) else names:
            if name in optional_heads and option == "modules_to_save":
                continue
            if not any(f".{known}".endswith(f".{name}") for known in known_names):
                depth = name.count(".") + 1
                endings = dict.fromkeys(".".join(known.split(".")[-depth:]) for known in known_names if known)
                noun = "parameter" if is_parameter else "module"
                text = f"{KEY}.{option}: no {noun}'s name ends in {name!r}. {suggest_nearest(name, endings)}"
                yield (option, name), text


def _require_listed_layers(model: nn.Module, indices: int | Sequence[int] | None) -> None:
    """peft ignores an index that no layer has, as long as another one matches."""
    if not isinstance(indices, Sequence):
        return
    adapted_names = [name for name, module in model.named_modules() if hasattr(module, "lora_A")]
    name_parts = {part for name in adapted_names for part in name.split(".")}
    if idle_indices := [str(index) for index in indices if str(index) not in name_parts]:
        raise JobError(
            f"{KEY}.layers_to_transform: no layer with the index {format_list(idle_indices)} has a module to adapt. "
            "The indices count from 0, and none may be negative."
        )


def _layer_names(model: nn.Module) -> list[str]:
    """Returns the distinct endings of the names of the layers that have a matrix."""
    names = [name.split(".")[:-1] for name, parameter in model.named_parameters() if parameter.ndim > 1]
    # A number alone, as in a Sequential, would tell the user little.
    endings = [parts[-2:] if parts[-1].isdigit() else parts[-1:] for parts in names if parts]
    return list(dict.fromkeys(".".join(ending) for ending in endings))


def _describe_failure(error: Exception, config: Any, layer_names: Sequence[str]) -> str:
    advice = f"Give all-linear, or a list of names from: {format_list(layer_names)}."
    if config.target_modules is None and not config.target_parameters:
        return f"{KEY}.target_modules: peft has no default for this model. {advice}"
    # peft prints the whole of a module that it cannot adapt.
    reason = re.sub(r"(?s)^(Target module \w+)\(.*\)( is not supported)", r"\1\2", str(error))
    is_unmatched = isinstance(error, re.error) or "not found in the base model" in reason
    if is_unmatched and isinstance(config.target_modules, str):
        return (
            f"{KEY}.target_modules: {config.target_modules!r} matches no module. A single string is a regular "
            f"expression, which must match a whole name. {advice}"
        )
    return f"{KEY}: peft cannot adapt task.model. {reason}"


def _attend(layer: Any, *args: Any, **kwargs: Any) -> Any:
    """The forward pass of an adapted `nn.MultiheadAttention`, which leaves the base's weights alone.

    peft adds the adapters to those weights and subtracts them again in each pass. The rounding would build up, so the
    base would depend on how many passes a run has made. It also subtracts them in place from the output projection
    that the backward pass still needs, which makes the gradients inexact.
    """
    attention = layer.base_layer
    if layer.disable_adapters or layer.merged:
        return attention(*args, **kwargs)
    weights = {
        "in_proj_weight": attention.in_proj_weight + layer.get_delta_weight(_ADAPTER),
        "out_proj.base_layer.weight": attention.out_proj.weight + attention.out_proj.get_delta_weight(_ADAPTER),
    }
    return torch.func.functional_call(attention, weights, args, kwargs)


def _bypassed_adapter_warnings(model: nn.Module) -> Iterator[str]:
    names = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.MultiheadAttention)
        and hasattr(module.out_proj, "base_layer")
        and not name.endswith("base_layer")
    ]
    if names:
        yield (
            f"{KEY}: the adapters on out_proj have no effect in {format_list(names, _MAX_LISTED_LAYERS)}, because "
            "nn.MultiheadAttention reads that layer's weight without calling it. To adapt the attention, list "
            f"{names[0].rpartition('.')[2]} itself in target_modules. Otherwise set exclude_modules: [out_proj]."
        )
