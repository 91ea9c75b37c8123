"""Columns that would be ignored or misread are named, and harmless ones are not."""

import io
import zipfile
from collections import namedtuple

import numpy as np
import pyarrow as pa
import pytest
import torch

from raytrain_app.config.jobfile import read_job
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import resolve
from tests.data.formats.sources import assert_warns_once, read, source_job
from tests.support.datasets import write_parquet
from tests.support.images import photo, write_files

VALUES = np.random.default_rng(0).normal(size=(8, 2))
PIXELS = np.stack([np.asarray(photo(seed)) for seed in range(8)])
ONES = np.ones(8)


def write_npz(tmp_path, **columns):
    np.savez(tmp_path / "t.npz", **{"x": VALUES, "target": VALUES} | columns)
    return tmp_path / "t.npz"


@pytest.mark.parametrize(
    ("task", "columns", "expected"),
    [
        ("supervised", {"loss_maks": ONES}, "Rename it to loss_mask"),
        ("supervised", {"lossMask": ONES}, "Rename it to loss_mask"),
        ("supervised", {"timesteps": ONES}, "Rename it to timestep"),
        ("supervised", {"mask": ONES}, "rename it to loss_mask"),
        ("supervised", {"weight": ONES}, "Every row weighs the same"),
        ("supervised", {"sample_weight": ONES}, "Every row weighs the same"),
        ("supervised", {"split": ["train", "test"] * 4}, "split: validation"),
        ("diffusion", {"label": ONES}, "conditioned only on"),
        ("supervised", {"loss_mask": ONES / 2}, "It is not a weight"),
        ("supervised", {"loss_mask": np.arange(8)}, "It is not a weight"),
        ("supervised", {"x": 1.7e9 + VALUES}, "cannot tell its values apart"),
        ("supervised", {"x": 47 + 1e-5 * VALUES}, "cannot tell its values apart"),
        ("supervised", {"x": 1e-50 * VALUES}, "cannot tell its values apart"),
        ("supervised", {"x": np.array([1e300, *ONES[1:]])}, "too large for float32"),
        ("supervised", {"target": 2**40 + np.arange(8)}, "integers beyond"),
        ("diffusion", {"target": PIXELS / 127.5 - 1}, "looks like [height, width, channels]"),
        ("diffusion", {"target": PIXELS.transpose(0, 3, 1, 2)}, "value / 127.5 - 1"),
    ],
)
def test_a_doubtful_column_is_named(tmp_path, task, columns, expected):
    assert_warns_once(read(tmp_path, write_npz(tmp_path, **columns), task), expected)


@pytest.mark.parametrize(
    ("task", "columns"),
    [
        ("supervised", dict.fromkeys(["id", "timestamp", "label", "file_name", "width", "height", "index"], ONES)),
        ("supervised", {"loss_mask": (VALUES > 0) * np.uint8(255), "mask": ONES}),
        ("supervised", {"x": PIXELS, "target": np.arange(8, dtype=np.uint64)}),
        ("supervised", {"x": 1000 + VALUES, "target": 1e9 + 0.1 * ONES}),
        ("diffusion", {"target": np.ones((8, 16, 4, 4))}),
    ],
)
def test_harmless_columns_are_not(tmp_path, task, columns):
    assert read(tmp_path, write_npz(tmp_path, **columns), task).warnings == []


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"x": VALUES * 1j}, "x is complex"),
        ({"x": np.zeros(8, "i4,f4")}, "plain arrays"),
        ({"x": np.zeros((8, 0))}, "rows are empty"),
        ({"x": VALUES[:5]}, "5 in x, 8 in target"),
        ({"target": np.array([1] * 7 + [2**63], np.uint64)}, "row 7: target holds a uint64"),
    ],
)
def test_values_that_cannot_be_stored_are_refused(tmp_path, columns, message):
    with pytest.raises(JobError, match=message):
        read(tmp_path, write_npz(tmp_path, **columns), "supervised")


def test_a_huge_row_is_refused_from_its_header(tmp_path):
    # The file has no data after the header, so only a check that loads nothing can give this message.
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (1, 300 << 20)})
    with zipfile.ZipFile(tmp_path / "t.npz", "w") as archive:
        archive.writestr("target.npy", header.getvalue())
    with pytest.raises(JobError, match="takes 1,200 MiB, over the limit"):
        read(tmp_path, tmp_path / "t.npz")


def test_running_out_of_memory_names_the_source(tmp_path, monkeypatch):
    monkeypatch.setattr("raytrain_app.data.formats.npz.numpy_to_arrow", lambda values: np.empty(2**60, np.uint8))
    with pytest.raises(JobError, match=r"t\.npz ran out of memory"):
        read(tmp_path, write_npz(tmp_path))


Swapped = namedtuple("Swapped", ["target", "x"])


@pytest.mark.parametrize(
    ("task", "item", "expected"),
    [
        ("diffusion", (VALUES[0], VALUES[1], 3), "it is the third part"),
        ("supervised", (VALUES[0], VALUES[1], 0.5), "taken for `timestep`"),
        ("supervised", Swapped(VALUES[0], VALUES[1]), "read by position"),
        ("causal_lm", ([5, 6, 7], [1, 1, 0]), "looks like a mask"),
    ],
)
def test_a_doubtful_part_of_a_tuple_is_named(tmp_path, task, item, expected):
    assert any(expected in warning for warning in read(tmp_path, [item] * 4, task).warnings)


def test_tensors_are_checked_like_arrays(tmp_path):
    rows = [(torch.tensor(1.7e9 + row), 0.0) for row in VALUES]
    assert_warns_once(read(tmp_path, rows, "supervised"), "cannot tell its values apart")
    with pytest.raises(JobError, match=r"row 0: x .* complex"):
        read(tmp_path, [(torch.ones(2) * 1j, 0.0)], "supervised")


def test_a_repeated_column_is_refused(tmp_path):
    table = pa.table([[[1.0]], [[2.0]]], names=["target", "target"])
    pa.parquet.write_table(table, tmp_path / "t.parquet")
    with pytest.raises(JobError, match="2 columns called target"):
        read(tmp_path, tmp_path / "t.parquet")


@pytest.mark.parametrize(
    ("name", "expected"),
    [("more.csv", "not 1 file (more.csv)"), ("a.png", "not the images"), ("test-0.parquet", "splits test, train")],
)
def test_other_files_beside_tables_are_named(tmp_path, name, expected):
    table = write_parquet(tmp_path / "set/train-0.parquet", {"target": VALUES.tolist()})
    write_files(table.parent, {name: table.read_bytes(), "README.md": b"", "stats.json": b"{}"})
    assert_warns_once(read(tmp_path, table.parent), expected)


def test_sources_of_bytes_and_of_decoded_images_are_named(tmp_path):
    folder = write_files(tmp_path / "set", {"x/a.png": photo(), "target/a.png": photo()})
    arrays = write_npz(tmp_path, x=PIXELS.transpose(0, 3, 1, 2), target=np.zeros((8, 3, 6, 8)))
    job = source_job(tmp_path, folder, "supervised")
    job["data"]["sources"].append({"path": str(arrays)})
    assert_warns_once(resolve(read_job(job)), "x holds bytes from 0 to 255 in t.npz and floats in set")


@pytest.mark.slow
def test_a_double_star_matches_any_depth_in_object_storage(tmp_path, s3):
    for number, name in enumerate(["a.parquet", "b/c.parquet", "b/d/e.parquet", "b/d/f.pq"]):
        write_parquet(tmp_path / "set" / name, {"target": [[number]]})
    s3.upload(tmp_path / "set", "set")
    reading = read(tmp_path, s3("set/**/*.parquet"))
    assert reading.arrays["target"].tolist() == [[0], [1], [2]]
    assert "began without 1 file (e.parquet)" in reading.corrections[0]
    assert read(tmp_path, s3("set/*/*.parquet")).arrays["target"].tolist() == [[1]]
