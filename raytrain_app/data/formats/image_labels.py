"""Lists the labels that each image of class ids holds, so that no start of a job has to decode them all again."""

from contextlib import suppress

import numpy as np

from raytrain_app.core.batch import Arrays
from raytrain_app.core.spec import Labels
from raytrain_app.data.collate import element_mask
from raytrain_app.data.store import RAGGED
from raytrain_app.data.stored_images import Kind, decode_record, values_column
from raytrain_app.utils.image_geometry import place, resample_nearest
from raytrain_app.utils.image_values import UnreadableImage


def counted_labels(block: Arrays, labels: Labels, kinds: dict[str, Kind]) -> Arrays:
    """Returns the column of `values_column` for a block. `kinds` has each of the block's columns of images."""
    rows = []
    for position in range(len(block[labels.column + RAGGED])):
        distinct = np.empty(0)
        with suppress(UnreadableImage):
            distinct = _distinct_labels(block, position, labels, kinds)
        rows.append(distinct.astype(np.float64).tobytes())
    return {values_column(labels.column): np.array(rows, object)}


def _distinct_labels(block: Arrays, position: int, labels: Labels, kinds: dict[str, Kind]) -> np.ndarray:
    values = decode_record(block[labels.column + RAGGED][position], kinds[labels.column])
    mask = None
    if labels.mask in kinds:
        mask = decode_record(block[labels.mask + RAGGED][position], kinds[labels.mask])[0]
        mask = resample_nearest(mask, place(mask.shape[::-1], values.shape[:-3:-1], "squeeze"))
        mask = np.broadcast_to(mask, values.shape)
    elif labels.mask in block:
        mask = block[labels.mask][position]

    # A mask of the wrong shape is refused once the whole source is described.
    if mask is not None and mask.shape in (values.shape[: mask.ndim], (1, *values.shape)):
        inputs = {labels.column: values[None].astype(np.float64), str(labels.mask): mask[None]}
        values = values[element_mask(inputs, labels)[0]]
    distinct = np.flatnonzero(np.bincount(values.ravel())) if values.dtype == np.uint8 else np.unique(values)
    distinct = distinct.astype(np.float64)
    return distinct[np.isfinite(distinct) & (distinct != labels.ignore)]
