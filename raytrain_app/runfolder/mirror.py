"""Stores the files that grow during a run, such as its log and its metrics.

Object storage cannot append to a file. These files are therefore written in a local folder and uploaded whole.
"""

import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from raytrain_app.utils.partial_files import delete_abandoned, scratch_folder
from raytrain_app.utils.storage import Location

_FOLDER_PREFIX = "raytrain-mirror-"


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

    def __init__(self, mirror: LocalMirror, names: Sequence[str], on_end: Callable[[OSError | None], None]) -> None:
        """The upload's thread calls `on_end` with its error, or with None if it has succeeded."""
        # This is the position that was passed to the last upload that has succeeded.
        self.last_position: Any = None
        self.has_failed = False
        self._mirror = mirror
        self._names = names
        self._on_end = on_end
        self._thread: threading.Thread | None = None

    def start(self, position: Any) -> None:
        """Starts an upload, unless one is still running.

        `position` is any value that says how far the files have been written, such as a step. When the upload
        succeeds, it is stored in `last_position`.
        """
        if self._thread is not None and self._thread.is_alive():
            return
        self._thread = threading.Thread(target=self._upload, args=(position,), name="upload", daemon=True)
        self._thread.start()

    def finish(self, timeout_s: float = 60.0) -> bool:
        """Waits for the running upload, uploads whatever has changed since, and returns whether all is stored."""
        deadline = time.monotonic() + timeout_s
        if not self.wait(timeout_s):
            return False
        self.start(self.last_position)
        return self.wait(max(0.0, deadline - time.monotonic())) and not self.has_failed

    def wait(self, timeout_s: float | None = None) -> bool:
        """Waits for the running upload, and returns whether it has ended."""
        if self._thread is None:
            return True
        self._thread.join(timeout_s)
        return not self._thread.is_alive()

    def _upload(self, position: Any) -> None:
        try:
            self._mirror.upload(self._names)
        except OSError as error:
            self.has_failed = True
            self._on_end(error)
        else:
            self.has_failed = False
            self.last_position = position
            self._on_end(None)


@contextmanager
def open_mirror(folder: Location) -> Iterator[LocalMirror]:
    """Yields a mirror of the folder. For object storage, its local folder is deleted when the block ends."""
    # A driver that was killed has left its local folder behind.
    delete_abandoned(Path(tempfile.gettempdir()), [f"{_FOLDER_PREFIX}*"])
    if folder.is_local:
        yield LocalMirror(folder, Path(folder.path))
        return
    with scratch_folder(_FOLDER_PREFIX) as local:
        yield LocalMirror(folder, local)
