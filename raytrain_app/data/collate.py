"""Builds a batch from rows of a store of tables or of token sequences: its inputs, masks and token counts."""

import math

import numpy as np

from raytrain_app.core.batch import Arrays, Batch
from raytrain_app.core.spec import DataSpec, Table, Tokens
from raytrain_app.core.tokens import IGNORE_INDEX, token_masks
from raytrain_app.data.store import RAGGED, Store, end_column, length_column


def collate_table(store: Store, rows: np.ndarray, layout: Table, spec: DataSpec) -> Batch:
    """Returns the rows of a table as a batch. A token kind gets a mask only if some of its elements may not count."""
    inputs = {name: store.arrays[name][rows].astype(column.dtype, copy=False) for name, column in spec.columns.items()}
    batch = Batch(inputs=inputs, masks={}, tokens={}, tags=_row_tags(rows))
    for kind, tokens in layout.tokens.items():
        values = inputs[tokens.column]
        if tokens.mask not in inputs and tokens.ignore is None:
            batch.tokens[kind] = np.full(len(rows), math.prod(values.shape[1:]))
            continue
        mask = _element_mask(inputs, tokens)
        if values.dtype.kind == "f":
            # A NaN under the mask is replaced here. Masking it later would clean the loss, but not the gradient.
            values[~mask & ~np.isfinite(values)] = 0
        batch.masks[kind] = mask
        batch.tokens[kind] = mask.sum(axis=tuple(range(1, mask.ndim)), dtype=np.int64)
    return batch


def _element_mask(inputs: Arrays, tokens: Tokens) -> np.ndarray:
    """Returns which elements of the token column count. The user's mask may cover only the leading dimensions."""
    values = inputs[tokens.column]
    leading_mask = inputs[tokens.mask] > 0 if tokens.mask in inputs else np.ones(len(values), bool)
    trailing_axes = (1,) * (values.ndim - leading_mask.ndim)
    mask = np.broadcast_to(leading_mask.reshape(leading_mask.shape + trailing_axes), values.shape).copy()
    if tokens.ignore is not None:
        mask &= values != tokens.ignore
    return mask


def collate_sequences(store: Store, rows: np.ndarray, spec: DataSpec) -> Batch:
    """Returns token sequences as a batch, with each column padded to its longest row."""
    batch = Batch(inputs={}, masks={}, tokens={}, tags=_row_tags(rows))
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


def _row_tags(rows: np.ndarray) -> Arrays:
    """Returns the tags that name each sample. A table has no episodes or frames, so those tags are -1."""
    absent = np.full(len(rows), -1)
    return {"index": rows, "episode": absent, "frame": absent}
