"""The real `ray job submit`, against the cluster that cluster/rehearse.py brings up."""

import json
import re
import shlex
import sys
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support import datasets, toys
from tests.support.commands import Command, files_containing, reached, summary
from tests.support.jobs import exported, run_engine, table_job

pytestmark = pytest.mark.ray
CLUSTER_SCRIPT = Path(__file__).parents[3] / "cluster/rehearse.py"
RAY = [sys.executable, "-m", "ray.scripts.scripts"]
WANDB_KEY = "5ec2e7" * 6 + "abcd"
MODEL = """
import os
from tests.support.toys import TableNet

def build(pause):
    assert "WANDB_API_KEY" not in os.environ
    return TableNet(pause=pause)
"""
JOB = """
task: {use: supervised, model: "mine:build", model_args: {pause: 0.03}}
data: {sources: [{path: t.parquet}]}
train: {steps: 1000000, batch_size: 16, log_every: 5}
optim: {schedule: constant, warmup_steps: 0}
"""


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """Yields the variables that the script says to export. The script must keep to loopback and leave no process."""
    with Command(tmp_path_factory.mktemp("cluster"), "--nodes=1", program=[sys.executable, CLUSTER_SCRIPT]) as script:
        script.until("export ")
        _, *assignments = shlex.split(script.output.splitlines()[-1])
        yield dict(assignment.split("=", 1) for assignment in assignments)
        processes = script.family()
        addresses = listening_addresses(processes)
        script.process.terminate()
        script.ends_with(0, deadline=90)
        psutil.wait_procs(processes, timeout=10)
        assert not script.family()
        assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def listening_addresses(processes):
    addresses = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            connections = process.net_connections()
            addresses |= {connection.laddr.ip for connection in connections if connection.status == psutil.CONN_LISTEN}
    return addresses


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    datasets.table(folder / "t.parquet")
    (folder / "mine.py").write_text(MODEL)
    (folder / "job.yaml").write_text(JOB)
    return folder


def submit(project, environment, name, *overrides):
    runtime_env = json.dumps({"env_vars": {"WANDB_API_KEY": WANDB_KEY}})
    options = [f"--submission-id={name}", "--working-dir", project, "--runtime-env-json", runtime_env]
    entrypoint = ["python", "-m", "raytrain_app", "train", "job.yaml", *overrides]
    return Command(project.parent, "job", "submit", *options, "--", *entrypoint, program=RAY, **environment)


def test_a_stopped_job_resumes_when_submitted_again(project, environment, tmp_path):
    run = tmp_path / "runs/mine"
    overrides = [f"run.storage={tmp_path / 'runs'}", "run.name=mine"]
    with submit(project, environment, "first", *overrides) as command:
        command.until(reached(run, 10))
        with Command(tmp_path, "job", "stop", "first", program=RAY, **environment) as stop:
            stop.ends_with(0, deadline=150)
        output = command.ends_with(0)
    assert "submit it again with run.name=mine" in output
    assert "was stopped" in output
    stopped = summary(run)
    assert stopped["status"] == "interrupted"

    (project / "notes.txt").write_text("This file makes Ray unpack the project into another working folder.")
    steps = stopped["steps"] + 10
    with submit(project, environment, "second", *overrides, f"train.steps={steps}") as command:
        output = command.ends_with(0)
    assert f"Resumed from the checkpoint at step {stopped['steps']}." in output
    assert "'second' succeeded" in output
    drivers_output = output[output.index("Running entrypoint") : output.index("Run folder:")]
    assert f"step {steps}/{steps}" in drivers_output
    for noise in ("\x1b", "\r", "pid="):
        assert noise not in drivers_output

    settings = {"train.steps": steps, "optim.schedule": "constant", "optim.warmup_steps": 0}
    run_engine(table_job(project / "t.parquet", settings), tmp_path / "reference")
    toys.assert_identical(exported(run), exported(tmp_path / "reference"))
    assert "path: t.parquet" in (run / "config.yaml").read_text()
    assert not files_containing(run, WANDB_KEY)


def test_storage_that_would_vanish_fails_the_job(project, environment):
    with submit(project, environment, "bad") as command:
        output = command.ends_with(1)
    assert "'bad' failed" in output
    assert "Traceback" not in output
    assert re.search(r"Error: run.storage is runs, inside the job's working folder.* Add run.storage=s3://", output)


def test_the_cluster_wants_its_token(environment):
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(f"{environment['RAY_API_SERVER_ADDRESS']}/api/jobs/", timeout=30)
