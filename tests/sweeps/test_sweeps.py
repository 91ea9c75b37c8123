"""Sweeps, as far as they go without a cluster."""

import itertools
import json
import math
import statistics

import pytest
import yaml
from click.testing import CliRunner
from PIL import Image

from raytrain_app.cli import main
from raytrain_app.config.jobfile import dump_job, read_job
from raytrain_app.data.prepare import run_in_process
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import resolve
from raytrain_app.sweeps.file import Sweep, read_sweep
from raytrain_app.sweeps.preflight import Preflight
from raytrain_app.sweeps.search import propose
from raytrain_app.sweeps.trial_log import TrialLog, TrialRecord
from raytrain_app.telemetry import jsonl
from raytrain_app.telemetry.stats import comparable_keys
from raytrain_app.utils.storage import Location
from tests.support import datasets
from tests.support.jobs import lines, run_engine, table_job

RATES = "space: {optim.lr: {loguniform: [1e-4, 1e-1]}}"


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ray.init", lambda *args, **kwargs: pytest.fail("a cluster was started"))
    (tmp_path / "job.yaml").write_text(dump_job(table_job(datasets.table(tmp_path / "t.parquet"))))

    def run(text, *overrides):
        (tmp_path / "sweep.yaml").write_text(f"job: job.yaml\nname: s\n{text}\n")
        return CliRunner().invoke(main, ["sweep", "sweep.yaml", *overrides], catch_exceptions=False)

    return run


@pytest.mark.parametrize(
    ("text", "overrides", "words"),
    [
        (f"sample: 3\n{RATES}", [], "sample: unknown key. Did you mean samples?"),
        (f"metric: val/los\n{RATES}", [], "does not report val/los. Did you mean val/loss?"),
        (RATES, ["data.validation=0"], "Nothing is held out"),
        (RATES, ["optim.lr=0.1"], "both overridden and swept"),
        ("space: {optim.rl: {uniform: [1, 2]}}", [], "optim.rl: unknown key"),
        ("space: {task.los: {choice: [mse]}}", [], "task.los: unknown key. Did you mean loss?"),
        ("space: {task.model_args.widht: {grid: [4]}}", [], "Did you mean width?"),
        ("space: {train.batch_size: {uniform: [8, 16]}}", [], "train.batch_size: should be a valid integer"),
        ("space: {optim.name: {choice: [sgd, adam]}}", [], "not 'adam'"),
        ("space: {optim.lr: {uniform: [-1, 1]}}", [], "optim.lr: should be greater than 0"),
        ("space: {optim.lr: {loguniform: [0, 1]}}", [], "should be greater than 0"),
        ("space: {optim.lr: {uniform: [2, 1]}}", [], "low below high"),
        ("space: {optim.lr: {unifrom: [1, 2]}}", [], "Did you mean uniform?"),
        ("space: {optim.lr: [1, 2]}", [], "should be a mapping, such as {choice: ...}"),
        ("space: {run.name: {grid: [a]}}", [], "cannot be swept"),
        ("space: {scaling.workers: {grid: [1, 4096]}}", ["scaling.gpu=true"], "and this machine has"),
        (f"samples: 999999\n{RATES}", [], "999,999 trials"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_cluster_starts(sweep, tmp_path, text, overrides, words):
    result = sweep(text, *overrides)
    assert (result.exit_code, words in result.stderr) == (2, True), result.stderr
    assert not (tmp_path / "runs/s").exists()


def test_the_metrics_on_offer_are_in_a_real_runs_last_row(tmp_path):
    job = table_job(datasets.table(tmp_path / "t.parquet"), {"task.metrics": {"gap": "torch.nn.functional:l1_loss"}})
    run_engine(job, tmp_path / "run")
    offered = set(comparable_keys(resolve(job).metric_schema()))
    assert (
        {"val/gap", "train/loss", "val_stats_loss/t.parquet"}
        <= offered
        <= set(lines(tmp_path / "run/metrics.jsonl")[-1])
    )


def test_random_and_grid_search():
    space = {
        "a.a": {"grid": [1, 2, 3]},
        "a.b": {"loguniform": [1e-6, 1]},
        "a.c": {"grid": ["x", "y"]},
        "a.d": {"randint": [2, 5]},
        "a.e": {"choice": [None, [1]]},
        "a.f": {"uniform": [-3, 1]},
    }
    sweep = Sweep(job="j", space=space, samples=100)
    trials = [propose(sweep, number, []) for number in range(sweep.trials)]
    assert [(each["a.a"], each["a.c"]) for each in trials] == list(itertools.product([1, 2, 3], "xy")) * 100
    assert statistics.mean(math.log10(each["a.b"]) for each in trials) == pytest.approx(-3, abs=0.3)
    assert statistics.mean(each["a.f"] for each in trials) == pytest.approx(-1, abs=0.2)
    assert {json.dumps([each["a.d"], each["a.e"]]) for each in trials} == {
        f"[{d}, {e}]" for d in (2, 3, 4) for e in ("null", "[1]")
    }
    assert trials[7] == propose(sweep, 7, []) != propose(sweep.model_copy(update={"seed": 1}), 7, [])
    assert Sweep(job="j", space={"a.a": {"grid": [1, 2, 3]}}).trials == 3


@pytest.mark.parametrize("mode", ["min", "max"])
def test_optuna_closes_in_on_the_best_and_learns_from_divergence(mode):
    space = {"a.x": {"uniform": [-10, 10]}, "a.kind": {"choice": [["bad"], ["good"]]}}
    sweep, entries = Sweep(job="j", space=space, search="optuna", mode=mode), []
    for number in range(50):
        params = json.loads(json.dumps(propose(sweep, number, entries)))
        miss = abs(params["a.x"] - 3) * (1 if mode == "min" else -1)
        good = params["a.kind"] == ["good"]
        entries.append(TrialRecord(str(number), params, miss if good else None, 9, "finished" if good else "diverged"))
    late = [entry for entry in entries[30:] if entry.status == "finished"]
    assert len(late) >= 14 and statistics.median(abs(entry.metric) for entry in late) < 2  # by chance: 10, and 5


def ended(tmp_path, text, outcomes):
    """A sweep's folder, as its trials would have left it."""
    (tmp_path / "sweep.yaml").write_text(f"job: job.yaml\nname: s\n{text}\n")
    parsed, job = read_sweep("sweep.yaml", {})
    trial_log = TrialLog(Location.of("runs/s"))
    trial_log.begin(Preflight(parsed, job).prepare(run_in_process))
    for number, (status, metric) in enumerate(outcomes):
        entry = trial_log.add(propose(parsed, number, []))
        entry.status, entry.metric, entry.steps, entry.error = status, metric, 20, "it blew up"
        (tmp_path / "runs/s" / entry.trial).mkdir()
        jsonl.append(tmp_path / "runs/s" / entry.trial / "metrics.jsonl", [{"global_step": 9, "val/loss": 2.0}])
    trial_log.save()


def test_a_finished_sweep_only_shows_its_result_and_a_changed_one_is_refused(sweep, tmp_path):
    text = "space:\n  optim.clip_norm: {grid: [no, 1e-1]}\n  wandb.project: {grid: [$\\bad$, '010']}"
    ended(tmp_path, text, [("diverged", None), ("finished", 0.5), ("stopped", 0.1), ("finished", 0.3)])
    result = sweep(text, "scaling.workers=3")
    assert result.exit_code == 0
    assert [line.split()[0] for line in result.stdout.splitlines()[1:5]] == [f"trial-00{n}" for n in (4, 2, 3, 1)]
    assert lines(tmp_path / "runs/s/trials.jsonl")[0]["params"] == {"optim.clip_norm": None, "wandb.project": "$\\bad$"}
    best = read_job(tmp_path / "runs/s/best.yaml")
    assert (best.optim.clip_norm, best.wandb.project) == (0.1, "010")
    assert "name" not in yaml.safe_load((tmp_path / "runs/s/best.yaml").read_text())["run"]
    assert Image.open(tmp_path / "runs/s/sweep.png").width > 1000
    changed = sweep(f"mode: max\n{text}", "train.steps=30")
    assert changed.exit_code == 2 and "mode: was min, now max" in changed.stderr and "was 20, now 30" in changed.stderr


def test_a_sweep_with_no_finished_trial_fails(sweep, tmp_path):
    ended(tmp_path, f"samples: 1\n{RATES}", [("diverged", None)])
    result = sweep(f"samples: 1\n{RATES}")
    assert (result.exit_code, result.stderr) == (1, "Error: No trial finished. trial-001 diverged: it blew up\n")
    assert not (tmp_path / "runs/s/best.yaml").exists()


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("run.json", "{}", "not a sweep's"),
        ("sweep.json", "[", "damaged"),
        ("sweep.json", '{"format_version": 9}', "newer"),
    ],
)
def test_a_folder_that_holds_something_else_is_left_alone(tmp_path, name, text, words):
    (tmp_path / name).write_text(text)
    with pytest.raises(JobError, match=words):
        TrialLog(Location.of(tmp_path))
