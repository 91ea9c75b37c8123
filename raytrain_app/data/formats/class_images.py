"""Reads images that hold a class id in each pixel, and tells them from pictures."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from raytrain_app.utils.image_values import MAX_8_BIT, pixel_values

# Grey images look like class ids if their values stay below this, apart from the 255 that often marks a border.
MAX_CLASS_ID = 64
# A mask with higher ids still has few of them, each of which covers at least this many pixels on average.
_MIN_PIXELS_PER_CLASS = 256


def read_class_ids(image: Image.Image) -> np.ndarray | None:
    """Returns a palette's indices or the grey levels, as `[height, width]`. Colours and floats give None."""
    if image.mode == "1":
        # Pillow's booleans are bytes of 0 and 255, and NumPy's are 0 and 1.
        return np.asarray(image.convert("L")) > 0
    if image.mode == "P":
        return np.asarray(image)
    pixels = pixel_values(image)
    if pixels.dtype.kind == "f" or (pixels != pixels[0]).any():
        return None
    return pixels[0]


def look_like_masks(images: Sequence[np.ndarray]) -> bool:
    """Takes results of `read_class_ids`. Images of one level each are masks only if that level is 0."""
    has_regions = False
    for image in images:
        levels = np.unique(image)
        has_small_ids = ((levels < MAX_CLASS_ID) | (levels == MAX_8_BIT)).all()
        has_few_ids = len(levels) <= min(MAX_CLASS_ID, image.size // _MIN_PIXELS_PER_CLASS)
        if not (has_small_ids or has_few_ids):
            return False
        has_regions |= len(levels) > 1
    is_blank = bool(images) and not any(image.any() for image in images)
    return has_regions or is_blank
