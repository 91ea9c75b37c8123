"""Reads a map-style torch `Dataset` or a `ray.data.Dataset`. Each is recognised by its methods, to save importing."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from raytrain_app.core.tokens import as_array
from raytrain_app.data.formats.reader import READ_TASK_BYTES
from raytrain_app.data.formats.records import ColumnFilter, RowReader, Rows, rows_from_records
from raytrain_app.errors import JobError

_MAX_ITEMS_PER_READER = 10_000
# A value that is not an array, such as a string or a list, is assumed to have this size.
_DEFAULT_VALUE_BYTES = 256


def is_dataset(value: Any) -> bool:
    # These have a length and items too, but are not datasets.
    if isinstance(value, type | str | Mapping):
        return False
    is_map_style = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    return is_map_style or _is_ray_dataset(value)


def _is_ray_dataset(value: Any) -> bool:
    return hasattr(value, "iter_batches")


def dataset_row_readers(dataset: Any, name: str, columns: Sequence[str]) -> Iterator[RowReader]:
    """Divides a dataset into readers. `columns` are the task's, in order, and name the values of items without keys."""
    if not is_dataset(dataset):
        raise JobError(f"{name} is {type(dataset).__name__}. Give a map-style torch Dataset or a ray.data.Dataset.")
    if _is_ray_dataset(dataset):
        yield from _ray_row_readers(dataset, name)
    elif len(dataset):
        yield from _map_style_row_readers(dataset, name, columns)


def _ray_row_readers(dataset: Any, name: str) -> Iterator[RowReader]:
    # A resumed run must find the same rows in the same order.
    dataset.context.execution_options.preserve_order = True
    first_row = 0
    for table in dataset.iter_batches(batch_size=None, batch_format="pyarrow"):
        yield partial(_read_ray_block, table, name, first_row)
        first_row += len(table)


def _read_ray_block(
    table: pa.Table, name: str, first_row: int, column_filter: ColumnFilter, max_rows: int | None
) -> Rows:
    column_names = [column for column in table.column_names if column_filter(column)]
    selected = table.select(column_names).slice(offset=0, length=max_rows)
    row_numbers = range(first_row, first_row + len(table))
    if any(_is_variable_shaped_tensor(field) for field in selected.schema):
        # Only Ray's own extension type can unpack such a column, and it does so one row at a time.
        return rows_from_records(selected.to_pylist(), column_filter, origin=name, row_names=row_numbers)
    return Rows(table=selected, origin=name, row_names=row_numbers, all_column_names=table.column_names)


def _is_variable_shaped_tensor(field: pa.Field) -> bool:
    return "variable_shaped" in getattr(field.type, "extension_name", "")


def _map_style_row_readers(dataset: Any, name: str, columns: Sequence[str]) -> Iterator[RowReader]:
    first_record = _read_record(dataset, row=0, name=name, columns=columns)
    item_bytes = sum(getattr(value, "nbytes", _DEFAULT_VALUE_BYTES) for value in first_record.values())
    items_that_fit = READ_TASK_BYTES // max(1, item_bytes)
    items_per_reader = max(1, min(_MAX_ITEMS_PER_READER, items_that_fit))
    all_rows = range(len(dataset))
    for start in all_rows[::items_per_reader]:
        yield partial(_read_items, dataset, all_rows[start : start + items_per_reader], name, columns)


def _read_items(
    dataset: Any, rows: range, name: str, columns: Sequence[str], column_filter: ColumnFilter, max_rows: int | None
) -> Rows:
    records = [_read_record(dataset, row=row, name=name, columns=columns) for row in rows[:max_rows]]
    return rows_from_records(records, column_filter, origin=name, row_names=rows)


def _read_record(dataset: Any, row: int, name: str, columns: Sequence[str]) -> dict[str, Any]:
    """Returns one item of a map-style dataset as a dict, with its tensors and images as NumPy arrays."""
    try:
        item = dataset[row]
    except Exception as error:
        raise JobError(f"{name}, row {row}: it raised {type(error).__name__}: {error}. Repair that row.") from error
    if isinstance(item, str):
        item = {"text": item}
    elif not isinstance(item, Mapping):
        item = _name_values(item, columns, origin=f"{name}, row {row}")
    # Arrays are copied, because a dataset may fill the same buffer again for its next item.
    return {key: as_array(value).copy() if _is_array_like(value) else value for key, value in item.items()}


def _name_values(item: Any, columns: Sequence[str], origin: str) -> dict[str, Any]:
    """Gives the task's column names to an item that is a tuple, a list or a single value."""
    # For a language model, a list is one sequence of token ids and not several values.
    is_list_of_values = isinstance(item, list) and "input_ids" not in columns
    values = item if isinstance(item, tuple) or is_list_of_values else (item,)
    names = columns
    if len(values) > 1 and "x" in columns and "target" in columns:
        # A tuple has this order for every task, even for one that lists `target` first because `x` is optional.
        names = ("x", "target", "timestep")
    if not 0 < len(values) <= len(names):
        raise JobError(f"{origin}: it has {len(values)} parts. Return ({', '.join(names)}) or a dict.")
    return dict(zip(names, values, strict=False))


def _is_array_like(value: Any) -> bool:
    return hasattr(value, "__array__") or hasattr(value, "__array_interface__")
