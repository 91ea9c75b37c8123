"""Tests the warnings about ranks that slow the others down."""

import pytest

from raytrain_app.core.metrics import LossSums, RankMetrics
from raytrain_app.telemetry.timing import RankTimings


def test_a_straggler_and_a_starved_rank_are_named_once_the_window_is_full():
    seconds_by_rank = [
        {"data_wait": 0, "compute": 4, "communication": 8},
        {"data_wait": 0, "compute": 11, "communication": 1},
        {"data_wait": 7, "compute": 4, "communication": 1},
    ]
    rank_metrics = [
        RankMetrics(step=1, rank=rank, world_size=3, train=LossSums.zeros(1, 1), node=f"n{rank}", seconds=seconds)
        for rank, seconds in enumerate(seconds_by_rank)
    ]
    timings = RankTimings()
    # Each update adds 12 s, so the second one fills the window of 20 s.
    assert timings.update(rank_metrics).warnings == {}
    straggler_warning, starvation_warning = timings.update(rank_metrics).warnings.values()
    assert "Rank 1 on n1 is a straggler" in straggler_warning
    assert "Rank 2 on n2 is starved: it waits for data 58%" in starvation_warning


def metrics_of_two_ranks(part, seconds, warmup_ended_at):
    """Rank 0 waits while rank 1 spends these seconds on this part of the step."""
    rank_seconds = [{"compute": 1, "communication": seconds}, {"compute": 1} | {part: seconds}]
    return [
        RankMetrics(1, rank, 2, train=LossSums.zeros(1, 1), seconds=rank_seconds[rank], warmup_ended_at=ended_at)
        for rank, ended_at in enumerate([100.0, warmup_ended_at])
    ]


@pytest.mark.parametrize("part", ["compute", "data_wait"])
@pytest.mark.parametrize("newcomers_warmup_end", [None, 200.0])
def test_a_replacement_is_named_for_its_later_steps_and_not_for_its_first(part, newcomers_warmup_end):
    timings = RankTimings()
    for _ in range(2):
        assert not timings.update(metrics_of_two_ranks("compute", 1, 100.5)).warnings
    slow_steps = metrics_of_two_ranks(part, 60, newcomers_warmup_end)
    first = timings.update(slow_steps)
    assert not first.warnings
    assert first.row[f"time_rank/1_{part}"] > 90
    (warning,) = timings.update(slow_steps).warnings.values()
    assert "Rank 1" in warning
