"""Reads `.npz` files, in which each array is a column. The arrays' headers are checked before any is loaded."""

import math
import tokenize
import zipfile
import zlib
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raytrain_app.data.formats.memory import check_row_bytes
from raytrain_app.data.formats.parquet import LFS_HEADER_BYTES, as_float32, refuse_lfs_pointer
from raytrain_app.data.formats.records import LABEL_COLUMNS, ColumnFilter, Rows, numpy_to_arrow
from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location

# zipfile raises RuntimeError for an encrypted member, and NumPy's parser lets the last two through.
_READ_ERRORS = (
    OSError,
    ValueError,
    EOFError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
    SyntaxError,
    tokenize.TokenError,
)
# These are NumPy's kinds for booleans, integers, floats, text and bytes.
_READABLE_KINDS = "biufUS"


class _Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


def read_npz(file: Location, column_filter: ColumnFilter, max_rows: int | None) -> Rows:
    with file.open() as stream:
        refuse_lfs_pointer(file, stream.read(LFS_HEADER_BYTES))
        stream.seek(0)
        try:
            archive = np.lib.npyio.NpzFile(stream, allow_pickle=False)
            names = [name for name in archive.files if column_filter(name)]
            _check_headers(file, {name: _read_header(archive, name) for name in names})
            table = pa.table({name: _to_column(name, np.atleast_1d(archive[name])[:max_rows]) for name in names})
        except JobError:
            raise
        except _READ_ERRORS as error:
            raise JobError(f"{file} cannot be read ({error}). Write it with numpy.savez, from plain arrays.") from None
    return Rows(table=table, origin=file, row_names=range(len(table)), all_column_names=archive.files)


def _read_header(archive: np.lib.npyio.NpzFile, name: str) -> _Header:
    assert archive.zip is not None, "the archive is open"
    member = name if name in archive.zip.namelist() else f"{name}.npy"
    with archive.zip.open(member) as stream:
        if np.lib.format.read_magic(stream) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
    return _Header(shape or (1,), dtype)


def _check_headers(file: Location, headers: dict[str, _Header]) -> None:
    """Raises one error that has a line for each fault."""
    faults = []
    for name, header in headers.items():
        if header.dtype.kind == "c":
            faults.append(f"{file}: {name} is complex. Store its real and imaginary parts along a further axis.")
        elif header.dtype.kind not in _READABLE_KINDS:
            faults.append(f"{file}: {name} holds {header.dtype}. Write it with numpy.savez, from plain arrays.")
        elif 0 in header.shape[1:]:
            faults.append(f"{file}: {name} has shape {list(header.shape)}, so its rows are empty. Fill or remove it.")
    if len({header.shape[0] for header in headers.values()}) > 1:
        lengths = ", ".join(f"{header.shape[0]} in {name}" for name, header in headers.items())
        faults.append(f"{file} has arrays of different lengths: {lengths}. Give each a row per sample.")
    if faults:
        raise JobError("\n".join(faults))
    check_row_bytes(sum(_row_bytes(header) for header in headers.values()), origin=file)


def _row_bytes(header: _Header) -> int:
    """Returns the size of a row in the file, or in the store if it is larger there."""
    becomes_int64 = header.dtype.kind in "iu" and header.dtype != np.uint8
    dtype = np.dtype(np.int64) if becomes_int64 else header.dtype
    return math.prod(header.shape[1:]) * dtype.itemsize


def _to_column(name: str, values: np.ndarray) -> pa.Array:
    if name in LABEL_COLUMNS and values.dtype.kind == "f":
        # A label's text is part of the store's checksum, and that text is made from the float32 value.
        values = as_float32(values)
    return numpy_to_arrow(values)
