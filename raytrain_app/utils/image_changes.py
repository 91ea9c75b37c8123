"""Turns an upright picture into part of a sample: resized, augmented, and with its channels first.

Training, validation and `predict` all go through this.
"""

from typing import NamedTuple

import numpy as np
from PIL import Image

from raytrain_app.utils.image_geometry import Crop, Placement, resample
from raytrain_app.utils.image_values import MAX_8_BIT, as_8_bit, is_wide, pixel_values, to_unit_range

# Padding is black.
PADDING = -1
# These are the shares of red, green and blue in grey, by ITU-R BT.601.
_LUMA = (0.299, 0.587, 0.114)
# A picture's mean brightness is measured on a grid with this many points on each side.
_GRID_SIDE = 32


class Colour(NamedTuple):
    """Factors that each leave a picture as it is at 1."""

    brightness: float
    contrast: float
    saturation: float


class Change(NamedTuple):
    """What augmentation does to one sample. The default does nothing."""

    crop: Crop | None = None
    is_flipped: bool = False
    colour: Colour | None = None


def write_picture(image: Image.Image, placement: Placement, colour: Colour | None, out: np.ndarray) -> None:
    """Fills the placement's part of `out`, which is float32 `[channels, height, width]`, with values from -1 to 1."""
    region = out[:, placement.rows, placement.columns]
    if is_wide(image):
        unit_image = Image.fromarray(to_unit_range(pixel_values(image))[0])
        values = np.asarray(resample(unit_image, placement))
        region[:] = values if colour is None else _change_wide_values(values, colour)
        return
    image = resample(as_8_bit(image), placement)
    if colour is not None:
        image = change_colours(image, colour)
    write_channels(image, region)
    region /= MAX_8_BIT / 2
    region -= 1


def write_channels(image: Image.Image, out: np.ndarray) -> None:
    """Copies a grey or RGB image to `[channels, height, width]`. This is faster than transposing Pillow's array."""
    if image.mode == "L":
        out[:] = np.asarray(image)
        return
    for channel, band in zip(out, "RGB", strict=True):
        channel[:] = np.frombuffer(image.tobytes("raw", band), np.uint8).reshape(channel.shape)


def change_colours(image: Image.Image, colour: Colour) -> Image.Image:
    """Changes a grey or RGB image. The three changes are linear, so they are made in one pass and clipped once."""
    grid = image.resize((_GRID_SIDE, _GRID_SIDE), Image.Resampling.NEAREST).convert("L")
    gain, offset = _gain_and_offset(colour, mean=sum(grid.tobytes()) / _GRID_SIDE**2)
    if image.mode == "L":
        levels = gain * np.arange(MAX_8_BIT + 1) + offset
        return image.point(levels.round().clip(0, MAX_8_BIT).astype(int).tolist())
    matrix: list[float] = []
    for channel in range(len(_LUMA)):
        weights = [gain * (1 - colour.saturation) * share for share in _LUMA]
        weights[channel] += gain * colour.saturation
        matrix += [*weights, offset]
    return image.convert("RGB", tuple(matrix))


def _change_wide_values(values: np.ndarray, colour: Colour) -> np.ndarray:
    """Such values may lie beyond -1 to 1 to begin with, so they are not clipped."""
    above_black = values + 1
    gain, offset = _gain_and_offset(colour, mean=float(above_black.mean()))
    return gain * above_black + offset - 1


def _gain_and_offset(colour: Colour, mean: float) -> tuple[float, float]:
    """Brightness scales the distance from black, and contrast scales the distance from the mean."""
    return colour.brightness * colour.contrast, colour.brightness * (1 - colour.contrast) * mean
