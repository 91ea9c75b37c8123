"""Whole runs that the guard's limits end."""

from raytrain_app.errors import Diverged
from tests.support import datasets, toys
from tests.support.jobs import SGD, lines, run_engine, table_job


def run_to_divergence(tmp_path, overrides, codes=None):
    """Runs a job that must fail on both ranks, and returns the message."""
    job = table_job(datasets.table(tmp_path / "t.parquet", codes=codes), {"data.validation": 0, **overrides})
    results = run_engine(job, tmp_path / "run", 2, may_fail=True)
    assert [result.type for result in results] == [Diverged, Diverged]
    assert not (tmp_path / "run/final").exists()
    return results[0].message


def test_a_diverged_run_ends_with_a_diagnosis(tmp_path):
    message = run_to_divergence(tmp_path, SGD | {"optim.lr": 1e12, "guard.max_consecutive_skips": 3})
    assert "3 steps in a row" in message
    assert "optim.lr" in message
    incidents = lines(tmp_path / "run/incidents.jsonl")
    assert len({incident["step"] for incident in incidents if incident["action"] == "skipped"}) == 3


def test_a_run_that_applied_no_update_fails(tmp_path):
    message = run_to_divergence(tmp_path, {"guard.max_consecutive_skips": 0}, dict.fromkeys(range(96), toys.NAN_INPUT))
    assert "applied no update in 20 steps" in message
    assert "nonfinite_input" in message


def test_a_high_drop_rate_warns_and_then_ends_the_run(tmp_path):
    message = run_to_divergence(
        tmp_path, {"guard.window": 15, "guard.max_drop_rate": 0.2}, dict.fromkeys(range(30), toys.NAN_INPUT)
    )
    assert "step 15" in message
    assert "guard.max_drop_rate" in message
    messages = (tmp_path / "run/messages.txt").read_text()
    assert messages.count("HIGH DROP RATE") == 1
    # The console shows only a few of the incidents.
    assert messages.count("nonfinite_input") <= 4 < len(lines(tmp_path / "run/incidents.jsonl"))
