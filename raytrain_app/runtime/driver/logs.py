"""Sends the driver's output to log.txt, so that only the console's own lines reach the terminal."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

from raytrain_app.telemetry.console import Console

LOG = "log.txt"
_STDOUT_FD = 1
_STDERR_FD = 2


@contextmanager
def logging_to(path: Path, console: Console) -> Iterator[None]:
    """Ray also prints from C++, so this redirects the file descriptors as well as Python's streams."""
    # The log is never closed here, because logging handlers that are created inside the block keep using it.
    log = io.TextIOWrapper(_NeverFailingFile(path, "a"), "utf-8", "backslashreplace", write_through=True)
    with ExitStack() as stack:
        console.set_log_file(log)
        stack.callback(console.set_log_file, None)
        # A notebook's stream has no file descriptor, and needs no copy of one.
        with suppress(OSError, ValueError):
            stack.enter_context(_console_on_own_descriptor(console))
        stack.enter_context(_redirect_descriptor(_STDOUT_FD, sys.stdout, log))
        stack.enter_context(_redirect_descriptor(_STDERR_FD, sys.stderr, log))
        stack.enter_context(redirect_stdout(log))
        stack.enter_context(redirect_stderr(log))
        yield


@contextmanager
def _console_on_own_descriptor(console: Console) -> Iterator[None]:
    """Gives the console a copy of its descriptor, which goes on reaching the terminal after the redirection."""
    original = console.stream
    if original.fileno() not in (_STDOUT_FD, _STDERR_FD):
        yield
        return
    copy = os.fdopen(os.dup(original.fileno()), "w", encoding=original.encoding)
    try:
        console.set_stream(copy)
        yield
    finally:
        console.set_stream(original)
        with suppress(OSError):
            copy.close()


@contextmanager
def _redirect_descriptor(descriptor: int, stream: TextIO, target: TextIO) -> Iterator[None]:
    stream.flush()
    original = os.dup(descriptor)
    try:
        os.dup2(target.fileno(), descriptor)
        yield
    finally:
        os.dup2(original, descriptor)
        os.close(original)


class _NeverFailingFile(io.FileIO):
    """Drops what it cannot write, so that a full disk does not turn every print into an exception."""

    def write(self, data: Any) -> int:
        with suppress(OSError):
            super().write(data)
        return len(data)
