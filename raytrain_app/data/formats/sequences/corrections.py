"""Finds the rows that the release of format version 1 stored differently, so that its runs can resume and say so."""

import numpy as np

from raytrain_app.data.formats.sequences.columns import ANSWER_MASKS, Record
from raytrain_app.data.formats.sequences.shapes import RowEncoder, Texts
from raytrain_app.data.formats.sequences.targets import TokenRow, labelled_targets

_CUT = "A row that task.max_length cuts is not trained on the first token beyond the cut."
# The cache does not know who chose the tokenizer. It keeps this for any text, and `job.defaults` decides if it applies.
NOT_BYTES = (
    "task.model has a tokenizer of its own, which encodes this text in place of UTF-8 bytes. "
    "Set task.tokenizer to bytes to keep those."
)


def describe_correction(
    record: Record, texts: Texts, row: TokenRow, encoder: RowEncoder, truncate: int | None
) -> str | None:
    """Says how `row` differs from what that release stored. It is None if they agree, or the release refused the row.

    That release read `input_ids` or else `text`, and applied only `labels`, `shift_labels` and `loss_mask`.
    """
    if "input_ids" not in record:
        text = texts.get("text")
        if not isinstance(text, str):
            return None
        shape = encoder.shape_of(record, texts)
        # Most rows are spared a second pass through the tokenizer.
        is_uncut = not truncate or len(row.input_ids) < truncate
        if shape == ("text",) and not record and is_uncut and encoder.tokenizer.is_plain(text):
            return None
        record = record | {"input_ids": np.array(encoder.tokenizer.encode(text, add_eos=True), np.int64)}
        if shape != ("text",):
            cause = f"Rows that have {' and '.join(shape)} as well as text are read from {' and '.join(shape)}."
        elif not np.array_equal(record["input_ids"][:truncate], row.input_ids):
            cause = "Start and end tokens are added to text as trl adds them, and never twice."
        else:
            cause = _describe_masks(record, row)
    else:
        cause = _describe_masks(record, row)

    has_same_ids = row.position_ids is None and np.array_equal(record["input_ids"][:truncate], row.input_ids)
    if has_same_ids and np.array_equal(labelled_targets(record)[:truncate], row.targets):
        return None
    return cause


def _describe_masks(record: Record, row: TokenRow) -> str:
    """Names the likely cause of a difference, in a row whose ids came from the same column in both releases."""
    causes = []
    if "attention_mask" in record and not record["attention_mask"].all():
        causes.append("Padding that attention_mask marks is removed, and is not trained on.")
    if "labels" not in record and "shift_labels" not in record:
        masks = [name for name in ANSWER_MASKS if name in record and not record[name].all()]
        causes += [f"Only the tokens that {name} marks are trained on." for name in masks]
    if row.position_ids is not None:
        causes.append("Rows keep their position_ids, and the sequences of a packed row are kept apart.")
    return " ".join(causes) or _CUT
