"""Counts a model's parameters by what becomes of them, and checks that the optimiser treats them alike on all ranks."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from raytrain_app.commands.dry_run.placement import ModelSize
from raytrain_app.config.resolved import ResolvedConfig, ResolvedOptim
from raytrain_app.engine.loop import Trainer
from raytrain_app.engine.optim.groups import Group, group_parameters
from raytrain_app.engine.precision import choose_precision
from raytrain_app.errors import JobError, format_list
from raytrain_app.finetune.adapt import adapt
from raytrain_app.finetune.frozen import NARROW_DTYPES, frozen_dtype, narrowable_parameters

_MAX_LISTED_NAMES = 3


def count_parameters(model: nn.Module, config: ResolvedConfig, device: torch.device) -> tuple[ModelSize, list[str]]:
    """Adapts a newly built model, and returns its size and a line about each of the optimiser's groups."""
    if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
        # A lazy parameter has no size. The trainer refuses it, with a message of its own.
        return ModelSize(trained=0, frozen=0), []
    adapt(model, config.finetune)
    groups = group_parameters(model, config.optim).groups
    dtype = frozen_dtype(config.finetune, choose_precision(config.train.precision, device))
    size = ModelSize(
        trained=_count(parameter for parameter in model.parameters() if parameter.requires_grad),
        frozen=_count(parameter for parameter in model.parameters() if not parameter.requires_grad),
        narrowed=_count(narrowable_parameters(model)) if dtype in NARROW_DTYPES else 0,
        muon=sum(_count(group.parameters.values()) for group in groups if group.optimizer == "muon"),
    )
    has_groups = bool(config.optim.groups) or config.optim.name == "muon"
    return size, list(_describe_groups(groups, config.optim)) if has_groups else []


def require_identical_weights(trainer: Trainer, optimizer_name: str) -> None:
    """Raises JobError if the ranks' updates have differed. Every rank must call it."""
    # Integer sums are exact, so only a difference in the weights can make them differ.
    checksums = [int(parameter.detach().view(torch.int32).sum()) for parameter in trainer.state.parameters]
    first, *others = trainer.group.all_gather_object(checksums)
    if any(other != first for other in others):
        raise JobError(
            f"optim.name: {optimizer_name} gave the workers different weights from the same gradients. Its step must "
            "not depend on the rank or the time, and must draw only from seeded or global generators."
        )


def _describe_groups(groups: Iterable[Group], settings: ResolvedOptim) -> Iterator[str]:
    for group in groups:
        own_lr = group.entry(settings).lr
        lr = settings.lr if own_lr is None else own_lr
        heading = "" if group.position is None else f"optim.groups.{group.position}: "
        names = format_list(group.parameters, _MAX_LISTED_NAMES)
        count = _count(group.parameters.values())
        yield f"{heading}{group.optimizer} updates {count:,} parameters at lr {lr:g}: {names}."


def _count(parameters: Iterable[Tensor]) -> int:
    return sum(parameter.numel() for parameter in parameters)
