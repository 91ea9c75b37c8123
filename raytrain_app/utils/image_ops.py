"""Camera frames as a policy sees them. Preparation and inference shrink them in the same way."""

import io

import numpy as np
from PIL import Image

_QUALITY = 92
_DARKEST = 16  # a frame with nothing brighter is black, whatever noise its codec adds


def shrink(image: Image.Image, size: int) -> Image.Image:
    """The whole view, squeezed into a square."""
    return image.convert("RGB").resize((size, size), Image.Resampling.BILINEAR, reducing_gap=2.0)


def is_black(image: Image.Image) -> bool:
    return int(np.asarray(image).max()) <= _DARKEST


def pack(image: Image.Image) -> bytes:
    data = io.BytesIO()
    image.save(data, "JPEG", quality=_QUALITY, subsampling=0)
    return data.getvalue()


def unpack(data: bytes) -> np.ndarray:
    """`[height, width, 3]`."""
    return np.asarray(Image.open(io.BytesIO(data), formats=["JPEG"]))
