"""Tests whether a sample's loss depends on the other samples of its micro-batch.

The engine divides a batch between ranks and micro-batches as it sees fit, so such a loss would have no fixed meaning.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from raytrain_app.core.batch import Batch
from raytrain_app.engine.task_runner import TaskRunner

# A change of batch size changes how the kernels round. A relative difference up to these is put down to that.
_FULL_PRECISION_TOLERANCE = 1e-3
_REDUCED_PRECISION_TOLERANCE = 5e-2
# Two batches of one shape round alike, so far less of a difference between them is real.
_SAME_SHAPE_TOLERANCE = 1e-5
# No rounding explains a relative difference as large as this.
_GROSS_DIFFERENCE = 0.2


def uses_batch_statistics(model: nn.Module) -> bool:
    """Returns whether a model in evaluation mode still has a BatchNorm that normalises by its batch."""
    norms = [module for module in model.modules() if isinstance(module, _BatchNorm)]
    return any(norm.training or norm.running_mean is None for norm in norms)


@torch.no_grad()
def find_dependent_terms(task_runner: TaskRunner, batch: Batch, *, validating: bool, is_exact: bool) -> list[str]:
    """Returns the names of the terms that compare samples. The model must be in evaluation mode.

    `is_exact` says that the arithmetic is plain fp32. A term is named only if the evidence is clear.
    """
    tokens = task_runner.count_tokens(batch, validating=validating)

    def score(rows: Sequence[int], seed: int = 0) -> np.ndarray:
        # Every micro-batch keeps the same padding, which `Batch.take` would cut.
        micro_batch = Batch.from_columns({name: values[list(rows)] for name, values in batch.to_columns().items()})
        active_terms = None if validating else task_runner.term_weights != 0
        return task_runner.compute_losses(micro_batch, active_terms, seed=seed).cpu().double().numpy()

    half = len(batch) // 2
    first = list(range(half))
    second = list(range(half, 2 * half))
    tokens = tokens[: 2 * half]
    together = score(first + second)
    apart = np.concatenate([score(first), score(second)])
    # A task may give every token the mean of its micro-batch. That is sound if the total is right.
    is_shared = _is_one_value(together, tokens)
    size_effect = _relative_difference(together, apart, compare_totals=is_shared)
    is_suspect = size_effect > (_FULL_PRECISION_TOLERANCE if is_exact else _REDUCED_PRECISION_TOLERANCE)
    # A model that keeps state between calls gives other results each time, and then nothing can be concluded.
    if not is_suspect.any() or not np.array_equal(together, score(first + second), equal_nan=True):
        return []

    # The model may draw random numbers, which follow the batch's shape. So each sample is scored twice in the same
    # position of a batch of the same shape, with different companions.
    swapped = score(second + first)
    first_twice = score(first + first)
    second_twice = score(second + second)
    mixed = np.concatenate([together, swapped])
    unmixed = np.concatenate([first_twice[:half], second_twice[half:], second_twice[:half], first_twice[half:]])
    companion_effect = _relative_difference(mixed, unmixed, compare_totals=is_shared)

    # A contrastive loss starts at log(batch size) whatever the companions are, if all outputs start out equal.
    is_deterministic = (together == score(first + second, seed=1)).all(axis=0)
    is_loss = np.array([not term.is_metric for term in task_runner.terms])
    depends_on_size = is_loss & is_deterministic & (size_effect > _GROSS_DIFFERENCE)
    is_dependent = is_suspect & ((companion_effect > _SAME_SHAPE_TOLERANCE) | depends_on_size)
    return [term.name for term, flag in zip(task_runner.terms, is_dependent, strict=True) if flag]


def _is_one_value(losses: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Returns for each term whether all samples have the same loss per token. Both arrays are `[rows, terms]`."""
    with np.errstate(invalid="ignore"):
        mean_loss = losses.sum(axis=0) / tokens.sum(axis=0).clip(min=1)
        return np.isclose(losses, mean_loss * tokens, rtol=_SAME_SHAPE_TOLERANCE, atol=0).all(axis=0)


def _relative_difference(first: np.ndarray, second: np.ndarray, *, compare_totals: np.ndarray) -> np.ndarray:
    """Returns for each term the largest difference in a row, or in the mean. It is NaN if a loss is not finite."""
    with np.errstate(invalid="ignore", divide="ignore"):
        differences = first - second
        largest = np.where(compare_totals, np.abs(differences.mean(axis=0)), np.abs(differences).max(axis=0))
        return largest / np.maximum(np.abs(first), np.abs(second)).max(axis=0)
