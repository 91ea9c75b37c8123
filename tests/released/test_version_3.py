"""Runs that fine-tune, or that store an optimiser's or a callback's state, still open and resume."""

import shutil

import pytest

from tests.released.compare import assert_kept
from tests.released.record_v3 import FIXTURES, RUNS, answers, resume
from tests.released.release import read_json

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", RUNS)
def test_the_export_and_the_checkpoint_give_the_same_outputs(monkeypatch, name):
    monkeypatch.chdir(FIXTURES)
    run = FIXTURES / "runs" / name
    (checkpoint,) = run.glob("checkpoints/step-*")
    assert read_json(checkpoint / "state.json")["format_version"] == 2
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
