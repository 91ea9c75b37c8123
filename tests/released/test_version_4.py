"""A sharded run, whose checkpoint is in parts and whose exports are split, still opens and resumes."""

import shutil

import pytest

from tests.released.compare import assert_kept
from tests.released.record_v3 import answers, resume
from tests.released.record_v4 import FIXTURES, RUN
from tests.released.release import read_json

pytestmark = pytest.mark.slow


def test_the_export_and_the_checkpoint_give_the_same_outputs():
    run = FIXTURES / "runs" / RUN
    (checkpoint,) = run.glob("checkpoints/step-*")
    assert read_json(checkpoint / "state.json")["format_version"] == 3
    assert read_json(run / "final/meta.json")["format_version"] == 4
    for folder in (run / "final", checkpoint):
        assert_kept(read_json(FIXTURES / "values.json")["answers"], answers(folder), 1e-4)


def test_the_run_resumes_to_the_same_result(tmp_path, monkeypatch):
    root = shutil.copytree(FIXTURES, tmp_path / "copy")
    monkeypatch.chdir(root)
    assert_kept(read_json(FIXTURES / "values.json")["resumed"], resume(root, RUN), 1e-4)
