"""A table's column of images, as a store holds it and as each read decodes it.

The column `NAME` takes up two columns of the store. `NAME[]` has the records of `formats.image_records`, and
`#image NAME` has each image's `Facts`. A column of labels also has `#values NAME[]`.
"""

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from PIL import Image

from raytrain_app.core.batch import Arrays
from raytrain_app.data.formats.class_images import read_class_ids
from raytrain_app.data.formats.image_records import file_name, open_record
from raytrain_app.data.store import IMAGE_FACTS_PREFIX, RAGGED, Store, end_column, length_column
from raytrain_app.utils.image_values import MAX_8_BIT, UnreadableImage, pixel_values, to_unit_range

# These are the types in which images reach a task.
DTYPES = ("float32", "int64", "uint8", "bool")


class Kind(IntEnum):
    """How an image's pixels become values. Stores hold these numbers."""

    PICTURE = 0
    # A mask is read like a picture, except that a mask of zeros and ones is taken for black and white.
    MASK = 1
    CLASS_IDS = 2


class Facts(NamedTuple):
    """What preparation found out about an image. All but the kind are 0 if it is unreadable or was not examined."""

    kind: int
    height: int = 0
    width: int = 0
    channels: int = 0
    # This is a position in `DTYPES`.
    dtype: int = 0


def image_block(name: str, records: list[bytes], facts: list[Facts]) -> Arrays:
    """Returns the part of a block that holds a column of images."""
    return {name + RAGGED: np.array(records, object), IMAGE_FACTS_PREFIX + name: np.array(facts, np.int32)}


def values_column(name: str) -> str:
    """Names the column that has the distinct labels which count in each image, as the bytes of float64 numbers."""
    return f"#values {name}{RAGGED}"


def stored_images(store: Store) -> dict[str, "StoredImages"]:
    """Returns each column of images that the store has."""
    names = [
        column.removeprefix(IMAGE_FACTS_PREFIX) for column in store.columns if column.startswith(IMAGE_FACTS_PREFIX)
    ]
    return {name: StoredImages(store, name) for name in names}


class StoredImages:
    def __init__(self, store: Store, name: str) -> None:
        self.name = name
        self._store = store

    @property
    def kind(self) -> Kind:
        return Kind(self.facts("kind")[0])

    @property
    def store_columns(self) -> Iterator[str]:
        """Yields the name of every column that the store may have for these images."""
        yield IMAGE_FACTS_PREFIX + self.name
        for name in (self.name + RAGGED, values_column(self.name)):
            yield from (name, length_column(name), end_column(name))

    def facts(self, field: str) -> np.ndarray:
        """Returns one of the `Facts` for every row."""
        return self._store.arrays[IMAGE_FACTS_PREFIX + self.name][:, Facts._fields.index(field)]

    def record(self, row: int) -> bytes:
        return self._bytes(self.name + RAGGED, row)

    def counted_labels(self, row: int) -> np.ndarray:
        return np.frombuffer(self._bytes(values_column(self.name), row), np.float64)

    def describe(self, row: int) -> str:
        """Returns the column's name, and that of the row's file if it was kept."""
        name = file_name(self.record(row))
        return f"{self.name} ({name})" if name else self.name

    def _bytes(self, column: str, row: int) -> bytes:
        arrays = self._store.arrays
        end = arrays[end_column(column)][row]
        return arrays[column][end - arrays[length_column(column)][row] : end].tobytes()


def decode_record(record: bytes, kind: Kind) -> np.ndarray:
    """Returns an image's values at its own size: `[height, width]` for class ids, and otherwise with channels first."""
    image = open_record(record)
    if kind == Kind.CLASS_IDS:
        return class_ids_of(image)
    pixels = pixel_values(image)
    if kind == Kind.MASK and is_zeros_and_ones(pixels):
        # A pixel counts if it ends up above 0.
        pixels = (pixels > 0).astype(np.uint8) * MAX_8_BIT
    return to_unit_range(pixels)


def class_ids_of(image: Image.Image) -> np.ndarray:
    class_ids = read_class_ids(image)
    if class_ids is None:
        raise UnreadableImage("holds colours or floats, where the source's first rows hold class ids")
    return class_ids


def is_zeros_and_ones(pixels: np.ndarray) -> bool:
    return pixels.dtype.kind != "f" and pixels.max() == 1
