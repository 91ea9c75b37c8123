"""Merges LoRA adapters into a model's weights. peft offers that only on its own wrapper, which is not kept."""

from torch import nn

from raytrain_app.integrations.extras import import_extra


def merge_adapters(model: nn.Module) -> None:
    """Leaves the model with the layers and the names that it had before its adapters were added."""
    peft = import_extra("peft", needed_by="A model with adapters")
    for name, child in list(model.named_children()):
        if hasattr(type(child), "unload_and_optionally_merge_module"):
            unload = child.unload_and_optionally_merge_module
            setattr(model, name, unload(merge=True, safe_merge=True, adapter_names=None))
        elif isinstance(child, peft.tuners.tuners_utils.BaseTunerLayer):
            child.merge(safe_merge=True)
            setattr(model, name, child.get_base_layer())
        else:
            merge_adapters(child)
    vars(model).pop("peft_config", None)
