"""Weights that were trained on Pillow's own arrays keep getting them."""

import io
import json

import numpy as np
import pytest
from PIL import Image

from raytrain_app import load
from raytrain_app.commands.evaluation import evaluate
from raytrain_app.config import live
from raytrain_app.telemetry.console import Console
from tests.data.formats.sources import read, source_job
from tests.released.support import train_without_ray
from tests.support.images import photo, unit_range
from tests.support.jobs import exported


def train(tmp_path, dataset, steps, world_size=1):
    warnings = []
    job = source_job(tmp_path, "live:mine", "supervised", model_args={"width": 8, "depth": 1})
    overrides = {"train.steps": steps, "optim.schedule": "constant", "optim.warmup_steps": 0}
    with live.registered({"live:mine": dataset}):
        return train_without_ray(job, overrides, world_size, on_warning=warnings.append), "\n".join(warnings)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["RGB", "P"])
def test_a_released_run_keeps_its_layout(tmp_path, mode):
    images = [(photo(seed).convert(mode), float(seed)) for seed in range(20)]
    # The release read an image as this array.
    arrays = [(np.asarray(image), target) for image, target in images]
    reference, _ = train(tmp_path / "reference", arrays, steps=6)
    folder, _ = train(tmp_path, arrays, steps=2)
    record = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(record | {"format_version": 1}))

    _, warnings = train(tmp_path, images, steps=4)
    kept = f"trained on x as uint8 {list(arrays[0][0].shape)}"
    assert "Changed since this run began" in warnings
    assert kept in warnings
    # The run is now of the current format, and must still keep the layout.
    _, warnings = train(tmp_path, images, steps=6)
    assert kept in warnings
    for name, weights in exported(reference).items():
        assert weights.equal(exported(folder)[name])

    assert load(folder).predict(x=images[0][0]) == load(folder).predict(x=arrays[0][0])
    output = io.StringIO()
    with live.registered({"live:mine": images}):
        evaluate(str(folder), {}, weights=None, console=Console(output))
    assert kept in output.getvalue()


def own_loss(prediction, target):
    return (prediction - target).square()


@pytest.mark.parametrize("mode", ["L", "P", "1", "I"])
def test_masks_for_a_loss_of_the_users_own_are_stored_as_pillow_gives_them(tmp_path, mode):
    class_ids = np.random.default_rng(0).integers(0, 3, (4, 6, 8), np.uint8)
    masks = [Image.fromarray(ids > 0 if mode == "1" else ids).convert(mode) for ids in class_ids]
    settings = {"task": "supervised", "loss": f"{__name__}:own_loss"}
    reading = read(tmp_path, [(np.ones(2), mask) for mask in masks], **settings)
    released = read(tmp_path, [(np.ones(2), np.asarray(mask)) for mask in masks], **settings)
    assert reading.arrays["target"].dtype == released.arrays["target"].dtype
    assert reading.arrays["target"].shape == class_ids.shape
    assert reading.arrays["target"].tobytes() == released.arrays["target"].tobytes()
    assert reading.warnings + reading.corrections == []

    pictures = read(tmp_path, [(np.ones(2), photo().convert("L"))] * 4, **settings)
    np.testing.assert_array_equal(pictures.arrays["target"][0], unit_range(photo().convert("L")))


@pytest.mark.parametrize("blank_count", [0, 20])
def test_masks_may_have_high_ids_or_start_blank(tmp_path, blank_count):
    mask = np.full((32, 32), 149, np.uint8)
    mask[:9] = 70
    masks = [np.zeros_like(mask)] * blank_count + [mask] * 2
    dataset = [(np.ones(2), Image.fromarray(each)) for each in masks]
    reading = read(tmp_path, dataset, "supervised", loss=f"{__name__}:own_loss")
    np.testing.assert_array_equal(reading.arrays["target"], masks)
