"""Finding a source's files, and reading Parquet and `.npz`."""

import json

import numpy as np
import pandas as pd
import pytest

from raytrain_app.errors import JobError
from tests.data.support import ROWS, assert_has_the_rows, read_table
from tests.support.datasets import write_parquet


def test_npz_is_read_and_never_unpickled(tmp_path):
    columns = {}
    for name in ROWS[0]:
        columns[name] = [row[name] for row in ROWS]
    np.savez(tmp_path / "t.npz", **columns)
    assert_has_the_rows(*read_table(tmp_path / "t.npz"))

    np.savez(tmp_path / "objects.npz", x=np.array([{}, {}]), target=[1, 2])
    with pytest.raises(JobError, match="plain arrays"):
        read_table(tmp_path / "objects.npz")


def test_a_folder_in_two_formats_needs_a_glob(tmp_path):
    folder = tmp_path / "set"
    folder.mkdir()
    (folder / "_a.jsonl").write_text("\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS[:9]))
    (folder / "info.json").write_text("{}")
    write_parquet(folder / "b.parquet", pd.DataFrame(ROWS[9:]))
    with pytest.raises(JobError, match="several formats"):
        read_table(folder)
    assert_has_the_rows(*read_table(folder, {"data.sources.0.path": str(folder / "*")}))


def test_only_pandas_nulls_are_taken_for_nan(tmp_path):
    columns = {"x": [[1.0, None], [2.0, 3.0]], "target": [1.0, 2.0]}
    pd.DataFrame(columns).to_parquet(tmp_path / "pandas.parquet")
    batch, _ = read_table(tmp_path / "pandas.parquet")
    assert np.isnan(batch.inputs["x"][0, 1])
    with pytest.raises(JobError, match="row 0: x is null"):
        read_table(write_parquet(tmp_path / "arrow.parquet", columns))
