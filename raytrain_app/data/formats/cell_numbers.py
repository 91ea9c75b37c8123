"""Reads numbers as a spreadsheet shows them: with a decimal comma, thousands separators, a percent or a currency."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable
from functools import lru_cache

DECIMAL_MARKS = (".", ",")
# These stand for a missing number, in lower case.
MISSING = frozenset({"", "na", "n/a", "#n/a", "#nv", "nan", "-nan", "null", "none", "-", "?"})

_WORDS = {"true": 1, "false": 0, "inf": math.inf, "-inf": -math.inf, "infinity": math.inf, "-infinity": -math.inf}
# These are a space, two no-break spaces, a thin space and two apostrophes.
_GROUP_SEPARATORS = " \u00a0\u202f\u2009'\u2019"
# This gives the plain form of a minus sign, and of the full-width digits and signs of East Asian keyboards.
_PLAIN_FORMS = {0x2212: "-"} | {0xFEE0 + ord(character): character for character in "0123456789+-.,%"}
# A formula that fails leaves a cell such as #DIV/0! or #NAME?.
_FORMULA_ERROR = re.compile(r"#[a-z/0]+[!?]")
_CURRENCY = re.compile(r"\s*[$€£¥₹]\s*")
_MAX_CACHED_CELLS = 1 << 16


def _pattern(mark: str) -> re.Pattern[str]:
    separators = re.escape(_GROUP_SEPARATORS + "".join(other for other in DECIMAL_MARKS if other != mark))
    grouped = rf"[1-9]\d{{0,2}}(?:[{separators}]\d{{3}})+"
    fraction = rf"(?:{re.escape(mark)}(?P<fraction>\d*))?"
    return re.compile(rf"(?P<sign>[+-]?)(?P<whole>{grouped}|\d*){fraction}(?P<exponent>e[+-]?\d+)?", re.ASCII)


_PATTERNS = {mark: _pattern(mark) for mark in DECIMAL_MARKS}
_PLAIN_PATTERNS = {mark: re.compile(rf"-?[0-9]+(?:[{mark}][0-9]+)?(?:[eE][+-]?[0-9]+)?") for mark in DECIMAL_MARKS}


@lru_cache(_MAX_CACHED_CELLS)
def read_number(cell: str, mark: str) -> float | None:
    """Returns a cell's value if it is a number with this decimal mark. A whole number is an int, and a gap is NaN."""
    text = cell.strip().lower().translate(_PLAIN_FORMS)
    if text in MISSING or _FORMULA_ERROR.fullmatch(text):
        return math.nan
    if text in _WORDS:
        return _WORDS[text]
    text = _CURRENCY.sub("", text, count=1)
    if text.startswith("(") and text.endswith(")"):
        # Accountants write a negative number in brackets, or with its sign at the end.
        text = "-" + text[1:-1]
    elif text.endswith("-"):
        text = "-" + text[:-1]
    is_percent = text.endswith("%")
    match = _PATTERNS[mark].fullmatch(text.removesuffix("%").rstrip())
    if match is None or not (match["whole"] or match["fraction"]):
        return None
    whole = match["sign"] + re.sub(r"\D", "", match["whole"])
    value = float(f"{whole}.{match['fraction'] or 0}{match['exponent'] or ''}")
    if is_percent:
        return value / 100
    is_whole = match["fraction"] is None and match["exponent"] is None and abs(value) < 2**63
    return int(whole) if is_whole else value


def is_number(cell: str) -> bool:
    """A missing number counts as one."""
    return any(read_number(cell, mark) is not None for mark in DECIMAL_MARKS)


def is_ambiguous(cell: str) -> bool:
    """Returns whether the two decimal marks give different values, as they do for `1,234`."""
    with_point = read_number(cell, ".")
    with_comma = read_number(cell, ",")
    return with_point is not None and with_comma is not None and abs(with_point - with_comma) > 0


def plain_mark(cells: Collection[str]) -> str | None:
    """Returns the decimal mark of cells that hold only plain numbers and show their mark. It is far faster to find."""
    for mark, pattern in _PLAIN_PATTERNS.items():
        if all(map(pattern.fullmatch, cells)) and any(mark in cell and not is_ambiguous(cell) for cell in cells):
            return mark
    return None


def evident_mark(cells: Iterable[str]) -> str | None:
    """Returns the decimal mark that most of the cells need, among those that only one mark can read."""
    votes: Counter[str] = Counter()
    for cell in cells:
        marks = [mark for mark in DECIMAL_MARKS if read_number(cell, mark) is not None]
        if len(marks) == 1:
            votes[marks[0]] += 1
    return max(votes, key=votes.__getitem__, default=None)


def currencies(cells: Iterable[str]) -> list[str]:
    return sorted({match[0].strip() for cell in cells if (match := _CURRENCY.search(cell))})
