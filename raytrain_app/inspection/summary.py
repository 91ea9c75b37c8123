"""Describes every column of a table, whether or not a task reads it."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raytrain_app.data.findings import Finding
from raytrain_app.data.formats.image_sources import is_image_column
from raytrain_app.data.formats.parquet import is_list, is_numeric, plain_column, to_dense
from raytrain_app.data.formats.records import ColumnFilter, Rows
from raytrain_app.errors import JobError, format_list

_MAX_EXAMPLES = 10


@dataclass
class TableSummary:
    """Summarises the columns of tables that are added a part at a time."""

    row_count: int = 0
    # The descriptions of each column's type. There are several if the type differs between parts.
    _column_types: dict[str, set[str]] = field(default_factory=dict)
    # The rows in which each column has NaN or infinity, counted through all of the files.
    _nonfinite_rows: dict[str, list[int]] = field(default_factory=dict)
    _columns_by_file: dict[object, set[str]] = field(default_factory=dict)

    @property
    def column_names(self) -> list[str]:
        return list(self._column_types)

    def add(self, rows: Rows) -> None:
        for name in rows.all_column_names:
            self._column_types.setdefault(name, set())
        for column in rows.table.schema:
            self._add_column(rows, column)
        if len(rows.table):
            self._columns_by_file.setdefault(rows.origin, set()).update(rows.all_column_names)
        self.row_count += len(rows.table)

    def describe_columns(self) -> list[str]:
        return [f"{name}: {' or '.join(sorted(types)) or 'not read'}" for name, types in self._column_types.items()]

    def findings(self, is_used: ColumnFilter) -> Iterator[Finding]:
        for name in self._column_types:
            if lacking := [file for file, names in self._columns_by_file.items() if name not in names]:
                yield Finding(
                    f"The files differ: {name} is missing from {len(lacking):,} of {len(self._columns_by_file):,} "
                    f"({format_list(lacking, _MAX_EXAMPLES)})."
                )
        for name, rows in self._nonfinite_rows.items():
            others = f", then in {format_list(rows[1:], _MAX_EXAMPLES)}" if rows[1:] else ""
            effect = "Training drops and names them." if is_used(name) else "The task does not read that column."
            yield Finding(f"{name}: NaN or infinity in {len(rows):,} rows, first in row {rows[0]}{others}. {effect}")

    def _add_column(self, rows: Rows, column: pa.Field) -> None:
        types = self._column_types[column.name]
        if is_image_column(rows, column.name):
            types.add("images or other bytes")
            return
        if column.name in rows.objects:
            # Such a column's values are kept as Python objects, and the table has only a stand-in for them.
            kinds = {type(value).__name__ for value in rows.objects[column.name] if value is not None}
            types.update("string" if kind == "str" else kind for kind in kinds)
            return
        if not is_numeric(column.type):
            types.add(str(column.type))
            return
        try:
            values = to_dense(rows.table, column.name, rows.origin, rows.row_names)
            types.add(f"{values.dtype} {list(values.shape[1:])}")
        except JobError as error:
            # One example of an uneven row is enough. The advice is left out, since a job may not use this column.
            if not any(description.startswith("uneven") for description in types):
                problem = str(error).removesuffix(" Repair or remove that row.")
                types.add(f"uneven ({problem})")
        if positions := _nonfinite_positions(rows, column.name).tolist():
            self._nonfinite_rows.setdefault(column.name, []).extend(self.row_count + each for each in positions)


def _nonfinite_positions(rows: Rows, name: str) -> np.ndarray:
    """Returns the rows in which a numeric column has NaN or infinity. The rows may have different shapes."""
    values = plain_column(rows.table, name)
    list_ends = []
    while is_list(values.type):
        list_ends.append(np.cumsum(pc.list_value_length(values).fill_null(0).to_numpy()))
        values = values.flatten()
    if not pa.types.is_floating(values.type):
        return np.empty(0, int)
    positions = np.flatnonzero(~np.isfinite(values.to_numpy(zero_copy_only=False)))
    # Each round finds the lists that hold these positions, one level further out.
    for ends in reversed(list_ends):
        positions = np.unique(np.searchsorted(ends, positions, side="right"))
    return positions
