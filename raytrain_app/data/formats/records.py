"""Rows that have been read but not yet converted, as an Arrow table that knows where each row came from."""

import json
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raytrain_app.data.findings import Finding
from raytrain_app.data.formats.parquet import RowNames, as_float32, is_list, row_error
from raytrain_app.errors import JobError

# These optional columns label a row for the statistics, and are not inputs of the task.
LABEL_COLUMNS = ("embodiment", "domain_id", "mode")

# These columns hold text or conversations. Their structure may differ from row to row, which Arrow cannot express.
TEXT_COLUMNS = ("text", "prompt", "completion", "messages", "conversations", "tools", "chat_template_kwargs")

# These are the ids of NVIDIA Cosmos's embodiments, so that its `domain_id` columns give the same metric keys here.
_COSMOS_DOMAINS = {
    0: "no_action",
    1: "av",
    2: "camera_pose",
    3: "hand_pose",
    4: "pusht",
    5: "libero",
    6: "umi",
    7: "bridge_orig_lerobot",
    8: "droid_lerobot",
    9: "embodiment_b",
    12: "robomind-franka-dual",
    13: "robomind-ur",
    15: "agibotworld",
    16: "xdof_yam",
    17: "robotwin",
    20: "fractal",
    21: "drawanything",
    22: "behavior1k_lerobot",
    23: "maniparena",
}

# When a column's values are of mixed types, this many of the first decide which type is the right one.
_VALUES_TO_GUESS_TYPE = 16
_MAX_REPR_LENGTH = 60

# Takes a column's name, and returns whether to read that column.
ColumnFilter = Callable[[str], bool]


class NamedClasses(NamedTuple):
    """A column of class ids, with the name of each id."""

    column: str
    names: Sequence[str]


@dataclass(frozen=True)
class Rows:
    """Some consecutive rows of a source."""

    # The table has only the columns that passed the filter.
    table: pa.Table
    # What errors call the file or the dataset, and each of these rows in it.
    origin: object
    row_names: RowNames
    # The columns before filtering, so that an error can offer them.
    all_column_names: Sequence[str]
    # The values of those `TEXT_COLUMNS` that came as Python objects. The table has empty strings in their place.
    objects: Mapping[str, list[Any]] = field(default_factory=dict)
    # This says why values could not be read, by column and row. The table has stand-ins for those that are not "".
    faults: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # What the reader noticed about the rows.
    findings: Sequence[Finding] = ()
    class_names: Sequence[NamedClasses] = ()

    def python_values(self, name: str) -> list[Any]:
        """Returns each row's value in a column as strings, lists and dicts. They are all None without that column."""
        if name in self.objects:
            return self.objects[name]
        if name not in self.table.column_names:
            return [None] * len(self.table)
        column = self.table[name]
        values = []
        for position, scalar in enumerate(column):
            try:
                values.append(_from_arrow(scalar.as_py(), column.type))
            except (ValueError, OverflowError) as error:
                raise self.error(position, f"{name} cannot be decoded ({error})") from None
        return values

    def error(self, position: int, problem: str) -> JobError:
        """Returns an error that names the row at this position of `table`."""
        return row_error(self.origin, self.row_names[position], problem)

    def labels(self, tag: str) -> np.ndarray:
        """Returns each row's `embodiment` or `mode` as text, which is empty for a row that has none."""
        # Where a row has both, the later column wins.
        column_names = ("domain_id", "embodiment") if tag == "embodiment" else (tag,)
        labels = np.full(len(self.table), "")
        for name in column_names:
            if name in self.table.column_names:
                try:
                    values = self.table[name].to_pylist()
                except (ValueError, OverflowError) as error:
                    raise JobError(f"{self.origin}: {name} cannot be decoded ({error}). Store it as text.") from None
                column_labels = np.array([_label_text(name, value) for value in values], str)
                labels = np.where(column_labels == "", labels, column_labels)
        return labels


# Reads some consecutive rows, and can run in any process. It takes a filter for the columns, and the most rows to
# return, which is None for all of them.
RowReader = Callable[[ColumnFilter, int | None], Rows]


def _label_text(column_name: str, value: Any) -> str:
    """Returns one value of a label column as text. A null or a NaN gives an empty string."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    while isinstance(value, list | tuple) and len(value) == 1:
        value = value[0]
    is_nan = value != value
    if value is None or is_nan:
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if column_name == "domain_id" and (isinstance(value, int) or str(value).isdecimal()):
        domain_id = int(value)
        return _COSMOS_DOMAINS.get(domain_id, f"unknown_{domain_id}")
    # Names that look the same must be the same, however their accents and spaces are encoded.
    words = unicodedata.normalize("NFC", str(value).encode(errors="replace").decode()).split()
    return " ".join(words)


def _from_arrow(value: Any, data_type: pa.DataType) -> Any:
    """Decodes the parts of a value that Arrow hands over as JSON text, as bytes or as pairs of a key and a value."""
    if value is None:
        return None
    if getattr(data_type, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if pa.types.is_struct(data_type):
        return {child.name: _from_arrow(value[child.name], child.type) for child in data_type}
    if pa.types.is_map(data_type):
        return {key: _from_arrow(item, data_type.item_type) for key, item in value}
    if is_list(data_type):
        return [_from_arrow(item, data_type.value_type) for item in value]
    return value.decode() if isinstance(value, bytes) else _without_arrays(value)


def _without_arrays(value: Any) -> Any:
    """Turns NumPy arrays and tuples at any depth into lists."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _without_arrays(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_arrays(item) for item in value]
    return value


def _holds_text(value: Any) -> bool:
    """Returns whether the value is a string or a dict, or a list that starts with one."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "OU"
    if isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, str | Mapping)


def numpy_to_arrow(values: np.ndarray) -> pa.Array:
    """Returns an array of `[rows, ...]` as an Arrow column of nested fixed-size lists."""
    # Doubles stay as they are, so that the converter can tell what float32 loses of them.
    if values.dtype.kind == "f" and values.dtype.itemsize != np.dtype(np.float64).itemsize:
        values = as_float32(values)
    # Arrow accepts only this machine's byte order.
    native_values = values.astype(values.dtype.newbyteorder("="))
    array = pa.array(native_values.reshape(-1))
    for size in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def rows_from_records(
    records: Sequence[Mapping[str, Any]], column_filter: ColumnFilter, origin: object, row_names: RowNames
) -> Rows:
    """Builds a table from one dict for each row. A key that a row lacks becomes a null."""
    all_column_names = list(dict.fromkeys(name for record in records for name in record))
    columns = {}
    objects = {}
    for name in all_column_names:
        if not column_filter(name):
            continue
        values = [record.get(name) for record in records]
        if name in TEXT_COLUMNS and any(_holds_text(value) for value in values):
            objects[name] = _without_arrays(values)
            values = [""] * len(records)
        columns[name] = _build_column(name, values, origin=origin, row_names=row_names)
    table = pa.table(columns)
    return Rows(table=table, origin=origin, row_names=row_names, all_column_names=all_column_names, objects=objects)


def _build_column(name: str, values: list[Any], origin: object, row_names: RowNames) -> pa.Array:
    if name in LABEL_COLUMNS:
        return pa.array([_label_text(name, value) for value in values], pa.string())
    if _can_be_stacked(values):
        return numpy_to_arrow(np.stack(values))
    values = [value.tolist() if isinstance(value, np.ndarray) else value for value in values]
    column = _try_arrow_array(values)
    if column is None:
        position = _find_mismatched_value(values)
        shown_value = repr(values[position])[:_MAX_REPR_LENGTH]
        problem = f"{name} is {shown_value}, which is not of the same type and shape throughout"
        raise row_error(origin, row_names[position], problem)
    return column


def _can_be_stacked(values: list[Any]) -> bool:
    """Returns whether the values are all numeric arrays of one shape, and none is empty."""
    for value in values:
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf" or value.size == 0:
            return False
    return len({value.shape for value in values}) == 1


def _find_mismatched_value(values: list[Any]) -> int:
    """Returns the position of the first value that cannot be in one column with the usual ones, or else 0."""
    usual_value = _value_of_usual_type(values[:_VALUES_TO_GUESS_TYPE])
    for position, value in enumerate(values):
        if _try_arrow_array([usual_value, value]) is None:
            return position
    return 0


def _value_of_usual_type(values: list[Any]) -> Any:
    """Returns a value of the Arrow type that is most common among these, nulls aside. It is None if there is none."""
    type_counts: Counter[str] = Counter()
    example_by_type = {}
    for value in values:
        array = _try_arrow_array([value])
        if array is not None and not pa.types.is_null(array.type):
            type_counts[str(array.type)] += 1
            example_by_type[str(array.type)] = value
    if not type_counts:
        return None
    usual_type = max(type_counts, key=lambda type_name: type_counts[type_name])
    return example_by_type[usual_type]


def _try_arrow_array(values: list[Any]) -> pa.Array | None:
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError, TypeError, UnicodeError):
        return None
