"""Freezes a model's weights and adds its adapters."""

from torch import nn

from raytrain_app.config.finetune import Finetune
from raytrain_app.integrations.lora import add_lora
from raytrain_app.utils.patterns import matching_names


def adapt(model: nn.Module, settings: Finetune) -> None:
    """Changes the model in place, so that it keeps its class, its attributes and the signature of its `forward`."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for pattern in settings.freeze:
        for name in matching_names(pattern, parameters, key="finetune.freeze"):
            parameters[name].requires_grad_(False)
    if settings.lora is not None:
        add_lora(adapted_part(model), settings.lora)


def adapted_part(model: nn.Module) -> nn.Module:
    """Returns the module that gets the adapters. A model of several networks names one of them in `lora_target`."""
    return model.get_submodule(getattr(model, "lora_target", ""))
