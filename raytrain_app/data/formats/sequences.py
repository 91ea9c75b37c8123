"""Converts rows of token ids or of text to token sequences of any lengths."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pyarrow as pa

from raytrain_app.core.batch import Arrays
from raytrain_app.core.spec import Sequences
from raytrain_app.core.tokens import IGNORE_INDEX, next_token_targets
from raytrain_app.data.formats.parquet import is_list, is_numeric, plain_column
from raytrain_app.data.formats.records import Rows
from raytrain_app.data.store import RAGGED
from raytrain_app.errors import JobError, format_list
from raytrain_app.utils.tokenizer import Tokenizer

# These columns are combined into the stored `input_ids` and `shift_labels`.
_STANDARD_COLUMNS = ("input_ids", "labels", "shift_labels", "loss_mask")
# A column `NAME_labels` adds the token kind NAME, so these two would clash with the built-in kinds.
_RESERVED_COLUMNS = {"foundation_labels", "image_decoder_labels"}
# Token ids are stored as int32.
_MAX_VOCABULARY = 2**31
# From here on, float64 cannot hold every whole number.
_MAX_EXACT_FLOAT = 2**53

# One row's values by column. A value is None if the row does not have it.
_Record = dict[str, np.ndarray | None]

_load_tokenizer: Callable[[str], Tokenizer] = lru_cache(Tokenizer)


def is_sequence_column(name: str) -> bool:
    """Returns whether a task that reads token sequences uses the column."""
    return name in _STANDARD_COLUMNS or name == "text" or _is_extra_column(name)


def _is_extra_column(name: str) -> bool:
    """Returns whether the column holds a further token kind. Such a column is stored as it is."""
    if name in _STANDARD_COLUMNS:
        return False
    return name == "image_output_mask" or name.endswith("_labels")


@dataclass(frozen=True)
class SequenceConverter:
    """Converts rows to the ragged columns of a store.

    Those are `input_ids`, `shift_labels` of the same length with every mask applied, and the extra token columns.
    """

    layout: Sequences
    extra_columns: tuple[str, ...]

    @classmethod
    def from_head(cls, head: Rows, layout: Sequences) -> "SequenceConverter":
        """Returns a converter for the columns that the source's first rows have."""
        return cls(layout, _extra_columns(head))

    def __call__(self, rows: Rows) -> Arrays:
        self._check_columns(rows)
        row_count = len(rows.table)
        columns = {name: _integer_lists(rows, name) for name in (*_STANDARD_COLUMNS, *self.extra_columns)}
        texts = rows.table["text"].to_pylist() if "text" in rows.table.column_names else [None] * row_count
        stored = {name: np.empty(row_count, object) for name in ("input_ids", "shift_labels", *self.extra_columns)}
        for position, text in enumerate(texts):
            record = {name: values[position] for name, values in columns.items()}
            try:
                record.update(self._inputs_and_targets(record, text))
            except JobError:
                # A JobError is a ValueError too, but it comes from loading the tokenizer and is not this row's fault.
                raise
            except ValueError as error:
                raise rows.error(position, str(error)) from None
            for name, column in stored.items():
                values = record[name]
                column[position] = np.asarray([] if values is None else values, np.int32)
        return {name + RAGGED: column for name, column in stored.items()}

    def _check_columns(self, rows: Rows) -> None:
        names = rows.table.column_names
        if "input_ids" not in names and "text" not in names:
            raise JobError(
                f"{rows.origin} has no column input_ids or text. Rename one of: {format_list(rows.all_column_names)}."
            )
        if new_columns := set(_extra_columns(rows)) - set(self.extra_columns):
            raise JobError(
                f"{rows.origin} has {min(new_columns)}, which the source's first rows lack. Give it to them too."
            )

    def _inputs_and_targets(self, record: _Record, text: object) -> _Record:
        """Returns one row's `input_ids` and `shift_labels`. A `ValueError` says what is wrong with the row."""
        input_ids = record["input_ids"]
        if input_ids is None:
            if not isinstance(text, str):
                raise ValueError("it has no input_ids and no text")
            tokenizer = _load_tokenizer(self.layout.tokenizer)
            input_ids = np.array(tokenizer.encode(text, add_eos=True), np.int64)
        targets = _next_token_targets(record, input_ids)

        input_ids = input_ids[: self.layout.truncate]
        targets = targets[: self.layout.truncate]
        max_length = self.layout.longest
        if max_length and len(input_ids) > max_length:
            raise ValueError(
                f"it has {len(input_ids)} tokens, and the model takes {max_length}; task.max_length cuts rows"
            )
        self._check_range(input_ids, "input_ids")
        self._check_range(targets[targets != IGNORE_INDEX], "the labels")
        return {"input_ids": input_ids, "shift_labels": targets}

    def _check_range(self, token_ids: np.ndarray, name: str) -> None:
        vocabulary = self.layout.vocabulary or _MAX_VOCABULARY
        bad_ids = token_ids[(token_ids < 0) | (token_ids >= vocabulary)]
        if len(bad_ids):
            raise ValueError(f"the token id {bad_ids[0]} in {name} is out of range, which is 0 to {vocabulary - 1}")


def _next_token_targets(record: _Record, input_ids: np.ndarray) -> np.ndarray:
    """Returns the token that each position must predict, or `IGNORE_INDEX` where it predicts none."""
    length = len(input_ids)
    # `shift_labels` may leave out the last position, which has no next token.
    allowed_lengths = {"labels": (length,), "shift_labels": (length, length - 1)}
    for name, allowed in allowed_lengths.items():
        values = record[name]
        if values is not None and len(values) not in allowed:
            raise ValueError(f"{name} has {len(values)} values and input_ids has {length}")

    labels = input_ids if record["labels"] is None else record["labels"]
    shifted = next_token_targets(record | {"labels": labels})
    assert shifted is not None, "only a record without labels has no next tokens"
    targets = np.full(length, IGNORE_INDEX)
    targets[: len(shifted)] = shifted
    return targets


def _extra_columns(rows: Rows) -> tuple[str, ...]:
    names = sorted(name for name in rows.table.column_names if _is_extra_column(name))
    if reserved := _RESERVED_COLUMNS.intersection(names):
        raise JobError(f"{rows.origin}: {min(reserved)} names a built-in token kind. Rename that column.")
    return tuple(names)


def _integer_lists(rows: Rows, name: str) -> list[np.ndarray | None]:
    """Returns each row's list in a column as int64, or None for a row that has no list there."""
    if name not in rows.table.column_names or pa.types.is_null(rows.table[name].type):
        return [None] * len(rows.table)
    column = plain_column(rows.table, name)
    is_flat_list = is_list(column.type) and not is_list(column.type.value_type)
    if not is_flat_list or not is_numeric(column.type):
        raise rows.error(0, f"{name} holds {column.type}, and must be a flat list of whole numbers")

    row_ends = np.cumsum(column.value_lengths().fill_null(0).to_numpy())
    # Going through float64 turns a null into a NaN, so that one test finds nulls, fractions and huge numbers.
    values = np.asarray(column.flatten().to_numpy(zero_copy_only=False), np.float64)
    is_integer = (np.abs(values) < _MAX_EXACT_FLOAT) & (values == np.round(values))
    if not is_integer.all():
        bad_offset = np.argmin(is_integer)
        bad_value = values[bad_offset]
        description = "a null" if np.isnan(bad_value) else f"{bad_value:g}, which is not a token id"
        position = int(np.searchsorted(row_ends, bad_offset, side="right"))
        raise rows.error(position, f"{name} holds {description}")

    integers = values.astype(np.int64)
    row_bounds = itertools.pairwise([0, *row_ends])
    lists = []
    for is_null, (start, stop) in zip(column.is_null().to_pylist(), row_bounds, strict=True):
        lists.append(None if is_null else integers[start:stop])
    return lists
