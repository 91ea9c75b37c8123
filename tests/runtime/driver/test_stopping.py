"""Runs that end before their last step, on a local Ray that the command starts itself."""

import json
import signal

import pytest

from tests.support import datasets
from tests.support.commands import Command, reached, run_command, summary, whole_checkpoints
from tests.support.jobs import lines, table_job

pytestmark = pytest.mark.ray
ENDLESS = {"run.name": "run", "train.steps": 10**6, "scaling.workers": 1, "scaling.gpu": False}


def test_ctrl_c_saves_and_a_second_run_cannot_share_the_folder(tmp_path):
    settings = ENDLESS | {"checkpoint.every": 10**6, "task.model_args.pause": 0.01}
    job = table_job(datasets.table(tmp_path / "t.parquet"), settings)
    run = tmp_path / "runs/run"
    with Command.train(tmp_path, job, "wandb.mode=online") as command:
        command.until(reached(run, 10))
        assert "still going" in run_command(tmp_path, "train", "job.yaml", status=2)
        # A terminal sends the signal to all of them.
        for process in (command.process, *command.family()):
            process.send_signal(signal.SIGINT)
        output = command.ends_with(130)

    assert f"To continue: raytrain train {run}/config.yaml" in output
    assert "Logging offline" in output  # There is no wandb key.
    (checkpoint,) = whole_checkpoints(run)
    assert json.loads(checkpoint.read_text())["body"]["values"]["state"]["step"] == summary(run)["steps"]


def test_too_many_failures_end_the_run(tmp_path):
    faults = [{"kind": "kill", "step": 5}, {"kind": "kill", "step": 9}]
    settings = ENDLESS | {"guard.faults": faults, "scaling.max_failures": 1, "wandb.mode": "disabled"}
    with Command.train(tmp_path, table_job(datasets.table(tmp_path / "t.parquet"), settings)) as command:
        assert "scaling.max_failures (1)" in command.ends_with(1)

    run = tmp_path / "runs/run"
    assert summary(run)["status"] == "failed"
    failures = [incident for incident in lines(run / "incidents.jsonl") if incident["kind"] == "worker_lost"]
    assert [failure["action"] for failure in failures] == ["restarted", "stopped"]
