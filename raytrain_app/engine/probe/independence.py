"""Tests whether a sample's loss depends on the other samples of its micro-batch.

The engine divides a batch between ranks and micro-batches as it sees fit, so such a loss would have no fixed meaning.
"""

import random
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from raytrain_app.core.batch import Batch
from raytrain_app.engine.task_runner import TaskRunner

# A change of batch size changes how the kernels round. A relative difference up to these is put down to that.
_FULL_PRECISION_TOLERANCE = 1e-3
_REDUCED_PRECISION_TOLERANCE = 5e-2
# Two batches of one shape round alike, so far less of a difference between them is real.
_SAME_SHAPE_TOLERANCE = 1e-5
# No rounding explains a relative difference as large as this.
_GROSS_DIFFERENCE = 0.2
# That does not hold for a loss below this, which may itself be no more than rounding.
_NEGLIGIBLE_LOSS = 1e-2


class Dependence(NamedTuple):
    """The names of the terms that compare samples, and whether those terms also draw random numbers."""

    names: Sequence[str] = ()
    is_random: bool = False


class _WithoutBatchEffects(TorchFunctionMode):
    """Switches dropout off, and gives BatchNorm fixed statistics in place of the batch's. Both are allowed."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func is functional.batch_norm and args[1] is None:
            mean = torch.zeros(args[0].shape[1], device=args[0].device)
            args = (args[0], mean, mean + 1)
        # All the functions in torch.nn.functional that have such a flag pass it by name.
        if "training" in kwargs:
            kwargs["training"] = False
        if func is functional.scaled_dot_product_attention:
            kwargs.pop("dropout_p", None)
        return func(*args, **kwargs)


def has_hidden_batch_norm(model: nn.Module) -> bool:
    """Scripted code is out of the probe's reach, so its BatchNorm could not be told from a comparison."""
    return any("BatchNorm" in getattr(module, "original_name", "") for module in model.modules())


@torch.no_grad()
def score_rows(
    task_runner: TaskRunner, batch: Batch, rows: Iterable[int], *, validating: bool = False, seed: int = 0
) -> np.ndarray:
    """Returns the losses of these rows as `[rows, terms]`, without dropout and with fixed BatchNorm statistics."""
    rows = list(rows)
    # Every micro-batch keeps the same padding, which `Batch.take` would cut.
    micro_batch = Batch.from_columns({name: values[rows] for name, values in batch.to_columns().items()})
    active_terms = None if validating else task_runner.term_weights != 0
    with _WithoutBatchEffects():
        return task_runner.compute_losses(micro_batch, active_terms, seed=seed).cpu().double().numpy()


def find_dependent_terms(
    task_runner: TaskRunner, batch: Batch, together: np.ndarray, *, validating: bool
) -> Dependence:
    """Names a term only if the evidence is clear. `together` is `score_rows` of the batch, whose size must be even."""
    # For each pass, this has what its random generators would draw next.
    next_draws = []

    def score(rows: Sequence[int], seed: int = 0) -> np.ndarray:
        losses = score_rows(task_runner, batch, rows, validating=validating, seed=seed)
        next_draws.append(_draw_from_each_generator(task_runner.device))
        return losses

    half = len(batch) // 2
    first = list(range(half))
    second = list(range(half, 2 * half))
    apart = np.concatenate([score(first), score(second)])
    # A task may give every token the mean of its micro-batch. That is sound if the total is right.
    is_shared = _is_one_value(together, task_runner.count_tokens(batch, validating=validating))
    size_effect = _relative_difference(together, apart, compare_totals=is_shared)
    # One sample alone has no variance, so a correlation is then not even finite.
    size_effect[np.isfinite(together).all(axis=0) & ~np.isfinite(apart).all(axis=0)] = np.inf
    tolerance = _FULL_PRECISION_TOLERANCE if task_runner.precision.is_exact else _REDUCED_PRECISION_TOLERANCE
    is_suspect = size_effect > tolerance
    next_draws.clear()
    # A model that keeps state between calls gives other results each time, and then nothing can be concluded.
    if not is_suspect.any() or not np.array_equal(together, score(first + second), equal_nan=True):
        return Dependence()

    # The model may draw random numbers, which follow the batch's shape. So each sample is scored twice in the same
    # position of a batch of the same shape, with different companions.
    swapped = score(second + first)
    first_twice = score(first + first)
    second_twice = score(second + second)
    mixed = np.concatenate([together, swapped])
    unmixed = np.concatenate([first_twice[:half], second_twice[half:], second_twice[:half], first_twice[half:]])
    companion_effect = _relative_difference(mixed, unmixed, compare_totals=is_shared)
    # If the values decide how many numbers are drawn, as in rejection sampling, other companions mean other noise.
    has_same_noise = len(set(next_draws)) == 1

    is_deterministic = (together == score(first + second, seed=1)).all(axis=0)
    # Noise alone makes a term suspect. Experts round differently in other company, so it needs stronger evidence.
    depends_on_company = companion_effect > np.where(is_deterministic, _SAME_SHAPE_TOLERANCE, tolerance)
    # A contrastive loss starts at log(batch size) whatever the companions are, if all outputs start out equal.
    is_loss = np.array([not term.is_metric for term in task_runner.terms])
    is_negligible = (np.maximum(np.abs(together), np.abs(apart)) < _NEGLIGIBLE_LOSS).all(axis=0)
    depends_on_size = is_loss & is_deterministic & (size_effect > _GROSS_DIFFERENCE) & ~is_negligible
    is_dependent = is_suspect & ((depends_on_company & (is_deterministic | has_same_noise)) | depends_on_size)
    names = [term.name for term, flag in zip(task_runner.terms, is_dependent, strict=True) if flag]
    return Dependence(names, is_random=not is_deterministic[is_dependent].any())


def _draw_from_each_generator(device: torch.device) -> tuple[float, ...]:
    return random.random(), np.random.random(), float(torch.rand(())), float(torch.rand((), device=device))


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
