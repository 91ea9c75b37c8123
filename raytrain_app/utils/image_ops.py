"""Resizes and encodes camera frames. Preparation and inference resize them with the same function."""

import io
import struct

import numpy as np
from PIL import ExifTags, Image

from raytrain_app.utils.image_geometry import place, resample

_JPEG_QUALITY = 92
# This is Pillow's value for 4:4:4, which keeps colour at full resolution.
_NO_CHROMA_SUBSAMPLING = 0
# A video codec adds noise, so the pixels of a black frame are not exactly zero.
_MAX_BLACK_LEVEL = 16
_TURN_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def exif_turn(image: Image.Image) -> Image.Transpose | None:
    """Returns what makes a loaded image upright, if its EXIF orientation says that it is not.

    Pillow's `exif_transpose` does not say whether it turned the image, and fails on damage in any other tag.
    """
    try:
        return _TURN_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, struct.error):
        return None


def upright(image: Image.Image) -> Image.Image:
    image.load()
    turn = exif_turn(image)
    return image if turn is None else image.transpose(turn)


def resize_to_square(image: Image.Image, size: int, resize: str = "squeeze") -> Image.Image:
    """Returns the image as an RGB square. `resize` is `squeeze`, `crop` or `pad`."""
    image = image.convert("RGB")
    if resize == "squeeze":
        return image.resize((size, size), Image.Resampling.BILINEAR, reducing_gap=2.0)
    placement = place(image.size, (size, size), resize)
    square = Image.new("RGB", (size, size))
    square.paste(resample(image, placement), (placement.columns.start, placement.rows.start))
    return square


def is_black(image: Image.Image) -> bool:
    brightest = int(np.asarray(image).max())
    return brightest <= _MAX_BLACK_LEVEL


def encode_jpeg(image: Image.Image) -> bytes:
    """Returns the image as the bytes of a JPEG file."""
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=_JPEG_QUALITY, subsampling=_NO_CHROMA_SUBSAMPLING)
    return buffer.getvalue()


def decode_jpeg(data: bytes, size: int) -> Image.Image:
    """Reverses `encode_jpeg` for an RGB square. It saves the time that `Image.open` takes to parse the header."""
    return Image.frombytes("RGB", (size, size), data, "jpeg", "RGB", "")
