"""The driver's own output and signals, borrowed for the length of a run."""

import io
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from raytrain_app.errors import Interrupted
from raytrain_app.telemetry.console import Console


@contextmanager
def logging_to(path: Path, console: Console) -> Iterator[None]:
    """Sends all output but the console's to the log. Ray's comes from C++ too, so the descriptors are swapped."""
    with ExitStack() as stack:
        log = io.TextIOWrapper(_Forgiving(path, "a"), "utf-8", "backslashreplace", write_through=True)
        console.log_to(log)  # never closed here: logging handlers made meanwhile keep hold of it
        stack.callback(console.log_to, None)
        with suppress(OSError, ValueError):  # a notebook's stream has no descriptor
            if console.stream.fileno() in (1, 2):
                own = os.fdopen(os.dup(console.stream.fileno()), "w", encoding=console.stream.encoding)
                stack.callback(_close, own)
                stack.callback(console.move_to, console.stream)
                console.move_to(own)
        for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
            stream.flush()
            original = os.dup(descriptor)
            stack.callback(os.close, original)
            stack.callback(os.dup2, original, descriptor)
            os.dup2(log.fileno(), descriptor)
        stack.enter_context(redirect_stdout(log))
        stack.enter_context(redirect_stderr(log))
        yield


class _Forgiving(io.FileIO):
    """A full disk must not turn every print into an exception."""

    def write(self, data: Any) -> int:
        with suppress(OSError):
            super().write(data)
        return len(data)


def _close(stream: io.TextIOBase) -> None:
    with suppress(OSError):
        stream.close()


class SignalState:
    """The first SIGINT or SIGTERM asks for a checkpoint and a stop. The second does not wait for it."""

    def __init__(self) -> None:
        self.count = 0
        self.patient = False  # whether there is anything to save

    @contextmanager
    def handled(self) -> Iterator[None]:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    stack.callback(signal.signal, number, signal.signal(number, self._handle) or signal.SIG_DFL)
            yield

    def _handle(self, number: int, frame: Any) -> None:
        self.count += 1
        if not self.patient:
            raise Interrupted
