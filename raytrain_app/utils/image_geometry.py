"""Works out which part of a picture goes where in a sample, and resamples pictures and masks to match.

Sizes are `(width, height)`, as in Pillow. Without a random crop, sizes are rounded as transformers' image processors
round them, so that an exported processor gives the same pixels.
"""

from typing import NamedTuple

import numpy as np
from PIL import Image

# A picture is resized whole and then cut, unless that would make over this many times the pixels that are kept.
_MAX_SURPLUS = 4

Size = tuple[int, int]


class Crop(NamedTuple):
    """A crop in fractions, so that it shows the same part of a scene at any resolution."""

    # The crop keeps this share of each side.
    share: float
    # These say how much of the spare room lies to the left of the crop, and how much above it.
    left: float
    top: float


class Placement(NamedTuple):
    """`box` is resized to `scaled`, `cut` is taken from that, and the result fills `rows` and `columns` of a sample."""

    box: tuple[float, float, float, float]
    scaled: Size
    cut: tuple[int, int, int, int]
    rows: slice
    columns: slice
    is_flipped: bool


def place(size: Size, result: Size, resize: str, crop: Crop | None = None, is_flipped: bool = False) -> Placement:
    """Fits a picture of `size` to `result`. `resize` is `crop`, `pad` or `squeeze`."""
    width, height = size
    result_width, result_height = result
    scaled = _scaled_size(size, result, resize)
    box: tuple[float, float, float, float] = (0, 0, width, height)
    if crop is None and scaled[0] * scaled[1] > _MAX_SURPLUS * result_width * result_height:
        crop = Crop(share=1, left=0.5, top=0.5)
    if crop is not None:
        kept = (min(scaled[0], result_width), min(scaled[1], result_height))
        zoom = min(width / result_width, height / result_height)
        window = (result_width * zoom, result_height * zoom) if resize == "crop" else size
        box = _crop_box(size, window, crop)
        scaled = kept

    # An offset is negative where the picture is too small, and is padded.
    left = (scaled[0] - result_width) // 2
    top = (scaled[1] - result_height) // 2
    cut = (max(0, left), max(0, top), min(scaled[0], left + result_width), min(scaled[1], top + result_height))
    rows = slice(cut[1] - top, cut[3] - top)
    columns = slice(cut[0] - left, cut[2] - left)
    return Placement(box, scaled, cut, rows, columns, is_flipped)


def _scaled_size(size: Size, result: Size, resize: str) -> Size:
    width, height = size
    result_width, result_height = result
    if resize == "squeeze":
        return result
    if resize == "pad":
        scale = min(result_height / height, result_width / width)
        return max(1, int(width * scale)), max(1, int(height * scale))
    if width * result_height > height * result_width:
        return result_height * width // height, result_height
    return result_width, result_width * height // width


def _crop_box(size: Size, window: tuple[float, float], crop: Crop) -> tuple[float, float, float, float]:
    """`window` is the size of the largest crop."""
    width, height = size
    crop_width = min(width, window[0] * crop.share)
    crop_height = min(height, window[1] * crop.share)
    left = crop.left * (width - crop_width)
    top = crop.top * (height - crop_height)
    return left, top, min(width, left + crop_width), min(height, top + crop_height)


def resample(image: Image.Image, placement: Placement) -> Image.Image:
    """Returns what fills the placement's rows and columns. It is the image itself if that needs no change."""
    if placement.scaled != image.size or placement.box != (0, 0, *image.size):
        image = image.resize(placement.scaled, Image.Resampling.BILINEAR, box=placement.box)
    if placement.cut != (0, 0, *image.size):
        image = image.crop(placement.cut)
    return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if placement.is_flipped else image


def resample_nearest(values: np.ndarray, placement: Placement) -> np.ndarray:
    """Does the same to the last two axes of an array, and never blends two values."""
    height, width = values.shape[-2:]
    if placement.scaled != (width, height) or placement.box != (0, 0, width, height):
        left, top, right, bottom = placement.box
        values = values.take(_nearest_positions(height, top, bottom, count=placement.scaled[1]), axis=-2)
        values = values.take(_nearest_positions(width, left, right, count=placement.scaled[0]), axis=-1)
    left, top, right, bottom = placement.cut
    values = values[..., top:bottom, left:right]
    return values[..., ::-1] if placement.is_flipped else values


def _nearest_positions(length: int, start: float, stop: float, count: int) -> np.ndarray:
    """Pillow chooses them, so that a pixel halfway between two goes where Pillow's own NEAREST would send it."""
    positions = Image.fromarray(np.arange(length, dtype=np.int32)[None])
    return np.asarray(positions.resize((count, 1), Image.Resampling.NEAREST, box=(start, 0, stop, 1)))[0]
