"""Whole runs with a transform and a dataset that is read in place, under every kind of fault."""

import pytest

from raytrain_app.config.schema import Fault, replace_keys
from raytrain_app.data.plan import DataShard
from raytrain_app.job.resolver import resolve
from tests.support import reading, toys
from tests.support.commands import run_command, write_job
from tests.support.jobs import SGD, exported, lines, run_engine
from tests.support.ranks import Killed

pytestmark = pytest.mark.slow
CODES = {"3": reading.RAISES, "11": toys.NAN_INPUT, "20": toys.HUGE_FORWARD}


@pytest.fixture
def job(tmp_path):
    source = {"path": f"{reading.MODULE}:Noisy", "args": {"rows": 32, "codes": CODES}, "cache": False}
    settings = {"data.transform": f"{reading.MODULE}:jitter", "checkpoint.every": 2, "train.steps": 6}
    return reading.job_for(tmp_path, source, SGD | settings | {"scaling.gpu": False})


def weights(folder):
    return {name.removeprefix("model/"): value for name, value in exported(folder).items() if name.startswith("model/")}


def test_the_weights_are_those_of_plain_training_on_any_workers_and_after_a_kill(tmp_path, job):
    run_engine(job, tmp_path / "one")
    batches = list(resolve(job).training_batches(DataShard(), 0))
    toys.assert_close(weights(tmp_path / "one"), reading.plain_masked_loop(batches))
    last = lines(tmp_path / "one/metrics.jsonl")[-1]
    assert [last[f"guard_dropped/{kind}"] for kind in ("unreadable", "nonfinite_input", "oom")] == [3, 3, 3]
    kept = [toys.clean(batch.without_unreadable()) for batch in batches]
    assert last["train_tokens/target"] == sum(batch.inputs["loss_mask"].sum() for batch in kept)

    run_engine(job, tmp_path / "three", 3)
    toys.assert_close(weights(tmp_path / "three"), weights(tmp_path / "one"))

    killed = replace_keys(job, {"guard.faults": [Fault(kind="kill", step=6)]})
    assert isinstance(run_engine(killed, tmp_path / "killed", may_fail=True)[0], Killed)
    assert run_engine(killed, tmp_path / "killed") == [True]
    toys.assert_identical(exported(tmp_path / "killed"), exported(tmp_path / "one"))


def test_check_names_the_rows_that_training_would_drop(tmp_path, job):
    write_job(tmp_path, replace_keys(job, {"data.validation": 0.25}))
    output = run_command(tmp_path, "check", "job.yaml", status=0)
    assert "dropped Noisy row 3 (__getitem__ raised OSError in reading.py, line" in output
