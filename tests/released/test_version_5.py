"""Policies with the settings that version 5 of `meta.json` added still open and resume."""

import shutil

import pytest

from tests.released.compare import assert_kept
from tests.released.record_v5 import FIXTURES, JOBS, answers, resume
from tests.released.release import read_json

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("name", JOBS)]


def test_the_export_and_the_checkpoint_give_the_same_actions(name):
    run = FIXTURES / "runs" / name
    (checkpoint,) = run.glob("checkpoints/step-*")
    assert read_json(run / "final/meta.json")["format_version"] == 5
    for folder in (run / "final", checkpoint):
        assert_kept(read_json(FIXTURES / "values.json")[name]["answers"], answers(folder), 1e-4)


def test_the_run_resumes_to_the_same_result(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "copy"))
    assert_kept(read_json(FIXTURES / "values.json")[name]["resumed"], resume(name), 1e-4)
