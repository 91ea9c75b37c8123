"""`raytrain inspect` prints an entry with `columns` for each format, and a job reads the right values through it."""

import datasets
import pytest
import yaml

from tests.data.formats.reading import CLASSIFY, REGRESS, read_all
from tests.inspection.test_inspect import run_inspect
from tests.inspection.test_inspect_tables import ENTRY_HEADING, assert_lists
from tests.support.images import encode, photo, write_files
from tests.support.shards import write_shard


def saved(path):
    features = datasets.Features(img=datasets.Image(), breed=datasets.ClassLabel(names=["dog", "cat"]))
    datasets.Dataset.from_dict({"img": [photo(0), photo(1)], "breed": [1, 0]}, features).save_to_disk(path)
    return path


def shard(path):
    members = {"a.png": encode(photo()), "a.cls": "1", "b.png": encode(photo()), "b.cls": "0"}
    return write_shard(path / "s.tar", members)


CLASSIFIED = {
    "csv": (
        lambda path: write_files(path, {"t.csv": b"id;a;b;species\n1;1,5;2;dog\n2;2,5;3;cat\n"}),
        {"x": ["a", "b"], "target": "species"},
    ),
    "class folders": (
        lambda path: write_files(path, {"10/a.png": photo(), "2/a.png": photo()}),
        {"x": "image", "target": "label"},
    ),
    "metadata": (
        lambda path: write_files(
            path, {"a.png": photo(), "b.png": photo(), "metadata.csv": b"file_name,label\na.png,dog\nb.png,cat"}
        ),
        {"x": "file_name", "target": "label"},
    ),
    "shard": (shard, {"x": "image", "target": "cls"}),
    "saved": (saved, {"x": "img", "target": "breed"}),
}


def description_and_entries(path):
    description, _, entries = run_inspect(path).partition(ENTRY_HEADING)
    assert "warning" not in description
    return description, yaml.safe_load(entries)


@pytest.mark.parametrize("kind", CLASSIFIED)
def test_the_entry_of_a_classifiers_data(tmp_path, kind):
    write, columns = CLASSIFIED[kind]
    description, (entry,) = description_and_entries(write(tmp_path / "set"))
    assert "task.use: supervised. Set task.loss to cross_entropy." in description
    assert entry["columns"] == columns
    assert read_all(tmp_path, entry, task=CLASSIFY).inputs["target"].tolist() == [1, 0]


def test_a_last_column_of_remarks_is_not_the_target(tmp_path):
    rows = [f"{number},{'ab'[number % 2]},remark {number}" for number in range(6)]
    path = write_files(tmp_path, {"t.csv": "\n".join(["size,kind,note", *rows]).encode()}) / "t.csv"
    assert description_and_entries(path)[1][0]["columns"] == {"x": ["size"], "target": "kind"}


def test_the_last_of_many_columns_is_the_target(tmp_path):
    header = ",".join(f"f{number}" for number in range(30))
    path = write_files(tmp_path, {"t.csv": f"{header},price\n{header.replace('f', '')},2.5\n".encode()}) / "t.csv"
    description, (entry,) = description_and_entries(path)
    assert "are a guess" in description
    assert entry["columns"] == {"x": "*", "target": "price"}
    assert read_all(tmp_path, entry, task=REGRESS).inputs["x"].tolist() == [list(range(30))]


@pytest.mark.parametrize(
    ("files", "columns"),
    [
        ({"a.txt": b"a cat"}, {"target": "image"}),
        ({"metadata.jsonl": b'{"file_name": "a.png", "caption": "a cat"}'}, {"target": "file_name", "text": "caption"}),
    ],
)
def test_captions_call_for_a_pipeline(tmp_path, files, columns):
    description, (entry,) = description_and_entries(write_files(tmp_path / "set", files | {"a.png": photo()}))
    assert "task.use: diffusion. The captions need a Stable Diffusion pipeline" in description
    assert entry["columns"] == columns


def test_every_bad_cell_sample_and_caption_is_listed(tmp_path):
    rows = [f"{number},{number},cat" for number in range(40)]
    rows[20] = "1,2,"
    rows[30] = "1,3,"
    path = write_files(tmp_path, {"t.csv": "\n".join(["a,b,label", *rows]).encode()}) / "t.csv"
    assert_lists(path, "row 20 (line 22)", "row 30 (line 32)", "cat (38)")
    members = {"a.png": encode(photo()), "a.cls": "1", "b.png": encode(photo()), "c.cls": "0"}
    assert_lists(write_shard(tmp_path / "s.tar", members), "(b): it has no member for cls", "(c): it has no member")
    files = {"a.png": photo(), "a.txt": b"", "b.png": photo(), "c.png": photo()}
    assert_lists(write_files(tmp_path / "set", files), "b.png has no caption", "c.png has no caption")
