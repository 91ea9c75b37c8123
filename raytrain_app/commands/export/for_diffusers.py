"""Writes a model or a pipeline of diffusers, or its LoRA weights. The diffusion task knows how to save those."""

import warnings

from torch import nn

from raytrain_app.commands.export.request import Request
from raytrain_app.errors import JobError, format_list
from raytrain_app.finetune.adapt import adapted_part
from raytrain_app.inference import Trained
from raytrain_app.integrations.library_models import bare_model, derives_from
from raytrain_app.integrations.merging import MERGE_ADVICE, ROUNDED_BASE_WARNING, merge_adapters
from raytrain_app.tasks.diffusion.exporting import base_lines, save_pretrained

_MAX_LISTED_NAMES = 5


def applies_to(model: nn.Module) -> bool:
    return any(derives_from(module, "diffusers", "ModelMixin") for module in model.modules())


def write(request: Request) -> str:
    trained = request.trained
    if request.as_adapter:
        _require_adapter_alone(trained)
        if trained.meta["finetune"]["frozen_dtype"] == "bf16":
            request.warn(ROUNDED_BASE_WARNING)
    else:
        merge_adapters(trained.model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        usage = save_pretrained(
            trained.task,
            bare_model(trained.model),
            request.folder,
            as_adapter=request.as_adapter,
            shown_as=request.shown_as,
        )
    for warning in caught:
        if issubclass(warning.category, UserWarning):
            request.warn(str(warning.message))
    first_lines = base_lines(trained.task, trained.model, trained.meta["base"]) if request.as_adapter else []
    return "\n".join([*first_lines, usage])


def _require_adapter_alone(trained: Trained) -> None:
    """A LoRA file of diffusers holds only the adapter's own weights, so all else must be as the base has it."""
    base = trained.meta.get("base")
    if base is None or trained.meta["finetune"]["lora"] is None:
        raise JobError(f"The adapter did not come from finetune.lora, so its base cannot be checked. {MERGE_ADVICE}")
    if not derives_from(bare_model(adapted_part(trained.model)), "diffusers", "ModelMixin"):
        raise JobError(f"The adapter was added to a module of your own, which diffusers does not have. {MERGE_ADVICE}")
    if base["name"] is None:
        raise JobError(f"The adapter's base has no name or folder that it could be loaded from. {MERGE_ADVICE}")
    trained_names = [name for name, parameter in trained.model.named_parameters() if parameter.requires_grad]
    other_names = [*base["changed"], *base["stored"], *(name for name in trained_names if ".lora_" not in name)]
    if other_names:
        raise JobError(
            f"A LoRA file cannot hold these weights, which are not those of {base['name']}: "
            f"{format_list(other_names, _MAX_LISTED_NAMES)}. {MERGE_ADVICE}"
        )
