"""Lets a run resume that began when stores held their images decoded.

Such a run knows its data by the checksum of that store. The same checksum is computed here from the encoded images,
without writing anything. It must stay as that release computed it, whatever becomes of `store_writer`.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from raytrain_app.core.spec import Column
from raytrain_app.data.store import Store
from raytrain_app.data.stored_images import StoredImages, decode_record, stored_images
from raytrain_app.data.table_columns import stored_columns
from raytrain_app.utils.image_values import UnreadableImage

_NAME_LENGTH = 12
_BLOCK_BYTES = 16 << 20


def is_decoded_content(store: Store, content: object) -> bool:
    """Returns whether `content` is what an earlier release's identity said about the same rows."""
    start = f"{store.rows} rows with checksum "
    # The words are compared first, because the checksum takes a pass over every image.
    return isinstance(content, str) and content.startswith(start) and content == start + _decoded_checksum(store)


@lru_cache
def _decoded_checksum(store: Store) -> str:
    """Returns an empty string for images that the earlier release refused."""
    images = stored_images(store)
    image_columns = {column for each in images.values() for column in each.store_columns}
    columns = {name: column for name, column in store.columns.items() if name not in image_columns}
    columns |= stored_columns(store)
    entries = []
    for name, column in sorted(columns.items()):
        blocks = _decoded_images(images[name], column, store.rows) if name in images else _blocks(store.arrays[name])
        try:
            entries.append(_manifest_entry(name, column, blocks))
        except UnreadableImage:
            return ""
    manifest = {
        "format_version": 1,
        "rows": store.rows,
        "columns": entries,
        "labels": store.labels,
        "episode_starts": [],
    }
    return hashlib.sha256(json.dumps(manifest).encode()).hexdigest()[:_NAME_LENGTH]


def _decoded_images(images: StoredImages, column: Column, row_count: int) -> Iterator[np.ndarray]:
    for row in range(row_count):
        values = decode_record(images.record(row), images.kind)
        if values.shape[-2:] != column.shape[-2:]:
            raise UnreadableImage("has another size")
        yield np.broadcast_to(values, column.shape)


def _blocks(values: np.ndarray) -> Iterator[np.ndarray]:
    rows_per_block = max(1, _BLOCK_BYTES // values[:1].nbytes)
    return (values[start : start + rows_per_block] for start in range(0, len(values), rows_per_block))


def _manifest_entry(name: str, column: Column, blocks: Iterable[np.ndarray]) -> dict[str, Any]:
    digest = hashlib.sha256()
    highest = 0
    true_count = 0
    size = 0
    for block in blocks:
        values = np.ascontiguousarray(block, column.dtype)
        digest.update(values.tobytes())
        size += values.nbytes
        if column.dtype == "int32":
            highest = max(highest, int(values.max()))
        if column.dtype == "bool":
            true_count += int(values.sum())
    return {
        "name": name,
        "dtype": column.dtype,
        "shape": column.shape,
        "highest": highest,
        "total": true_count,
        "bytes": size,
        "sha256": digest.hexdigest(),
    }
