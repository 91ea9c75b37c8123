"""Runs that fine-tune, augment, or store an optimiser's or a callback's state still open and resume."""

import shutil

import pytest

from raytrain_app.config.jobfile import read_job
from raytrain_app.data.store import Store
from raytrain_app.job.resolver import resolve
from raytrain_app.utils.storage import Location
from tests.released.compare import assert_kept
from tests.released.record_v3 import FIXTURES, RUNS, answers, resume
from tests.released.release import read_json

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", RUNS)
def test_the_export_and_the_checkpoint_give_the_same_outputs(monkeypatch, name):
    monkeypatch.chdir(FIXTURES)
    run = FIXTURES / "runs" / name
    (checkpoint,) = run.glob("checkpoints/step-*")
    assert read_json(checkpoint / "state.json")["format_version"] == (1 if name == "photographs" else 2)
    assert read_json(run / "final/meta.json")["format_version"] == (2 if name == "factory" else 3)
    for folder in (run / "final", checkpoint):
        assert_kept(read_json(FIXTURES / "values.json")[name]["answers"], answers(folder), 1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_to_the_same_result(tmp_path, monkeypatch, name):
    root = shutil.copytree(FIXTURES, tmp_path / "copy")
    monkeypatch.chdir(root)
    # Muon orthogonalises in bf16, which differs between processors.
    tolerance = 2e-3 if name == "lora" else 1e-4
    assert_kept(read_json(FIXTURES / "values.json")[name]["resumed"], resume(root, name), tolerance)


def test_prepared_images_are_stored_under_the_same_name(tmp_path, monkeypatch):
    monkeypatch.chdir(FIXTURES)
    (recorded,) = FIXTURES.glob("cache/*/store.json")
    assert read_json(recorded)["format_version"] == 2
    assert Store(Location.of(recorded.parent)).is_complete()
    overrides = {"run.storage": str(tmp_path), "data.cache": str(tmp_path), "data.sources.0.path": "data/pets"}
    (source,) = resolve(read_job("runs/photographs/config.yaml", overrides)).mixture.sources
    assert source.store.location.name == recorded.parent.name
