"""Sweeps on real Ray Tune."""

import os
import time

import psutil
import pytest
import ray
from ray import tune
from ray.cluster_utils import Cluster

import raytrain_app
from raytrain_app.config.jobfile import dump_job, read_job
from tests.support import datasets, toys
from tests.support.commands import Command, reached, summary, wandb_records
from tests.support.jobs import SGD, exported, lines, run_engine, table_job

pytestmark = pytest.mark.ray
SWEEP = """
job: job.yaml
name: rates
space:
  optim.lr: {grid: [0.01, 1e-6, 1e30, 0.1]}
"""


def job_at(folder, **settings):
    own = {
        "train.steps": 100,
        "train.validate_every": 20,
        "guard.max_consecutive_skips": 3,
        "task.model_args.pause": 0.04,
    }
    return table_job(datasets.table(folder / "t.parquet"), SGD | own | settings)


def assert_nothing_is_left():
    for _ in range(100):
        actors = [each["ActorClassName"] for each in ray._private.state.actors().values() if each["State"] != "DEAD"]
        groups = [each for each in ray.util.placement_group_table().values() if each["state"] != "REMOVED"]
        # Ray's own services, which it starts once for a cluster, have names with a leading underscore.
        if not (left := [name for name in actors if name[0] != "_" and name != "AutoscalingRequester"] + groups):
            return
        time.sleep(0.1)
    raise AssertionError(left)


@pytest.mark.timeout(400)
def test_asha_stops_a_poor_trial_and_a_killed_sweep_resumes(tmp_path):
    (tmp_path / "job.yaml").write_text(dump_job(job_at(tmp_path, **{"task.model_args.pause": 0.08})))
    (tmp_path / "sweep.yaml").write_text(SWEEP)
    folder = tmp_path / "runs/rates"
    with Command(tmp_path, "sweep", "sweep.yaml") as command:
        command.until("trial-002: optim.lr=1e-06")
        # The first trial's. Ray takes a moment to end an actor that it has been told to kill.
        monitors = [each for each in psutil.process_iter(["name"]) if each.info["name"].startswith("ray::Monitor")]
        command.until(lambda: not {*monitors} & {*command.family()}, deadline=10)
    first = {path: path.stat().st_mtime_ns for path in (folder / "trial-001").rglob("*")}
    with Command(tmp_path, "sweep", "sweep.yaml") as command:
        command.until("trial-002 stopped")
        (tmp_path / "hurry").touch()
        output = command.ends_with(0, deadline=300)
    assert "3 of 4 trials to run" in output
    assert first == {path: path.stat().st_mtime_ns for path in (folder / "trial-001").rglob("*")}

    trials = lines(folder / "trials.jsonl")
    assert [each["status"] for each in trials] == ["finished", "stopped", "diverged", "finished"]
    assert 20 <= trials[1]["steps"] < 100 and trials[2]["metric"] is None
    board = output[output.index("trial  ") :].splitlines()[1:5]
    assert [line.split()[0] for line in board] == [f"trial-00{n}" for n in (4, 1, 2, 3)]
    best = read_job(folder / "best.yaml", {"task.model_args.pause": 0})
    assert (best.optim.lr, best.run.name) == (0.1, None)
    run_engine(best, tmp_path / "again")
    toys.assert_identical(exported(folder / "trial-004"), exported(tmp_path / "again"))
    assert trials[3]["metric"] == lines(tmp_path / "again/metrics.jsonl")[-1]["val/loss"]

    assert summary(folder / "trial-002")["status"] == "interrupted" and (folder / "trial-002/report.html").exists()
    assert not list(folder.rglob(".cache")) and not list(folder.rglob("*.pkl"))
    runs = set()
    for trial in trials:
        records = list(wandb_records(max(folder.glob(f"{trial['trial']}/wandb/offline-run-*/*.wandb"))))
        assert any(record.HasField("exit") for record in records)
        runs |= {(record.run.run_group, record.run.run_id) for record in records if record.HasField("run")}
    assert len(runs) == 4 and {group for group, _ in runs} == {"rates"}


@pytest.fixture
def cluster(monkeypatch):
    """Without a dashboard, so Ray itself cleans up after nobody."""
    monkeypatch.setenv("RAY_AUTH_TOKEN", "a token for the tests")
    made = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
    made.add_node(num_cpus=2)
    ray.init(made.address, log_to_driver=False)
    yield made
    ray.shutdown()
    made.shutdown()


def test_the_users_own_tuner_stops_a_trial_and_nothing_is_left(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", key := "5ec2e7" * 6 + "abcd")

    def factory(pause):
        assert "WANDB_API_KEY" not in os.environ
        return toys.TableNet(pause=pause)

    results = tune.Tuner(
        raytrain_app.trainable(job_at(tmp_path).model_dump(), {"task.model": factory}),
        param_space={"train": {"steps": tune.grid_search([60, 100_000])}},
        tune_config=tune.TuneConfig(metric="val/loss", mode="min", max_concurrent_trials=2),
        run_config=tune.RunConfig("mine", str(tmp_path / "tune"), stop={"global_step": 80}, verbose=0),
    ).fit()
    short, long = (tmp_path / "runs/mine" / each.metrics["trial_id"] for each in results)
    assert not results.errors and (summary(short)["status"], summary(long)["status"]) == ("finished", "interrupted")
    scored = [(row["global_step"], row["val/loss"]) for row in lines(short / "metrics.jsonl") if "val/loss" in row]
    assert list(results[0].metrics_dataframe[["global_step", "val/loss"]].itertuples(index=False, name=None)) == scored
    assert_nothing_is_left()
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and key.encode() in path.read_bytes()]


def test_an_interrupted_sweep_saves_and_trials_too_large_for_the_cluster_are_refused(cluster, tmp_path):
    (tmp_path / "job.yaml").write_text(dump_job(job_at(tmp_path, **{"train.steps": 100_000, "scaling.workers": 2})))
    (tmp_path / "sweep.yaml").write_text(SWEEP + "max_concurrent: 2\n")
    with Command(tmp_path, "sweep", "sweep.yaml", "scaling.workers=3", RAY_ADDRESS=cluster.address) as command:
        assert "the cluster can hold 2" in command.ends_with(2)
    with Command(tmp_path, "sweep", "sweep.yaml", RAY_ADDRESS=cluster.address) as command:
        command.until(reached(tmp_path / "runs/rates/trial-001", 5))
        command.process.terminate()
        output = command.ends_with(130)
    assert "holds 1 of these trials at once" in output and "run the sweep again with run.name=rates" in output
    (trial,) = lines(tmp_path / "runs/rates/trials.jsonl")
    assert trial["status"] == "interrupted"
    assert list(tmp_path.glob(f"runs/rates/trial-001/checkpoints/step-*{trial['steps']}-*/state.json"))
    assert_nothing_is_left()
