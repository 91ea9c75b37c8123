"""What `check` and `eval` say of a row that ends its process. They have no driver to find and drop it."""

import signal
from pathlib import Path

import pytest

import raytrain_app
from raytrain_app.commands.dry_run.failures import describe_death
from raytrain_app.config.jobfile import dump_job
from raytrain_app.core.crashes import CrashRecord
from tests.support import datasets
from tests.support.commands import Command, run_command, wait_until, write_job
from tests.support.jobs import table_job
from tests.support.poison import POISON, drive

pytestmark = pytest.mark.slow
HELD_OUT_ROW = 5


@pytest.fixture
def job(tmp_path):
    held_out = datasets.table(tmp_path / "held-out.parquet", 8, {HELD_OUT_ROW: POISON})
    settings = {
        "run.name": "run",
        "task.model": "tests.support.poison:PoisonNet",
        "data.sources.1": {"path": str(held_out), "split": "validation"},
        "train.steps": 2,
        "scaling.gpu": False,
    }
    return table_job(datasets.table(tmp_path / "t.parquet"), settings)


def test_check_names_the_signal_the_frame_and_the_rows(tmp_path, job):
    write_job(tmp_path, job)
    output = run_command(tmp_path, "check", "job.yaml", status=2)
    assert "Segmentation fault (signal 11)" in output
    assert "in die" in output
    assert f"held-out.parquet row {HELD_OUT_ROW}" in output


def test_eval_leaves_out_a_convicted_row_and_names_one_that_it_dies_on(tmp_path, job):
    run = tmp_path / "run"
    assert drive(job, run).results == [True]
    (run / "config.yaml").write_text(dump_job(job))
    output = run_command(tmp_path, "eval", run, "train.micro_batch_size=4", status=0)
    assert "1 held-out rows have no finite loss or end their process" in output

    (run / "crashes.json").unlink()
    with Command(tmp_path, "eval", run, "train.micro_batch_size=1") as command:
        command.ends_with(-signal.SIGSEGV)
        wait_until(lambda: "Repair that row" in command.output)
        assert f"running held-out.parquet row {HELD_OUT_ROW}: Segmentation fault in poison.py" in command.output


def test_a_crash_in_torch_is_not_put_down_to_whoever_started_the_work():
    package = Path(raytrain_app.__file__).parent
    dump = f"""Fatal Python error: Aborted

Current thread 0x2 (most recent call first):
  File "/venv/site-packages/torch/autograd/graph.py", line 1 in _engine_run_backward
  File "{package}/engine/parallel/replica.py", line 2 in _backward
  File "/venv/site-packages/ray/train/util.py", line 96 in train_fn

Thread 0x1 (most recent call first):
  File "{package}/commands/dry_run/ranks.py", line 3 in _serve
  File "/venv/bin/raytrain", line 8 in <module>
"""
    assert CrashRecord(1, "training", "backward", rows=(), trace=dump).describe() == "Aborted"
    assert "File" not in str(describe_death(0, -signal.SIGABRT, stage="at step 1", stack_dump=dump, rows=""))
