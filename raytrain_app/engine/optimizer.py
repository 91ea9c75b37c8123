"""The optimiser, with its learning rate schedule and its entries in a checkpoint."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raytrain_app.config.resolved import ResolvedConfig
from raytrain_app.engine.schedules import learning_rate

# AdamW keeps these tensors for each parameter. SGD without momentum keeps none.
_STATE_KEYS = ("step", "exp_avg", "exp_avg_sq")


class ScheduledOptimizer:
    """Updates the model's trained parameters. The keys of its state dict all begin with `optimizer`."""

    def __init__(self, model: nn.Module, config: ResolvedConfig) -> None:
        self._config = config
        self._named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self._parameters = list(self._named.values())
        optimizer_class = torch.optim.AdamW if config.optim.name == "adamw" else torch.optim.SGD
        self.inner = optimizer_class(self._parameters, weight_decay=config.optim.weight_decay, fused=True)

    def step(self, gradients: Sequence[Tensor], used_parameters: np.ndarray, *, update: int, lr_factor: float) -> float:
        """Applies the update of this number, counted from 0, and returns its learning rate."""
        lr = lr_factor * learning_rate(self._config.optim, update, total_steps=self._config.train.steps)
        self.inner.param_groups[0]["lr"] = lr
        # A parameter that no rank used gets None in place of its zeros, so momentum and weight decay leave it alone.
        unused_indices = np.flatnonzero(~used_parameters).tolist()
        for index in unused_indices:
            self._parameters[index].grad = None
        self.inner.step()
        for index in unused_indices:
            self._parameters[index].grad = gradients[index]
        return lr

    def state_tensors(self) -> list[Tensor]:
        """Returns the tensors that must be finite for the state to be saved."""
        return [tensor for parameter_state in self.inner.state.values() for tensor in parameter_state.values()]

    def state_dict(self) -> dict[str, Any]:
        """Returns the live tensors, as `optimizer/KEY/NAME`."""
        return {
            f"optimizer/{key}/{name}": tensor
            for name, parameter in self._named.items()
            for key, tensor in self.inner.state.get(parameter, {}).items()
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        # After a rollback, a parameter may have moments that it did not have yet in the stored state.
        self.inner.state.clear()
        for name, parameter in self._named.items():
            for key in _STATE_KEYS:
                stored = state_dict.get(f"optimizer/{key}/{name}")
                if stored is None:  # The parameter has had no update yet, or the optimiser keeps no state.
                    continue
                # The fused optimiser needs its state on the parameter's device, and its moments in the same layout.
                tensor = parameter.new_zeros(()) if key == "step" else torch.empty_like(parameter)
                self.inner.state[parameter][key] = tensor.copy_(stored)
