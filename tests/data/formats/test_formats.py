"""Every format gives the same rows, and names a bad one."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from raytrain_app.config import live
from raytrain_app.core.batch import Batch
from raytrain_app.data.plan import DataShard
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import resolve
from tests.data.formats.test_tables import epoch
from tests.support.datasets import write_parquet
from tests.support.jobs import table_job

ROWS = [{"x": [n, n / 2], "target": n * 1.5, "embodiment": "é" if n % 2 else "b"} for n in range(40)]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
CLEAN = "\n".join(LINES) + "\n"
SAVED_AS = {
    "clean": CLEAN.encode(),
    "crlf and bom": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "blank lines, no last newline": ("\n" + "\n \n".join(LINES)).encode(),
    "trailing commas": ",\n".join([*LINES, ""]).encode(),
    "one array": json.dumps(ROWS, indent=2).encode(),
    "indented": "\n".join(json.dumps(row, indent=1, sort_keys=True) for row in ROWS).encode(),
    "whole floats as integers": CLEAN.replace(".0", "").encode(),
    "other fields": "\n".join(json.dumps(row | {"note": [n, "a", None][n % 3]}) for n, row in enumerate(ROWS)).encode(),
    "stray spaces, other accents": CLEAN.replace('"é"', '" e\u0301\u2028"').encode(),
    "gzip": gzip.compress(CLEAN.encode()),
}


def assert_rows(batch, spec):
    assert (batch.inputs["x"].tolist(), batch.inputs["x"].dtype) == ([row["x"] for row in ROWS], "float32")
    assert batch.inputs["target"].tolist() == [row["target"] for row in ROWS]
    assert [spec.embodiments[each] for each in batch.tags["embodiment"]] == [row["embodiment"] for row in ROWS]


@pytest.mark.parametrize("piece_bytes", [1, 1 << 20])
@pytest.mark.parametrize("way", SAVED_AS)
def test_json_lines_as_people_save_them(tmp_path, way, piece_bytes, monkeypatch):
    monkeypatch.setattr("raytrain_app.data.formats.files.PIECE_BYTES", piece_bytes)
    (tmp_path / "t.jsonl").write_bytes(SAVED_AS[way])
    assert_rows(*epoch(tmp_path / "t.jsonl"))


@pytest.mark.parametrize("piece_bytes", [200, 1 << 20])
@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"x": [1, 2], "target": ', "not valid JSON"),
        ("[1, 2]", "not a JSON object"),
        ('{"x": [1], "target": 1}', "x has 1 values"),
        ('{"x": [1, null], "target": 1}', "x is null, or holds a null"),
        ('{"x": [1, 2]}', "target is null"),
        ('{"x": [1, "2"], "target": 1}', r"x is \[1, '2'\]"),
        ('{"x": 1, "target": 1}', "x is 1"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, words, piece_bytes, monkeypatch):
    monkeypatch.setattr("raytrain_app.data.formats.files.PIECE_BYTES", piece_bytes)
    (tmp_path / "t.jsonl").write_text("\n".join(["", *LINES[:30], line, *LINES[30:]]))
    with pytest.raises(JobError, match=rf"t\.jsonl, row 30 \(line 32\): .*{words}"):
        epoch(tmp_path / "t.jsonl")


def test_npz_is_read_and_never_unpickled(tmp_path):
    np.savez(tmp_path / "t.npz", **{name: [row[name] for row in ROWS] for name in ROWS[0]})
    assert_rows(*epoch(tmp_path / "t.npz"))
    np.savez(tmp_path / "objects.npz", x=np.array([{}, {}]), target=[1, 2])
    with pytest.raises(JobError, match="plain arrays"):
        epoch(tmp_path / "objects.npz")


def test_a_folder_in_two_formats_needs_a_glob(tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/_a.jsonl").write_text("\n".join(LINES[:9]))
    (tmp_path / "set/info.json").write_text("{}")
    write_parquet(tmp_path / "set/b.parquet", pd.DataFrame(ROWS[9:]))
    with pytest.raises(JobError, match="several formats"):
        epoch(tmp_path / "set")
    assert_rows(*epoch(tmp_path / "set", **{"data.sources.0.path": str(tmp_path / "set/*")}))


def test_only_pandas_nulls_are_taken_for_nan(tmp_path):
    columns = {"x": [[1.0, None], [2.0, 3.0]], "target": [1.0, 2.0]}
    pd.DataFrame(columns).to_parquet(tmp_path / "pandas.parquet")
    assert np.isnan(epoch(tmp_path / "pandas.parquet")[0].inputs["x"][0, 1])
    with pytest.raises(JobError, match="row 0: x is null"):
        epoch(write_parquet(tmp_path / "arrow.parquet", columns))


def from_dataset(tmp_path, dataset):
    with live.registered({"live:mine": dataset}):
        return epoch(tmp_path / "unused", **{"data.sources.0.path": "live:mine"})


def test_torch_datasets(tmp_path):
    assert_rows(*from_dataset(tmp_path, [row | {"x": torch.tensor(row["x"])} for row in ROWS]))
    x, timestep = torch.randn(9, 2, 3), torch.arange(1, 10)
    batch, _ = from_dataset(tmp_path, torch.utils.data.TensorDataset(x, x.double() * 2, timestep))
    assert [batch.inputs[name].tolist() for name in ("x", "target", "timestep")] == [
        t.tolist() for t in (x, x * 2, timestep)
    ]
    with pytest.raises(ValueError, match="row 0: it has 4 parts"):
        from_dataset(tmp_path, torch.utils.data.TensorDataset(x, x, x, x))
    with pytest.raises(JobError, match="mine, row 20: x has 3 values where the other rows have 2"):
        from_dataset(tmp_path, [(torch.zeros(2 + (row == 20)), 0.0) for row in range(30)])


def save_images(folder, names, size=(6, 4), mode="RGB"):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        Image.new("L", size, 50 * int(name[0])).convert(mode).save(folder / name)


def test_paired_images(tmp_path):
    save_images(tmp_path / "set/x", ["2.png", "1.bmp", "0.png"], mode="L")
    save_images(tmp_path / "set/target", ["0.png", "1.png", "2.tif"], mode="RGBA")
    (tmp_path / "set/metadata.jsonl").write_text("{}")
    batch, spec = epoch(tmp_path / "set")
    assert (spec.columns["x"].shape, spec.columns["target"].shape) == ((1, 4, 6), (3, 4, 6))
    for name in ("x", "target"):
        np.testing.assert_allclose(batch.inputs[name][:, 0, 0, 0], np.array([0, 50, 100]) / 127.5 - 1, 1e-6)
    assert list(epoch(tmp_path / "set/target", **{"task.use": "diffusion"})[1].columns) == ["target"]
    save_images(tmp_path / "set/x", ["3.png"], mode="L")
    with pytest.raises(JobError, match=r"3\.png has no partner in .*target"):
        epoch(tmp_path / "set")
    save_images(tmp_path / "set/target", ["3.png"], size=(7, 4))
    with pytest.raises(JobError, match=r"row 3 \(3\.png\): target has 7 values"):
        epoch(tmp_path / "set")


def test_an_explicit_validation_source_is_all_that_is_held_out(tmp_path):
    paths = [write_parquet(tmp_path / f"{n}.parquet", {"x": [float(n)] * 20, "target": [0.0] * 20}) for n in (0, 1)]
    resolved = resolve(table_job(paths[0], {"data.sources.1": {"path": paths[1], "split": "validation"}}))
    training, held_out = (
        Batch.join(list(each))
        for each in (resolved.training_batches(DataShard(), 0), resolved.validation_batches(DataShard()))
    )
    assert ({*training.inputs["x"]}, len({*training.tags["index"]}), held_out.inputs["x"].tolist()) == (
        {0},
        20,
        [1] * 20,
    )
