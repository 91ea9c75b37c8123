"""Stores the files that grow during a run, such as its log and its metrics.

Object storage cannot append to a file. These files are therefore written in a local folder and uploaded whole.
"""

import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from raytrain_app.utils.storage import Location


class _FileVersion(NamedTuple):
    size: int
    modified_ns: int


@dataclass
class LocalMirror:
    """A run's `folder` and the `local` folder that stands in for it. They are the same if the run is on a disk."""

    folder: Location
    local: Path
    _uploaded_versions: dict[Path, _FileVersion] = field(default_factory=dict)

    def download(self, names: Iterable[str]) -> None:
        """Copies these files from object storage to the local folder. A file that does not exist is skipped."""
        if self.folder.is_local:
            return
        for name in names:
            stored_file = self.folder / name
            if stored_file.is_file():
                stored_file.copy_to(Location.of(self.local / name))

    def upload(self, names: Iterable[str]) -> None:
        """Makes these files, or all the files below these folders, outlive this machine. It takes them in order."""
        for name in names:
            named_path = self.local / name
            paths = sorted(named_path.rglob("*")) if named_path.is_dir() else [named_path]
            for path in paths:
                if path.is_file() and not path.is_symlink():
                    self._upload_if_changed(path)

    def _upload_if_changed(self, path: Path) -> None:
        stat = path.stat()
        version = _FileVersion(size=stat.st_size, modified_ns=stat.st_mtime_ns)
        if self._uploaded_versions.get(path) == version:
            return
        if self.folder.is_local:
            # The file is already in the run's folder, so it only needs to reach the disk.
            with path.open("rb") as file:
                os.fsync(file.fileno())
        else:
            relative_path = path.relative_to(self.local).as_posix()
            Location.of(path).copy_to(self.folder / relative_path)
        self._uploaded_versions[path] = version


class BackgroundUpload:
    """Uploads some of a mirror's files on a thread, so that slow storage does not block the caller."""

    def __init__(self, mirror: LocalMirror, names: Sequence[str], on_error: Callable[[OSError], None]) -> None:
        # This is the position that was passed to the last upload that has ended, even if that upload failed.
        self.last_position: Any = None
        self._mirror = mirror
        self._names = names
        self._on_error = on_error
        self._thread: threading.Thread | None = None

    def start(self, position: Any) -> None:
        """Starts an upload, unless one is still running.

        `position` is any value that says how far the files have been written, such as a step. When the upload
        ends, it is stored in `last_position`.
        """
        if self._thread is not None and self._thread.is_alive():
            return
        self._thread = threading.Thread(target=self._upload, args=(position,), name="upload", daemon=True)
        self._thread.start()

    def finish(self) -> None:
        """Waits for the running upload, and then uploads whatever has changed since."""
        if self._thread is not None:
            self._thread.join()
        self._upload(self.last_position)

    def _upload(self, position: Any) -> None:
        try:
            self._mirror.upload(self._names)
        except OSError as error:
            self._on_error(error)
        self.last_position = position


@contextmanager
def open_mirror(folder: Location) -> Iterator[LocalMirror]:
    """Yields a mirror of the folder. For object storage, its local folder is deleted when the block ends."""
    if folder.is_local:
        yield LocalMirror(folder, Path(folder.path))
        return
    with tempfile.TemporaryDirectory(prefix="raytrain-", ignore_cleanup_errors=True) as local:
        yield LocalMirror(folder, Path(local))
