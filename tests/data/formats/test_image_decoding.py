"""Every way in gives the same images, and what a conversion loses is named."""

import io
import random
import re

import datasets
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageCms, ImageFile

from raytrain_app.config.jobfile import read_job
from raytrain_app.data.formats.image_decoding import open_image
from raytrain_app.utils.image_values import UnreadableImage
from tests.data.formats.sources import assert_warns_once, read, source_job
from tests.support.datasets import write_parquet
from tests.support.images import encode, photo, png, unit_range, with_damaged_chunk_length, write_files
from tests.support.jobs import run_engine

CROSS_ENTROPY = "torch.nn:CrossEntropyLoss"


def hub_dataset(files, **options):
    features = datasets.Features({"target": datasets.Image(**options)})
    return datasets.Dataset.from_dict({"target": [{"bytes": data, "path": None} for data in files]}, features=features)


def hub_parquet(tmp_path, files, **options):
    hub_dataset(files, **options).to_parquet(tmp_path / "t.parquet")
    return tmp_path / "t.parquet"


def as_folder(tmp_path, files):
    return write_files(tmp_path / "set", {f"{number:02}.png": data for number, data in enumerate(files)})


WAYS_IN = {
    "folder": as_folder,
    "hub parquet": hub_parquet,
    "binary parquet": lambda tmp_path, files: write_parquet(tmp_path / "t.parquet", {"target": files}),
    "hub": lambda _, files: hub_dataset(files),
    "hub undecoded": lambda _, files: hub_dataset(files, decode=False),
    "hub torch": lambda _, files: hub_dataset(files).with_format("torch"),
    "hub numpy": lambda _, files: hub_dataset(files).with_format("numpy"),
    "hub transform": lambda _, files: hub_dataset(files).with_transform(lambda batch: batch),
    "pillow": lambda _, files: [Image.open(io.BytesIO(data)) for data in files],
}


def turned(image):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return encode(image.transpose(Image.Transpose.ROTATE_90), exif=exif)


@pytest.mark.parametrize("way", WAYS_IN)
def test_every_way_in_gives_upright_images_from_minus_one_to_one(tmp_path, way):
    # The first 16 images are grey, so the source's head alone would give one channel.
    images = [photo(seed).convert("L") for seed in range(16)] + [photo(16), photo(17), photo(18).quantize(8)]
    files = [*map(encode, images[:16]), turned(images[16]), encode(images[17].convert("RGBA")), encode(images[18])]
    reading = read(tmp_path, WAYS_IN[way](tmp_path, files))
    assert reading.arrays["target"].dtype == np.float32
    np.testing.assert_array_equal(reading.arrays["target"], [unit_range(image.convert("RGB")) for image in images])
    assert reading.warnings == []


@pytest.mark.parametrize("make", [hub_parquet, lambda _, files, **options: hub_dataset(files, **options)])
def test_the_mode_of_a_hub_feature_is_applied(tmp_path, make):
    reading = read(tmp_path, make(tmp_path, [encode(photo())] * 2, mode="L"))
    np.testing.assert_array_equal(reading.arrays["target"][1], unit_range(photo().convert("L")))


def test_a_large_row_group_is_read_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr("raytrain_app.data.formats.files._PARQUET_PART_BYTES", 3 * 4096)
    images = [photo(seed) for seed in range(11)]
    path = write_parquet(tmp_path / "t.parquet", {"target": list(map(encode, images))}, row_group_size=4)
    np.testing.assert_array_equal(read(tmp_path, path).arrays["target"], list(map(unit_range, images)))


def test_a_table_may_name_its_image_files(tmp_path):
    write_files(tmp_path, {"files/a.png": photo()})
    path = write_parquet(tmp_path / "t.parquet", {"target": [{"bytes": None, "path": "files/a.png"}] * 2})
    reading = read(tmp_path, path)
    np.testing.assert_array_equal(reading.arrays["target"][0], unit_range(photo()))
    write_files(tmp_path, {"files/a.png": photo(1)})
    np.testing.assert_array_equal(read(tmp_path, path).arrays["target"][0], unit_range(photo(1)))


def tiff(values, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, values, **options)
    return buffer.getvalue()


def translucent():
    image = photo().convert("RGBA")
    image.putpixel((0, 0), (1, 2, 3, 100))
    return image


def srgb_profile():
    return ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def swapped_profile():
    """Returns sRGB with its red and its green exchanged."""
    return srgb_profile().replace(b"rXYZ", b"____").replace(b"gXYZ", b"rXYZ").replace(b"____", b"gXYZ")


def wrong_checksum():
    data = bytearray(encode(photo()))
    data[data.index(b"IEND") - 5] ^= 1
    return bytes(data)


RAMP = np.arange(48).reshape(6, 8)
LOSSY_FILES = {
    "alpha": (lambda: encode(translucent()), "transparent pixels"),
    "palette alpha": (lambda: encode(photo().quantize(4), transparency=0), "transparent pixels"),
    "cmyk": (lambda: encode(photo().convert("CMYK"), "JPEG"), "CMYK"),
    "16-bit png": (lambda: png(1, 1, bits=16, pixel_data=b"\0" + b"\x80\x01" * 3), "only the upper 8"),
    "16-bit tiff": (lambda: tiff(np.full((6, 8, 3), 40_000, np.uint16)), "only the upper 8"),
    "12 bits of 16": (lambda: tiff((RAMP * 80).astype(np.uint16)), "a quarter of the 16-bit range"),
    "32-bit": (lambda: tiff((RAMP * 10**6).astype(np.int32)), "outside 0 to 65,535"),
    "signed bytes": (lambda: tiff((RAMP * 5 - 120).astype(np.int8)), "signed bytes"),
    "floats": (lambda: tiff(RAMP.astype(np.float32)), "floats beyond -1 to 1"),
    "bands": (lambda: tiff(np.full((6, 8, 5), 99, np.uint8), photometric="rgb", planarconfig="contig"), "extra bands"),
    "frames": (lambda: encode(photo(), "GIF", save_all=True, append_images=[photo(1)]), "several frames"),
    "pages": (lambda: encode(photo(), "TIFF", save_all=True, append_images=[photo(1)]), "several frames"),
    "profile": (lambda: encode(photo(), icc_profile=swapped_profile()), "not sRGB"),
    "class ids": (lambda: encode(Image.fromarray((RAMP % 3).astype(np.uint8))), "like class ids"),
    "checksum": (wrong_checksum, "fail their checksum"),
}


@pytest.mark.parametrize("way", ["folder", "hub"])
@pytest.mark.parametrize("kind", LOSSY_FILES)
def test_what_is_lost_is_named(tmp_path, kind, way):
    make_file, expected = LOSSY_FILES[kind]
    assert_warns_once(read(tmp_path, WAYS_IN[way](tmp_path, [make_file()] * 2)), expected)


def test_images_that_lose_nothing_get_no_warning(tmp_path):
    values = (RAMP * 1394).astype(np.uint16)
    files = [encode(photo(), "JPEG", icc_profile=srgb_profile()), encode(Image.fromarray(values))]
    reading = read(tmp_path, as_folder(tmp_path, files))
    np.testing.assert_allclose(reading.arrays["target"][1, 0], values / 32767.5 - 1, atol=1e-6)
    assert reading.warnings == []


@pytest.mark.parametrize("way", ["folder", "binary parquet", "hub"])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (with_damaged_chunk_length(encode(photo())), "not a readable image .SyntaxError"),
        (encode(photo())[:90], "truncated"),
        (b"", "not a readable image"),
        (png(12_000, 12_000), "12,000 x 12,000 pixels"),
        (png(60_000, 60_000), "DecompressionBombError"),
        (tiff(np.ones((3, 6, 8), np.uint16), photometric="rgb", planarconfig="separate"), "Pillow misreads"),
    ],
    ids=["chunk length", "truncated", "empty", "large", "bomb", "planar"],
)
def test_an_unreadable_image_is_named(tmp_path, way, data, message):
    reading = read(tmp_path, WAYS_IN[way](tmp_path, [encode(photo()), data]))
    (warning,) = reading.warnings
    assert re.search(f"their rows are dropped.*(01.png|row 1).*{message}", warning)
    assert list(reading.errors) == [1]
    assert re.search(message, reading.errors[1])
    np.testing.assert_array_equal(reading.arrays["target"][0], unit_range(photo()))


def test_a_truncated_file_is_named_even_if_pillow_was_told_to_accept_it(tmp_path, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    data = encode(photo(size=(64, 64)), "JPEG")[:-500]
    folder = as_folder(tmp_path, [data] * 2)
    reading = read(tmp_path, folder)
    assert_warns_once(reading, "cut short")
    # A process that loads batches may not have been told so.
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", False)
    np.testing.assert_array_equal(read(tmp_path, folder).arrays["target"], reading.arrays["target"])
    assert not reading.errors


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "GIF", "BMP", "WEBP"])
def test_random_damage_raises_only_our_error(image_format):
    rng = random.Random(0)
    refused = 0
    for _ in range(60):
        data = bytearray(encode(photo(), image_format))
        data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            open_image(bytes(data[: rng.choice([None, rng.randrange(len(data))])]))
        except UnreadableImage:
            refused += 1
    assert refused


def palette_mask():
    mask = Image.fromarray((RAMP % 3).astype(np.uint8))
    mask.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    return mask


def segmenter(x_shape):
    from torch import nn

    return nn.Conv2d(x_shape[0], 3, kernel_size=1)


@pytest.mark.slow
@pytest.mark.parametrize("mask", [palette_mask(), Image.fromarray((RAMP % 3).astype(np.uint8))], ids=["P", "L"])
def test_a_loss_over_classes_gets_class_ids(tmp_path, mask):
    files = {f"x/{n}.png": photo(n) for n in range(5)} | {f"target/{n}.png": mask for n in range(5)}
    folder = write_files(tmp_path / "set", files)
    settings = {"loss": CROSS_ENTROPY, "model": f"{__name__}:segmenter"}
    reading = read(tmp_path, folder, "supervised", **settings)
    np.testing.assert_array_equal(reading.arrays["target"], [RAMP % 3] * 5)
    assert reading.warnings == []
    assert run_engine(read_job(source_job(tmp_path, folder, "supervised", **settings)), tmp_path / "run") == [True]
    assert_warns_once(read(tmp_path, folder, "supervised"), "CrossEntropyLoss")


def test_a_black_and_white_target_is_named(tmp_path):
    dataset = [(photo(), Image.fromarray(RAMP % 2 == 0))] * 2
    assert_warns_once(read(tmp_path, dataset, "supervised"), "become -1 and 1")


def test_an_image_that_is_turned_without_its_mask_is_named(tmp_path):
    files = {"x/0.png": photo(), "target/0.png": photo(), "x/1.png": turned(photo()), "target/1.png": photo()}
    reading = read(tmp_path, write_files(tmp_path / "set", files), "supervised")
    assert_warns_once(reading, "different EXIF orientations")
    assert "1 row, starting with" in reading.warnings[0]
