"""Warnings about a model's frozen weights, which need the model as its factory built it."""

from collections.abc import Collection, Iterator

from torch import nn

from raytrain_app.core.notes import Note
from raytrain_app.errors import format_list

# Smaller frozen weights add too little to a run's folder to be worth a warning.
_LARGE_FROZEN_BYTES = 100_000_000
_FP32_BYTES = 4
_MAX_LISTED_LAYERS = 4


def random_base_notes(
    own_parameters: dict[str, nn.Parameter], pretrained: Collection[nn.Parameter], model: nn.Module
) -> Iterator[Note]:
    """Warns of the new layers that LoRA has frozen beside pretrained ones, such as a classifier's head.

    `own_parameters` are those that were trainable before the adapters were added, under the names that they had then.
    """
    # peft trains a copy of each module in `modules_to_save`, and keeps the frozen original beside it.
    replaced = {parameter for name, parameter in model.named_parameters() if ".original_module." in name}
    names = [
        name
        for name, parameter in own_parameters.items()
        if not parameter.requires_grad and parameter not in pretrained and parameter not in replaced
    ]
    if not pretrained or not names:
        return
    layers = list(dict.fromkeys(name.rpartition(".")[0] or name for name in names))
    yield Note(
        f"finetune.lora freezes {format_list(layers, _MAX_LISTED_LAYERS)}, which from_pretrained did not load. Unless "
        "you load those weights yourself, they keep their random values. To train them, list them in "
        f"finetune.lora.modules_to_save, as in [{layers[-1]}]."
    )


def stored_base_notes(model: nn.Module) -> Iterator[Note]:
    """Tells a job without `finetune` keys how to keep large frozen weights out of its run's folder."""
    frozen_count = sum(parameter.numel() for parameter in model.parameters() if not parameter.requires_grad)
    frozen_bytes = _FP32_BYTES * frozen_count
    if frozen_bytes >= _LARGE_FROZEN_BYTES:
        yield Note(
            f"Every checkpoint and export holds task.model's {frozen_bytes / 1e6:,.0f} MB of frozen weights. To store "
            f'only what trains, give a new run finetune.freeze: ["{_largest_frozen_pattern(model)}"].'
        )


def _largest_frozen_pattern(model: nn.Module) -> str:
    """Returns a pattern for the largest part of the model in which nothing trains."""
    sizes = {}
    for name, module in model.named_modules():
        parameters = list(module.parameters())
        if not any(parameter.requires_grad for parameter in parameters):
            sizes[f"{name}.*"] = sum(parameter.numel() for parameter in parameters)
    sizes |= {name: parameter.numel() for name, parameter in model.named_parameters() if not parameter.requires_grad}
    return max(sizes, key=sizes.__getitem__)
