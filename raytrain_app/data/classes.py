"""Reads every label of a classification job before training, to count the classes and to name any row that is wrong.

A class id that is out of range would otherwise end in a device assert, which names no row and ends the process.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from raytrain_app.core.notes import Note
from raytrain_app.core.spec import Classes, DataSpec, Labels, Table
from raytrain_app.data.class_names import to_class_ids
from raytrain_app.data.collate import element_mask
from raytrain_app.data.source import PreparedSource
from raytrain_app.data.stored_images import StoredImages, stored_images
from raytrain_app.errors import JobError, format_list

# Labels are read this many at a time, so that memory stays bounded.
_LABELS_PER_BLOCK = 1 << 22
# A larger number is taken for an identifier or a marker, since a layer with that many outputs would not fit in memory.
_MAX_CLASSES = 1_000_000
# Soft labels sum to 1 within this margin, which allows for probabilities that were rounded to two decimals.
_SUM_TOLERANCE = 0.025
# A column holds soft labels if this share of its first labels sum to 1. Any others are then named as faults.
_MIN_SOFT_SHARE = 0.9
_MAX_LISTED_CLASSES = 8
_IMAGES_PER_BLOCK = 256
_IGNORE_ADVICE = "If it marks a missing label, set task.ignore_index to it."


class _Block(NamedTuple):
    """Consecutive rows of a column of labels."""

    source: PreparedSource
    first_row: int
    values: np.ndarray
    # A label does not count if it is masked or ignored. Nor does a NaN, whose row the guard drops and names.
    counts: np.ndarray

    def counts_along(self, axis: int) -> np.ndarray:
        """Returns which soft labels count, if this axis runs over their classes."""
        return np.isfinite(self.values).all(axis=axis) & self.counts.any(axis=axis)

    def row_name(self, is_flagged: np.ndarray) -> str:
        position = is_flagged.reshape(len(is_flagged), -1).any(axis=1).argmax()
        if self.source.is_sample:
            return f"a row of {self.source.name}"
        return f"{self.source.name}, row {self.first_row + position}"


def describe_classes(
    sources: Sequence[PreparedSource],
    layout: Table,
    earlier_spec: DataSpec,
    notes: list[Note],
    class_names: Mapping[str, Sequence[str]],
) -> dict[str, Classes]:
    """Describes each column of `Labels`, and adds its doubts to `notes`. The classes of `earlier_spec` are kept."""
    described = {}
    for labels in layout.tokens.values():
        if not isinstance(labels, Labels):
            continue
        soft_axis = _find_soft_axis(sources, labels)
        if soft_axis is None:
            earlier = earlier_spec.classes.get(labels.column)
            names = class_names.get(labels.column, ())
            # Weights that were trained without names have no outputs for the classes that no row has.
            has_fixed_head = earlier is not None and labels.column not in earlier_spec.class_names
            if names and not has_fixed_head and len(names) > (earlier.count if earlier else 0):
                earlier = Classes(count=len(names), highest_row=f"the list of {len(names):,} class names")
            described[labels.column] = _describe_ids(sources, labels, earlier, notes, names)
        else:
            described[labels.column] = _describe_soft_labels(sources, labels, soft_axis)
        if labels.count not in (None, (classes := described[labels.column]).count):
            cause = f", because {classes.highest_row} holds {classes.count - 1}" if classes.highest_row else ""
            raise JobError(
                f"task.num_classes is {labels.count:,}, and {labels.column} has {classes.count:,} classes{cause}. "
                "Correct it, or remove it."
            )
    return described


def _blocks(sources: Sequence[PreparedSource], labels: Labels, class_names: Sequence[str] = ()) -> Iterator[_Block]:
    for source in sources:
        if images := stored_images(source.store).get(labels.column):
            yield from _image_blocks(source, images)
            continue
        arrays = source.store.arrays
        names = [name for name in (labels.column, labels.mask) if name is not None and name in arrays]
        rows_per_block = max(1, _LABELS_PER_BLOCK // math.prod(arrays[labels.column].shape[1:]))
        for start in range(0, source.store.rows, rows_per_block):
            columns = {name: arrays[name][start : start + rows_per_block] for name in names}
            values = to_class_ids(source, labels.column, columns[labels.column], class_names)
            columns[labels.column] = values
            yield _Block(source, start, values, counts=element_mask(columns, labels) & np.isfinite(values))


def _image_blocks(source: PreparedSource, images: StoredImages) -> Iterator[_Block]:
    """Each image is stood in for by the distinct labels that count in it, as an image that is one pixel wide."""
    for start in range(0, source.store.rows, _IMAGES_PER_BLOCK):
        rows = [images.counted_labels(row) for row in range(start, min(start + _IMAGES_PER_BLOCK, source.store.rows))]
        lengths = np.array([len(row) for row in rows])
        counts = np.arange(lengths.max(initial=1)) < lengths[:, None]
        values = np.zeros(counts.shape, np.int64 if images.name not in source.picture_columns else np.float32)
        values[counts] = np.concatenate(rows)
        yield _Block(source, start, values[..., None], counts[..., None])


def _find_soft_axis(sources: Sequence[PreparedSource], labels: Labels) -> int | None:
    """Returns the axis along which the labels are probabilities or one-hot, or None if they are class ids."""
    block = next((block for block in _blocks(sources, labels) if block.counts.any()), None)
    if block is None:
        raise JobError(f"Every label in {labels.column} is masked, ignored or NaN. Check loss_mask and the labels.")
    values = block.values
    # An image of class ids may happen to have one marked pixel in each line.
    if values.ndim == 1 or (values.ndim > 2 and values.dtype.kind != "f"):
        return None
    for axis in (1, values.ndim - 1):
        sums_to_one = is_distribution(values, axis)[block.counts_along(axis)]
        if values.shape[axis] > 1 and sums_to_one.size and sums_to_one.mean() >= _MIN_SOFT_SHARE:
            return axis
    return None


def is_distribution(values: np.ndarray, axis: int) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):
        return (values >= 0).all(axis=axis) & (np.abs(values.sum(axis=axis) - 1) <= _SUM_TOLERANCE)


def _describe_soft_labels(sources: Sequence[PreparedSource], labels: Labels, axis: int) -> Classes:
    if labels.ignore in (0, 1):
        raise JobError(
            f"{labels.column} holds soft or one-hot labels, so an ignore_index of {labels.ignore} cannot name a class. "
            "Store class ids, or leave labels out with loss_mask."
        )
    for block in _blocks(sources, labels):
        is_wrong = block.counts_along(axis) & ~is_distribution(block.values, axis)
        if is_wrong.any():
            raise JobError(
                f"{block.row_name(is_wrong)}: {labels.column} is negative or does not sum to 1, and the other rows "
                "hold soft or one-hot labels. Correct it, or leave it out with loss_mask."
            )
    return Classes(count=sources[0].store.columns[labels.column].shape[axis - 1], soft_axis=axis)


def _describe_ids(
    sources: Sequence[PreparedSource], labels: Labels, earlier: Classes | None, notes: list[Note], names: Sequence[str]
) -> Classes:
    classes = earlier if earlier is not None and earlier.soft_axis is None else Classes(count=0)
    if labels.count and labels.count > classes.count:
        classes = Classes(count=labels.count, highest_row="the range of task.num_classes")
    may_lack_classes = not (labels.count or names) and not all(source.has_highest_ids for source in sources)
    trained_ids: set[int] = set()
    for block in _blocks(sources, labels, names):
        ids = _checked_ids(block, labels.column)
        if len(ids) and ids[-1] >= classes.count:
            highest_row = block.row_name(block.counts & (block.values == ids[-1]))
            classes = Classes(count=int(ids[-1]) + 1, highest_row=highest_row)
        if len(block.source.training):
            trained_ids.update(ids.tolist())
    if classes.count == 1:
        raise JobError(
            f"Every label in {labels.column} is {names[0] if names else 0}. A classifier needs at least two classes."
            + (" If the rows that were not examined have others, set task.num_classes." if may_lack_classes else "")
        )

    # A class that the loss ignores is meant to have no label.
    missing_ids = sorted(set(range(classes.count)) - trained_ids - {labels.ignore})
    if any(source.is_sample for source in sources):
        # The rows that were not examined may well have those classes.
        if trained_ids and missing_ids and may_lack_classes:
            text = (
                f"The rows that were examined hold only {len(trained_ids):,} of the ids 0 to {classes.count - 1} in "
                f"{labels.column}, so other rows may hold higher ones, which would stop the run. Set task.num_classes."
            )
            notes.append(Note(text))
    elif trained_ids and missing_ids and len(names) == classes.count:
        listed = format_list((names[class_id] for class_id in missing_ids), _MAX_LISTED_CLASSES)
        notes.append(Note(f"{labels.column} has {classes.count:,} classes, and no row to train on for: {listed}."))
    elif trained_ids and missing_ids:
        listed = format_list(map(str, missing_ids), _MAX_LISTED_CLASSES)
        text = (
            f"{labels.column} has {classes.count:,} classes, because {classes.highest_row} holds {classes.count - 1}, "
            f"but there is no row to train on for: {listed}. Class ids count from 0. If {classes.count - 1} marks a "
            "missing label, set task.ignore_index to it."
        )
        notes.append(Note(text))
    return classes


def _checked_ids(block: _Block, column: str) -> np.ndarray:
    """Returns the block's distinct class ids in order, or raises for the first row whose label cannot be one."""
    values = block.values
    distinct = np.unique(values[block.counts]).astype(np.float64)
    soft_advice = "Soft labels must sum to 1. To predict a quantity, set task.loss to mse."
    faults = (
        (distinct % 1 != 0, f"which is not a class id. {soft_advice}"),
        (distinct < 0, f"and class ids count from 0. {_IGNORE_ADVICE}"),
        (distinct >= _MAX_CLASSES, f"which is too large for a class id. Number the classes from 0. {_IGNORE_ADVICE}"),
    )
    for is_wrong, problem in faults:
        if is_wrong.any():
            is_flagged = block.counts & np.isin(values, distinct[is_wrong])
            raise JobError(f"{block.row_name(is_flagged)}: {column} holds {values[is_flagged][0]!s}, {problem}")
    return distinct.astype(np.int64)
