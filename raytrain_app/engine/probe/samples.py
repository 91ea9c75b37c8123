"""Chooses the few samples on which the probe runs the model. The choice depends on sizes, and never on a clock."""

from collections.abc import Sequence

import numpy as np
import torch

from raytrain_app.core.batch import Batch
from raytrain_app.engine.memory import halve
from raytrain_app.engine.task_runner import TaskRunner, find_unusable_rows

# It takes two samples to see one affect the other.
MIN_ROWS = 2
_MAX_ROWS = 8
_MAX_TRIES = 6
# A model with this many parameters, or a sample with this many values, is costly. It gets two samples, cut short.
_COSTLY_PARAMETERS = 5_000_000
_COSTLY_SAMPLE_VALUES = 50_000
_MAX_COSTLY_TOKENS = 8


def choose_samples(task_runner: TaskRunner, batches: Sequence[Batch], max_rows: int | None) -> tuple[Batch, Batch]:
    """Returns a micro-batch, and the same rows as the probe's own passes take them, which may be cut short.

    Their losses are finite. If there are no such rows, at least their inputs are.
    """
    pool = batches[0] if len(batches[0]) >= MIN_ROWS else Batch.join(batches)
    is_costly = _is_costly(task_runner, pool)
    size = min(MIN_ROWS if is_costly else _MAX_ROWS, len(batches[0]), max_rows or _MAX_ROWS)
    size = max(size, MIN_ROWS)
    has_tokens = task_runner.count_tokens(pool)[:, task_runner.term_weights != 0].any(axis=1)
    candidates = np.setdiff1d(np.flatnonzero(has_tokens), find_unusable_rows(pool))
    fallback = pool.take(candidates[:size])

    should_cut = is_costly and bool(pool.lengths)
    for _ in range(_MAX_TRIES):
        rows = candidates[:size]
        if not len(rows):
            break
        whole = pool.take(rows)
        batch = _cut_sequences(whole) if should_cut else whole
        is_finite = has_finite_losses(task_runner, batch)
        if is_finite is None and should_cut:
            # The model may take only rows of the data's own length.
            should_cut = False
        elif is_finite is None:
            # Either the size or one of the samples is at fault, so the next try changes both.
            size = max(halve(size), MIN_ROWS)
            candidates = np.roll(candidates, -size)
        elif is_finite.all():
            return whole, batch
        else:
            candidates = candidates[~np.isin(candidates, rows[~is_finite])]
    fallback = fallback.take(slice(size))
    return fallback, fallback


@torch.no_grad()
def has_finite_losses(task_runner: TaskRunner, batch: Batch) -> np.ndarray | None:
    """Returns a flag for each row, or None if the forward pass raises."""
    try:
        losses = task_runner.compute_losses(batch, active_terms=task_runner.term_weights != 0)
        return losses.isfinite().all(dim=1).cpu().numpy()
    except Exception:
        return None


def _is_costly(task_runner: TaskRunner, batch: Batch) -> bool:
    parameter_count = sum(parameter.numel() for parameter in task_runner.model.parameters())
    sample_values = sum(values[:1].size for values in batch.inputs.values())
    return parameter_count >= _COSTLY_PARAMETERS or sample_values >= _COSTLY_SAMPLE_VALUES


def _cut_sequences(batch: Batch) -> Batch:
    """Keeps a few positions of each row, from its first token that counts.

    A row with tokens of several kinds, or with columns of different lengths, may mean nothing once it is cut.
    """
    lengths, *other_lengths = batch.lengths.values()
    if len(batch.masks) != 1 or any((other != lengths).any() for other in other_lengths):
        return batch
    ((kind, mask),) = batch.masks.items()
    width = min(_MAX_COSTLY_TOKENS, mask.shape[1])
    starts = np.minimum(mask.argmax(axis=1), (lengths - width).clip(min=0))
    rows = np.arange(len(batch))[:, None]
    positions = starts[:, None] + np.arange(width)

    columns = batch.to_columns()
    for name in batch.lengths:
        columns[name] = columns[name][rows, positions]
        columns[f"lengths/{name}"] = np.minimum(lengths, width)
    columns[f"tokens/{kind}"] = columns[f"masks/{kind}"].sum(axis=1)
    return Batch.from_columns(columns)
