"""Turns a Pillow image into the values that a table's task gets, in training and in `predict` alike."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image

MAX_8_BIT = 255
MAX_16_BIT = 65535
GREY_MODES = ("1", "L", "LA")

_MAX_REASON_LENGTH = 120


class UnreadableImage(Exception):
    """The message completes a sentence that starts with the image's name."""


def is_wide(image: Image.Image) -> bool:
    """Pillow's modes I and F hold wide integers and floats, which a conversion would cut to 8 bits."""
    return image.mode.startswith(("I", "F"))


def pixel_values(image: Image.Image) -> np.ndarray:
    """Returns `[channels, height, width]` in the file's own units, with one channel or with RGB."""
    with pillow_errors():
        if not is_wide(image):
            image = image.convert("L" if image.mode in GREY_MODES else "RGB")
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def to_unit_range(pixels: np.ndarray) -> np.ndarray:
    """Scales the result of `pixel_values` to float32 from -1 to 1. A floating-point image keeps its own values."""
    values = pixels.astype(np.float32)
    if pixels.dtype.kind != "f":
        values /= (MAX_8_BIT if pixels.dtype == np.uint8 else MAX_16_BIT) / 2
        values -= 1
    return values


@contextmanager
def pillow_errors() -> Iterator[None]:
    """Pillow's plugins raise nearly every type of exception for a damaged file, from SyntaxError to struct.error."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (UnreadableImage, MemoryError, ConnectionError):
        raise
    except Image.UnidentifiedImageError:
        raise UnreadableImage("is not a readable image (its format is not one that Pillow knows)") from None
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"[:_MAX_REASON_LENGTH]
        raise UnreadableImage(f"is not a readable image ({reason})") from None
