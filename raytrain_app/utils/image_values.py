"""Turns a Pillow image into the values that a table's task gets, in training and in `predict` alike."""

import errno
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
from PIL import Image

MAX_8_BIT = 255
MAX_16_BIT = 65535
GREY_MODES = ("1", "L", "LA")

_MAX_REASON_LENGTH = 120
# Pillow's own errors have no number, and a damaged offset in a file gives EINVAL. Any other number blames the host.
_DAMAGE_ERRNOS = (None, errno.EINVAL)


class UnreadableImage(Exception):
    """The message completes a sentence that starts with the image's name."""


def is_wide(image: Image.Image) -> bool:
    """Pillow's modes I and F hold wide integers and floats, which a conversion would cut to 8 bits."""
    return image.mode.startswith(("I", "F"))


def channel_count(image: Image.Image) -> int:
    return 1 if is_wide(image) or image.mode in GREY_MODES else 3


def as_8_bit(image: Image.Image) -> Image.Image:
    """Returns an image that is not wide as grey or as RGB."""
    if image.mode in ("L", "RGB"):
        return image
    with pillow_errors(hides_warnings=False):
        if isinstance(image.info.get("transparency"), bytes):
            # Pillow would warn that the conversion drops this.
            image = image.copy()
            del image.info["transparency"]
        return image.convert("L" if image.mode in GREY_MODES else "RGB")


def pixel_values(image: Image.Image) -> np.ndarray:
    """Returns `[channels, height, width]` in the file's own units, with one channel or with RGB."""
    with pillow_errors(hides_warnings=False):
        return np.atleast_3d(np.asarray(image if is_wide(image) else as_8_bit(image))).transpose(2, 0, 1)


def to_unit_range(pixels: np.ndarray) -> np.ndarray:
    """Scales the result of `pixel_values` to float32 from -1 to 1. A floating-point image keeps its own values."""
    values = pixels.astype(np.float32)
    if pixels.dtype.kind != "f":
        values /= (MAX_8_BIT if pixels.dtype == np.uint8 else MAX_16_BIT) / 2
        values -= 1
    return values


@contextmanager
def pillow_errors(hides_warnings: bool = True) -> Iterator[None]:
    """Pillow's plugins raise nearly every type of exception for a damaged file, from SyntaxError to struct.error."""
    try:
        with warnings.catch_warnings(action="ignore") if hides_warnings else nullcontext():
            yield
    except (UnreadableImage, MemoryError, ConnectionError, TimeoutError):
        raise
    except Image.UnidentifiedImageError:
        raise UnreadableImage("is not a readable image (its format is not one that Pillow knows)") from None
    except Exception as error:
        if isinstance(error, OSError) and error.errno not in _DAMAGE_ERRNOS:
            raise
        reason = f"{type(error).__name__}: {error}"[:_MAX_REASON_LENGTH]
        raise UnreadableImage(f"is not a readable image ({reason})") from None
