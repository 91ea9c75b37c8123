"""Unfinished files and folders on a local disk, and how those of a killed process are found and deleted.

A process holds a lock on each one for as long as it works on it. The operating system releases the lock however the
process dies, so whatever can be locked belongs to nobody.
"""

import fcntl
import os
import shutil
import stat
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PARTIAL_FILES = f".{'[0-9a-f]' * 32}.partial"
# A file or a folder is created a moment before it is locked, so an empty one is left alone for this long.
_NEW_S = 60.0
# On a file system without locks, only its age shows that nobody works on it.
_ABANDONED_S = 7 * 24 * 3600.0


@contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Opens a hidden file, which replaces `path` if the block ends without an error."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    partial.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as file:
            _lock(file.fileno())
            yield file
            file.flush()
            os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def scratch_folder(prefix: str, parent: Path | None = None) -> Iterator[Path]:
    """Yields a temporary folder, which `delete_abandoned` leaves alone while this process lives."""
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True) as name:
        descriptor = os.open(name, os.O_RDONLY)
        try:
            _lock(descriptor)
            yield Path(name)
        finally:
            os.close(descriptor)


def delete_abandoned(folder: Path, patterns: Iterable[str]) -> None:
    """Deletes what matches these glob patterns, unless a live process works on it. It never raises OSError."""
    for pattern in patterns:
        with suppress(OSError):
            for path in list(folder.glob(pattern)):
                with suppress(OSError):
                    _delete_if_abandoned(path)


def _lock(descriptor: int) -> None:
    # Some network file systems do not support locks.
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_EX)


def _delete_if_abandoned(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        status = os.fstat(descriptor)
        is_folder = stat.S_ISDIR(status.st_mode)
        is_empty = not os.listdir(descriptor) if is_folder else not status.st_size
        min_age_s = _NEW_S if is_empty else 0.0
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        except OSError:
            min_age_s = _ABANDONED_S
        if min_age_s and time.time() - status.st_mtime < min_age_s:
            return
        if is_folder:
            shutil.rmtree(path)
        else:
            path.unlink()
    finally:
        os.close(descriptor)
