"""Turning a source into a store, once."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence

from raytrain_app.batch import Arrays
from raytrain_app.config import Source
from raytrain_app.data.lerobot import LeRobotReader
from raytrain_app.data.reader import Piece, Reader
from raytrain_app.data.store import FORMAT_VERSION, Store, write_store
from raytrain_app.data.tables import TableReader, is_pattern
from raytrain_app.errors import JobError, suggestion
from raytrain_app.spec import Chunks, Layout
from raytrain_app.storage import Location

# Runs the pieces, somewhere, and yields their rows in order.
Runner = Callable[[Sequence[Piece]], Iterable[Arrays]]


def in_process(pieces: Sequence[Piece]) -> Iterable[Arrays]:
    return (piece() for piece in pieces)


class Preparation:
    """Building one finds every fault that shows without reading the rows."""

    def __init__(self, source: Source, location: Location, layout: Layout, cache: Location) -> None:
        if not location.exists() and not is_pattern(location):
            siblings = [each.name for each in location.parent.children()] if not location.parent.is_file() else []
            hint = suggestion(location.name, siblings)
            hint = hint if hint.startswith("Did") else "Relative paths start from the current folder."
            raise JobError(f"{location} does not exist. Correct this source's `path`. {hint}")
        reader: Reader = (
            LeRobotReader(location, source) if isinstance(layout, Chunks) else TableReader(location, layout)
        )
        self.embodiment = reader.embodiment
        self._cache = cache
        # Files are recognised by size and time, so a cached source is not read. The store itself is named by
        # content, so a copied or touched dataset is read once more and then known to be the same.
        infos = location.filesystem.get_file_info([file.path for file in reader.files])
        stamps = [(info.path, info.size, info.mtime_ns) for info in infos]
        key = json.dumps([FORMAT_VERSION, location.root, reader.settings, stamps])
        self._pointer = cache / "index" / hashlib.sha256(key.encode()).hexdigest()[:32]
        self._store = self._cached()
        self._pieces = [] if self._store else reader.pieces()
        self.bytes_to_read = 0 if self._store else sum(info.size or 0 for info in infos)

    def _cached(self) -> Store | None:
        name = self._pointer.read_bytes().decode(errors="replace") if self._pointer.is_file() else ""
        store = Store(self._cache / name)
        return store if name.isalnum() and store.is_whole() else None

    def store(self, run: Runner) -> Store:
        if self._store is None:
            try:
                self._store = write_store(self._cache, run(self._pieces))
                self._pointer.write_bytes(self._store.location.name.encode())
            except OSError as error:
                raise JobError(
                    f"Cannot write prepared data to {self._cache}: {error}. Set data.cache elsewhere."
                ) from None
        return self._store
