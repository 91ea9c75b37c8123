"""Finds the sources of pretrained models that were loaded before their factory ran, as a module passed to `train` was.

Such a model remembers a name. Only loading that name again shows which of its weights are still the source's.
"""

from contextlib import suppress
from typing import Any

from torch import nn

from raytrain_app.integrations.diffusers_inputs import diffusers_class
from raytrain_app.integrations.huggingface import muted_warnings
from raytrain_app.integrations.library_models import library_class, outermost_models
from raytrain_app.integrations.recognition import pretrained_parameters


def load_sources_again(model: nn.Module) -> None:
    """Calls `from_pretrained` for each pretrained model, for `watch_loading` to see. It downloads nothing."""
    pretrained = pretrained_parameters(model)
    for module, model_class, name in _named_models(model):
        if name and not pretrained.isdisjoint(module.parameters()):
            # A source that cannot be loaded is no lasting one, so its weights are stored.
            with suppress(Exception), muted_warnings():
                model_class.from_pretrained(name, local_files_only=True)


def _named_models(model: nn.Module) -> list[tuple[nn.Module, Any, str | None]]:
    named = [(module, library_class(module), module.name_or_path) for module in outermost_models(model).values()]
    modules: list[Any] = list(model.modules())
    for module in modules:
        if model_class := diffusers_class(module):
            named.append((module, model_class, module.config.get("_name_or_path")))
    return named
