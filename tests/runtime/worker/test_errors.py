"""Runs that fail: at once for an error that a restart would meet again, and after too many worker failures."""

import pytest
from torch.optim.optimizer import register_optimizer_step_pre_hook

import raytrain_app
from raytrain_app.errors import RunFailed
from tests.support import datasets, toys
from tests.support.commands import run_command, summary, write_job
from tests.support.jobs import lines, table_job

pytestmark = pytest.mark.ray
SETTINGS = {"run.name": "run", "wandb.mode": "disabled"}


def test_an_error_in_the_users_code_is_shown_and_not_retried(cluster, tmp_path):
    cluster.resize(2)
    path = datasets.table(tmp_path / "t.parquet")
    write_job(tmp_path, table_job(path, SETTINGS | {"scaling.workers": 2, "task.model_args.raise_in_training": True}))

    output = run_command(tmp_path, "train", "job.yaml", status=1)

    assert "Rank 0 failed at step 1: KeyError" in output
    assert "Traceback" not in output
    assert "a bug in the user's model" in output
    assert "toys.py" in output
    assert output.count("Training ") == 1
    run = tmp_path / "runs/run"
    assert "a bug in the user&#39;s model" in (run / "report.html").read_text()
    assert summary(run).items() >= {"status": "failed", "restarts": 0, "updates": 0}.items()


def test_memory_that_the_optimiser_cannot_get_is_not_retried(cluster, tmp_path):
    def build_model():
        def run_out_of_memory(*_):
            raise toys.oom()

        register_optimizer_step_pre_hook(run_out_of_memory)
        return toys.TableNet()

    cluster.resize(2)
    job = table_job(datasets.table(tmp_path / "t.parquet"), SETTINGS)
    with pytest.raises(RunFailed, match=r"(?s)Rank 0 failed.*out of memory"):
        raytrain_app.train(job.model_dump(), {"task.model": build_model})
    assert summary(tmp_path / "runs/run")["restarts"] == 0
    cluster.assert_no_placement_group_is_left()


def test_too_many_failures_end_the_run(cluster, tmp_path):
    cluster.resize(2)
    faults = [{"kind": "kill", "step": 5}, {"kind": "kill", "step": 9}]
    settings = SETTINGS | {"guard.faults": faults, "scaling.max_failures": 1}
    write_job(tmp_path, table_job(datasets.table(tmp_path / "t.parquet"), settings))

    assert "scaling.max_failures (1)" in run_command(tmp_path, "train", "job.yaml", status=1)

    run = tmp_path / "runs/run"
    assert summary(run)["status"] == "failed"
    failures = [incident for incident in lines(run / "incidents.jsonl") if incident["kind"] == "worker_lost"]
    assert [failure["action"] for failure in failures] == ["restarted", "stopped"]
