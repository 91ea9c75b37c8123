"""The optimiser, with its learning rate schedule and its entries in a checkpoint. `optim/` holds its parts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from raytrain_app.config.resolved import ResolvedConfig
from raytrain_app.engine.optim.built_in import BuiltInOptimizer
from raytrain_app.engine.optim.custom import CustomOptimizer, OptimizerFailed
from raytrain_app.engine.optim.groups import group_parameters
from raytrain_app.engine.schedules import learning_rate

__all__ = ["OptimizerFailed", "ScheduledOptimizer"]


class ScheduledOptimizer:
    """Updates the model's trained parameters. The keys of its state dict all begin with `optimizer`."""

    def __init__(self, model: nn.Module, config: ResolvedConfig) -> None:
        self._config = config
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        grouping = group_parameters(model, config.optim)
        # These are about the entries of `optim.groups` that have no effect on this model.
        self.notes = grouping.notes
        self._optimizer: BuiltInOptimizer | CustomOptimizer
        if config.optim.is_built_in:
            self._optimizer = BuiltInOptimizer(grouping.groups, config.optim)
        else:
            self._optimizer = CustomOptimizer(grouping.groups, config.optim, seed=config.run.seed)

    @property
    def inner(self) -> Optimizer:
        """torch's optimiser, or the first of the two that a Muon job has."""
        return self._optimizer.optimizers[0]

    def step(self, gradients: Sequence[Tensor], used_parameters: np.ndarray, *, update: int, lr_factor: float) -> float:
        """Applies the update of this number, counted from 0, and returns its learning rate.

        That is the rate which follows `optim.lr`, or the highest if every group has a rate of its own.
        """
        settings = self._config.optim
        lr = lr_factor * learning_rate(settings, update, total_steps=self._config.train.steps)
        rates = []
        for param_group, peak_lr in self._optimizer.scheduled_groups():
            rates.append(lr * (peak_lr / settings.lr))
            param_group["lr"] = rates[-1]
        # A parameter that no rank used gets None in place of its zeros, so momentum and weight decay leave it alone.
        unused_indices = np.flatnonzero(~used_parameters).tolist()
        for index in unused_indices:
            self._parameters[index].grad = None
        self._optimizer.step(update)
        for index in unused_indices:
            self._parameters[index].grad = gradients[index]
        return lr if lr in rates else max(rates)

    def state_tensors(self) -> list[Tensor]:
        """Returns the tensors that must be finite for the state to be saved."""
        return self._optimizer.state_tensors()

    def state_dict(self) -> dict[str, Any]:
        """Returns JSON values and live tensors."""
        return self._optimizer.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """The model's weights must have been loaded first."""
        self._optimizer.load_state_dict(state_dict)
