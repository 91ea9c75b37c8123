"""The `supervised` task: regression or classification of `target` from `x`."""

import warnings
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from raytrain_app.config.schema import Text
from raytrain_app.core.contract import Samples, Task
from raytrain_app.core.metrics import Term
from raytrain_app.core.notes import Note
from raytrain_app.core.spec import DataSpec, Table, Tokens
from raytrain_app.errors import JobError
from raytrain_app.models.mlp import Mlp
from raytrain_app.tasks.checks import as_batch, ignored_input_notes, optional_kwarg
from raytrain_app.tasks.loss_checks import activation_notes, loss_notes
from raytrain_app.tasks.losses import BUILT_IN_LOSSES, ScoredSettings, UserLoss, find_loss, find_metrics
from raytrain_app.tasks.pictures import rescaling_notes

# Validation computes these beside the metrics that the job names.
_DEFAULT_METRICS = {"mse": "mse", "smoothl1": "smoothl1"}
_REGRESSION_LOSSES = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss)
_TIMESTEP_ADVICE = "Timesteps count from 1, and the model is passed `timestep - 1`. Add 1 to any that count from 0."


class SupervisedSettings(ScoredSettings):
    """The keys of the `supervised` task. docs/tasks.md explains each."""

    loss: Text = "mse"


class SupervisedTask(Task):
    """Trains a model to predict the column `target` from the column `x` and, if the table has one, `timestep`."""

    Settings = SupervisedSettings
    default_model = Mlp
    terms = (Term("target", kind="target"),)

    def __init__(self, settings: SupervisedSettings, data: DataSpec) -> None:
        super().__init__(settings, data)
        self._loss_fn = find_loss(settings.loss, "task.loss")
        self._metric_fns = find_metrics(_DEFAULT_METRICS | settings.metrics)
        # The default metrics do not apply to class scores, so they are optional if the model may return those.
        may_classify = data.columns["target"].dtype != "float32" or settings.loss.lower() not in BUILT_IN_LOSSES
        self.metrics = []
        for name in self._metric_fns:
            is_optional = may_classify and name not in settings.metrics
            self.metrics.append(Term(name, kind="target", optional=is_optional))

    @classmethod
    def layout(cls, settings: SupervisedSettings) -> Table:
        # A target that the loss ignores must not be counted as a token either.
        loss_fn = find_loss(settings.loss, "task.loss")
        is_regressed = not isinstance(loss_fn, UserLoss) or isinstance(loss_fn.function, _REGRESSION_LOSSES)
        ignore = getattr(loss_fn, "ignore_index", None)
        tokens = Tokens("target", mask="loss_mask", ignore=ignore, is_regressed=is_regressed)
        return Table(columns=("x", "target"), tokens={"target": tokens}, optional=("timestep",))

    def offered_arguments(self) -> dict[str, Any]:
        return {"x_shape": self.data.columns["x"].shape, "target_shape": self.data.columns["target"].shape}

    def losses(self, model: nn.Module, samples: Samples) -> dict[str, Tensor]:
        output = _call_model(model, samples["x"], _from_zero(samples.get("timestep")))
        target = samples["target"]
        mask = samples.masks.get("target")
        losses = {"target": self._loss_fn(output, target, mask)}
        if samples.validating:
            has_target_shape = getattr(output, "shape", None) == target.shape
            for name, metric_fn in self._metric_fns.items():
                if has_target_shape or name in self.settings.metrics:
                    losses[f"val/{name}"] = metric_fn(output, target, mask)
        return losses

    def model_notes(self, model: nn.Module, samples: Samples) -> list[Note]:
        if type(self).losses is not SupervisedTask.losses:
            # A subclass may call the model in another way.
            return []
        x = samples["x"]
        target = samples["target"]
        timestep = _from_zero(samples.get("timestep"))
        call_model = partial(_call_model, model)
        notes = []
        if "x" in self.data.picture_columns and self.settings.model:
            notes += rescaling_notes(lambda: call_model(x.clone(), timestep), x)
        if timestep is not None:
            notes += ignored_input_notes(partial(call_model, x.clone()), {"timestep": timestep})
            if (timestep < 0).any():
                notes.append(Note(f"The column timestep has values under 1. {_TIMESTEP_ADVICE}"))
        if self.settings.loss.lower() in BUILT_IN_LOSSES and not self.settings.metrics:
            return notes

        notes += activation_notes(self._loss_fn, partial(call_model, x.clone(), timestep), target)
        output = call_model(x, timestep)
        for loss_fn in (self._loss_fn, *self._metric_fns.values()):
            notes += loss_notes(loss_fn, output, target)
        return notes

    def predict(  # type: ignore[override]
        self, model: nn.Module, *, x: ArrayLike, timestep: ArrayLike | None = None
    ) -> np.ndarray:
        """Returns the model's output for one sample or a batch. `timestep` counts from 1, as it does in the table."""
        device = next(model.parameters()).device
        inputs, is_single = as_batch(x, name="x", data=self.data, device=device)
        if (timestep is not None) != ("timestep" in self.data.columns):
            trained = "with" if timestep is None else "without"
            warnings.warn(f"This model was trained {trained} a timestep. Call predict {trained} one.", stacklevel=2)
        timesteps = None if timestep is None else _timestep_batch(timestep, len(inputs)).to(device)
        output = _call_model(model, inputs, _from_zero(timesteps)).cpu().numpy()
        return output[0] if is_single else output


def _timestep_batch(timestep: ArrayLike, batch_size: int) -> Tensor:
    """Converts the `timestep` of `predict` to one value for each sample."""
    try:
        timesteps = torch.tensor(np.asarray(timestep)).expand(batch_size)
    except (TypeError, ValueError, RuntimeError):
        raise JobError(f"timestep must be one number, or one for each of the {batch_size} samples.") from None
    if not (timesteps >= 1).all():
        warnings.warn(f"timestep is not at least 1. {_TIMESTEP_ADVICE}", stacklevel=2)
    return timesteps


def _from_zero(timestep: Tensor | None) -> Tensor | None:
    """A table counts its timesteps from 1, and a model counts them from 0."""
    return None if timestep is None else timestep - 1


def _call_model(model: nn.Module, x: Tensor, timestep: Tensor | None) -> Tensor:
    return model(x, **optional_kwarg(model, "timestep", timestep))
