"""The real `ray job submit`, against the cluster that cluster/rehearse.py brings up."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import datasets, toys
from tests.support.commands import Command, reached, summary
from tests.support.jobs import exported, run_engine, table_job

pytestmark = pytest.mark.ray
ROOT = Path(__file__).parents[2]
RAY = [sys.executable, "-m", "ray.scripts.scripts"]
KEY = "5ec2e7" * 6 + "abcd"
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
def settings(tmp_path_factory):
    with Command(
        tmp_path_factory.mktemp("cluster"), "--nodes=1", program=[sys.executable, ROOT / "cluster/rehearse.py"]
    ) as up:
        up.until("export ")
        yield dict(each.split("=", 1) for each in shlex.split(up.output.splitlines()[-1])[1:])
        started = up.family()
        listening = {
            c.laddr.ip for each in started if each.is_running() for c in _sockets(each) if c.status == "LISTEN"
        }
        up.process.terminate()
        up.ends_with(0, deadline=90)
        psutil.wait_procs(started, timeout=10)
        assert not up.family()
        assert listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def _sockets(process):
    try:
        return process.net_connections()
    except psutil.NoSuchProcess:
        return []


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    datasets.table(folder / "t.parquet")
    (folder / "mine.py").write_text(MODEL)
    (folder / "job.yaml").write_text(JOB)
    return folder


def submit(project, settings, name, *overrides):
    environment = ["--runtime-env-json", f'{{"env_vars": {{"WANDB_API_KEY": "{KEY}"}}}}']
    entry = ["--", "python", "-m", "raytrain_app", "train", "job.yaml", *overrides]
    arguments = ["job", "submit", f"--submission-id={name}", "--working-dir", project, *environment, *entry]
    return Command(project.parent, *arguments, program=RAY, **settings)


def ray_job(folder, settings, *arguments, status=0):
    with Command(folder, "job", *arguments, program=RAY, **settings) as command:
        return command.ends_with(status, deadline=150)


def test_a_stopped_job_resumes_when_submitted_again(project, settings, tmp_path):
    run, overrides = tmp_path / "runs/mine", [f"run.storage={tmp_path / 'runs'}", "run.name=mine"]
    with submit(project, settings, "first", *overrides) as command:
        command.until(reached(run, 10))
        ray_job(tmp_path, settings, "stop", "first")
        output = command.ends_with(0)
    assert "submit it again with run.name=mine" in output and "was stopped" in output
    stopped = summary(run)
    assert stopped["status"] == "interrupted"
    (project / "notes.txt").write_text("so that the working folder is another")
    steps = stopped["steps"] + 10
    with submit(project, settings, "second", *overrides, f"train.steps={steps}") as command:
        output = command.ends_with(0)
    assert f"Resumed from the checkpoint at step {stopped['steps']}." in output and "'second' succeeded" in output
    ours = output[output.index("Running entrypoint") : output.index("Run folder:")]
    assert "\x1b" not in ours and "\r" not in ours and "pid=" not in ours and f"step {steps}/{steps}" in ours
    run_engine(
        table_job(project / "t.parquet", {"train.steps": steps, "optim.schedule": "constant", "optim.warmup_steps": 0}),
        tmp_path / "reference",
    )
    toys.assert_identical(exported(run), exported(tmp_path / "reference"))
    assert "path: t.parquet" in (run / "config.yaml").read_text()
    assert not [path for path in run.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def test_storage_that_would_vanish_fails_the_job(project, settings):
    with submit(project, settings, "bad") as command:
        output = command.ends_with(1)
    assert "'bad' failed" in output and "Traceback" not in output
    assert re.search(r"Error: run.storage is runs, inside the job's working folder.* Add run.storage=s3://", output)


def test_the_cluster_wants_its_token(settings):
    address = settings["RAY_API_SERVER_ADDRESS"]
    code = f"import urllib.request as r; r.urlopen('{address}/api/jobs/')"
    assert "401" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=30).stderr
