"""Runs of format version 2 still predict and resume."""

import shutil

import pytest

from tests.released.compare import assert_kept
from tests.released.record_v2 import FIXTURES, RUNS, answers, resume
from tests.released.release import read_json

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", RUNS)
def test_an_export_predicts_the_same_without_its_sources(name):
    run = FIXTURES / "runs" / name
    assert read_json(run / "best/meta.json")["format_version"] == 2
    assert_kept(read_json(FIXTURES / "values.json")[name]["answers"], answers(run), 1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_to_the_same_metrics(tmp_path, monkeypatch, name):
    root = shutil.copytree(FIXTURES, tmp_path / "copy")
    monkeypatch.chdir(root)
    assert_kept(read_json(FIXTURES / "values.json")[name]["resumed"], resume(root, name), 1e-3)
