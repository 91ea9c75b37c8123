"""A prepared source: one flat file per column, memory-mapped, in a folder named after its content."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from raytrain_app.batch import Arrays
from raytrain_app.spec import Column
from raytrain_app.storage import Location

FORMAT_VERSION = 1
_MANIFEST = "store.json"


class Store:
    """Only its address is pickled. Each process maps the files itself, after copying them from object storage."""

    def __init__(self, location: Location) -> None:
        self.location = location

    def __reduce__(self) -> tuple[type, tuple[Location]]:
        return Store, (self.location,)

    @cached_property
    def manifest(self) -> dict[str, Any]:
        return json.loads((self.location / _MANIFEST).read_bytes())

    @property
    def rows(self) -> int:
        return self.manifest["rows"]

    @property
    def labels(self) -> dict[str, list[str]]:
        return self.manifest["labels"]

    @cached_property
    def columns(self) -> dict[str, Column]:
        return {each["name"]: Column(shape=each["shape"], dtype=each["dtype"]) for each in self.manifest["columns"]}

    @cached_property
    def arrays(self) -> Arrays:
        folder = self._local_folder()
        return {
            name: np.asarray(np.memmap(folder / f"{n}.bin", column.dtype, "r", shape=(self.rows, *column.shape)))
            for n, (name, column) in enumerate(self.columns.items())
        }

    @cached_property
    def episode_starts(self) -> np.ndarray:
        """The first row of each episode, and then the number of rows."""
        return np.array([*self.manifest["episode_starts"], self.rows])

    def is_whole(self) -> bool:
        try:
            sizes = [each["bytes"] for each in self.manifest["columns"]]
            current = self.manifest["format_version"] == FORMAT_VERSION
        except (OSError, ValueError, KeyError, TypeError):
            return False
        return current and all((self.location / f"{n}.bin").info().size == size for n, size in enumerate(sizes))

    def _local_folder(self) -> Path:
        if self.location.is_local:
            return Path(self.location.path)
        local = Location.of(node_cache() / self.location.name)
        if not Store(local).is_whole():
            _copy(self.location, local)
        return Path(local.path)


def node_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "raytrain", "stores")


def write_store(cache: Location, pieces: Iterable[Arrays]) -> Store:
    """Streams the pieces to disk, and publishes the folder whole or not at all."""
    parent = Path(cache.path) if cache.is_local else node_cache()
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent, prefix=".partial-") as scratch:
        folder = Path(scratch, "store")
        folder.mkdir()
        text = json.dumps(_write_columns(folder, pieces))
        (folder / _MANIFEST).write_text(text)
        local = Location.of(parent / hashlib.sha256(text.encode()).hexdigest()[:32])
        if not Store(local).is_whole():
            shutil.rmtree(local.path, ignore_errors=True)
            try:
                folder.rename(local.path)
            except OSError:
                if not Store(local).is_whole():  # else another run has just published the same content
                    raise
    if not Store(cache / local.name).is_whole():
        _copy(local, cache / local.name)
    return Store(cache / local.name)


def _copy(source: Location, target: Location) -> None:
    for file in sorted(source.files(), key=lambda file: file.name == _MANIFEST):
        file.copy_to(target / file.name)


def _write_columns(folder: Path, pieces: Iterable[Arrays]) -> dict[str, Any]:
    columns: dict[str, dict[str, Any]] = {}
    files, digests = {}, {}
    labels: dict[str, dict[str, int]] = {}
    starts: list[int] = []
    rows, episode = 0, -1
    with ExitStack() as stack:
        for piece in filter(None, pieces):
            for name, values in sorted(piece.items()):
                if values.dtype.kind in "OU":
                    codes = labels.setdefault(name, {})
                    values = np.array([codes.setdefault(str(text), len(codes)) for text in values], np.int32)
                if name not in columns:
                    files[name] = stack.enter_context((folder / f"{len(columns)}.bin").open("wb"))
                    digests[name] = hashlib.sha256()
                    columns[name] = {"name": name, "dtype": values.dtype.name, "shape": values.shape[1:]}
                data = np.ascontiguousarray(values, columns[name]["dtype"]).reshape(-1).view(np.uint8).data
                files[name].write(data)
                digests[name].update(data)
            if (episodes := piece.get("#episode")) is not None:
                starts += (rows + np.flatnonzero(np.diff(episodes, prepend=episode))).tolist()
                episode = episodes[-1]
            rows += len(values)
        for name, column in columns.items():
            files[name].flush()
            os.fsync(files[name].fileno())
            column |= {"bytes": files[name].tell(), "sha256": digests[name].hexdigest()}
    return {
        "format_version": FORMAT_VERSION,
        "rows": rows,
        "columns": list(columns.values()),
        "labels": {name: list(codes) for name, codes in labels.items()},
        "episode_starts": starts,
    }
