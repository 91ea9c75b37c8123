"""Handles Ctrl-C and SIGTERM in the driver."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from raytrain_app.errors import Interrupted


class SignalState:
    """The first SIGINT or SIGTERM asks the run to save a checkpoint and stop. A second one does not wait for that."""

    def __init__(self) -> None:
        # Until this is set there is nothing to save, so a signal raises Interrupted at once.
        self.defer_interrupts = False
        self._count = 0

    @property
    def stop_requested(self) -> bool:
        return self._count > 0

    @property
    def abort_requested(self) -> bool:
        return self._count > 1

    def request_stop(self) -> None:
        """Acts as a first signal would. A sweep stops a trial this way."""
        self._count = 1

    @contextmanager
    def handlers_installed(self) -> Iterator[None]:
        """Python allows signal handlers only on the main thread. On any other thread, this does nothing."""
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    # A handler that was installed from C comes back as None, and cannot be restored.
                    previous_handler = signal.signal(number, self._handle) or signal.SIG_DFL
                    stack.callback(signal.signal, number, previous_handler)
            yield

    def _handle(self, number: int, frame: Any) -> None:
        self._count += 1
        if not self.defer_interrupts:
            raise Interrupted
