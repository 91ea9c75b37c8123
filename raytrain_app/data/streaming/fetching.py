"""Gives the ordinary readers their files in a way that keeps a network error apart from damaged data.

A reader takes any failure for damage, and damaged rows are dropped. So no OSError may reach it: every request is
repeated here until it succeeds, or until the run has to end.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import pyarrow as pa
from pyarrow import fs

from raytrain_app.data.store_copies import read_chunks
from raytrain_app.data.streaming.ranged_files import RangeCache, RangedFile
from raytrain_app.data.streaming.shard_cache import BLOCK_BYTES, Workspace
from raytrain_app.errors import JobError, RunFailed
from raytrain_app.utils.outage import retry_reading
from raytrain_app.utils.storage import Location, reading_through

T = TypeVar("T")


class Stamp(NamedTuple):
    """What changes when a file is written again."""

    size: int
    # This is None where the path itself names the file's version, as on the Hub.
    modified_at: int | None

    @classmethod
    def of(cls, file: Location, info: fs.FileInfo) -> "Stamp":
        if info.mtime_ns is None or file.is_local:
            return cls(info.size, info.mtime_ns)
        # Object storage lists a time in milliseconds, and gives it in seconds for a single object.
        return cls(info.size, info.mtime_ns // 10**9)


def stamp_files(files: Iterable[Location]) -> dict[Location, Stamp]:
    """Returns the stamps of those files that exist. Each folder is listed once, which spares a request for each."""
    files_by_folder = defaultdict(list)
    for file in files:
        files_by_folder[file.parent].append(file)
    stamps: dict[Location, Stamp] = {}
    for folder, members in files_by_folder.items():
        infos = folder.infos(recursive=False) if len(members) > 1 else [members[0].info()]
        info_by_name = {info.base_name: info for info in infos if info.is_file}
        stamps |= {file: Stamp.of(file, info_by_name[file.name]) for file in members if file.name in info_by_name}
    return stamps


@contextmanager
def fetching(stamps: Mapping[Location, Stamp], timeout_s: float, checks_files: bool = True) -> Iterator["Fetcher"]:
    """Sends this thread's reads through a `Fetcher`. It raises if storage failed, or if a file that was read changed.

    That error takes the place of whatever the block returned or raised, since a reader may have taken it for damage.
    """
    fetcher = Fetcher(stamps, timeout_s)
    check = fetcher.check if checks_files else fetcher.check_storage
    try:
        with reading_through(fetcher):
            yield fetcher
    except RunFailed:
        raise
    except Exception:
        check()
        raise
    else:
        check()
    finally:
        fetcher.delete_copies()


class _Ranged(NamedTuple):
    file: Location
    ranges: RangeCache


class Fetcher:
    """The `FileAccess` of one conversion. `stamps` has the source's files, as they were when the run began."""

    def __init__(self, stamps: Mapping[Location, Stamp], timeout_s: float) -> None:
        self._stamps = stamps
        self._timeout_s = timeout_s
        self._copies: dict[Location, Path] = {}
        self._read_files: set[Location] = set()
        self._failure: RunFailed | None = None
        # A video is opened again for each of its episodes, and its index should be fetched only once.
        self._ranged: _Ranged | None = None

    def copy(self, file: Location, workspace: Workspace, spans: Sequence[range] | None = None) -> None:
        """Downloads a file, or adds these bytes of it to its copy. The rest reads as zeros and takes no room."""
        size = self._stamps[file].size
        self._read_files.add(file)
        path = self._copies.setdefault(file, workspace.folder / f"download-{len(self._copies)}")
        path.touch()
        with path.open("r+b") as copy:
            for span in [range(size)] if spans is None else spans:
                workspace.reserve(len(span) + 2 * BLOCK_BYTES)
                copy.seek(span.start)
                for chunk in read_chunks(file, span, self._timeout_s):
                    # This adds nothing, but ends a download that is no longer wanted.
                    workspace.reserve(0)
                    copy.write(chunk)

    def info(self, file: Location) -> fs.FileInfo:
        if file in self._stamps:
            return fs.FileInfo(file.path, fs.FileType.File, size=self._stamps[file].size)
        return self._retry(file, partial(file.filesystem.get_file_info, file.path))

    def open(self, file: Location) -> pa.NativeFile:
        if file in self._copies:
            return pa.OSFile(os.fspath(self._copies[file]))
        open_stream = partial(file.filesystem.open_input_file, file.path)
        if file not in self._stamps:
            # This is a small file that a row names, such as a picture.
            return pa.BufferReader(self._retry(file, lambda: open_stream().read()))
        self._read_files.add(file)
        if self._ranged is None or self._ranged.file != file:
            stream = self._retry(file, open_stream)
            ranges = RangeCache(
                lambda size, start: self._retry(file, partial(stream.read_at, size, start)), stream.size()
            )
            self._ranged = _Ranged(file, ranges)
        return pa.PythonFile(RangedFile(self._ranged.ranges), mode="r")

    def check_storage(self) -> None:
        if self._failure is not None:
            raise self._failure

    def check(self) -> None:
        self.check_storage()
        for file in self._read_files:
            info = self._retry(file, partial(file.filesystem.get_file_info, file.path))
            if not info.is_file or Stamp.of(file, info) != self._stamps[file]:
                raise JobError(
                    f"{file} has {'changed' if info.is_file else 'gone'} since the run began. A source with "
                    "`cache: false` is read all through the run, so its files must stay as they are, on every node."
                ) from None

    def delete_copies(self) -> None:
        for path in self._copies.values():
            with suppress(FileNotFoundError):
                path.unlink()

    def _retry(self, file: Location, action: Callable[[], T]) -> T:
        self.check_storage()
        try:
            return retry_reading(action, timeout_s=self._timeout_s, what=file)
        except RunFailed as error:
            self._failure = error
            raise
