"""Images stay encoded, and each read decodes, resizes and augments them. Pillow's own functions are the reference."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageEnhance, ImageFile, ImageOps

from raytrain_app.config import live
from raytrain_app.config.jobfile import read_job
from raytrain_app.config.schema import replace_keys
from raytrain_app.data.formats.dense import DenseConverter
from raytrain_app.data.plan import DataShard
from raytrain_app.data.prepare import run_in_process
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import JobResolver, resolve
from raytrain_app.utils.image_changes import Colour, change_colours
from tests.data.formats.sources import all_rows, source_job
from tests.data.support import training_samples, validation_samples
from tests.support.images import encode, photo, unit_range, write_files

AUGMENT = {"crop": 0.5, "flip": True, "colour": 0.3}
LEVEL = 2 / 255


def resolve_on(tmp_path, source, task=None, **data):
    """`source` is a folder or a Python dataset."""
    is_dataset = isinstance(source, list)
    job = source_job(tmp_path, "live:mine" if is_dataset else source)
    job["task"] = {"use": "supervised", **task} if task is not None else job["task"]
    overrides = {"data.validation": 0, "train.steps": 10} | {f"data.{key}": value for key, value in data.items()}
    with live.registered({"live:mine": source} if is_dataset else {}):
        return resolve(read_job(job, overrides))


def sideways(image, image_format, orientation=6):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return encode(image, image_format, exif=exif)


def test_the_cache_is_as_large_as_the_files_at_any_mix_of_sizes_and_modes(tmp_path):
    files = {
        f"{number:02}.jpg": encode(photo(number, (40 + number, 60 - number)).convert(mode), "JPEG")
        for number, mode in enumerate(["L", "RGB"] * 10)
    }
    files |= {f"turned{turn}.jpg": sideways(photo(turn, (50, 30)), "JPEG", turn) for turn in range(1, 9)}
    files |= {
        "turned.png": sideways(photo(size=(50, 30)), "PNG"),
        "palette.png": encode(photo(size=(9, 30)).quantize()),
    }
    resolved = resolve_on(tmp_path, write_files(tmp_path / "set", files), image_size=[12, 20], resize="squeeze")

    upright = [ImageOps.exif_transpose(Image.open(io.BytesIO(files[name]))) for name in sorted(files)]
    expected = [unit_range(image.convert("RGB").resize((20, 12), Image.Resampling.BILINEAR)) for image in upright]
    np.testing.assert_array_equal(all_rows(resolved).inputs["target"], expected)
    facts = resolved.mixture.sources[0].store.arrays["#image target"]
    assert facts[:, 1:3].tolist() == [[image.height, image.width] for image in upright]
    cache_bytes = sum(file.stat().st_size for file in (tmp_path / "runs/.cache").rglob("*") if file.is_file())
    assert cache_bytes < 1.2 * sum(map(len, files.values()))
    assert resolved.warnings == []


def test_a_datasets_unread_images_keep_their_files(tmp_path):
    data = encode(photo(size=(64, 64)).resize((256, 256)), "JPEG")
    reduced = Image.open(io.BytesIO(encode(photo(size=(512, 512)), "JPEG")))
    reduced.draft(None, (256, 256))
    images = [Image.open(io.BytesIO(data)) for _ in range(3)]
    resolved = resolve_on(tmp_path, images)
    assert resolved.mixture.sources[0].store.arrays["target[]"].nbytes < 3.1 * len(data)
    np.testing.assert_array_equal(all_rows(resolve_on(tmp_path, [reduced])).inputs["target"], [unit_range(reduced)])


def test_preparation_does_not_decode_every_photograph(tmp_path, monkeypatch):
    files = {f"{n}.{suffix}": photo(n) for n in range(50) for suffix in ("jpg", "a.png")}
    loads = []
    prepare = ImageFile.ImageFile.load_prepare
    monkeypatch.setattr(ImageFile.ImageFile, "load_prepare", lambda image: loads.append(prepare(image)))
    resolve_on(tmp_path, write_files(tmp_path / "set", files))
    assert 0 < len(loads) < 20


@pytest.mark.parametrize("size", [(48, 16), (16, 48), (8, 4), (256, 16)])
@pytest.mark.parametrize(("resize", "reference"), [(None, ImageOps.fit), ("pad", ImageOps.pad)])
def test_cropping_and_padding_keep_the_proportions(tmp_path, size, resize, reference):
    side = 16 if resize is None else 96
    image = photo(size=size)
    resolved = resolve_on(tmp_path, [image], image_size=side, resize=resize)
    expected = unit_range(reference(image, (side, side), Image.Resampling.BILINEAR))
    np.testing.assert_allclose(all_rows(resolved).inputs["target"][0], expected, atol=1.01 * LEVEL)


def test_mixed_sizes_name_the_key(tmp_path):
    folder = write_files(tmp_path / "set", {"a.png": photo(), "b.png": photo(), "c.png": photo(size=(3, 5))})
    with pytest.raises(JobError, match=r"row 2: target \(c.png\) is 3 x 5 pixels.* is 8 x 6. Set data.image_size"):
        resolve_on(tmp_path, folder)
    sources = [{"path": str(folder / "[ab].png"), "name": "one"}, {"path": str(folder / "c*"), "name": "two"}]
    with pytest.raises(JobError, match=r"8 x 6 pixels in one, and 3 x 5 in two. Set data.image_size"):
        resolve_on(tmp_path, folder, sources=sources)
    with pytest.raises(JobError, match=r"data.image_size.*\[height, width\]"):
        resolve_on(tmp_path, folder, image_size=[1, 2, 3])


def coordinates(width, height):
    """Returns a picture whose red is 4 times the column, and whose green is 4 times the row."""
    rows, columns = np.mgrid[:height, :width]
    return Image.fromarray(np.stack([4 * columns, 4 * rows, 0 * rows + 255], axis=-1).astype(np.uint8))


def positions_shown(pictures):
    """Returns the column and the row of the original that each pixel of `coordinates` shows."""
    return (pictures[:, 0] + 1) * 127.5 / 4, (pictures[:, 1] + 1) * 127.5 / 4


@pytest.mark.parametrize("resize", ["crop", "pad", "squeeze"])
@pytest.mark.parametrize("as_given", [Image.fromarray, np.asarray], ids=["images", "arrays"])
def test_ids_and_masks_move_with_their_picture(tmp_path, resize, as_given):
    rows, columns = np.mgrid[:40, :60].astype(np.uint8)
    # Only every third id exists, so a blend of two would show.
    item = {"x": coordinates(60, 40), "target": as_given(3 * columns), "loss_mask": as_given(np.uint8(rows < 20))}
    augment = {"crop": 0.5, "flip": True}
    resolved = resolve_on(
        tmp_path, [item] * 8, {"loss": "cross_entropy"}, image_size=24, resize=resize, augment=augment
    )
    batch = training_samples(resolved)
    shown_columns, shown_rows = positions_shown(batch.inputs["x"])
    is_picture = batch.inputs["x"][:, 2] == 1
    ids = batch.inputs["target"][is_picture]
    assert not (ids % 3).any()
    assert np.abs(ids / 3 - shown_columns[is_picture]).max() < 0.9

    counts = batch.masks["target"]
    assert counts[is_picture & (shown_rows < 18.9)].all()
    assert not counts[~is_picture | (shown_rows > 20.1)].any()
    np.testing.assert_array_equal(batch.tokens["target"], counts.sum(axis=(1, 2)))
    assert is_picture.mean() == pytest.approx(16 / 24 if resize == "pad" else 1)


def test_padding_is_not_counted(tmp_path):
    batch = all_rows(resolve_on(tmp_path, [photo(size=(20, 10)), photo(size=(5, 20))], image_size=8, resize="pad"))
    assert batch.tokens["target"].tolist() == [3 * 8 * 4, 3 * 2 * 8]
    assert (batch.inputs["target"][~batch.masks["target"]] == -1).all()


def test_pairs_of_two_resolutions_get_one_crop(tmp_path):
    large = coordinates(60, 40)
    pairs = [(large.reduce(2), large)] * 8
    batch = training_samples(resolve_on(tmp_path, pairs, {}, augment={"crop": 0.5, "flip": True}))
    reduced_target = batch.inputs["target"].reshape(-1, 3, 20, 2, 30, 2).mean(axis=(3, 5))
    np.testing.assert_allclose(batch.inputs["x"][..., 2:-2, 2:-2], reduced_target[..., 2:-2, 2:-2], atol=2 * LEVEL)


def test_crops_and_flips_cover_their_range_and_are_fresh_each_epoch(tmp_path):
    resolved = resolve_on(tmp_path, [coordinates(60, 60)] * 2, augment={"crop": 0.5, "flip": True}, validation=0.5)
    batch = resolved.training_batches(DataShard(), 0).load(0, 100)
    shown_columns, shown_rows = positions_shown(batch.inputs["target"])
    widths = (shown_columns[:, 0, -1] - shown_columns[:, 0, 0]) / 59
    heights = (shown_rows[:, -1, 0] - shown_rows[:, 0, 0]) / 59
    np.testing.assert_allclose(np.abs(widths), heights, atol=0.02)
    np.testing.assert_allclose(np.quantile(heights, [0, 0.5, 1]), [0.5, 0.75, 1], atol=0.03)
    assert 0.43 < (widths < 0).mean() < 0.57
    assert len({sample.tobytes() for sample in batch.inputs["target"]}) > 390
    np.testing.assert_array_equal(validation_samples(resolved).inputs["target"], [unit_range(coordinates(60, 60))])


def test_a_large_jpeg_is_decoded_small_only_for_a_random_crop(tmp_path):
    data = encode(coordinates(60, 40).resize((603, 401)), "JPEG")
    settings = {"image_size": 16, "augment": {"crop": 0.8}}
    reduced = training_samples(resolve_on(tmp_path, [data] * 2, **settings)).inputs["target"]
    whole = training_samples(resolve_on(tmp_path, [Image.open(io.BytesIO(data)).copy()] * 2, **settings))
    assert 0 < np.abs(reduced - whole.inputs["target"]).max() < 5 * LEVEL


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_colour_is_brightness_contrast_and_saturation(mode):
    image = photo(size=(32, 32)).point(lambda level: 80 + level // 4).convert(mode)
    expected = ImageEnhance.Color(ImageEnhance.Contrast(ImageEnhance.Brightness(image).enhance(1.2)).enhance(0.7))
    changed = change_colours(image, Colour(brightness=1.2, contrast=0.7, saturation=1.3))
    np.testing.assert_allclose(np.asarray(changed, int), np.asarray(expected.enhance(1.3), int), atol=3)


@pytest.mark.parametrize("image", [photo(), Image.fromarray(np.arange(0, 48_000, 1000, np.uint16).reshape(6, 8))])
def test_colour_changes_only_what_the_model_is_given(tmp_path, image):
    plain = training_samples(resolve_on(tmp_path, [(image, image)] * 4, {}))
    resolved = resolve_on(tmp_path, [(image, image)] * 4, {}, augment={"colour": 0.3})
    batch = training_samples(resolved)
    np.testing.assert_array_equal(batch.inputs["target"], plain.inputs["target"])
    brightness = (batch.inputs["x"] + 1).mean(axis=(1, 2, 3)) / (plain.inputs["x"] + 1).mean()
    assert 0.68 < brightness.min() < 0.8 < 1.15 < brightness.max() < 1.32
    assert any("learns to undo" in warning for warning in resolved.warnings) == (image.mode == "RGB")


@pytest.mark.parametrize(
    ("item", "task", "data", "expected"),
    [
        (photo(), None, {"resize": "pad"}, "data.resize has no effect, because data.image_size is not set"),
        (photo(), None, {"augment": {"colour": 0.1}}, "data.augment.colour has no effect"),
        (unit_range(photo()), None, {"image_size": 4, "augment": AUGMENT}, "data.image_size, data.augment have no"),
        ((photo(), np.ones(4)), {}, {"augment": {"flip": True}}, "If it holds positions"),
        ((photo(), np.ones((6, 8, 2))), {}, {"image_size": 4}, "target has shape [6, 8, 2], and stays as it is"),
        ((photo(size=(40, 20)), photo(size=(20, 20))), {}, {"image_size": 8}, "different proportions in 2 rows"),
    ],
)
def test_doubtful_settings_are_named(tmp_path, item, task, data, expected):
    (warning,) = resolve_on(tmp_path, [item] * 2, task, **data).warnings
    assert expected in warning


def test_ids_under_a_mask_are_not_classes(tmp_path):
    ids = np.uint8(np.arange(48).reshape(6, 8) % 3)
    ids[0] = 255
    item = {"x": photo(), "target": Image.fromarray(ids), "loss_mask": Image.fromarray(ids < 255)}
    assert resolve_on(tmp_path, [item] * 2, {"loss": "cross_entropy"}).mixture.spec.classes["target"].count == 3
    del item["loss_mask"]
    assert resolve_on(tmp_path, [item] * 2, {"loss": "cross_entropy"}).mixture.spec.classes["target"].count == 256
    ignoring = resolve_on(tmp_path, [item] * 2, {"loss": "cross_entropy", "ignore_index": 255})
    assert ignoring.mixture.spec.classes["target"].count == 3


def test_a_source_without_a_readable_image_is_refused(tmp_path):
    with pytest.raises(JobError, match=r"no image in target can be read. In row 0, target \(a.png\) is not a readable"):
        resolve_on(tmp_path, write_files(tmp_path / "set", {"a.png": b"junk", "b.png": b""}))


def test_the_converter_for_reading_gives_the_same_samples(tmp_path, monkeypatch):
    """Its blocks are what a source that is not cached yields at each read."""
    files = {f"x/{n}.jpg": photo(n, (20 + n, 30)) for n in range(5)} | {"x/5.jpg": b"junk"}
    files |= {f"target/{n}.png": photo(n, (20 + n, 30)).quantize(3) for n in range(6)}
    folder = write_files(tmp_path / "set", files)
    settings = {"task": {"loss": "cross_entropy"}, "image_size": 8, "resize": "pad", "augment": AUGMENT}
    resolved = resolve_on(tmp_path, folder, **settings)
    expected = training_samples(resolved)

    convert = DenseConverter.__call__
    monkeypatch.setattr(DenseConverter, "__call__", lambda converter, rows: convert(converter.for_reading(), rows))
    resolver = JobResolver(replace_keys(resolved.stored_config, {"data.cache": str(tmp_path / "other")}))
    resolver.prepare(run_in_process)
    assert resolver._prepared[0].content != resolved.mixture.sources[0].content
    resolved.mixture.sources[:] = resolver._prepared
    np.testing.assert_equal(training_samples(resolved).to_columns(), expected.to_columns())
    assert any(error.startswith("x (5.jpg) is not a readable image") for error in expected.tags["error"])


def test_a_dataset_that_is_read_in_place_gets_the_same_augmentation(tmp_path):
    images = [photo(number, (20 + number, 30)) for number in range(6)]
    pairs = [(encode(image, "JPEG"), image.quantize(3)) for image in images]
    job = source_job(tmp_path, "live:mine", "supervised", loss="cross_entropy")
    settings = {"data.image_size": 8, "data.resize": "pad", "data.augment": AUGMENT}
    with live.registered({"live:mine": pairs}):
        cached = training_samples(resolve(read_job(job, settings)))
        in_place = training_samples(resolve(read_job(job, settings | {"data.sources.0.cache": False})))
    np.testing.assert_equal(in_place.to_columns(), cached.to_columns())


def test_a_source_of_arrays_beside_images_is_named_as_not_augmented(tmp_path):
    np.savez(tmp_path / "arrays.npz", target=np.zeros((4, 3, 6, 8), np.float32))
    folder = write_files(tmp_path / "set", {f"{number}.png": photo(number) for number in range(4)})
    sources = [{"path": str(folder)}, {"path": str(tmp_path / "arrays.npz")}]
    resolved = resolve_on(tmp_path, folder, sources=sources, augment={"flip": True})
    assert "data.augment has no effect on arrays.npz, because arrays are left as they are." in resolved.warnings
