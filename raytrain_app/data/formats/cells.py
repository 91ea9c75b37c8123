"""Turns a spreadsheet's cells into numbers. They are read as text, because only the task knows which must stay so."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc

from raytrain_app.data.findings import Finding
from raytrain_app.data.formats import cell_numbers
from raytrain_app.data.formats.parquet import RowError
from raytrain_app.data.formats.records import Rows, rows_from_records
from raytrain_app.errors import JobError, format_list

_MAX_SHOWN_LENGTH = 40
_CELLS_TO_TRY = 64
_MARK_NAMES = {".": "point", ",": "comma"}


@dataclass(frozen=True)
class ColumnStyle:
    """What the first rows of a file show about one of its columns."""

    kind: Literal["number", "list", "text"] = "text"
    # This is None if the column's own cells do not show it.
    decimal_mark: str | None = None

    @classmethod
    def of(cls, cells: Sequence[str]) -> "ColumnStyle":
        distinct = set(cells)
        filled = [cell.strip() for cell in distinct if cell.strip().lower() not in cell_numbers.MISSING]
        if filled and all(cell.startswith("[") and cell.endswith("]") for cell in filled):
            return cls("list")
        if mark := cell_numbers.plain_mark(filled):
            return cls("number", mark)
        if all(map(cell_numbers.is_number, filled)):
            return cls("number", cell_numbers.evident_mark(filled))
        return cls("text")


@dataclass(frozen=True)
class SheetStyle:
    columns: Mapping[str, ColumnStyle] = field(default_factory=dict)
    delimiter: str = ","

    @cached_property
    def decimal_marks(self) -> set[str]:
        return {column.decimal_mark for column in self.columns.values() if column.decimal_mark}


@dataclass(frozen=True)
class CellRows(Rows):
    """Rows of a CSV or TSV file. Every column of the table holds text."""

    style: SheetStyle = SheetStyle()

    def values(self, name: str, findings: list[Finding]) -> pa.ChunkedArray | pa.Array:
        """Returns a column as what its first cells are: numbers, lists or text."""
        kind = self.style.columns[name].kind
        if kind == "list":
            return _lists(self, name)
        return cells_to_numbers(self, name, findings) if kind == "number" else self.table[name]


def cells_to_numbers(rows: Rows, name: str, findings: list[Finding], advice: str = "") -> pa.ChunkedArray | pa.Array:
    """Returns a column of text as numbers. The error for a cell that is not one ends with `advice`."""
    style = rows.style if isinstance(rows, CellRows) else SheetStyle()
    own_mark = style.columns.get(name, ColumnStyle()).decimal_mark
    expects_points = own_mark == "." or (style.delimiter != ";" and "," not in style.decimal_marks)
    column = rows.table[name]
    # Arrow reads a column of plain numbers many times faster.
    for data_type in (pa.int64(), pa.float64()) if expects_points else (pa.int64(),):
        with suppress(pa.ArrowInvalid):
            # A cast is slow for every cell on which it fails, so it is tried on a few first.
            pc.cast(column[:_CELLS_TO_TRY], data_type)
            return pc.cast(column, data_type)
    if own_mark == "," and not pc.any(pc.match_substring(column, ".")).as_py():
        with suppress(pa.ArrowInvalid):
            return pc.cast(pc.replace_substring(column, ",", "."), pa.float64())

    cells = [str(cell or "") for cell in rows.objects.get(name) or column.to_pylist()]
    distinct = dict.fromkeys(cells)
    mark = own_mark or cell_numbers.evident_mark(distinct) or _mark_of_other_columns(rows, name, cells, findings)
    value_by_cell = {cell: cell_numbers.read_number(cell, mark) for cell in distinct}
    values = []
    for position, cell in enumerate(cells):
        if (value := value_by_cell[cell]) is None:
            raise _not_a_number(rows, name, position, cell, mark, advice)
        values.append(value)
    if len(symbols := cell_numbers.currencies(distinct)) > 1:
        raise JobError(f"{rows.origin}: {name} has amounts in {format_list(symbols)}. Convert them to one currency.")
    if gaps := [position for position, value in enumerate(values) if math.isnan(value)]:
        text = f"Cells of {name} have no number, and are read as NaN. Training drops and names those rows."
        findings.append(Finding(text, rows=len(gaps), example=f"{rows.origin}, row {rows.row_names[gaps[0]]}"))
    is_whole = all(isinstance(value, int) for value in values)
    return pa.array(values, pa.int64()) if is_whole else pa.array(map(float, values), pa.float64())


def _mark_of_other_columns(rows: Rows, name: str, cells: list[str], findings: list[Finding]) -> str:
    """Returns the decimal mark for a column whose own cells do not show it."""
    style = rows.style if isinstance(rows, CellRows) else SheetStyle()
    doubtful = [position for position, cell in enumerate(cells) if cell_numbers.is_ambiguous(cell)]
    if not doubtful:
        return "."
    first = cells[doubtful[0]]
    marks = style.decimal_marks
    # Semicolons are what a spreadsheet writes where the comma is the decimal mark, and the point parts thousands.
    if not marks and style.delimiter != ";" and not any("," in cells[position] for position in doubtful):
        return "."
    where = f"{rows.origin}, row {rows.row_names[doubtful[0]]}"
    if len(marks) != 1:
        readings = sorted(cell_numbers.read_number(first, mark) or 0 for mark in cell_numbers.DECIMAL_MARKS)
        raise JobError(
            f"{where}: {name} is {first!r}, which may mean {readings[0]} or {readings[1]}, and the file does not show "
            "which. Format the column without thousands separators, or with other than three decimals, and save again."
        )
    (mark,) = marks
    if mark not in first:
        text = (
            f"The other columns have a decimal {_MARK_NAMES[mark]}, so the other mark in {name} is read as a "
            "thousands separator. If it is not one, give all columns the same format."
        )
        findings.append(Finding(text, rows=len(doubtful), example=f"{where}: {first}"))
    return mark


def _not_a_number(rows: Rows, name: str, position: int, cell: str, mark: str, advice: str) -> JobError:
    problem = f"{name} is {cell[:_MAX_SHOWN_LENGTH]!r}"
    if cell_numbers.is_number(cell):
        return rows.error(position, f"{problem}, and the column's other cells have a decimal {_MARK_NAMES[mark]}")
    error = rows.error(position, f"{problem}, which is not a number")
    return RowError(f"{error} {advice}".strip())


def _lists(rows: Rows, name: str) -> pa.ChunkedArray:
    """pandas saves a column of lists as their text."""
    records: list[dict[str, Any]] = []
    for position, cell in enumerate(rows.python_values(name)):
        try:
            records.append({name: json.loads(cell)})
        except (ValueError, RecursionError):
            problem = f"{name} is {cell[:_MAX_SHOWN_LENGTH]!r}, which is not a list in JSON, such as [1, 2.5]"
            raise rows.error(position, problem) from None
    return rows_from_records(records, lambda name: True, rows.origin, rows.row_names).table[name]
