"""Computes where each rank's step time goes, and finds the rank that slows the others down."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from raytrain_app.core.metrics import RankMetrics
from raytrain_app.telemetry.stats import Row

# Arrays of seconds in this module have a row for each rank and a column for each of these parts of a step.
STEP_PARTS = ("data_wait", "compute", "communication")
_DATA_WAIT = STEP_PARTS.index("data_wait")
_COMPUTE = STEP_PARTS.index("compute")

# With more ranks than this, a row has only their mean and maximum.
_MAX_RANKS_LISTED = 16
# Warnings are based on at least this much step time, so that one slow step does not cause one.
_WINDOW_S = 20.0
# A straggler computes for more than this multiple of the other ranks' median.
_STRAGGLER_FACTOR = 1.5
# A starved rank waits for data for more than this fraction of its time.
_STARVED_FRACTION = 0.2


class TimingResult(NamedTuple):
    """The `time` metrics of one row, and any warnings about slow ranks. The warnings' keys are their topics."""

    row: Row
    warnings: dict[str, str]


class RankTimings:
    """Accumulates the ranks' step times, and checks each full window for a straggler and a starved rank."""

    def __init__(self) -> None:
        self._window_seconds: np.ndarray | None = None
        self._warmup_ends: set[float] = set()

    def update(self, rank_metrics: Sequence[RankMetrics]) -> TimingResult:
        """Takes all ranks' metrics of the next step, in order of rank."""
        seconds = np.array([_seconds_by_part(metrics) for metrics in rank_metrics])
        every_rank_was_timed = seconds.sum(axis=1).all()
        if not rank_metrics[0].train or not every_rank_was_timed:
            return TimingResult(row={}, warnings={})
        row = _time_metrics(seconds)

        # These times change when a worker joins, and when it has warmed up. Its first steps may compile the model.
        warmup_ends = {metrics.warmup_ended_at for metrics in rank_metrics if metrics.warmup_ended_at is not None}
        if warmup_ends != self._warmup_ends:
            self._warmup_ends = warmup_ends
            return TimingResult(row, warnings={})

        # The window starts afresh if the world size has changed.
        if self._window_seconds is None or self._window_seconds.shape != seconds.shape:
            self._window_seconds = np.zeros_like(seconds)
        self._window_seconds = seconds + self._window_seconds

        warnings: dict[str, str] = {}
        if self._window_seconds[0].sum() >= _WINDOW_S:
            warnings |= _straggler_warning(self._window_seconds, rank_metrics)
            warnings |= _starvation_warning(self._window_seconds, rank_metrics)
            self._window_seconds = None
        return TimingResult(row, warnings)


def _seconds_by_part(metrics: RankMetrics) -> list[float]:
    return [metrics.seconds.get(part, 0.0) for part in STEP_PARTS]


def _time_metrics(seconds: np.ndarray) -> Row:
    world_size = len(seconds)
    percentages = 100 * seconds / seconds.sum(axis=1, keepdims=True)
    row: Row = {}
    for part, part_percentages in zip(STEP_PARTS, percentages.T, strict=True):
        row[f"time/{part}"] = float(part_percentages.mean())
        row[f"time/{part}_max"] = float(part_percentages.max())
        if world_size <= _MAX_RANKS_LISTED:
            for rank, percentage in enumerate(part_percentages):
                row[f"time_rank/{rank}_{part}"] = float(percentage)
    row["time/slowest_rank"] = int(seconds[:, _COMPUTE].argmax())
    row["time/most_starved_rank"] = int(seconds[:, _DATA_WAIT].argmax())
    return row


def _straggler_warning(seconds: np.ndarray, rank_metrics: Sequence[RankMetrics]) -> dict[str, str]:
    """Returns a warning, by topic, if the rank that computed longest took much longer than the others."""
    if len(rank_metrics) == 1:
        return {}
    compute_seconds = seconds[:, _COMPUTE]
    rank = int(compute_seconds.argmax())
    median_of_others = np.median(np.delete(compute_seconds, rank))
    if compute_seconds[rank] <= _STRAGGLER_FACTOR * median_of_others:
        return {}
    warning = (
        f"Rank {rank} on {rank_metrics[rank].node} is a straggler: it computed for {compute_seconds[rank]:.1f} s "
        f"where the others took {median_of_others:.1f} s, and they wait for it."
    )
    return {f"straggler {rank}": warning}


def _starvation_warning(seconds: np.ndarray, rank_metrics: Sequence[RankMetrics]) -> dict[str, str]:
    """Returns a warning, by topic, if the rank that waited longest for data spent much of its time that way."""
    rank = int(seconds[:, _DATA_WAIT].argmax())
    wait_seconds = seconds[rank, _DATA_WAIT]
    total_seconds = seconds[rank].sum()
    if wait_seconds <= _STARVED_FRACTION * total_seconds:
        return {}
    warning = (
        f"Loading limits this run. Rank {rank} on {rank_metrics[rank].node} is starved: it waits for data "
        f"{wait_seconds / total_seconds:.0%} of the time. If that node's CPUs are busy, add CPU nodes, or "
        "raise scaling.cpus_per_worker where other work shares the node. If they are idle, raise scaling.loaders."
    )
    return {f"starved {rank}": warning}
