"""The command line, on a local Ray that it starts itself."""

import ipaddress
import json
import signal

import psutil
import pytest
import yaml
from safetensors.torch import load_file

import raytrain_app
from raytrain_app.config.jobfile import read_job
from tests.support import datasets, toys
from tests.support.commands import Command, reached, summary, wandb_records, wandb_rows
from tests.support.jobs import SGD, exported, lines, plain_table_loop, run_engine, steady_metrics, table_job

pytestmark = pytest.mark.ray


def test_the_demo(tmp_path):
    run = tmp_path / "runs/demo"
    # A laptop has none of the test suite's settings, so the product must make them itself.
    laptop = ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "GLOO_SOCKET_IFNAME", "RAY_USAGE_STATS_ENABLED", "WANDB_MODE")
    with pytest.MonkeyPatch.context() as patch:
        for name in laptop:
            patch.delenv(name)
        command = Command(tmp_path, "demo", "run.name=demo", "train.steps=400", "train.validate_every=100")
    with command:
        command.until(reached(run, 20))
        family = [command.process, *command.family()]
        sockets = [
            each for process in family for each in process.net_connections() if each.status == psutil.CONN_LISTEN
        ]
        addresses = [ipaddress.ip_address(each.laddr.ip.removeprefix("::ffff:")) for each in sockets]
        assert len(addresses) > 5 and all(each.is_loopback for each in addresses)
        assert command.child("raylet").environ()["RAY_USAGE_STATS_ENABLED"] == "0"
        assert not any("dashboard.py" in " ".join(each.cmdline()) for each in family)  # it probes cloud metadata
        output = command.ends_with(0)
        assert not psutil.wait_procs(command.family(), timeout=15)[1]

    assert "steps/s" in output and " left" in output and output.endswith(f"Run folder: {run}\n")
    assert all(f"\n{arm}  " in output for arm in ("arm2", "arm3", "arm5"))
    assert "pid=" not in output and "INFO" not in output
    assert all(line in (run / "log.txt").read_text() for line in output.splitlines())

    rows = lines(run / "metrics.jsonl")
    assert [row["global_step"] for row in rows] == list(range(10, 401, 10))
    (offline,) = run.glob("wandb/offline-run-*/*.wandb")
    assert wandb_rows(offline) == rows
    records = list(wandb_records(offline))
    assert any(each.metric.step_metric == "global_step" for each in records) and any(
        each.HasField("exit") for each in records
    )
    assert summary(run).items() >= {"status": "finished", "steps": 400, "updates": 400, "restarts": 0}.items()
    assert summary(run)["best/val_loss"] == min(row["val/loss"] for row in rows if "val/loss" in row) < 0.05
    driven = json.loads((run / "eval.json").read_text())["closed_loop"]
    assert len(driven) == 3 and all(each["success"] > 0.5 for each in driven.values()) and "closed-loop" in output
    assert "arm5 reaching for its first goals" in (run / "report.html").read_text()
    assert raytrain_app.load(run).predict(embodiment="arm3", state=[0, 0.5, 0.5, 0.7, 0.3]).shape == (16, 3)

    before = {path: path.stat().st_mtime_ns for path in run.rglob("*") if path.is_file()}
    with Command(tmp_path, "train", run / "config.yaml") as again:
        assert "already finished" in again.ends_with(0)
    assert before == {path: path.stat().st_mtime_ns for path in run.rglob("*") if path.is_file()}


def test_four_real_robots_train_together(robots, tmp_path):
    weights = {"g1_inspire": 40, "dobot_cr5": 30, "gr1_arms": 20, "koch_screwdriver": 10}
    sources = [{"path": robots / name, "embodiment": name, "weight": weight} for name, weight in weights.items()]
    job = {"task": {"use": "policy"}, "data": {"sources": sources}, "train": {"steps": 300, "validate_every": 50}}
    with Command.train(tmp_path, read_job(job), "run.name=robots", "scaling.workers=2", "scaling.gpu=no") as command:
        command.ends_with(0)
    first, *_, last = (row for row in lines(tmp_path / "runs/robots/metrics.jsonl") if "val/loss" in row)
    for name, weight in weights.items():
        assert last[f"val_stats_loss/{name}"] < first[f"val_stats_loss/{name}"]
        assert last[f"train_stats_embodiment/{name}"] == pytest.approx(weight, abs=1)


TWO = {"run.name": "run", "scaling.workers": 2, "scaling.gpu": False}


def test_five_faults_from_inside_a_users_model_cost_five_samples(tmp_path):
    codes = dict(zip([3, 20, 41, 77, 90], toys.KINDS, strict=True))
    job = table_job(
        datasets.table(tmp_path / "t.parquet", codes=codes), TWO | SGD | {"data.validation": 0, "train.epochs": 3}
    )
    (tmp_path / "my_model.py").write_text("from tests.support.toys import TableNet as Net\n")
    with Command.train(tmp_path, job, "task.model=my_model:Net") as command:
        assert "nonfinite_grad, dropped t.parquet row 41" in command.ends_with(0)
    run = tmp_path / "runs/run"
    toys.assert_close(load_file(run / "final/model.safetensors"), plain_table_loop(job))
    dropped = [each for each in lines(run / "incidents.jsonl") if each["action"] == "dropped"]
    assert sorted(sample["index"] for each in dropped for sample in each["samples"]) == sorted([*codes] * 3)
    assert summary(run)["samples_dropped"] == 15


def test_an_error_in_the_users_code_is_shown_and_not_retried(tmp_path):
    job = table_job(datasets.table(tmp_path / "t.parquet"), TWO | {"task.model_args.raise_in_training": True})
    with Command.train(tmp_path, job) as command:
        output = command.ends_with(1)
    assert "Rank 0 failed at step 1" in output and "a bug in the user's model" in output and "toys.py" in output
    assert output.count("Training ") == 1
    assert "a bug in the user&#39;s model" in (tmp_path / "runs/run/report.html").read_text()
    assert summary(tmp_path / "runs/run").items() >= {"status": "failed", "restarts": 0, "updates": 0}.items()


def disturbed_job(folder, overrides=None):
    settings = {"train.steps": 300, "train.validate_every": 100, "checkpoint.every": 40, "task.model_args.dropout": 0.1}
    path = datasets.table(folder / "t.parquet", codes={5: toys.NAN_GRAD}, embodiment=["a", "b", "b"] * 32)
    return table_job(path, TWO | settings | (overrides or {}))


def assert_as_if_undisturbed(run, folder):
    run_engine(disturbed_job(folder), folder / "reference", 2)
    for name in ("final", "best"):
        toys.assert_identical(exported(run, name), exported(folder / "reference", name))
    assert steady_metrics(run) == [pytest.approx(row, 1e-12) for row in steady_metrics(folder / "reference")]
    incidents = lines(run / "incidents.jsonl")
    assert [each for each in incidents if each["kind"] != "worker_lost"] == lines(folder / "reference/incidents.jsonl")
    return [each for each in incidents if each["kind"] == "worker_lost"]


def test_a_killed_monitor_a_killed_worker_and_a_hung_one(tmp_path):
    faults = [{"kind": "kill", "step": 195, "rank": 0}, {"kind": "hang", "step": 241, "rank": 1}]
    job = disturbed_job(tmp_path, {"guard.faults": faults, "scaling.hang_timeout_s": 10, "task.model_args.pause": 0.03})
    run = tmp_path / "runs/run"
    with Command.train(tmp_path, job) as command:
        command.until(reached(run, 10))
        command.child("ray::Monitor").kill()
        command.until("Lost rank 0")
        (tmp_path / "hurry").touch()
        output = command.ends_with(0)
    lost = assert_as_if_undisturbed(run, tmp_path)
    assert [(each["rank"], each["action"]) for each in lost] == [(0, "restarted"), (1, "restarted")], output
    assert "no progress for 10 s" in lost[1]["detail"]
    replayed = [row["global_step"] for row in wandb_rows(max(run.glob("wandb/offline-run-*/*.wandb")))]
    assert replayed[-1] == 300 and len(replayed) > len(set(replayed))  # wandb took the repeated steps
    result = summary(run)
    assert result["restarts"] == 2 and result["goodput"] + sum(result["badput"].values()) == pytest.approx(1)


def test_too_many_losses_end_the_run(tmp_path):
    faults = [{"kind": "kill", "step": step} for step in (5, 9)]
    job = disturbed_job(tmp_path, {"guard.faults": faults, "scaling.max_failures": 1, "scaling.workers": 1})
    with Command.train(tmp_path, job) as command:
        assert "scaling.max_failures (1)" in command.ends_with(1)
    assert summary(tmp_path / "runs/run")["status"] == "failed"
    lost = [each for each in lines(tmp_path / "runs/run/incidents.jsonl") if each["kind"] == "worker_lost"]
    assert [each["action"] for each in lost] == ["restarted", "stopped"]


def test_a_killed_driver_and_a_stopped_one_with_everything_on_s3(tmp_path, s3):
    (tmp_path / "set").mkdir()
    job = disturbed_job(tmp_path / "set", {"task.model_args.pause": 0.03, "run.storage": s3("runs")})
    s3.upload(tmp_path / "set", "set")
    job = read_job(job.model_dump(), {"data.sources.0.path": s3("set/t.parquet")})

    with Command.train(tmp_path, job, XDG_CACHE_HOME=str(tmp_path / "one")) as command:
        command.until("step 100: val/loss")
        command.process.kill()
        # Ray's two agents take a minute more to give up on their cluster.
        assert not psutil.wait_procs([each for each in command.family() if "Agent" not in each.name()], timeout=30)[1]
    with Command.train(tmp_path, job, XDG_CACHE_HOME=str(tmp_path / "two")) as command:  # as if on another machine
        command.until("step 200: val/loss")
        command.process.send_signal(signal.SIGTERM)
        output = command.ends_with(130)
    assert "Resumed from the checkpoint" in output and "To continue: raytrain train 's3://" in output
    stopped = summary(s3.download("runs/run", tmp_path / "stopped"))
    assert stopped["status"] == "interrupted"
    (tmp_path / "hurry").touch()
    with Command(tmp_path, "train", s3("runs/run/config.yaml")) as command:
        assert f"Resumed from the checkpoint at step {stopped['steps']}." in command.ends_with(0)

    assert not (tmp_path / "runs").exists()
    run = s3.download("runs/run", tmp_path / "run")
    assert [each["detail"] for each in assert_as_if_undisturbed(run, tmp_path)] == ["the driver died"]
    assert yaml.safe_load((run / "config.yaml").read_text())["run"]["name"] == "run"
    assert "Finished at step 300" in (run / "log.txt").read_text()
    assert "The run finished 300 steps" in (run / "report.html").read_text()
    run_id = json.loads((run / "run.json").read_text())["id"]
    assert len(names := [path.name for path in run.glob("wandb/offline-run-*/*.wandb")]) > 1
    assert set(names) == {f"run-{run_id}.wandb"}
    assert raytrain_app.load(s3("runs/run")).predict(x=[0.0] * 5).shape == (2,)


def test_ctrl_c_saves_and_a_second_run_cannot_share_the_folder(tmp_path):
    job, run = disturbed_job(tmp_path, {"train.steps": 10**6, "checkpoint.every": 10**6}), tmp_path / "runs/run"
    with Command.train(tmp_path, job, "scaling.workers=1", "wandb.mode=online") as command:
        command.until(reached(run, 10))
        with Command(tmp_path, "train", "job.yaml") as second:
            assert "still going" in second.ends_with(2)
        for process in (command.process, *command.family()):  # a terminal signals them all
            process.send_signal(signal.SIGINT)
        output = command.ends_with(130)
    assert f"To continue: raytrain train {run}/config.yaml" in output
    assert "Logging offline" in output  # there is no key
    (checkpoint,) = run.glob("checkpoints/step-*/state.json")
    assert json.loads(checkpoint.read_text())["body"]["values"]["state"]["step"] == summary(run)["steps"]
