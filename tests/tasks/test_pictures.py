"""`predict` and a user's model see pictures in the layout and range of training."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from raytrain_app.config import live
from raytrain_app.config.jobfile import read_job
from raytrain_app.errors import JobError
from raytrain_app.integrations.image_classifiers import save_processor
from raytrain_app.job.resolver import resolve
from raytrain_app.tasks.checks import as_batch
from raytrain_app.tasks.pictures import as_pictures, rescaling_notes
from tests.data.formats.sources import source_job
from tests.data.support import validation_samples
from tests.support.images import encode, photo, unit_range, write_files

PHOTO = photo()
pytestmark = pytest.mark.filterwarnings("error:x ")


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    write_files(folder / "set", {"x/a.png": PHOTO, "target/a.png": PHOTO})
    job = read_job(source_job(folder, folder / "set", "supervised"))
    resolve(job)
    # The second reading comes from the cache.
    return resolve(job).mixture.spec


def given_to_model(x, spec):
    return as_batch(x, name="x", data=spec, device=torch.device("cpu")).tensor.numpy()


def turned(image):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode(image.transpose(Image.Transpose.ROTATE_90), exif=exif)


@pytest.mark.parametrize(
    "x",
    [
        PHOTO,
        [PHOTO.convert("RGBA")],
        {"bytes": turned(PHOTO), "path": None},
        np.asarray(PHOTO),
        torch.tensor(np.array(PHOTO)).permute(2, 0, 1)[None],
        unit_range(PHOTO),
    ],
    ids=["image", "list", "bytes", "Pillow's array", "uint8 tensor", "floats"],
)
def test_predict_gives_the_model_what_training_did(spec, x):
    np.testing.assert_array_equal(given_to_model(x, spec), [unit_range(PHOTO)])


def test_predict_names_pictures_that_do_not_fit(spec):
    pixels = np.asarray(PHOTO, np.float32).transpose(2, 0, 1)
    with pytest.warns(UserWarning, match="from 0 to 255"):
        given_to_model(pixels, spec)
    with pytest.warns(UserWarning, match="from 0 to 1,"):
        given_to_model(pixels / 255, spec)
    given_to_model(np.abs(unit_range(PHOTO)), spec)
    with pytest.raises(JobError, match="is 3 x 2 pixels, and the model was trained on 8 x 6"):
        given_to_model(photo(size=(3, 2)), spec)
    with pytest.raises(JobError, match="not a readable image"):
        given_to_model(b"junk", spec)


@pytest.mark.parametrize("x", ["cat.jpg", ["cat.jpg"], Path("cat.jpg")])
def test_predict_says_how_to_pass_a_file(x):
    with pytest.raises(JobError, match=r"Pass PIL\.Image\.open\(path\)"):
        as_pictures(x, "x", (3, 6, 8))


def test_a_model_that_trained_on_arrays_gets_them_unscaled(tmp_path):
    pixels = np.asarray(PHOTO).transpose(2, 0, 1)
    with live.registered({"live:mine": [(pixels.astype(np.float32), 1.0)] * 4}):
        spec = resolve(read_job(source_job(tmp_path, "live:mine", "supervised"))).mixture.spec
    np.testing.assert_array_equal(given_to_model(pixels, spec), [pixels])


@pytest.mark.parametrize(
    ("model", "is_named"),
    [
        (lambda x: x.flatten(1).float() / 255, True),
        (lambda x: x.permute(0, 3, 1, 2) * (1 / 127.5) - 1, True),
        (lambda x: (x + 1) * 127.5 / 255, False),
        (lambda x: x / 2, False),
    ],
)
def test_a_model_that_expects_bytes_is_named(model, is_named):
    pictures = torch.tensor(unit_range(PHOTO))[None]
    assert bool(rescaling_notes(lambda: model(pictures.clone()), pictures)) == is_named


@pytest.mark.parametrize("resize", ["crop", "pad", "squeeze"])
@pytest.mark.parametrize("task", ["supervised", "diffusion"])
def test_predict_resizes_a_picture_as_validation_does(tmp_path, task, resize):
    files = [encode(photo(size=size), "JPEG") for size in [(301, 190), (7, 12), (9, 400)]]
    data = {"data.image_size": [10, 14], "data.resize": resize, "data.augment.crop": 0.5}
    sources = [{"path": "live:mine", "name": split, "split": split} for split in ("train", "validation")]
    with live.registered({"live:mine": [(file, file) for file in files]}):
        resolved = resolve(read_job(source_job(tmp_path, "", task), data | {"data.sources": sources}))
    spec = resolved.mixture.spec
    expected = validation_samples(resolved).inputs["x"]
    images = [Image.open(io.BytesIO(file)) for file in files]
    arrays = [np.array(image) for image in images]
    for x in (files, images, arrays, [torch.tensor(array).permute(2, 0, 1) for array in arrays]):
        np.testing.assert_array_equal(given_to_model(x, spec), expected)
    np.testing.assert_array_equal(given_to_model(np.stack([arrays[1]] * 2), spec), expected[[1, 1]])
    with pytest.raises(JobError, match="not that of a grey or RGB picture"):
        given_to_model(np.zeros((5, 6, 4), np.uint8), spec)


@pytest.mark.slow
@pytest.mark.parametrize(("resize", "size"), [("crop", (16, 16)), ("pad", (14, 19)), ("squeeze", (14, 19))])
def test_the_exported_processor_resizes_as_predict_does(tmp_path, resize, size):
    from transformers import AutoImageProcessor

    save_processor(tmp_path, shape=(3, *size), resize=resize, mean=[0.5], std=[0.5])
    processor = AutoImageProcessor.from_pretrained(tmp_path)
    for width, height in np.random.default_rng(0).integers(25, 100, (30, 2)).tolist():
        image = photo(size=(width, height))
        processed = processor(image, return_tensors="np")["pixel_values"][0]
        np.testing.assert_allclose(processed, as_pictures(image, "x", (3, *size), resize), atol=1e-6)
