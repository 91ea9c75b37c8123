"""The job schema can grow: a key that a stored run or sweep lacks means its default."""

import json

import pytest
from pydantic import Field, model_validator

from raytrain_app.config.fingerprint import Fingerprint
from raytrain_app.config.schema import Optim, Section, TaskSettings, replace_keys
from raytrain_app.data.prepare import run_in_process
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import JobResolver
from raytrain_app.runfolder.record import RunRecord
from raytrain_app.sweeps.file import Sweep
from raytrain_app.sweeps.preflight import Preflight
from raytrain_app.sweeps.trial_log import TrialLog
from raytrain_app.utils.storage import Location
from tests.support import datasets
from tests.support.jobs import table_job

# This has a key from each section that is stored, with a value other than its default.
JOB_KEYS = {
    "run.seed": 1,
    "task.loss": "huber",
    "data.validation": 0.2,
    "data.sources.0.weight": 2.0,
    "train.ema_decay": 0.5,
    "optim.weight_decay": 0.1,
    "optim.clip_norm": None,
}


@pytest.fixture
def table(tmp_path):
    return datasets.table(tmp_path / "t.parquet")


def open_run(job, folder):
    """Does what the driver does before it trains. Returns whether the run had finished, and then finishes it."""
    resolver = JobResolver(job)
    resolver.prepare(run_in_process)
    record = RunRecord(Location.of(folder))
    resolved = resolver.resolve_run(record)
    if record.is_finished(resolver.settings(), resolved.config.train.steps):
        return True
    record.write_start(resolved.stored_config, resolver.identity(), resolved.mixture.spec)
    record.write_summary({"status": "finished", "steps": resolved.config.train.steps})
    return False


def remove_stored_key(file, key):
    """Makes the file look as if a release without this key had written it."""
    stored = json.loads(file.read_text())
    sections = [stored["identity"], stored.get("settings", {})]
    (section,) = [section for section in sections if key in section]
    del section[key]
    file.write_text(json.dumps(stored))


@pytest.mark.parametrize(("key", "other_value"), JOB_KEYS.items())
def test_a_key_that_a_stored_run_lacks_means_its_default(table, tmp_path, key, other_value):
    open_run(table_job(table), tmp_path / "run")
    remove_stored_key(tmp_path / "run/run.json", key)
    assert open_run(table_job(table), tmp_path / "run")
    with pytest.raises(JobError, match=rf"{key}: was (?!absent)\S+, now {other_value}"):
        open_run(table_job(table, {key: other_value}), tmp_path / "run")


def test_a_release_with_new_optim_keys_finds_a_run_still_finished(table, tmp_path):
    class LaterOptim(Optim):
        betas: tuple[float, float] = (0.9, 0.999)
        groups: list[str] = Field(default_factory=list)

    def later_job(**keys):
        return replace_keys(table_job(table), {"optim": LaterOptim(**keys)})

    def is_finished(job):
        record = RunRecord(Location.of(tmp_path / "run"))
        return record.is_finished(JobResolver(job).settings(), steps=20)

    open_run(table_job(table), tmp_path / "run")
    assert is_finished(later_job())
    with pytest.raises(JobError, match=r"optim.betas: was \[0.9, 0.999\], now \[0.9, 0.95\]"):
        is_finished(later_job(betas=(0.9, 0.95)))


def test_a_new_source_or_model_argument_is_a_change_and_not_a_new_key(table, tmp_path):
    open_run(table_job(table), tmp_path / "run")
    with pytest.raises(JobError, match=r"data.sources.1.content: was absent"):
        open_run(table_job(table, {"data.sources.1": {"path": table, "name": "again"}}), tmp_path / "run")
    with pytest.raises(JobError, match=r"task.model_args.width: was absent"):
        open_run(table_job(table, {"task.model_args.width": 8}), tmp_path / "run")


@pytest.mark.parametrize(("key", "other_value"), [*JOB_KEYS.items(), ("grace", 0.5)])
def test_a_key_that_a_stored_sweep_lacks_means_its_default(table, tmp_path, key, other_value):
    def open_sweep(changes):
        is_job_key = "." in key
        job_keys = changes if is_job_key else {}
        sweep_keys = {} if is_job_key else changes
        sweep = Sweep(job="job.yaml", space={"optim.lr": {"grid": [0.1, 0.2]}}, **sweep_keys)
        trial_log = TrialLog(Location.of(tmp_path / "sweep"))
        preflight = Preflight(sweep, table_job(table, job_keys).model_dump())
        trial_log.write_start(preflight.prepare(run_in_process))
        return trial_log

    open_sweep({}).add({"optim.lr": 0.1})
    remove_stored_key(tmp_path / "sweep/sweep.json", key)
    with pytest.raises(JobError, match=rf"{key}: was (?!absent)\S+, now {other_value}"):
        open_sweep({key: other_value})
    trial_log = open_sweep({})
    assert [record.params for record in trial_log.records] == [{"optim.lr": 0.1}]


class ParameterGroup(Section):
    match: str
    lr: float | None = None


class Settings(Section):
    groups: list[ParameterGroup]


def test_a_section_inside_a_list_can_grow_too():
    def changes(**group):
        settings = Settings(groups=[ParameterGroup(**group)])
        fingerprint = Fingerprint({"task.groups": settings.model_dump()["groups"]}, models=[("task.", settings)])
        return fingerprint.changes_since({"task.groups": [{"match": "head"}]})

    assert not changes(match="head")
    assert "task.groups: was" in changes(match="head", lr=0.1)


def test_a_users_task_may_drop_a_setting_or_gain_a_required_one():
    fingerprint = Fingerprint({"task.match": "head"}, models=[("task.", ParameterGroup(match="head"))])
    assert not fingerprint.changes_since({"task.dropped": 3})


def test_a_default_that_a_validator_fills_in_is_still_the_default():
    class Widths(TaskSettings):
        width: int = 4
        hidden: int | None = None

        @model_validator(mode="after")
        def fill_in_hidden(self):
            self.hidden = self.hidden or 2 * self.width
            return self

    def changes(**keys):
        settings = Widths(use="mine", **keys)
        return Fingerprint({"task.hidden": settings.hidden}, [("task.", settings)]).changes_since({})

    assert not changes()
    assert "task.hidden: was 8, now 5" in changes(hidden=5)
