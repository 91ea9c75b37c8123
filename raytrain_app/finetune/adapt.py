"""Freezes a model's weights and adds its adapters."""

from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase

from torch import nn

from raytrain_app.config.finetune import Finetune
from raytrain_app.core.notes import Note
from raytrain_app.errors import JobError, format_list
from raytrain_app.finetune.frozen import avoid_fused_encoders
from raytrain_app.finetune.notes import random_base_notes
from raytrain_app.integrations.lora import add_lora
from raytrain_app.integrations.recognition import pretrained_parameters
from raytrain_app.utils.patterns import matching_names

_FREEZE_KEY = "finetune.freeze"
_MAX_LISTED_NAMES = 4


def adapt(model: nn.Module, settings: Finetune, *, is_warm_started: bool = False) -> list[Note]:
    """Changes the model in place, so that it keeps its class, its attributes and the signature of its `forward`.

    The patterns are applied first, to the model's own names. Only one that matches none of those reaches the adapters.
    `is_warm_started` says that the model has an earlier run's weights, so that none is taken for a new, random one.
    """
    if not settings.is_active:
        return []
    parameters = dict(model.named_parameters(remove_duplicate=False))
    adapter_patterns = []
    if settings.lora is not None:
        adapter_patterns = [pattern for pattern in settings.freeze if not _matches_any(pattern, parameters)]
    own_patterns = [pattern for pattern in settings.freeze if pattern not in adapter_patterns]
    frozen_names = _freeze(model, own_patterns)
    tie_notes = list(_tie_notes(parameters, frozen_names))
    notes = list(tie_notes)

    if settings.lora is not None:
        part = adapted_part(model)
        trainable = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
        pretrained = pretrained_parameters(model)
        notes += _idle_pattern_notes(own_patterns, parameters, set(part.parameters()))
        notes += [Note(text) for text in add_lora(part, settings.lora)]
        avoid_fused_encoders(part)
        _freeze(model, adapter_patterns)
        if not is_warm_started:
            notes += random_base_notes(trainable, pretrained, model)

    if not any(parameter.requires_grad for parameter in model.parameters()):
        problem = f"{_FREEZE_KEY} leaves no parameter to train. Narrow its patterns, or add finetune.lora."
        raise JobError(" ".join([problem, *(note.text for note in tie_notes)]))
    return notes


def adapted_part(model: nn.Module) -> nn.Module:
    """Returns the module that gets the adapters. A model of several networks names one of them in `lora_target`."""
    name = getattr(model, "lora_target", "")
    try:
        return model.get_submodule(name)
    except AttributeError:
        raise JobError(f"task.model: its lora_target is {name!r}, which is not the name of a submodule.") from None


def _matches_any(pattern: str, names: Collection[str]) -> bool:
    return any(fnmatchcase(name, pattern) for name in names)


def _freeze(model: nn.Module, patterns: Sequence[str]) -> set[str]:
    """Returns the names that the patterns match. A tied parameter has several names, and any of them freezes it."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    names = {name for pattern in patterns for name in matching_names(pattern, parameters, key=_FREEZE_KEY)}
    for name in names:
        # A lazy parameter refuses the method `requires_grad_`.
        parameters[name].requires_grad = False
    return names


def _tie_notes(parameters: dict[str, nn.Parameter], frozen_names: Collection[str]) -> Iterator[Note]:
    matched = {parameter: name for name, parameter in parameters.items() if name in frozen_names}
    ties = [
        f"{name} (tied to {matched[parameter]})"
        for name, parameter in parameters.items()
        if parameter in matched and name not in frozen_names
    ]
    if ties:
        yield Note(
            f"{_FREEZE_KEY} also freezes {format_list(ties, _MAX_LISTED_NAMES)}. If that is meant, list both names."
        )


def _idle_pattern_notes(
    patterns: Sequence[str], parameters: dict[str, nn.Parameter], adapted: Collection[nn.Parameter]
) -> Iterator[Note]:
    other_names = [name for name, parameter in parameters.items() if parameter not in adapted]
    idle_patterns = [repr(pattern) for pattern in patterns if not _matches_any(pattern, other_names)]
    if idle_patterns:
        yield Note(
            f"{_FREEZE_KEY}: {format_list(idle_patterns)} has no effect, because finetune.lora decides what trains in "
            "the model that it adapts. To keep adapters off some layers, set its target_modules or exclude_modules."
        )
