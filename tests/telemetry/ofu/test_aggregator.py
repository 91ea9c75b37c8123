"""Tests how the samples of several nodes become metrics."""

import pytest

from raytrain_app.core.metrics import LossSums, RankMetrics
from raytrain_app.telemetry.ofu.aggregator import OfuAggregator
from raytrain_app.telemetry.ofu.devices import Gpu, Sample

H100 = Gpu(uuid="a", index=0, name="NVIDIA H100 80GB HBM3", max_clock_mhz=2000)
B200 = Gpu(uuid="b", index=1, name="NVIDIA B200", max_clock_mhz=1000)


def make_sample(gpu, start, activity, clock_mhz):
    return Sample(gpu, start=start, end=start + 10, activity=activity, clock_mhz=clock_mhz)


def make_metrics(rank, **fields):
    return RankMetrics(step=9, rank=rank, world_size=2, train=LossSums.zeros(1, 1), **fields)


def test_warm_up_is_discarded_and_pauses_are_kept_apart():
    aggregator = OfuAggregator(max_clock_mhz=None)
    samples = [
        make_sample(H100, start=0, activity=99, clock_mhz=2000),  # It starts during warm-up.
        make_sample(H100, start=10, activity=50, clock_mhz=2000),  # Its checkpoint is too short to count.
        make_sample(H100, start=20, activity=30, clock_mhz=1000),
        make_sample(H100, start=30, activity=4, clock_mhz=2000),  # It overlaps a validation.
        make_sample(H100, start=40, activity=8, clock_mhz=2000),  # It overlaps a checkpoint.
        make_sample(H100, start=50, activity=77, clock_mhz=2000),  # It ends after the first metrics are sent.
    ]
    aggregator.add("one", samples)
    pauses = [("checkpoint", 15, 15.1), ("validation", 32, 38), ("checkpoint", 41, 45)]
    first_rank = make_metrics(rank=0, node="one", warmup_ended_at=5, sent_at=55, pauses=pauses)
    # The clock of the second node is 1,000 s ahead.
    aggregator.add("two", [make_sample(B200, start=1010, activity=10, clock_mhz=1000)])
    second_rank = make_metrics(rank=1, node="two", warmup_ended_at=1005, sent_at=1055)
    rank_metrics = [first_rank, second_rank]

    expected = {
        **dict.fromkeys(["ofu/H100", "ofu_node/one", "ofu_gpu/one/0"], (50 + 15) / 2),
        **dict.fromkeys(["ofu/B200", "ofu_node/two", "ofu_gpu/two/1", "ofu/slowest"], 10),
        "ofu/overall": 25,
        "ofu/mmaact": 30,
        "ofu/avg_pclk_mhz": 4000 / 3,
        "ofu/max_clock_mhz": 5000 / 3,
        "ofu/num_samples": 3,
        "ofu/validation": 4,
        "ofu/checkpoint": 8,
    }
    assert aggregator.update(rank_metrics) == pytest.approx(expected)

    # The first node's last sample is complete by this time, but the row waits for a sample from the second node.
    first_rank.pauses = []
    first_rank.sent_at = 61
    assert aggregator.update(rank_metrics) == {}
    aggregator.add("two", [make_sample(B200, start=1020, activity=13, clock_mhz=1000)])
    assert aggregator.update(rank_metrics)["ofu/overall"] == (77 + 13) / 2
    assert aggregator.update(rank_metrics) == {}
