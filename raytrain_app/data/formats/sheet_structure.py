"""Finds the table in the first lines of a CSV or TSV file: its delimiter, its header and the style of its columns."""

import csv
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from raytrain_app.data.formats.cell_numbers import MISSING, is_number
from raytrain_app.data.formats.cells import ColumnStyle, SheetStyle
from raytrain_app.errors import JobError, format_list

# If several divide the lines equally well, the first wins. Commas also occur within numbers and names.
_DELIMITERS = ("\t", ";", ",", "|")
_DECLARED_DELIMITER = re.compile(r'"?sep=(.)"?\s*')
_ROWS_TO_CHOOSE_DELIMITER = 200
_MAX_TITLE_ROWS = 50
_TOTAL = re.compile(r"((grand |sub)?totals?( \w+)?|totale|sum|summe|gesamt|average|mean):?", re.IGNORECASE)


@dataclass(frozen=True)
class Sheet:
    style: SheetStyle
    # There is a name for each position. It is empty for a column without one, such as pandas' index.
    names: Sequence[str]
    # This many lines come before the first row. The header is the last of them.
    header_lines: int
    # These are the rows above the header that are not blank.
    titles: Sequence[str]
    has_spaces_after_delimiters: bool
    # These look like the word in a row of totals, but several rows have them.
    ordinary_words: frozenset[str]

    def parse(self, lines: Iterable[str]) -> Any:
        spaces = self.has_spaces_after_delimiters
        return csv.reader(lines, delimiter=self.style.delimiter, skipinitialspace=spaces, strict=True)

    def is_header(self, cells: Sequence[str]) -> bool:
        """Files that were joined by `cat` repeat the header. A header of one name, or of numbers, could be a row."""
        if len(cells) != len(self.names) or len(cells) == 1 or _clean_name(cells[-1]) != self.names[-1]:
            return False
        return _names(cells) == self.names and not all(map(is_number, cells))

    def may_be_footer(self, cells: Sequence[str]) -> bool:
        """Returns whether a row is totals or a remark, if no ordinary row follows it."""
        filled = (cell.strip() for cell in cells if cell.strip())
        first = next(filled)
        if _TOTAL.fullmatch(first) and first not in self.ordinary_words:
            return any(is_number(cell) and cell.lower() not in MISSING for cell in filled)
        return next(filled, None) is None and len(self.style.columns) > 1 and not is_number(first)


def find_sheet(lines: list[str], origin: object) -> Sheet | None:
    """Takes the first lines of a file. Returns None if they are all blank."""
    declared = _DECLARED_DELIMITER.fullmatch(lines[0]) if lines else None
    if declared:
        lines = ["\n", *lines[1:]]
    delimiter = declared[1] if declared else _choose_delimiter(lines)
    numbered_rows = list(_filled_rows(lines, delimiter, skips_spaces=True))
    if not numbered_rows:
        return None
    rows = [cells for cells, _ in numbered_rows]
    position = _header_position(rows)
    header_lines = numbered_rows[position][1]
    names = _names(rows[position])
    if _is_row_of_numbers(names):
        raise JobError(
            f"{origin} has no header: line {header_lines} holds only numbers ({format_list(names, 4)}). "
            "Add a line with a name for each column."
        )
    body = [cells for cells in rows[position + 1 :] if cells != rows[position]]
    word_counts = Counter(cell.strip() for cells in body for cell in cells[:2] if _TOTAL.fullmatch(cell.strip()))
    while len(body) > 1 and len(names) > 1 and _is_summary(body[-1], word_counts):
        body.pop()
    cells_by_position = itertools.zip_longest(*body, fillvalue="")
    padded = itertools.chain(cells_by_position, itertools.repeat(()))
    columns = {name: ColumnStyle.of(cells) for name, cells in zip(names, padded, strict=False) if name}
    header_text = lines[header_lines - 1].rstrip()
    return Sheet(
        style=SheetStyle(columns, delimiter),
        names=names,
        header_lines=header_lines,
        titles=[" ".join(filter(None, cells)) for cells in rows[:position]],
        has_spaces_after_delimiters=0 < header_text.count(delimiter) == header_text.count(f"{delimiter} "),
        ordinary_words=frozenset(word for word, count in word_counts.items() if count > 1),
    )


def _is_summary(cells: Sequence[str], word_counts: Counter[str]) -> bool:
    """A footer's words must not make a column of numbers pass for text."""
    filled = [cell.strip() for cell in cells if cell.strip()]
    return len(filled) == 1 or word_counts[filled[0]] == 1


def _filled_rows(lines: list[str], delimiter: str, skips_spaces: bool) -> Iterator[tuple[list[str], int]]:
    """Yields each row that is not blank, with the number of its last line. Faults are named when the rows are read."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=skips_spaces)
    with suppress(csv.Error):
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield cells, reader.line_num


def _choose_delimiter(lines: list[str]) -> str:
    """Returns the delimiter that gives the most rows one width, below a header of that width."""
    shares = {}
    undividing = []
    for delimiter in _DELIMITERS:
        numbered_rows = itertools.islice(_filled_rows(lines, delimiter, skips_spaces=True), _ROWS_TO_CHOOSE_DELIMITER)
        rows = [cells for cells, _ in numbered_rows]
        widths = Counter(len(cells) for cells in rows if len(cells) > 1)
        if not widths:
            undividing.append(delimiter)
            continue
        position = _header_position(rows)
        # In a file of one column, a delimiter divides some values by chance, but not the header.
        if len(rows[position]) > 1 and not (position and _is_row_of_numbers(_names(rows[position]))):
            shares[delimiter] = max(widths.values()) / len(rows)
    return max(shares, key=shares.__getitem__, default=undividing[0] if undividing else ",")


def _header_position(rows: list[list[str]]) -> int:
    """The header is the first row that fills the columns which most rows fill. A title fills only a few of them."""
    sample = rows[:_ROWS_TO_CHOOSE_DELIMITER]
    filled_by_row = [{position for position, cell in enumerate(cells) if cell.strip()} for cells in sample]
    # Titles are left out of the count by looking at the later half of the rows.
    later_rows = filled_by_row[len(sample) // 2 :]
    counts = Counter(position for filled in later_rows for position in filled)
    usual = {position for position, count in counts.items() if count >= len(later_rows) / 2}
    candidates = list(enumerate(filled_by_row[:_MAX_TITLE_ROWS]))
    for position, filled in candidates:
        if sum(is_number(sample[position][column]) for column in filled) > len(filled) / 2:
            break
        # The first column may be an index without a name.
        if filled >= usual - {0}:
            return position
    return next((position for position, filled in candidates if len(filled & usual) > len(usual) / 2), 0)


def _is_row_of_numbers(names: Sequence[str]) -> bool:
    """pandas names its columns 0, 1, 2 and so on by default."""
    given = [name for name in names if name.lower() not in MISSING]
    is_counting = len(given) > 2 and given == [str(number) for number in range(len(given))]
    return bool(given) and all(map(is_number, given)) and not is_counting


def _names(cells: Sequence[str]) -> list[str]:
    names = [_clean_name(cell) for cell in cells]
    # NumPy's `savetxt` writes the header as a comment.
    return [names[0].removeprefix("# "), *names[1:]]


def _clean_name(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFC", cell.removeprefix("\ufeff")).split())
