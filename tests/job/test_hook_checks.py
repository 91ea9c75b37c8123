"""A monitor or a callback that cannot work is refused before any worker starts."""

import pytest
from click.testing import CliRunner

from raytrain_app.cli import main
from raytrain_app.config.jobfile import dump_job
from raytrain_app.core.selection import usual_mode
from raytrain_app.data.prepare import run_in_process
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import resolve
from raytrain_app.sweeps.file import Sweep
from raytrain_app.sweeps.preflight import Preflight
from tests.support import datasets
from tests.support.callbacks import NAME
from tests.support.jobs import table_job

SCORED = {"callbacks": [f"{NAME}:Scorer"], "checkpoint.monitor": "val/score", "checkpoint.mode": "max"}


@pytest.fixture
def table(tmp_path):
    return datasets.table(tmp_path / "t.parquet")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"checkpoint.monitor": "val/los"}, "gives no val/los. Did you mean val/loss"),
        ({"checkpoint.monitor": "mse"}, "Did you mean val/mse?"),
        ({"checkpoint.monitor": "train/loss"}, "gives no train/loss"),
        ({"checkpoint.monitor": "val/score"}, "in a callback's validation_metrics"),
        ({"checkpoint.monitor": "val/mse", "data.validation": 0}, "nothing is held out"),
        ({"train.early_stopping": 2, "data.validation": 0}, "train.early_stopping needs validations"),
        ({"callbacks": [f"{NAME}:Recordr"]}, "callbacks.0: .* Did you mean Recorder?"),
        ({"callbacks": ["torch.nn:Identity"]}, "is not a raytrain_app.Callback"),
        ({"callbacks": [f"{NAME}:Forgetful"]}, "needs both state_dict and load_state_dict"),
        ({"callbacks": [f"{NAME}:Demanding"]}, "missing a required argument: 'every'"),
        ({"ray_callbacks": [f"{NAME}:Recorder"]}, "is not a ray.train.UserCallback"),
    ],
)
def test_what_cannot_work_is_refused(table, overrides, message):
    with pytest.raises(JobError, match=message):
        resolve(table_job(table, overrides))


def test_a_source_without_held_out_rows_has_no_loss_to_monitor(table, tmp_path):
    held_out = datasets.table(tmp_path / "held.parquet", rows=30)
    sources = {"data.sources": [{"path": str(table)}, {"path": str(held_out), "split": "validation"}]}
    with pytest.raises(JobError, match=r"Did you mean val_stats_source_loss/held\.parquet"):
        resolve(table_job(table, sources | {"checkpoint.monitor": "val_stats_source_loss/t.parquet"}))


@pytest.mark.parametrize(
    ("overrides", "start"),
    [
        ({"checkpoint.mode": "max"}, "checkpoint.mode is max, but a lower val/loss is better"),
        ({"train.early_stopping": 3, "train.validate_every": 5}, "train.early_stopping has no effect"),
        ({"train.early_stopping": 2, "train.validate_every": 5}, None),
        ({"callbacks": [f"{NAME}:Misspelt"]}, "The run never calls on_epoch_end of Misspelt"),
        ({"callbacks": [f"{NAME}:Scorer"], "data.validation": 0}, "Scorer.on_validation_end is never called"),
        (SCORED, None),
    ],
)
def test_a_doubt_gets_a_warning(table, overrides, start):
    warnings = resolve(table_job(table, overrides)).warnings
    assert [warning[: len(start or "")] for warning in warnings] == ([start] if start else [])


def test_only_a_name_that_leaves_no_doubt_has_a_usual_mode():
    names = ["val/accuracy", "val/action_error_ratio", "val_stats_loss/reward", "val/reward_error", "val/gap"]
    assert [usual_mode(name) for name in names] == ["max", "min", "min", None, None]


@pytest.mark.parametrize(
    ("keys", "warns"),
    [({}, True), ({"metric": "best/val_score", "mode": "max"}, False), ({"metric": "val/score"}, False)],
)
def test_a_sweep_says_if_it_ranks_by_another_metric_than_the_monitor(table, keys, warns):
    sweep = Sweep(job="job.yaml", space={"optim.lr": {"grid": [0.1]}}, **keys)
    preflight = Preflight(sweep, table_job(table, SCORED).model_dump())
    preflight.prepare(run_in_process)
    assert ["metric to best/val_score and its mode to max" in text for text in preflight.warnings] == [True] * warns


@pytest.mark.slow
@pytest.mark.parametrize(
    ("callback", "status", "text"),
    [("stop_at_start", 0, "a resume and the export ran on 2 workers"), ("Raiser", 2, "the chat server is down")],
)
def test_check_tries_the_callbacks(table, tmp_path, callback, status, text):
    callbacks = [f"{NAME}:{name}" for name in ("Scorer", "Recorder", callback)]
    (tmp_path / "job.yaml").write_text(dump_job(table_job(table, SCORED | {"callbacks": callbacks})))
    result = CliRunner().invoke(main, ["check", str(tmp_path / "job.yaml")], catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    assert text in result.stderr
