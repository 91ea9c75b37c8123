"""Turning a source into a store, once."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from raytrain_app.batch import Arrays
from raytrain_app.config import Source
from raytrain_app.data.files import is_pattern
from raytrain_app.data.lerobot import LeRobotReader
from raytrain_app.data.objects import is_dataset
from raytrain_app.data.reader import Piece, Reader
from raytrain_app.data.store import FORMAT_VERSION, Store, write_store
from raytrain_app.data.tables import TableReader, dataset_pieces
from raytrain_app.errors import JobError, RunFailed, suggestion
from raytrain_app.live import is_live, restored
from raytrain_app.references import resolve
from raytrain_app.spec import Chunks, Layout
from raytrain_app.storage import Location
from raytrain_app.submission import hint_for_missing

# Runs the pieces and yields their rows in order. It is told whether they read this machine's own disk.
Runner = Callable[[Sequence[Piece], bool], Iterable[Arrays]]


def in_process(pieces: Iterable[Piece], local: bool = True) -> Iterable[Arrays]:
    return (piece() for piece in pieces)


class Preparation:
    """Building one finds every fault that shows without reading the rows."""

    def __init__(self, source: Source, location: Location, layout: Layout, cache: Location) -> None:
        if not location.exists() and not is_pattern(location):
            siblings = [each.name for each in location.parent.children()] if not location.parent.is_file() else []
            hint = suggestion(location.name, siblings)
            hint = hint if hint.startswith("Did") else "Relative paths start from the current folder."
            raise JobError(
                f"{location} does not exist. Correct this source's `path`. {hint}{hint_for_missing(location)}"
            )
        reader: Reader = (
            LeRobotReader(location, source) if isinstance(layout, Chunks) else TableReader(location, layout)
        )
        self.embodiment = reader.embodiment
        self._location, self._cache = location, cache
        # Files are recognised by size and time, so a cached source is not read. The store itself is named by
        # content, so a copied or touched dataset is read once more and then known to be the same.
        infos = location.filesystem.get_file_info([file.path for file in reader.files])
        stamps = [(info.path, info.size, info.mtime_ns) for info in infos]
        key = json.dumps([FORMAT_VERSION, location.root, reader.settings, stamps])
        self._pointer = cache / "index" / hashlib.sha256(key.encode()).hexdigest()[:32]
        self._store = self._cached()
        self._pieces = [] if self._store else reader.pieces()
        self.bytes_to_read: float = 0 if self._store else sum(info.size or 0 for info in infos)

    def _cached(self) -> Store | None:
        name = self._pointer.read_bytes().decode(errors="replace") if self._pointer.is_file() else ""
        store = Store(self._cache / name)
        return store if name.isalnum() and store.is_whole() else None

    def store(self, run: Runner) -> Store:
        if self._store is None:
            with _writing_to(self._cache):
                self._store = write_store(
                    self._cache, _reading(lambda: run(self._pieces, self._location.is_local), self._location)
                )
                self._pointer.write_bytes(self._store.location.name.encode())
        return self._store


class DatasetPreparation:
    """A Python dataset has no files to recognise it by, so it is read at every start, once, in this process."""

    embodiment = None

    def __init__(self, source: Source, layout: Layout, cache: Location) -> None:
        if isinstance(layout, Chunks):
            raise JobError(f"{source.path} names a Python object, and this task reads LeRobot folders. Give a folder.")
        self._source, self._layout, self._cache = source, layout, cache
        # The user's code may make a Ray dataset, which would start a cluster of its own if ours were not up yet.
        self.bytes_to_read = 0 if is_live(source.path) and is_dataset(resolve(source.path, "path")) else math.inf

    def store(self, run: Runner) -> Store:
        path, name = self._source.path, self._source.name or ""
        dataset = resolve(path, "data.sources")
        if callable(dataset) and not is_dataset(dataset):
            try:
                dataset = dataset(**restored(self._source.args, "args"))
            except Exception as error:
                raise JobError(f"{path} raised {type(error).__name__}: {error}. Fix it, or its `args`.") from error
        with _writing_to(self._cache):
            return write_store(
                self._cache, _reading(lambda: in_process(dataset_pieces(dataset, name, self._layout)), name)
            )


def _reading(rows: Callable[[], Iterable[Arrays]], where: object) -> Iterator[Arrays]:
    """Rows are read while the store is written, and must not take the blame for each other's errors."""
    try:
        yield from rows()
    except ConnectionError as error:
        raise RunFailed(f"Reading {where} failed: {error}\nRun the job again.") from error
    except OSError as error:
        raise JobError(f"Cannot read {where}: {error}. Check the file and your access to it.") from None


@contextmanager
def _writing_to(cache: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JobError(f"Cannot write prepared data to {cache}: {error}. Set data.cache elsewhere.") from None
