"""Takes a Python dataset's items to blocks of rows, with the global generators seeded for each item."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from raytrain_app.config.data import Source
from raytrain_app.config.live import restore_objects
from raytrain_app.config.references import import_object
from raytrain_app.core.batch import Arrays
from raytrain_app.data.formats.hub_datasets import split_of, with_encoded_images
from raytrain_app.data.formats.objects import Item, ItemReader, is_dataset
from raytrain_app.data.formats.records import ColumnFilter, Rows
from raytrain_app.data.formats.schemas import RowSchema
from raytrain_app.data.user_code.calls import Caller, Failure, Witness
from raytrain_app.data.user_code.generators import DATASET, Seeds, seeds_for
from raytrain_app.errors import JobError
from raytrain_app.utils.hashing import keyed_hash

# A summary has this many numbers for each column.
_SUMMARY_PARTS = 4


def build_dataset(source: Source) -> Any:
    """Returns the object that the path names or, if that is a function, what it returns for the source's `args`."""
    target = import_object(source.path, "data.sources")
    if is_dataset(target) or not callable(target):
        return target
    try:
        return target(**restore_objects(source.args, "args"))
    except Exception as error:
        raise JobError(f"{source.path} raised {type(error).__name__}: {error}. Fix it, or its `args`.") from error


def fixed_seeds(row: int, variant: int = 0) -> Seeds:
    """Returns the seeds of a read that is no part of any step. They do not depend on the run."""
    return seeds_for(keyed_hash(row, variant), DATASET)[0]


class Read(NamedTuple):
    row: int
    item: Item


class Items:
    """Use it inside `borrowed_generators`."""

    def __init__(self, dataset: Any, source: Source, schema: RowSchema, timeout_s: float) -> None:
        self.name = source.name or source.path
        self.dataset = split_of(dataset, self.name, source.split)
        self.caller = Caller("__getitem__", timeout_s)
        self._view = with_encoded_images(self.dataset) if schema.decodes_images else self.dataset
        self._reader = ItemReader(self.name, schema.positional, schema.decodes_images)

    @classmethod
    def build(cls, source: Source, schema: RowSchema, timeout_s: float) -> "Items":
        """Builds the dataset under fixed seeds, so that a `random_split` falls alike in every process."""
        caller = Caller(source.path, timeout_s)
        # The import is a call of its own, because a call that loads torch is repeated.
        for function in (partial(import_object, source.path, "data.sources"), partial(build_dataset, source)):
            outcome = caller.call(function, fixed_seeds(0), row_name=source.name or source.path)
            if isinstance(outcome, Failure):
                raise JobError(outcome.message)
        return cls(outcome, source, schema, timeout_s)

    def fetch(self, row: int, column_filter: ColumnFilter) -> Read:
        """Calls the dataset without seeding, and copies what it returns."""
        return Read(row, self._reader.copy_item(self._view[row], row, column_filter))

    def read(
        self, row: int, seeds: Seeds, column_filter: ColumnFilter, witnesses: Sequence[Witness] = ()
    ) -> Read | Failure:
        function = partial(self.fetch, row, column_filter)
        return self.caller.call(function, seeds, row_name=f"{self.name}, row {row}", witnesses=witnesses)

    def to_rows(self, reads: Sequence[Read], column_filter: ColumnFilter) -> Rows:
        items = [read.item for read in reads]
        return self._reader.to_rows(self._view, items, [read.row for read in reads], column_filter)


def are_identical(first: Arrays, second: Arrays) -> bool:
    """Compares two blocks of one row."""
    names = _value_names(first)
    return names == _value_names(second) and all(
        np.array_equal(_as_numbers(first[name]), _as_numbers(second[name]), equal_nan=True) for name in names
    )


def summarise(block: Arrays) -> np.ndarray:
    """Returns a few means of a block of one row. They tell rows apart, and hardly change with a machine's rounding."""
    means = []
    for name in _value_names(block):
        magnitudes = np.abs(np.nan_to_num(_as_numbers(block[name]).astype(np.float64), posinf=0, neginf=0))
        means += [part.sum() / max(1, part.size) for part in np.array_split(magnitudes, _SUMMARY_PARTS)]
    return np.array(means)


def _value_names(block: Arrays) -> list[str]:
    return sorted(name for name in block if not name.startswith("#"))


def _as_numbers(column: np.ndarray) -> np.ndarray:
    (value,) = column
    if isinstance(value, str):
        value = value.encode(errors="replace")
    return np.frombuffer(value, np.uint8) if isinstance(value, bytes) else np.ravel(value)
