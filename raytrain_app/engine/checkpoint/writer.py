"""Writes checkpoints and exports on a thread, and keeps trying while the storage fails."""

import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

from raytrain_app.utils.outage import describe_failure, next_pause, timeout_error

# Training waits for a write for this long, and for as long again as its bytes would take at this rate.
_PATIENCE_S = 5.0
_SLOWEST_BYTES_PER_S = 10 << 20
# On slower storage, it waits this many times as long as the last such write took.
_PATIENCE_PER_LAST_WRITE = 3
# Each try computes the checksums again. The pause is this many times its CPU time, so that the steps keep their speed.
_PAUSE_PER_CPU_S = 20
# A write that neither ends nor fails, as on a network disk that has gone, gets at least this long.
_HUNG_S = 3000.0
_POLL_S = 1.0


class _Abandoned(Exception):
    """The write is no longer wanted."""


@dataclass(eq=False)
class Write:
    """Something to store. It takes the place of any write of the same `name` that is still waiting."""

    name: str
    # This completes "Cannot write ...".
    description: str
    # This must be safe to repeat. It gets a function to call between files, which raises if it should stop.
    run: Callable[[Callable[[], None]], None]
    size: int
    # A checkpoint records the best score, so it must wait for the export that has that score.
    goes_last: bool = False
    # Writes of one kind are expected to take about as long as one another. Without a kind, that holds for the name.
    kind: str = ""
    # One rank's part of a write does not show that the storage works for the other ranks.
    is_part: bool = False
    is_abandoned: bool = False

    def check_wanted(self) -> None:
        if self.is_abandoned:
            raise _Abandoned


class BackgroundWriter:
    """Runs one write at a time. It holds that write, and at most one more of each name.

    `report` is called with the cause when the storage starts to fail, and with None when it works. After `timeout_s`
    of failures the writer gives up, and its waiting methods raise RunFailed.
    """

    def __init__(self, timeout_s: float, report: Callable[[str | None], None]) -> None:
        self._timeout_s = timeout_s
        self._report = report
        # This guards all that follows.
        self._changed = threading.Condition()
        self._waiting: dict[str, Write] = {}
        self._running: Write | None = None
        self._running_since = 0.0
        self._last_seconds: dict[str, float] = {}
        self._has_thread = False
        self._failing_since: float | None = None
        self._error: Exception | None = None

    @property
    def has_failed(self) -> bool:
        """Whether the writer has given up, so that waiting for it would raise."""
        if self._error is not None:
            return True
        return self._running is not None and time.monotonic() - self._running_since > max(self._timeout_s, _HUNG_S)

    def is_pending(self, name: str) -> bool:
        """Returns whether the last write of this name is not known to be stored."""
        with self._changed:
            return name in self._waiting or (self._running is not None and self._running.name == name)

    def is_running(self, name: str) -> bool:
        with self._changed:
            return self._running is not None and self._running.name == name

    def submit(self, write: Write) -> None:
        with self._changed:
            self._waiting[write.name] = write
            self._start_thread()

    def discard(self, name: str) -> None:
        """Frees a waiting write's memory, before the caller makes the one that replaces it."""
        with self._changed:
            self._waiting.pop(name, None)

    def cancel(self, name: str) -> None:
        """Forgets the writes of this name. A running one stops at its next file."""
        with self._changed:
            self._waiting.pop(name, None)
            if self._running is not None and self._running.name == name:
                self._running.is_abandoned = True

    def abandon(self, timeout_s: float, but_for: Collection[str] = ()) -> None:
        """Forgets every error, and every write but those with these names. A running write stops at its next file.

        It waits up to `timeout_s` for a running export, because the next writer will use the same file names.
        """
        with self._changed:
            self._waiting = {name: write for name, write in self._waiting.items() if name in but_for}
            self._error = None
            self._failing_since = None
            running = self._running
            self._changed.notify_all()
            if running is not None and running.name not in but_for:
                running.is_abandoned = True
                if not running.goes_last:
                    self._changed.wait_for(lambda: self._running is not running, timeout_s)
            self._start_thread()

    def wait(self) -> None:
        """Waits until all is stored, or raises."""
        self._wait_until(lambda: False)

    def wait_while_healthy(self) -> None:
        """Does what `wait` does, but returns as soon as the storage fails or a write is overdue."""
        self._wait_until(lambda: self._failing_since is not None or self._is_overdue())

    def wait_briefly(self, timeout_s: float) -> bool:
        """Returns whether all is stored within `timeout_s`. It raises nothing."""
        with self._changed:
            self._changed.wait_for(lambda: self._is_idle() or self._error is not None, timeout_s)
            return self._is_idle() and self._error is None

    def raise_if_failed(self) -> None:
        self._wait_until(lambda: True)

    def _start_thread(self) -> None:
        if self._waiting and not self._has_thread:
            self._has_thread = True
            threading.Thread(target=self._write_all, name="checkpoint", daemon=True).start()

    def _is_idle(self) -> bool:
        return not self._waiting and self._running is None

    def _is_overdue(self) -> bool:
        if self._running is None:
            return False
        last_seconds = self._last_seconds.get(self._running.kind or self._running.name, 0.0)
        patience_s = max(self._running.size / _SLOWEST_BYTES_PER_S, _PATIENCE_PER_LAST_WRITE * last_seconds)
        return time.monotonic() - self._running_since > _PATIENCE_S + patience_s

    def _wait_until(self, may_stop: Callable[[], bool]) -> None:
        with self._changed:
            while not (self.has_failed or self._is_idle() or may_stop()):
                self._changed.wait(_POLL_S)
            if self._error is not None:
                raise self._error
            if self.has_failed and self._running is not None:
                cause = f"Cannot write {self._running.description}: the storage does not answer"
                raise timeout_error(cause, max(self._timeout_s, _HUNG_S))

    def _write_all(self) -> None:
        pause_s = 0.0
        while self._take_next():
            cpu_start = time.thread_time()
            if self._try_running_write():
                pause_s = 0.0
                continue
            pause_s = next_pause(pause_s)
            self._pause(max(pause_s, _PAUSE_PER_CPU_S * (time.thread_time() - cpu_start)))

    def _take_next(self) -> bool:
        with self._changed:
            if not self._waiting or self._error is not None:
                self._has_thread = False
                return False
            name = min(self._waiting, key=lambda name: self._waiting[name].goes_last)
            self._running_since = time.monotonic()
            self._running = self._waiting.pop(name)
            return True

    def _try_running_write(self) -> bool:
        """Returns False if the write has failed and is still wanted."""
        write = self._running
        assert write is not None
        failure = None
        try:
            write.run(write.check_wanted)
        except Exception as error:
            # A traceback would keep the tensors in memory.
            failure = error.with_traceback(None) if isinstance(error, OSError) else error
        if not write.is_abandoned:
            # This comes first, because the run may end as soon as the write has. Telemetry must not end the thread.
            with suppress(Exception):
                self._report_outcome(write, failure)
        with self._changed:
            if not write.is_abandoned:
                self._record_outcome(write, failure)
            self._running = None
            self._changed.notify_all()
        return failure is None or write.is_abandoned

    def _report_outcome(self, write: Write, failure: Exception | None) -> None:
        if isinstance(failure, OSError) and self._failing_since is None:
            self._report(describe_failure(f"write {write.description}", failure))
        elif failure is None and not write.is_part and self._ends_outage(write):
            # Every success is reported, because the outage may be one that another rank has reported.
            self._report(None)

    def _record_outcome(self, write: Write, failure: Exception | None) -> None:
        if failure is None:
            self._last_seconds[write.kind or write.name] = time.monotonic() - self._running_since
            if self._ends_outage(write):
                self._failing_since = None
            return
        self._waiting.setdefault(write.name, write)
        if not isinstance(failure, OSError):
            self._error = failure
            return
        if self._failing_since is None:
            self._failing_since = time.monotonic()
        if time.monotonic() - self._failing_since >= self._timeout_s:
            self._error = timeout_error(describe_failure(f"write {write.description}", failure), self._timeout_s)

    def _ends_outage(self, write: Write) -> bool:
        """A nearly full disk may have room for each export and never for a checkpoint."""
        with self._changed:
            return write.goes_last or not any(waiting.goes_last for waiting in self._waiting.values())

    def _pause(self, pause_s: float) -> None:
        """Waits before the next try. The last try is made when the time is up."""
        with self._changed:
            if self._failing_since is not None:
                remaining_s = self._failing_since + self._timeout_s - time.monotonic()
                self._changed.wait_for(lambda: self._failing_since is None, min(pause_s, remaining_s))
