"""A folder's run can be continued only by the same job on the same data."""

import shutil
from typing import NamedTuple

import pytest

from raytrain_app.config.fingerprint import Fingerprint
from raytrain_app.data.prepare import run_in_process
from raytrain_app.errors import JobError
from raytrain_app.job.resolved import ResolvedJob
from raytrain_app.job.resolver import JobResolver
from raytrain_app.runfolder.record import RunRecord, training_settings
from raytrain_app.utils.storage import Location
from tests.support import datasets
from tests.support.jobs import table_job


class OpenRun(NamedTuple):
    record: RunRecord
    resolved: ResolvedJob
    identity: Fingerprint


def open_run(table, overrides=None):
    """Opens the run beside the table, as the driver does before it trains."""
    resolver = JobResolver(table_job(table, overrides))
    resolver.prepare(run_in_process)
    record = RunRecord(Location.of(table.parent / "run"))
    identity = resolver.identity()
    resolved = resolver.resolve(record.resumed_spec(identity))
    return OpenRun(record, resolved, identity)


@pytest.fixture
def table(tmp_path):
    """A table with a finished run beside it."""
    path = datasets.table(tmp_path / "t.parquet")
    run = open_run(path)
    run.record.write_start(run.resolved.stored_config, run.identity, run.resolved.mixture.spec)
    run.record.write_summary({"status": "finished", "steps": 20})
    return path


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"task.model_args.width": 3}, "task.model_args.width: was absent, now 3"),
        ({"task.loss": "huber"}, "task.loss: was mse, now huber"),
        ({"train.batch_size": 8}, "train.batch_size: was 16, now 8"),
        ({"data.validation": 0.2}, "data.validation"),
        ({"run.seed": 1}, "run.seed"),
    ],
)
def test_a_changed_job_is_refused_with_the_difference(table, overrides, message):
    with pytest.raises(JobError, match=message):
        open_run(table, overrides)


def test_changed_data_is_refused_and_moved_data_is_not(table, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    moved_table = shutil.copy(table, tmp_path / "elsewhere")
    assert open_run(table, {"data.sources.0.path": moved_table}).record.id == open_run(table).record.id

    datasets.table(table, codes={7: 2})
    with pytest.raises(JobError, match=r"data.sources.0.content: was 96 rows with checksum"):
        open_run(table)


def test_more_workers_or_steps_are_accepted_and_other_settings_are_not_ignored(table):
    def is_finished(overrides):
        run = open_run(table, overrides)
        return run.record.is_finished(training_settings(run.resolved.stored_config), run.resolved.config.train.steps)

    assert is_finished({"scaling.workers": 4})
    assert not is_finished({"train.steps": 21, "optim.lr": 0.5})
    with pytest.raises(JobError, match=r"optim.lr: was 0.001, now 0.5"):
        is_finished({"optim.lr": 0.5})


def test_a_folder_of_other_files_is_never_written_to(tmp_path):
    (tmp_path / "thesis.tex").write_text("")
    with pytest.raises(JobError, match="not a run's"):
        RunRecord(Location.of(tmp_path))
