"""One live run to a folder."""

import fcntl
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location

_RENEW_S = 1.0
_STALE_S = 8.0


@contextmanager
def lock_folder(folder: Location) -> Iterator[threading.Event]:
    """Holds the folder, or raises JobError. The event is set if another run takes it over."""
    with ExitStack() as stack:
        if folder.is_local:
            Path(folder.path).mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(Path(folder.path, ".lock").open("a"))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the system releases it however we die
            except BlockingIOError:
                raise _taken(folder) from None
            except OSError:
                pass  # a network file system without locks
            else:
                if not os.fstat(file.fileno()).st_nlink:  # removed since we opened it, by the line below
                    raise _taken(folder)
                stack.callback(_remove_if_unused, Path(folder.path))
                yield threading.Event()
                return
        yield stack.enter_context(_lease(folder))


def _remove_if_unused(folder: Path) -> None:
    with suppress(OSError):
        if os.listdir(folder) == [".lock"]:
            (folder / ".lock").unlink()
            folder.rmdir()


@contextmanager
def _lease(folder: Location) -> Iterator[threading.Event]:
    """Object storage has no locks. A live holder keeps changing a file, which shows without comparing clocks."""
    file = folder / ".lease"
    holder = json.dumps({"id": uuid.uuid4().hex, "host": socket.gethostname(), "pid": os.getpid()}).encode()

    def read() -> bytes:
        try:
            return file.read_bytes()
        except FileNotFoundError:
            return b""

    if seen := read():
        deadline = time.monotonic() + _STALE_S
        while time.monotonic() < deadline and (now := read()):
            if now != seen:
                raise _taken(folder)
            time.sleep(_RENEW_S / 2)
    file.write_bytes(holder)
    time.sleep(_RENEW_S)  # of two that start together, the later write wins
    if not read().startswith(holder):
        raise _taken(folder)

    released, lost = threading.Event(), threading.Event()

    def renew() -> None:
        while not released.wait(_RENEW_S):
            with suppress(OSError):
                if (now := read()) and not now.startswith(holder):
                    return lost.set()
                file.write_bytes(holder + f"\n{time.time()}".encode())

    thread = threading.Thread(target=renew, name="lease", daemon=True)
    thread.start()
    try:
        yield lost
    finally:
        released.set()
        thread.join()
        if not lost.is_set():
            with suppress(OSError):
                file.delete()


def _taken(folder: Location) -> JobError:
    return JobError(f"{folder} is in use by a run that is still going. Stop that one, or use another run.name.")
