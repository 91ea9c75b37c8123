"""Folders of images as sources."""

import numpy as np
import pytest
from PIL import Image

from raytrain_app.errors import JobError
from tests.data.formats.sources import assert_warns_once, read
from tests.data.support import read_table
from tests.support.images import encode, photo, unit_range, write_files


def save_images(folder, names, size=(6, 4), mode="RGB"):
    """Saves plain grey images. The brightness of each is 50 times the digit that its name starts with."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        brightness = 50 * int(name[0])
        Image.new("L", size, brightness).convert(mode).save(folder / name)


def test_paired_images(tmp_path):
    root = tmp_path / "set"
    save_images(root / "x", ["2.png", "1.bmp", "0.png"], mode="L")
    save_images(root / "target", ["0.png", "1.png", "2.tif"], mode="RGBA")
    (root / "metadata.jsonl").write_text("{}")
    batch, spec = read_table(root)
    assert spec.columns["x"].shape == (1, 4, 6)
    assert spec.columns["target"].shape == (3, 4, 6)
    for name in ("x", "target"):
        np.testing.assert_allclose(batch.inputs[name][:, 0, 0, 0], np.array([0, 50, 100]) / 127.5 - 1, rtol=1e-6)

    _, unconditional_spec = read_table(root / "target", {"task.use": "diffusion"})
    assert list(unconditional_spec.columns) == ["target"]

    save_images(root / "x", ["3.png"], mode="L")
    with pytest.raises(JobError, match=r"3\.png has no partner in .*target"):
        read_table(root)

    save_images(root / "target", ["3.png"], size=(7, 4))
    with pytest.raises(JobError, match=r"row 3: target \(3\.png\) is 7 x 4 pixels"):
        read_table(root)


def photos(*names):
    return {name: photo(seed) for seed, name in enumerate(names)}


@pytest.mark.parametrize("on_value", [1, 255])
def test_a_grey_mask_covers_every_channel(tmp_path, on_value):
    counts = np.arange(48).reshape(6, 8) % 3 == 0
    mask = Image.fromarray((counts * on_value).astype(np.uint8))
    folder = write_files(tmp_path / "set", photos("x/a.png", "target/a.png") | {"loss_mask/a.png": mask})
    batch, _ = read_table(folder)
    np.testing.assert_array_equal(batch.masks["target"], [[counts] * 3])


def test_less_common_formats_are_read(tmp_path):
    files = photos("a.PNG", "b.gif", "c.avif", "d.ppm") | {"e.jfif": encode(photo(), "JPEG")}
    folder = write_files(tmp_path / "set", files | dict.fromkeys(["README.txt", ".DS_Store", "Thumbs.db"], b""))
    reading = read(tmp_path, folder)
    expected = [unit_range(Image.open(folder / name).convert("RGB")) for name in files]
    np.testing.assert_array_equal(reading.arrays["target"], expected)
    assert reading.warnings == []
    assert "began without 4 files" in reading.corrections[0]


@pytest.mark.parametrize(
    ("extra_files", "expected"),
    [
        ({"target/preview.gif": photo(size=(3, 3))}, "(preview.gif) are left out"),
        ({"target/c.HEIC": b""}, "cannot read 1 file (c.HEIC)"),
        ({"metadata.jsonl": b"{}"}, "not 1 file (metadata.jsonl)"),
        ({"target/a.txt": b"a cat", "labels.csv": b""}, "not 2 files (labels.csv, a.txt)"),
        ({"target/a.json": b"{}", "target/b.json": b"{}"}, "not 2 files (a.json, b.json)"),
        ({"t.parquet": b""}, "not 1 file (t.parquet)"),
        (photos("mask/a.png"), "the subfolder mask"),
        (photos("c.png"), "the top folder"),
    ],
)
def test_files_that_are_passed_over_are_named_even_if_the_rows_are_cached(tmp_path, extra_files, expected):
    folder = write_files(tmp_path / "set", photos("target/a.png", "target/b.png"))
    before = read(tmp_path, folder)
    assert before.warnings + before.corrections == []
    after = read(tmp_path, write_files(folder, extra_files))
    assert_warns_once(after, expected)
    np.testing.assert_array_equal(after.arrays["target"], before.arrays["target"])


def test_class_folders_are_pooled_in_silence_only_by_a_glob(tmp_path):
    folder = write_files(tmp_path / "set", photos("all/cat/a.png", "all/dog/a.png"))
    assert_warns_once(read(tmp_path, folder), "folders cat, dog are used alike")
    assert_warns_once(read(tmp_path, folder / "all"), "give this source `columns: {x: label}`")
    pooled = read(tmp_path, folder / "all/**/*")
    assert len(pooled.arrays["target"]) == 2
    assert pooled.warnings == []


def test_a_file_beside_an_image_is_its_annotation_unless_it_has_the_columns(tmp_path):
    folder = write_files(tmp_path / "set", photos("a.png") | {"a.json": b'{"caption": "a cat"}'})
    assert read(tmp_path, folder).arrays["target"].shape == (1, 3, 6, 8)
    reading = read(tmp_path, write_files(folder, {"a.json": b'{"target": [1, 2]}'}))
    assert reading.arrays["target"].tolist() == [[1, 2]]
    assert_warns_once(reading, "not the images in 1 file (a.png)")
