"""The cache of prepared data, which saves a source from being read twice.

The cache folder holds each store under the checksum of its content. `index/KEY` is a small file that names the store
that some input files gave, with what was noticed in their rows. `.parts/KEY` holds a camera's decoded frames until
its store is complete.
"""

import errno
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict
from typing import NamedTuple

from raytrain_app.core.batch import Arrays
from raytrain_app.data.findings import Finding, FindingCollector
from raytrain_app.data.formats.reader import CLASSES_TAG, LINKED_FILES_TAG, PICTURES_TAG
from raytrain_app.data.formats.records import NamedClasses
from raytrain_app.data.store import FORMAT_VERSION, Store
from raytrain_app.data.store_copies import TOO_LARGE_ADVICE
from raytrain_app.data.store_writer import write_store
from raytrain_app.errors import JobError, RunFailed
from raytrain_app.utils.storage import Location

_KEY_LENGTH = 32
# Each file in object storage takes a request to stamp.
_STAMP_THREADS = 32
# Raise this whenever a reader would give other rows or findings for the same files, so that they are read again.
_READER_VERSION = 3

# Starts reading a source, and returns its blocks of rows in order.
ReadBlocksFn = Callable[[], Iterable[Arrays]]


class _Stamp(NamedTuple):
    """What changes whenever a file's content does. The numbers are None for a missing file."""

    path: str
    size: int | None
    modified_at: int | None
    # Only a local file has this time. Unlike the modification time, `cp -p` and `tar` cannot set it back.
    changed_at: int | None


class StoredRows(NamedTuple):
    """A store, and what was noticed while its rows were read."""

    store: Store
    findings: list[Finding]
    # These columns were decoded from images, to values from -1 to 1.
    picture_columns: Sequence[str] = ()
    # The rows named these further files. They are known only after reading, so the cache's key cannot cover them.
    linked_files: Sequence[str] = ()
    # The source declares these names for its class ids. A column comes several times if the files disagree on it.
    class_names: Sequence[NamedClasses] = ()


class CacheEntry:
    """The store that some files give with some settings, whether or not it has been written yet.

    The key comes from stamps that change whenever a file's content does, so a cached source is not read. The store
    itself is named by its content, so a dataset that was copied or touched is read once more and found to be the same.
    """

    def __init__(self, cache: Location, files: Sequence[Location], settings: object) -> None:
        self._root = files[0].root
        self._stamps = _stamp_files(self._root, [file.path for file in files])
        self.key = _hash([FORMAT_VERSION, _READER_VERSION, self._root, settings, self._stamps])
        self.scratch_folder = cache / ".parts" / self.key
        self._cache = cache
        self._index_file = cache / "index" / self.key
        self.stored = self._read_index()
        self.bytes_to_read = 0 if self.stored else sum(stamp.size or 0 for stamp in self._stamps)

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
            "class_names": self.stored.class_names,
            "linked_files": self.stored.linked_files,
            "linked_stamps": _hash(_stamp_files(self._root, self.stored.linked_files)),
        }
        with _explain_write_errors(self._cache):
            self._index_file.write_bytes(json.dumps(index).encode())
        return self.stored

    def store_name_in_version_1(self, settings: object) -> str | None:
        """Returns the store that the release of format version 1 cached for these files, given its own settings."""
        stamps = [(stamp.path, stamp.size, stamp.modified_at) for stamp in self._stamps]
        file = self._cache / "index" / _hash([1, self._root, settings, stamps])
        return file.read_bytes().decode(errors="replace") if file.is_file() else None

    def _read_index(self) -> StoredRows | None:
        """Returns the store that the index names, unless either is missing or damaged, or a linked file changed."""
        if not self._index_file.is_file():
            return None
        try:
            index = json.loads(self._index_file.read_bytes())
            name = str(index["store"])
            findings = [Finding(**fields) for fields in index["findings"]]
            picture_columns = list(index["picture_columns"])
            class_names = [NamedClasses(*entry) for entry in index["class_names"]]
            linked_files = list(index["linked_files"])
            are_links_current = index["linked_stamps"] == _hash(_stamp_files(self._root, linked_files))
        except (ValueError, KeyError, TypeError):
            return None
        if not name.isalnum() or not are_links_current:
            return None
        store = Store(self._cache / name)
        return StoredRows(store, findings, picture_columns, linked_files, class_names) if store.is_complete() else None


def write_unindexed(cache: Location, read_blocks: ReadBlocksFn, origin: object) -> StoredRows:
    """Writes a store without an entry in the index. `origin` names the source in errors."""
    collector = FindingCollector()
    values_by_tag: dict[str, set[str]] = {PICTURES_TAG: set(), LINKED_FILES_TAG: set(), CLASSES_TAG: set()}

    def take_tags(block: Arrays) -> Arrays:
        for tag, values in values_by_tag.items():
            for text in filter(None, block.pop(tag, ())):
                values.update(json.loads(text))
        return block

    with _explain_write_errors(cache):
        blocks = collector.strip(_explain_read_errors(read_blocks, origin))
        store = write_store(cache, map(take_tags, blocks))
    return StoredRows(
        store=store,
        findings=collector.findings,
        picture_columns=sorted(values_by_tag[PICTURES_TAG]),
        linked_files=sorted(values_by_tag[LINKED_FILES_TAG]),
        class_names=[NamedClasses(*json.loads(entry)) for entry in sorted(values_by_tag[CLASSES_TAG])],
    )


def _stamp_files(root: str, paths: Sequence[str]) -> list[_Stamp]:
    """`root` is that of a `Location`, and so is empty for the local disk."""
    if root:
        with ThreadPoolExecutor(_STAMP_THREADS) as pool:
            infos = pool.map(Location(root, "").filesystem.get_file_info, paths)
            return [_Stamp(info.path, info.size, info.mtime_ns, changed_at=None) for info in infos]
    return [_stamp_local_file(path) for path in paths]


def _stamp_local_file(path: str) -> _Stamp:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return _Stamp(path, size=None, modified_at=None, changed_at=None)
    return _Stamp(path, status.st_size, modified_at=status.st_mtime_ns, changed_at=status.st_ctime_ns)


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:_KEY_LENGTH]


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
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            advice = f"{TOO_LARGE_ADVICE}, or free some space, or set data.cache elsewhere."
            raise JobError(f"Cannot write prepared data to {cache}: {error}. {advice}") from None
        raise JobError(f"Cannot write prepared data to {cache}: {error}. Set data.cache elsewhere.") from None
