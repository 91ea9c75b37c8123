"""Looks at the values of a block's images together, since any one photograph may well be dark or flat."""

from collections.abc import Iterator

import numpy as np

from raytrain_app.data.formats.class_images import MAX_CLASS_ID
from raytrain_app.utils.image_values import MAX_8_BIT, MAX_16_BIT

CLASS_ADVICE = (
    "For class ids, make them the target of a task.loss that has an ignore_index, such as torch.nn:CrossEntropyLoss, "
    "or store integer arrays."
)
# 16-bit images are named if all their values lie within this part of the range. That includes all 14-bit sensors.
_SMALL_SPAN = MAX_16_BIT // 4


class ValueRange:
    """The levels that some images use."""

    def __init__(self) -> None:
        self._levels_8_bit = np.zeros(MAX_8_BIT + 1, bool)
        self._has_contrast = False
        self._has_colours = False
        self._extremes_16_bit: list[int] = []

    @property
    def is_settled(self) -> bool:
        """One image with middle tones or colours rules out class ids, so other 8-bit ones need not be looked at."""
        return self._has_colours or bool(self._levels_8_bit[MAX_CLASS_ID:MAX_8_BIT].any())

    def add(self, pixels: np.ndarray) -> None:
        """Takes a result of `pixel_values`."""
        if pixels.dtype.kind == "f":
            return
        if pixels.dtype != np.uint8:
            self._extremes_16_bit += [int(pixels.min()), int(pixels.max())]
        elif not self.is_settled:
            self._has_colours = bool((pixels != pixels[0]).any())
            if not self._has_colours:
                self._levels_8_bit[pixels[0]] = True
                self._has_contrast |= bool((pixels != pixels[:, :1, :1]).any())

    def doubts(self, holds_classes: bool, is_predicted: bool) -> Iterator[str]:
        """Each text completes a sentence that starts with "Images"."""
        levels = np.flatnonzero(self._levels_8_bit[:MAX_8_BIT])
        highest_level = levels.max(initial=0)
        if holds_classes:
            if self._has_contrast and highest_level == 0:
                yield "are black and white, and reach task.loss as 0 and 255. If it expects 0 and 1, save them so."
            return
        may_be_mask = self._has_contrast and not self._has_colours
        if may_be_mask and 0 < highest_level < MAX_CLASS_ID:
            yield f"hold only small numbers, like class ids, which scaling turns into nearly -1. {CLASS_ADVICE}"
        if may_be_mask and highest_level == 0 and is_predicted:
            yield "are black and white, which become -1 and 1. If the loss expects 0 and 1, store arrays of those."
        if self._extremes_16_bit and 0 < np.ptp(self._extremes_16_bit) <= _SMALL_SPAN:
            yield (
                f"use at most a quarter of the 16-bit range, and 0 to {MAX_16_BIT:,} is scaled to -1 to 1, so they "
                "have little contrast. Stretch their values, or save them as floats."
            )
