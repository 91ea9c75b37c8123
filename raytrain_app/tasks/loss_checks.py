"""Checks of a user's loss or metric on a few real samples. They find those that run, but do not mean what was meant."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raytrain_app.core.contract import seed_everything
from raytrain_app.core.notes import Note
from raytrain_app.core.tracing import TorchCall, TraceCalls
from raytrain_app.errors import JobError
from raytrain_app.tasks.losses import Loss, UserLoss

# Two values of a loss count as equal up to this relative difference.
_TOLERANCE = 1e-3
# A loss that pools the elements of a batch is named if pooling changes it by this fraction.
_NOTABLE_DIFFERENCE = 0.1
# Each of these losses applies the activation itself.
_BUILT_IN_ACTIVATIONS = {
    "cross_entropy": "softmax",
    "log_softmax": "softmax",
    "binary_cross_entropy_with_logits": "sigmoid",
}
_DIFFERENCES = {"sub", "__sub__", "__rsub__", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"}


def loss_notes(loss_fn: Loss | None, prediction: Any, target: Tensor) -> list[Note]:
    """Raises JobError if a user's loss broadcasts or compares samples, and returns any lesser doubts about it."""
    if not isinstance(loss_fn, UserLoss) or not isinstance(prediction, Tensor) or not prediction.is_floating_point():
        return []
    prediction = prediction.float()
    # This raises the errors about shapes that a step would.
    loss_fn(prediction, target)
    calls: list[TorchCall] = []
    with TraceCalls(calls.append):
        value = loss_fn.function(prediction, target)
    _refuse_broadcast(loss_fn.key, calls, prediction, target)
    # The engine itself tests a loss that returns a value for each sample.
    if value.ndim > 0 or len(target) < 2:
        return []
    return _BatchLoss(loss_fn, prediction, target).notes()


def activation_notes(loss_fn: Loss, call_model: Callable[[], Any], target: Tensor) -> list[Note]:
    """Warns if the model's last activation does not suit the loss, such as a softmax before cross-entropy."""
    if not isinstance(loss_fn, UserLoss):
        return []
    activations: dict[str, Tensor] = {}

    def record_activation(call: TorchCall) -> None:
        if call.name in _BUILT_IN_ACTIVATIONS.values():
            activations[call.name] = call.result

    with TraceCalls(record_activation):
        output = call_model()
    if not isinstance(output, Tensor) or not output.is_floating_point():
        return []
    calls: list[TorchCall] = []
    with TraceCalls(calls.append):
        loss_fn.function(output.float(), target)

    for call in calls:
        if not call.tensors or not _has_same_values(call.tensors[0], output):
            continue
        activation = _BUILT_IN_ACTIVATIONS.get(call.name, "")
        if activation in activations and _has_same_values(activations[activation], output):
            text = (
                f"task.model ends in a {activation}, and {loss_fn.key} applies another, because it expects logits. "
                f"The model will learn poorly. Remove the {activation} from the model."
            )
            return [Note(text)]
        if call.name == "nll_loss" and not _is_log_probabilities(call.tensors[0]):
            text = (
                f"{loss_fn.key} expects log-probabilities, and task.model does not return them. "
                "End the model with log_softmax, or use torch.nn:CrossEntropyLoss on logits."
            )
            return [Note(text)]
    return []


def _has_same_values(first: Tensor, second: Tensor) -> bool:
    return first.numel() == second.numel() and torch.equal(first.flatten().float(), second.flatten().float())


def _is_log_probabilities(scores: Tensor) -> bool:
    return bool((scores.logsumexp(dim=min(1, scores.ndim - 1)).abs() < _NOTABLE_DIFFERENCE).all())


def _refuse_broadcast(key: str, calls: Sequence[TorchCall], prediction: Tensor, target: Tensor) -> None:
    """An integer target may have another shape than the prediction, but the two must not then be subtracted."""
    if prediction.numel() == target.numel():
        return
    for call in calls:
        operands = call.tensors[:2]
        has_prediction = any(_has_same_values(operand, prediction) for operand in operands)
        has_target = any(_has_same_values(operand, target) for operand in operands)
        if call.name in _DIFFERENCES and has_prediction and has_target:
            raise JobError(
                f"{key} broadcasts a prediction of shape {list(prediction.shape)} against a target of shape "
                f"{list(target.shape)}. Make the model return the target's shape."
            )


class _BatchLoss:
    """A loss that returns one number for a batch, which `UserLoss` therefore calls on each sample alone.

    That is exact for a mean or a sum. It is a fair reading of a loss that pools the elements of a batch, such as RMSE
    or Dice. It destroys a loss that compares one sample with another.
    """

    def __init__(self, loss_fn: UserLoss, prediction: Tensor, target: Tensor) -> None:
        self._loss_fn = loss_fn
        self._prediction = prediction
        self._target = target

    def notes(self) -> list[Note]:
        rows = list(range(len(self._target)))
        alone = np.array([self._value([row]) for row in rows])
        if np.isfinite(alone).any():
            # The others are bad samples, or have no label.
            rows = np.flatnonzero(np.isfinite(alone)).tolist()
            alone = alone[rows]
        together = self._value(rows)
        if not math.isfinite(together) or _is_close(together, alone.mean()) or _is_close(together, alone.sum()):
            return []

        if not np.isfinite(alone).any():
            raise self._refusal(together, alone)
        pools_elements = _is_close(together, self._value_as_one_sample(rows))
        # A loss that is the same for every sample alone ignores it, unless it is a norm of errors of equal size.
        is_like_a_norm = pools_elements and alone.any() and self._target[0].numel() > 1
        if _is_close(alone.min(), alone.max()) and not is_like_a_norm:
            raise self._refusal(together, alone)
        if not _is_close(together, self._value(rows, seed=1)):
            # The loss draws random numbers, which explain any other difference.
            return []
        excess = self._excess_of_pairs(rows)
        is_like_pooling = excess <= _TOLERANCE and not self._grows_like_a_softmax(rows[0])
        if not is_like_pooling and not pools_elements:
            raise self._refusal(together, alone)

        # A sample of one element has nothing to pool, so RMSE becomes the absolute error and class weights cancel.
        if excess <= _NOTABLE_DIFFERENCE and self._target[0].numel() > 1:
            return []
        text = (
            f"{self._loss_fn.key} is called on each sample alone, and the results are averaged. That differs from "
            "calling it on a whole batch: a root, a ratio or a division by class weights then covers one sample only. "
            'To say what is meant, return a value for each sample, as with reduction="none".'
        )
        return [Note(text)]

    def _value(self, rows: list[int], seed: int = 0) -> float:
        return self._call(self._prediction[rows], self._target[rows], seed)

    def _call(self, prediction: Tensor, target: Tensor, seed: int = 0) -> float:
        # A loss that draws random numbers then draws the same ones for batches of one shape.
        seed_everything(seed)
        return float(self._loss_fn.function(prediction, target))

    def _excess_of_pairs(self, rows: list[int]) -> float:
        """Returns how far a pair's value can lie outside the values of its two samples, as a fraction.

        Pooling two samples gives a value between theirs. Each is scored with its own copy, to keep the batch size.
        """
        doubled = {row: self._value([row, row]) for row in rows}
        excess = 0.0
        for first, second in itertools.combinations(rows, 2):
            value = self._value([first, second])
            low, high = sorted((doubled[first], doubled[second]))
            scale = max(abs(low), abs(high), abs(value))
            if scale:
                excess = max(excess, (low - value) / scale, (value - high) / scale)
        return excess

    def _grows_like_a_softmax(self, row: int) -> bool:
        """Returns whether each doubling of a batch of copies adds the same amount, as in-batch negatives make it."""
        values = [self._value([row] * copies) for copies in (1, 2, 4)]
        return not _is_close(values[0], values[1]) and _is_close(values[1] - values[0], values[2] - values[1])

    def _value_as_one_sample(self, rows: list[int]) -> float:
        """Returns the value of the samples joined along their last axis, or NaN if the loss cannot take that."""
        with suppress(RuntimeError, ValueError, IndexError, AssertionError):
            prediction = torch.cat(self._prediction[rows].unbind(), dim=-1)
            target = torch.cat(self._target[rows].unbind(), dim=-1)
            return self._call(prediction[None], target[None])
        return math.nan

    def _refusal(self, together: float, alone: np.ndarray) -> JobError:
        return JobError(
            f"{self._loss_fn.key} compares samples with each other: it gives {together:.4g} for {len(alone)} samples "
            f"together, and a mean of {alone.mean():.4g} for each alone. A batch is divided between workers and "
            "micro-batches, so a loss or metric can see only one sample at a time. Return a value for each sample "
            "that depends on no other, and put any negatives into the sample's own row."
        )


def _is_close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=_TOLERANCE, abs_tol=1e-7)
