"""Reads all that can be read of a table's file, in parts. Training's readers would stop at its first fault."""

import gzip
import itertools
import json
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from raytrain_app.data.formats import files
from raytrain_app.data.formats.blocks import HEAD_ROWS
from raytrain_app.data.formats.memory import explain_memory_errors
from raytrain_app.data.formats.records import ColumnFilter, RowReader, Rows, rows_from_records
from raytrain_app.errors import JobError
from raytrain_app.inspection.faults import FaultList
from raytrain_app.inspection.mapped_rows import with_typed_cells
from raytrain_app.utils.storage import Location

_RECORDS_PER_PART = 10_000


class _Record(NamedTuple):
    row_name: str
    values: dict[str, Any]


def first_column_names(table_files: list[Location]) -> list[str]:
    """Returns the columns of the first rows that can be read."""
    for file in table_files:
        with suppress(JobError, MemoryError):
            for reader in files.file_row_readers(file):
                if names := reader(lambda name: False, HEAD_ROWS).all_column_names:
                    return list(names)
        if files.is_json(file):
            records = itertools.islice(_parse_lines(file, FaultList(), first_row=0), HEAD_ROWS)
            if names := list(dict.fromkeys(name for record in records for name in record.values)):
                return names
    return []


def first_rows(table_files: list[Location]) -> Rows | None:
    """Returns the first rows that can be read with all their columns."""
    for file in table_files:
        with suppress(JobError, MemoryError, UnicodeError):
            for reader in files.file_row_readers(file):
                return with_typed_cells(reader(lambda name: True, HEAD_ROWS))
    return None


def read_parts(file: Location, is_used: ColumnFilter, faults: FaultList) -> Iterator[Rows]:
    """Yields the file's rows, with every column that can be read. What cannot be read of the used ones is a fault."""
    try:
        with explain_memory_errors(file):
            readers = list(files.file_row_readers(file))
    except JobError as error:
        faults.add("files", str(error))
        return
    rows_read = 0
    for reader in readers:
        try:
            with explain_memory_errors(file):
                rows = _read_widest(reader, is_used)
        except JobError as error:
            if files.is_json(file):
                yield from _salvage_json(file, is_used, faults, first_row=rows_read, error=error)
                return
            faults.add_all("files", str(error).splitlines())
            continue
        rows_read += len(rows.table)
        yield rows


def _read_widest(reader: RowReader, is_used: ColumnFilter) -> Rows:
    with suppress(JobError, MemoryError, UnicodeError):
        return reader(lambda name: True, None)
    # The fault may be in a column that the task does not read.
    return reader(is_used, None)


def _salvage_json(
    file: Location, is_used: ColumnFilter, faults: FaultList, first_row: int, error: JobError
) -> Iterator[Rows]:
    """Reads a file line by line from `first_row` on. `error` is what training's reader raised for it."""
    known_faults = len(faults)
    records = _parse_lines(file, faults, first_row)
    while part := list(itertools.islice(records, _RECORDS_PER_PART)):
        names = dict.fromkeys(name for record in part for name in record.values)
        # Every record gets every key, so that one that lacks a key is named however the part is divided.
        yield from _rows_of_one_type(file, [_Record(name, names | values) for name, values in part], is_used, faults)
    if len(faults) == known_faults:
        faults.add("files", str(error))


def _rows_of_one_type(
    file: Location, records: list[_Record], is_used: ColumnFilter, faults: FaultList
) -> Iterator[Rows]:
    """Halves the records until the values of each part fit in one table."""
    row_names = [record.row_name for record in records]
    try:
        rows = rows_from_records([record.values for record in records], is_used, origin=file, row_names=row_names)
    except JobError as error:
        if len(records) == 1:
            faults.add("rows", str(error))
            return
        middle = len(records) // 2
        yield from _rows_of_one_type(file, records[:middle], is_used, faults)
        yield from _rows_of_one_type(file, records[middle:], is_used, faults)
    else:
        yield rows


def _parse_lines(file: Location, faults: FaultList, first_row: int) -> Iterator[_Record]:
    """Yields the lines that are JSON objects, and adds a fault for each other line."""
    lines = _read_lines(file)
    with suppress(ValueError, RecursionError):
        # The whole file may be one array, whose objects span any number of lines.
        if lines and lines[0][1].startswith(b"["):
            items = json.loads(b"\n".join(line for _, line in lines))
            yield from (_Record(str(row), item) for row, item in enumerate(items) if isinstance(item, dict))
            return
    whole_lines = sum(line.startswith(b"{") and b"}" in line for _, line in lines)
    if whole_lines < len(lines) / 4:
        # The file does not have an object on each line, so its lines say nothing about its rows.
        return
    for row, (number, line) in enumerate(lines[first_row:], start=first_row):
        row_name = f"{row} (line {number})"
        try:
            values = json.loads(line.removesuffix(b",").decode())
            problem = None if isinstance(values, dict) else "it is not a JSON object"
        except UnicodeError:
            problem = "it is not UTF-8"
        except (ValueError, RecursionError) as error:
            problem = f"it is not valid JSON ({getattr(error, 'msg', error)})"
        if problem:
            faults.add("lines", f"{file}, row {row_name}: {problem}. Repair or remove that row.")
        else:
            yield _Record(row_name, values)


def _read_lines(file: Location) -> list[tuple[int, bytes]]:
    """Returns the lines that are not blank, in UTF-8 and with their numbers. A file that is unreadable has none."""
    try:
        data = file.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
        encoding = json.detect_encoding(data)
        errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
        data = data.decode(encoding, errors).encode(errors=errors)
    except (OSError, EOFError, UnicodeError, MemoryError, zlib.error):
        return []
    return [(number, line.strip()) for number, line in enumerate(data.splitlines(), start=1) if line.strip()]
