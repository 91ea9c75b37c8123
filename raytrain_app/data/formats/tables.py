"""The reader for any source of rows. It converts them to the columns that the task's layout asks for."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np

from raytrain_app.core.batch import Arrays
from raytrain_app.core.spec import Sequences, Table
from raytrain_app.data.formats import files, images
from raytrain_app.data.formats.objects import dataset_row_readers
from raytrain_app.data.formats.parquet import as_float32, is_numeric, to_dense
from raytrain_app.data.formats.reader import MAX_ROW_BYTES, ReadTask
from raytrain_app.data.formats.records import LABEL_COLUMNS, ColumnFilter, RowReader, Rows
from raytrain_app.data.formats.sequences import SequenceConverter, is_sequence_column
from raytrain_app.errors import JobError, format_list
from raytrain_app.utils.storage import Location

# A source's head is this many of its first rows. They set the columns and the shapes that all the others must have.
_HEAD_ROWS = 16

_Converter = Callable[[Rows], Arrays]


class TableReader:
    """The `Reader` for a file, a folder or a glob of tables or of images."""

    embodiment = None

    def __init__(self, location: Location, layout: Table | Sequences) -> None:
        if (location / "meta/info.json").is_file():
            raise JobError(f"{location} is a LeRobot dataset, and this task reads tables. Set task.use to policy.")
        self._location = location
        self._layout = layout
        all_files = files.list_files(location)
        table_files = all_files if location.is_file() else files.select_tables(all_files, location)
        image_files = images.select_images(all_files) if isinstance(layout, Table) else []
        # A table beside many images is taken to be only their description.
        self._reads_images = len(image_files) > len(table_files)
        self.files = image_files if self._reads_images else table_files
        if not self.files:
            raise JobError(f"{location} has no Parquet, JSON Lines, .npz or image files. Correct this source's `path`.")
        self.settings = asdict(layout)

    def read_tasks(self) -> list[ReadTask]:
        return list(_read_tasks(self._row_readers(), self._layout, origin=self._location))

    def _row_readers(self) -> Iterator[RowReader]:
        if self._reads_images and isinstance(self._layout, Table):
            yield from images.image_row_readers(
                self._location,
                self.files,
                required_columns=self._layout.columns,
                column_filter=partial(_is_used_column, self._layout),
            )
            return
        for file in self.files:
            yield from files.file_row_readers(file)


def dataset_read_tasks(dataset: Any, name: str, layout: Table | Sequences) -> Iterator[ReadTask]:
    """Yields the tasks that read a Python dataset. It is lazy, so that a Ray dataset is never all in memory."""
    columns = ("input_ids", "labels") if isinstance(layout, Sequences) else (*layout.columns, *layout.optional)
    return _read_tasks(dataset_row_readers(dataset, name, columns), layout, origin=name)


def _is_used_column(layout: Table | Sequences, name: str) -> bool:
    if name in LABEL_COLUMNS:
        return True
    if isinstance(layout, Sequences):
        return is_sequence_column(name)
    is_mask = any(tokens.mask == name for tokens in layout.tokens.values())
    return is_mask or name in layout.columns or name in layout.optional


def _read_tasks(row_readers: Iterator[RowReader], layout: Table | Sequences, origin: object) -> Iterator[ReadTask]:
    """Checks the source's head, and yields a task for each reader from the first that has rows."""
    column_filter = partial(_is_used_column, layout)
    for first_reader in row_readers:
        head = first_reader(column_filter, _HEAD_ROWS)
        if head.all_column_names and not _is_empty(head):
            break
    else:
        raise JobError(f"{origin} has no rows. Write some, or remove this source.")

    converter = _build_converter(head, layout)
    # The head is converted here, so that a wrong column or size shows before any cluster starts.
    row_bytes = sum(values[:1].nbytes for values in converter(head).values())
    if row_bytes > MAX_ROW_BYTES:
        raise JobError(
            f"A row of {origin} takes {row_bytes >> 20:,} MiB, over the limit of {MAX_ROW_BYTES >> 20:,}. Split it."
        )
    for row_reader in itertools.chain([first_reader], row_readers):
        yield partial(_read_block, row_reader, column_filter, converter)


def _is_empty(rows: Rows) -> bool:
    """Returns whether there are no rows.

    A table also has a length of 0 if the filter rejected every one of its columns. That does not count as empty, so
    that the converter goes on to name the missing column.
    """
    all_columns_rejected = bool(rows.all_column_names) and rows.table.num_columns == 0
    return len(rows.table) == 0 and not all_columns_rejected


def _build_converter(head: Rows, layout: Table | Sequences) -> _Converter:
    if isinstance(layout, Sequences):
        return SequenceConverter.from_head(head, layout)
    return _DenseConverter.from_head(head, layout)


def _read_block(row_reader: RowReader, column_filter: ColumnFilter, converter: _Converter) -> Arrays:
    rows = row_reader(column_filter, None)
    if _is_empty(rows):
        return {}
    return converter(rows) | {"#embodiment": rows.labels("embodiment"), "#mode": rows.labels("mode")}


@dataclass(frozen=True)
class _DenseConverter:
    """Converts rows to one array for each column, with the same shape in every row."""

    shapes: dict[str, tuple[int, ...]]

    @classmethod
    def from_head(cls, head: Rows, layout: Table) -> "_DenseConverter":
        """Returns a converter for the required columns and for the optional ones that the source's first rows have."""
        names = {*layout.columns, *head.table.column_names}.difference(LABEL_COLUMNS)
        return cls({name: _numeric_column(head, name).shape[1:] for name in sorted(names)})

    def __call__(self, rows: Rows) -> Arrays:
        if new_columns := set(rows.table.column_names).difference(self.shapes, LABEL_COLUMNS):
            raise JobError(
                f"{rows.origin} has {min(new_columns)}, which the source's first rows lack. Give it to them too."
            )
        return {name: _as_stored_dtype(_numeric_column(rows, name, shape)) for name, shape in self.shapes.items()}


def _as_stored_dtype(values: np.ndarray) -> np.ndarray:
    """Floats become float32 and integers int64. Booleans, and the bytes that images are made of, stay small."""
    if values.dtype.kind == "f":
        return as_float32(values)
    if values.dtype in (np.bool_, np.uint8):
        return values
    return values.astype(np.int64)


def _numeric_column(rows: Rows, name: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """Returns a column as a dense array, or raises if it is missing, empty, uneven or not numeric."""
    if name not in rows.table.column_names:
        raise JobError(
            f"{rows.origin} has no column {name}. Add it, or rename one of: {format_list(rows.all_column_names)}."
        )
    data_type = rows.table.schema.field(name).type
    if not is_numeric(data_type):
        raise rows.error(0, f"{name} holds {data_type}, and must hold numbers or lists of them")
    values = to_dense(rows.table, name, origin=rows.origin, row_names=rows.row_names, shape=shape)
    if not values.size:
        raise rows.error(0, f"{name} is empty")
    return values
