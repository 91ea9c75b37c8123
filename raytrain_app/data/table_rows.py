"""Reads some rows of a table's store, as the arrays that the task gets."""

from typing import NamedTuple

from raytrain_app.core.batch import Arrays
from raytrain_app.core.spec import DataSpec
from raytrain_app.data.source import RowRequest


class TableRows(NamedTuple):
    # These arrays are copies, which the caller may change.
    inputs: Arrays
    # This says why rows could not be read, by their position.
    errors: dict[int, str]


def read_table_rows(request: RowRequest, spec: DataSpec) -> TableRows:
    arrays = request.source.store.arrays
    inputs = {
        name: arrays[name][request.rows].astype(column.dtype, copy=False) for name, column in spec.columns.items()
    }
    return TableRows(inputs, errors={})
