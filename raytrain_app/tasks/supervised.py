"""Regression or classification of `target` from `x`."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from raytrain_app.config import TaskSettings, Text
from raytrain_app.contract import Samples, Task
from raytrain_app.errors import JobError
from raytrain_app.models.mlp import Mlp
from raytrain_app.reports import Term
from raytrain_app.spec import DataSpec, Table, Tokens
from raytrain_app.tasks.losses import find_loss


class SupervisedSettings(TaskSettings):
    loss: Text = "mse"


class SupervisedTask(Task):
    Settings = SupervisedSettings
    default_model = Mlp
    terms = (Term("target", "target"),)

    def __init__(self, settings: SupervisedSettings, data: DataSpec) -> None:
        super().__init__(settings, data)
        self._loss = find_loss(settings.loss, "task.loss")

    @classmethod
    def layout(cls, settings: SupervisedSettings) -> Table:
        return Table(("x", "target"), {"target": Tokens("target", mask="loss_mask")}, optional=("timestep",))

    def offered_arguments(self) -> dict[str, Any]:
        return {"x_shape": self.data.columns["x"].shape, "target_shape": self.data.columns["target"].shape}

    def losses(self, model: nn.Module, samples: Samples) -> dict[str, Tensor]:
        return {"target": self._loss(_call(model, samples["x"], samples.get("timestep")), samples["target"])}

    def predict(  # type: ignore[override]
        self, model: nn.Module, *, x: ArrayLike, timestep: ArrayLike | None = None
    ) -> np.ndarray:
        """The model's output for one sample or a batch. `timestep` counts from 1, as in the table."""
        column, device = self.data.columns["x"], next(model.parameters()).device
        inputs = torch.tensor(np.asarray(x, column.dtype), device=device)
        single = inputs.shape == column.shape
        if not single and inputs.shape[1:] != column.shape:
            raise JobError(
                f"x has shape {list(inputs.shape)}. The model takes {list(column.shape)}, or a batch of that."
            )
        inputs = inputs[None] if single else inputs
        steps = None if timestep is None else torch.tensor(np.asarray(timestep), device=device).expand(len(inputs))
        output = _call(model, inputs, steps).cpu().numpy()
        return output[0] if single else output


def _call(model: nn.Module, x: Tensor, timestep: Tensor | None) -> Tensor:
    return model(x, timestep=None if timestep is None else timestep - 1)
