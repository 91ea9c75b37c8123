"""Files that grow. Object storage cannot append, so they are written to a local folder and copied up."""

import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raytrain_app.utils.storage import Location


@dataclass
class LocalMirror:
    """`local` is the run's folder itself when that is on a disk."""

    folder: Location
    local: Path
    _sent: dict[Path, tuple[int, int]] = field(default_factory=dict)

    def download(self, names: Iterable[str]) -> None:
        for name in names:
            if not self.folder.is_local and (self.folder / name).is_file():
                (self.folder / name).copy_to(Location.of(self.local / name))

    def upload(self, names: Iterable[str]) -> None:
        """Makes these files, or the files below these folders, outlive this machine. They go in order."""
        for name in names:
            top = self.local / name
            for path in sorted(top.rglob("*")) if top.is_dir() else [top]:
                if not path.is_file() or path.is_symlink():
                    continue
                stamp = (path.stat().st_size, path.stat().st_mtime_ns)
                if self._sent.get(path) == stamp:
                    continue
                if self.folder.is_local:
                    with path.open("rb") as file:
                        os.fsync(file.fileno())
                else:
                    Location.of(path).copy_to(self.folder / path.relative_to(self.local).as_posix())
                self._sent[path] = stamp


class BackgroundUpload:
    """Sends some files on a thread, one round at a time, so that slow storage holds up nothing else."""

    def __init__(self, mirror: LocalMirror, names: Sequence[str], failed: Callable[[OSError], None]) -> None:
        self.sent: Any = None  # the mark of the last round that ended
        self._mirror, self._names, self._failed = mirror, names, failed
        self._thread: threading.Thread | None = None

    def start(self, mark: Any) -> None:
        """Does nothing while a round is under way."""
        if not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._send, args=(mark,), name="upload", daemon=True)
            self._thread.start()

    def finish(self) -> None:
        if self._thread:
            self._thread.join()
        self._send(self.sent)

    def _send(self, mark: Any) -> None:
        try:
            self._mirror.upload(self._names)
        except OSError as error:
            self._failed(error)
        self.sent = mark


@contextmanager
def open_mirror(folder: Location) -> Iterator[LocalMirror]:
    if folder.is_local:
        yield LocalMirror(folder, Path(folder.path))
        return
    with tempfile.TemporaryDirectory(prefix="raytrain-", ignore_cleanup_errors=True) as local:
        yield LocalMirror(folder, Path(local))
