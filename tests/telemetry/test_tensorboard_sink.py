"""The event file has the rows of metrics.jsonl, whatever has been undone, and its failures stop nothing."""

import pytest

from raytrain_app.telemetry import jsonl
from raytrain_app.telemetry.tensorboard_sink import TensorBoardSink
from raytrain_app.utils.storage import Location
from tests.support.callbacks import tensorboard_rows
from tests.support.jobs import lines


def append(folder, steps, loss):
    jsonl.append(folder / "metrics.jsonl", [{"global_step": step, "val_stats_loss/a b é": loss} for step in steps])


def stored_rows(run):
    return tensorboard_rows(file.read_bytes() for file in (run / "tensorboard").files())


@pytest.mark.parametrize("storage", ["disk", pytest.param("s3", marks=pytest.mark.slow)])
def test_it_follows_a_rollback_and_a_resume(tmp_path, request, storage):
    run = Location.of(tmp_path if storage == "disk" else request.getfixturevalue("s3")("run"))
    sink = TensorBoardSink(tmp_path, run, warn=pytest.fail)
    append(tmp_path, [1, 2], loss=1.0)
    sink.update()
    append(tmp_path, [3, 4], loss=2.0)
    sink.update(is_last=True)
    assert stored_rows(run) == lines(tmp_path / "metrics.jsonl")

    jsonl.roll_back(tmp_path / "metrics.jsonl", lambda row: row["global_step"] > 2)
    append(tmp_path, [3], loss=0.5)
    sink.update(is_last=True)
    assert stored_rows(run) == lines(tmp_path / "metrics.jsonl")

    later_sink = TensorBoardSink(tmp_path, run, warn=pytest.fail)
    later_sink.start()
    append(tmp_path, [4, 5], loss=0.25)
    later_sink.finish()
    assert stored_rows(run) == lines(tmp_path / "metrics.jsonl")


def test_a_failure_gives_one_warning_and_no_row_is_missed_after_it(tmp_path):
    warnings = []
    sink = TensorBoardSink(tmp_path, Location.of(tmp_path), warnings.append)
    append(tmp_path, [1, 2], loss=1.0)
    (tmp_path / "tensorboard").touch()
    assert [sink.update(), sink.update()] == [False, False]
    (tmp_path / "tensorboard").unlink()
    assert sink.update()

    assert len(warnings) == 1
    assert stored_rows(Location.of(tmp_path)) == lines(tmp_path / "metrics.jsonl")
