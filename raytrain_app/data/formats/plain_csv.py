"""Reads the plain stretches of a CSV file with Arrow, which is many times faster than Python's `csv`.

A stretch is plain if each of its lines is one ordinary row. Both parsers then give the same cells.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.csv

from raytrain_app.data.formats.sheet_structure import Sheet

# These are a quotation mark, a byte-order mark and a NUL.
_SPECIAL = (b'"', b"\xef\xbb\xbf", b"\0")


@dataclass(frozen=True)
class LineNames(Sequence[str]):
    """The names of rows that take one line each. They are made only when an error needs one."""

    rows: range
    # This is a row's line less its number.
    line_offset: int

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, position: Any) -> Any:
        row = self.rows[position]
        return LineNames(row, self.line_offset) if isinstance(row, range) else f"{row} (line {row + self.line_offset})"


def count_plain_rows(data: bytes, sheet: Sheet) -> int:
    """Takes whole lines. Returns 0 unless they are plain, and also where it would be slow to tell."""
    delimiter = sheet.style.delimiter
    if sheet.has_spaces_after_delimiters or not sheet.names[-1] or not delimiter.isascii():
        return 0
    # A repeated header would hold this.
    header_word = max(re.findall("[A-Za-z0-9_]*", " ".join(sheet.names)), key=len).encode()
    if any(each in data for each in (*_SPECIAL, header_word)):
        return 0
    if b"\r" in data and data.count(b"\r") != data.count(b"\r\n"):
        return 0
    lines = b"\n" + data.removesuffix(b"\n") + b"\n"
    # A line may be blank if it has no visible ASCII character but the delimiter.
    if re.search(rb"\n[\x00-\x09\x0b-\x20\x7f-\xff%b]*+\n" % re.escape(delimiter.encode()), lines):
        return 0
    try:
        last_line = data.decode().rstrip("\r\n").rpartition("\n")[2]
    except UnicodeError:
        return 0
    return 0 if sheet.may_be_footer(last_line.split(delimiter)) else lines.count(b"\n") - 1


def read_plain_cells(data: bytes, sheet: Sheet, positions: Sequence[int]) -> pa.Table | None:
    """Returns these columns of plain lines as text, or None if a row has another number of cells than the header."""
    keys = [str(position) for position in positions]
    read = pyarrow.csv.ReadOptions(
        column_names=list(map(str, range(len(sheet.names)))), use_threads=False, block_size=len(data) + 1
    )
    parse = pyarrow.csv.ParseOptions(delimiter=sheet.style.delimiter, quote_char=False)
    convert = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string()), include_columns=keys)
    try:
        table = pyarrow.csv.read_csv(pa.BufferReader(data), read, parse, convert)
    except pa.ArrowInvalid:
        return None
    return table.rename_columns([sheet.names[position] for position in positions])
