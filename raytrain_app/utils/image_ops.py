"""Resizes and encodes camera frames. Preparation and inference resize them with the same function."""

import io

import numpy as np
from PIL import Image

_JPEG_QUALITY = 92
# This is Pillow's value for 4:4:4, which keeps colour at full resolution.
_NO_CHROMA_SUBSAMPLING = 0
# A video codec adds noise, so the pixels of a black frame are not exactly zero.
_MAX_BLACK_LEVEL = 16


def resize_to_square(image: Image.Image, size: int) -> Image.Image:
    """Returns the image as an RGB square. Nothing is cropped, so the aspect ratio may change."""
    return image.convert("RGB").resize((size, size), Image.Resampling.BILINEAR, reducing_gap=2.0)


def is_black(image: Image.Image) -> bool:
    brightest = int(np.asarray(image).max())
    return brightest <= _MAX_BLACK_LEVEL


def encode_jpeg(image: Image.Image) -> bytes:
    """Returns the image as the bytes of a JPEG file."""
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=_JPEG_QUALITY, subsampling=_NO_CHROMA_SUBSAMPLING)
    return buffer.getvalue()


def decode_jpeg(data: bytes) -> np.ndarray:
    """Returns the pixels of a JPEG file, with shape `[height, width, 3]`."""
    image = Image.open(io.BytesIO(data), formats=["JPEG"])
    return np.asarray(image)
