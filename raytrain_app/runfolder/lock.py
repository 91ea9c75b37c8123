"""Makes sure that only one running driver writes to a folder.

A local folder gets a file lock. Object storage has no locks, so there the driver keeps rewriting a lease file.
"""

import fcntl
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TextIO

from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location

_LOCK_FILE = ".lock"
_LEASE_FILE = ".lease"
# The holder of a lease rewrites it this often.
_RENEW_S = 1.0
# A lease that has not changed for this long belongs to a driver that has died.
_STALE_S = 8.0

# This is told after each renewal of a lease why it failed, or None if it did not.
OnRenewal = Callable[[OSError | None], None]


@contextmanager
def lock_folder(folder: Location, on_renewal: OnRenewal = lambda error: None) -> Iterator[threading.Event]:
    """Holds the folder until the block ends, or raises JobError if another driver holds it.

    Yields an event that is set if another driver takes the folder over. That can happen only with a lease.
    """
    with ExitStack() as stack:
        if folder.is_local:
            path = Path(folder.path)
            path.mkdir(parents=True, exist_ok=True)
            lock_file = stack.enter_context((path / _LOCK_FILE).open("a"))
            if _try_file_lock(lock_file, folder):
                stack.callback(_remove_if_unused, path)
                yield threading.Event()
                return
        yield stack.enter_context(_hold_lease(folder, on_renewal))


def _try_file_lock(lock_file: TextIO, folder: Location) -> bool:
    """Locks the file, or raises JobError if it is in use. Returns False if the file system has no locks."""
    try:
        # The operating system releases this lock however the process dies.
        fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise _in_use_error(folder) from None
    except OSError:
        # Some network file systems do not support locks.
        return False
    was_deleted = os.fstat(lock_file.fileno()).st_nlink == 0
    if was_deleted:
        # Another driver ran `_remove_if_unused` after this one opened the file, so this lock would exclude nobody.
        raise _in_use_error(folder)
    return True


def _remove_if_unused(folder: Path) -> None:
    """Removes a folder that holds only its lock file, so that a job that was refused leaves nothing behind."""
    with suppress(OSError):
        if os.listdir(folder) == [_LOCK_FILE]:
            (folder / _LOCK_FILE).unlink()
            folder.rmdir()


@contextmanager
def _hold_lease(folder: Location, on_renewal: OnRenewal) -> Iterator[threading.Event]:
    """Acquires the lease, and renews it on a thread until the block ends."""
    lease = _Lease(folder)
    lease.acquire()
    released = threading.Event()
    thread = threading.Thread(target=lease.renew_until, args=(released, on_renewal), name="lease", daemon=True)
    thread.start()
    try:
        yield lease.taken_over
    finally:
        released.set()
        # If the storage hangs, the lease is left to go stale.
        thread.join(_STALE_S)


class _Lease:
    """A file that its holder keeps changing. Others can see that the holder is alive without comparing clocks."""

    def __init__(self, folder: Location) -> None:
        self.taken_over = threading.Event()
        self._folder = folder
        self._file = folder / _LEASE_FILE
        holder = {"id": uuid.uuid4().hex, "host": socket.gethostname(), "pid": os.getpid()}
        # The file starts with these bytes for as long as this driver holds the lease.
        self._signature = json.dumps(holder).encode()

    def acquire(self) -> None:
        self._wait_for_previous_holder()
        self._file.write_bytes(self._signature)
        # If two drivers start together, the later write wins. The wait lets the other driver's write arrive.
        time.sleep(_RENEW_S)
        if not self._read().startswith(self._signature):
            raise _in_use_error(self._folder)

    def renew_until(self, released: threading.Event, on_renewal: OnRenewal) -> None:
        """Renews the lease until it is released, and then deletes the file, unless that has become another driver's."""
        while not released.wait(_RENEW_S):
            try:
                if self._is_taken_over():
                    return
                self._file.write_bytes(self._signature + f"\n{time.time()}".encode())
            except OSError as error:
                # A storage error does not end the lease, because the next renewal may succeed.
                on_renewal(error)
            else:
                on_renewal(None)
        with suppress(OSError):
            if not self._is_taken_over():
                self._file.delete()

    def _is_taken_over(self) -> bool:
        content = self._read()
        if content and not content.startswith(self._signature):
            self.taken_over.set()
        return self.taken_over.is_set()

    def _wait_for_previous_holder(self) -> None:
        """Returns when the file is absent or stale. Raises JobError if it changes, because its holder is then alive."""
        first_content = self._read()
        if not first_content:
            return
        deadline = time.monotonic() + _STALE_S
        while time.monotonic() < deadline:
            content = self._read()
            if not content:
                return
            if content != first_content:
                raise _in_use_error(self._folder)
            time.sleep(_RENEW_S / 2)

    def _read(self) -> bytes:
        try:
            return self._file.read_bytes()
        except FileNotFoundError:
            return b""


def _in_use_error(folder: Location) -> JobError:
    return JobError(f"{folder} is in use by a run that is still going. Stop that one, or use another run.name.")
