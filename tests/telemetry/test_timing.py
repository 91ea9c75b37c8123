"""Tests the warnings about ranks that slow the others down."""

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
