"""Checks the samples that nobody has seen before training: those that are transformed, or read in place.

The model was sized for the rows that were examined. An id beyond those would end in a device assert, and dropping its
sample would leave a whole class untrained. Each function therefore returns `fatal` errors, by the sample's position.
"""

from collections.abc import Iterator

import numpy as np

from raytrain_app.core.batch import Batch
from raytrain_app.core.read_errors import fatal
from raytrain_app.core.spec import Classes, DataSpec, Labels, Sequences, Table
from raytrain_app.core.tokens import IGNORE_INDEX
from raytrain_app.data.classes import is_distribution
from raytrain_app.data.source import RowRequest
from raytrain_app.data.store import RAGGED, length_column

_POSITIONS = "position_ids"


def label_errors(batch: Batch, layout: Table, spec: DataSpec) -> dict[int, str]:
    errors: dict[int, str] = {}
    for kind, labels in layout.tokens.items():
        if isinstance(labels, Labels):
            values = batch.inputs[labels.column]
            # A NaN is left to the guard.
            counts = np.isfinite(values) & batch.masks.get(kind, True)
            errors |= _check_labels(labels.column, values, counts, spec.classes[labels.column])
    return errors


def _check_labels(name: str, values: np.ndarray, counts: np.ndarray, classes: Classes) -> Iterator[tuple[int, str]]:
    if (axis := classes.soft_axis) is not None:
        is_wrong = np.isfinite(values).all(axis=axis) & counts.any(axis=axis) & ~is_distribution(values, axis)
        for position in _flagged_rows(is_wrong):
            yield position, fatal(f"{name} is negative or does not sum to 1, as soft labels must. Correct it.")
        return
    is_wrong = counts & ((values < 0) | (values >= classes.count))
    if values.dtype.kind == "f":
        is_wrong |= counts & (values != np.floor(values))
    for position in _flagged_rows(is_wrong):
        value = values[position][is_wrong[position]].max()
        if value < 0 or value % 1:
            advice = "Class ids are whole numbers from 0. If it marks a missing label, set task.ignore_index to it."
        else:
            advice = (
                f"The model was built for {classes.count:,} classes, which is all that showed before training. "
                "Set task.num_classes, and start a new run."
            )
        yield position, fatal(f"{name} holds {value!s}. {advice}")


def narrowing_errors(request: RowRequest, spec: DataSpec) -> dict[int, str]:
    """Finds the values that a column's type cannot hold, such as the first fraction among whole numbers.

    A NaN is not fatal, since its row would be dropped in any type.
    """
    errors = {}
    arrays = request.source.store.arrays
    for name, column in spec.columns.items():
        if name not in arrays or column.dtype == "float32" or np.can_cast(arrays[name].dtype, column.dtype):
            continue
        values = arrays[name][request.rows]
        with np.errstate(invalid="ignore"):
            is_changed = values.astype(column.dtype) != values
        for position in _flagged_rows(is_changed):
            if not np.isfinite(values[position]).all():
                errors[position] = f"{name} has a missing or infinite number"
                continue
            errors[position] = fatal(
                f"{name} holds {values[position][is_changed[position]].max()!s}, and is {column.dtype} in the rows "
                "that were examined before training. Give it the same type in every row."
            )
    return errors


def token_errors(batch: Batch, layout: Sequences, spec: DataSpec) -> dict[int, str]:
    vocabulary = layout.vocabulary or spec.vocabulary
    if layout.vocabulary:
        advice = f"The model's ids are 0 to {vocabulary - 1}."
    else:
        advice = (
            f"The model was built for the ids 0 to {vocabulary - 1}, which is all that showed before training. "
            "Set task.vocab_size, and start a new run."
        )
    errors = {}
    for name in ("shift_labels", "input_ids"):
        ids = batch.inputs[name]
        is_wrong = (ids < 0) | (ids >= vocabulary)
        if name == "shift_labels":
            is_wrong &= ids != IGNORE_INDEX
        for position in _flagged_rows(is_wrong):
            errors[position] = fatal(f"{name} holds {ids[position][is_wrong[position]].max()}. {advice}")
    return errors


def packing_errors(request: RowRequest, spec: DataSpec) -> dict[int, str]:
    """Finds the rows that pack several sequences, if batches have no column for their boundaries."""
    lengths = request.source.store.arrays.get(length_column(_POSITIONS + RAGGED))
    if lengths is None or _POSITIONS in spec.columns:
        return {}
    message = (
        "it packs several sequences, or has positions of its own, and no row that was examined before training does. "
        "Give such rows a source of their own, or set `cache: true`."
    )
    return dict.fromkeys(_flagged_rows(lengths[request.rows] > 0), fatal(message))


def _flagged_rows(flags: np.ndarray) -> list[int]:
    return np.flatnonzero(flags.any(axis=tuple(range(1, flags.ndim)))).tolist()
