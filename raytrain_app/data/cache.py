"""The cache of prepared data, which saves a source from being read twice.

The cache folder holds each store under the checksum of its content. `index/KEY` is a small file that names the store
that some input files gave. `.parts/KEY` holds a camera's decoded frames until its store is complete.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from raytrain_app.core.batch import Arrays
from raytrain_app.data.store import FORMAT_VERSION, Store
from raytrain_app.data.store_writer import write_store
from raytrain_app.errors import JobError, RunFailed
from raytrain_app.utils.storage import Location

_KEY_LENGTH = 32

# Starts reading a source, and returns its blocks of rows in order.
ReadBlocksFn = Callable[[], Iterable[Arrays]]


class CacheEntry:
    """The store that some files give with some settings, whether or not it has been written yet.

    The key comes from the files' paths, sizes and modification times, so a cached source is not read. The store itself
    is named by its content, so a dataset that was copied or touched is read once more and then found to be the same.
    """

    def __init__(self, cache: Location, files: Sequence[Location], settings: object) -> None:
        infos = files[0].filesystem.get_file_info([file.path for file in files])
        stamps = [(info.path, info.size, info.mtime_ns) for info in infos]
        identity = json.dumps([FORMAT_VERSION, files[0].root, settings, stamps])
        self.key = hashlib.sha256(identity.encode()).hexdigest()[:_KEY_LENGTH]
        self.scratch_folder = cache / ".parts" / self.key
        self._cache = cache
        self._index_file = cache / "index" / self.key
        self.store = self._find_store()
        self.bytes_to_read = 0 if self.store else sum(info.size or 0 for info in infos)

    def get_or_write(self, read_blocks: ReadBlocksFn, origin: Location) -> Store:
        """Returns the store, and writes it first if the cache lacks it. `origin` names the source in errors."""
        if self.store is not None:
            return self.store
        with _explain_write_errors(self._cache):
            try:
                self.store = write_store(self._cache, _explain_read_errors(read_blocks, origin))
            except JobError:
                # Another run may have finished the same store first, and deleted the scratch folder under this one.
                self.store = self._find_store()
                if self.store is None:
                    raise
            self._index_file.write_bytes(self.store.location.name.encode())
        return self.store

    def _find_store(self) -> Store | None:
        """Returns the store that the index names, unless the index or the store is missing or damaged."""
        if not self._index_file.is_file():
            return None
        name = self._index_file.read_bytes().decode(errors="replace")
        if not name.isalnum():
            return None
        store = Store(self._cache / name)
        return store if store.is_complete() else None


def write_unindexed(cache: Location, read_blocks: ReadBlocksFn, origin: str) -> Store:
    """Writes a store for a source that has no files to make a key from. `origin` names the source in errors."""
    with _explain_write_errors(cache):
        return write_store(cache, _explain_read_errors(read_blocks, origin))


def _explain_read_errors(read_blocks: ReadBlocksFn, origin: object) -> Iterator[Arrays]:
    """Yields the blocks. They are read while the store is written, so a read error must not pass for a write error."""
    try:
        yield from read_blocks()
    except ConnectionError as error:
        raise RunFailed(f"Reading {origin} failed: {error}\nRun the job again.") from error
    except OSError as error:
        raise JobError(f"Cannot read {origin}: {error}. Check the file and your access to it.") from None


@contextmanager
def _explain_write_errors(cache: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JobError(f"Cannot write prepared data to {cache}: {error}. Set data.cache elsewhere.") from None
