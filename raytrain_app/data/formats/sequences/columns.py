"""Says which columns a task that reads token sequences uses, and reads those that hold numbers."""

import difflib
import itertools
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raytrain_app.data.formats.parquet import is_list, is_numeric, plain_column
from raytrain_app.data.formats.records import TEXT_COLUMNS, Rows
from raytrain_app.errors import JobError

# These mark the tokens of the answers. The first is trl's name, and the second is that of `apply_chat_template`.
ANSWER_MASKS = ("completion_mask", "assistant_masks")
# These say outright which tokens are trained on.
EXPLICIT_LABELS = ("labels", "shift_labels", "loss_mask")
# These columns are combined into the stored `input_ids`, `shift_labels` and `position_ids`.
TOKEN_COLUMNS = ("input_ids", *EXPLICIT_LABELS, *ANSWER_MASKS, "attention_mask", "position_ids", "seq_lengths")
# Many tokenizers add this column and fill it with zeros. It is read only to see whether it holds anything else.
_TOKEN_TYPES = "token_type_ids"
# A column `NAME_labels` adds the token kind NAME, so these two would clash with the built-in kinds.
_RESERVED_COLUMNS = {"foundation_labels", "image_decoder_labels"}
# From here on, float64 cannot hold every whole number.
_MAX_EXACT_FLOAT = 2**53

# Other trainers would train on columns of these names, or change the loss by them.
_SIGNIFICANT_COLUMNS = frozenset(
    {
        *("instruction", "input", "inputs", "output", "outputs", "question", "query", "context", "system"),
        *("system_prompt", "history", "answer", "answers", "response", "responses", "solution", "target", "targets"),
        *("chosen", "rejected", "prompts", "completions", "message", "conversation", "functions", "documents"),
        *("weight", "weights", "loss_weight", "loss_weights", "sample_weight", "token_weights", "label_ids"),
        *("target_ids", "prompt_ids", "completion_ids", "decoder_input_ids", "inputs_embeds"),
        *("segment_ids", "sequence_ids", "document_ids", "seq_idx", "seq_lens", "positions", "cu_seqlens"),
        *("cu_seq_lens", "cu_seq_lens_q", "pixel_values", "image", "images", "video", "videos", "audio"),
        "input_features",
    }
)
# A name that is at least this similar to one of these is taken to be misspelt.
_OFTEN_MISSPELT = (*EXPLICIT_LABELS, *ANSWER_MASKS, "attention_mask", "position_ids", "chat_template_kwargs")
_MISSPELLING_SIMILARITY = 0.85
# These look significant by the rules above, and are not.
_HARMLESS_COLUMNS = ("special_tokens_mask",)

# One row's lists of numbers, by column. It lacks the columns in which the row has none.
Record = dict[str, np.ndarray]
# Takes a doubt about the current row, as whole sentences.
WarnFn = Callable[[str], None]


def is_sequence_column(name: str) -> bool:
    """Returns whether a task that reads token sequences uses the column."""
    return name in (*TOKEN_COLUMNS, *TEXT_COLUMNS, _TOKEN_TYPES) or _is_extra_column(name)


def _is_extra_column(name: str) -> bool:
    """Returns whether the column holds a further token kind. Such a column is stored as it is."""
    if name in TOKEN_COLUMNS:
        return False
    return name == "image_output_mask" or name.endswith("_labels")


def significant_unread_columns(rows: Rows) -> list[str]:
    """Returns the columns that are not read, although their names suggest that they are meant to affect training."""
    names = [name for name in rows.all_column_names if not is_sequence_column(name) and _looks_significant(name)]
    if "text" in rows.all_column_names and "label" in names:
        # Beside text, that is the class of a document, and not a misspelling of `labels`.
        names.remove("label")
    if _TOKEN_TYPES in rows.table.column_names and _has_nonzero(plain_column(rows.table, _TOKEN_TYPES)):
        names.append(_TOKEN_TYPES)
    return sorted(names)


def _looks_significant(name: str) -> bool:
    name = name.strip().lower()
    if name in _HARMLESS_COLUMNS:
        return False
    if name in _SIGNIFICANT_COLUMNS or is_sequence_column(name) or name.endswith(("mask", "masks")):
        return True
    return bool(difflib.get_close_matches(name, _OFTEN_MISSPELT, cutoff=_MISSPELLING_SIMILARITY))


def _has_nonzero(column: pa.Array) -> bool:
    while is_list(column.type):
        column = column.flatten()
    return not is_numeric(column.type) or bool(pc.any(column.cast(pa.bool_())).as_py())


def extra_columns(rows: Rows) -> tuple[str, ...]:
    """Returns the columns that hold further token kinds."""
    names = sorted(name for name in rows.table.column_names if _is_extra_column(name))
    if reserved := _RESERVED_COLUMNS.intersection(names):
        raise JobError(f"{rows.origin}: {min(reserved)} names a built-in token kind. Rename that column.")
    return tuple(names)


def integer_lists(rows: Rows, name: str) -> list[np.ndarray | None]:
    """Returns each row's list in a column as int64, or None for a row that has no list there."""
    if name not in rows.table.column_names or pa.types.is_null(rows.table[name].type):
        return [None] * len(rows.table)
    column = plain_column(rows.table, name)
    if _is_batch_of_one(column):
        column = column.flatten()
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
        description = "a null" if np.isnan(bad_value) else f"{bad_value:g}, which is not a whole number"
        position = int(np.searchsorted(row_ends, bad_offset, side="right"))
        raise rows.error(position, f"{name} holds {description}")

    integers = values.astype(np.int64)
    row_bounds = itertools.pairwise([0, *row_ends])
    lists = []
    for is_null, (start, stop) in zip(column.is_null().to_pylist(), row_bounds, strict=True):
        lists.append(None if is_null else integers[start:stop])
    return lists


def _is_batch_of_one(column: pa.Array) -> bool:
    """Returns whether each row is a list that holds one list, as a tokenizer gives it with `return_tensors`."""
    if not is_list(column.type) or not is_list(column.type.value_type):
        return False
    return bool((column.value_lengths().fill_null(0).to_numpy() == 1).all())
