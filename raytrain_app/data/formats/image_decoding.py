"""The one decoder of a table's images, whether they are files, bytes in a column or Pillow's objects.

`open_image` decodes an image and turns it upright. `utils.image_values` then gives its values, and
`conversion_losses` says what those values leave out. For a plain photograph, `read_header` finds out as much without
decoding it.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, TiffImagePlugin

from raytrain_app.data.formats.parquet import refuse_lfs_pointer
from raytrain_app.data.formats.reader import MAX_ROW_BYTES
from raytrain_app.utils.image_ops import exif_turn, upright
from raytrain_app.utils.image_values import (
    MAX_8_BIT,
    MAX_16_BIT,
    UnreadableImage,
    channel_count,
    is_wide,
    pillow_errors,
)
from raytrain_app.utils.storage import Location

# This is the EXIF orientation of an image that needs no turning.
UPRIGHT = 1

_FLOAT32_BYTES = 4
_ALPHA_MODES = ("RGBA", "LA", "PA")
# These are values of TIFF's tags.
_TIFF_SIGNED = 2
_TIFF_SEPARATE_PLANES = 2
_TIFF_WHITE_IS_ZERO = 0
# A colour profile matters if converting it to sRGB moves some colour by more than this many of the 255 levels.
_MAX_PROFILE_SHIFT = 8
_JPEG_END = b"\xff\xd9"
# A PNG may hold its orientation under any of these names, and Pillow must decode the pixels to reach it.
_PNG_ORIENTATION_MARKS = (b"eXIf", b"exif", b"adobe.xmp")
# These EXIF orientations exchange the width and the height.
_SIDEWAYS = (5, 6, 7, 8)


@dataclass(frozen=True)
class OpenedImage:
    """A decoded, upright image that still has the mode of its file."""

    image: Image.Image
    # This is the EXIF orientation that has been applied.
    orientation: int
    # What decoding has lost. Each text completes a sentence that starts with "Images".
    losses: tuple[str, ...]
    # Whether Pillow decodes such a file may depend on a global setting.
    is_damaged: bool = False


class BrokenImage(NamedTuple):
    """A Pillow image that could not be loaded."""

    # This is the message of `UnreadableImage`.
    problem: str


class Header(NamedTuple):
    """What is known about an image that has not been decoded. The sides are those of the upright image."""

    height: int
    width: int
    channels: int
    orientation: int
    losses: tuple[str, ...]


ImageSource = Location | bytes | OpenedImage | BrokenImage


def capture_image(image: Image.Image) -> ImageSource:
    """Takes a dataset's image at once, because it may hold a file open. One that is still unread keeps its bytes."""
    try:
        return _unread_file(image) or open_image(image)
    except UnreadableImage as error:
        return BrokenImage(str(error))


def _unread_file(image: Image.Image) -> bytes | None:
    """Pillow empties `tile` when it loads the pixels, and it loads them before any change to them."""
    if not isinstance(image, ImageFile.ImageFile) or not image.tile or image.fp is None or image.tell():
        return None
    with suppress(UnreadableImage), pillow_errors(hides_warnings=False):
        image.fp.seek(0)
        data = image.fp.read()
        reopened = Image.open(io.BytesIO(data))
        if all(getattr(reopened, name) == getattr(image, name) for name in ("size", "mode", "tile", "info")):
            return data
    return None


def read_header(data: bytes) -> Header | None:
    """Describes a whole grey or RGB file in JPEG or PNG. Any other file gives None, and must be decoded."""
    with suppress(UnreadableImage), pillow_errors(), refusing_truncation():
        image = Image.open(io.BytesIO(data), formats=["JPEG", "PNG"])
        if image.mode not in ("L", "RGB") or "transparency" in image.info:
            return None
        check_header(image)
        losses = (*_header_losses(image), *_profile_losses(image))
        if image.format == "PNG":
            if any(mark in data for mark in _PNG_ORIENTATION_MARKS):
                return None
            image.verify()
            orientation = UPRIGHT
        elif data.endswith(_JPEG_END):
            orientation = _orientation(image)
        else:
            return None
        height, width = image.size if orientation in _SIDEWAYS else (image.height, image.width)
        return Header(height, width, channel_count(image), orientation, losses)
    return None


def open_image(source: ImageSource | Image.Image) -> OpenedImage:
    """Decodes an image, or raises `UnreadableImage`. The result does not share its pixels with `source`."""
    if isinstance(source, OpenedImage):
        return source
    if isinstance(source, BrokenImage):
        raise UnreadableImage(source.problem)
    if isinstance(source, Location):
        file = source
        source = file.read_bytes()
        refuse_lfs_pointer(file, source)
    with pillow_errors():
        if isinstance(source, Image.Image):
            return _load(source)
        opened = _load(Image.open(io.BytesIO(source)))
        if _is_damaged(source):
            loss = "are cut short or fail their checksum, so their pixels may be wrong. Replace them."
            return replace(opened, losses=(*opened.losses, loss), is_damaged=True)
        return opened


def is_colour(source: Location | bytes | OpenedImage) -> bool:
    """Returns whether the image has three channels, without decoding it. A broken image counts as grey."""
    if isinstance(source, OpenedImage):
        return channel_count(source.image) > 1
    with suppress(UnreadableImage), pillow_errors():
        stream = source.open() if isinstance(source, Location) else io.BytesIO(source)
        with stream:
            return channel_count(Image.open(stream)) > 1
    return False


def with_mode(image: Image.Image, mode: str | None) -> Image.Image:
    if mode is None:
        return image
    with pillow_errors():
        return image.convert(mode)


def conversion_losses(image: Image.Image, pixels: np.ndarray) -> Iterator[str]:
    """Yields what `to_unit_range` loses or distorts. Each text completes a sentence that starts with "Images"."""
    if _is_transparent(image):
        yield (
            "have transparent pixels. The transparency is dropped, which uncovers whatever colour is stored there. "
            "Flatten them onto a background, or store RGBA arrays."
        )
    if image.mode == "CMYK":
        yield "are CMYK, and are converted to RGB without a colour profile, which shifts colours. Save them as RGB."
    else:
        yield from _profile_losses(image)
    if image.mode == "F" and (np.abs(pixels[np.isfinite(pixels)]) > 1).any():
        yield "hold floats beyond -1 to 1. Floats are not scaled, so scale them yourself if the model needs that."
    if image.mode == "I" and (pixels.min() < 0 or pixels.max() > MAX_16_BIT):
        yield (
            f"hold integers outside 0 to {MAX_16_BIT:,}. They are scaled as 16-bit values, so they end up beyond "
            "-1 to 1. Scale them yourself, and save them as floats."
        )


def _profile_losses(image: Image.Image) -> Iterator[str]:
    if channel_count(image) > 1 and (profile := image.info.get("icc_profile")) and _differs_from_srgb(profile):
        yield "have a colour profile that is not sRGB. It is not applied, which shifts colours. Convert them to sRGB."


def check_header(image: Image.Image) -> None:
    """Raises for an image that is too large to decode, or whose values Pillow would scramble."""
    decoded_bytes = _FLOAT32_BYTES * channel_count(image) * image.width * image.height
    if decoded_bytes > MAX_ROW_BYTES:
        raise UnreadableImage(
            f"has {image.width:,} x {image.height:,} pixels, which would take {decoded_bytes >> 20:,} MiB, "
            f"over the limit of {MAX_ROW_BYTES >> 20:,}"
        )
    is_planar = getattr(image, "tag_v2", {}).get(TiffImagePlugin.PLANAR_CONFIGURATION) == _TIFF_SEPARATE_PLANES
    if is_planar and _is_cut_to_8_bits(image) and image.info.get("compression") == "raw":
        raise UnreadableImage("is a 16-bit TIFF with a plane for each colour, which Pillow misreads")


def _load(image: Image.Image) -> OpenedImage:
    # The header must be examined first, because loading the pixels discards part of it.
    check_header(image)
    losses = tuple(_header_losses(image))
    orientation = _orientation(image)
    turned = upright(image)
    return OpenedImage(image.copy() if turned is image else turned, orientation=orientation, losses=losses)


def _orientation(image: Image.Image) -> int:
    return UPRIGHT if exif_turn(image) is None else image.getexif()[ExifTags.Base.Orientation]


def _is_cut_to_8_bits(image: Image.Image) -> bool:
    tiff_bits = getattr(image, "tag_v2", {}).get(TiffImagePlugin.BITSPERSAMPLE, (8,))
    return not is_wide(image) and (max(tiff_bits) > 8 or _has_16_bit_samples(image))


def _header_losses(image: Image.Image) -> Iterator[str]:
    """Yields what Pillow leaves out of this file."""
    tags: Any = getattr(image, "tag_v2", {})
    tiff_bits = tags.get(TiffImagePlugin.BITSPERSAMPLE, (8,))
    if _is_cut_to_8_bits(image):
        yield "have 16 bits for each colour, of which only the upper 8 are read. Store arrays to keep all 16."
    if len(tiff_bits) > len(image.getbands()):
        yield "have extra bands, which are not read. Store arrays to keep them."
    if image.mode == "L" and _TIFF_SIGNED in tags.get(TiffImagePlugin.SAMPLEFORMAT, ()):
        yield "hold signed bytes, and negative values are read as bright ones. Save them as unsigned."
    if is_wide(image) and tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == _TIFF_WHITE_IS_ZERO:
        yield "declare that 0 is white, and are read with 0 as black. Invert them, and save them with 0 as black."
    # A phone's JPEG is often an MPO file, whose further frames are only previews or depth maps.
    if image.format != "MPO" and getattr(image, "is_animated", False) and image.tell() == 0:
        yield "have several frames or pages, of which only the first is read. Save each as a file, or store arrays."


def _has_16_bit_samples(image: Image.Image) -> bool:
    """Pillow gives such a colour image an 8-bit mode, so only the arguments for its decoder show the depth."""
    for codec, _, _, arguments in getattr(image, "tile", ()):
        if image.format == "PNG" and ";16" in arguments:
            return True
        if codec.startswith("ppm") and isinstance(arguments, tuple) and arguments[-1] > MAX_8_BIT:
            return True
    return False


@contextmanager
def refusing_truncation() -> Iterator[None]:
    """Some libraries tell Pillow to fill in the missing part of a file. A sample must not depend on that."""
    if not ImageFile.LOAD_TRUNCATED_IMAGES:
        yield
        return
    ImageFile.LOAD_TRUNCATED_IMAGES = False
    try:
        yield
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = True


def _is_damaged(data: bytes) -> bool:
    """Finds the damage that does not stop Pillow from returning pixels."""
    tolerates_truncation = ImageFile.LOAD_TRUNCATED_IMAGES
    try:
        with pillow_errors(), refusing_truncation():
            # Only this call compares a PNG's pixel data with its checksums.
            Image.open(io.BytesIO(data)).verify()
            if tolerates_truncation:
                Image.open(io.BytesIO(data)).load()
    except UnreadableImage:
        return True
    return False


def _is_transparent(image: Image.Image) -> bool:
    if is_wide(image) or (image.mode not in _ALPHA_MODES and "transparency" not in image.info):
        return False
    with pillow_errors():
        return bool(np.asarray(image.convert("RGBA").getchannel("A")).min() < MAX_8_BIT)


@lru_cache
def _differs_from_srgb(profile: bytes) -> bool:
    """Compares colours and not names, because sRGB profiles go by many names. A broken profile says nothing."""
    levels = np.linspace(0, MAX_8_BIT, 6).astype(np.uint8)
    colours = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(1, -1, 3)
    try:
        converted = ImageCms.profileToProfile(
            Image.fromarray(colours), io.BytesIO(profile), ImageCms.createProfile("sRGB")
        )
    except ImageCms.PyCMSError:
        return False
    return bool(np.abs(np.asarray(converted, int) - colours).max() > _MAX_PROFILE_SHIFT)
