"""Waits for storage that cannot be reached or is full."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_FIRST_PAUSE_S = 0.5
_MAX_PAUSE_S = 15.0


def wait_for_storage(
    action: Callable[[], T], *, timeout_s: float, on_error: Callable[[OSError], None] = lambda error: None
) -> T:
    """Repeats `action` until it raises no OSError, and returns its result. After `timeout_s`, it raises the last error.

    `on_error` is called before each pause. It may raise to end the wait.
    """
    deadline = time.monotonic() + timeout_s
    pause_s = _FIRST_PAUSE_S
    while True:
        try:
            return action()
        except OSError as error:
            remaining_s = deadline - time.monotonic()
            if remaining_s <= 0:
                raise
            on_error(error)
        time.sleep(min(pause_s, remaining_s))
        pause_s = min(2 * pause_s, _MAX_PAUSE_S)
