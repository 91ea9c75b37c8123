"""`best/` follows the monitored metric, and a run that no longer improves ends as a finished one."""

import json

import numpy as np
import pytest
import torch

from raytrain_app.data.plan import DataShard
from raytrain_app.data.prepare import run_in_process
from raytrain_app.engine.checkpoint.checkpoints import read_checkpoint, write_checkpoint
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import JobResolver, resolve
from raytrain_app.runfolder.record import RunRecord
from raytrain_app.telemetry.progress import Progress
from raytrain_app.telemetry.report.page import render
from raytrain_app.utils.storage import Location
from tests.engine.callbacks.test_hooks import interrupt_at
from tests.released.support import train_without_ray
from tests.support import datasets, toys
from tests.support.callbacks import NAME
from tests.support.jobs import SGD, exported, lines, plain_table_loop, run_engine, table_job

BASE = SGD | {"train.validate_every": 2, "train.ema_decay": None}
SCORED = BASE | {"callbacks": [f"{NAME}:Scorer"], "checkpoint.monitor": "val/score", "checkpoint.mode": "max"}
OVERSHOOT = BASE | {"task.metrics": {"gap": f"{NAME}:overshoot"}}


@pytest.fixture
def table(tmp_path):
    return datasets.table(tmp_path / "t.parquet")


def meta(folder, name="best"):
    return json.loads((folder / name / "meta.json").read_text())


def summary_of(folder):
    return Progress.load(folder).summary("finished")


def assert_weights_of_step(folder, name, table, step):
    weights = exported(folder, name)
    expected = plain_table_loop(table_job(table, BASE | {"train.steps": step}))
    toys.assert_close({key: weights[f"model/{key}"] for key in expected}, expected)


def test_best_follows_a_metric_of_the_task_and_every_record_says_so(table, tmp_path):
    run = tmp_path / "run"
    run_engine(table_job(table, OVERSHOOT | {"checkpoint.monitor": "val/gap", "checkpoint.mode": "max"}), run, 2)

    rows = [row for row in lines(run / "metrics.jsonl") if "val/loss" in row]
    chosen = max(rows, key=lambda row: row["val/gap"])
    lowest_loss = min(row["val/loss"] for row in rows)
    step = chosen["global_step"]
    assert chosen["val/loss"] > lowest_loss
    assert_weights_of_step(run, "best", table, step)
    expected = {"step": step, "monitor": "val/gap", "mode": "max"} | {
        key: chosen[key] for key in ("val/gap", "val/loss")
    }
    assert expected.items() <= meta(run).items()
    assert [rows[-1][f"best/{key}"] for key in ("step", "val_gap", "val_loss")] == [
        step,
        chosen["val/gap"],
        lowest_loss,
    ]
    assert summary_of(run)["best"]["value"] == chosen["val/gap"]
    praised = [line for line in (run / "messages.txt").read_text().splitlines() if "the best so far" in line]
    assert praised[-1].startswith(f"step {step}: val/loss {chosen['val/loss']:.4g}, val/gap ")
    page = render(run, "run")
    assert f"best/ is from step {step}, which has the highest val/gap" in page
    assert "best validation loss" not in page


def test_the_loss_of_each_source_is_that_of_stock_torch_and_can_be_monitored(tmp_path):
    first = datasets.table(tmp_path / "first.parquet", rows=90)
    second = datasets.table(tmp_path / "second.parquet", rows=230, codes=dict.fromkeys(range(0, 230, 7), toys.NAN_LOSS))
    sources = [{"path": str(path), "name": path.stem, "embodiment": "one"} for path in (first, second)]
    monitor = "val_stats_source_loss/second"
    faults = [{"kind": "oom", "step": 20, "phase": "validation"}]
    job = table_job(first, BASE | {"data.sources": sources, "checkpoint.monitor": monitor, "guard.faults": faults})
    run_engine(job, tmp_path / "run", world_size=3)

    model = toys.TableNet()
    model.load_state_dict(plain_table_loop(job))
    batches = list(resolve(job).validation_batches(DataShard()))
    x, target = (torch.tensor(np.concatenate([batch.inputs[name] for batch in batches])) for name in ("x", "target"))
    source = torch.tensor(np.concatenate([batch.tags["source"] for batch in batches]))
    rows = lines(tmp_path / "run/metrics.jsonl")
    for index, name in enumerate(["first", "second"]):
        is_scored = (source == index) & (x[:, 0] == 0)
        expected = torch.nn.functional.mse_loss(model(x[is_scored]), target[is_scored]).item()
        assert rows[-1][f"val_stats_source_loss/{name}"] == pytest.approx(expected, rel=1e-5)
    assert rows[-1]["val/samples_dropped"]
    assert meta(tmp_path / "run")[monitor] == min(row[monitor] for row in rows if monitor in row)


def test_early_stopping_counts_across_a_resume_on_other_workers(table, tmp_path):
    run = tmp_path / "run"
    job = table_job(table, SCORED | {"train.early_stopping": 3})
    assert run_engine(job, run, world_size=2, prepare=interrupt_at(9)) == [False, False]
    assert run_engine(job, run, world_size=3) == [True] * 3

    # An equal score at step 10 is no better, and neither is the missing one at step 4.
    assert (meta(run)["step"], meta(run, "final")["step"]) == (6, 12)
    assert_weights_of_step(run, "best", table, 6)
    assert_weights_of_step(run, "final", table, 12)
    assert list(run.glob("checkpoints/step-000000000012-*/state.json"))
    assert "train/loss" in lines(run / "metrics.jsonl")[-1]
    assert any("has no finite val/score" in warning for warning in summary_of(run)["warnings"])


def test_a_stopped_run_stays_finished_until_it_is_given_more_patience(table, tmp_path):
    run = tmp_path / "runs/run"
    job = table_job(table, SCORED | {"run.name": "run", "train.early_stopping": 2}).model_dump()

    def is_finished(overrides):
        resolver = JobResolver(table_job(table, SCORED | {"train.early_stopping": 2} | overrides))
        resolver.prepare(run_in_process)
        record = RunRecord(Location.of(run))
        return record.is_finished(resolver.settings(), resolver.resolve_run(record).config.train.steps)

    train_without_ray(job, {})
    assert summary_of(run)["steps"] == 10
    reason = "val/score did not improve in the last 2 validations"
    assert reason in RunRecord(Location.of(run)).describe_finished()
    assert f"stopped early, because {reason}" in render(run, "run")
    assert is_finished({})
    assert is_finished({"train.steps": 50})
    assert not is_finished({"train.early_stopping": None})
    for overrides in ({"train.early_stopping": 1}, {"checkpoint.mode": "min"}):
        with pytest.raises(JobError, match=r"other settings(.|\n)*raise or remove train.early_stopping"):
            is_finished(overrides)

    train_without_ray(job, {"train.early_stopping": 3})
    assert summary_of(run)["steps"] == 12
    train_without_ray(job, {"train.early_stopping": 4})
    assert (summary_of(run)["steps"], summary_of(run)["early_stop"], meta(run)["step"]) == (20, None, 14)
    assert_weights_of_step(run, "final", table, 20)
    assert is_finished({"train.early_stopping": None})


def test_a_rollback_keeps_the_later_best_and_does_not_count_against_the_steps_that_regain_it(table, tmp_path):
    run = tmp_path / "run"
    guard = {"guard.faults": [{"kind": "diverged", "step": 7}], "guard.max_rollbacks": 1, "guard.rollback_lr_factor": 1}
    run_engine(table_job(table, SCORED | guard | {"train.early_stopping": 3, "checkpoint.every": 2}), run)

    summary = summary_of(run)
    assert (summary["rollbacks"], summary["steps"]) == (1, 12)
    assert summary["best"]["step"] == meta(run)["step"] == 6


def test_another_monitor_chooses_afresh_when_the_run_resumes(table, tmp_path):
    run = tmp_path / "run"
    run_engine(table_job(table, SCORED), run, prepare=interrupt_at(15))
    assert meta(run)["val/score"] == 0.9
    run_engine(table_job(table, BASE | {"checkpoint.monitor": "val/smoothl1"}), run)

    later_rows = [row for row in lines(run / "metrics.jsonl") if row["global_step"] > 15]
    assert meta(run)["val/smoothl1"] == min(row["val/smoothl1"] for row in later_rows)
    assert any("checkpoint.monitor was val/score (max)" in warning for warning in summary_of(run)["warnings"])


def test_a_checkpoint_of_an_earlier_release_keeps_its_best(table, tmp_path):
    run = tmp_path / "run"
    job = table_job(table, BASE | {"train.early_stopping": 2})
    run_engine(job, run, prepare=interrupt_at(5))
    (folder,) = run.glob("checkpoints/step-*")
    snapshot = read_checkpoint(Location.of(folder))
    del snapshot.values["selection"], snapshot.values["callbacks"]
    snapshot.values["state"]["best"] = 1e-9
    write_checkpoint(Location.of(folder), snapshot, before_publishing=lambda: None)
    run_engine(job, run)

    assert (meta(run)["step"], meta(run, "final")["step"]) == (4, 8)
