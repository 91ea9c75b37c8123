"""Who may use a run's folder."""

import shutil

import pytest

from raytrain_app.data.prepare import run_in_process
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import JobResolver
from raytrain_app.runfolder import lock
from raytrain_app.runfolder.record import RunRecord
from raytrain_app.utils.storage import Location
from tests.support import datasets
from tests.support.jobs import table_job


@pytest.mark.parametrize("where", ["disk", "s3"])
def test_two_live_runs_cannot_share_a_folder(tmp_path, where, request, monkeypatch):
    monkeypatch.setattr(lock, "_RENEW_S", 0.1)
    folder = Location.of(request.getfixturevalue("s3")("run") if where == "s3" else tmp_path / "run")
    with lock.lock_folder(folder), pytest.raises(JobError, match="still going"), lock.lock_folder(folder):
        pass
    with lock.lock_folder(folder) as evicted:
        assert not evicted.is_set()


def test_a_dead_runs_lease_is_taken_over_and_a_holder_notices_losing_its_own(s3, monkeypatch):
    monkeypatch.setattr(lock, "_RENEW_S", 0.1)
    monkeypatch.setattr(lock, "_STALE_S", 0.3)
    folder = Location.of(s3("run"))
    (folder / ".lease").write_bytes(b"a dead run")
    with lock.lock_folder(folder) as evicted:
        for _ in range(50):
            (folder / ".lease").write_bytes(b"another run")
            if evicted.wait(0.2):
                break
        assert evicted.is_set()


def opened(path, overrides=None):
    resolver = JobResolver(table_job(path, overrides))
    resolver.prepare(run_in_process)
    record = RunRecord(Location.of(path.parent / "run"))
    return record, resolver.resolve(record.resumed_data(resolver.identity())), resolver.identity()


@pytest.fixture
def finished(tmp_path):
    path = datasets.table(tmp_path / "t.parquet")
    record, resolved, identity = opened(path)
    record.start(resolved.stored_config, identity, resolved.mixture.spec)
    record.end({"status": "finished", "steps": 20})
    return path


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"task.model_args.width": 3}, "task.model_args.width: was absent, now 3"),
        ({"task.loss": "huber"}, "task.loss: was mse, now huber"),
        ({"train.batch_size": 8}, "train.batch_size: was 16, now 8"),
        ({"data.validation": 0.2}, "data.validation"),
        ({"run.seed": 1}, "run.seed"),
    ],
)
def test_a_changed_job_is_refused_with_the_difference(finished, overrides, words):
    with pytest.raises(JobError, match=words):
        opened(finished, overrides)


def test_changed_data_is_refused_and_moved_data_is_not(finished, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    moved = shutil.copy(finished, tmp_path / "elsewhere")
    assert opened(finished, {"data.sources.0.path": moved})[0].id == opened(finished)[0].id
    datasets.table(finished, codes={7: 2})
    with pytest.raises(JobError, match=r"data.sources.0.content: was 96 rows with checksum"):
        opened(finished)


def test_more_workers_or_steps_are_accepted_and_other_settings_are_not_ignored(finished):
    def is_finished(overrides):
        record, resolved, _ = opened(finished, overrides)
        return record.is_finished(resolved.stored_config, resolved.config.train.steps)

    assert is_finished({"scaling.workers": 4})
    assert not is_finished({"train.steps": 21, "optim.lr": 0.5})
    with pytest.raises(JobError, match=r"optim.lr: was 0.001, now 0.5"):
        is_finished({"optim.lr": 0.5})


def test_a_folder_of_other_files_is_never_written_to(tmp_path):
    (tmp_path / "thesis.tex").write_text("")
    with pytest.raises(JobError, match="not a run's"):
        RunRecord(Location.of(tmp_path))
