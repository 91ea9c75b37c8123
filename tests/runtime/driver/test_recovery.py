"""One run on S3 meets every kind of failure in turn, and must end as if it had met none.

Three drivers train it, each on a local Ray. The first is killed, and the second gets Ctrl-C. Under the third, the
monitor and the control actor are killed, then a worker is killed, then a worker hangs, and then Ray Train's
controller is killed. Five rows of the data are faulty throughout.
"""

import json
import signal
from contextlib import closing, suppress
from types import SimpleNamespace

import psutil
import pytest
import yaml

import raytrain_app
from raytrain_app.config.jobfile import read_job
from tests.support import datasets, toys
from tests.support.commands import Command, run_command, summary, wandb_files, wandb_rows
from tests.support.jobs import exported, lines, run_engine, steady_metrics, table_job
from tests.support.s3 import Bucket

pytestmark = [pytest.mark.ray, pytest.mark.timeout(600)]
# A run of this many steps loads its batches through Ray Data.
STEPS = 300
# None of these rows is held out for validation.
FAULTY_ROWS = dict(zip([3, 20, 42, 77, 90], toys.KINDS, strict=True))
TRAINING = {"train.steps": STEPS, "train.validate_every": 25, "checkpoint.every": 20, "task.model_args.dropout": 0.1}
DISTURBANCES = {
    "guard.faults": [
        {"kind": "kill", "step": 198, "rank": 0},
        {"kind": "hang", "step": 221, "rank": 1},
        {"kind": "kill_controller", "step": 268},
    ],
    "scaling.hang_timeout_s": 10,
    # Steps are slow until the file `hurry` exists, so the test has done its part long before the injected faults.
    "task.model_args.pause": 0.05,
}
VALIDATION_LINE = ": val/loss"


@pytest.fixture(scope="module")
def bucket():
    with closing(Bucket()) as bucket:
        yield bucket


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The drivers' current folder. It holds the data and the module that defines the model."""
    folder = tmp_path_factory.mktemp("recovery")
    datasets.table(folder / "set/t.parquet", rows=960, codes=FAULTY_ROWS, embodiment=["a", "b", "b"] * 320)
    (folder / "my_model.py").write_text("from tests.support.toys import TableNet as Net\n")
    return folder


@pytest.fixture(scope="module")
def reference(folder):
    """The folder of the same job, trained on gloo ranks with no failure."""
    run_engine(table_job(folder / "set/t.parquet", TRAINING), folder / "reference", world_size=2)
    return folder / "reference"


@pytest.fixture(scope="module")
def job(folder, bucket):
    bucket.upload(folder / "set", "set")
    settings = {
        "run.name": "run",
        "run.storage": bucket("runs"),
        "task.model": "my_model:Net",
        "scaling.workers": 2,
        "scaling.gpu": False,
        "train.loss_scale": 8,
    }
    job = table_job(folder / "set/t.parquet", TRAINING | DISTURBANCES | settings)
    return read_job(job.model_dump(), {"data.sources.0.path": bucket("set/t.parquet")})


@pytest.fixture(scope="module")
def killed(folder, bucket, job):
    """The first driver, which is killed some steps after a checkpoint."""
    with Command.train(folder, job, XDG_CACHE_HOME=str(folder / "first cache")) as command:
        command.until(f"step 25{VALIDATION_LINE}")
        command.until(lambda: any(key.endswith("/state.json") for key in bucket.keys("runs/run/checkpoints")))
        command.process.kill()
        _, surviving_processes = psutil.wait_procs(command.family(), timeout=30)
    return SimpleNamespace(output=command.output, surviving_processes=surviving_processes)


@pytest.fixture(scope="module")
def interrupted(folder, bucket, job, killed):
    """The second driver, which gets Ctrl-C. It has a cache of its own, as it would on another machine."""
    with Command.train(folder, job, "wandb.mode=online", XDG_CACHE_HOME=str(folder / "second cache")) as command:
        command.until(VALIDATION_LINE)
        refusal = run_command(folder, "train", "job.yaml", status=2)
        # A terminal sends the signal to all of the processes but wandb's, which has a session of its own.
        for process in (command.process, *command.family()):
            with suppress(psutil.NoSuchProcess):
                if process.name() != "wandb-core":
                    process.send_signal(signal.SIGINT)
        output = command.ends_with(130)
    return SimpleNamespace(output=output, refusal=refusal, run=bucket.download("runs/run", folder / "interrupted"))


@pytest.fixture(scope="module")
def finished(folder, bucket, interrupted):
    """The third driver, which is given only the run's stored job, and finishes the run."""
    with Command(folder, "train", bucket("runs/run/config.yaml")) as command:
        command.until(VALIDATION_LINE)
        command.child("ray::Monitor").kill()
        command.child("ray::ControlActor").kill()
        (folder / "hurry").touch()
        output = command.ends_with(0)
    return SimpleNamespace(output=output, run=bucket.download("runs/run", folder / "finished"))


def test_a_killed_driver_takes_its_local_ray_with_it(killed):
    assert not killed.surviving_processes


def test_the_next_driver_resumes_the_killed_ones_run(interrupted):
    assert "Resumed from the checkpoint" in interrupted.output


def test_a_second_driver_cannot_use_the_folder_of_a_live_run(interrupted):
    assert "still going" in interrupted.refusal


def test_wandb_without_a_key_logs_offline(interrupted):
    assert "Logging offline" in interrupted.output


def test_ctrl_c_saves_the_last_step_and_says_how_to_continue(interrupted, finished):
    assert "To continue: raytrain train 's3://" in interrupted.output
    assert summary(interrupted.run)["status"] == "interrupted"
    assert f"Resumed from the checkpoint at step {summary(interrupted.run)['steps']}." in finished.output


def test_the_weights_and_metrics_are_those_of_an_undisturbed_run(finished, reference):
    for name in ("final", "best"):
        toys.assert_identical(exported(finished.run, name), exported(reference, name))
    assert steady_metrics(finished.run) == [pytest.approx(row, 1e-12) for row in steady_metrics(reference)]


def test_each_faulty_sample_is_dropped_named_and_counted_once(killed, interrupted, finished, reference):
    incidents = [incident for incident in lines(finished.run / "incidents.jsonl") if incident["kind"] != "worker_lost"]
    assert incidents == lines(reference / "incidents.jsonl")
    dropped_rows = []
    for incident in incidents:
        if incident["action"] == "dropped":
            dropped_rows += [sample["index"] for sample in incident["samples"]]
    assert set(dropped_rows) == set(FAULTY_ROWS)
    assert summary(finished.run)["samples_dropped"] == len(dropped_rows)
    assert "nonfinite_grad, dropped t.parquet row 42" in killed.output + interrupted.output + finished.output


def test_each_failure_is_an_incident_and_a_restart(finished):
    failures = [incident for incident in lines(finished.run / "incidents.jsonl") if incident["kind"] == "worker_lost"]
    # The log has the cause of any further failure, and the stacks of a worker that hung or crashed.
    assert [failure["rank"] for failure in failures] == [None, 0, 1, None], (finished.run / "log.txt").read_text()
    assert [failure["action"] for failure in failures] == ["restarted"] * 4
    killed_driver, _, hung_worker, killed_controller = failures
    # The second driver stands for another machine, so it lacks the note that would rule out an outage.
    assert killed_driver["detail"] == "the driver died, or could not store its summary"
    assert "Lost rank 0" in finished.output
    assert "no progress for 10 s" in hung_worker["detail"]
    assert killed_controller["detail"] == "Ray Train's controller died"
    assert summary(finished.run)["restarts"] == 4


def test_a_survivor_keeps_the_state_of_a_killed_or_hung_worker(finished):
    assert "Lost rank 0 after step 197" in finished.output
    assert "Going on from step 197, with no step undone." in finished.output
    assert "Lost rank 1 after step 220" in finished.output
    assert "Going on from step 220, with no step undone." in finished.output


def test_warnings_are_shown_once_and_outlive_restarts_and_drivers(finished):
    idle_setting = "train.loss_scale has no effect, because train.precision is not fp16."
    warnings = summary(finished.run)["warnings"]
    assert finished.output.count(f"warning: {idle_setting}\n") == 1
    assert warnings.count(idle_setting) == 1
    assert any("Logging offline" in warning for warning in warnings)
    assert f"This run has {len(warnings)} warnings." in finished.output
    assert idle_setting in (finished.run / "report.html").read_text()


def test_goodput_and_badput_account_for_all_the_time(finished):
    result = summary(finished.run)
    assert result["goodput"] + sum(result["badput"].values()) == pytest.approx(1)


def test_wandb_keeps_one_run_and_takes_the_repeated_steps(finished):
    run_id = json.loads((finished.run / "run.json").read_text())["id"]
    files = wandb_files(finished.run)
    assert len(files) > 1
    assert {file.name for file in files} == {f"run-{run_id}.wandb"}
    logged_steps = [row["global_step"] for row in wandb_rows(files[-1])]
    assert logged_steps[-1] == STEPS
    assert len(logged_steps) > len(set(logged_steps))


def test_the_whole_run_is_on_s3_and_none_of_it_is_here(folder, bucket, finished, monkeypatch):
    assert not (folder / "runs").exists()
    assert yaml.safe_load((finished.run / "config.yaml").read_text())["run"]["name"] == "run"
    assert f"Finished at step {STEPS}" in (finished.run / "log.txt").read_text()
    assert f"The run finished {STEPS} steps" in (finished.run / "report.html").read_text()
    monkeypatch.syspath_prepend(folder)
    assert raytrain_app.load(bucket("runs/run")).predict(x=[0.0] * 5).shape == (2,)
