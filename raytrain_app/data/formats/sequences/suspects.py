"""Looks for the usual mistakes in rows that were tokenized elsewhere. None of them changes how a row is read."""

from collections.abc import Iterable

import numpy as np

from raytrain_app.core.tokens import IGNORE_INDEX
from raytrain_app.data.formats.sequences.columns import Record, WarnFn
from raytrain_app.data.formats.sequences.shapes import RowEncoder
from raytrain_app.data.formats.sequences.targets import TokenRow

# Fewer labels than this can agree with their neighbours by chance.
_MIN_LABELS_TO_COMPARE = 4
# Without a tokenizer, an id is taken to be padding if half of the rows have a run of it that is this long.
_MIN_GUESSED_RUN = 3


def guess_pad_id(rows: Iterable[np.ndarray | None]) -> int | None:
    """Returns the id with which rows of one length seem to be filled up, judging by runs of different lengths."""
    present = [row for row in rows if row is not None and len(row)]
    if len({len(row) for row in present}) != 1:
        return None
    for oriented in (present, [row[::-1] for row in present]):
        runs = [(int(row[0]), _leading_run(row)) for row in oriented]
        long_runs = [(token_id, length) for token_id, length in runs if length >= _MIN_GUESSED_RUN]
        token_ids = {token_id for token_id, _ in long_runs}
        if len(token_ids) == 1 and len(set(long_runs)) > 1 and 2 * len(long_runs) >= len(runs):
            return token_ids.pop()
    return None


def check_edges(row: TokenRow, encoder: RowEncoder, guessed_pad_id: int | None, warn: WarnFn) -> None:
    """Warns of padding that is trained on, and of a doubled start token."""
    ids = row.input_ids
    if len(ids) < 2:
        return
    # Only a row that starts or ends in a pair of equal ids needs the tokenizer.
    pair_starts = [start for start in (0, len(ids) - 2) if ids[start] == ids[start + 1]]
    if not pair_starts:
        return
    pad_ids = {guessed_pad_id}
    if tokenizer := encoder.optional_tokenizer:
        # A tokenizer without a padding token is usually told to pad with its end token.
        pad_ids |= {tokenizer.pad_token_id, tokenizer.eos_token_id}
        if ids[0] == ids[1] == tokenizer.bos_token_id and ids[0] not in pad_ids:
            warn(
                f"Rows begin with the start token {ids[0]} twice. If they were tokenized from text that already had "
                "it, tokenize them again with add_special_tokens=False."
            )
    for start in pair_starts:
        if ids[start] in pad_ids and row.targets[start] == ids[start]:
            warn(
                f"Rows start or end in a run of the token {ids[start]}, which looks like padding and is trained on. "
                "Add an attention_mask that is 0 there, or remove the padding."
            )


def check_labels(record: Record, warn: WarnFn) -> None:
    """Warns of labels that are shifted once too often or not at all, and of a `loss_mask` that holds weights."""
    ids = record["input_ids"]
    if "shift_labels" in record:
        labels = record["shift_labels"]
        if _copies(labels, ids) and not _copies(labels, ids[1:]):
            warn("shift_labels equal input_ids, so the model learns to repeat its input. Name the column labels.")
    elif "labels" in record:
        labels = record["labels"]
        if not _copies(labels, ids) and _copies(labels, ids[1:]):
            warn(
                "labels are already shifted by one token, and are shifted again, so the model learns to skip a token. "
                "Name the column shift_labels."
            )
    if "loss_mask" in record and not np.isin(record["loss_mask"], (0, 1)).all():
        warn("loss_mask holds values other than 0 and 1. They are not weights, and each counts as 1.")


def _copies(labels: np.ndarray, ids: np.ndarray) -> bool:
    """Returns whether enough labels count, and each of them equals the id at the same position."""
    length = min(len(labels), len(ids))
    counted = np.flatnonzero(labels[:length] != IGNORE_INDEX)
    return len(counted) >= _MIN_LABELS_TO_COMPARE and np.array_equal(labels[counted], ids[counted])


def _leading_run(ids: np.ndarray) -> int:
    """Returns how many ids at the start equal the first."""
    differs = ids != ids[0]
    return int(differs.argmax()) if differs.any() else len(ids)
