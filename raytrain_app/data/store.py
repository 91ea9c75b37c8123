"""Reads a store: a folder that is named after its content, with one flat, memory-mapped file for each column.

The manifest, `store.json`, lists the columns, and the file of the nth column is `n.bin`. There are three special kinds.

- A name that starts with `#` is bookkeeping, such as `#episode`, and is not an input of the task.
- A column of text is stored as integer codes. The manifest's `labels` give the text of each code.
- A name that ends in `RAGGED` has rows of different lengths, which are stored end to end. Two more columns, named by
  `length_column` and `end_column`, say where each row is.
"""

import json
from collections.abc import Callable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from raytrain_app.core.batch import Arrays
from raytrain_app.core.spec import Column
from raytrain_app.data import store_copies
from raytrain_app.data.store_copies import StoredFile, node_cache
from raytrain_app.utils.outage import retry_reading
from raytrain_app.utils.storage import Location

# Only a store of a table's encoded images has version 2. Any other keeps version 1, and so keeps its name.
FORMAT_VERSION = 1
VERSION_WITH_IMAGES = 2
IMAGE_FACTS_PREFIX = "#image "
RAGGED = "[]"
MANIFEST_NAME = "store.json"
_MAX_OPEN_STORES = 8192
# A store that nobody has downloaded in advance is fetched at its first use, with this much patience for an outage.
_FIRST_USE_TIMEOUT_S = 60.0


def length_column(name: str) -> str:
    """Returns the name of the column that holds the length of each row of a ragged column."""
    return f"#length {name}"


def end_column(name: str) -> str:
    """Returns the name of the column that holds the offset at which each row of a ragged column ends."""
    return f"#end {name}"


def column_file_name(position: int) -> str:
    return f"{position}.bin"


class Store:
    """A store, opened lazily.

    Only its location is pickled. Each process maps the files itself, after copying them if they are in object storage.
    """

    def __init__(self, location: Location) -> None:
        self.location = location

    def __reduce__(self) -> tuple[Callable[[Location], "Store"], tuple[Location]]:
        return _open_cached, (self.location,)

    @cached_property
    def manifest(self) -> dict[str, Any]:
        return json.loads((self.location / MANIFEST_NAME).read_bytes())

    @property
    def rows(self) -> int:
        return self.manifest["rows"]

    @property
    def labels(self) -> dict[str, list[str]]:
        """For each column of text, the text for which each code stands."""
        return self.manifest["labels"]

    @cached_property
    def columns(self) -> dict[str, Column]:
        entries = self.manifest["columns"]
        return {entry["name"]: Column(shape=entry["shape"], dtype=entry["dtype"]) for entry in entries}

    @property
    def input_names(self) -> list[str]:
        """The names of the columns that are not bookkeeping."""
        return [name for name in self.columns if not name.startswith("#")]

    @cached_property
    def arrays(self) -> Arrays:
        """Every column as a read-only, memory-mapped array."""
        folder = self.download(_FIRST_USE_TIMEOUT_S)
        arrays = {}
        for position, entry in enumerate(self.manifest["columns"]):
            if entry["bytes"]:
                flat = np.asarray(np.memmap(folder / column_file_name(position), entry["dtype"], mode="r"))
            else:
                # An empty file cannot be mapped.
                flat = np.empty(0, entry["dtype"])
            arrays[entry["name"]] = flat.reshape(-1, *entry["shape"])
        return arrays

    @cached_property
    def episode_starts(self) -> np.ndarray:
        """The first row of each episode, and then the number of rows."""
        return np.array([*self.manifest["episode_starts"], self.rows])

    def max_value(self, name: str) -> int:
        """Returns the largest value in a column of token ids or of lengths."""
        return self._manifest_entry(name)["highest"]

    def count_true(self, name: str) -> int:
        """Returns how many values of a boolean column are true."""
        return self._manifest_entry(name)["total"]

    def is_complete(self) -> bool:
        """Returns whether the manifest is readable and of a known format, and every file has its listed size."""
        try:
            files = self._files
            format_version = self.manifest["format_version"]
        except (OSError, ValueError, KeyError, TypeError):
            return False
        if format_version not in (FORMAT_VERSION, VERSION_WITH_IMAGES):
            return False
        sizes = store_copies.file_sizes(self.location)
        if self.location.is_local:
            return all(sizes.get(file.name) == file.size for file in files)
        return all(store_copies.objects_of(file, sizes) for file in files)

    def download(self, timeout_s: float) -> Path:
        """Returns a folder on this node's disk that holds the store, and copies the store there if need be."""
        if self.location.is_local:
            return Path(self.location.path)
        folder = node_cache() / self.location.name
        local_copy = Store(Location.of(folder))
        if local_copy.is_complete():
            self.manifest = local_copy.manifest
            return folder
        text = retry_reading((self.location / MANIFEST_NAME).read_bytes, timeout_s=timeout_s, what=self.location)
        self.manifest = json.loads(text)
        store_copies.download(self.location, self._files, folder, timeout_s)
        # The manifest goes last, so that an interrupted copy does not look complete.
        (local_copy.location / MANIFEST_NAME).write_bytes(text)
        return folder

    def upload(self, target: Location) -> None:
        """Copies a local store to object storage, with the manifest last."""
        store_copies.upload(self.location, self._files, target)
        (self.location / MANIFEST_NAME).copy_to(target / MANIFEST_NAME)

    @property
    def _files(self) -> list[StoredFile]:
        entries = enumerate(self.manifest["columns"])
        return [StoredFile(column_file_name(position), entry["bytes"], entry["sha256"]) for position, entry in entries]

    def _manifest_entry(self, name: str) -> dict[str, Any]:
        return next(entry for entry in self.manifest["columns"] if entry["name"] == name)


@lru_cache(_MAX_OPEN_STORES)
def _open_cached(location: Location) -> Store:
    """Unpickles a store to one object for each process.

    A process loads many blocks, and mapping a large store anew for each block would cost a page fault for every row.
    """
    return Store(location)
