"""Waits for storage that cannot be reached or is full."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

from raytrain_app.errors import RunFailed
from raytrain_app.redaction import redact

logger = logging.getLogger(__name__)
T = TypeVar("T")
_FIRST_PAUSE_S = 0.5
_MAX_PAUSE_S = 5.0


class Outage(NamedTuple):
    """Storage that is failing. `cause` is a clause that says what cannot be written, and why."""

    cause: str
    seconds: float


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
        pause(min(pause_s, remaining_s))
        pause_s = next_pause(pause_s)


def retry_reading(action: Callable[[], T], *, timeout_s: float, what: object) -> T:
    """Repeats a read of `what` through an outage. It raises RunFailed after `timeout_s`, so no sample gets the blame.

    A file that does not exist is no outage, and FileNotFoundError is raised at once.
    """
    has_warned = False

    def on_error(error: OSError) -> None:
        nonlocal has_warned
        if isinstance(error, FileNotFoundError):
            raise error
        if not has_warned:
            has_warned = True
            cause = describe_failure(f"read {what}", error)
            logger.warning("%s. Trying again for up to %g s (run.storage_timeout_s).", redact(cause), timeout_s)

    try:
        return wait_for_storage(action, timeout_s=timeout_s, on_error=on_error)
    except FileNotFoundError:
        raise
    except OSError as error:
        raise timeout_error(describe_failure(f"read {what}", error), timeout_s) from error


def pause(seconds: float) -> None:
    """Sleeps between two tries. The watchdog knows this function, and does not take such a wait for a hang."""
    time.sleep(seconds)


def next_pause(pause_s: float) -> float:
    """Returns the seconds to wait after a failure, given the previous pause. That is 0 at the first failure."""
    return min(max(2 * pause_s, _FIRST_PAUSE_S), _MAX_PAUSE_S)


def run_detached(action: Callable[[], T]) -> Future[T]:
    """Runs `action` on a thread of its own. Unlike an executor's thread, one that hangs lets the process exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="storage", daemon=True).start()
    return future


def describe_failure(action: str, error: OSError) -> str:
    """Returns a clause such as "Cannot write best/: No space left on device"."""
    return f"Cannot {action}: {' '.join(str(error).split()).rstrip('.')}"


def timeout_error(cause: str, timeout_s: float) -> RunFailed:
    """Returns the error that ends a run whose storage has not come back in time."""
    return RunFailed(
        f"{cause}. The storage did not come back within {timeout_s:g} s (run.storage_timeout_s). The earlier "
        "checkpoints are whole. Free some space or restore access, then run the job again to continue."
    )
