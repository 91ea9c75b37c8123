"""Builds a batch from rows of a store of token sequences: its inputs, masks and token counts."""

from collections.abc import Sequence

import numpy as np

from raytrain_app.core.batch import Batch
from raytrain_app.core.spec import DataSpec
from raytrain_app.core.tokens import IGNORE_INDEX, token_masks
from raytrain_app.data.collate import row_tags
from raytrain_app.data.source import PreparedSource
from raytrain_app.data.store import RAGGED, Store, end_column, length_column
from raytrain_app.errors import JobError

_POSITIONS = "position_ids"


def collate_sequences(store: Store, rows: np.ndarray, spec: DataSpec, context_length: int | None = None) -> Batch:
    """Returns token sequences as a batch, with each column padded to its longest row.

    No position reaches `context_length`, not even in the padding.
    """
    batch = Batch(inputs={}, masks={}, tokens={}, tags=row_tags(rows))
    for name in spec.columns:
        stored_name = name + RAGGED
        if stored_name in store.arrays:
            lengths = store.arrays[length_column(stored_name)][rows]
        else:
            # Only another source of the mixture has this column.
            lengths = np.zeros(len(rows), np.int32)
        pad_value = IGNORE_INDEX if name.endswith("_labels") else 0
        batch.inputs[name] = _pad_sequences(store, stored_name, rows, lengths, pad_value=pad_value)
        batch.lengths[f"inputs/{name}"] = lengths
    if _POSITIONS in spec.columns:
        batch.inputs[_POSITIONS] = _complete_positions(batch, context_length)
        batch.lengths[f"inputs/{_POSITIONS}"] = batch.lengths["inputs/input_ids"]
    for kind, name, mask in token_masks(batch.inputs):
        batch.masks[kind] = mask
        batch.tokens[kind] = mask.sum(axis=1, dtype=np.int64)
        batch.lengths[f"masks/{kind}"] = batch.lengths[f"inputs/{name}"]
    return batch


def check_has_targets(sources: Sequence[PreparedSource]) -> None:
    """Raises for a source in which no token of any kind counts."""
    for source in sources:
        if not _has_targets(source.store):
            causes = "".join(f" {note.text}" for note in source.notes if not note.is_correction)
            raise JobError(f"data.sources: {source.name} has no token to train on.{causes}")


def _has_targets(store: Store) -> bool:
    # The manifest's highest value spares a scan, unless every target is token 0 or is ignored.
    if store.max_value("shift_labels" + RAGGED) > 0:
        return True
    columns = {name.removesuffix(RAGGED): store.arrays[name] for name in store.input_names}
    return any(token_mask.mask.any() for token_mask in token_masks(columns))


def _complete_positions(batch: Batch, context_length: int | None) -> np.ndarray:
    """Returns positions in the shape of `input_ids`, by counting on from the end of each row's stored positions.

    A row whose positions are 0, 1, 2 and so on has none stored, and is counted from its start.
    """
    stored = batch.inputs[_POSITIONS]
    stored_lengths = batch.lengths[f"inputs/{_POSITIONS}"][:, None]
    last_stored = np.take_along_axis(stored, np.maximum(stored_lengths - 1, 0), axis=1)
    next_position = np.where(stored_lengths > 0, last_stored + 1, 0)
    indices = np.arange(batch.inputs["input_ids"].shape[1])
    positions = next_position + indices - stored_lengths
    is_stored = indices < stored_lengths
    positions[is_stored] = stored[is_stored[:, : stored.shape[1]]]
    if context_length:
        positions[positions >= context_length] = 0
    return positions


def _pad_sequences(store: Store, name: str, rows: np.ndarray, lengths: np.ndarray, pad_value: int) -> np.ndarray:
    """Gathers rows of a ragged column, which is stored flat, into an array of shape `[rows, longest]`."""
    is_token = np.arange(lengths.max(initial=1)) < lengths[:, None]
    padded = np.full(is_token.shape, pad_value, np.int64)
    if lengths.any():
        starts = store.arrays[end_column(name)][rows] - lengths
        offsets = starts[:, None] + np.arange(is_token.shape[1])
        padded[is_token] = store.arrays[name][offsets[is_token]]
    return padded
