"""Folders of images with classes or metadata, and folders that a stored run must go on reading as it did."""

import json

import numpy as np
import pytest

from raytrain_app.errors import JobError
from tests.data.formats.reading import CLASSIFY, DIFFUSE, read_all, warning_with
from tests.support.datasets import write_parquet
from tests.support.images import photo, unit_range, write_files


def folder_of(tmp_path, *names, **others):
    """The nth name gets the nth photograph."""
    return write_files(tmp_path / "set", {name: photo(seed) for seed, name in enumerate(names)} | others)


def assert_has_photos(values, seeds):
    np.testing.assert_array_equal(values, [unit_range(photo(seed)) for seed in seeds])


@pytest.mark.parametrize("prefix", ["", "images/"])
def test_subfolders_are_classes(tmp_path, prefix):
    names = ["ant/a.png", "car/deep/a.png", "train/a.png", "x/a.png", "x/b.png", "zebra.png"]
    folder = folder_of(tmp_path, *(prefix + name for name in names[: 5 if prefix else 6]))
    reading = read_all(tmp_path, folder, task=CLASSIFY)
    assert_has_photos(reading.inputs["x"], range(5))
    assert reading.inputs["target"].tolist() == [0, 1, 2, 3, 3]
    assert reading.class_names == {"target": ["ant", "car", "train", "x"]}
    assert reading.warnings == ([] if prefix else [warning_with(reading, "outside the class folders")])


def test_folders_with_numbers_for_names_go_by_their_values(tmp_path):
    reading = read_all(tmp_path, folder_of(tmp_path, "10/a.png", "2/a.png"), task=CLASSIFY)
    assert reading.class_names == {"target": ["2", "10"]}
    assert reading.inputs["target"].tolist() == [1, 0]


@pytest.mark.parametrize("subfolders", [("train", "val"), ("", "")])
def test_a_validation_folder_that_lacks_classes_has_the_training_ids(tmp_path, subfolders):
    folder = folder_of(tmp_path, "train/ant/a.png", "train/bee/a.png", "train/cat/a.png", "val/cat/a.png")
    held_out = {"path": folder / subfolders[1], "name": "val", "split": "validation"}
    reading = read_all(tmp_path, held_out, folder / subfolders[0], task=CLASSIFY)
    assert reading.inputs["target"].tolist() == [0, 1, 2]
    assert reading.held_out["target"].tolist() == [2]
    assert_has_photos(reading.held_out["x"], [3])
    assert reading.warnings == []


def test_diffusion_is_conditioned_on_classes_only_on_request(tmp_path):
    folder = folder_of(tmp_path, "cat/a.png", "dog/a.png")
    assert list(read_all(tmp_path, folder, task=DIFFUSE).inputs) == ["target"]
    reading = read_all(tmp_path, {"path": folder, "columns": {"x": "label"}}, task=DIFFUSE)
    assert reading.inputs["x"].tolist() == [0, 1]
    assert reading.class_names == {"x": ["cat", "dog"]}
    assert reading.warnings == []


def test_images_and_masks_are_not_two_classes(tmp_path):
    folder = folder_of(tmp_path, "images/a.png", "masks/a.png")
    with pytest.raises(JobError, match=r"as in \{x: images, target: masks\}"):
        read_all(tmp_path, folder, task=CLASSIFY)
    reading = read_all(tmp_path, {"path": folder, "columns": {"x": "images", "target": "masks"}})
    assert_has_photos([*reading.inputs["x"], *reading.inputs["target"]], [0, 1])


def test_classes_under_a_regression_loss_name_the_key(tmp_path):
    with pytest.raises(JobError, match=r"If the subfolders are classes, set task\.loss to cross_entropy"):
        read_all(tmp_path, folder_of(tmp_path, "cat/a.png", "dog/a.png"))


METADATA = {
    "metadata.csv": b"file_name,label\nb.png,dog\nmore\\a.png,cat\n",
    "metadata.jsonl": b'{"file_name": "b.png", "label": "dog"}\n{"file_name": "more/a.png", "label": "cat"}',
}


@pytest.mark.parametrize("name", METADATA)
def test_metadata_lists_the_images_and_their_labels(tmp_path, name):
    folder = folder_of(tmp_path, "more/a.png", "b.png", "c.png", **{name: METADATA[name]})
    reading = read_all(tmp_path, folder, task=CLASSIFY)
    assert_has_photos(reading.inputs["x"], [1, 0])
    assert reading.inputs["target"].tolist() == [1, 0]
    assert reading.warnings == [warning_with(reading, "does not list are left out: 1 file (c.png)")]
    write_files(folder, {"b.png": photo(7)})
    assert_has_photos(read_all(tmp_path, folder, task=CLASSIFY).inputs["x"], [7, 0])


def test_a_table_of_paths_beside_the_images(tmp_path):
    folder = folder_of(tmp_path, "p/a.png", "p/b.png", **{"ages.csv": b"photo,age\np/b.png,31\np/a.png,7\n"})
    reading = read_all(tmp_path, {"path": folder, "columns": {"x": "photo", "target": "age"}})
    assert_has_photos(reading.inputs["x"], [1, 0])
    assert reading.inputs["target"].tolist() == [31, 7]
    assert reading.warnings == []


@pytest.mark.parametrize(
    "extra",
    [
        {"all/cat/a.txt": b"a cat", "all/dog/a.txt": b"a dog"},
        {"metadata.csv": b"file_name,x\nall/dog/a.png,1\n"},
        {"metadata.jsonl": b'{"file_name": "all/dog/a.png", "text": "a dog"}'},
        {"all/cat/a.csv": b"target\n1\n", "all/dog/a.csv": b"target\n1\n", "images.tar": b""},
    ],
)
def test_images_that_were_enough_for_the_task_are_read_as_before(tmp_path, extra):
    reading = read_all(tmp_path, folder_of(tmp_path, "all/cat/a.png", "all/dog/a.png", **extra), task=DIFFUSE)
    assert list(reading.inputs) == ["target"]
    assert_has_photos(reading.inputs["target"], [0, 1])
    assert warning_with(reading, "The images are read, and not")


@pytest.mark.parametrize("name", ["t.parquet", "t.json"])
def test_a_csv_file_beside_other_tables_is_still_passed_over(tmp_path, name):
    folder = write_files(tmp_path / "set", {"t.csv": b"x,target\n7,7\n", "t.json": b'[{"x": 1, "target": 2}]'})
    if name == "t.parquet":
        write_parquet(folder / name, {"x": [1], "target": [2]})
    reading = read_all(tmp_path, folder)
    assert reading.inputs["target"].tolist() == [2]
    assert warning_with(reading, "t.csv")


def test_a_folder_of_csv_files_gives_each_source_its_split(tmp_path):
    files = {"train.csv": b"x,target\n1,1\n", "test.csv": b"x,target\n2,2\n", "sample.csv": b"id\n3\n"}
    folder = write_files(tmp_path / "set", files | {"about.json": json.dumps({"title": "numbers"}).encode()})
    reading = read_all(tmp_path, folder, {"path": folder, "name": "val", "split": "validation"})
    assert (reading.inputs["x"].tolist(), reading.held_out["x"].tolist()) == ([1], [2])
    assert all("sample.csv" in warning for warning in reading.warnings)
