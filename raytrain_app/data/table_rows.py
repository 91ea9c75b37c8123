"""Reads some rows of a table's store, as the arrays that the task gets. Images are decoded, resized and augmented."""

import math
from typing import NamedTuple

import numpy as np

from raytrain_app.config.augment import Augment
from raytrain_app.core.batch import Arrays
from raytrain_app.core.spec import Column, DataSpec, Table
from raytrain_app.data.augment import draw_changes
from raytrain_app.data.formats.image_records import open_record
from raytrain_app.data.source import RowRequest
from raytrain_app.data.stored_images import Kind, StoredImages, decode_record, stored_images
from raytrain_app.utils.image_changes import PADDING, Change, write_picture
from raytrain_app.utils.image_geometry import Placement, Size, place, resample_nearest
from raytrain_app.utils.image_values import UnreadableImage, channel_count

# A JPEG may be decoded at a smaller size, if its crop keeps this many pixels for each one of the sample.
_MIN_OVERSAMPLING = 2


class TableRows(NamedTuple):
    # These arrays are copies, which the caller may change.
    inputs: Arrays
    # This says why rows could not be read, by their position.
    errors: dict[int, str]
    # For each column that may be padded, this marks the pixels that are not padding, as `[rows, height, width]`.
    unpadded: Arrays


def read_table_rows(request: RowRequest, spec: DataSpec, layout: Table, augment: Augment) -> TableRows:
    store = request.source.store
    images = stored_images(store)
    changes = draw_changes(request, augment) if images else []
    rows = TableRows(inputs={}, errors={}, unpadded={})
    for name, column in spec.columns.items():
        has_pixels = name in spec.pixel_columns
        if has_pixels and spec.resize == "pad":
            rows.unpadded[name] = np.ones((len(request.rows), *column.shape[-2:]), bool)
        if not (has_pixels and images):
            values = store.arrays[name][request.rows]
            if values.dtype.kind == "f" and column.dtype != "float32":
                # Only a source that is read in place has such a column, and `narrowing_errors` names these rows.
                values = np.where(np.isfinite(values), values, 0)
            rows.inputs[name] = values.astype(column.dtype, copy=False)
            continue

        writer = _ColumnWriter(name, column, changes, spec=spec, layout=layout, unpadded=rows.unpadded.get(name))
        rows.inputs[name] = writer.values
        for position, row in enumerate(request.rows.tolist()):
            try:
                if name in images:
                    writer.write_image(position, images[name], row)
                else:
                    writer.write_array(position, store.arrays[name][row], padding=writer.ignored_value)
            except UnreadableImage as error:
                writer.values[position] = 0
                rows.errors.setdefault(position, f"{images[name].describe(row)} {error}")
    return rows


def is_coloured(name: str, layout: Table) -> bool:
    """Returns whether `data.augment.colour` changes the column. It never changes what a loss compares or counts."""
    return all(name not in (tokens.column, tokens.mask) for tokens in layout.tokens.values())


class _ColumnWriter:
    """Fills one column of a batch, a sample at a time."""

    def __init__(
        self,
        name: str,
        column: Column,
        changes: list[Change],
        *,
        spec: DataSpec,
        layout: Table,
        unpadded: np.ndarray | None,
    ) -> None:
        self.values = np.empty((len(changes), *column.shape), column.dtype)
        self._changes = changes
        self._unpadded = unpadded
        self._size = (column.shape[-1], column.shape[-2])
        self._resize = spec.resize
        self._is_coloured = is_coloured(name, layout)
        # Reduced decoding shifts pixels by a fraction, which would part a picture from its partners.
        self._may_reduce = spec.resize is not None and len(spec.pixel_columns) == 1
        ignored = [each.ignore for each in layout.tokens.values() if each.column == name and each.ignore is not None]
        # Class ids are padded with this.
        self.ignored_value = ignored[0] if ignored and column.dtype == "int64" else 0

    def write_image(self, position: int, images: StoredImages, row: int) -> None:
        record = images.record(row)
        kind = images.kind
        if kind == Kind.PICTURE:
            self._write_picture(position, record)
            return
        values = decode_record(record, kind)
        if kind == Kind.MASK:
            self._check_channels(len(values))
        elif not np.can_cast(values.dtype, self.values.dtype) and (values.astype(self.values.dtype) != values).any():
            raise UnreadableImage(f"holds ids that do not fit {self.values.dtype}, as the source's first rows do")
        self.write_array(position, values, padding=PADDING if kind == Kind.MASK else self.ignored_value)

    def write_array(self, position: int, values: np.ndarray, padding: int) -> None:
        placement = self._place(position, size=(values.shape[-1], values.shape[-2]), padding=padding)
        self.values[position, ..., placement.rows, placement.columns] = resample_nearest(values, placement)

    def _write_picture(self, position: int, record: bytes) -> None:
        change = self._changes[position]
        min_side = None
        if self._may_reduce and change.crop is not None:
            min_side = math.ceil(_MIN_OVERSAMPLING * max(self._size) / change.crop.share)
        image = open_record(record, min_side)
        self._check_channels(channel_count(image))
        placement = self._place(position, image.size, padding=PADDING)
        write_picture(image, placement, change.colour if self._is_coloured else None, out=self.values[position])

    def _check_channels(self, channels: int) -> None:
        """Only a source that is read in place can fail this, because the others were examined in full."""
        if channels > self.values.shape[1]:
            raise UnreadableImage("is in colour, and the source's first rows are all grey")

    def _place(self, position: int, size: Size, padding: int) -> Placement:
        """Returns where an image of this size goes, and pads the rest of the sample."""
        if self._resize is None and size != self._size:
            raise UnreadableImage(
                f"is {size[0]} x {size[1]} pixels where the source's first rows are {self._size[0]} x {self._size[1]}, "
                "and data.image_size is not set"
            )
        change = self._changes[position]
        placement = place(size, self._size, self._resize or "squeeze", change.crop, change.is_flipped)
        if self._unpadded is not None:
            self.values[position] = padding
            self._unpadded[position] = False
            self._unpadded[position, placement.rows, placement.columns] = True
        return placement
