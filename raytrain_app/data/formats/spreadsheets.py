"""Reads CSV and TSV files in UTF-8, as spreadsheets save them.

`sheet_structure` finds the table in the file, and `cells` later turns its text into numbers.
"""

import csv
import gzip
import io
import itertools
import zlib
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from raytrain_app.data.findings import Finding
from raytrain_app.data.formats.cells import CellRows
from raytrain_app.data.formats.parquet import refuse_lfs_pointer
from raytrain_app.data.formats.plain_csv import LineNames, count_plain_rows, read_plain_cells
from raytrain_app.data.formats.reader import MAX_ROW_BYTES
from raytrain_app.data.formats.records import ColumnFilter, RowReader, Rows
from raytrain_app.data.formats.sheet_structure import Sheet, find_sheet
from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location

# The structure of a file and the kinds of its columns are judged on this much of it.
_SAMPLE_BYTES = 1 << 20
# As Python's strings, cells take many times their size in the file.
_CELL_OVERHEAD = 4
_MAX_SHOWN_LENGTH = 60


@dataclass(frozen=True)
class _Segment:
    """Some whole rows of a file. Rows are numbered from 0 and lines from 1."""

    file: Location
    sheet: Sheet
    offset: int
    first_line: int
    first_row: int = 0
    rows: int | None = None
    # This is the segment's size if it is known to be plain.
    plain_bytes: int | None = None


class _Record(NamedTuple):
    cells: list[str]
    line: int
    # These say where the record after this one starts.
    next_line: int
    next_offset: int


class _Lines:
    """Iterates over a file's lines from an offset, and keeps count of how far it has read."""

    def __init__(self, file: Location, offset: int = 0, first_line: int = 1) -> None:
        self.offset = offset
        self.next_line = first_line
        self._file = file

    def __iter__(self) -> Any:
        file = self._file
        with file.open() as raw, io.BufferedReader(raw, _SAMPLE_BYTES) as buffered:
            stream: Any = gzip.GzipFile(fileobj=buffered) if file.name.lower().endswith(".gz") else buffered
            try:
                stream.seek(self.offset)
                # Bytes that are not UTF-8 are let through, so that encoding the line again finds the line at fault.
                for line in io.TextIOWrapper(stream, "utf-8", errors="surrogateescape", newline=""):
                    self.offset += len(line.encode())
                    self.next_line += 1
                    yield line.removeprefix("\ufeff").replace("\r\n", "\n")
            except UnicodeError:
                raise JobError(
                    f"{file}, line {self.next_line}, is not UTF-8. Save the file as UTF-8, which Excel calls CSV UTF-8."
                ) from None
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise JobError(f"{file} is a damaged gzip file ({error}). Download or write it again.") from None


def csv_row_readers(file: Location, bytes_per_reader: int) -> Iterator[RowReader]:
    """Divides a file into readers. A cell may hold line breaks, so a large file is parsed to find where to cut it."""
    segment = _whole_file(file)
    if segment is None:
        return
    segment_bytes = bytes_per_reader // _CELL_OVERHEAD
    size = file.info().size or 0
    if not file.name.lower().endswith(".gz"):
        segment = yield from _plain_readers(segment, segment_bytes)
        if segment is None:
            return
    if size > segment_bytes:
        for row, record in enumerate(_records(segment, footer=[]), start=segment.first_row + 1):
            if record.next_offset - segment.offset >= segment_bytes:
                yield partial(_read_segment, replace(segment, rows=row - segment.first_row))
                segment = replace(segment, offset=record.next_offset, first_line=record.next_line, first_row=row)
    yield partial(_read_segment, segment)


def _plain_readers(rest: _Segment, segment_bytes: int) -> Generator[RowReader, None, _Segment | None]:
    """Cuts segments off the start of `rest` for as long as they are plain. Returns what is left, if anything is."""
    with rest.file.open() as raw, io.BufferedReader(raw) as stream:
        stream.seek(rest.offset)
        while data := stream.read(max(0, segment_bytes - 1)) + stream.readline(MAX_ROW_BYTES):
            is_whole = data.endswith(b"\n") or not stream.peek(1)
            if not is_whole or not (rows := count_plain_rows(data, rest.sheet)):
                return rest
            yield partial(_read_segment, replace(rest, rows=rows, plain_bytes=len(data)))
            offset = rest.offset + len(data)
            rest = replace(rest, offset=offset, first_line=rest.first_line + rows, first_row=rest.first_row + rows)
    return None if rest.first_row else rest


def _whole_file(file: Location) -> _Segment | None:
    """Returns all that follows the header, or None if the file is blank."""
    csv.field_size_limit(MAX_ROW_BYTES)
    lines = _Lines(file)
    sample = []
    line_ends = []
    with closing(iter(lines)) as texts:
        for text in texts:
            sample.append(text)
            line_ends.append(lines.offset)
            if lines.offset >= _SAMPLE_BYTES:
                break
    first_line = sample[0] if sample else ""
    refuse_lfs_pointer(file, first_line.encode())
    if "\0" in first_line:
        raise JobError(f"{file} is not text in UTF-8. Save the file as UTF-8, which Excel calls CSV UTF-8.")
    sheet = find_sheet(sample, file)
    if sheet is None:
        return None
    return _Segment(file, sheet, offset=line_ends[sheet.header_lines - 1], first_line=sheet.header_lines + 1)


def _records(segment: _Segment, footer: list[_Record]) -> Iterator[_Record]:
    """Yields the rows from the segment's start to the file's end. Those below the table are left in `footer`."""
    sheet = segment.sheet
    lines = _Lines(segment.file, segment.offset, segment.first_line)
    line = segment.first_line
    try:
        for cells in sheet.parse(lines):
            record = _Record(cells, line, lines.next_line, lines.offset)
            line = lines.next_line
            # The last of these characters is DOS's end-of-file mark.
            if not any(cell.strip().strip("\x1a") for cell in cells) or sheet.is_header(cells):
                continue
            footer.append(record)
            if not sheet.may_be_footer(cells):
                held_back = footer.copy()
                footer.clear()
                yield from held_back
    except csv.Error as error:
        raise JobError(
            f"{segment.file}, line {line}: a quotation mark is not closed where its cell ends ({error}). "
            "Put that cell in quotation marks, and double each one inside it."
        ) from None


def _read_segment(segment: _Segment, column_filter: ColumnFilter, max_rows: int | None) -> Rows:
    file = segment.file
    sheet = segment.sheet
    positions = [position for position, name in enumerate(sheet.names) if name and column_filter(name)]
    for name, count in Counter(sheet.names[position] for position in positions).items():
        if count > 1:
            raise JobError(f"{file} has {count} columns called {name}. Rename or remove all but one.")

    if segment.plain_bytes and positions and max_rows is None:
        with file.open() as stream:
            table = read_plain_cells(stream.read_at(segment.plain_bytes, segment.offset), sheet, positions)
        if table is not None:
            numbers = range(segment.first_row, segment.first_row + len(table))
            names = LineNames(numbers, line_offset=segment.first_line - segment.first_row)
            findings = list(_findings(segment, short_rows=[], footer=[]))
            return CellRows(table, file, names, list(sheet.style.columns), findings=findings, style=sheet.style)

    limit = min((count for count in (segment.rows, max_rows) if count is not None), default=None)
    width = max((position + 1 for position, name in enumerate(sheet.names) if name), default=0)
    footer: list[_Record] = []
    cell_rows = []
    row_names = []
    short_rows = []
    faults = []
    too_wide = (
        f"it has more cells than the {width} that the header names. Each column needs a name, and a cell that holds "
        f"{sheet.style.delimiter!r} needs quotation marks"
    )
    for row, record in enumerate(itertools.islice(_records(segment, footer), limit), start=segment.first_row):
        row_names.append(f"{row} (line {record.line})")
        cells = record.cells
        faults.append(too_wide if any(cell.strip() for cell in cells[width:]) else "")
        if len(cells) < width:
            short_rows.append(row_names[-1])
            cells += [""] * (width - len(cells))
        cell_rows.append(cells)

    columns = {sheet.names[at]: pa.array([cells[at] for cells in cell_rows], pa.string()) for at in positions}
    return CellRows(
        table=pa.table(columns),
        origin=file,
        row_names=row_names,
        all_column_names=list(sheet.style.columns) if row_names else [],
        faults=dict.fromkeys(columns, faults) if any(faults) else {},
        findings=list(_findings(segment, short_rows, footer)),
        style=sheet.style,
    )


def _findings(segment: _Segment, short_rows: list[str], footer: list[_Record]) -> Iterator[Finding]:
    file = segment.file
    sheet = segment.sheet
    if sheet.titles and not segment.first_row:
        title = sheet.titles[0][:_MAX_SHOWN_LENGTH]
        text = "What stands above the header is left out. Remove it, unless it is the header itself."
        yield Finding(text, rows=len(sheet.titles), example=f"{file}: {title!r}")
    if short_rows:
        text = "Some rows have fewer cells than the header, and their last cells are taken to be empty."
        yield Finding(text, rows=len(short_rows), example=f"{file}, row {short_rows[0]}")
    if footer:
        remark = " ".join(filter(None, footer[0].cells))[:_MAX_SHOWN_LENGTH]
        text = "Totals or remarks below the table are left out. Remove them."
        yield Finding(text, rows=len(footer), example=f"{file}, line {footer[0].line}: {remark!r}")
