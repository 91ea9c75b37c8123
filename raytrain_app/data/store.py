"""A prepared source: one flat file per column, memory-mapped, in a folder named after its content."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from raytrain_app.core.batch import Arrays
from raytrain_app.core.spec import Column
from raytrain_app.utils.storage import Location

FORMAT_VERSION = 1
RAGGED = "[]"
_MANIFEST = "store.json"


class Store:
    """Only its address is pickled. Each process maps the files itself, after copying them from object storage."""

    def __init__(self, location: Location) -> None:
        self.location = location

    def __reduce__(self) -> tuple[Any, tuple[Location]]:
        return _opened, (self.location,)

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
        arrays = {}
        for number, each in enumerate(self.manifest["columns"]):
            flat: Any = np.memmap(folder / f"{number}.bin", each["dtype"], "r") if each["bytes"] else []
            arrays[each["name"]] = np.asarray(flat, each["dtype"]).reshape(-1, *each["shape"])
        return arrays

    def highest(self, name: str) -> int:
        """The largest value of a column of token ids or lengths."""
        return next(each["highest"] for each in self.manifest["columns"] if each["name"] == name)

    def total(self, name: str) -> int:
        """How many values of a boolean column are true."""
        return next(each["total"] for each in self.manifest["columns"] if each["name"] == name)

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


@lru_cache(8192)
def _opened(location: Location) -> Store:
    """A process serves many blocks, and mapping a large store anew for each would cost a page fault for every row."""
    return Store(location)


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


class _ColumnFile:
    def __init__(self, path: Path, like: np.ndarray) -> None:
        self.path, self.dtype, self.shape = path, like.dtype, like.shape[1:]
        self.highest = self.total = 0

    def append(self, values: np.ndarray) -> None:
        if values.dtype != self.dtype:  # in JSON, a column of whole numbers may meet its first fraction late
            self._widen(np.dtype(np.float32 if "f" in (values.dtype.kind, self.dtype.kind) else np.int64))
        if values.dtype == np.int32:
            self.highest = max(self.highest, int(values.max(initial=0)))
        if values.dtype == bool:
            self.total += int(values.sum())
        with self.path.open("ab") as file:
            file.write(np.ascontiguousarray(values, self.dtype).reshape(-1).view(np.uint8).data)

    def _widen(self, dtype: np.dtype) -> None:
        if dtype != self.dtype:
            narrow = self.path.rename(self.path.with_suffix(".narrow"))
            with narrow.open("rb") as source, self.path.open("wb") as target:
                while data := source.read(1 << 24):
                    target.write(np.frombuffer(data, self.dtype).astype(dtype).tobytes())
            narrow.unlink()
            self.dtype = dtype

    def finish(self) -> dict[str, Any]:
        with self.path.open("rb") as file:
            os.fsync(file.fileno())
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        layout = {"dtype": self.dtype.name, "shape": self.shape, "highest": self.highest, "total": self.total}
        return layout | {"bytes": self.path.stat().st_size, "sha256": digest}


def _write_columns(folder: Path, pieces: Iterable[Arrays]) -> dict[str, Any]:
    """Text is stored as codes. A ragged column is stored flat, with each row's length and end."""
    files: dict[str, _ColumnFile] = {}
    labels: dict[str, dict[str, int]] = {}
    ends: dict[str, int] = {}
    starts: list[int] = []
    rows, episode = 0, -1

    def append(name: str, values: np.ndarray) -> None:
        files.setdefault(name, _ColumnFile(folder / f"{len(files)}.bin", values)).append(values)

    for piece in filter(None, pieces):
        for name, values in sorted(piece.items()):
            if name.endswith(RAGGED):
                lengths = np.array([len(each) for each in values], np.int32)
                append(f"#length {name}", lengths)
                append(f"#end {name}", ends.get(name, 0) + np.cumsum(lengths, dtype=np.int64))
                if isinstance(values[0], bytes):
                    append(name, np.frombuffer(b"".join(values), np.uint8))
                else:
                    append(name, np.concatenate([np.asarray(each, np.int32) for each in values]))
                ends[name] = ends.get(name, 0) + int(lengths.sum(dtype=np.int64))
            elif values.dtype.kind in "OU":
                texts, first, inverse = np.unique(values.astype(str), return_index=True, return_inverse=True)
                codes = labels.setdefault(name, {})
                for text in texts[np.argsort(first)].tolist():
                    codes.setdefault(text, len(codes))
                append(name, np.array([codes[text] for text in texts.tolist()], np.int32)[inverse])
            else:
                append(name, values)
        if (episodes := piece.get("#episode")) is not None:
            starts += (rows + np.flatnonzero(np.diff(episodes, prepend=episode))).tolist()
            episode = episodes[-1]
        rows += len(values)
    return {
        "format_version": FORMAT_VERSION,
        "rows": rows,
        "columns": [{"name": name, **file.finish()} for name, file in files.items()],
        "labels": {name: list(codes) for name, codes in labels.items()},
        "episode_starts": starts,
    }
