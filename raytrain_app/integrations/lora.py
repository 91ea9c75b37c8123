"""Adds LoRA adapters to a model with peft, which is an optional dependency."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from raytrain_app.integrations.extras import import_extra


def add_lora(model: nn.Module, options: Mapping[str, Any]) -> None:
    """Adds the adapter `default` in place, and freezes the rest. `options` are those of `peft.LoraConfig`."""
    peft = import_extra("peft", needed_by="finetune.lora")
    peft.inject_adapter_in_model(peft.LoraConfig(**options), model)
