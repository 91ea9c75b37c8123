"""WebDataset shards: their members, their names in braces, and damage."""

import pickle

import numpy as np
import pytest

from raytrain_app.data.formats.webdataset import count_samples, scanned_row_readers
from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location
from tests.data.formats.reading import CLASSIFY, DIFFUSE, read_all
from tests.support.images import encode, photo, unit_range, write_files
from tests.support.shards import write_shard


def pictures(rows):
    members = {}
    for row in rows:
        members[f"part.1/{row}.{'PNG' if row % 2 else 'bmp'}"] = encode(photo(row), "PNG" if row % 2 else "BMP")
        members[f"part.1/._{row}.png"] = b"a resource fork"
        members[f"part.1/{row}.cls"] = f"{row % 3}\n"
    return members


def vectors(rows):
    return {name: value for row in rows for name, value in vector(row).items()}


def vector(row):
    return {f"{row}.x.npy": np.full(2, row, np.float32), f"{row}.json": {"target": row / 2, "other": [row]}}


@pytest.mark.parametrize("pattern", ["", "*.tar*", "s-{008..009}.tar*", "{s-008.tar,s-009.tar.gz}"])
def test_pictures_and_classes_need_no_columns(tmp_path, pattern):
    write_shard(tmp_path / "set/s-008.tar", pictures(range(3)))
    write_shard(tmp_path / "set/s-009.tar.gz", pictures(range(3, 7)))
    reading = read_all(tmp_path, tmp_path / "set" / pattern, task=CLASSIFY)
    np.testing.assert_array_equal(reading.inputs["x"], [unit_range(photo(row)) for row in range(7)])
    assert reading.inputs["target"].tolist() == [row % 3 for row in range(7)]
    assert reading.warnings == []
    assert reading.resolved.mixture.spec.sources == ["set"]


def test_a_range_takes_only_its_shards_and_needs_them_all(tmp_path):
    for number in range(8, 12):
        write_shard(tmp_path / f"s-{number}.tar", vectors([number]))
    assert sorted(read_all(tmp_path, tmp_path / "s-{9..10}.tar").inputs["target"].tolist()) == [4.5, 5]
    with pytest.raises(JobError, match=r"s-12\.tar does not exist, and the braces name it"):
        read_all(tmp_path, tmp_path / "s-{9..12}.tar")


def test_a_large_shard_is_cut_between_samples(tmp_path, monkeypatch):
    monkeypatch.setattr("raytrain_app.data.formats.webdataset.WHOLE_SHARD_BYTES", 20_000)
    shard = write_shard(tmp_path / "s.tar", vectors(range(50)))
    reading = read_all(tmp_path, shard)
    assert reading.inputs["x"].tolist() == [[row, row] for row in range(50)]
    assert reading.inputs["target"].tolist() == [row / 2 for row in range(50)]
    assert count_samples(Location.of(shard)) == 50


def test_columns_name_members_by_extension_and_join_json_keys(tmp_path):
    shard = write_shard(tmp_path / "s.tar", vectors(range(3)))
    columns = {"x": ["json.other", "json.target"], "target": "x.npy"}
    reading = read_all(tmp_path, {"path": shard, "columns": columns})
    assert reading.inputs["x"].tolist() == [[0, 0], [1, 0.5], [2, 1]]
    assert reading.inputs["target"].tolist() == [[0, 0], [1, 1], [2, 2]]


def test_text_members_for_a_language_model(tmp_path):
    shard = write_shard(tmp_path / "s.tar", {"a.txt": "ab", "b.txt": "cd"})
    reading = read_all(tmp_path, {"path": shard, "columns": {"text": "txt"}}, task={"use": "causal_lm"})
    assert [bytes(row[:2]) for row in reading.inputs["input_ids"].tolist()] == [b"ab", b"cd"]


def test_a_preview_beside_shards_is_not_the_dataset(tmp_path):
    write_shard(tmp_path / "set/s.tar", pictures(range(3)))
    folder = write_files(tmp_path / "set", {"preview.png": photo(9)})
    assert len(read_all(tmp_path, folder, task=DIFFUSE).inputs["target"]) == 3


class Trap:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


@pytest.mark.parametrize(("extension", "message"), [("pkl", "is a pickle"), ("npy", "cannot be decoded")])
def test_nothing_is_unpickled(tmp_path, extension, message):
    trap = Trap(tmp_path / "opened")
    content = pickle.dumps(trap) if extension == "pkl" else np.array([trap], object)
    shard = write_shard(tmp_path / "s.tar", vector(0) | {f"0.extra.{extension}": content})
    assert read_all(tmp_path, shard).inputs["x"].tolist() == [[0, 0]]
    with pytest.raises(JobError, match=message):
        read_all(tmp_path, {"path": shard, "columns": {"x": "extra"}})
    assert not trap.file.exists()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (vectors(range(20)) | {"20.json": {"target": 1}}, r"row 20 \(20\): it has no member for x"),
        (vectors(range(20)) | vector(20) | {"20.json": b"{"}, r"row 20 \(20\): its member json cannot be decoded"),
        (dict(sorted(vectors(range(3)).items(), key=lambda item: item[0][2:])), "tar --sort=name"),
    ],
)
def test_an_incomplete_sample_is_named(tmp_path, members, message):
    with pytest.raises(JobError, match=message):
        read_all(tmp_path, write_shard(tmp_path / "s.tar", members))


@pytest.mark.parametrize("damage", ["cut at a header", "cut in a header", "cut in the data", "changed header"])
def test_a_damaged_shard_never_passes_for_a_shorter_one(tmp_path, damage):
    shard = write_shard(tmp_path / "s.tar", vectors(range(30)))
    data = shard.read_bytes()
    header = data.index(b"20.x.npy")
    lengths = {"cut at a header": header, "cut in a header": header + 100, "cut in the data": header + 520}
    shard.write_bytes(data[: lengths[damage]] if damage in lengths else data.replace(b"20.x.npy", b"20.y.npy"))
    with pytest.raises(JobError, match="cut short or not a tar file"):
        read_all(tmp_path, shard)
    readers = []
    with pytest.raises(JobError):
        readers.extend(scanned_row_readers(Location.of(shard), 10_000))
    assert readers[-1].rows.stop in (19, 20)


def test_shards_that_were_joined_are_all_read(tmp_path):
    parts = [write_shard(tmp_path / f"{row}.tar", vector(row)).read_bytes() for row in (1, 2)]
    (tmp_path / "both.tar").write_bytes(b"".join(parts))
    assert read_all(tmp_path, tmp_path / "both.tar").inputs["target"].tolist() == [0.5, 1]
