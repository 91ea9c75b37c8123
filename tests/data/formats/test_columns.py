"""A source's `columns` does the same in every format, and Hugging Face's datasets are read with their features."""

import json

import datasets
import numpy as np
import pandas as pd
import pytest

from raytrain_app.errors import JobError
from tests.data.formats.reading import CLASSIFY, DIFFUSE, read_all, warning_with
from tests.support.datasets import write_parquet
from tests.support.images import photo, unit_range

TABLE = {"a": [1.5, 2.5, 3.5], "b": [[1, 2], [3, 4], [5, 6]], "x": [9, 9, 9], "text": ["dog", "cat", "dog"]}
RECORDS = [dict(zip(TABLE, values, strict=True)) for values in zip(*TABLE.values(), strict=True)]
COLUMNS = {"x": ["b", "a"], "target": "text"}

WRITERS = {
    "t.parquet": lambda path: write_parquet(path, TABLE),
    "categorical.parquet": lambda path: pd.DataFrame(TABLE).astype({"text": "category"}).to_parquet(path),
    "t.jsonl": lambda path: path.write_text("\n".join(map(json.dumps, RECORDS))),
    "t.npz": lambda path: np.savez(path, **TABLE),
    "t.csv": lambda path: pd.DataFrame(TABLE).to_csv(path),
    "saved": lambda path: datasets.Dataset.from_dict(TABLE).save_to_disk(path, num_shards=2),
}


def assert_is_mapped(reading):
    assert reading.inputs["x"].tolist() == [[1, 2, 1.5], [3, 4, 2.5], [5, 6, 3.5]]
    assert reading.inputs["target"].tolist() == [1, 0, 1]
    assert reading.inputs["target"].dtype == "int64"
    assert reading.class_names == {"target": ["cat", "dog"]}
    assert reading.warnings == []


@pytest.mark.parametrize("name", WRITERS)
def test_columns_are_joined_and_labels_numbered(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert_is_mapped(read_all(tmp_path, {"path": tmp_path / name, "columns": COLUMNS}, task=CLASSIFY))
    # The cache must not give the rows of other columns.
    other = read_all(tmp_path, {"path": tmp_path / name, "columns": COLUMNS | {"x": "b"}}, task=CLASSIFY)
    assert other.inputs["x"].tolist() == TABLE["b"]


@pytest.mark.parametrize("build", [lambda: RECORDS, lambda: datasets.Dataset.from_dict(TABLE).with_format("torch")])
def test_a_python_dataset_takes_columns_too(tmp_path, build):
    source = {"path": "live:rows", "columns": COLUMNS}
    assert_is_mapped(read_all(tmp_path, source, task=CLASSIFY, datasets={"live:rows": build()}))


def test_a_star_is_every_column_without_another_use(tmp_path):
    path = write_parquet(tmp_path / "t.parquet", {"f10": [1], "target": [2], "f2": [3], "embodiment": ["arm"]})
    assert read_all(tmp_path, {"path": path, "columns": {"x": "*"}}).inputs["x"].tolist() == [[3, 1]]


def test_a_column_that_is_taken_is_not_also_read_under_its_own_name(tmp_path):
    path = write_parquet(tmp_path / "t.parquet", {"x": [[1.0, 0.0]]})
    assert list(read_all(tmp_path, {"path": path, "columns": {"target": "x"}}, task=DIFFUSE).inputs) == ["target"]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({}, r"no column target. Add it, or name one of these in this source's `columns`"),
        ({"a": "x"}, "has the key a, which the task does not read"),
        ({"target": "text"}, "such as 'dog', and must hold numbers.* set task.loss to cross_entropy"),
        ({"x": ["a", "text"], "target": "a"}, "row 0: text is 'dog', which is not a number"),
        ({"x": "c*", "target": "a"}, r"no column c\*"),
    ],
)
def test_columns_that_cannot_work_are_refused(tmp_path, columns, message):
    with pytest.raises(JobError, match=message):
        read_all(tmp_path, {"path": write_parquet(tmp_path / "t.parquet", TABLE), "columns": columns})


def hub_pictures():
    """The names are not in sorted order, and the held-out rows number them in another."""

    def split(rows, names):
        features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=names))
        labels = [names.index(("dog", "cat")[row % 2]) for row in rows]
        return datasets.Dataset.from_dict({"image": [photo(row) for row in rows], "label": labels}, features)

    return datasets.DatasetDict(train=split(range(5), ["dog", "cat"]), test=split([5, 6], ["cat", "dog"]))


@pytest.mark.parametrize("form", ["object", "saved", "parquet"])
def test_the_splits_of_a_hugging_face_dataset_share_its_class_ids(tmp_path, monkeypatch, form):
    monkeypatch.setattr("raytrain_app.data.formats.files.READ_TASK_BYTES", 1)
    dataset = hub_pictures()
    paths = {"object": ["live:set"] * 2, "saved": [tmp_path / "set"] * 2}.get(form)
    if form == "saved":
        with monkeypatch.context() as patch:
            patch.setattr(datasets.config, "DEFAULT_MAX_BATCH_SIZE", 2)
            dataset.save_to_disk(tmp_path / "set")
        # This leaves further Arrow files in the folder.
        datasets.load_from_disk(tmp_path / "set").map(lambda row: {"label": 0})
    elif form == "parquet":
        paths = [tmp_path / f"{name}.parquet" for name in dataset]
        for part, path in zip(dataset.values(), paths, strict=True):
            part.to_parquet(path)
    sources = [{"path": paths[1], "name": "val", "split": "validation"}, {"path": paths[0]}]
    reading = read_all(tmp_path, *sources, task=CLASSIFY, datasets={"live:set": dataset})
    assert reading.class_names == {"target": ["dog", "cat"]}
    np.testing.assert_array_equal(reading.inputs["x"], [unit_range(photo(row)) for row in range(5)])
    assert reading.inputs["target"].tolist() == [0, 1, 0, 1, 0]
    assert reading.held_out["target"].tolist() == [1, 0]
    assert reading.warnings == []


def test_files_that_disagree_on_the_names_are_named(tmp_path):
    for number, part in enumerate(hub_pictures().values()):
        part.to_parquet(tmp_path / f"set/{number}.parquet")
    assert warning_with(read_all(tmp_path, tmp_path / "set", task=CLASSIFY), "give the ids in target different names")


def test_splits_that_are_pooled_are_named(tmp_path):
    part = datasets.Dataset.from_dict({"x": [1], "target": [2]})
    datasets.DatasetDict(train=part, extra=part).save_to_disk(tmp_path / "set")
    assert warning_with(read_all(tmp_path, tmp_path / "set"), "extra/data-*, train/data-* are used alike")


def test_a_saved_dataset_beside_parquet_is_still_passed_over(tmp_path):
    datasets.Dataset.from_dict({"x": [1], "target": [2]}).save_to_disk(tmp_path / "set")
    write_parquet(tmp_path / "set/t.parquet", {"x": [3], "target": [4]})
    assert read_all(tmp_path, tmp_path / "set").inputs["target"].tolist() == [4]


def test_a_saved_dataset_that_is_cut_short_or_incomplete_is_refused(tmp_path):
    WRITERS["saved"](tmp_path / "set")
    file = max((tmp_path / "set").glob("*.arrow"))
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(JobError, match="cannot be read as an Arrow stream"):
        read_all(tmp_path, {"path": tmp_path / "set", "columns": COLUMNS}, task=CLASSIFY)
    file.unlink()
    with pytest.raises(JobError, match=r"is missing, and state\.json lists it"):
        read_all(tmp_path, {"path": tmp_path / "set", "columns": COLUMNS}, task=CLASSIFY)
