"""`raytrain check` passes only where training would work, says why if not, and leaves nothing behind."""

import json
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import yaml
from click.testing import CliRunner

from raytrain_app.cli import main
from raytrain_app.config.jobfile import dump_job
from raytrain_app.core.notes import correction
from tests.commands.models import MARKED
from tests.released.support import train_without_ray
from tests.support import datasets, toys
from tests.support.jobs import table_job

pytestmark = pytest.mark.timeout(120)
MODELS = "tests.commands.models"
WIDE = "tests.engine.building.models:Wide"


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """Writes t.parquet and job.yaml in the current folder. Returns the folder for temporary files."""
    monkeypatch.chdir(tmp_path)
    job = table_job(datasets.table(tmp_path / "t.parquet"), {"task.model": f"{MODELS}:Net", "scaling.gpu": False})
    (tmp_path / "job.yaml").write_text(dump_job(job))
    (tmp_path / "temporary").mkdir()
    return tmp_path / "temporary"


@pytest.fixture
def check(temporary, monkeypatch):
    """A function that checks job.yaml with overrides, and returns what was written to stderr."""
    monkeypatch.setattr("ray.init", lambda *args, **kwargs: pytest.fail("a cluster was started"))
    folders = []
    make_folder = tempfile.TemporaryDirectory

    def record_folder(**options):
        folder = make_folder(**options)
        folders.append(Path(folder.name))
        return folder

    def run(*overrides, status=0):
        with monkeypatch.context() as patch:
            patch.setattr(tempfile, "TemporaryDirectory", record_folder)
            result = CliRunner().invoke(main, ["check", "job.yaml", *overrides], catch_exceptions=False)
        assert result.exit_code == status, result.stderr
        assert not multiprocessing.active_children()
        assert not any(folder.exists() for folder in folders)
        return result.stderr

    return run


def warnings_in(output):
    return [line for line in output.splitlines() if line.startswith("warning:")]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_processes_end(pids_file):
    def is_running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 10
    while any(is_running(int(pid)) for pid in pids_file.read_text().split()):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_sound_job_passes_on_two_workers_without_a_warning(check):
    output = check("scaling.workers=1")
    assert "One step of 16 samples ran on cpu, with 12 parameters" in output
    assert "4 steps, validation, a checkpoint, a resume and the export ran on 2 workers." in output
    assert not warnings_in(output)


@pytest.mark.parametrize(
    ("fault", "overrides", "phrases"),
    [
        ("second_rank", [], ["KeyError: 'a bug\\nof two lines'", "in second_rank"]),
        ("after_resume", [], ["the fourth step", "at step 4"]),
        # Of five samples, the last of four workers gets one.
        ("batch_of_one", ["scaling.workers=4", "train.batch_size=5"], ["a batch of one"]),
        ("unsaved_state", [], ["exported model gives other outputs", "Training changes shift"]),
        ("", ["task.model=tests.commands.models:Forgetful"], ["differs from the trained model's: _extra_state."]),
        ("segfault", [], ["Rank 1 died at step 1", "(signal 11)", "in segfault"]),
        ("exit", [], ["Rank 1 died at step 1: it exited with status 3"]),
    ],
)
def test_a_model_that_would_fail_later_is_refused(check, fault, overrides, phrases):
    output = check(f"task.model_args.fault={fault}", *overrides, status=2)
    for phrase in phrases:
        assert phrase in output
    assert "Traceback" not in output


@pytest.mark.parametrize("split", ["train", "validation"])
def test_a_rare_embodiment_of_a_rare_source_is_tried(check, tmp_path, split):
    embodiments = ["common"] * 1000
    embodiments[500] = "rare"
    datasets.table(tmp_path / "rare.parquet", rows=1000, codes={500: MARKED}, embodiment=embodiments)
    source = f"data.sources.1={{path: rare.parquet, weight: 0.01, split: {split}}}"
    output = check(source, "data.validation=0", "task.model_args.fault=marked_row", status=2)
    assert "a marked row" in output
    assert ("in the validation" in output) == (split == "validation")


def test_a_first_step_that_is_skipped_is_refused(check, tmp_path):
    datasets.table(tmp_path / "t.parquet", codes=dict.fromkeys(range(96), toys.NAN_LOSS))
    output = check("task.model=tests.support.toys:TableNet", status=2)
    assert "The first step was skipped, for nonfinite_loss" in output


def test_the_warnings_of_the_job_and_of_the_ranks_are_one_line_each(check):
    idle_setting, picture = warnings_in(check(f"task.use={MODELS}:UnpicturedTask", "train.loss_scale=8"))
    assert idle_setting.startswith("warning: train.loss_scale has no effect")
    assert picture == "warning: No sample picture could be made: ValueError: no picture"


def test_what_was_not_tried_is_said(check, monkeypatch):
    monkeypatch.setattr("raytrain_app.commands.dry_run.driver.free_host_bytes", lambda: 100)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    output = check("scaling.gpu=true", "scaling.workers=8")
    assert "ran on 1 worker." in output
    assert "Not tried: several workers, because two ranks need" in output
    assert "The job needs 8 GPUs, and this machine has 0." in output

    monkeypatch.setenv("RAY_ADDRESS", "local")
    assert "set scaling.gpu=false" in check("scaling.gpu=true", status=2)


@pytest.mark.parametrize("shard", ["optimizer", "full"])
def test_the_dry_run_is_sharded_as_the_job_is(check, shard):
    output = check(f"task.model={WIDE}", f"scaling.shard={shard}", "scaling.workers=4")
    assert f"the export ran on 2 workers, with `shard: {shard}`." in output
    assert "Not tried" not in output
    assert not warnings_in(output)


def test_the_memory_of_a_model_that_cannot_be_built_here_is_given(check, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    # The model has 1,000 x 2**28 parameters in its layers, of 20 bytes each.
    huge = [f"task.model={WIDE}", "task.model_args={width: 16384, depth: 999}", "scaling.workers=64"]
    output = check(*huge, "scaling.gpu=true", "scaling.shard=full")
    assert re.search(r"\n +none( +5,001 GiB){4}\n", output)
    assert re.search(r"\n +full +2,501 GiB +1,251 GiB +626 GiB +79.1 GiB\*\n", output)
    assert "Not tried: the dry run, because a rank here would need 9,002 GiB" in output

    assert re.search(r"The model does not fit\..* take 5,001 GiB, and this machine has", check(*huge, status=2))


def test_blocks_that_the_model_lacks_are_refused(check):
    assert "scaling.blocks: 'x' matches no module" in check("scaling.shard=full", "scaling.blocks=[x]", status=2)


@pytest.mark.slow
def test_storage_that_cannot_be_written_is_refused(check, s3):
    assert "Set run.storage" in check("run.storage=job.yaml/runs", "data.cache=cache", status=2)
    s3.refuse_uploads = True
    assert "Set run.storage" in check(f"run.storage={s3('runs')}", "data.cache=cache", status=2)


@pytest.mark.slow
def test_a_stored_run_is_compared_with_the_job_and_left_as_it_is(check, tmp_path):
    run = train_without_ray("job.yaml", {"run.name": "run"})
    shutil.copytree(run, run.with_name("bare"), ignore=shutil.ignore_patterns("checkpoints"))
    before = contents(run)

    assert "run.seed: was 0, now 1" in check("run.name=run", "run.seed=1", status=2)
    assert "has finished, with other settings" in check("run.name=run", "optim.lr=0.5", status=2)
    assert "no whole checkpoint" in check("run.name=bare", "train.steps=30", status=2)
    assert "Training would resume" in check("run.name=run", "train.steps=30")
    assert contents(run) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "words"), [("mixes_samples", "compares samples"), ("unsaved_state", "other outputs")]
)
def test_a_model_that_is_refused_for_a_new_run_passes_for_one_that_has_begun(check, fault, words):
    Path("no-mixing").touch()
    train_without_ray("job.yaml", {"run.name": "run", "task.model_args.fault": fault})
    Path("no-mixing").unlink()
    assert words in check(f"task.model_args.fault={fault}", "run.name=new", status=2)
    warnings = warnings_in(check(f"task.model_args.fault={fault}", "run.name=run", "train.steps=30"))
    assert warnings
    assert all(words in warning for warning in warnings)


@pytest.mark.slow
def test_the_corrections_to_a_released_run_are_shown(check, monkeypatch):
    run = train_without_ray("job.yaml", {"run.name": "run"})
    record = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(record | {"format_version": 1}))
    monkeypatch.setattr("raytrain_app.job.resolver.JobResolver._notes", lambda *_: [correction("It is read anew.")])
    output = check("run.name=run", "train.steps=30")
    assert warnings_in(output) == ["warning: Changed since this run began: It is read anew."]


@pytest.mark.slow
def test_a_rank_that_hangs_is_named_and_ended_with_its_children(check, tmp_path):
    output = check("task.model_args.fault=hang", "scaling.hang_timeout_s=0.5", status=2)
    assert "hung at step 1" in output
    assert "in hang (rank 1)" in output
    assert_processes_end(tmp_path / "pids")


def start_command(temporary, *overrides):
    command = [sys.executable, "-m", "raytrain_app", "check", "job.yaml", *overrides]
    environment = os.environ | {"TMPDIR": str(temporary)}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.mark.slow
def test_stdout_is_a_job_file_whatever_the_users_code_prints(temporary):
    with start_command(
        temporary, f"task.model={MODELS}:noisy_net", f"data.sources.0.path={MODELS}:noisy_dataset"
    ) as run:
        stdout, stderr = run.communicate(timeout=100)
    assert run.returncode == 0, stderr
    assert yaml.safe_load(stdout)["train"]["steps"] == 20
    for text in ("from Python", "past the redirection", "from C", "from a rank\n", "from a rank's descriptor"):
        assert text in stderr
        assert text not in stdout


@pytest.mark.slow
@pytest.mark.parametrize(("signal_number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_nothing_outlives_a_signal(temporary, tmp_path, signal_number, status):
    with start_command(temporary, "task.model_args.fault=hang") as run:
        while run.poll() is None and not (tmp_path / "pids").exists():
            time.sleep(0.05)
        run.send_signal(signal_number)
        _, stderr = run.communicate(timeout=30)
    assert run.returncode == status, stderr
    assert "Traceback" not in stderr
    assert_processes_end(tmp_path / "pids")
    assert not list(temporary.glob("raytrain-*"))
