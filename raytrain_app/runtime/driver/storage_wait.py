"""How the driver's last writes wait for storage that is failing."""

import time
from collections.abc import Callable
from concurrent.futures import wait
from typing import TypeVar

from raytrain_app.runtime.driver.signals import SignalState
from raytrain_app.telemetry.console import Console
from raytrain_app.utils.outage import Outage, describe_failure, next_pause, run_detached

T = TypeVar("T")
_POLL_S = 0.1
# After a second signal, or once the time is up, a write that neither ends nor fails gets this long.
_LAST_TRY_S = 10.0
# Before that, it gets at least this long, because a file may be large and the storage slow.
_HUNG_S = 600.0


class GaveUp(Exception):
    """The time is up, or the user will not wait. The message says what could not be stored, and why."""


class StorageWait:
    """The writes share one limit, which counts from the start of the outage and not from each write's first try."""

    def __init__(self, timeout_s: float, console: Console, signals: SignalState) -> None:
        # This counts the tries that have failed.
        self.failure_count = 0
        self._timeout_s = timeout_s
        self._console = console
        self._signals = signals
        self._failing_since: float | None = None
        self._has_warned = False
        self._has_answered_signal = False

    def continue_outage(self, outage: Outage | None) -> None:
        """Counts the time that the run has already waited."""
        if outage is not None:
            self._failing_since = time.monotonic() - outage.seconds

    def store(self, what: str, write: Callable[[], T]) -> T:
        """Repeats `write` until it raises no OSError, or raises GaveUp. `what` completes "Cannot store ..."."""
        pause_s = 0.0
        while True:
            try:
                result = self._try(write)
            except OSError as error:
                cause = describe_failure(f"store {what}", error)
            else:
                if self._has_warned and not self._is_over():
                    self._console.info("The storage is back.")
                    self._has_warned = False
                    self._failing_since = None
                return result

            self.failure_count += 1
            if self._failing_since is None:
                self._failing_since = time.monotonic()
            if self._is_over():
                raise GaveUp(cause)
            if not self._has_warned:
                self._has_warned = True
                self._console.warn(f"{cause}. Waiting up to {self._remaining_s():,.0f} s more (run.storage_timeout_s).")
            pause_s = next_pause(pause_s)
            self._pause(pause_s, what)

    def _try(self, write: Callable[[], T]) -> T:
        """The write has its own thread, so that the user can interrupt one that hangs."""
        started_at = time.monotonic()
        future = run_detached(write)
        while not wait([future], _POLL_S).done:
            is_hopeless = self._signals.abort_requested or (self.failure_count and self._is_over())
            limit_s = _LAST_TRY_S if is_hopeless else max(self._timeout_s, _HUNG_S)
            if time.monotonic() - started_at > limit_s:
                raise TimeoutError("the storage does not answer")
        return future.result()

    def _pause(self, pause_s: float, what: str) -> None:
        end = time.monotonic() + pause_s
        while time.monotonic() < end and not self._is_over():
            if self._signals.stop_requested and not self._has_answered_signal:
                self._has_answered_signal = True
                self._console.info(f"Waiting to store {what}. Press Ctrl-C again to stop without it.", "bold")
            time.sleep(_POLL_S)

    def _remaining_s(self) -> float:
        if self._failing_since is None:
            return self._timeout_s
        return self._failing_since + self._timeout_s - time.monotonic()

    def _is_over(self) -> bool:
        return self._signals.abort_requested or self._remaining_s() <= 0
