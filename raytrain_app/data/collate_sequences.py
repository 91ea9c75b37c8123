"""Builds a batch from rows of a store of token sequences: its inputs, masks and token counts."""

import numpy as np

from raytrain_app.core.batch import Batch
from raytrain_app.core.spec import DataSpec
from raytrain_app.core.tokens import IGNORE_INDEX, token_masks
from raytrain_app.data.collate import row_tags
from raytrain_app.data.store import RAGGED, Store, end_column, length_column


def collate_sequences(store: Store, rows: np.ndarray, spec: DataSpec) -> Batch:
    """Returns token sequences as a batch, with each column padded to its longest row."""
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
    for kind, name, mask in token_masks(batch.inputs):
        batch.masks[kind] = mask
        batch.tokens[kind] = mask.sum(axis=1, dtype=np.int64)
        batch.lengths[f"masks/{kind}"] = batch.lengths[f"inputs/{name}"]
    return batch


def _pad_sequences(store: Store, name: str, rows: np.ndarray, lengths: np.ndarray, pad_value: int) -> np.ndarray:
    """Gathers rows of a ragged column, which is stored flat, into an array of shape `[rows, longest]`."""
    is_token = np.arange(lengths.max(initial=1)) < lengths[:, None]
    padded = np.full(is_token.shape, pad_value, np.int64)
    if lengths.any():
        starts = store.arrays[end_column(name)][rows] - lengths
        offsets = starts[:, None] + np.arange(is_token.shape[1])
        padded[is_token] = store.arrays[name][offsets[is_token]]
    return padded
