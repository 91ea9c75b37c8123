"""From reports to rows: exact, and once each."""

import io
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain_app.core.metrics import Attempt, Incident, LossSums, RankMetrics, Term
from raytrain_app.telemetry.console import Console
from raytrain_app.telemetry.publisher import Publisher
from raytrain_app.telemetry.stats import MetricSchema, reduce_metrics
from tests.support.jobs import lines

TERMS = (Term("near", "left"), Term("far", "right", 0.5))
SCHEME = MetricSchema(["a", "b", "c"], TERMS, batch_size=10, training_rows=100, validation_rows=0)
FIRST = Attempt("first", 0, 2, 0.0, "")


@given(st.integers(0, 2**32), st.integers(1, 6), st.integers(1, 30))
def test_rows_equal_a_direct_computation_however_samples_are_divided(seed, world_size, count):
    random = np.random.default_rng(seed)
    embodiment, owner = random.integers(3, size=count), random.integers(world_size, size=count)
    tokens = random.integers(1, 100, (count, 2))
    losses = tokens * random.random((count, 2))
    reports = []
    for rank in range(world_size):
        sums = LossSums.zeros(3, 2)
        sums.add(embodiment[owner == rank], losses[owner == rank], tokens[owner == rank])
        counts = {f"embodiment_samples/{name}": n for name, n in zip("abc", sums.samples, strict=True) if n}
        reports.append(RankMetrics(5, rank, world_size, sums, counts=counts))
    row = reduce_metrics(reports, SCHEME)
    assert row["train/loss"] == pytest.approx(losses.sum(0) / tokens.sum(0) @ [1, 0.5])
    for position, name in enumerate("abc"):
        own = embodiment == position
        assert (f"train_stats_loss/{name}" in row) == own.any()
        if own.any():
            assert row[f"train_stats_loss_detail/{name}_far_loss"] == pytest.approx(
                losses[own, 1].sum() / tokens[own, 1].sum()
            )
            assert row[f"train_stats_embodiment/{name}"] == pytest.approx(100 * own.mean())


def report(step, rank, at=None):
    """Each step takes a second, and has an incident."""
    sums = LossSums(np.ones(3), np.full((3, 2), float(step)), np.ones((3, 2)))
    incidents = [Incident(step, rank, "oom", "retried", "forward", [])]
    counts = {"seconds/steps": step} if rank == 0 else {}
    return RankMetrics(
        step,
        rank,
        2,
        sums,
        None,
        counts,
        {},
        incidents,
        sent_at=at or step,
    )


def send(publisher, attempt, steps, ranks=(1, 0), late=0):
    for rank in ranks:
        publisher.record(attempt, [report(step, rank, step + late) for step in steps])
    publisher.publish()


def steps_in(folder):
    return [row["global_step"] for row in lines(folder / "metrics.jsonl")]


def test_a_step_waits_for_all_ranks_and_repeats_change_nothing(tmp_path):
    publisher = Publisher(tmp_path, SCHEME, lambda row: None)
    send(publisher, FIRST, [1, 2], ranks=[0])
    assert steps_in(tmp_path) == []
    send(publisher, FIRST, [1, 2, 3])
    send(publisher, FIRST, [2, 3])
    assert steps_in(tmp_path) == [1, 2, 3] and len(lines(tmp_path / "incidents.jsonl")) == 6


def test_saved_at_10_and_lost_at_14(tmp_path):
    forwarded = []
    publisher = Publisher(tmp_path, SCHEME, forwarded.append)
    send(publisher, FIRST, range(1, 15))
    publisher.lost(1, "died")
    publisher.lost(None, "an echo")
    second = replace(FIRST, id="second", step=10, seconds=10.0)
    send(publisher, second, [11], late=10)
    send(publisher, FIRST, [15])  # from the dead
    send(publisher, second, range(12, 21), late=10)
    assert steps_in(tmp_path) == list(range(1, 21))
    assert [row["global_step"] for row in forwarded] == [*range(1, 15), *range(11, 21)]
    incidents = lines(tmp_path / "incidents.jsonl")
    assert len(incidents) == 41 and [
        (each["step"], each["rank"]) for each in incidents if each["kind"] == "worker_lost"
    ] == [(14, 1)]
    summary = publisher.progress.summary("finished")
    assert (summary["restarts"], summary["goodput"]) == (1, pytest.approx(20 / 30))
    assert summary["badput"] == pytest.approx({"undone_steps": 4 / 30, "restarts": 6 / 30})


def test_a_replacement_goes_on_where_a_killed_one_stopped(tmp_path):
    send(Publisher(tmp_path, SCHEME, lambda row: None), FIRST, [1, 2])
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"global_step": 3}\n{"global_st')
    send(Publisher(tmp_path, SCHEME, lambda row: None), FIRST, [2, 3, 4])
    assert steps_in(tmp_path) == [1, 2, 3, 4]


def test_without_its_own_state_it_leaves_the_rows_alone(tmp_path):
    send(Publisher(tmp_path, SCHEME, lambda row: None), FIRST, [1, 2])
    (tmp_path / ".progress.json").unlink()
    Publisher(tmp_path, SCHEME, lambda row: None).close()
    assert steps_in(tmp_path) == [1, 2]


def test_rows_that_cannot_be_written_wait(tmp_path):
    folder = tmp_path / "run"
    folder.mkdir()
    publisher = Publisher(folder, SCHEME, lambda row: None)
    send(publisher, FIRST, [1])
    folder.rename(tmp_path / "away")
    send(publisher, FIRST, [2])
    send(publisher, FIRST, [3])
    (tmp_path / "away").rename(folder)
    send(publisher, FIRST, [4])
    assert steps_in(folder) == [1, 2, 3, 4]
    assert sum("Cannot write" in text for _, text in publisher.messages) == 1


def test_names_stay_text_on_the_console():
    stream = io.StringIO()
    Console(stream).info("[bold]robot\x1b[2J")
    assert stream.getvalue() == "[bold]robot\\x1b[2J\n"
