"""Converts a block of rows to the ragged columns of a store, and counts what was noticed in them."""

from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from raytrain_app.core.batch import Arrays
from raytrain_app.core.spec import Sequences
from raytrain_app.core.tokens import IGNORE_INDEX
from raytrain_app.data.findings import Finding, with_findings
from raytrain_app.data.formats.records import TEXT_COLUMNS, Rows
from raytrain_app.data.formats.sequences import suspects
from raytrain_app.data.formats.sequences.columns import (
    ANSWER_MASKS,
    TOKEN_COLUMNS,
    Record,
    WarnFn,
    extra_columns,
    integer_lists,
    significant_unread_columns,
)
from raytrain_app.data.formats.sequences.corrections import NOT_BYTES, describe_correction
from raytrain_app.data.formats.sequences.shapes import INPUT_IDS, SHAPES, RowEncoder, Shape, Texts
from raytrain_app.data.formats.sequences.targets import TokenRow, build_token_row
from raytrain_app.data.store import RAGGED
from raytrain_app.errors import JobError, format_list
from raytrain_app.utils.tokenizer import BYTE_TOKENIZER, Tokenizer, tokenizer_fingerprint

# Token ids and positions are stored as int32.
_INT32_LIMIT = 2**31


def sequence_settings(layout: Sequences) -> dict[str, Any]:
    """Returns all that decides a source's store, apart from the source's own files."""
    return asdict(layout) | {"tokenizer_fingerprint": tokenizer_fingerprint(layout.tokenizer)}


@dataclass(frozen=True)
class SequenceConverter:
    """Converts rows to the ragged columns of a store.

    Those are `input_ids`, `shift_labels` of the same length with every mask applied, the extra token columns, and
    `position_ids`. That last one is empty in a row whose positions are 0, 1, 2 and so on.
    """

    layout: Sequences
    extra_columns: tuple[str, ...]
    tokenizer_fingerprint: str
    # These describe the source's first rows, so that every block is judged alike.
    first_shape: str
    guessed_pad_id: int | None
    # This is used in place of the layout's tokenizer, where there is no job to name one.
    stand_in: Tokenizer | None = None

    @classmethod
    def from_head(cls, head: Rows, layout: Sequences, stand_in: Tokenizer | None = None) -> "SequenceConverter":
        """Returns a converter for the columns that the source's first rows have."""
        _check_has_text(head)
        fingerprint = tokenizer_fingerprint(layout.tokenizer)
        encoder = RowEncoder(
            layout.tokenizer, fingerprint, trains_on_answers=layout.train_on == "auto", stand_in=stand_in
        )
        record = _read_records(head, TOKEN_COLUMNS)[0]
        texts = _read_texts(head)[0]
        try:
            first_shape = _describe_shape(encoder.shape_of(record, texts), record)
        except JobError:
            raise
        except ValueError as error:
            raise head.error(0, str(error)) from None
        return cls(
            layout=layout,
            extra_columns=extra_columns(head),
            tokenizer_fingerprint=fingerprint,
            first_shape=first_shape,
            guessed_pad_id=suspects.guess_pad_id(integer_lists(head, "input_ids")),
            stand_in=stand_in,
        )

    def __call__(self, rows: Rows) -> Arrays:
        self._check_columns(rows)
        encoder = RowEncoder(
            self.layout.tokenizer,
            self.tokenizer_fingerprint,
            trains_on_answers=self.layout.train_on == "auto",
            stand_in=self.stand_in,
        )
        records = _read_records(rows, (*TOKEN_COLUMNS, *self.extra_columns))
        names = ("input_ids", "shift_labels", "position_ids", *self.extra_columns)
        stored = {name: np.empty(len(records), object) for name in names}
        tally = _Tally(rows)
        for position, (record, texts) in enumerate(zip(records, _read_texts(rows), strict=True)):
            doubts: list[str] = []
            try:
                row = self._convert_row(record, texts, encoder, doubts.append)
                correction = describe_correction(record, texts, row, encoder, self.layout.truncate)
            except JobError:
                # A JobError is a ValueError too, but it comes from the tokenizer and is not this row's fault.
                raise
            except ValueError as error:
                raise rows.error(position, str(error)) from None
            values = {"input_ids": row.input_ids, "shift_labels": row.targets, "position_ids": row.position_ids}
            values |= {name: _extra_values(record, name) for name in self.extra_columns}
            for name, column in stored.items():
                column[position] = np.asarray([] if values[name] is None else values[name], np.int32)
            tally.add(position, doubts, correction)
        block = {name + RAGGED: column for name, column in stored.items()}
        findings = [*_column_findings(rows), *tally.findings()]
        if self.layout.tokenizer != BYTE_TOKENIZER and any("input_ids" not in record for record in records):
            findings.append(Finding(NOT_BYTES, is_correction=True))
        return with_findings(block, findings)

    def _check_columns(self, rows: Rows) -> None:
        _check_has_text(rows)
        if new_columns := set(extra_columns(rows)) - set(self.extra_columns):
            raise JobError(
                f"{rows.origin} has {min(new_columns)}, which the source's first rows lack. Give it to them too."
            )

    def _convert_row(self, record: Record, texts: Texts, encoder: RowEncoder, warn: WarnFn) -> TokenRow:
        """Returns one row as it is stored. A `ValueError` says what is wrong with the row."""
        shape = encoder.shape_of(record, texts)
        if (description := _describe_shape(shape, record)) != self.first_shape:
            warn(
                f"The first row has {self.first_shape}, and other rows have {description}. Each is read by the rules "
                "for its own columns. If that is meant, give each kind its own entry in data.sources."
            )
        record = record | encoder.encode(shape, record, texts, warn)
        whole_row = build_token_row(record, encoder.trains_on_answers, warn)
        suspects.check_labels(record, warn)
        if shape == INPUT_IDS:
            suspects.check_edges(whole_row, encoder, self.guessed_pad_id, warn)
        if not whole_row.target_count and not any(name in record for name in self.extra_columns):
            warn(_describe_untrained_row(record, encoder.trains_on_answers))

        row = self._truncate(whole_row, record, warn)
        self._check_length(row)
        self._check_range(row.input_ids, "input_ids")
        self._check_range(row.targets[row.targets != IGNORE_INDEX], "the labels")
        return row

    def _truncate(self, whole_row: TokenRow, record: Record, warn: WarnFn) -> TokenRow:
        length = self.layout.truncate
        if not length or len(whole_row.input_ids) <= length:
            return whole_row
        # As in trl, labels are cut before they are shifted. `shift_labels` give the last position a target of its own.
        row = whole_row.truncated(length, keeps_last_target="shift_labels" in record)
        if whole_row.target_count and not row.target_count:
            warn(f"task.max_length cuts rows to {length:,} tokens, and some lose every token that is trained on.")
        elif row.target_count < whole_row.target_count:
            warn(f"task.max_length cuts rows to {length:,} tokens, so their ends are not trained on.")
        return row

    def _check_length(self, row: TokenRow) -> None:
        max_length = self.layout.longest
        if row.position_ids is not None:
            limit = max_length or _INT32_LIMIT
            if row.position_ids.max() >= limit:
                raise ValueError(
                    f"a sequence in it reaches position {row.position_ids.max()}, and the model takes {limit} tokens"
                )
        elif max_length and len(row.input_ids) > max_length:
            raise ValueError(
                f"it has {len(row.input_ids)} tokens, and the model takes {max_length}; task.max_length cuts rows"
            )

    def _check_range(self, token_ids: np.ndarray, name: str) -> None:
        vocabulary = self.layout.vocabulary or _INT32_LIMIT
        bad_ids = token_ids[(token_ids < 0) | (token_ids >= vocabulary)]
        if len(bad_ids):
            raise ValueError(f"the token id {bad_ids[0]} in {name} is out of range, which is 0 to {vocabulary - 1}")


class _Tally:
    """Counts the rows of a block to which each doubt and each correction applies."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        # The keys are a text, and whether it is a correction.
        self._counts: Counter[tuple[str, bool]] = Counter()
        self._first_positions: dict[tuple[str, bool], int] = {}

    def add(self, position: int, doubts: list[str], correction: str | None) -> None:
        keys = [(doubt, False) for doubt in dict.fromkeys(doubts)]
        if correction:
            keys.append((correction, True))
        for key in keys:
            self._counts[key] += 1
            self._first_positions.setdefault(key, position)

    def findings(self) -> list[Finding]:
        # The cache keeps a finding after its file has moved, so only the file's name is given.
        origin = getattr(self._rows.origin, "name", self._rows.origin)
        findings = []
        for (text, is_correction), count in self._counts.items():
            row_name = self._rows.row_names[self._first_positions[text, is_correction]]
            findings.append(Finding(text, rows=count, example=f"{origin}, row {row_name}", is_correction=is_correction))
        return findings


def _read_records(rows: Rows, names: tuple[str, ...]) -> list[Record]:
    return _by_row({name: integer_lists(rows, name) for name in names if name in rows.table.column_names}, rows)


def _read_texts(rows: Rows) -> list[dict[str, Any]]:
    return _by_row({name: rows.python_values(name) for name in TEXT_COLUMNS if name in rows.table.column_names}, rows)


def _by_row(columns: dict[str, list[Any]], rows: Rows) -> list[dict[str, Any]]:
    """Returns a dict for each row, with the columns in which that row has a value."""
    return [
        {name: values[position] for name, values in columns.items() if values[position] is not None}
        for position in range(len(rows.table))
    ]


def _extra_values(record: Record, name: str) -> np.ndarray | None:
    """Returns a row's values in an extra token column. If it has one for each id, it loses the padding with them."""
    values = record.get(name)
    mask = record.get("attention_mask")
    if values is None or mask is None or len(values) != len(mask):
        return values
    return values[mask != 0]


def _check_has_text(rows: Rows) -> None:
    if any(set(shape) <= set(rows.table.column_names) for shape in SHAPES):
        return
    raise JobError(
        f"{rows.origin} has no column input_ids, text or messages, and not both prompt and completion. Its columns are "
        f"{format_list(rows.all_column_names)}. Name a question prompt and its answer completion, a whole document "
        "text, or a conversation messages."
    )


def _describe_shape(shape: Shape, record: Record) -> str:
    return " and ".join([*shape, *(name for name in ANSWER_MASKS if name in record)])


def _describe_untrained_row(record: Record, trains_on_answers: bool) -> str:
    if trains_on_answers and any(name in record for name in ANSWER_MASKS):
        return "Rows that mark no answer have no token to train on. Remove them, or set task.train_on to all."
    return "Rows that are fully masked or shorter than two tokens have no token to train on. Repair or remove them."


def _column_findings(rows: Rows) -> list[Finding]:
    names = significant_unread_columns(rows)
    if not names:
        return []
    return [
        Finding(
            f"These columns are not read: {format_list(names)}. Text is read from input_ids, prompt and completion, "
            f"messages or text, and masks from labels, loss_mask, attention_mask, {' and '.join(ANSWER_MASKS)}. "
            "Rename or remove the columns."
        )
    ]
