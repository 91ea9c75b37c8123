"""Folders and values that are rare, but must not end in a traceback or be passed over in silence."""

import os

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from raytrain_app.errors import JobError
from tests.data.formats.sources import assert_warns_once, read
from tests.inspection.test_inspect import run_inspect
from tests.support.datasets import write_parquet
from tests.support.images import photo, write_files


@pytest.mark.parametrize("pattern", ["", "*.png"])
def test_a_link_to_nowhere_is_named(tmp_path, pattern):
    folder = write_files(tmp_path / "set", {"a.png": photo()})
    (folder / "b.png").symlink_to("nowhere")
    (folder / ".lock").symlink_to("nowhere")
    assert_warns_once(read(tmp_path, folder / pattern), "Links that lead nowhere are left out: 1 file (b.png)")


@pytest.mark.parametrize(
    ("names", "expected"),
    [([os.fsdecode(b"caf\xe9.png")], "is not UTF-8"), (["data.arrow", "state.json"], "save_to_disk")],
    ids=["Latin-1", "save_to_disk"],
)
def test_a_folder_that_cannot_be_read_is_refused_with_the_cause(tmp_path, names, expected):
    folder = write_files(tmp_path / "set", dict.fromkeys(names, b"{}"))
    with pytest.raises(JobError, match=expected):
        read(tmp_path, folder)
    assert expected in run_inspect(folder, exit_code=2)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"target": [{"path": "a\0b"}]}, "no path of a file"),
        ({"target": [[1.0]], "mode": pa.array([2**62], pa.timestamp("us"))}, "mode cannot be decoded"),
    ],
)
def test_a_value_that_cannot_be_decoded_is_named(tmp_path, columns, expected):
    path = write_parquet(tmp_path / "t.parquet", columns)
    with pytest.raises(JobError, match=expected):
        read(tmp_path, path)
    assert expected in run_inspect(path)


def test_dark_photographs_and_large_measurements_get_no_warning(tmp_path):
    rng = np.random.default_rng(0)
    night = Image.fromarray(rng.integers(0, 50, (8, 8, 3), np.uint8))
    assert read(tmp_path, write_files(tmp_path / "set", {"a.png": night})).warnings == []
    np.savez(tmp_path / "t.npz", x=rng.uniform(1e5, 3e8, (20, 3)), target=np.ones(20))
    assert read(tmp_path, tmp_path / "t.npz", "supervised").warnings == []
