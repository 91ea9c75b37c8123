"""Writes blocks of rows to a new store. `store` describes the format.

A store is named after the checksum of its manifest, and a run resumes only on stores of the same names. The
manifest's keys, their order and the order of the columns must therefore not change.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from raytrain_app.core.batch import Arrays
from raytrain_app.data.store import (
    FORMAT_VERSION,
    IMAGE_FACTS_PREFIX,
    MANIFEST_NAME,
    RAGGED,
    VERSION_WITH_IMAGES,
    Store,
    column_file_name,
    end_column,
    length_column,
)
from raytrain_app.data.store_copies import node_cache
from raytrain_app.utils.partial_files import PARTIAL_FILES, delete_abandoned, scratch_folder
from raytrain_app.utils.storage import Location

_NAME_LENGTH = 32
_SCRATCH_PREFIX = ".partial-"
_WIDEN_BUFFER_BYTES = 16 << 20
# This column is left out of a store in which all its rows are empty. Its files come last, so no other file is renamed.
_OPTIONAL_COLUMN = "position_ids" + RAGGED


def write_store(cache: Location, blocks: Iterable[Arrays]) -> Store:
    """Streams the blocks to this node's disk, and then puts the store in the cache, completely or not at all."""
    parent = Path(cache.path) if cache.is_local else node_cache()
    parent.mkdir(parents=True, exist_ok=True)
    delete_abandoned(parent, [f"{_SCRATCH_PREFIX}*"])
    with scratch_folder(_SCRATCH_PREFIX, parent) as scratch:
        folder = Path(scratch, "store")
        folder.mkdir()
        writer = _StoreWriter(folder)
        for block in blocks:
            writer.append(block)
        manifest_text = json.dumps(writer.finish())
        (folder / MANIFEST_NAME).write_text(manifest_text)
        name = hashlib.sha256(manifest_text.encode()).hexdigest()[:_NAME_LENGTH]
        local_copy = Location.of(parent / name)
        _publish(folder, local_copy)
    if not Store(cache / name).is_complete():
        Store(local_copy).upload(cache / name)
    return Store(cache / name)


def sweep_cache(cache: Location) -> None:
    """Deletes what killed preparations and copies have left in the cache, and in this node's copy of it.

    The finished blocks of a camera's frames stay, because the next preparation goes on from them.
    """
    folders = [node_cache(), Path(cache.path)] if cache.is_local else [node_cache()]
    for folder in folders:
        delete_abandoned(folder, [f"{_SCRATCH_PREFIX}*", f"*/{PARTIAL_FILES}", f".parts/*/{PARTIAL_FILES}"])


def _publish(folder: Path, target: Location) -> None:
    """Renames a finished store to its final name, unless a complete store is there already."""
    if Store(target).is_complete():
        return
    shutil.rmtree(target.path, ignore_errors=True)
    try:
        folder.rename(target.path)
    except OSError:
        # The rename also fails if another run has just published the same content, and that does no harm.
        if not Store(target).is_complete():
            raise


class _StoreWriter:
    """Appends blocks to the column files of a folder, and gathers what the manifest says about them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._columns: dict[str, _ColumnWriter] = {}
        # For each column of text, the code of each text.
        self._codes: dict[str, dict[str, int]] = {}
        # For each ragged column, how many values it holds so far.
        self._ragged_sizes: dict[str, int] = {}
        self._episode_starts: list[int] = []
        self._last_episode = -1
        self._rows = 0

    def append(self, block: Arrays) -> None:
        if not block:
            return
        for name, values in sorted(block.items(), key=lambda item: (item[0] == _OPTIONAL_COLUMN, item[0])):
            if name.endswith(RAGGED):
                self._append_ragged(name, values)
            elif values.dtype.kind in "OU":
                self._append_text(name, values)
            else:
                self._append_array(name, values)
        if "#episode" in block:
            self._record_episode_starts(block["#episode"])
        any_column = next(iter(block.values()))
        self._rows += len(any_column)

    def finish(self) -> dict[str, Any]:
        """Flushes every column to disk, and returns the manifest."""
        if self._ragged_sizes.get(_OPTIONAL_COLUMN) == 0:
            for name in (_OPTIONAL_COLUMN, end_column(_OPTIONAL_COLUMN), length_column(_OPTIONAL_COLUMN)):
                del self._columns[name]
                (self._folder / column_file_name(len(self._columns))).unlink()
        has_images = any(name.startswith(IMAGE_FACTS_PREFIX) for name in self._columns)
        return {
            "format_version": VERSION_WITH_IMAGES if has_images else FORMAT_VERSION,
            "rows": self._rows,
            "columns": [{"name": name, **column.finish()} for name, column in self._columns.items()],
            "labels": {name: list(codes) for name, codes in self._codes.items()},
            "episode_starts": self._episode_starts,
        }

    def _append_array(self, name: str, values: np.ndarray) -> None:
        if name not in self._columns:
            path = self._folder / column_file_name(len(self._columns))
            self._columns[name] = _ColumnWriter(path, dtype=values.dtype, shape=values.shape[1:])
        self._columns[name].append(values)

    def _append_ragged(self, name: str, rows: np.ndarray) -> None:
        """Stores rows of bytes or of token ids end to end, with the length and the end of each."""
        lengths = np.array([len(row) for row in rows], np.int32)
        offset = self._ragged_sizes.get(name, 0)
        self._append_array(length_column(name), lengths)
        self._append_array(end_column(name), offset + np.cumsum(lengths, dtype=np.int64))
        if isinstance(rows[0], bytes):
            self._append_array(name, np.frombuffer(b"".join(rows), np.uint8))
        else:
            self._append_array(name, np.concatenate([np.asarray(row, np.int32) for row in rows]))
        self._ragged_sizes[name] = offset + int(lengths.sum(dtype=np.int64))

    def _append_text(self, name: str, values: np.ndarray) -> None:
        """Stores text as codes. They follow the order of first appearance, so the blocks' sizes do not affect them."""
        texts, first_rows, inverse = np.unique(values.astype(str), return_index=True, return_inverse=True)
        code_by_text = self._codes.setdefault(name, {})
        for text in texts[np.argsort(first_rows)].tolist():
            code_by_text.setdefault(text, len(code_by_text))
        codes = np.array([code_by_text[text] for text in texts.tolist()], np.int32)
        self._append_array(name, codes[inverse])

    def _record_episode_starts(self, episodes: np.ndarray) -> None:
        starts_in_block = np.flatnonzero(np.diff(episodes, prepend=self._last_episode))
        self._episode_starts += (self._rows + starts_in_block).tolist()
        self._last_episode = episodes[-1]


class _ColumnWriter:
    """Appends arrays to one column's file."""

    def __init__(self, path: Path, dtype: np.dtype, shape: tuple[int, ...]) -> None:
        self._path = path
        self._dtype = dtype
        self._shape = shape
        # These go into the manifest, so that nobody has to scan a column of token ids, lengths or booleans for them.
        self._max_value = 0
        self._true_count = 0

    def append(self, values: np.ndarray) -> None:
        if values.dtype != self._dtype:
            # In JSON, a column that has held only whole numbers may meet its first fraction in a later block.
            has_floats = "f" in (values.dtype.kind, self._dtype.kind)
            self._widen(np.dtype(np.float32 if has_floats else np.int64))
        if values.dtype == np.int32:
            self._max_value = max(self._max_value, int(values.max(initial=0)))
        if values.dtype == bool:
            self._true_count += int(values.sum())
        flat = np.ascontiguousarray(values, self._dtype).reshape(-1)
        with self._path.open("ab") as file:
            file.write(flat.view(np.uint8).data)

    def finish(self) -> dict[str, Any]:
        """Flushes the file to disk, and returns the column's entry in the manifest."""
        with self._path.open("rb") as file:
            os.fsync(file.fileno())
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        return {
            "dtype": self._dtype.name,
            "shape": self._shape,
            "highest": self._max_value,
            "total": self._true_count,
            "bytes": self._path.stat().st_size,
            "sha256": digest,
        }

    def _widen(self, dtype: np.dtype) -> None:
        """Converts what has been written so far to `dtype`."""
        if dtype == self._dtype:
            return
        narrow_path = self._path.rename(self._path.with_suffix(".narrow"))
        with narrow_path.open("rb") as narrow_file, self._path.open("wb") as wide_file:
            while data := narrow_file.read(_WIDEN_BUFFER_BYTES):
                wide_file.write(np.frombuffer(data, self._dtype).astype(dtype).tobytes())
        narrow_path.unlink()
        self._dtype = dtype
