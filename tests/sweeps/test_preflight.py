"""A mistake in a sweep is found before its first trial."""

import pytest

from raytrain_app.data.prepare import run_in_process
from raytrain_app.job.resolver import resolve
from raytrain_app.sweeps.file import read_sweep
from raytrain_app.sweeps.preflight import Preflight
from raytrain_app.telemetry.stats import comparable_keys
from tests.support import datasets
from tests.support.jobs import lines, run_engine, table_job

LR_SPACE = "space: {optim.lr: {loguniform: [1e-4, 1e-1]}}"


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        (f"sample: 3\n{LR_SPACE}", [], "sample: unknown key. Did you mean samples?"),
        (f"metric: val/los\n{LR_SPACE}", [], "does not report val/los. Did you mean val/loss?"),
        (LR_SPACE, ["data.validation=0"], "Nothing is held out"),
        (LR_SPACE, ["optim.lr=0.1"], "both overridden and swept"),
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
        (f"samples: 999999\n{LR_SPACE}", [], "999,999 trials"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_cluster_starts(raytrain_sweep, tmp_path, text, overrides, message):
    result = raytrain_sweep(text, *overrides)
    assert result.exit_code == 2, result.stderr
    assert message in result.stderr
    assert not (tmp_path / "runs/s").exists()


def test_listed_values_get_their_keys_type_in_a_new_sweep(write_sweep):
    write_sweep("space: {optim.clip_norm: {grid: [no, 1e-1]}, train.batch_size: {choice: [8, 1e1]}}")
    parsed = read_sweep("sweep.yaml", overrides={})
    sweep_as_read = parsed.sweep.model_dump()

    typed_space = Preflight(parsed.sweep, parsed.job).sweep.space
    assert typed_space["optim.clip_norm"].grid == [None, 0.1]
    assert [repr(size) for size in typed_space["train.batch_size"].choice] == ["8", "10"]
    assert parsed.sweep.model_dump() == sweep_as_read


def test_one_key_at_a_time_differs_from_the_baseline(write_sweep):
    write_sweep("space: {optim.lr: {grid: [0.1, 0.2]}, run.seed: {randint: [3, 9]}}")
    parsed = read_sweep("sweep.yaml", overrides={})
    preflight = Preflight(parsed.sweep, parsed.job)
    probed = [(variant.key, variant.job.optim.lr, variant.job.run.seed) for variant in preflight.variants]
    assert probed == [("optim.lr", 0.1, 3), ("optim.lr", 0.2, 3), ("run.seed", 0.1, 8)]


def test_the_jobs_warnings_are_known_before_the_first_trial(write_sweep):
    write_sweep("space: {optim.lr: {grid: [0.1, 0.2]}}")
    parsed = read_sweep("sweep.yaml", overrides={"data.sources.0.episodes": [1]})
    preflight = Preflight(parsed.sweep, parsed.job)
    preflight.prepare(run_in_process)
    (warning,) = preflight.warnings
    assert warning.startswith("data.sources.0.episodes has no effect")


def test_the_metrics_on_offer_are_in_a_real_runs_last_row(tmp_path):
    table = datasets.table(tmp_path / "t.parquet")
    job = table_job(table, {"task.metrics": {"gap": "torch.nn.functional:l1_loss"}})
    run_engine(job, tmp_path / "run")

    offered_metrics = set(comparable_keys(resolve(job).metric_schema()))
    last_row = lines(tmp_path / "run/metrics.jsonl")[-1]
    assert {"val/gap", "train/loss", "val_stats_loss/t.parquet"} <= offered_metrics
    assert offered_metrics <= set(last_row)
