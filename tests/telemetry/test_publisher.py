"""Tests that each step is published once, whatever restarts or fails."""

from dataclasses import replace

import numpy as np
import pytest

from raytrain_app.core.metrics import Attempt, Incident, LossSums, RankMetrics, Term
from raytrain_app.telemetry.progress import Progress
from raytrain_app.telemetry.publisher import Message, Publisher
from raytrain_app.telemetry.stats import MetricSchema
from tests.support.jobs import lines

TERMS = (Term("near", "left"), Term("far", "right", weight=0.5))
SCHEMA = MetricSchema(["a", "b", "c"], TERMS, batch_size=10, training_rows=100, validation_rows=0)
FIRST_ATTEMPT = Attempt(id="first", step=0, world_size=2, seconds=0.0, description="Starting.")


def make_publisher(folder):
    return Publisher(folder, SCHEMA, on_row=lambda row: None)


def make_metrics(step, rank, delay_s, attempt=FIRST_ATTEMPT):
    """Returns metrics of a run in which each step takes a second and has two incidents, which all ranks know."""
    incidents = [Incident(step, where, kind="oom", action="retried", phase="forward", samples=[]) for where in (0, 1)]
    return RankMetrics(
        step=step,
        rank=rank,
        world_size=attempt.world_size,
        generation=attempt.generation,
        train=LossSums(samples=np.ones(3), losses=np.full((3, 2), float(step)), tokens=np.ones((3, 2))),
        counts={"seconds/steps": step},
        work_done={"steps": 1, "samples": 10 // attempt.world_size},
        seconds={"compute": 1.0},
        incidents=incidents,
        sent_at=step + delay_s,
    )


def send(publisher, attempt, steps, ranks=(1, 0), delay_s=0):
    for rank in ranks:
        publisher.record_metrics(attempt, [make_metrics(step, rank, delay_s, attempt) for step in steps])
    publisher.publish()


def published_steps(folder):
    return [row["global_step"] for row in lines(folder / "metrics.jsonl")]


def test_a_step_waits_for_all_ranks_and_repeats_change_nothing(tmp_path):
    publisher = make_publisher(tmp_path)
    send(publisher, FIRST_ATTEMPT, [1, 2], ranks=[0])
    assert published_steps(tmp_path) == []
    send(publisher, FIRST_ATTEMPT, [1, 2, 3])
    send(publisher, FIRST_ATTEMPT, [2, 3])
    assert published_steps(tmp_path) == [1, 2, 3]
    assert len(lines(tmp_path / "incidents.jsonl")) == 6


def test_a_failure_at_step_14_rolls_back_to_the_checkpoint_at_step_10(tmp_path):
    forwarded_rows = []
    publisher = Publisher(tmp_path, SCHEMA, on_row=forwarded_rows.append)
    send(publisher, FIRST_ATTEMPT, range(1, 15))
    publisher.record_worker_failure(rank=1, detail="died")
    second_attempt = replace(FIRST_ATTEMPT, id="second", step=10, seconds=10.0)
    send(publisher, second_attempt, [11], delay_s=10)
    # These arrive late, from the workers that have been replaced.
    send(publisher, FIRST_ATTEMPT, [15])
    send(publisher, second_attempt, range(12, 21), delay_s=10)

    assert published_steps(tmp_path) == list(range(1, 21))
    assert [row["global_step"] for row in forwarded_rows] == [*range(1, 15), *range(11, 21)]
    incidents = lines(tmp_path / "incidents.jsonl")
    assert len(incidents) == 41
    (failure,) = [incident for incident in incidents if incident["kind"] == "worker_lost"]
    assert failure["step"] == 14
    assert failure["rank"] == 1
    summary = publisher.progress.summary("finished")
    assert summary["restarts"] == 1
    assert summary["goodput"] == pytest.approx(20 / 30)
    assert summary["badput"] == pytest.approx({"undone_steps": 4 / 30, "restarts": 6 / 30})


def failures_in(folder):
    incidents = lines(folder / "incidents.jsonl")
    return [(item["step"], item["rank"], item["action"]) for item in incidents if item["kind"] == "worker_lost"]


@pytest.mark.parametrize("survivor", [0, 1])
def test_a_row_whose_other_rank_died_lacks_only_the_figures_of_performance(tmp_path, survivor):
    publisher = make_publisher(tmp_path)
    send(publisher, FIRST_ATTEMPT, [1])
    send(publisher, FIRST_ATTEMPT, [2], ranks=[survivor])
    assert published_steps(tmp_path) == [1]
    send(publisher, replace(FIRST_ATTEMPT, generation=1), [3])

    rows = lines(tmp_path / "metrics.jsonl")
    assert [row["train/loss"] for row in rows] == [1.5, 3, 4.5]
    assert [row.get("train/samples_per_sec") for row in rows] == [10, None, 10]
    assert all(key.startswith("time") or key.endswith("per_sec") for key in rows[0].keys() - rows[1].keys())
    assert [incident["step"] for incident in lines(tmp_path / "incidents.jsonl")] == [1, 1, 2, 2, 3, 3]


def test_a_step_need_not_wait_for_a_dead_rank_before_a_checkpoint_or_at_the_end(tmp_path):
    publisher = make_publisher(tmp_path)
    send(publisher, FIRST_ATTEMPT, [1, 2, 3], ranks=[1])
    publisher.publish(without_waiting_until=2)
    assert published_steps(tmp_path) == [1, 2]
    publisher.close()
    assert published_steps(tmp_path) == [1, 2, 3]


def test_a_step_that_two_generations_have_sent_is_published_once_from_the_newer(tmp_path):
    publisher = make_publisher(tmp_path)
    send(publisher, FIRST_ATTEMPT, [1], ranks=[1])
    alone = replace(FIRST_ATTEMPT, generation=1, world_size=1, description="Going on alone.")
    send(publisher, alone, [1], ranks=[0])
    send(publisher, FIRST_ATTEMPT, [1], ranks=[0])

    (row,) = lines(tmp_path / "metrics.jsonl")
    assert row["train/samples_per_sec"] == 10
    assert "time_rank/1_compute" not in row
    assert len(lines(tmp_path / "incidents.jsonl")) == 2
    assert [message.text for message in publisher.messages if not message.is_warning] == [
        "Starting.",
        "Going on alone.",
    ]


def test_each_failure_is_written_once_when_the_run_has_outlived_it_or_has_ended(tmp_path):
    publisher = make_publisher(tmp_path)
    send(publisher, FIRST_ATTEMPT, [1, 2])
    publisher.record_worker_failure(rank=1, detail="died", step=3)
    publisher.record_worker_failure(rank=0, detail="died too")
    assert failures_in(tmp_path) == []

    # The monitor restarts while both failures are pending.
    publisher = make_publisher(tmp_path)
    publisher.record_recovery()
    publisher.record_recovery()
    send(publisher, replace(FIRST_ATTEMPT, generation=1), [3, 4])
    publisher.record_worker_failure(rank=1, detail="died again")
    publisher.close()

    assert failures_in(tmp_path) == [(3, 1, "restarted"), (2, 0, "restarted"), (4, 1, "stopped")]
    assert published_steps(tmp_path) == [1, 2, 3, 4]
    summary = publisher.progress.summary("failed")
    assert summary["restarts"] == 2
    assert summary["badput"]["undone_steps"] == 0


def test_a_new_publisher_continues_where_a_killed_one_stopped(tmp_path):
    send(make_publisher(tmp_path), FIRST_ATTEMPT, [1, 2])
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"global_step": 3}\n{"global_st')
    send(make_publisher(tmp_path), FIRST_ATTEMPT, [2, 3, 4])
    assert published_steps(tmp_path) == [1, 2, 3, 4]


def test_without_stored_progress_the_rows_are_left_alone(tmp_path):
    send(make_publisher(tmp_path), FIRST_ATTEMPT, [1, 2])
    (tmp_path / ".progress.json").unlink()
    make_publisher(tmp_path).close()
    assert published_steps(tmp_path) == [1, 2]


def test_rows_that_cannot_be_written_are_written_later(tmp_path):
    folder = tmp_path / "run"
    folder.mkdir()
    publisher = make_publisher(folder)
    send(publisher, FIRST_ATTEMPT, [1])
    folder.rename(tmp_path / "away")
    send(publisher, FIRST_ATTEMPT, [2])
    send(publisher, FIRST_ATTEMPT, [3])
    (tmp_path / "away").rename(folder)
    send(publisher, FIRST_ATTEMPT, [4])
    assert published_steps(folder) == [1, 2, 3, 4]
    write_warnings = [message for message in publisher.messages if "Cannot write" in message.text]
    assert len(write_warnings) == 1


def test_messages_are_taken_once_and_in_order(tmp_path):
    publisher = make_publisher(tmp_path)
    publisher.record_metrics(FIRST_ATTEMPT, [])
    publisher.warn("Take care.")
    publisher.record_worker_failure(rank=1, detail="died")
    assert publisher.take_messages() == [
        Message("Starting.", is_warning=False),
        Message("Take care.", is_warning=True),
        Message("Lost rank 1 after step 0: died", is_warning=True),
    ]
    assert publisher.take_messages() == []


def test_a_warning_is_kept_once_through_ranks_restarts_and_resumes(tmp_path):
    def warn_on_all_ranks(publisher, attempt):
        for rank in (0, 1):
            metrics = replace(make_metrics(attempt.step + 1, rank, delay_s=0), warnings=["No gradient."])
            publisher.record_metrics(attempt, [metrics])
        publisher.publish()

    publisher = make_publisher(tmp_path)
    warn_on_all_ranks(publisher, FIRST_ATTEMPT)
    publisher.record_worker_failure(rank=1, detail="died")
    warn_on_all_ranks(publisher, replace(FIRST_ATTEMPT, id="second"))
    assert [message.text for message in publisher.messages].count("No gradient.") == 1

    warn_on_all_ranks(make_publisher(tmp_path), replace(FIRST_ATTEMPT, id="third", step=1))
    assert Progress.load(tmp_path).summary("finished")["warnings"] == ["No gradient."]


def test_a_warning_is_kept_although_its_step_is_never_published(tmp_path):
    publisher = make_publisher(tmp_path)
    publisher.record_metrics(FIRST_ATTEMPT, [RankMetrics(step=0, rank=0, world_size=2, warnings=["No gradient."])])
    publisher.publish()
    assert Progress.load(tmp_path).warnings == ["No gradient."]


def test_a_resumed_run_forgets_the_warnings_of_the_earlier_job_and_keeps_the_others():
    progress = Progress()
    progress.start_job(["Too short.", "Changed."], corrections=["Changed."])
    progress.add_warning("straggler 1", "It took 3 s.")
    progress.step = 10
    progress.start_job(["Idle."], corrections=[])
    progress.add_warning("straggler 1", "It took 4 s.")
    assert progress.warnings == ["Idle.", "Changed.", "It took 3 s."]


def test_progress_is_stale_from_a_regrouping_until_the_new_group_has_a_row(tmp_path):
    publisher = make_publisher(tmp_path)
    send(publisher, FIRST_ATTEMPT, [1])
    assert not publisher.is_progress_stale
    regrouped = replace(FIRST_ATTEMPT, generation=1)
    publisher.record_metrics(regrouped, [])
    send(publisher, FIRST_ATTEMPT, [2])
    assert publisher.is_progress_stale
    send(publisher, regrouped, [3])
    assert not publisher.is_progress_stale
