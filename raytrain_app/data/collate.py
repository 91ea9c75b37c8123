"""Builds a batch from rows of a table's store: its inputs, masks and token counts."""

import math

import numpy as np

from raytrain_app.core.batch import Arrays, Batch
from raytrain_app.core.spec import Table, Tokens


def collate_table(inputs: Arrays, rows: np.ndarray, layout: Table, unpadded: Arrays) -> Batch:
    """Returns the rows of a table as a batch. A token kind gets a mask only if some of its elements may not count.

    For the columns whose images may be padded, `unpadded` marks the pixels that count, as `[rows, height, width]`.
    """
    batch = Batch(inputs=inputs, masks={}, tokens={}, tags=row_tags(rows))
    for kind, tokens in layout.tokens.items():
        values = inputs[tokens.column]
        if tokens.mask not in inputs and tokens.ignore is None and tokens.column not in unpadded:
            batch.tokens[kind] = np.full(len(rows), math.prod(values.shape[1:]))
            continue
        mask = element_mask(inputs, tokens)
        if tokens.column in unpadded:
            channel_axes = tuple(range(1, mask.ndim - 2))
            mask &= np.expand_dims(unpadded[tokens.column], channel_axes)
        if values.dtype.kind == "f":
            # A NaN under the mask is replaced here. Masking it later would clean the loss, but not the gradient.
            values[~mask & ~np.isfinite(values)] = 0
        batch.masks[kind] = mask
        batch.tokens[kind] = mask.sum(axis=tuple(range(1, mask.ndim)), dtype=np.int64)
    return batch


def element_mask(inputs: Arrays, tokens: Tokens) -> np.ndarray:
    """Returns which elements of the token column count. The user's mask may cover only the leading dimensions."""
    values = inputs[tokens.column]
    leading_mask = inputs[tokens.mask] > 0 if tokens.mask in inputs else np.ones(len(values), bool)
    if leading_mask.ndim > values.ndim:
        # The mask is a grey image, and the class ids that it covers have no axis of channels.
        leading_mask = leading_mask[:, 0]
    trailing_axes = (1,) * (values.ndim - leading_mask.ndim)
    mask = np.broadcast_to(leading_mask.reshape(leading_mask.shape + trailing_axes), values.shape).copy()
    if tokens.ignore is not None:
        mask &= values != tokens.ignore
    return mask


def row_tags(rows: np.ndarray) -> Arrays:
    """Returns the tags that name each sample. A table has no episodes or frames, so those tags are -1."""
    absent = np.full(len(rows), -1)
    return {"index": rows, "episode": absent, "frame": absent}
