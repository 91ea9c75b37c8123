"""What the readers of rows need to know of a task's layout. Each layout's handler supplies one `RowSchema`."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np

from raytrain_app.core.batch import Arrays
from raytrain_app.core.spec import CaptionedTable, Sequences, Table
from raytrain_app.data.formats.dense import DenseConverter
from raytrain_app.data.formats.image_sources import linked_files
from raytrain_app.data.formats.reader import LINKED_FILES_TAG, PICTURES_TAG
from raytrain_app.data.formats.records import LABEL_COLUMNS, TEXT_COLUMNS, Rows
from raytrain_app.data.formats.sequences import SequenceConverter, is_sequence_column, sequence_settings

Converter = Callable[[Rows], Arrays]

# This says what text means in a column. It stays `text`, names a `class`, or is a mistake among `numbers`. A
# `quantity` is a target of numbers, whose user may have meant to classify. With `any`, it is left as it is.
TextRole = Literal["text", "class", "numbers", "quantity", "any"]

_PICTURE_NAMES = ("image", "img", "file_name")
_LABEL_NAMES = ("label", "cls", "labels", "json.label")
CAPTION_NAMES = ("text", "txt", "caption", "json.text", "json.caption")


class RowSchema(ABC):
    """Says which columns a task reads, and converts rows that have them to a store's blocks."""

    # This is false for a task that cannot use a folder of images.
    reads_images = False

    @property
    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """All that decides a source's store, apart from the source itself."""

    @property
    @abstractmethod
    def required(self) -> Sequence[str]:
        """The columns that every source must have."""

    @property
    def positional(self) -> Sequence[str]:
        """The names for the parts of a Python dataset's item that has no keys."""
        return self.required

    @property
    def decodes_images(self) -> bool:
        """Without this, a Python dataset's image is taken as the array that Pillow gives for it."""
        return False

    def reads(self, name: str) -> bool:
        return name in LABEL_COLUMNS or name in self.required

    def text_role(self, name: str) -> TextRole:
        return "numbers"

    def usual_names(self, name: str) -> Sequence[str]:
        """Returns what datasets often call a required column. A source that lacks the column may use one of them."""
        return (f"json.{name}",)

    @abstractmethod
    def converter(self, head: Rows) -> Converter:
        """Returns a converter for the columns and the shapes that the source's first rows have."""

    def for_reading(self, converter: Converter) -> Converter:
        """Returns a converter that gives the same samples, and spares each read in place the search for doubts."""
        return converter

    def decoded_row_bytes(self, converter: Converter) -> int:
        """Returns how much a row's images take once they are converted, which may be far more than in the source."""
        return 0

    def block_tags(self, converter: Converter, rows: Rows) -> dict[str, list[str]]:
        """Returns what the cache must know of a block, beside its values."""
        return {}


@dataclass(frozen=True)
class DenseSchema(RowSchema):
    layout: Table
    reads_images = True

    @property
    def settings(self) -> dict[str, Any]:
        return asdict(self.layout)

    @property
    def required(self) -> Sequence[str]:
        return self.layout.columns

    @property
    def positional(self) -> Sequence[str]:
        return (*self.layout.columns, *self.layout.optional)

    @property
    def decodes_images(self) -> bool:
        return not self.layout.released_images

    def reads(self, name: str) -> bool:
        return super().reads(name) or name in self.layout.optional or self._is_mask(name)

    def text_role(self, name: str) -> TextRole:
        layout = self.layout
        if isinstance(layout, CaptionedTable) and name == layout.caption_column:
            return "text"
        if any(tokens.column == name and tokens.is_regressed for tokens in layout.tokens.values()):
            return "quantity"
        # Diffusion's `x` is a condition, which may be a class. Any other model takes `x` for measurements.
        is_measured = name == "timestep" or (name == "x" and not layout.noised)
        return "numbers" if is_measured or name in layout.noised or self._is_mask(name) else "class"

    def usual_names(self, name: str) -> Sequence[str]:
        role = self.text_role(name)
        own_names = super().usual_names(name)
        if role == "text":
            return (*own_names, *CAPTION_NAMES)
        if name == "x" or name in self.layout.noised:
            return (*own_names, *_PICTURE_NAMES)
        return (*own_names, *_LABEL_NAMES) if role == "class" and name == "target" else own_names

    def converter(self, head: Rows) -> Converter:
        return DenseConverter.from_head(head, self.layout)

    def for_reading(self, converter: Converter) -> Converter:
        assert isinstance(converter, DenseConverter), "this schema made it"
        return converter.for_reading()

    def decoded_row_bytes(self, converter: Converter) -> int:
        assert isinstance(converter, DenseConverter), "this schema made it"
        return converter.image_bytes

    def block_tags(self, converter: Converter, rows: Rows) -> dict[str, list[str]]:
        assert isinstance(converter, DenseConverter), "this schema made it"
        if not converter.images:
            return {}
        return {
            PICTURES_TAG: [name for name, column in converter.images.items() if not column.holds_classes],
            LINKED_FILES_TAG: [path for name in converter.images for path in linked_files(rows, name)],
        }

    def _is_mask(self, name: str) -> bool:
        return any(tokens.mask == name for tokens in self.layout.tokens.values())


@dataclass(frozen=True)
class SequenceSchema(RowSchema):
    layout: Sequences

    @property
    def settings(self) -> dict[str, Any]:
        return sequence_settings(self.layout)

    @property
    def required(self) -> Sequence[str]:
        """A row may have any of several shapes, so the converter names what is missing."""
        return ()

    @property
    def positional(self) -> Sequence[str]:
        return ("input_ids", "labels")

    def reads(self, name: str) -> bool:
        return name in LABEL_COLUMNS or is_sequence_column(name)

    def text_role(self, name: str) -> TextRole:
        return "text" if name in TEXT_COLUMNS else "numbers"

    def converter(self, head: Rows) -> Converter:
        return SequenceConverter.from_head(head, self.layout)


def tag_column(values: list[str], row_count: int) -> np.ndarray:
    """Returns a block's column for a tag, whose first row holds the values."""
    column = np.full(row_count, "", object)
    column[0] = json.dumps(values)
    return column
