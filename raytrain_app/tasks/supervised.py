"""Regression or classification of `target` from `x`."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from raytrain_app.config.schema import Text
from raytrain_app.core.contract import Samples, Task
from raytrain_app.core.metrics import Term
from raytrain_app.core.spec import DataSpec, Table, Tokens
from raytrain_app.models.mlp import Mlp
from raytrain_app.tasks.checks import as_batch, keyword
from raytrain_app.tasks.losses import NAMED, ScoredSettings, find_loss, find_metrics


class SupervisedSettings(ScoredSettings):
    loss: Text = "mse"


class SupervisedTask(Task):
    Settings = SupervisedSettings
    default_model = Mlp
    terms = (Term("target", "target"),)

    def __init__(self, settings: SupervisedSettings, data: DataSpec) -> None:
        super().__init__(settings, data)
        self._loss = find_loss(settings.loss, "task.loss")
        self._scores = find_metrics({"mse": "mse", "smoothl1": "smoothl1"} | settings.metrics)
        # The default metrics do not apply to class scores.
        classes = data.columns["target"].dtype != "float32" or settings.loss.lower() not in NAMED
        self.metrics = [
            Term(name, "target", optional=classes and name not in settings.metrics) for name in self._scores
        ]

    @classmethod
    def layout(cls, settings: SupervisedSettings) -> Table:
        ignore = getattr(find_loss(settings.loss, "task.loss"), "ignore_index", None)
        return Table(("x", "target"), {"target": Tokens("target", "loss_mask", ignore)}, optional=("timestep",))

    def offered_arguments(self) -> dict[str, Any]:
        return {"x_shape": self.data.columns["x"].shape, "target_shape": self.data.columns["target"].shape}

    def losses(self, model: nn.Module, samples: Samples) -> dict[str, Tensor]:
        output, target = _call(model, samples["x"], samples.get("timestep")), samples["target"]
        mask = samples.masks.get("target")
        losses = {"target": self._loss(output, target, mask)}
        for name, score in self._scores.items() if samples.validating else ():
            if name in self.settings.metrics or getattr(output, "shape", None) == target.shape:
                losses[f"val/{name}"] = score(output, target, mask)
        return losses

    def predict(  # type: ignore[override]
        self, model: nn.Module, *, x: ArrayLike, timestep: ArrayLike | None = None
    ) -> np.ndarray:
        """The model's output for one sample or a batch. `timestep` counts from 1, as in the table."""
        device = next(model.parameters()).device
        inputs, single = as_batch(x, "x", self.data, device)
        steps = None if timestep is None else torch.tensor(np.asarray(timestep), device=device).expand(len(inputs))
        output = _call(model, inputs, steps).cpu().numpy()
        return output[0] if single else output


def _call(model: nn.Module, x: Tensor, timestep: Tensor | None) -> Tensor:
    return model(x, **keyword(model, "timestep", None if timestep is None else timestep - 1))
