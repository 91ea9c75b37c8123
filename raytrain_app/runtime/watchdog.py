"""Ends a worker that has stopped making progress, so that Ray Train restarts the run."""

import faulthandler
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")
START_UP_S = 900.0  # at least this long for downloads, copying data and the first step
_PEER_GRACE_S = 5.0
_WAITS_FOR_PEERS = {
    ("gradients.py", "complete"),
    ("replica.py", "_read"),
    ("group.py", "_reduce"),
    ("group.py", "gather"),
}


class Watchdog:
    """Watches the thread that creates it. `alarm` is told whether this rank is itself the one that hangs."""

    def __init__(self, timeout_s: float, alarm: Callable[[bool], None]) -> None:
        self._timeout_s, self._alarm = timeout_s, alarm
        self._deadline = time.monotonic() + max(timeout_s, START_UP_S)
        self._watched = threading.get_ident()
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def beating(self, items: Iterable[T]) -> Iterator[T]:
        """Coming back for another item is progress."""
        for item in items:
            yield item
            self._deadline = time.monotonic() + self._timeout_s

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(min(1.0, self._timeout_s / 4)):
            overdue = time.monotonic() - self._deadline
            if overdue <= 0:
                continue
            # All ranks stall together. Those that only wait let the culprit speak first.
            waiting = self._waits_for_peers()
            if not waiting or overdue > _PEER_GRACE_S:
                with suppress(Exception):
                    faulthandler.dump_traceback(2)
                    self._alarm(not waiting)
                os._exit(1)

    def _waits_for_peers(self) -> bool:
        stack = traceback.extract_stack(sys._current_frames().get(self._watched))
        return any((os.path.basename(frame.filename), frame.name) in _WAITS_FOR_PEERS for frame in stack)
