"""Converts a column of images to what a store holds, and notes what decoding them will lose.

The images stay encoded, as `data.stored_images` describes. Each read turns one into `[channels, height, width]` from
-1 to 1. The exception is a target of class ids, which stay as they are, as `[height, width]`.
"""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from PIL import Image

from raytrain_app.core.batch import Arrays
from raytrain_app.core.spec import Table
from raytrain_app.data.findings import Finding
from raytrain_app.data.formats import image_decoding as decoding
from raytrain_app.data.formats.class_images import look_like_masks, read_class_ids
from raytrain_app.data.formats.image_decoding import BrokenImage, OpenedImage
from raytrain_app.data.formats.image_doubts import CLASS_ADVICE, ValueRange
from raytrain_app.data.formats.image_records import file_record, missing_record, pixel_record
from raytrain_app.data.formats.image_sources import declared_mode, image_sources, is_from_dataset
from raytrain_app.data.formats.parquet import refuse_lfs_pointer
from raytrain_app.data.formats.ranges import ObjectRows
from raytrain_app.data.formats.records import Rows
from raytrain_app.data.stored_images import DTYPES, Facts, Kind, class_ids_of, image_block, is_zeros_and_ones
from raytrain_app.utils.image_values import MAX_8_BIT, MAX_16_BIT, UnreadableImage, pixel_values
from raytrain_app.utils.storage import Location

# An image takes about as long to examine as this many bytes take to copy, which limits the rows of a block.
_MIN_ROW_BYTES = 4096

_Content = bytes | OpenedImage | BrokenImage


@dataclass(frozen=True)
class ImageColumn:
    """How the images of one column are read. The source's first rows decide it."""

    name: str
    layout: Table
    # This is the usual `(height, width)`, after the EXIF orientation has been applied.
    size: tuple[int, int] = (1, 1)
    # This is about what one image takes in a store.
    row_bytes: int = _MIN_ROW_BYTES
    holds_classes: bool = False

    @classmethod
    def from_head(cls, head: Rows, name: str, layout: Table) -> "ImageColumn":
        """It passes over broken images, which the conversion names."""
        column = cls(name, layout)
        encoder = ColumnEncoder(column, head)
        sizes: Counter[tuple[int, int]] = Counter()
        total_bytes = 0
        class_ids = []
        for position in range(len(head.table)):
            with suppress(UnreadableImage):
                content = encoder.fetch(position)
                total_bytes += len(encoder.record(position, content))
                image = encoder.open(content).image
                sizes[image.height, image.width] += 1
                if column.is_predicted:
                    class_ids.append(read_class_ids(image))
        return replace(
            column,
            size=max(sizes, key=sizes.__getitem__, default=column.size),
            row_bytes=max(_MIN_ROW_BYTES, total_bytes // max(1, len(head.table))),
            holds_classes=column._takes_as_classes(head, class_ids),
        )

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
    def kind(self) -> Kind:
        if self.holds_classes:
            return Kind.CLASS_IDS
        return Kind.MASK if self.is_mask and not self.layout.released_images else Kind.PICTURE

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


class ExaminedImage(NamedTuple):
    record: bytes
    facts: Facts
    # This is the message of `UnreadableImage`, or empty if the image is readable.
    problem: str = ""


class ColumnEncoder:
    """Converts one column of some rows, and gathers the findings about its images.

    With `decodes_all`, it also decodes those whose headers say all that preparation needs.
    """

    def __init__(self, column: ImageColumn, rows: Rows, decodes_all: bool = False) -> None:
        self._column = column
        self._rows = rows
        self._decodes_all = decodes_all
        self._sources = image_sources(rows, column.name)
        self._declared_mode = declared_mode(rows, column.name)
        self._finding_by_text: dict[str, Finding] = {}
        self._value_range = ValueRange()
        self.orientations: dict[int, int] = {}
        self.nonfinite_positions: list[int] = []

    def copy_all(self) -> Arrays:
        """Returns the column's part of a block, without a look at any image."""
        positions = range(len(self._sources))
        records = [self.record(position, self.fetch(position), is_named=True) for position in positions]
        return image_block(self._column.name, records, [Facts(self._column.kind)] * len(records))

    def examine_all(self) -> Arrays:
        """Returns the column's part of a block, with the facts about each image."""
        images = [self.examine(position) for position in range(len(self._sources))]
        for position, image in enumerate(images):
            if image.problem:
                self._note(position, "cannot be read, so their rows are dropped.", detail=f", which {image.problem}")
        return image_block(self._column.name, [each.record for each in images], [each.facts for each in images])

    def fetch(self, position: int) -> _Content:
        source = self._sources[position]
        if source is None:
            return BrokenImage("is null, or has no bytes and no path of a file that may be read")
        if not isinstance(source, Location):
            return source
        try:
            return source.read_bytes()
        except (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError) as error:
            return BrokenImage(f"cannot be opened ({type(error).__name__})")

    def record(self, position: int, content: _Content, is_named: bool = False) -> bytes:
        """A file's name is kept only where a message may need it, so that renaming files seldom changes a checksum."""
        source = self._sources[position]
        name = source.name if is_named and isinstance(source, Location) else None
        if isinstance(content, BrokenImage):
            return missing_record(content.problem, name)
        if isinstance(content, OpenedImage):
            return pixel_record(content.image)
        return file_record(content, self._declared_mode, name)

    def open(self, content: _Content) -> OpenedImage:
        opened = decoding.open_image(content)
        return replace(opened, image=decoding.with_mode(opened.image, self._declared_mode))

    def examine(self, position: int) -> ExaminedImage:
        """Raises only for a file that Git LFS has not fetched, since the download is at fault and not the row."""
        content = self.fetch(position)
        try:
            facts = self._facts_from_header(position, content)
            if facts is None:
                opened = self.open(content)
                facts = self._facts_from_pixels(position, opened)
                if opened.is_damaged:
                    content = opened
        except UnreadableImage as error:
            source = self._sources[position]
            if isinstance(source, Location) and isinstance(content, bytes):
                refuse_lfs_pointer(source, content)
            return ExaminedImage(self.record(position, content, is_named=True), Facts(self._column.kind), str(error))
        has_other_size = (facts.height, facts.width) != self._column.size
        return ExaminedImage(self.record(position, content, is_named=has_other_size), facts)

    def findings(self) -> list[Finding]:
        doubts = self._value_range.doubts(self._column.holds_classes, self._column.is_predicted)
        findings = [
            *self._finding_by_text.values(),
            *(Finding(f"Images in {self._column.name} {text}") for text in doubts),
        ]
        if is_from_dataset(self._rows) and not self._keeps_pillow_arrays():
            text = (
                f"A new run decodes the images in {self._column.name} like files. "
                "This run began with Pillow's arrays as they were."
            )
            findings.append(Finding(text, is_correction=True))
        return findings

    def describe(self, position: int) -> str:
        """Returns the image's file if it has one, and otherwise its row."""
        source = self._sources[position]
        if isinstance(source, Location):
            return str(source)
        return f"{self._rows.origin}, row {self._rows.row_names[position]}"

    def describe_problem(self, position: int, problem: str) -> str:
        source = self._sources[position]
        if isinstance(source, Location):
            return f"{source} {problem}. Replace or remove it."
        return str(self._rows.error(position, f"{self._column.name} {problem}"))

    def _keeps_pillow_arrays(self) -> bool:
        is_turned = any(orientation != decoding.UPRIGHT for orientation in self.orientations.values())
        is_formatted = isinstance(self._rows, ObjectRows) and self._rows.is_formatted
        return self._column.holds_classes and not (self._column.wants_classes or is_turned or is_formatted)

    def _facts_from_header(self, position: int, content: _Content) -> Facts | None:
        """Returns None if the pixels may show something that the header does not."""
        column = self._column
        is_plain = column.kind == Kind.PICTURE and not (column.wants_classes or self._declared_mode)
        if self._decodes_all or not is_plain or not self._value_range.is_settled or not isinstance(content, bytes):
            return None
        header = decoding.read_header(content)
        if header is None:
            return None
        self._note_file(position, header.orientation, header.losses)
        return Facts(column.kind, header.height, header.width, header.channels)

    def _facts_from_pixels(self, position: int, opened: OpenedImage) -> Facts:
        image = opened.image
        self._note_file(position, opened.orientation, opened.losses)
        facts = Facts(self._column.kind, image.height, image.width)
        if self._column.holds_classes:
            return facts._replace(dtype=DTYPES.index(self._examine_classes(position, image)))
        pixels = pixel_values(image)
        self._examine_values(position, image, pixels)
        if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
            self.nonfinite_positions.append(position)
        return facts._replace(channels=len(pixels))

    def _examine_classes(self, position: int, image: Image.Image) -> str:
        """Returns the type in which the ids reach the task."""
        class_ids = class_ids_of(image)
        if isinstance(self._rows.origin, Location):
            self._note(position, "are read as class ids. This run began with them as pictures.", is_correction=True)
        if "jfif" in image.info:
            self._note(position, "are class ids saved as JPEG, which invents classes along edges. Save them as PNG.")
        if self._column.wants_classes or class_ids.dtype.name not in DTYPES:
            return "int64"
        if class_ids.dtype == np.uint8:
            self._value_range.add(class_ids[None])
        return class_ids.dtype.name

    def _examine_values(self, position: int, image: Image.Image, pixels: np.ndarray) -> None:
        for loss in decoding.conversion_losses(image, pixels):
            self._note(position, loss)
        if self._column.is_mask:
            self._examine_mask(position, pixels)
        elif self._column.wants_classes and len(pixels) > 1:
            self._note(
                position, "hold colours, but the loss takes classes. Save the class ids as grey or as a palette."
            )
        elif self._column.is_predicted and image.mode == "P":
            self._note(position, f"have a palette, and are read as its colours. {CLASS_ADVICE}")
        else:
            self._value_range.add(pixels)

    def _examine_mask(self, position: int, pixels: np.ndarray) -> None:
        if pixels.dtype.kind == "f" or self._column.layout.released_images:
            return
        white = MAX_8_BIT if pixels.dtype == np.uint8 else MAX_16_BIT
        if is_zeros_and_ones(pixels):
            self._note(position, "count where they are 1. This run began by counting none.", is_correction=True)
        elif ((pixels != 0) & (pixels != white)).any():
            self._note(position, "are not just black and white. A pixel counts in full if it is over half as bright.")

    def _note_file(self, position: int, orientation: int, losses: tuple[str, ...]) -> None:
        self.orientations[position] = orientation
        for loss in losses:
            self._note(position, loss)

    def _note(self, position: int, text: str, is_correction: bool = False, detail: str = "") -> None:
        text = f"Images in {self._column.name} {text}"
        first = Finding(text, example=self.describe(position) + detail, is_correction=is_correction)
        finding = self._finding_by_text.get(text, first)
        self._finding_by_text[text] = replace(finding, rows=finding.rows + 1)
