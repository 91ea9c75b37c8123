"""Resolving a job fills in its defaults once, and changes nothing in place."""

import pytest
from pydantic import ValidationError

from raytrain_app.config.jobfile import read_job
from raytrain_app.config.schema import TaskSettings
from raytrain_app.job.resolver import resolve
from tests.support import datasets
from tests.support.jobs import table_job


@pytest.fixture
def job(tmp_path):
    # Of 96 rows, 24 are held out. An epoch is then 4.5 steps of 16.
    return table_job(datasets.table(tmp_path / "t.parquet"), {"train.epochs": 40, "data.validation": 0.25})


def test_every_default_is_filled_in_and_the_job_is_left_as_it_was(job, tmp_path):
    written = job.model_dump()
    config = resolve(job).config
    assert job.model_dump() == written
    assert config.train.steps == 180
    assert config.train.epochs is None
    assert config.train.validate_every == 10
    assert config.optim.lr == 1e-3
    assert config.optim.warmup_steps == 9
    assert config.run.name.startswith("supervised-")
    assert config.data.cache == str(tmp_path / "runs/.cache")
    (source,) = config.data.sources
    assert source.name == "t.parquet"
    assert source.embodiment == "t.parquet"
    assert source.weight == 72


def test_no_section_can_be_assigned_to(job):
    config = resolve(job).config
    for section, key in [(job.run, "name"), (config, "train"), (config.optim, "lr"), (config.data.sources[0], "path")]:
        with pytest.raises(ValidationError, match="frozen"):
            setattr(section, key, None)


def test_a_users_task_can_still_assign_to_its_own_settings():
    class Settings(TaskSettings):
        width: int = 1

    settings = Settings(use="mine")
    settings.width = 2
    assert settings.width == 2


def test_the_stored_job_follows_a_new_length_and_a_new_storage(job, tmp_path):
    stored = resolve(job).stored_config.model_dump()
    changed_job = read_job(stored, {"train.steps": 400, "run.storage": str(tmp_path / "other")})
    config = resolve(changed_job).config
    assert config.optim.warmup_steps == 20
    assert config.data.cache == str(tmp_path / "other/.cache")
