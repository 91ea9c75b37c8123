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
_START_UP_S = 900.0  # at least this long for downloads, copying data and the first step
SAVING_S = 3600.0  # and this long to write or read a large model on slow storage
_PEER_GRACE_S = 5.0
_WAITS_FOR_PEERS = {
    ("gradients.py", "complete"),
    ("replica.py", "_read"),
    ("group.py", "sum"),
    ("group.py", "all_gather_object"),
}


class Watchdog:
    """Watches the thread that creates it. `alarm` is told whether this rank is itself the one that hangs."""

    def __init__(self, timeout_s: float, alarm: Callable[[bool], None]) -> None:
        self._timeout_s, self._alarm = timeout_s, alarm
        self._deadline = time.monotonic() + max(timeout_s, _START_UP_S)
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
        saving_since = None
        while not self._closed.wait(min(1.0, self._timeout_s / 4)):
            frames = traceback.walk_stack(sys._current_frames()[self._watched])
            stack = {(os.path.basename(frame.f_code.co_filename), frame.f_code.co_name) for frame, _ in frames}
            now = time.monotonic()
            saving_since = (saving_since or now) if any(file == "saver.py" for file, _ in stack) else None
            if saving_since and now - saving_since < SAVING_S:
                self._deadline = max(self._deadline, now + self._timeout_s)
            # All ranks stall together. Those that only wait let the culprit speak first.
            waiting = bool(stack & _WAITS_FOR_PEERS)
            if now - self._deadline > _PEER_GRACE_S * waiting:
                with suppress(Exception):
                    faulthandler.dump_traceback(2)
                    self._alarm(not waiting)
                os._exit(1)
