"""Rows that hold more than an Arrow table can, and readers that can be divided once the size of a row is known."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from raytrain_app.data.formats.image_decoding import ImageSource
from raytrain_app.data.formats.reader import READ_TASK_BYTES
from raytrain_app.data.formats.records import ColumnFilter, Rows


@dataclass(frozen=True)
class ObjectRows(Rows):
    """Rows from a folder of images or from a Python dataset."""

    # Each of these columns is in `table` too, where it holds only nulls.
    images: Mapping[str, Sequence[ImageSource | None]] = field(default_factory=dict)
    # This is true for a Hugging Face dataset that has a format, such as `torch`.
    is_formatted: bool = False


def slice_rows(rows: Rows, start: int, stop: int) -> Rows:
    """Returns some of the rows. Every mapping in `rows` holds further columns, and is sliced like the table."""
    columns_beside_table: dict[str, Any] = {}
    for attribute, columns in vars(rows).items():
        if isinstance(columns, Mapping):
            columns_beside_table[attribute] = {name: values[start:stop] for name, values in columns.items()}
    table = rows.table.slice(start, stop - start)
    return replace(rows, table=table, row_names=rows.row_names[start:stop], **columns_beside_table)


@dataclass(frozen=True)
class RangeReader:
    """A `RowReader` that can read any range of its rows. Images need that, because they grow when they are decoded."""

    read: Callable[[range, ColumnFilter], Rows]
    rows: range
    # A part holds about this much once it is decoded.
    part_bytes: int = READ_TASK_BYTES

    def __call__(self, column_filter: ColumnFilter, max_rows: int | None) -> Rows:
        return self.read(self.rows[:max_rows], column_filter)

    def split(self, row_bytes: int) -> Iterator["RangeReader"]:
        rows_per_part = max(1, self.part_bytes // row_bytes)
        for start in range(0, len(self.rows), rows_per_part):
            yield replace(self, rows=self.rows[start : start + rows_per_part])
