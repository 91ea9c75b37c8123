"""A map-style torch `Dataset` or a `ray.data.Dataset`. They are known by their methods, so neither is imported."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from raytrain_app.core.tokens import as_array
from raytrain_app.data.formats.reader import PIECE_BYTES
from raytrain_app.data.formats.records import RowReader, Rows, Wanted, from_records
from raytrain_app.errors import JobError


def is_dataset(value: Any) -> bool:
    mapped = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    return not isinstance(value, type | str | Mapping) and (mapped or hasattr(value, "iter_batches"))


def dataset_slabs(dataset: Any, name: str, columns: Sequence[str]) -> Iterator[RowReader]:
    """`columns` are the task's, in order, for items that are not dicts."""
    if not is_dataset(dataset):
        raise JobError(f"{name} is {type(dataset).__name__}. Give a map-style torch Dataset or a ray.data.Dataset.")
    first = 0
    if hasattr(dataset, "iter_batches"):
        dataset.context.execution_options.preserve_order = True  # a resumed run must find the same rows
        for table in dataset.iter_batches(batch_size=None, batch_format="pyarrow"):
            yield partial(_block, table, name, first)
            first += len(table)
    elif len(dataset):
        size = sum(getattr(value, "nbytes", 256) for value in _record(dataset, 0, name, columns).values())
        count = max(1, min(10_000, PIECE_BYTES // max(1, size)))
        for first in range(0, len(dataset), count):
            yield partial(_items, dataset, range(len(dataset))[first : first + count], name, columns)


def _block(table: pa.Table, name: str, first: int, wanted: Wanted, most: int | None) -> Rows:
    chosen = table.select(list(filter(wanted, table.column_names))).slice(0, most)
    numbers = range(first, first + len(table))
    if any("variable_shaped" in getattr(field.type, "extension_name", "") for field in chosen.schema):
        return from_records(chosen.to_pylist(), wanted, name, numbers)
    return Rows(chosen, name, numbers, table.column_names)


def _items(dataset: Any, rows: range, name: str, columns: Sequence[str], wanted: Wanted, most: int | None) -> Rows:
    return from_records([_record(dataset, row, name, columns) for row in rows[:most]], wanted, name, rows)


def _record(dataset: Any, row: int, name: str, columns: Sequence[str]) -> dict[str, Any]:
    try:
        item = dataset[row]
    except Exception as error:
        raise JobError(f"{name}, row {row}: it raised {type(error).__name__}: {error}. Repair that row.") from error
    if isinstance(item, str):
        item = {"text": item}
    elif not isinstance(item, Mapping):
        several = isinstance(item, tuple) or (isinstance(item, list) and "input_ids" not in columns)
        values = item if several else (item,)
        names = ("x", "target", "timestep") if {"x", "target"} <= {*columns} and len(values) > 1 else columns
        if not 0 < len(values) <= len(names):
            raise JobError(f"{name}, row {row}: it has {len(values)} parts. Return ({', '.join(names)}) or a dict.")
        item = dict(zip(names, values, strict=False))
    arrays = ("__array__", "__array_interface__")
    return {key: as_array(v).copy() if any(hasattr(v, a) for a in arrays) else v for key, v in item.items()}
