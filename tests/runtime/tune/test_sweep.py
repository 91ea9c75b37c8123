"""Sweeps on real Ray Tune."""

import os
from types import SimpleNamespace

import psutil
import pytest
from ray import tune

import raytrain_app
from raytrain_app.config.jobfile import read_job
from tests.support import datasets, toys
from tests.support.commands import (
    Command,
    files_containing,
    modification_times,
    reached,
    run_command,
    summary,
    wandb_files,
    wandb_records,
    write_job,
)
from tests.support.jobs import SGD, exported, lines, run_engine, table_job

pytestmark = [pytest.mark.ray, pytest.mark.timeout(400)]
WANDB_KEY = "5ec2e7" * 6 + "abcd"
SWEEP = """
job: job.yaml
name: rates
space:
  optim.lr: {grid: [0.1, 1e30, 1e-6]}
"""


def job_in(folder, overrides=None):
    settings = {
        "train.steps": 100,
        "train.validate_every": 20,
        "guard.max_consecutive_skips": 3,
        "task.model_args.pause": 0.04,
    }
    return table_job(datasets.table(folder / "t.parquet"), SGD | settings | (overrides or {}))


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """A sweep on a local Ray, which is killed as its second trial starts and is then run again."""
    folder = tmp_path_factory.mktemp("sweep")
    write_job(folder, job_in(folder, {"task.model_args.pause": 0.08, "train.loss_scale": 8}))
    (folder / "sweep.yaml").write_text(SWEEP)
    sweep = SimpleNamespace(folder=folder / "runs/rates")

    # Only the last trial must be slow, so that ASHA stops it before it finishes.
    hurry = folder / "hurry"
    hurry.touch()
    with Command(folder, "sweep", "sweep.yaml") as command:
        command.until("trial-002: optim.lr=1e+30")
        # The first trial's monitor must end, which takes Ray a moment.
        monitors = {process for process in psutil.process_iter(["name"]) if is_monitor(process)}
        command.until(lambda: monitors.isdisjoint(command.family()), deadline=10)
    sweep.first_trials_files = modification_times(sweep.folder / "trial-001")

    with Command(folder, "sweep", "sweep.yaml") as command:
        command.until("trial-003: optim.lr=1e-06")
        hurry.unlink()
        sweep.output = command.ends_with(0, deadline=300)
    sweep.trials = lines(sweep.folder / "trials.jsonl")
    return sweep


def is_monitor(process):
    return process.info["name"].startswith("ray::Monitor")


def test_a_killed_sweep_resumes_and_leaves_its_finished_trial_alone(sweep):
    assert "2 of 3 trials to run" in sweep.output
    assert modification_times(sweep.folder / "trial-001") == sweep.first_trials_files


def test_the_jobs_warning_is_shown_once_and_stored_with_each_trial(sweep):
    before_trials, after = sweep.output.split("trials to run")
    assert before_trials.count("warning: train.loss_scale has no effect") == 1
    assert "train.loss_scale has no effect" not in after
    assert summary(sweep.folder / "trial-001")["warnings"][0].startswith("train.loss_scale has no effect")


def test_asha_stops_a_poor_trial_and_another_diverges(sweep):
    assert [trial["status"] for trial in sweep.trials] == ["finished", "diverged", "stopped"]
    _, diverged, stopped = sweep.trials
    assert 20 <= stopped["steps"] < 100
    assert diverged["metric"] is None
    assert summary(sweep.folder / "trial-003")["status"] == "interrupted"
    assert (sweep.folder / "trial-003/report.html").exists()


def test_the_leaderboard_puts_the_best_trial_first(sweep):
    leaderboard = sweep.output[sweep.output.index("trial  ") :].splitlines()[1:4]
    assert [line.split()[0] for line in leaderboard] == ["trial-001", "trial-003", "trial-002"]


def test_the_best_job_reproduces_the_best_trial(sweep, tmp_path):
    best = read_job(sweep.folder / "best.yaml", {"task.model_args.pause": 0})
    assert best.optim.lr == 0.1
    assert best.run.name is None
    again = tmp_path / "again"
    run_engine(best, again)
    toys.assert_identical(exported(sweep.folder / "trial-001"), exported(again))
    assert sweep.trials[0]["metric"] == lines(again / "metrics.jsonl")[-1]["val/loss"]


def test_the_sweeps_folder_holds_no_cache_and_no_pickle(sweep):
    assert not list(sweep.folder.rglob(".cache"))
    assert not list(sweep.folder.rglob("*.pkl"))


def test_each_trial_is_a_closed_wandb_run_in_the_sweeps_group(sweep):
    runs = set()
    for trial in sweep.trials:
        records = list(wandb_records(wandb_files(sweep.folder / trial["trial"])[-1]))
        assert any(record.HasField("exit") for record in records)
        runs |= {(record.run.run_group, record.run.run_id) for record in records if record.HasField("run")}
    assert len(runs) == 3
    assert {group for group, _ in runs} == {"rates"}


def test_the_users_own_tuner_stops_a_trial_and_nothing_is_left(cluster, tmp_path, monkeypatch):
    cluster.resize(2)
    monkeypatch.setenv("WANDB_API_KEY", WANDB_KEY)

    def build_model(pause):
        assert "WANDB_API_KEY" not in os.environ
        return toys.TableNet(pause=pause)

    results = tune.Tuner(
        raytrain_app.trainable(job_in(tmp_path).model_dump(), {"task.model": build_model}),
        param_space={"train": {"steps": tune.grid_search([60, 100_000])}},
        tune_config=tune.TuneConfig(metric="val/loss", mode="min", max_concurrent_trials=2),
        run_config=tune.RunConfig("mine", str(tmp_path / "tune"), stop={"global_step": 80}, verbose=0),
    ).fit()

    assert not results.errors
    short, long = (tmp_path / "runs/mine" / result.metrics["trial_id"] for result in results)
    assert summary(short)["status"] == "finished"
    assert summary(long)["status"] == "interrupted"
    logged = [(row["global_step"], row["val/loss"]) for row in lines(short / "metrics.jsonl") if "val/loss" in row]
    seen_by_tune = results[0].metrics_dataframe[["global_step", "val/loss"]]
    assert list(seen_by_tune.itertuples(index=False, name=None)) == logged
    cluster.assert_nothing_is_left()
    assert not files_containing(tmp_path, WANDB_KEY)


def test_an_interrupted_sweep_saves_and_trials_too_large_for_the_cluster_are_refused(cluster, tmp_path):
    cluster.resize(2)
    write_job(tmp_path, job_in(tmp_path, {"train.steps": 100_000, "scaling.workers": 2, "wandb.mode": "disabled"}))
    (tmp_path / "sweep.yaml").write_text(SWEEP + "max_concurrent: 2\n")
    assert "the cluster can hold 2" in run_command(tmp_path, "sweep", "sweep.yaml", "scaling.workers=3", status=2)

    folder = tmp_path / "runs/rates"
    with Command(tmp_path, "sweep", "sweep.yaml", **cluster.environment) as command:
        command.until(reached(folder / "trial-001", 5))
        command.process.terminate()
        output = command.ends_with(130)

    assert "holds 1 of these trials at once" in output
    assert "run the sweep again with run.name=rates" in output
    (trial,) = lines(folder / "trials.jsonl")
    assert trial["status"] == "interrupted"
    assert list(folder.glob(f"trial-001/checkpoints/step-*{trial['steps']}-*/state.json"))
    cluster.assert_nothing_is_left()
