"""Compares a trained model with what a library makes of its exported folder, so that no difference goes unnoticed."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from raytrain_app.integrations.merging import is_adapted_layer

# peft runs its copy of a layer in `modules_to_save`, and never the original beside it.
_COPY = re.compile(r"\.modules_to_save\.[^.]+")
_UNUSED_ORIGINAL = re.compile(r"\.original_module\b")
# A base that peft changes as it loads, as PiSSA does, comes out the same only up to rounding.
_RELATIVE_TOLERANCE = 1e-6
_ABSOLUTE_TOLERANCE = 1e-7
# These settings of a model's configuration do not change its logits, or are passed when the adapter is opened.
_IDLE_SETTING = re.compile(
    r"_.*|.*drop.*|.*_token_id|.*label.*|output_.*|.*loss.*|use_cache|dtype|architectures|transformers_version"
    r"|problem_type|return_dict|initializer_range"
)


class Comparison(NamedTuple):
    # These name the tensors and the layers that differ, or that only one of the models has.
    different: list[str]
    # The trained model has these tensors of the other, rounded to 16 bits.
    rounded: list[str]


def compare(trained: nn.Module, opened: nn.Module) -> Comparison:
    ours = contents(trained)
    theirs = contents(opened)
    comparison = Comparison(different=[], rounded=[])
    for name in dict.fromkeys([*ours, *theirs]):
        our_value = ours.get(name)
        their_value = theirs.get(name)
        if not isinstance(our_value, Tensor) or not isinstance(their_value, Tensor):
            if type(our_value) is not type(their_value) or our_value != their_value:
                comparison.different.append(name)
        elif not _is_same(our_value, their_value):
            is_rounded = _is_rounded(our_value, their_value)
            (comparison.rounded if is_rounded else comparison.different).append(name)
    return comparison


def contents(model: Any) -> dict[str, Any]:
    """Returns what decides the model's output, by name: its tensors, its kinds of layer and its adapters' scales."""
    values: dict[str, Any] = dict(model.state_dict())
    for name, module in model.named_modules():
        if is_adapted_layer(module):
            values[f"{name}.scaling"] = list(getattr(module, "scaling", {}).values())
        elif next(module.children(), None) is None:
            values[name] = type(module).__name__
    return {_COPY.sub("", name): value for name, value in values.items() if not _UNUSED_ORIGINAL.search(name)}


def different_settings(trained: Mapping[str, Any], opened: Mapping[str, Any]) -> list[str]:
    """Returns the keys at which two configurations differ in a way that may change the model's output."""
    keys = []
    for key in sorted(trained.keys() & opened.keys(), key=str):
        if _IDLE_SETTING.fullmatch(str(key)):
            continue
        is_configuration = isinstance(trained[key], Mapping) and "model_type" in trained[key]
        if is_configuration and isinstance(opened[key], Mapping):
            keys += [f"{key}.{inner}" for inner in different_settings(trained[key], opened[key])]
        elif trained[key] != opened[key]:
            keys.append(key)
    return keys


def _is_same(ours: Tensor, theirs: Tensor) -> bool:
    if ours.shape != theirs.shape:
        return False
    theirs = theirs.to(ours.dtype)
    return torch.equal(ours, theirs) or torch.allclose(
        ours, theirs, rtol=_RELATIVE_TOLERANCE, atol=_ABSOLUTE_TOLERANCE, equal_nan=True
    )


def _is_rounded(ours: Tensor, theirs: Tensor) -> bool:
    if ours.shape != theirs.shape or not ours.is_floating_point():
        return False
    return any(torch.equal(ours, theirs.to(dtype).to(ours.dtype)) for dtype in (torch.bfloat16, torch.float16))
