"""Reads JSON Lines, and the near misses that people save under that name.

A file may be gzipped or in UTF-16, and may have a byte-order mark or blank lines. Its objects may span several lines,
be separated by commas, or stand in one array.
"""

import codecs
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from raytrain_app.data.formats.parquet import RowError, refuse_lfs_pointer, row_error
from raytrain_app.data.formats.reader import MAX_ROW_BYTES
from raytrain_app.data.formats.records import ColumnFilter, RowReader, Rows, rows_from_records
from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location

_HEADER_BYTES = 4096
_GZIP_MAGIC = b"\x1f\x8b"
# These may stand between objects: white space, commas, a byte-order mark, DOS's end-of-file mark, and the record
# separator of JSON text sequences.
_SEPARATORS = " \t\n,\ufeff\x1a\x1e"
# No JSON value holds a closing brace that an opening one follows on a later line, so that is a gap between two rows.
_ROW_GAP = re.compile(rb"\}[ \t\r]*\n\s*\{")
# With a comma, it could also be a gap in a list within a row. It counts only if the file's first line is a whole row.
_ROW_GAP_OR_COMMA = re.compile(rb"\}[ \t]*,?[ \t\r]*\n\s*\{")
_SEARCH_BYTES = 1 << 16


@dataclass(frozen=True)
class _Segment:
    """Some whole rows of a file. Rows are numbered from 0 and lines from 1. By default it is the whole file."""

    file: Location
    offset: int = 0
    size: int | None = None
    first_row: int = 0
    first_line: int = 1


def json_row_readers(file: Location, bytes_per_reader: int) -> Iterator[RowReader]:
    return (partial(_read_segment, segment) for segment in _segments(file, bytes_per_reader))


def sound_json_rows(file: Location, column_filter: ColumnFilter, segment_bytes: int) -> Iterator[Rows | RowError]:
    """Yields all of a file's rows in order, with an error in the place of each one that cannot be read."""
    for segment in _segments(file, segment_bytes):
        parsed = list(_parse_objects(_read_text(segment), segment))
        # Every row gets every key, so that one that lacks a key has a null however the rows are divided.
        nulls = dict.fromkeys(key for record, _ in parsed if isinstance(record, dict) for key in record)
        for _, group in itertools.groupby(parsed, key=lambda pair: isinstance(pair[0], dict)):
            records, row_names = zip(*group, strict=True)
            if isinstance(records[0], RowError):
                yield from records
            else:
                yield from _rows_of_one_type([nulls | each for each in records], column_filter, file, row_names)


def _rows_of_one_type(
    records: list[dict[str, Any]], column_filter: ColumnFilter, file: Location, row_names: Sequence[str]
) -> Iterator[Rows | RowError]:
    """Halves the records until the values of each part fit in one table."""
    try:
        yield rows_from_records(records, column_filter, origin=file, row_names=row_names)
    except RowError as error:
        if len(records) == 1:
            yield error
            return
        middle = len(records) // 2
        yield from _rows_of_one_type(records[:middle], column_filter, file, row_names[:middle])
        yield from _rows_of_one_type(records[middle:], column_filter, file, row_names[middle:])


def _segments(file: Location, segment_bytes: int) -> Iterator[_Segment]:
    """Only plain UTF-8 with one object after another can be cut, so any other file is one segment."""
    with file.open() as stream:
        header = stream.read(_HEADER_BYTES)
        refuse_lfs_pointer(file, header)
        can_be_cut = header.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b'{"')
        if not can_be_cut or stream.size() <= segment_bytes:
            yield _Segment(file)
            return
        stream.seek(0)
        yield from _cut_between_rows(file, io.BufferedReader(stream), segment_bytes)


def _cut_between_rows(file: Location, stream: io.BufferedReader, segment_bytes: int) -> Iterator[_Segment]:
    """Yields segments of whole rows, each of about `segment_bytes`."""
    row_gap = _ROW_GAP_OR_COMMA if _is_row_and_comma(stream.readline(MAX_ROW_BYTES)) else _ROW_GAP
    stream.seek(0)
    offset = 0
    row = 0
    line = 1
    while data := stream.read(segment_bytes):
        rest = _read_to_next_row(stream, row_gap)
        if len(rest) >= MAX_ROW_BYTES:
            long_line = line + data.count(b"\n")
            raise JobError(f"{file}, line {long_line}, is over {MAX_ROW_BYTES >> 20:,} MiB. Put one row on each line.")
        data += rest
        yield _Segment(file, offset=offset, size=len(data), first_row=row, first_line=line)
        offset += len(data)
        row += 1 + len(row_gap.findall(data))
        line += data.count(b"\n")
        stream.seek(offset)


def _is_row_and_comma(line: bytes) -> bool:
    text = line.strip()
    try:
        return text.endswith(b",") and isinstance(json.loads(text[:-1]), dict)
    except (ValueError, RecursionError):
        return False


def _read_to_next_row(stream: io.BufferedReader, row_gap: re.Pattern[bytes]) -> bytes:
    """Returns the bytes up to where the next row starts or the file ends. It gives up after `MAX_ROW_BYTES`."""
    data = b""
    # Each round doubles the data, so that searching it all again stays cheap.
    while len(data) < MAX_ROW_BYTES and (more := stream.read(max(_SEARCH_BYTES, len(data)))):
        data += more
        if gap := row_gap.search(data):
            return data[: gap.end() - 1]
    return data


def _read_segment(segment: _Segment, column_filter: ColumnFilter, max_rows: int | None) -> Rows:
    records = []
    row_names = []
    for record, row_name in itertools.islice(_parse_objects(_read_text(segment), segment), max_rows):
        if isinstance(record, RowError):
            raise record
        records.append(record)
        row_names.append(row_name)
    return rows_from_records(records, column_filter, origin=segment.file, row_names=row_names)


def _read_text(segment: _Segment) -> str:
    """Returns a segment decompressed and decoded, with Unix line endings."""
    file = segment.file
    with file.open() as stream:
        data = stream.read() if segment.size is None else stream.read_at(segment.size, segment.offset)
    try:
        if data.startswith(_GZIP_MAGIC):
            data = gzip.decompress(data)
        text = data.decode(json.detect_encoding(data))
    except (OSError, EOFError, zlib.error) as error:
        raise JobError(f"{file} is a damaged gzip file ({error}). Download or write it again.") from None
    except UnicodeError as error:
        bad_offset = getattr(error, "start", 0)
        line = segment.first_line + data[:bad_offset].count(b"\n")
        raise JobError(f"{file}, line {line}, is not UTF-8. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parse_objects(text: str, segment: _Segment) -> Iterator[tuple[dict[str, Any] | RowError, str]]:
    """Yields each object in a segment's text, or why it cannot be read, with the name of its row."""
    text = _without_enclosing_array(text)
    decoder = json.JSONDecoder()
    line = segment.first_line
    end = 0
    for row in itertools.count(segment.first_row):
        start = end
        while start < len(text) and text[start] in _SEPARATORS:
            start += 1
        if start == len(text):
            return
        line += text.count("\n", end, start)
        try:
            record, end = decoder.raw_decode(text, start)
            problem = None if isinstance(record, dict) else "it is not a JSON object"
        except (ValueError, RecursionError) as error:
            problem = f"it is not valid JSON ({getattr(error, 'msg', error)})"
        row_name = f"{row} (line {line})"
        if problem:
            end = _end_of_broken_row(text, start)
            if end - start > _SEARCH_BYTES:
                # A file that is one array may have all its rows on this line.
                problem += f", and hides any further rows in its {end - start:,} characters"
            record = row_error(segment.file, row_name, problem)
        yield record, row_name
        line += text.count("\n", start, end)


def _end_of_broken_row(text: str, start: int) -> int:
    """A row that spans several lines is indented, so the next row is on the first line that is not further indented."""
    line_start = text.rfind("\n", 0, start) + 1
    line_head = text[line_start:start]
    indent = len(line_head) - len(line_head.lstrip(" \t"))
    found = re.compile(rf"\n[ \t]{{0,{indent}}}[^\s}}\]]").search(text, start)
    return found.start() if found else len(text)


def _without_enclosing_array(text: str) -> str:
    """Removes the brackets if the text is one array of objects. Every object stays on the same line."""
    stripped = text.strip()
    is_array = stripped.startswith("[") and stripped.endswith("]")
    if not is_array or not stripped[1:].lstrip().startswith("{"):
        return text
    closing_bracket = text.rindex("]")
    return text[:closing_bracket].replace("[", " ", 1)
