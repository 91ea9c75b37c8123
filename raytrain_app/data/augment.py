"""Draws what `data.augment` does to each sample, from the keys of its read alone."""

import numpy as np

from raytrain_app.config.augment import Augment
from raytrain_app.data.source import RowRequest
from raytrain_app.utils.hashing import keyed_hash, uniform
from raytrain_app.utils.image_changes import Change, Colour
from raytrain_app.utils.image_geometry import Crop

# This sets the draws apart from any other use of the same keys.
_AUGMENTATION = 1 << 42
# Each draw has its own number, so that one key of `data.augment` does not alter what the others do.
_CROP_SHARE, _CROP_LEFT, _CROP_TOP, _FLIP, _BRIGHTNESS, _CONTRAST, _SATURATION = range(7)


def draw_changes(request: RowRequest, augment: Augment, view: int = 0) -> list[Change]:
    """Returns a change for each sample. Each `view` of a sample, such as one of its cameras, gets its own."""
    count = len(request.rows)
    if request.is_validation or not augment.is_active:
        return [Change()] * count
    keys = keyed_hash(request.read_keys, _AUGMENTATION, view)

    def between(low: float, high: float, draw: int) -> list[float]:
        return (low + (high - low) * uniform(keys, draw)).tolist()

    crops: list[Crop | None] = [None] * count
    if augment.crop < 1:
        shares = between(augment.crop, 1, _CROP_SHARE)
        crops = list(map(Crop, shares, between(0, 1, _CROP_LEFT), between(0, 1, _CROP_TOP)))
    flips = np.logical_and(augment.flip, uniform(keys, _FLIP) < 0.5).tolist()
    colours: list[Colour | None] = [None] * count
    if augment.colour:
        draws = (_BRIGHTNESS, _CONTRAST, _SATURATION)
        colours = list(map(Colour, *(between(1 - augment.colour, 1 + augment.colour, draw) for draw in draws)))
    return list(map(Change, crops, flips, colours))
