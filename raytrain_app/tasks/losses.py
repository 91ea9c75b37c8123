"""Named losses and a user's own, all brought to one value per target element."""

import copy
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from raytrain_app.config.references import import_object
from raytrain_app.config.schema import TaskSettings, Text
from raytrain_app.errors import JobError, suggest_nearest
from raytrain_app.tasks.checks import shaped_like

Loss = Callable[..., Tensor]  # of the prediction, the target and, if there is one, its mask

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
        raise JobError(
            f"{key}: there is no loss called {name}. {suggest_nearest(name, [*NAMED, 'package.module:name'])}"
        )
    loss = import_object(name, key)
    loss = loss() if isinstance(loss, type) else loss
    if not callable(loss):
        raise JobError(f"{key}: {name} is not callable. Name a function or a module class of (prediction, target).")
    return UserLoss(loss, key)


def _named(loss: Callable[..., Tensor], prediction: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
    return loss(shaped_like(prediction, target, "the target"), target.float(), reduction="none")


def _option(loss: Any, name: str) -> Any:
    """A setting of one of torch's losses, be it a module or a function."""
    if isinstance(loss, torch.nn.Module):
        return getattr(loss, name, None)
    with suppress(ValueError, TypeError, KeyError):
        default = inspect.signature(loss).parameters[name].default
        return None if default is inspect.Parameter.empty else default
    return None


class UserLoss:
    """A loss that may return a value per element, a mean per sample or a mean over the batch.

    One with `reduction="mean"` is asked not to reduce. Any other batch mean is taken again sample by sample, so
    that no figure depends on which samples share a micro-batch.
    """

    def __init__(self, loss: Callable[..., Tensor], key: str) -> None:
        self.ignore_index: int | None = _option(loss, "ignore_index")
        if _option(loss, "reduction") == "mean" and isinstance(loss, torch.nn.Module):
            loss = copy.deepcopy(loss)
            loss.reduction = "none"  # type: ignore[assignment]
        elif _option(loss, "reduction") == "mean":
            loss = partial(loss, reduction="none")
        self._loss = loss
        self._key = key
        self._reduces = False
        self._vectorises = True

    def __call__(self, prediction: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
        if isinstance(self._loss, torch.nn.Module):
            self._loss.to(target.device)
        if isinstance(prediction, Tensor) and prediction.is_floating_point():
            prediction = prediction.float()
            if target.is_floating_point():  # an integer target holds classes, and the prediction their scores
                shaped_like(prediction, target, "the target")
        hides = mask is not None and getattr(prediction, "shape", None) == target.shape
        if mask is not None and hides:  # a masked element then has no error, and no part in any mean
            prediction = torch.where(mask, prediction, target.to(prediction.dtype))
        with torch.autocast(target.device.type, enabled=False):
            values = self._values(prediction, target)
        if values.shape[1:] == (1,) and target.shape[1:2] != (1,):
            values = values[:, 0]
        if values.shape != target.shape[: values.ndim] or (mask is not None and not hides and values.ndim < mask.ndim):
            raise JobError(
                f"{self._key} returned shape {list(values.shape)} for a target of shape {list(target.shape)}. Return a "
                "value per element or, unless classes are masked, a mean per sample or over the batch."
            )
        if mask is not None and values.ndim < mask.ndim:  # a mean over all elements, made one over those that count
            values = values / mask.flatten(values.ndim).float().mean(-1).clamp(min=1e-12)
        return values.reshape(values.shape + (1,) * (target.ndim - values.ndim)).expand(target.shape)

    def _values(self, prediction: Tensor, target: Tensor) -> Tensor:
        if not self._reduces:
            values = self._loss(prediction, target)
            if not isinstance(values, Tensor):
                raise JobError(f"{self._key} returned {type(values).__name__}. It must return a tensor.")
            if values.ndim:
                return values
            self._reduces = True
        if self._vectorises:
            try:
                return torch.vmap(self._loss, randomness="different")(prediction[:, None], target[:, None])
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, ValueError):  # it branches on values, say; a real error recurs below
                self._vectorises = False
        return torch.stack([self._loss(p, t) for p, t in zip(prediction.split(1), target.split(1), strict=True)])
