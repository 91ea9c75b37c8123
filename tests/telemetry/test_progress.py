"""Tests the stored format of .progress.json."""

import json

import pytest

from raytrain_app.telemetry.progress import Progress

VERSION_1 = {
    "format_version": 1,
    "attempt": "second",
    "retired": ["", "first"],
    "step": 20,
    "latest": {"global_step": 20},
    "sources": {"arm": ["arm.parquet"]},
    "first_validation": {"arm": 0.5},
    "loss": {"step": 20, "kind": "worker_lost"},
    "unwritten": [{"step": 14, "kind": "worker_lost"}],
    "restarts": 1,
    "failures": 2,
    "seconds": {"steps": 20.0},
    "kept": 20.0,
    "undone": 4.0,
    "restarting": 6.0,
    "heard_at": 30.0,
    "rewound": True,
}


def test_a_file_of_format_version_1_is_read_and_written_under_the_same_keys(tmp_path):
    file = tmp_path / ".progress.json"
    file.write_text(json.dumps(VERSION_1))

    progress = Progress.load(tmp_path)
    assert progress.pending_failures == [VERSION_1["loss"]]
    assert progress.kept_seconds == 20
    assert progress.undone_seconds == 4
    assert progress.restart_seconds == 6
    assert progress.last_sent_at == 30

    progress.save(tmp_path)
    assert json.loads(file.read_text()) == VERSION_1 | {"failures": 0}


@pytest.mark.parametrize("text", ['{"format_version": 1, "st', "[]", "{}", '{"format_version": 1, "unknown": 0}'])
def test_a_damaged_file_gives_the_progress_of_a_new_run(tmp_path, text):
    (tmp_path / ".progress.json").write_text(text)
    assert Progress.load(tmp_path) == Progress()
