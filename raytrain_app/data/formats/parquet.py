"""Opens Parquet files, and converts Arrow columns to dense NumPy arrays. Every error names the file."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location

_LFS_HEADER = b"version https://git-lfs"
LFS_HEADER_BYTES = len(_LFS_HEADER)
_MAX_REASON_LENGTH = 200

# What errors call each row of a table. That is its number in the file, sometimes with a line number or a file name.
RowNames = Sequence[int | str] | np.ndarray


def refuse_lfs_pointer(file: Location, header: bytes) -> None:
    """Raises if the file's first bytes show that Git left a pointer in place of its content."""
    if header.startswith(_LFS_HEADER):
        raise JobError(f"{file} is a Git LFS pointer, not the file itself. Run `git lfs pull` in that repository.")


@contextmanager
def open_parquet(file: Location) -> Iterator[pq.ParquetFile]:
    """Yields the open file. A failure to read it, also inside the `with` block, becomes a `JobError`."""
    if not file.is_file():
        raise JobError(f"{file} is missing. Download it again, or leave its episodes out with `episodes`.")
    try:
        with file.open() as stream:
            refuse_lfs_pointer(file, stream.read(LFS_HEADER_BYTES))
            yield pq.ParquetFile(stream, page_checksum_verification=True)
    except (MemoryError, ConnectionError):
        # These say nothing about the file. Arrow's own MemoryError is an ArrowException too.
        raise
    except (OSError, UnicodeError, pa.ArrowException) as error:
        first_line, _, _ = str(error).partition("\n")
        # Arrow goes on with "Either the file is corrupted or this is not a parquet file", which would repeat ours.
        reason, _, _ = first_line.partition(". Either")
        raise JobError(
            f"{file} is corrupt or not a Parquet file ({reason[:_MAX_REASON_LENGTH]}). Download or write it again."
        ) from None


class RowError(JobError):
    """The fault lies in one row, so the other rows can be read without it."""


def row_error(origin: object, row_name: object, problem: str) -> RowError:
    return RowError(f"{origin}, row {row_name}: {problem}. Repair or remove that row.")


def is_list(data_type: pa.DataType) -> bool:
    return pa.types.is_list(data_type) or pa.types.is_large_list(data_type) or pa.types.is_fixed_size_list(data_type)


def is_string(data_type: pa.DataType) -> bool:
    """pandas stores a categorical column as a dictionary."""
    if pa.types.is_dictionary(data_type):
        return is_string(data_type.value_type)
    return data_type in (pa.string(), pa.large_string(), pa.string_view())


def is_numeric(data_type: pa.DataType) -> bool:
    """Returns whether the type holds numbers, or lists of them to any depth. Booleans and nulls count as numbers."""
    # An extension type, such as a tensor, is judged by the type in which it is stored.
    data_type = getattr(data_type, "storage_type", data_type)
    if is_list(data_type):
        return is_numeric(data_type.value_type)
    return (
        pa.types.is_floating(data_type)
        or pa.types.is_integer(data_type)
        or pa.types.is_boolean(data_type)
        or pa.types.is_null(data_type)
    )


def plain_column(table: pa.Table, name: str) -> pa.Array:
    """Returns a column as a single array, without any extension type around it."""
    column = table[name].combine_chunks()
    return getattr(column, "storage", column)


def to_dense(
    table: pa.Table, name: str, origin: object, row_names: RowNames, shape: tuple[int, ...] | None = None
) -> np.ndarray:
    """Returns a numeric column as an array of `[rows, *shape]`, or raises for a row with a null or another shape.

    Without a `shape`, the rows must have the shape that most of them have. `origin` and `row_names` are for errors.
    """
    tensor_shape = _tensor_shape(table.schema.field(name))
    # A tensor column is stored flat, so the lengths of its lists are not those of `shape`.
    expected_lengths = shape if shape and not tensor_shape else ()
    list_lengths: list[int] = []

    def error_at(position: int, problem: str) -> JobError:
        """Names the row that holds an element, given its position among the lists that are flattened so far."""
        elements_per_row = max(1, math.prod(list_lengths))
        return row_error(origin, row_names[position // elements_per_row], f"{name} {problem}")

    # Each round of this loop checks one level of nested lists, and flattens it.
    values = plain_column(table, name)
    while True:
        if values.null_count and not _nulls_are_nans(values, table):
            raise error_at(pc.index(values.is_null(), value=True).as_py(), "is null, or holds a null")
        if not is_list(values.type):
            break
        lengths = pc.list_value_length(values).to_numpy()
        depth = len(list_lengths)
        expected = expected_lengths[depth] if depth < len(expected_lengths) else _most_common(lengths)
        wrong_positions = np.flatnonzero(lengths != expected)
        if len(wrong_positions):
            position = int(wrong_positions[0])
            raise error_at(position, f"has {lengths[position]} values where the other rows have {expected}")
        list_lengths.append(expected)
        values = values.flatten()

    array = values.to_numpy(zero_copy_only=False).reshape(len(table), *(tensor_shape or list_lengths))
    if shape is not None and array.shape[1:] != shape and len(table):
        raise error_at(0, f"has shape {list(array.shape[1:])} where the other rows have {list(shape)}")
    return array


def _nulls_are_nans(values: pa.Array, table: pa.Table) -> bool:
    """pandas stores a NaN as a null. It is read back as a NaN, so that the guard drops and names that sample."""
    return pa.types.is_floating(values.type) and b"pandas" in (table.schema.metadata or {})


def _most_common(lengths: np.ndarray) -> int:
    if not len(lengths) or lengths.min() == lengths.max():
        return int(lengths.max(initial=0))
    # `bincount` would need a counter for every length up to the longest, which may be hundreds of millions.
    distinct, counts = np.unique(lengths, return_counts=True)
    return int(distinct[counts.argmax()])


def _tensor_shape(field: pa.Field) -> tuple[int, ...] | None:
    """Returns the shape of a column of fixed-shape tensors, which Arrow and Ray Data store flat, or else None."""
    metadata = field.metadata or {}
    if isinstance(field.type, pa.BaseExtensionType):
        shape = getattr(field.type, "shape", None)
    elif metadata.get(b"ARROW:extension:name", b"").startswith(b"ray.data.arrow_tensor"):
        # Arrow does not know Ray's extension type until Ray Data is imported, and leaves it in the metadata.
        try:
            shape = json.loads(metadata[b"ARROW:extension:metadata"])
        except ValueError:
            return None
    else:
        return None
    if not shape or not all(isinstance(size, int) for size in shape):
        return None
    return tuple(shape)


def as_float32(values: np.ndarray) -> np.ndarray:
    # A value that overflows becomes infinite, and the guard names its sample later.
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(np.float32, copy=False)
