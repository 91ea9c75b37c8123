"""Named losses and a user's own, all brought to one value per target element."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from raytrain_app.config import TaskSettings, Text
from raytrain_app.errors import JobError, suggestion
from raytrain_app.references import resolve
from raytrain_app.tasks.checks import shaped_like

Loss = Callable[[Tensor, Tensor], Tensor]

NAMED = {
    "mse": functional.mse_loss,
    "l2": functional.mse_loss,
    "smoothl1": functional.smooth_l1_loss,
    "huber": functional.huber_loss,
}


class ScoredSettings(TaskSettings):
    metrics: dict[str, Text] = Field(default_factory=dict)


def find_metrics(metrics: Mapping[str, str]) -> dict[str, Loss]:
    return {name: find_loss(reference, f"task.metrics.{name}") for name, reference in metrics.items()}


def find_loss(name: str, key: str) -> Loss:
    if name.lower() in NAMED:
        return partial(_named, NAMED[name.lower()])  # type: ignore[arg-type]
    if ":" not in name:
        raise JobError(f"{key}: there is no loss called {name}. {suggestion(name, [*NAMED, 'package.module:name'])}")
    loss = resolve(name, key)
    loss = loss() if isinstance(loss, type) else loss
    if not callable(loss):
        raise JobError(f"{key}: {name} is not callable. Name a function or a module class of (prediction, target).")
    return UserLoss(loss, key)


def _named(loss: Callable[..., Tensor], prediction: Tensor, target: Tensor) -> Tensor:
    return loss(shaped_like(prediction, target, "the target"), target.float(), reduction="none")


class UserLoss:
    """A loss that may return a value per element, a mean per sample or a mean over the batch.

    A batch mean is taken again sample by sample, so that no figure depends on which samples share a micro-batch.
    """

    def __init__(self, loss: Loss, key: str) -> None:
        self._loss = loss
        self._key = key
        self._reduces = False
        self._vectorises = True

    def __call__(self, prediction: Tensor, target: Tensor) -> Tensor:
        if isinstance(self._loss, torch.nn.Module):
            self._loss.to(target.device)
        if isinstance(prediction, Tensor) and prediction.is_floating_point():
            prediction = prediction.float()
            if target.is_floating_point():  # an integer target holds classes, and the prediction their scores
                shaped_like(prediction, target, "the target")
        if not self._reduces:
            values = self._loss(prediction, target)
            if not isinstance(values, Tensor):
                raise JobError(f"{self._key} returned {type(values).__name__}. It must return a tensor.")
            self._reduces = values.ndim == 0
        if self._reduces:
            values = self._each(prediction, target)
        if values.shape[1:] == (1,) and target.shape[1:2] != (1,):
            values = values[:, 0]
        if values.shape != target.shape[: values.ndim]:
            raise JobError(
                f"{self._key} returned shape {list(values.shape)} for a target of shape {list(target.shape)}. "
                "Return a value per element, a mean per sample, or a mean over the batch."
            )
        return values.reshape(values.shape + (1,) * (target.ndim - values.ndim)).expand(target.shape)

    def _each(self, prediction: Tensor, target: Tensor) -> Tensor:
        if self._vectorises:
            try:
                return torch.vmap(self._loss, randomness="different")(prediction[:, None], target[:, None])
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, ValueError):  # it branches on values, say; a real error recurs below
                self._vectorises = False
        return torch.stack([self._loss(p, t) for p, t in zip(prediction.split(1), target.split(1), strict=True)])
