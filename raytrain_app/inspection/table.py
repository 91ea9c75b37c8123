"""Inspects a dataset that is not a robot's: tables in any format that training reads, or folders of images."""

import itertools
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from raytrain_app.data.formats import files, images
from raytrain_app.data.formats.parquet import is_numeric, to_dense
from raytrain_app.data.formats.records import Rows
from raytrain_app.errors import JobError
from raytrain_app.telemetry.console import Console
from raytrain_app.utils.storage import Location


@dataclass
class _NonfiniteRows:
    """The rows in which a column has NaN or infinity. `first_row` counts through all of the files."""

    first_row: int
    count: int = 0


@dataclass
class _TableSummary:
    """Summarises the columns of tables that are added a part at a time."""

    row_count: int = 0
    # The descriptions of each column's type. There are several if the type differs between parts.
    column_types: dict[str, set[str]] = field(default_factory=dict)
    nonfinite_rows: dict[str, _NonfiniteRows] = field(default_factory=dict)

    def add(self, rows: Rows) -> None:
        for column in rows.table.schema:
            self._add_column(rows, column)
        self.row_count += len(rows.table)

    def _add_column(self, rows: Rows, column: pa.Field) -> None:
        types = self.column_types.setdefault(column.name, set())
        if not is_numeric(column.type):
            types.add(str(column.type))
            return
        try:
            values = to_dense(rows.table, column.name, rows.origin, rows.row_names)
        except JobError as error:
            # One example of an uneven row is enough. The advice is left out, since a job may not use this column.
            if not any(description.startswith("uneven") for description in types):
                problem = str(error).removesuffix(" Repair or remove that row.")
                types.add(f"uneven ({problem})")
            return
        types.add(f"{values.dtype} {list(values.shape[1:])}")
        self._count_nonfinite_rows(column.name, values)

    def _count_nonfinite_rows(self, name: str, values: np.ndarray) -> None:
        axes_within_row = tuple(range(1, values.ndim))
        is_finite = np.isfinite(values.astype(np.float64)).all(axis=axes_within_row)
        positions = np.flatnonzero(~is_finite)
        if not len(positions):
            return
        if name not in self.nonfinite_rows:
            self.nonfinite_rows[name] = _NonfiniteRows(first_row=self.row_count + int(positions[0]))
        self.nonfinite_rows[name].count += len(positions)


def inspect_table(location: Location, console: Console) -> None:
    """Prints the columns of the tables at `location`. If it has more images than tables, it counts those instead."""
    all_files = files.list_files(location)
    table_files = all_files if location.is_file() else files.select_tables(all_files, location)
    image_files = images.select_images(all_files)
    if len(image_files) > len(table_files):
        for folder, folder_files in itertools.groupby(image_files, key=lambda file: file.parent):
            console.info(f"{folder}: {len(list(folder_files)):,} images")
        return
    if not table_files:
        raise JobError(f"{location} has no meta/info.json, tables or images. Give the folder that holds them.")

    summary = _TableSummary()
    for file in table_files:
        for read_rows in files.file_row_readers(file):
            # The arguments ask for every column and set no limit on the rows.
            summary.add(read_rows(lambda name: True, None))

    noun = "files" if len(table_files) > 1 else "file"
    console.info(f"{location}: {summary.row_count:,} rows in {len(table_files):,} {noun}")
    for name, types in summary.column_types.items():
        console.info(f"  {name}: {' or '.join(sorted(types))}")
    for name, nonfinite in summary.nonfinite_rows.items():
        console.warn(
            f"{name}: NaN or infinity in {nonfinite.count:,} rows, first in row {nonfinite.first_row}. "
            "Training drops and names them."
        )
