"""Finds which columns hold images, and where each row's image is: in the table, in a file or in a Python object."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from raytrain_app.data.formats.image_decoding import ImageSource
from raytrain_app.data.formats.parquet import plain_column
from raytrain_app.data.formats.ranges import ObjectRows
from raytrain_app.data.formats.records import Rows
from raytrain_app.utils.storage import Location


def is_image_column(rows: Rows, name: str) -> bool:
    """Returns whether the column holds images: as objects, as bytes, or in Hugging Face's `{bytes, path}`."""
    if isinstance(rows, ObjectRows) and name in rows.images:
        return True
    if name not in rows.table.column_names:
        return False
    data_type = rows.table.schema.field(name).type
    data_type = getattr(data_type, "storage_type", data_type)
    if pa.types.is_struct(data_type):
        return is_image_record({field.name: None for field in data_type})
    return data_type in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(data_type)


def is_image_record(value: Any) -> bool:
    return isinstance(value, Mapping) and bool(value) and value.keys() <= {"bytes", "path"}


def image_source(value: Any, origin: object) -> ImageSource | None:
    """Returns the image that bytes or a `{bytes, path}` stand for. A relative path starts beside the table's file."""
    if not isinstance(value, Mapping):
        return value
    if isinstance(value.get("bytes"), bytes):
        return value["bytes"]
    path = value.get("path")
    if not isinstance(path, str) or "://" in path or "\0" in path:
        return None
    if not isinstance(origin, Location):
        return Location.of(path)
    leaves_folder = os.path.isabs(path) or ".." in path.split("/")
    return origin.parent / path if origin.is_local or not leaves_folder else None


def is_from_dataset(rows: Rows) -> bool:
    return isinstance(rows, ObjectRows) and not isinstance(rows.origin, Location)


def image_sources(rows: Rows, name: str) -> Sequence[ImageSource | None]:
    if isinstance(rows, ObjectRows) and name in rows.images:
        return rows.images[name]
    return [image_source(value, rows.origin) for value in plain_column(rows.table, name).to_pylist()]


def declared_mode(rows: Rows, name: str) -> str | None:
    """Returns the mode to which a Hugging Face `Image(mode=...)` converts the column, from a Parquet file's schema."""
    try:
        metadata = json.loads(rows.table.schema.metadata[b"huggingface"])
        return metadata["info"]["features"][name]["mode"]
    except (KeyError, TypeError, ValueError):
        return None


def linked_files(rows: Rows, name: str) -> list[str]:
    """Returns the paths of the image files that a table's column only names. A folder's images are its own files."""
    if isinstance(rows, ObjectRows):
        return []
    return [source.path for source in image_sources(rows, name) if isinstance(source, Location)]
