"""Locks between the processes of one node. The operating system releases a lock however its holder dies."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def locked(path: Path, *, shared: bool = False, wait: bool = True) -> Iterator[int]:
    """Locks a file, which is created if need be, and yields its descriptor. The holder may delete the file.

    Without `wait`, it raises BlockingIOError if the lock is taken. Threads exclude each other as processes do.
    """
    operation = (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB)
    while True:
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        except FileNotFoundError:
            # Another process may delete the folder again before mkdir has looked at it.
            with suppress(FileExistsError):
                path.parent.mkdir(parents=True)
            continue
        try:
            fcntl.flock(descriptor, operation)
            # A lock on a file that the previous holder has deleted would exclude nobody.
            if os.fstat(descriptor).st_nlink:
                try:
                    yield descriptor
                finally:
                    # Closing alone would not release the lock while a forked child has a copy of the descriptor.
                    fcntl.flock(descriptor, fcntl.LOCK_UN)
                return
        finally:
            os.close(descriptor)
