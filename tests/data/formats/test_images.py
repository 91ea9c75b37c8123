"""Folders of images as sources."""

import numpy as np
import pytest
from PIL import Image

from raytrain_app.errors import JobError
from tests.data.support import read_table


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
    with pytest.raises(JobError, match=r"row 3 \(3\.png\): target has 7 values"):
        read_table(root)
