"""Stores the values of rows as they are, whatever their shapes, for a user's own layout."""

import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raytrain_app.core.batch import Arrays
from raytrain_app.data.formats.image_sources import is_image_column
from raytrain_app.data.formats.parquet import is_numeric, plain_column, to_dense
from raytrain_app.data.formats.records import Rows
from raytrain_app.data.formats.schemas import Converter, RowSchema, TextRole
from raytrain_app.data.store import RAGGED, Store, end_column, length_column
from raytrain_app.errors import JobError

# A stored value starts with one of these bytes, which says how the rest is encoded.
_ARRAY = b"a"
_BYTES = b"b"
_JSON = b"j"


@dataclass(frozen=True)
class RawSchema(RowSchema):
    columns: tuple[str, ...]

    @property
    def settings(self) -> dict[str, Any]:
        return {"raw columns": self.columns}

    @property
    def required(self) -> Sequence[str]:
        return self.columns

    def text_role(self, name: str) -> TextRole:
        return "any"

    def converter(self, head: Rows) -> Converter:
        return self._convert

    def _convert(self, rows: Rows) -> Arrays:
        return {name + RAGGED: np.array(_encode_column(rows, name), object) for name in self.columns}


def read_value(store: Store, name: str, row: int) -> Any:
    """Returns numbers as an array, bytes as bytes, and anything else as strings, lists and dicts."""
    column = name + RAGGED
    end = int(store.arrays[end_column(column)][row])
    data = store.arrays[column][end - int(store.arrays[length_column(column)][row]) : end].tobytes()
    if data.startswith(_ARRAY):
        return np.lib.format.read_array(io.BytesIO(data[1:]), allow_pickle=False)
    return data[1:] if data.startswith(_BYTES) else json.loads(data[1:])


def _encode_column(rows: Rows, name: str) -> list[bytes]:
    if name not in rows.table.column_names:
        raise JobError(f"{rows.origin} has no column {name}, which the source's first rows have. Add it.")
    if is_image_column(rows, name):
        values = plain_column(rows.table, name).to_pylist()
        values = [value.get("bytes") or value if isinstance(value, dict) else value for value in values]
    elif is_numeric(rows.table[name].type):
        values = [_array_at(rows, name, position) for position in range(len(rows.table))]
    else:
        values = rows.python_values(name)
    return [_encode(value) for value in values]


def _array_at(rows: Rows, name: str, position: int) -> Any:
    """A row with a null, or with lists of different lengths, cannot be an array."""
    table = rows.table.select([name]).slice(position, 1)
    try:
        return to_dense(table, name, rows.origin, row_names=[position])[0, ...]
    except JobError:
        return table[name].to_pylist()[0]


def _encode(value: Any) -> bytes:
    if isinstance(value, bytes):
        return _BYTES + value
    if not isinstance(value, np.ndarray) or value.dtype.kind == "O":
        plain = value.tolist() if isinstance(value, np.ndarray) else value
        return _JSON + json.dumps(plain, default=str).encode()
    buffer = io.BytesIO()
    np.lib.format.write_array(buffer, value, allow_pickle=False)
    return _ARRAY + buffer.getvalue()
