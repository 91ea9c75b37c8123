"""Merges peft's adapters into a model's own weights.

peft's `merge_and_unload` needs a PeftModel, which a model with injected adapters is not. This asks each layer to merge.
"""

from collections import Counter
from typing import Any

from torch import nn

from raytrain_app.errors import JobError
from raytrain_app.integrations.huggingface import describe_failure
from raytrain_app.integrations.library_models import derives_from

MERGE_ADVICE = "Add --merge, which writes the whole model."
ROUNDED_BASE_WARNING = (
    "Training held the base in 16 bits, and the adapter will be opened on the base's own weights. If those have more "
    "bits, the outputs differ a little. With --merge they are the same."
)


def has_adapter(model: nn.Module) -> bool:
    return any(is_adapted_layer(module) or derives_from(module, "peft", "PeftModel") for module in model.modules())


def is_adapted_layer(module: nn.Module) -> bool:
    return derives_from(module, "peft", "BaseTunerLayer")


def is_copied_layer(module: nn.Module) -> bool:
    """Returns whether peft trains a copy of this layer or of some of its rows, as it does for `modules_to_save`."""
    return derives_from(module, "peft", "AuxiliaryTrainingWrapper")


def merge_adapters(model: Any) -> None:
    """Changes the model in place, and leaves none of peft's layers in it. A model without any stays as it is."""
    for module in model.modules():
        if derives_from(module, "peft", "PeftModel") and module.active_peft_config.is_prompt_learning:
            raise JobError("A learnt prompt is not a change of weights, and cannot be merged. Leave out --merge.")
    _untie_adapted_weights(model)
    _merge_children(model, prefix="")
    for module in model.modules():
        vars(module).pop("peft_config", None)
        # With this flag, which `add_adapter` sets, transformers and diffusers would save only an adapter.
        vars(module).pop("_hf_peft_config_loaded", None)


def _untie_adapted_weights(model: Any) -> None:
    """An adapter on a language model's head must not also change the embedding table that shares its weights."""
    layers = list(model.modules())
    uses = Counter(id(parameter) for layer in layers for parameter in layer.parameters(recurse=False))
    for base_layer in [layer.get_base_layer() for layer in layers if is_adapted_layer(layer)]:
        for name, parameter in list(base_layer.named_parameters(recurse=False)):
            if uses[id(parameter)] > 1:
                setattr(base_layer, name, nn.Parameter(parameter.detach().clone(), parameter.requires_grad))


def _merge_children(parent: nn.Module, prefix: str) -> None:
    for name, child in list(parent.named_children()):
        # Adapters on several parameters of one layer are nested.
        while is_adapted_layer(child) or is_copied_layer(child):
            child = _merged(child, f"{prefix}{name}")
            setattr(parent, name, child)
        _merge_children(child, prefix=f"{prefix}{name}.")


def _merged(layer: Any, name: str) -> nn.Module:
    try:
        if hasattr(layer, "unload_and_optionally_merge_module"):
            return layer.unload_and_optionally_merge_module(merge=True, safe_merge=True, adapter_names=None)
        layer.merge(safe_merge=True)
    except (NotImplementedError, ValueError, RuntimeError) as error:
        raise JobError(f"peft cannot merge {name} ({describe_failure(error)}). Leave out --merge.") from None
    return layer.base_layer
