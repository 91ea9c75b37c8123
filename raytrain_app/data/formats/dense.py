"""Converts rows to the columns of a `Table` layout. Numbers have one shape in every row, and images stay encoded."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from raytrain_app.core.batch import Arrays
from raytrain_app.core.spec import Labels, Table
from raytrain_app.data.findings import Finding, with_findings
from raytrain_app.data.formats.captions import encode_captions
from raytrain_app.data.formats.column_doubts import ignored_column_findings, value_findings
from raytrain_app.data.formats.image_columns import ColumnEncoder, ImageColumn
from raytrain_app.data.formats.image_labels import counted_labels
from raytrain_app.data.formats.image_sources import is_image_column
from raytrain_app.data.formats.parquet import as_float32, is_numeric, to_dense
from raytrain_app.data.formats.records import LABEL_COLUMNS, Rows
from raytrain_app.errors import JobError, format_list


@dataclass(frozen=True)
class DenseConverter:
    layout: Table
    # These are the shapes of the columns of numbers.
    shapes: dict[str, tuple[int, ...]]
    images: dict[str, ImageColumn]
    # Preparation looks for doubts in the rows, and measures the images. A read in place does neither.
    examines: bool = True

    @classmethod
    def from_head(cls, head: Rows, layout: Table) -> "DenseConverter":
        """Returns a converter for the required columns and for the optional ones that the source's first rows have."""
        head, _ = encode_captions(head, layout)
        shapes = {}
        images = {}
        for name in input_names(head, layout):
            if is_image_column(head, name):
                images[name] = ImageColumn.from_head(head, name, layout)
            else:
                shapes[name] = numeric_column(head, name).shape[1:]
        return cls(layout, shapes, images)

    @property
    def image_bytes(self) -> int:
        """About what one row's images take in a store."""
        return sum(column.row_bytes for column in self.images.values())

    def for_reading(self) -> "DenseConverter":
        """Returns a converter for the reads of a source that is not cached. Its blocks give the same samples."""
        return replace(self, examines=False)

    def __call__(self, rows: Rows) -> Arrays:
        rows, findings = encode_captions(rows, self.layout)
        for name in input_names(rows, self.layout, *self.shapes, *self.images):
            self.check_column(rows, name)
        numbers = {name: self.numbers(rows, name) for name in self.shapes}
        block = {name: as_stored_dtype(values) for name, values in numbers.items()}
        encoders = [ColumnEncoder(column, rows) for column in self.images.values()]
        if not self.examines:
            for encoder in encoders:
                block |= encoder.copy_all()
            return block

        findings += ignored_column_findings(rows.all_column_names, self.layout)
        for name, values in numbers.items():
            findings += value_findings(rows, name, values, self.layout)
        for encoder in encoders:
            block |= encoder.examine_all()
            findings += encoder.findings()
        kinds = {name: column.kind for name, column in self.images.items()}
        for labels in self.layout.tokens.values():
            if isinstance(labels, Labels) and labels.column in self.images:
                block |= counted_labels(block, labels, kinds)
        return with_findings(block, [*findings, *orientation_findings(encoders)])

    def check_column(self, rows: Rows, name: str) -> None:
        """Raises if the rows disagree with the source's first rows on whether the column exists or holds images."""
        if name not in self.shapes and name not in self.images:
            raise JobError(f"{rows.origin} has {name}, which the source's first rows lack. Give it to them too.")
        _check_present(rows, name)
        if name in self.images and not is_image_column(rows, name):
            raise rows.error(0, f"{name} is not an image, as it is in the source's first rows")
        if name in self.shapes:
            _check_numeric(rows, name)

    def numbers(self, rows: Rows, name: str) -> np.ndarray:
        """Returns a column of numbers in its own dtype, or raises for the first row that cannot be stored."""
        values = numeric_column(rows, name, self.shapes[name])
        if values.dtype == np.uint64:
            overflows = (values > np.iinfo(np.int64).max).reshape(len(values), -1).any(axis=1)
            if overflows.any():
                raise rows.error(int(overflows.argmax()), f"{name} holds a uint64 value that is too large for int64")
        return values


def input_names(rows: Rows, layout: Table, *other_names: str) -> list[str]:
    """Returns the task's required columns, and those that were read for it."""
    return sorted({*layout.columns, *rows.table.column_names, *other_names}.difference(LABEL_COLUMNS))


def orientation_findings(encoders: list[ColumnEncoder]) -> Iterator[Finding]:
    """Names the rows whose images were turned in different ways, as a photograph is and its mask is not."""
    if not encoders:
        return
    positions = []
    for position, orientation in encoders[0].orientations.items():
        if any(other.orientations.get(position, orientation) != orientation for other in encoders[1:]):
            positions.append(position)
    if positions:
        text = (
            "The images of a row have different EXIF orientations, and each is turned by its own. If a mask was drawn "
            "on the unturned image, the two no longer line up. Save both upright, without the tag."
        )
        yield Finding(text, rows=len(positions), example=encoders[0].describe(positions[0]))


def as_stored_dtype(values: np.ndarray) -> np.ndarray:
    """Floats become float32 and integers int64. Booleans and bytes stay small."""
    if values.dtype.kind == "f":
        return as_float32(values)
    if values.dtype in (np.bool_, np.uint8):
        return values
    return values.astype(np.int64)


def numeric_column(rows: Rows, name: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """Returns a column as a dense array, or raises if it is missing, empty, uneven or not numeric."""
    _check_present(rows, name)
    _check_numeric(rows, name)
    values = to_dense(rows.table, name, origin=rows.origin, row_names=rows.row_names, shape=shape)
    if not values.size:
        raise rows.error(0, f"{name} is empty")
    return values


def _check_present(rows: Rows, name: str) -> None:
    if name not in rows.table.column_names:
        raise JobError(
            f"{rows.origin} has no column {name}. Add it, or rename one of: {format_list(rows.all_column_names)}."
        )


def _check_numeric(rows: Rows, name: str) -> None:
    data_type = rows.table.schema.field(name).type
    if not is_numeric(data_type):
        raise rows.error(0, f"{name} holds {data_type}, and must hold numbers or lists of them")
