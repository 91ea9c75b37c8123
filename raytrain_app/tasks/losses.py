"""Finds the loss or metric that a job names, and makes it return one value for each element of the target."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from pydantic import Field, field_validator
from torch import Tensor, nn
from torch.nn import functional

from raytrain_app.config.references import import_object
from raytrain_app.config.schema import TaskSettings, Text
from raytrain_app.errors import JobError, suggest_nearest
from raytrain_app.tasks.checks import logits_of, shaped_like

# A loss takes the prediction, the target and optionally the target's mask. Its result has the target's shape.
Loss = Callable[..., Tensor]

BUILT_IN_LOSSES: dict[str, Callable[..., Tensor]] = {
    "mse": functional.mse_loss,
    "l2": functional.mse_loss,
    "smoothl1": functional.smooth_l1_loss,
    "huber": functional.huber_loss,
}
NAMED = BUILT_IN_LOSSES  # This released name stays importable.

# This keeps a sample whose elements are all masked from causing a division by zero.
_MIN_UNMASKED_FRACTION = 1e-12


class ScoredSettings(TaskSettings):
    """The settings of a task that has a `metrics` key, which maps each metric's name to a loss."""

    metrics: dict[str, Text] = Field(default_factory=dict)

    @field_validator("metrics", mode="before")
    @classmethod
    def _name_each_metric(cls, metrics: Any) -> Any:
        """Accepts `accuracy`, `[accuracy]`, `{accuracy: true}` and `{accuracy: null}` for `{accuracy: accuracy}`."""
        if isinstance(metrics, str):
            metrics = [metrics]
        if isinstance(metrics, list | tuple) and all(isinstance(each, str) for each in metrics):
            references = [each.removeprefix("val/") for each in metrics]
            named = {reference.rpartition(":")[2]: reference for reference in references}
            if len(named) < len(set(references)):
                raise ValueError("two metrics would have the same name. Write a dict from each name to its metric")
            return named
        if isinstance(metrics, Mapping):
            return {name: name if value is True or value is None else value for name, value in metrics.items()}
        return metrics


def find_metrics(metrics: Mapping[str, str]) -> dict[str, Loss]:
    """Returns the function of each entry of `task.metrics`."""
    return {name: find_loss(reference, f"task.metrics.{name}") for name, reference in metrics.items()}


def find_loss(name: str, key: str, other_names: Sequence[str] = ()) -> Loss:
    """Returns a built-in loss, or imports a user's from `package.module:name`.

    Errors name the job's `key`, and also suggest the `other_names` that the task itself knows.
    """
    if name.lower() in BUILT_IN_LOSSES:
        return partial(_built_in_loss, BUILT_IN_LOSSES[name.lower()])
    if ":" not in name:
        suggestion = suggest_nearest(name, [*BUILT_IN_LOSSES, *other_names, "package.module:name"])
        raise JobError(f"{key}: there is no loss called {name}. {suggestion}")
    loss_fn = import_object(name, key)
    if isinstance(loss_fn, type):
        try:
            loss_fn = loss_fn()
        except Exception as error:
            raise JobError(
                f"{key}: {name}() raised {type(error).__name__}: {error}. Name an instance, or a class that needs no "
                "arguments."
            ) from error
    if not callable(loss_fn):
        raise JobError(f"{key}: {name} is not callable. Name a function or a module class of (prediction, target).")
    return UserLoss(loss_fn, key)


def _built_in_loss(
    loss_fn: Callable[..., Tensor], prediction: Tensor, target: Tensor, mask: Tensor | None = None
) -> Tensor:
    """Returns the unreduced loss in fp32. The mask is not needed, because the engine applies it to the result."""
    prediction = shaped_like(logits_of(prediction), target, "the target")
    return loss_fn(prediction, target.float(), reduction="none")


class UserLoss:
    """Wraps a user's loss, which may return a value per element, a mean per sample or a mean over the batch.

    A loss with `reduction="mean"` is told not to reduce. Any other loss that returns a batch mean is called on each
    sample separately, so that no value depends on which samples are in the same micro-batch.
    """

    def __init__(self, loss: Callable[..., Tensor], key: str) -> None:
        self.ignore_index: int | None = _read_option(loss, "ignore_index")
        self.function = _without_mean_reduction(loss)
        self.key = key
        # These three are found out by calling the loss, and are remembered so that no failed attempt is repeated.
        self._returns_batch_mean = False
        self._supports_vmap = True
        self.takes_whole_output = True

    def __call__(self, prediction: Any, target: Tensor, mask: Tensor | None = None) -> Tensor:
        """Returns values shaped like the target. A mean is repeated for each element that it covers.

        An output that has `.logits` is first offered whole, since a loss may have been written to read its fields.
        """
        logits = logits_of(prediction)
        if logits is not prediction and self.takes_whole_output:
            try:
                return self._call(prediction, target, mask)
            except (TypeError, AttributeError):
                values = self._call(logits, target, mask)
                self.takes_whole_output = False
                return values
        return self._call(logits, target, mask)

    def _call(self, prediction: Any, target: Tensor, mask: Tensor | None) -> Tensor:
        if isinstance(self.function, nn.Module):
            self.function.to(target.device)
        if isinstance(prediction, Tensor) and prediction.is_floating_point():
            prediction = prediction.float()
            # An integer target holds classes. The prediction then holds their scores, and may have another shape.
            if target.is_floating_point():
                shaped_like(prediction, target, "the target")
        has_target_shape = getattr(prediction, "shape", None) == target.shape
        if mask is not None and has_target_shape:
            # A masked element is set to its target, so that it has no error and adds nothing to a mean.
            prediction = torch.where(mask, prediction, target.to(prediction.dtype))

        with torch.autocast(target.device.type, enabled=False):
            values = self._compute(prediction, target)
        if values.shape[1:] == (1,) and target.shape[1:2] != (1,):
            # The loss returned a mean per sample as `[B, 1]`.
            values = values[:, 0]

        is_mean_over_mask = mask is not None and values.ndim < mask.ndim
        # Masked class scores were not replaced above, so a mean over them would include the masked ones.
        if values.shape != target.shape[: values.ndim] or (is_mean_over_mask and not has_target_shape):
            raise JobError(
                f"{self.key} returned shape {list(values.shape)} for a target of shape {list(target.shape)}. Return a "
                "value per element or, unless classes are masked, a mean per sample or over the batch."
            )
        if mask is not None and is_mean_over_mask:
            # This turns a mean over all elements into a mean over those that count.
            unmasked_fraction = mask.flatten(values.ndim).float().mean(dim=-1)
            values = values / unmasked_fraction.clamp(min=_MIN_UNMASKED_FRACTION)
        trailing_axes = (1,) * (target.ndim - values.ndim)
        return values.reshape(values.shape + trailing_axes).expand(target.shape)

    def _compute(self, prediction: Tensor, target: Tensor) -> Tensor:
        """Calls the loss, and returns at least one value for each sample."""
        if not self._returns_batch_mean:
            values = self.function(prediction, target)
            if not isinstance(values, Tensor):
                raise JobError(f"{self.key} returned {type(values).__name__}. It must return a tensor.")
            if values.ndim > 0:
                return values
            self._returns_batch_mean = True
        return self._compute_per_sample(prediction, target)

    def _compute_per_sample(self, prediction: Tensor, target: Tensor) -> Tensor:
        """Calls the loss on each sample as a batch of one. It uses `vmap` if it can, and a loop otherwise."""
        if self._supports_vmap:
            try:
                return torch.vmap(self.function, randomness="different")(prediction[:, None], target[:, None])
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, ValueError):
                # `vmap` refuses some losses, such as one that branches on values. A real error recurs in the loop.
                self._supports_vmap = False
        values = []
        for sample_prediction, sample_target in zip(prediction.split(1), target.split(1), strict=True):
            values.append(self.function(sample_prediction, sample_target))
        return torch.stack(values)


def _without_mean_reduction(loss_fn: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Returns the loss with `reduction="none"` in place of `reduction="mean"`. The user's object is not changed."""
    if _read_option(loss_fn, "reduction") != "mean":
        return loss_fn
    if not isinstance(loss_fn, nn.Module):
        return partial(loss_fn, reduction="none")
    module: Any = copy.deepcopy(loss_fn)
    module.reduction = "none"
    return module


def _read_option(loss_fn: Any, name: str) -> Any:
    """Returns an option of a loss in torch's style: a module's attribute or a function's default. It may be None."""
    if isinstance(loss_fn, nn.Module):
        return getattr(loss_fn, name, None)
    try:
        default = inspect.signature(loss_fn).parameters[name].default
    except (ValueError, TypeError, KeyError):
        return None
    return None if default is inspect.Parameter.empty else default
