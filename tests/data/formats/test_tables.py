"""Tables, from files to batches."""

import numpy as np
import pyarrow as pa
import pytest

from raytrain_app.core.batch import Batch
from raytrain_app.data.plan import DataShard
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import JobResolver, resolve
from tests.support import datasets
from tests.support.datasets import write_parquet
from tests.support.jobs import table_job


def epoch(path, **overrides):
    """Every row, in the table's order, and the description of the data."""
    job = table_job(
        path, {"data.validation": 0, "train.epochs": 1, "train.batch_size": 1, "task.model": None} | overrides
    )
    resolved = resolve(job)
    batch = Batch.join(list(resolved.training_batches(DataShard(), 0)))
    return batch.take(np.argsort(batch.tags["index"])), resolved.mixture.spec


def rows(first, last):
    return {"x": [[n, n + 0.5] for n in range(first, last)], "target": list(range(first, last))}


@pytest.mark.parametrize("pattern", ["set", "set/*.parquet", "set/**/part-?.parquet"])
def test_rows_are_numbered_through_the_files_in_order(tmp_path, pattern, monkeypatch):
    monkeypatch.setattr("raytrain_app.data.formats.files.PIECE_BYTES", 1)
    for number, (first, last) in enumerate([(0, 5), (5, 5), (5, 9)]):
        write_parquet(tmp_path / f"set/part-{number}.parquet", rows(first, last), row_group_size=2)
    (tmp_path / "set/_SUCCESS").touch()
    batch, spec = epoch(tmp_path / "set", **{"data.sources.0.path": str(tmp_path / pattern)})
    assert batch.inputs["x"].tolist() == rows(0, 9)["x"] and batch.tags["index"].tolist() == list(range(9))
    assert (batch.inputs["x"].dtype, batch.inputs["target"].dtype, spec.sources) == ("float32", "int64", ["set"])


def test_nested_lists_and_tensor_columns_keep_their_shape(tmp_path):
    values = np.arange(24.0).reshape(4, 2, 3)
    columns = {"x": values.tolist(), "target": pa.FixedShapeTensorArray.from_numpy_ndarray(values)}
    batch, _ = epoch(write_parquet(tmp_path / "t.parquet", columns))
    assert batch.inputs["x"].tolist() == batch.inputs["target"].tolist() == values.tolist()
    assert batch.tokens["target"].tolist() == [6] * 4


def test_labels(tmp_path):
    path = write_parquet(
        tmp_path / "t.parquet", rows(0, 4) | {"domain_id": [8, None, 77, 8], "mode": ["wam", "x", None, "x"]}
    )
    batch, spec = epoch(path)
    assert [spec.embodiments[n] for n in batch.tags["embodiment"]] == [
        "droid_lerobot",
        "t.parquet",
        "unknown_77",
        "droid_lerobot",
    ]
    assert (spec.modes, batch.tags["mode"].tolist()) == (["wam", "x"], [0, 1, -1, 1])


def test_nan_under_a_mask_is_the_same_as_zero(tmp_path):
    columns = {"x": [1.0, 2.0], "target": [[1.0, np.nan], [np.inf, 4.0]], "loss_mask": [[1, 0], [0, 1]]}
    batch, _ = epoch(write_parquet(tmp_path / "t.parquet", columns))
    assert batch.inputs["target"].tolist() == [[1, 0], [0, 4]] and batch.tokens["target"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"x": [[1.0, 2.0]] * 3 + [[1.0]]}, r"b\.parquet, row 3: x has 1 values where the other rows have 2"),
        ({"x": [[1.0, 2.0], None] * 2}, r"b\.parquet, row 1: x is null"),
        ({"target": [1, 2, None, 4]}, r"b\.parquet, row 2: target is null"),
        ({"x": [1.0] * 4}, r"b\.parquet, row 0: x has shape \[\]"),
        ({"x": ["one"] * 4}, "row 0: x holds string"),
        ({"timestep": [1] * 4}, r"b\.parquet has timestep"),
    ],
)
def test_bad_rows_are_named(tmp_path, change, words):
    write_parquet(tmp_path / "set/a.parquet", rows(0, 4))
    write_parquet(tmp_path / "set/b.parquet", rows(0, 4) | change)
    with pytest.raises(JobError, match=words):
        epoch(tmp_path / "set")


def test_a_row_or_a_line_over_the_limit_is_refused_before_the_rest_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr("raytrain_app.data.formats.tables.MAX_ROW_BYTES", 20)
    with pytest.raises(JobError, match="over the limit"):
        JobResolver(table_job(datasets.table(tmp_path / "t.parquet")))
    monkeypatch.setattr("raytrain_app.data.formats.files.PIECE_BYTES", 10)
    monkeypatch.setattr("raytrain_app.data.formats.json_lines.MAX_ROW_BYTES", 50)
    (tmp_path / "t.jsonl").write_text('{"x": [1], "target": [1]}\n{"x": [' + "1, " * 99 + '1], "target": [1]}\n')
    with pytest.raises(JobError, match="line 2, is over"):
        JobResolver(table_job(tmp_path / "t.jsonl"))
