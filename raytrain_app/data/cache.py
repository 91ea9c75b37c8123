"""The cache of prepared data, which saves a source from being read twice.

The cache folder holds each store under the checksum of its content. `index/KEY` is a small file that names the store
that some input files gave, with what was noticed in their rows. `.parts/KEY` holds a camera's decoded frames until
its store is complete.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import NamedTuple

from raytrain_app.core.batch import Arrays
from raytrain_app.data.findings import Finding, FindingCollector
from raytrain_app.data.formats.reader import PICTURES_TAG
from raytrain_app.data.store import FORMAT_VERSION, Store
from raytrain_app.data.store_writer import write_store
from raytrain_app.errors import JobError, RunFailed
from raytrain_app.utils.storage import Location

_KEY_LENGTH = 32
# Raise this whenever a reader would give other rows or findings for the same files, so that they are read again.
_READER_VERSION = 2

# Starts reading a source, and returns its blocks of rows in order.
ReadBlocksFn = Callable[[], Iterable[Arrays]]


class StoredRows(NamedTuple):
    """A store, and what was noticed while its rows were read."""

    store: Store
    findings: list[Finding]
    # These columns were decoded from images, to values from -1 to 1.
    picture_columns: Sequence[str] = ()


class CacheEntry:
    """The store that some files give with some settings, whether or not it has been written yet.

    The key comes from stamps that change whenever a file's content does, so a cached source is not read. The store
    itself is named by its content, so a dataset that was copied or touched is read once more and found to be the same.
    """

    def __init__(self, cache: Location, files: Sequence[Location], settings: object) -> None:
        infos = files[0].filesystem.get_file_info([file.path for file in files])
        stamps = [(info.size, info.mtime_ns, _change_time(file)) for file, info in zip(files, infos, strict=True)]
        paths = [file.path for file in files]
        identity = json.dumps([FORMAT_VERSION, _READER_VERSION, files[0].root, settings, paths, stamps])
        self.key = hashlib.sha256(identity.encode()).hexdigest()[:_KEY_LENGTH]
        self.scratch_folder = cache / ".parts" / self.key
        self._cache = cache
        self._index_file = cache / "index" / self.key
        self.stored = self._read_index()
        self.bytes_to_read = 0 if self.stored else sum(info.size or 0 for info in infos)

    def get_or_write(self, read_blocks: ReadBlocksFn, origin: Location) -> StoredRows:
        """Returns the store, and writes it first if the cache lacks it. `origin` names the source in errors."""
        if self.stored is not None:
            return self.stored
        try:
            self.stored = write_unindexed(self._cache, read_blocks, origin)
        except JobError:
            # Another run may have finished the same store first, and deleted the scratch folder under this one.
            self.stored = self._read_index()
            if self.stored is None:
                raise
        index = {
            "store": self.stored.store.location.name,
            "findings": [asdict(finding) for finding in self.stored.findings],
            "picture_columns": self.stored.picture_columns,
        }
        with _explain_write_errors(self._cache):
            self._index_file.write_bytes(json.dumps(index).encode())
        return self.stored

    def _read_index(self) -> StoredRows | None:
        """Returns the store that the index names, unless the index or the store is missing or damaged."""
        if not self._index_file.is_file():
            return None
        try:
            index = json.loads(self._index_file.read_bytes())
            name = str(index["store"])
            findings = [Finding(**fields) for fields in index["findings"]]
            picture_columns = list(index["picture_columns"])
        except (ValueError, KeyError, TypeError):
            return None
        if not name.isalnum():
            return None
        store = Store(self._cache / name)
        return StoredRows(store, findings, picture_columns) if store.is_complete() else None


def write_unindexed(cache: Location, read_blocks: ReadBlocksFn, origin: object) -> StoredRows:
    """Writes a store without an entry in the index. `origin` names the source in errors."""
    collector = FindingCollector()
    picture_columns: set[str] = set()

    def take_pictures_tag(block: Arrays) -> Arrays:
        if PICTURES_TAG in block:
            picture_columns.update(json.loads(block.pop(PICTURES_TAG)[0]))
        return block

    with _explain_write_errors(cache):
        blocks = collector.strip(_explain_read_errors(read_blocks, origin))
        store = write_store(cache, map(take_pictures_tag, blocks))
    return StoredRows(store, collector.findings, sorted(picture_columns))


def _change_time(file: Location) -> int | None:
    """Returns when a local file last changed. Unlike the modification time, `cp -p` and `tar` cannot set this back."""
    if file.is_local:
        with suppress(OSError):
            return os.stat(file.path).st_ctime_ns
    return None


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
