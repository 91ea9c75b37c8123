"""Describes the optimiser's groups of parameters, and checks that it treats them alike on all ranks."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from raytrain_app.config.resolved import ResolvedConfig, ResolvedOptim
from raytrain_app.engine.loop import Trainer
from raytrain_app.engine.optim.groups import Group, group_parameters
from raytrain_app.errors import JobError, format_list
from raytrain_app.model_state.shards import is_sharded

_MAX_LISTED_NAMES = 3


def describe_groups(model: nn.Module, config: ResolvedConfig) -> list[str]:
    """Returns a line about each of the optimiser's groups, unless the job has just the usual one."""
    groups = group_parameters(model, config.optim).groups
    has_groups = bool(config.optim.groups) or config.optim.name == "muon"
    return list(_describe_groups(groups, config.optim)) if has_groups else []


def require_identical_weights(trainer: Trainer, optimizer_name: str) -> None:
    """Raises JobError if the ranks' updates have differed. Every rank must call it."""
    # Integer sums are exact, so only a difference in the weights can make them differ.
    whole = [parameter for parameter in trainer.state.parameters if not is_sharded(parameter)]
    checksums = [int(parameter.detach().view(torch.int32).sum()) for parameter in whole]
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
