"""Parquet files, and Arrow columns as dense arrays. Every error names the file."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location

_LFS = b"version https://git-lfs"


def refuse_lfs_pointer(file: Location, start: bytes) -> None:
    if start.startswith(_LFS):
        raise JobError(f"{file} is a Git LFS pointer, not the file itself. Run `git lfs pull` in that repository.")


@contextmanager
def open_parquet(file: Location) -> Iterator[pq.ParquetFile]:
    if not file.is_file():
        raise JobError(f"{file} is missing. Download it again, or leave its episodes out with `episodes`.")
    try:
        with file.open() as stream:
            refuse_lfs_pointer(file, stream.read(len(_LFS)))
            yield pq.ParquetFile(stream, page_checksum_verification=True)
    except (OSError, pa.ArrowException) as error:
        reason = str(error).partition("\n")[0].partition(". Either")[0][:200]
        raise JobError(f"{file} is corrupt or not a Parquet file ({reason}). Download or write it again.") from None


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def is_numeric(kind: pa.DataType) -> bool:
    """Numbers, or lists of them to any depth."""
    kind = getattr(kind, "storage_type", kind)
    if is_list(kind):
        return is_numeric(kind.value_type)
    return (
        pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind) or pa.types.is_null(kind)
    )


def dense(table: pa.Table, name: str, file: object, rows: Any, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """A numeric column as `[rows, *shape]`. `rows` are the table's row numbers in the file, for errors.

    pandas stores a NaN as null, so in its files a null among floats is one. The guard drops and names that sample.
    """
    values = table[name].combine_chunks()
    declared = _tensor_shape(table.schema.field(name))
    values = getattr(values, "storage", values)
    found: list[int] = []

    def fail(position: int, problem: str) -> JobError:
        row = rows[position // max(1, int(np.prod(found)))]
        return JobError(f"{file}, row {row}: {name} {problem}. Repair or remove that row.")

    while True:
        if values.null_count and not (pa.types.is_floating(values.type) and b"pandas" in (table.schema.metadata or {})):
            raise fail(pc.index(values.is_null(), True).as_py(), "is null, or holds a null")
        if not is_list(values.type):
            break
        lengths = pc.list_value_length(values).to_numpy()
        if shape and not declared and len(found) < len(shape):
            usual = shape[len(found)]
        else:
            usual = int(np.bincount(lengths, minlength=1).argmax())
        if len(odd := np.flatnonzero(lengths != usual)):
            raise fail(int(odd[0]), f"has {lengths[odd[0]]} values where the other rows have {usual}")
        found.append(usual)
        values = values.flatten()
    result = values.to_numpy(zero_copy_only=False).reshape(len(table), *(declared or found))
    if shape is not None and result.shape[1:] != shape and len(table):
        raise fail(0, f"has shape {list(result.shape[1:])} where the other rows have {list(shape)}")
    return result


def _tensor_shape(field: pa.Field) -> tuple[int, ...] | None:
    """The shape of a tensor column, which Arrow and Ray Data store flat."""
    if isinstance(field.type, pa.BaseExtensionType):
        shape = getattr(field.type, "shape", None)
    elif (metadata := field.metadata or {}).get(b"ARROW:extension:name", b"").startswith(b"ray.data.arrow_tensor"):
        try:
            shape = json.loads(metadata[b"ARROW:extension:metadata"])
        except ValueError:
            return None
    else:
        return None
    return tuple(shape) if shape and all(isinstance(size, int) for size in shape) else None


def as_float32(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):  # what overflows becomes infinite, and the guard names it
        return values.astype(np.float32, copy=False)
