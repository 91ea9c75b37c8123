"""Converts a column of images to one array, and notes what that loses.

An image becomes `[channels, height, width]` from -1 to 1. The exception is a target of class ids, which stay as they
are, as `[height, width]`.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from raytrain_app.core.spec import Table
from raytrain_app.data.findings import Finding
from raytrain_app.data.formats import image_decoding as decoding
from raytrain_app.data.formats.class_images import MAX_CLASS_ID, look_like_masks, read_class_ids
from raytrain_app.data.formats.image_decoding import OpenedImage
from raytrain_app.data.formats.image_sources import declared_mode, image_sources, is_from_dataset
from raytrain_app.data.formats.ranges import ObjectRows
from raytrain_app.data.formats.records import Rows
from raytrain_app.errors import JobError
from raytrain_app.utils.image_values import MAX_8_BIT, MAX_16_BIT, UnreadableImage, pixel_values, to_unit_range
from raytrain_app.utils.storage import Location

# 16-bit images are named if all their values lie within this part of the range. That includes all 14-bit sensors.
_SMALL_SPAN = MAX_16_BIT // 4
_CLASS_ADVICE = (
    "For class ids, make them the target of a task.loss that has an ignore_index, such as torch.nn:CrossEntropyLoss, "
    "or store integer arrays."
)


@dataclass(frozen=True)
class ImageColumn:
    """How the images of one column are read. The source's first rows decide it."""

    name: str
    layout: Table
    # The size is `(height, width)`, after the EXIF orientation has been applied.
    size: tuple[int, int]
    # A grey image is repeated to fill three channels.
    channels: int
    holds_classes: bool

    @classmethod
    def from_head(cls, head: Rows, name: str, layout: Table) -> "ImageColumn":
        """Takes the most common size. It passes over broken images, which the conversion names."""
        column = cls(name, layout, size=(1, 1), channels=1, holds_classes=False)
        decoder = ColumnDecoder(column, head)
        sizes: Counter[tuple[int, int]] = Counter()
        has_colour = False
        class_ids = []
        for position in range(len(head.table)):
            with suppress(JobError):
                opened = decoder.open(position)
                sizes[opened.image.height, opened.image.width] += 1
                has_colour |= decoding.is_colour(opened)
                if column.is_predicted:
                    class_ids.append(read_class_ids(opened.image))
        holds_classes = column._takes_as_classes(head, class_ids)
        size = max(sizes, key=sizes.__getitem__, default=column.size)
        return replace(column, size=size, channels=3 if has_colour else 1, holds_classes=holds_classes)

    def _takes_as_classes(self, head: Rows, class_ids: list[np.ndarray | None]) -> bool:
        """A Python dataset's masks are meant for the user's own loss, which expects the numbers that Pillow gives."""
        if any(ids is None for ids in class_ids):
            return False
        if self.wants_classes:
            return True
        is_regressed = any(each.column == self.name and each.is_regressed for each in self.layout.tokens.values())
        if is_regressed or not is_from_dataset(head):
            return False
        return look_like_masks([ids for ids in class_ids if ids is not None])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.size if self.holds_classes else (self.channels, *self.size)

    @property
    def row_bytes(self) -> int:
        return np.dtype(np.int64 if self.holds_classes else np.float32).itemsize * math.prod(self.shape)

    @property
    def is_mask(self) -> bool:
        return any(tokens.mask == self.name for tokens in self.layout.tokens.values())

    @property
    def is_predicted(self) -> bool:
        """Whether a loss compares the model's output with this column. Diffusion's target is noised instead."""
        is_target = any(tokens.column == self.name for tokens in self.layout.tokens.values())
        return is_target and self.name not in self.layout.noised

    @property
    def wants_classes(self) -> bool:
        """Only a loss over classes has a value to ignore."""
        has_ignore = any(each.column == self.name and each.ignore is not None for each in self.layout.tokens.values())
        return has_ignore and not self.layout.released_images


class ColumnDecoder:
    """Decodes one column of some rows, and gathers the findings about its images."""

    def __init__(self, column: ImageColumn, rows: Rows) -> None:
        self._column = column
        self._rows = rows
        self._sources = image_sources(rows, column.name)
        self._declared_mode = declared_mode(rows, column.name)
        self._finding_by_text: dict[str, Finding] = {}
        self.orientations: dict[int, int] = {}
        # These describe the grey images together, since any one photograph may well be dark or flat.
        self._levels_8_bit = np.zeros(MAX_8_BIT + 1, bool)
        self._has_contrast = False
        self._has_colours = False
        self._extremes_16_bit: list[int] = []

    def decode_all(self) -> np.ndarray:
        """Returns `[rows, *shape]`, or raises for the first image that is broken or does not fit the others."""
        images = []
        for position in range(len(self._sources)):
            values = self.decode(position)
            self.check_size(position, values)
            self.check_channels(position, values)
            images.append(np.broadcast_to(values, self._column.shape))
        return np.stack(images)

    def has_colour(self) -> bool:
        """Looks only at the images' headers. A declared mode gives all the images the same channels."""
        if self._declared_mode:
            return False
        return any(source is not None and decoding.is_colour(source) for source in self._sources)

    def open(self, position: int) -> OpenedImage:
        source = self._sources[position]
        try:
            if source is None:
                raise UnreadableImage("is null, or has no bytes and no path of a file that may be read")
            opened = decoding.open_image(source)
            return replace(opened, image=decoding.with_mode(opened.image, self._declared_mode))
        except UnreadableImage as error:
            raise self._error(position, str(error)) from None
        except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
            raise self._error(position, f"cannot be opened ({type(error).__name__})") from None

    def decode(self, position: int) -> np.ndarray:
        """Returns one image, with its own size and channels."""
        opened = self.open(position)
        self.orientations[position] = opened.orientation
        for loss in opened.losses:
            self._note(position, loss)
        try:
            image = opened.image
            return self._as_classes(position, image) if self._column.holds_classes else self._as_values(position, image)
        except UnreadableImage as error:
            raise self._error(position, str(error)) from None

    def check_size(self, position: int, values: np.ndarray) -> None:
        if values.shape[-2:] != self._column.size:
            raise JobError(
                f"{self._rows.origin}, row {self._rows.row_names[position]}: {self._column.name} is "
                f"{format_size(values.shape)} pixels where the source's first rows are "
                f"{format_size(self._column.size)}. Resize or crop the images to one size."
            )

    def check_channels(self, position: int, values: np.ndarray) -> None:
        if not self._column.holds_classes and len(values) > self._column.channels:
            raise JobError(
                f"{self._rows.origin}, row {self._rows.row_names[position]}: {self._column.name} is in colour, and "
                "the source's first rows are all grey. Convert all the images to RGB or to grey."
            )

    def findings(self) -> list[Finding]:
        texts = [f"Images in {self._column.name} {text}" for text in self._range_doubts()]
        findings = [*self._finding_by_text.values(), *map(Finding, texts)]
        if is_from_dataset(self._rows) and not self._keeps_pillow_arrays():
            text = (
                f"A new run decodes the images in {self._column.name} like files. "
                "This run began with Pillow's arrays as they were."
            )
            findings.append(Finding(text, is_correction=True))
        return findings

    def _keeps_pillow_arrays(self) -> bool:
        is_turned = any(orientation != decoding.UPRIGHT for orientation in self.orientations.values())
        is_formatted = isinstance(self._rows, ObjectRows) and self._rows.is_formatted
        return self._column.holds_classes and not (self._column.wants_classes or is_turned or is_formatted)

    def _as_classes(self, position: int, image: Image.Image) -> np.ndarray:
        class_ids = read_class_ids(image)
        if class_ids is None:
            raise UnreadableImage("holds colours or floats, where the source's first rows hold class ids")
        if isinstance(self._rows.origin, Location):
            self._note(position, "are read as class ids. This run began with them as pictures.", is_correction=True)
        if "jfif" in image.info:
            self._note(position, "are class ids saved as JPEG, which invents classes along edges. Save them as PNG.")
        if self._column.wants_classes:
            return class_ids.astype(np.int64)
        if class_ids.dtype == np.uint8:
            self._record_8_bit(class_ids[None])
        return class_ids

    def _as_values(self, position: int, image: Image.Image) -> np.ndarray:
        pixels = pixel_values(image)
        for loss in decoding.conversion_losses(image, pixels):
            self._note(position, loss)
        if self._column.is_mask:
            return to_unit_range(self._as_mask(position, pixels))
        if self._column.wants_classes and len(pixels) > 1:
            self._note(
                position, "hold colours, but the loss takes classes. Save the class ids as grey or as a palette."
            )
        elif self._column.is_predicted and image.mode == "P":
            self._note(position, f"have a palette, and are read as its colours. {_CLASS_ADVICE}")
        elif pixels.dtype == np.uint8:
            self._record_8_bit(pixels)
        elif pixels.dtype.kind != "f":
            self._extremes_16_bit += [int(pixels.min()), int(pixels.max())]
        return to_unit_range(pixels)

    def _as_mask(self, position: int, pixels: np.ndarray) -> np.ndarray:
        """A pixel counts if it ends up above 0, so a mask of zeros and ones must first become black and white."""
        if pixels.dtype.kind == "f" or self._column.layout.released_images:
            return pixels
        if pixels.max() == 1:
            self._note(position, "count where they are 1. This run began by counting none.", is_correction=True)
            return (pixels > 0).astype(np.uint8) * MAX_8_BIT
        white = MAX_8_BIT if pixels.dtype == np.uint8 else MAX_16_BIT
        if not np.isin(pixels, (0, white)).all():
            self._note(position, "are not just black and white. A pixel counts in full if it is over half as bright.")
        return pixels

    def _record_8_bit(self, pixels: np.ndarray) -> None:
        # One image with middle tones or colours rules out class ids, so the others need not be looked at.
        if self._has_colours or self._levels_8_bit[MAX_CLASS_ID:MAX_8_BIT].any():
            return
        self._has_colours = bool((pixels != pixels[0]).any())
        self._levels_8_bit[pixels] = True
        self._has_contrast |= bool((pixels != pixels[:, :1, :1]).any())

    def _range_doubts(self) -> Iterator[str]:
        levels = np.flatnonzero(self._levels_8_bit[:MAX_8_BIT])
        highest_level = levels.max(initial=0)
        if self._column.holds_classes:
            if self._has_contrast and highest_level == 0:
                yield "are black and white, and reach task.loss as 0 and 255. If it expects 0 and 1, save them so."
            return
        may_be_mask = self._has_contrast and not self._has_colours
        if may_be_mask and 0 < highest_level < MAX_CLASS_ID:
            yield f"hold only small numbers, like class ids, which scaling turns into nearly -1. {_CLASS_ADVICE}"
        if may_be_mask and highest_level == 0 and self._column.is_predicted:
            yield "are black and white, which become -1 and 1. If the loss expects 0 and 1, store arrays of those."
        if self._extremes_16_bit and 0 < np.ptp(self._extremes_16_bit) <= _SMALL_SPAN:
            yield (
                f"use at most a quarter of the 16-bit range, and 0 to {MAX_16_BIT:,} is scaled to -1 to 1, so they "
                "have little contrast. Stretch their values, or save them as floats."
            )

    def _note(self, position: int, text: str, is_correction: bool = False) -> None:
        text = f"Images in {self._column.name} {text}"
        first = Finding(text, example=self.describe(position), is_correction=is_correction)
        finding = self._finding_by_text.get(text, first)
        self._finding_by_text[text] = replace(finding, rows=finding.rows + 1)

    def describe(self, position: int) -> str:
        """Returns the image's file if it has one, and otherwise its row."""
        source = self._sources[position]
        if isinstance(source, Location):
            return str(source)
        return f"{self._rows.origin}, row {self._rows.row_names[position]}"

    def _error(self, position: int, problem: str) -> JobError:
        source = self._sources[position]
        if isinstance(source, Location):
            return JobError(f"{source} {problem}. Replace or remove it.")
        return self._rows.error(position, f"{self._column.name} {problem}")


def format_size(shape: Sequence[int]) -> str:
    """Returns the width and the height of an array's last two axes, in the order in which people give them."""
    return f"{shape[-1]} x {shape[-2]}"
