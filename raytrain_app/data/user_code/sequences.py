"""Runs `data.transform` on token sequences, whose lengths it may change."""

from typing import Any

import numpy as np

from raytrain_app.core.batch import Arrays, Batch
from raytrain_app.core.spec import DataSpec, Sequences
from raytrain_app.data.collate_sequences import collate_sequences
from raytrain_app.data.memory_store import MemoryStore
from raytrain_app.data.source import RowRequest
from raytrain_app.data.store import RAGGED
from raytrain_app.data.user_code.results import WrongResult, as_arrays, with_dtype
from raytrain_app.data.user_code.transform import Transform

# These columns have one value for each token.
_ALIGNED_COLUMNS = ("shift_labels", "position_ids")


def transform_sequences(
    transform: Transform, request: RowRequest, batch: Batch, layout: Sequences, spec: DataSpec
) -> Batch:
    """Returns the batch of the transformed samples, padded and counted anew."""
    if not len(request.rows):
        return batch
    samples = [_unpadded(batch, position) for position in range(len(request.rows))]

    def keep_result(position: int, result: Any) -> None:
        arrays = as_arrays(result, required=samples[position])
        _check_lengths(arrays, layout)
        samples[position] = {
            name: with_dtype(name, values, np.dtype(np.int32)).copy() for name, values in arrays.items()
        }

    errors = dict(request.errors)
    transform.run(request, errors, samples.__getitem__, keep_result)

    block = {name + RAGGED: np.empty(len(samples), object) for name in batch.inputs}
    for position, sample in enumerate(samples):
        for name, values in sample.items():
            block[name + RAGGED][position] = values
    transformed = collate_sequences(MemoryStore(block), np.arange(len(samples)), spec, context_length=layout.longest)
    transformed.tags.update(batch.tags)
    transformed.mark_unreadable(errors)
    return transformed


def _unpadded(batch: Batch, position: int) -> Arrays:
    return {
        name: values[position, : batch.lengths[f"inputs/{name}"][position]] for name, values in batch.inputs.items()
    }


def _check_lengths(arrays: Arrays, layout: Sequences) -> None:
    for name, values in arrays.items():
        if values.ndim != 1:
            raise WrongResult(f"{name} with shape {list(values.shape)}. A sequence has one axis.")
    length = len(arrays["input_ids"])
    if not length:
        raise WrongResult("no tokens. Keep at least one, and set shift_labels to -100 if it is not to be trained on.")
    for name in _ALIGNED_COLUMNS:
        if name in arrays and len(arrays[name]) != length:
            raise WrongResult(f"{length:,} input_ids and {len(arrays[name]):,} {name}. Change them all alike.")

    positions = arrays.get("position_ids", np.array([length - 1]))
    if positions.min() < 0:
        raise WrongResult(f"{positions.min()} in position_ids. They count from 0.")
    if layout.truncate and length > layout.truncate:
        raise WrongResult(f"{length:,} tokens, and task.max_length is {layout.truncate:,}. Cut the sample.")
    if layout.longest and positions.max() >= layout.longest:
        raise WrongResult(f"{positions.max() + 1:,} tokens, and the model takes {layout.longest:,}. Cut the sample.")
