"""summary.json describes what the run's folder holds, also where the metrics do not."""

import io
import json
from types import SimpleNamespace

import pytest

from raytrain_app.engine.trainer_io import Signals
from raytrain_app.job.resolver import resolve
from raytrain_app.runfolder.mirror import LocalMirror
from raytrain_app.runfolder.record import RunRecord
from raytrain_app.runtime.driver.ending import RunEnding
from raytrain_app.runtime.driver.signals import SignalState
from raytrain_app.runtime.driver.storage_wait import StorageWait
from raytrain_app.runtime.monitor.actor import FinalState
from raytrain_app.telemetry.console import Console
from raytrain_app.telemetry.progress import Progress
from raytrain_app.utils.storage import Location
from tests.engine.test_selection import SCORED
from tests.support import datasets
from tests.support.jobs import run_engine, table_job


@pytest.fixture
def table(tmp_path):
    return datasets.table(tmp_path / "t.parquet")


def end_run(job, folder, record, progress, status):
    """Returns summary.json and the console's text, after a run whose monitor has this progress."""
    console = Console(io.StringIO())
    monitor = SimpleNamespace(
        current_outage=lambda: None,
        write_metrics=lambda: None,
        finish=lambda status: FinalState(progress, messages=[], wandb_url=None, is_stored=True),
    )
    ending = RunEnding(
        job=resolve(job),
        record=record,
        mirror=LocalMirror(Location.of(folder), folder),
        monitor=monitor,
        storage=StorageWait(0.1, console, SignalState()),
        console=console,
        signals=SignalState(),
        earlier_attempt_id="",
    )
    ending.finish(status)
    return json.loads((folder / "summary.json").read_text()), console.stream.getvalue()


def test_an_interrupted_run_has_come_as_far_as_its_checkpoint(table, tmp_path):
    run = tmp_path / "run"
    record = RunRecord(Location.of(run))
    job = table_job(table, {"train.steps": 3})
    run_engine(job, run)

    summary, text = end_run(job, run, record, Progress(), "interrupted")

    assert (summary["steps"], summary["updates"]) == (3, 3)
    assert "Interrupted at step 3" in text


def test_a_best_from_a_step_that_a_resume_has_undone_is_named(table, tmp_path):
    def die_in_step_15(trainer, io, rank):
        io.poll_signals = lambda: Signals(save=False, stop=False) if trainer.state.step < 14 else 1 / 0

    run = tmp_path / "run"
    record = RunRecord(Location.of(run))
    keys = SCORED | {"checkpoint.every": 8}
    run_engine(table_job(table, keys), run, prepare=die_in_step_15, may_fail=True)
    shorter_job = table_job(table, keys | {"train.steps": 12})
    run_engine(shorter_job, run)

    summary, text = end_run(shorter_job, run, record, Progress.load(run), "finished")

    meta = json.loads((run / "best/meta.json").read_text())
    assert (meta["step"], meta["val/score"]) == (14, 0.9)
    assert summary["best"] == {"monitor": "val/score", "mode": "max", "value": 0.9, "step": 14} | {
        "val_loss": meta["val/loss"]
    }
    assert "best/ is from step 14, which has the highest val/score, 0.9." in text
