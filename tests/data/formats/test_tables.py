"""Tables, from files to batches."""

import numpy as np
import pyarrow as pa
import pytest

from raytrain_app.errors import JobError
from raytrain_app.job.resolver import JobResolver
from tests.data.support import read_table
from tests.support import datasets
from tests.support.datasets import write_parquet
from tests.support.jobs import table_job


def numbered_rows(start, stop):
    return {"x": [[n, n + 0.5] for n in range(start, stop)], "target": list(range(start, stop))}


@pytest.mark.parametrize("pattern", ["set", "set/*.parquet", "set/**/part-?.parquet"])
def test_rows_are_numbered_through_the_files_in_order(tmp_path, pattern, monkeypatch):
    monkeypatch.setattr("raytrain_app.data.formats.files.READ_TASK_BYTES", 1)
    for number, (start, stop) in enumerate([(0, 5), (5, 5), (5, 9)]):
        write_parquet(tmp_path / f"set/part-{number}.parquet", numbered_rows(start, stop), row_group_size=2)
    (tmp_path / "set/_SUCCESS").touch()
    batch, spec = read_table(tmp_path / "set", {"data.sources.0.path": str(tmp_path / pattern)})
    assert batch.inputs["x"].tolist() == numbered_rows(0, 9)["x"]
    assert batch.tags["index"].tolist() == list(range(9))
    assert batch.inputs["x"].dtype == "float32"
    assert batch.inputs["target"].dtype == "int64"
    assert spec.sources == ["set"]


def test_nested_lists_and_tensor_columns_keep_their_shape(tmp_path):
    values = np.arange(24.0).reshape(4, 2, 3)
    columns = {"x": values.tolist(), "target": pa.FixedShapeTensorArray.from_numpy_ndarray(values)}
    batch, _ = read_table(write_parquet(tmp_path / "t.parquet", columns))
    assert batch.inputs["x"].tolist() == values.tolist()
    assert batch.inputs["target"].tolist() == values.tolist()
    assert batch.tokens["target"].tolist() == [6] * 4


def test_label_columns_become_embodiments_and_modes(tmp_path):
    labels = {"domain_id": [8, None, 77, 8], "mode": ["wam", "x", None, "x"]}
    batch, spec = read_table(write_parquet(tmp_path / "t.parquet", numbered_rows(0, 4) | labels))
    embodiments = [spec.embodiments[position] for position in batch.tags["embodiment"]]
    assert embodiments == ["droid_lerobot", "t.parquet", "unknown_77", "droid_lerobot"]
    assert spec.modes == ["wam", "x"]
    assert batch.tags["mode"].tolist() == [0, 1, -1, 1]


def test_nan_under_a_mask_is_the_same_as_zero(tmp_path):
    columns = {"x": [1.0, 2.0], "target": [[1.0, np.nan], [np.inf, 4.0]], "loss_mask": [[1, 0], [0, 1]]}
    batch, _ = read_table(write_parquet(tmp_path / "t.parquet", columns))
    assert batch.inputs["target"].tolist() == [[1, 0], [0, 4]]
    assert batch.tokens["target"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("bad_columns", "message"),
    [
        ({"x": [[1.0, 2.0]] * 3 + [[1.0]]}, r"b\.parquet, row 3: x has 1 values where the other rows have 2"),
        ({"x": [[1.0, 2.0], None] * 2}, r"b\.parquet, row 1: x is null"),
        ({"target": [1, 2, None, 4]}, r"b\.parquet, row 2: target is null"),
        ({"x": [1.0] * 4}, r"b\.parquet, row 0: x has shape \[\]"),
        ({"x": ["one"] * 4}, "row 0: x holds string"),
        ({"timestep": [1] * 4}, r"b\.parquet has timestep"),
    ],
)
def test_bad_rows_are_named(tmp_path, bad_columns, message):
    write_parquet(tmp_path / "set/a.parquet", numbered_rows(0, 4))
    write_parquet(tmp_path / "set/b.parquet", numbered_rows(0, 4) | bad_columns)
    with pytest.raises(JobError, match=message):
        read_table(tmp_path / "set")


def test_a_row_over_the_limit_is_refused_before_the_rest_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr("raytrain_app.data.formats.memory.MAX_ROW_BYTES", 20)
    with pytest.raises(JobError, match="over the limit"):
        JobResolver(table_job(datasets.table(tmp_path / "t.parquet")))
