"""Reads a map-style torch `Dataset` or a `ray.data.Dataset`. Each is recognised by its methods, to save importing."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from PIL import Image

from raytrain_app.core.tokens import as_array
from raytrain_app.data.findings import Finding
from raytrain_app.data.formats.hub_datasets import EncodedImages, with_encoded_images
from raytrain_app.data.formats.image_decoding import ImageSource, OpenedImage, capture_image
from raytrain_app.data.formats.image_sources import image_source, is_image_record
from raytrain_app.data.formats.parquet import row_error
from raytrain_app.data.formats.ranges import ObjectRows, RangeReader
from raytrain_app.data.formats.reader import READ_TASK_BYTES
from raytrain_app.data.formats.records import LABEL_COLUMNS, ColumnFilter, RowReader, Rows, rows_from_records
from raytrain_app.data.user_code.calls import START_UP_TIMEOUT_S
from raytrain_app.data.user_code.transient import is_out_of_memory, is_transient
from raytrain_app.errors import JobError, format_list
from raytrain_app.utils.image_values import UnreadableImage
from raytrain_app.utils.outage import retry_reading

_MAX_ITEMS_PER_READER = 10_000
# A value that is not an array, such as a string or a list, is assumed to have this size.
_DEFAULT_VALUE_BYTES = 256


def is_dataset(value: Any) -> bool:
    # These have a length and items too, but are not datasets.
    if isinstance(value, type | str | Mapping):
        return False
    is_map_style = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    return is_map_style or is_ray_dataset(value)


def is_ray_dataset(value: Any) -> bool:
    return hasattr(value, "iter_batches")


def dataset_row_readers(
    dataset: Any, name: str, columns: Sequence[str], decodes_images: bool = True
) -> Iterator[RowReader]:
    """Divides a dataset into readers. `columns` are the task's, in order, and name the values of items without keys.

    Without `decodes_images`, an image is taken as the array that the dataset or Pillow gives for it.
    """
    if not is_dataset(dataset):
        raise JobError(f"{name} is {type(dataset).__name__}. Give a map-style torch Dataset or a ray.data.Dataset.")
    item_reader = ItemReader(name, columns, decodes_images)
    if is_ray_dataset(dataset):
        yield from _ray_row_readers(dataset, item_reader)
    elif len(dataset):
        yield from _map_style_row_readers(with_encoded_images(dataset) if decodes_images else dataset, item_reader)


class Item(NamedTuple):
    """A dataset's item, copied so that the dataset cannot change it."""

    record: dict[str, Any]
    # These are the doubts about the parts of a tuple. Only row 0 is examined for them.
    doubts: Sequence[str]

    @property
    def size(self) -> int:
        """The approximate number of bytes."""
        return sum(map(_value_bytes, self.record.values()))


@dataclass(frozen=True)
class ItemReader:
    """Turns a dataset's items into rows."""

    name: str
    columns: Sequence[str]
    decodes_images: bool

    def read(self, dataset: Any, rows: range, column_filter: ColumnFilter) -> Rows:
        items = [self.copy_item(self._item(dataset, row), row, column_filter) for row in rows]
        return self.to_rows(dataset, items, rows, column_filter)

    def copy_item(self, item: Any, row: int, column_filter: ColumnFilter) -> Item:
        record = self._to_record(item, row, column_filter)
        has_parts = row == 0 and isinstance(item, tuple | list)
        return Item(record, doubts=list(_doubts_about_parts(item, record)) if has_parts else ())

    def to_rows(self, dataset: Any, items: Sequence[Item], rows: Sequence[int], column_filter: ColumnFilter) -> Rows:
        records = [dict(item.record) for item in items]
        image_names = sorted({key for record in records for key, value in record.items() if _is_image(value)})
        images = {key: self._take_images(records, key, rows) for key in image_names}
        plain = rows_from_records(records, column_filter, origin=self.name, row_names=rows)
        findings = [Finding(doubt) for item in items for doubt in item.doubts]
        # A Hugging Face dataset with a format would have given its own arrays, and not Pillow's.
        is_formatted = isinstance(dataset, EncodedImages) and dataset.is_formatted
        return ObjectRows(**vars(replace(plain, findings=findings)), images=images, is_formatted=is_formatted)

    def item_bytes(self, dataset: Any) -> int:
        record = self._to_record(self._item(dataset, 0), row=0, column_filter=lambda name: False)
        return sum(getattr(value, "nbytes", _DEFAULT_VALUE_BYTES) for value in record.values())

    def _item(self, dataset: Any, row: int) -> Any:
        outer_error = sys.exception()

        def get_item() -> Any:
            try:
                return dataset[row]
            except Exception as error:
                problem = f"it raised {type(error).__name__}: {error}"
                if is_transient(error, outer_error) and not is_out_of_memory(error, outer_error):
                    raise ConnectionError(problem) from error
                raise JobError(f"{self.name}, row {row}: {problem}. Repair that row.") from error

        return retry_reading(get_item, timeout_s=START_UP_TIMEOUT_S, what=f"{self.name}, row {row}")

    def _to_record(self, item: Any, row: int, column_filter: ColumnFilter) -> dict[str, Any]:
        """Returns an item as a dict. The values that will be used become NumPy arrays or images."""
        if isinstance(item, str):
            item = {"text": item}
        elif not isinstance(item, Mapping) or is_image_record(item):
            item = _name_values(item, self.columns, origin=f"{self.name}, row {row}")
        record = {}
        for key, value in item.items():
            try:
                record[str(key)] = self._convert(str(key), value) if column_filter(str(key)) else value
            except UnreadableImage as error:
                raise row_error(self.name, row, f"{key} {error}") from None
            except (OSError, RuntimeError, SyntaxError, TypeError, ValueError) as error:
                raise row_error(self.name, row, f"{key} cannot be read as an array of real numbers ({error})") from None
        return record

    def _convert(self, key: str, value: Any) -> Any:
        may_be_image = self.decodes_images and key not in LABEL_COLUMNS
        if may_be_image and isinstance(value, Image.Image):
            return _Image(capture_image(value))
        if may_be_image and (isinstance(value, bytes) or is_image_record(value)):
            return _Image(image_source(value, self.name))
        if not _is_array_like(value):
            return value
        # `as_array` would round a double tensor, and so hide from the later checks what float32 loses.
        is_double_tensor = hasattr(value, "detach") and str(value.dtype) == "torch.float64"
        array = value.numpy(force=True) if is_double_tensor else as_array(value)
        if array.dtype.kind == "c":
            raise ValueError("it is complex, so store its real and imaginary parts")
        # Arrays are copied, because a dataset may fill the same buffer again for its next item.
        return array.copy()

    def _take_images(self, records: list[dict[str, Any]], key: str, rows: Sequence[int]) -> list[ImageSource | None]:
        """Returns a column's images, and leaves nulls in their place."""
        images = []
        for row, record in zip(rows, records, strict=True):
            if not _is_image(record.get(key)):
                raise row_error(self.name, row, f"{key} is not an image, as it is in other rows")
            images.append(record[key].source)
            record[key] = None
        return images


class _Image(NamedTuple):
    """Marks a value of a record as an image."""

    source: ImageSource | None


def _is_image(value: Any) -> bool:
    return isinstance(value, _Image)


def _value_bytes(value: Any) -> int:
    value = value.source if _is_image(value) else value
    if isinstance(value, OpenedImage):
        return value.image.width * value.image.height * len(value.image.getbands())
    if isinstance(value, bytes | str):
        return len(value)
    return getattr(value, "nbytes", _DEFAULT_VALUE_BYTES)


def _ray_row_readers(dataset: Any, item_reader: ItemReader) -> Iterator[RowReader]:
    # A resumed run must find the same rows in the same order.
    dataset.context.execution_options.preserve_order = True
    first_row = 0
    for table in dataset.iter_batches(batch_size=None, batch_format="pyarrow"):
        read = partial(_read_ray_block, table, item_reader, first_row)
        yield RangeReader(read, range(first_row, first_row + len(table)))
        first_row += len(table)


def _read_ray_block(
    table: pa.Table, item_reader: ItemReader, first_row: int, rows: range, column_filter: ColumnFilter
) -> Rows:
    column_names = [column for column in table.column_names if column_filter(column)]
    selected = table.select(column_names).slice(offset=rows.start - first_row, length=len(rows))
    if any(_holds_python_objects(field) for field in selected.schema):
        item_by_row = dict(zip(rows, selected.to_pylist(), strict=True))
        return replace(item_reader.read(item_by_row, rows, column_filter), all_column_names=table.column_names)
    return Rows(table=selected, origin=item_reader.name, row_names=rows, all_column_names=table.column_names)


def _holds_python_objects(field: pa.Field) -> bool:
    """Only Ray's own extension types can unpack such a column, and they do so one row at a time."""
    extension_name = getattr(field.type, "extension_name", "")
    return "variable_shaped" in extension_name or "pickled_object" in extension_name


def _map_style_row_readers(dataset: Any, item_reader: ItemReader) -> Iterator[RowReader]:
    items_that_fit = READ_TASK_BYTES // max(1, item_reader.item_bytes(dataset))
    items_per_reader = max(1, min(_MAX_ITEMS_PER_READER, items_that_fit))
    all_rows = range(len(dataset))
    for start in all_rows[::items_per_reader]:
        yield RangeReader(partial(item_reader.read, dataset), all_rows[start : start + items_per_reader])


def _doubts_about_parts(item: Sequence[Any], record: Mapping[str, Any]) -> Iterator[str]:
    """Yields signs that the parts of a tuple are not what their positions make of them."""
    fields = getattr(item, "_fields", ())
    if any(field in record and field != name for field, name in zip(fields, record, strict=False)):
        yield f"The parts ({format_list(fields)}) are read by position, as ({format_list(record)}). Return a dict."
    timestep = _numbers(record.get("timestep"))
    if timestep.size and ((timestep < 1) | (timestep % 1 != 0)).any():
        yield (
            "An item's third part is taken for `timestep`, which counts from 1, but it does not look like one. "
            "Return a dict, so that each part has a name."
        )
    labels = _numbers(record.get("labels"))
    if labels.size and np.isin(labels, (0, 1)).all() and (_numbers(record.get("input_ids")) > 1).any():
        yield "An item's second part is taken for `labels`, but it looks like a mask. Return a dict that names it."


def _numbers(value: Any) -> np.ndarray:
    """Returns the value as floats, or an empty array if it is not made of numbers."""
    with suppress(TypeError, ValueError, RuntimeError):
        if value is not None:
            return np.asarray(as_array(value), float)
    return np.empty(0)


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
