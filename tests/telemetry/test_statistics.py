"""Every statistic, from the ranks' meters to the file, against a direct computation."""

import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from raytrain_app.core.batch import Batch
from raytrain_app.core.metrics import Attempt, LossSums, RankMetrics
from raytrain_app.core.spec import DataSpec
from raytrain_app.engine.flops import peak_flops
from raytrain_app.engine.guard.step import StepResult
from raytrain_app.engine.meter import Meter
from raytrain_app.telemetry.publisher import Publisher
from raytrain_app.telemetry.stats import MetricSchema
from raytrain_app.telemetry.timing import Pace
from tests.support import datasets, toys
from tests.support.jobs import lines, run_engine, table_job

NAMES = {"embodiment": ["a", "b/c", "é"], "mode": ["policy", "wam"], "source": ["s", "t"]}
SPEC = DataSpec(sources=NAMES["source"], embodiments=NAMES["embodiment"], modes=NAMES["mode"])
SCHEME = MetricSchema(NAMES["embodiment"], toys.ToyTask.terms, 12, 50, 0, {"s": 20, "t": 30})


def state_at(step):
    scale = SimpleNamespace(dynamic=False)
    return SimpleNamespace(step=step, updates=step, best=None, lr=0.1, loss_scale=scale, parameters=[torch.zeros(1)])


@given(st.integers(0, 2**32), st.integers(1, 5))
def test_any_division_among_ranks_and_any_order_of_messages(seed, world_size):
    random = np.random.default_rng(seed)
    meters = [Meter(SPEC, SCHEME.terms, SimpleNamespace(rank=rank, size=world_size), 0) for rank in range(world_size)]
    trained, mail = [], [[] for _ in meters]
    for step in range(1, 5):
        batch = toys.make_batch(step, 12, density=1)
        batch.tags.update(mode=random.integers(-1, 2, 12), source=random.integers(2, size=12))
        batch.tokens["right"] = random.integers(1, 50, 12)
        batch.inputs["losses"] = random.random((12, 2))
        owner, kept = random.integers(world_size, size=12), (random.random(12) < 0.8) | (np.arange(12) == 0)
        trained.append(batch.take(np.flatnonzero(kept)))
        for rank, meter in enumerate(meters):
            share, rows = batch.take(np.flatnonzero(owner == rank)), np.flatnonzero(kept[owner == rank])
            tokens = np.stack([share.tokens["left"], share.tokens["right"]], 1)[rows]
            meter.add(
                step, share, StepResult("applied", rows, share.inputs["losses"][rows], tokens, [], 12, 0, (), 1.0)
            )
            if step % 2 == 0:
                mail[rank].append(meter.collect_metrics(state_at(step), True))

    with tempfile.TemporaryDirectory() as folder:
        publisher = Publisher(Path(folder), SCHEME, lambda row: None)
        deliveries = [(rank, random.integers(3)) for rank in random.integers(world_size, size=12)]
        for rank, count in [*deliveries, *((rank, 2) for rank in range(world_size))]:  # late, and many times over
            publisher.record(Attempt("only", 0, world_size, 0, ""), mail[rank][:count])
            publisher.publish()
        _, row = lines(Path(folder, "metrics.jsonl"))

    whole, window = Batch.join(trained), Batch.join(trained[2:])
    expected = {f"train_tokens/{kind}": tokens.sum() for kind, tokens in whole.tokens.items()}
    for tag, names in NAMES.items():
        for suffix, amounts in (("", np.ones(len(whole))), ("_tokens", whole.tokens["left"] + whole.tokens["right"])):
            for position in set(whole.tags[tag].tolist()) - {-1}:
                share = amounts[whole.tags[tag] == position].sum() / amounts[whole.tags[tag] >= 0].sum()
                expected[f"train_stats_{tag}{suffix}/{names[position]}"] = 100 * share
    expected |= {
        f"train_stats_source_repeats/{'st'[n]}": (whole.tags["source"] == n).sum() / (20, 30)[n] for n in (0, 1)
    }
    for position in set(window.tags["embodiment"].tolist()):
        own, name = window.take(np.flatnonzero(window.tags["embodiment"] == position)), NAMES["embodiment"][position]
        near, far = own.inputs["losses"].sum(0) / [own.tokens["left"].sum(), own.tokens["right"].sum()]
        expected |= {f"train_stats_loss_detail/{name}_near_loss": near, f"train_stats_loss_detail/{name}_far_loss": far}
        expected[f"train_stats_loss/{name}"] = near + far / 2
    assert {key: value for key, value in row.items() if key.startswith("train_")} == pytest.approx(expected)


def test_requested_shares_mfu_and_a_slow_rank_in_a_real_run(tmp_path):
    labelled = datasets.table(tmp_path / "a.parquet", rows=40, embodiment=["x"] * 10 + ["y"] * 30)
    second = {"path": datasets.table(tmp_path / "b.parquet", rows=20), "embodiment": "x", "weight": 3}
    model = {"task.model": "torch.nn:Linear", "task.model_args": {"in_features": 5, "out_features": 2}}
    job = table_job(labelled, model | {"data.sources.1": second, "data.validation": 0, "ofu.peak_tflops": 1e-6})

    def slow(trainer, host, rank):
        trainer.state.model.register_forward_hook(lambda *_: time.sleep(0.03 * rank))

    run_engine(job, tmp_path / "run", 2, slow)
    row = lines(tmp_path / "run/metrics.jsonl")[-1]
    assert row["train_stats_embodiment_requested/x"] == row["train_stats_embodiment/x"] == 75 + 25 / 4
    assert (row["train_stats_source_requested/a.parquet"], row["train_stats_source_repeats/b.parquet"]) == (25, 12)
    # A product forward and one for the weights' gradient, of 2 x 5 x 2 FLOPs a sample, on two ranks of 1e6 FLOP/s.
    assert row["train/mfu"] == pytest.approx(100 * 40 * row["train/samples_per_sec"] / 2e6)
    assert row["time/slowest_rank"] == 1 and row["time_rank/0_communication"] > row["time_rank/1_communication"]
    assert row["memory/host_peak_gib"] > 0.05


def test_peaks():
    cards = [
        "NVIDIA H100 80GB HBM3",
        "NVIDIA H100 PCIe",
        "NVIDIA GB200",
        "NVIDIA B200",
        "NVIDIA RTX A1000",
        "NVIDIA H100 MIG 1g.10gb",
    ]
    assert [peak_flops(toys.make_job(), name, "bf16") for name in cards] == [
        989e12,
        756e12,
        2500e12,
        2250e12,
        None,
        None,
    ]
    assert peak_flops(toys.make_job(), cards[0], "fp32") == 494.5e12


def test_a_straggler_and_a_starved_rank_are_named_on_enough_evidence():
    parts = [(0, 4, 8), (0, 11, 1), (7, 4, 1)]
    seconds = [dict(zip(("data_wait", "compute", "communication"), each, strict=True)) for each in parts]
    reports = [
        RankMetrics(1, rank, 3, LossSums.zeros(1, 1), node=f"n{rank}", seconds=seconds[rank]) for rank in range(3)
    ]
    pace = Pace()
    assert pace.row(reports)[1] == {}
    straggler, starved = pace.row(reports)[1].values()
    assert "Rank 1 on n1 is a straggler" in straggler and "Rank 2 on n2 is starved: it waits for data 58%" in starved
