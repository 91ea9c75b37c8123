"""Token sequences of any lengths, from ids or from text."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pyarrow as pa

from raytrain_app.core.batch import Arrays
from raytrain_app.core.spec import Sequences
from raytrain_app.core.tokens import IGNORE_INDEX, next_tokens
from raytrain_app.data.formats.parquet import is_list, is_numeric
from raytrain_app.data.formats.records import Rows
from raytrain_app.data.store import RAGGED
from raytrain_app.errors import JobError, format_list
from raytrain_app.utils.tokenizer import Tokenizer

_OWN = ("input_ids", "labels", "shift_labels", "loss_mask")
Record = dict[str, np.ndarray | None]


@dataclass(frozen=True)
class SequenceColumns:
    """Stores `input_ids`, `shift_labels` of the same length with every mask applied, and other token columns."""

    layout: Sequences
    others: tuple[str, ...]

    @staticmethod
    def wanted(name: str) -> bool:
        return name in (*_OWN, "text", "image_output_mask") or name.endswith("_labels")

    @classmethod
    def like(cls, head: Rows, layout: Sequences) -> "SequenceColumns":
        return cls(layout, _others(head))

    def __call__(self, rows: Rows) -> Arrays:
        names = rows.table.column_names
        if "input_ids" not in names and "text" not in names:
            raise JobError(
                f"{rows.where} has no column input_ids or text. Rename one of: {format_list(rows.available)}."
            )
        if late := {*_others(rows)} - {*self.others}:
            raise JobError(f"{rows.where} has {min(late)}, which the source's first rows lack. Give it to them too.")
        columns = {name: _lists(rows, name) for name in (*_OWN, *self.others)}
        texts = rows.table["text"].to_pylist() if "text" in names else [None] * len(rows.table)
        stored = {name: np.empty(len(texts), object) for name in ("input_ids", "shift_labels", *self.others)}
        for position, text in enumerate(texts):
            record = {name: values[position] for name, values in columns.items()}
            try:
                record |= self._sequence(record, text)
            except JobError:
                raise
            except ValueError as error:
                raise rows.error(position, str(error)) from None
            for name, values in stored.items():
                values[position] = np.asarray([] if record[name] is None else record[name], np.int32)
        return {name + RAGGED: values for name, values in stored.items()}

    def _sequence(self, record: Record, text: object) -> Record:
        layout, ids = self.layout, record["input_ids"]
        if ids is None and not isinstance(text, str):
            raise ValueError("it has no input_ids and no text")
        if ids is None:
            ids = np.array(_tokenizer(layout.tokenizer).encode(str(text), end=True), np.int64)
        for name in ("labels", "shift_labels"):
            lengths = (len(ids), len(ids) - 1) if name == "shift_labels" else (len(ids),)
            if (values := record[name]) is not None and len(values) not in lengths:
                raise ValueError(f"{name} has {len(values)} values and input_ids has {len(ids)}")
        shifted = next_tokens(record | {"labels": ids if record["labels"] is None else record["labels"]})
        assert shifted is not None
        targets = np.full(len(ids), IGNORE_INDEX)
        targets[: len(shifted)] = shifted
        ids, targets = ids[: layout.truncate], targets[: layout.truncate]
        if len(ids) > (layout.longest or len(ids)):
            raise ValueError(
                f"it has {len(ids)} tokens, and the model takes {layout.longest}; task.max_length cuts rows"
            )
        limit = layout.vocabulary or 2**31
        for name, values in (("input_ids", ids), ("the labels", targets[targets != IGNORE_INDEX])):
            if len(wrong := values[(values < 0) | (values >= limit)]):
                raise ValueError(f"the token id {wrong[0]} in {name} is out of range, which is 0 to {limit - 1}")
        return {"input_ids": ids, "shift_labels": targets}


_tokenizer: Callable[[str], Tokenizer] = lru_cache(Tokenizer)


def _others(rows: Rows) -> tuple[str, ...]:
    names = rows.table.column_names
    others = tuple(sorted(name for name in names if SequenceColumns.wanted(name) and name not in (*_OWN, "text")))
    if clash := {"foundation_labels", "image_decoder_labels"} & {*others}:
        raise JobError(f"{rows.where}: {min(clash)} names a built-in token kind. Rename that column.")
    return others


def _lists(rows: Rows, name: str) -> list[np.ndarray | None]:
    """Each row's whole numbers, or None where it has no value."""
    if name not in rows.table.column_names or pa.types.is_null(rows.table[name].type):
        return [None] * len(rows.table)
    column = rows.table[name].combine_chunks()
    column = getattr(column, "storage", column)
    if not (is_list(column.type) and is_numeric(column.type)) or is_list(column.type.value_type):
        raise rows.error(0, f"{name} holds {column.type}, and must be a flat list of whole numbers")
    ends = np.cumsum(column.value_lengths().fill_null(0).to_numpy())
    values = np.asarray(column.flatten().to_numpy(zero_copy_only=False), np.float64)  # a null becomes NaN
    if len(odd := np.flatnonzero(~(np.abs(values) < 2**53) | (values != np.round(values)))):
        what = "a null" if np.isnan(values[odd[0]]) else f"{values[odd[0]]:g}, which is not a token id"
        raise rows.error(int(np.searchsorted(ends, odd[0], side="right")), f"{name} holds {what}")
    whole, spans = values.astype(np.int64), itertools.pairwise([0, *ends])
    return [None if null else whole[a:b] for null, (a, b) in zip(column.is_null().to_pylist(), spans, strict=True)]
