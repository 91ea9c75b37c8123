"""The two small all-reduces of the guarded step: the counts before a try, and the status after it.

Both sum a vector of floats on the host. A flag is sent as 0 or 1, so its sum is positive if any rank set it.
"""

import math
from dataclasses import dataclass

import numpy as np

from raytrain_app.engine.guard.recovery import Recovery
from raytrain_app.engine.parallel.group import Group
from raytrain_app.engine.parallel.replica import BackwardResult
from raytrain_app.engine.trainer_io import NO_SIGNALS, Signals


@dataclass
class GlobalCounts:
    """What all ranks together have left to train on, before a try."""

    batch_size: int
    remaining_samples: int
    # This has the remaining samples' tokens, with one count for each term.
    tokens: np.ndarray
    # This is the sum of `Recovery.bad_samples`.
    bad_samples: int = 0
    any_gave_up: bool = False
    # This is true if the reading of a sample has shown a mistake in the job, so that the run must stop.
    any_fatal_read: bool = False
    signals: Signals = NO_SIGNALS

    @property
    def most_samples_are_bad(self) -> bool:
        """Whether the search has dropped more samples than remain, which points to the model and not to the data."""
        return self.bad_samples > self.remaining_samples


@dataclass
class GlobalStatus:
    """What all ranks together met in a try."""

    # This is true if a micro-batch raised an exception, which includes running out of memory.
    any_error: bool
    any_nonfinite_loss: bool
    # This is true if a row has an absurd value that has wrecked a rank's running statistics.
    any_outlier: bool
    # This is infinite if a gradient or a buffer is not finite on any rank.
    grad_norm: float
    # The model's buffers are copied from this rank.
    first_rank_with_rows: int
    # This has a flag for each trained parameter, which is true if any rank's loss reached it.
    used_parameters: np.ndarray
    signals: Signals
    # This is the sum of the ranks' `Lookahead.pop_local_counts()`.
    next_counts: np.ndarray
    # This is the sum of the ranks' `Tally` vectors.
    tally: np.ndarray
    # This is true if any rank has events or a new micro-batch size, which the other ranks must then be told.
    any_news: bool
    # This is true if `ModelSync.has_changes_to_tell` on any rank.
    any_model_changes: bool


def all_reduce_counts(
    group: Group, recovery: Recovery, signals: Signals | None, *, has_fatal_read: bool = False
) -> GlobalCounts:
    """Sums the samples and tokens that the ranks have left in this step."""
    scalars, tokens, signal_sums = group.all_reduce_coalesced(
        [len(recovery.batch), len(recovery.rows), recovery.bad_samples, recovery.gave_up, has_fatal_read],
        recovery.tokens[recovery.rows].sum(axis=0),
        signals or (),
    )
    batch_size, remaining_samples, bad_samples, ranks_that_gave_up, ranks_with_fatal_read = scalars
    return GlobalCounts(
        batch_size=int(batch_size),
        remaining_samples=int(remaining_samples),
        tokens=tokens,
        bad_samples=int(bad_samples),
        any_gave_up=bool(ranks_that_gave_up),
        any_fatal_read=bool(ranks_with_fatal_read),
        signals=_to_signals(signal_sums),
    )


def all_reduce_status(
    group: Group,
    result: BackwardResult,
    *,
    has_rows: bool,
    has_buffers: bool,
    has_model_changes: bool,
    has_outliers: bool,
    signals: Signals | None,
    next_counts: np.ndarray,
    tally: np.ndarray,
    has_news: bool,
) -> GlobalStatus:
    """Combines the ranks' results of a try. Besides the gradients and buffers, a healthy step sends only this."""
    # All ranks hold the same gradient, but different hardware may round its norm differently, so rank 0's norm counts.
    # Another rank adds its norm only if that is infinite, which its own buffers can make it.
    local_norm = result.grad_norm if group.rank == 0 or math.isinf(result.grad_norm) else 0.0

    # Each rank sets its own flag. The flags only choose whose buffers to copy, so without buffers one flag will do.
    has_rows_by_rank = np.zeros(group.world_size if has_buffers else 1, bool)
    if group.rank < len(has_rows_by_rank):
        has_rows_by_rank[group.rank] = has_rows

    sums = group.all_reduce_coalesced(
        [bool(result.errors), result.loss_is_nonfinite.any(), local_norm, has_news],
        has_rows_by_rank,
        [has_model_changes] if has_buffers else [],
        [has_outliers] if has_buffers else [],
        result.used_parameters,
        signals or (),
        next_counts,
        tally,
    )
    scalars, ranks_with_rows, model_changes, outliers, parameter_uses, signal_sums, next_count_sums, tally_sums = sums
    ranks_with_error, ranks_with_nonfinite_loss, grad_norm, ranks_with_news = scalars
    return GlobalStatus(
        any_error=bool(ranks_with_error),
        any_nonfinite_loss=bool(ranks_with_nonfinite_loss),
        any_outlier=bool(outliers.any()),
        grad_norm=float(grad_norm),
        first_rank_with_rows=int(ranks_with_rows.argmax()),
        used_parameters=parameter_uses > 0,
        signals=_to_signals(signal_sums),
        next_counts=next_count_sums,
        tally=tally_sums,
        any_news=bool(ranks_with_news),
        any_model_changes=bool(model_changes.any()),
    )


def _to_signals(sums: np.ndarray) -> Signals:
    """Returns the signals that any rank set. `sums` is empty if the step was called without signals."""
    if not len(sums):
        return NO_SIGNALS
    return Signals(*(bool(ranks) for ranks in sums))
