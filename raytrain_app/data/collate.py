"""From a store's rows to inputs, masks and token counts."""

import math

import numpy as np

from raytrain_app.core.batch import Batch
from raytrain_app.core.spec import DataSpec, Table
from raytrain_app.core.tokens import IGNORE_INDEX, token_masks
from raytrain_app.data.store import RAGGED, Store


def table(store: Store, rows: np.ndarray, layout: Table, spec: DataSpec) -> Batch:
    inputs = {name: store.arrays[name][rows].astype(column.dtype, copy=False) for name, column in spec.columns.items()}
    batch = Batch(inputs, {}, {}, _row_tags(rows))
    for kind, tokens in layout.tokens.items():
        values = inputs[tokens.column]
        if tokens.mask not in inputs and tokens.ignore is None:
            batch.tokens[kind] = np.full(len(rows), math.prod(values.shape[1:]))
            continue
        given = inputs[tokens.mask] > 0 if tokens.mask in inputs else np.ones(len(rows), bool)
        mask = np.broadcast_to(given.reshape(given.shape + (1,) * (values.ndim - given.ndim)), values.shape).copy()
        if tokens.ignore is not None:
            mask &= values != tokens.ignore
        # Masking a NaN afterwards would clean the loss and still poison the gradient.
        if values.dtype.kind == "f":
            values[~mask & ~np.isfinite(values)] = 0
        batch.masks[kind], batch.tokens[kind] = mask, mask.sum(tuple(range(1, mask.ndim)), np.int64)
    return batch


def sequences(store: Store, rows: np.ndarray, spec: DataSpec) -> Batch:
    batch = Batch({}, {}, {}, _row_tags(rows))
    for name in spec.columns:
        stored = name + RAGGED
        lengths = store.arrays[f"#length {stored}"][rows] if stored in store.arrays else np.zeros(len(rows), np.int32)
        real = np.arange(lengths.max(initial=1)) < lengths[:, None]
        values = np.full(real.shape, IGNORE_INDEX if name.endswith("_labels") else 0, np.int64)
        if lengths.any():
            places = (store.arrays[f"#end {stored}"][rows] - lengths)[:, None] + np.arange(real.shape[1])
            values[real] = store.arrays[stored][places[real]]
        batch.inputs[name], batch.lengths[f"inputs/{name}"] = values, lengths
    for kind, name, mask in token_masks(batch.inputs):
        batch.masks[kind], batch.tokens[kind] = mask, mask.sum(1, np.int64)
        batch.lengths[f"masks/{kind}"] = batch.lengths[f"inputs/{name}"]
    return batch


def _row_tags(rows: np.ndarray) -> dict[str, np.ndarray]:
    none = np.full(len(rows), -1)
    return {"index": rows, "episode": none, "frame": none}
