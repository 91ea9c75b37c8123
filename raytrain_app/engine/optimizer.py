"""The optimiser, with its learning rate schedule and its entries in a checkpoint. `optim/` holds its parts."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from raytrain_app.config.resolved import ResolvedConfig
from raytrain_app.engine.optim.built_in import BuiltInOptimizer
from raytrain_app.engine.optim.custom import CustomOptimizer, OptimizerFailed
from raytrain_app.engine.optim.groups import Group as ParameterGroup
from raytrain_app.engine.optim.groups import group_parameters
from raytrain_app.engine.optim.split import SplitOptimizer
from raytrain_app.engine.optim.split_trial import require_splittable
from raytrain_app.engine.optim.targets import Targets
from raytrain_app.engine.parallel.group import Group
from raytrain_app.engine.parallel.protocol import Parallel
from raytrain_app.engine.schedules import learning_rate
from raytrain_app.model_state.shards import RowShard

__all__ = ["OptimizerFailed", "ScheduledOptimizer"]
# These update each number by itself, so a rank can step its own rows. Any other optimiser gets whole tensors.
_ELEMENTWISE = ("adamw", "sgd")


class ScheduledOptimizer:
    """Updates this rank's part of the trained parameters. The keys of its state dict all begin with `optimizer`."""

    def __init__(self, model: nn.Module, config: ResolvedConfig, parallel: Parallel, group: Group) -> None:
        self._config = config
        self._group = group
        grouping = group_parameters(model, config.optim)
        # These are about the entries of `optim.groups` that have no effect on this model.
        self.notes = grouping.notes
        position_by_id = {id(parameter): index for index, parameter in enumerate(parallel.parameters)}
        members = [(each, name, parameter) for each in grouping.groups for name, parameter in each.parameters.items()]
        indices = {name: position_by_id[id(parameter)] for _, name, parameter in members}
        keep_whole = {indices[name] for each, name, _ in members if each.optimizer not in _ELEMENTWISE}
        self._targets = Targets(parallel, group, keep_whole)
        self.weights = self._targets.weights
        groups = [
            replace(each, parameters={name: self._targets.parameters[indices[name]] for name in each.parameters})
            for each in grouping.groups
        ]

        def entry(name: str, tensor: Tensor) -> Tensor | RowShard:
            return self._targets.entry(indices[name], tensor)

        self._optimizer: BuiltInOptimizer | CustomOptimizer
        if config.optim.is_built_in:
            self._optimizer = BuiltInOptimizer(groups, config.optim, entry)
        elif self.weights.divided_indices:
            self._optimizer = _split_optimizer(groups, entry, config)
        else:
            workers = config.scaling.workers
            if config.scaling.shard != "none" and isinstance(workers, list) and max(workers) > 1:
                # An elastic run that starts with one worker must not be refused only when it grows.
                require_splittable(groups, shapes={}, settings=config.optim)
            self._optimizer = CustomOptimizer(groups, config.optim, seed=config.run.seed)

    @property
    def inner(self) -> Optimizer:
        """torch's optimiser, or the first of the two that a Muon job has."""
        return self._optimizer.optimizers[0]

    def step(self, used_parameters: np.ndarray, *, update: int, lr_factor: float) -> float:
        """Applies the update of this number, counted from 0, and returns its learning rate.

        That is the rate which follows `optim.lr`, or the highest if every group has a rate of its own.
        """
        settings = self._config.optim
        lr = lr_factor * learning_rate(settings, update, total_steps=self._config.train.steps)
        rates = []
        with self._targets.updating(used_parameters):
            for param_group, peak_lr in self._optimizer.scheduled_groups():
                rates.append(lr * (peak_lr / settings.lr))
                param_group["lr"] = rates[-1]
            self._optimizer.step(update)
        return lr if lr in rates else max(rates)

    def state_tensors(self) -> list[Tensor]:
        """Returns the tensors that must be finite for the state to be saved."""
        return self._optimizer.state_tensors()

    def prepare_state_dict(self) -> None:
        """Tells the ranks what the others hold of a user's optimiser, if that is split. Every rank must call it."""
        if not isinstance(self._optimizer, SplitOptimizer):
            return
        with self._group.sync_errors("while saving the optimiser"):
            description = self._optimizer.describe_part()
        self._optimizer.take_descriptions(self._group.all_gather_object(description))

    def state_dict(self) -> dict[str, Any]:
        """Returns JSON values, and live tensors or this rank's rows of them."""
        return self._optimizer.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """The model's weights must have been loaded first."""
        self._optimizer.load_state_dict(state_dict)


def _split_optimizer(
    groups: list[ParameterGroup], entry: Callable[[str, Tensor], Tensor | RowShard], config: ResolvedConfig
) -> SplitOptimizer:
    entries = {name: entry(name, parameter) for group in groups for name, parameter in group.parameters.items()}
    shards = {name: shard for name, shard in entries.items() if isinstance(shard, RowShard)}
    shapes = {name: shard.shape for name, shard in shards.items()}
    require_splittable(groups, shapes, config.optim)
    owned = [name for name, shard in shards.items() if len(shard.local)]
    return SplitOptimizer(groups, config.optim, config.run.seed, shapes=shapes, owned=owned)
