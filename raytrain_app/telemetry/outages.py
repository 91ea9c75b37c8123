"""Makes one warning and one incident of a storage outage, however many writers meet it."""

import time
from collections import deque
from typing import NamedTuple

from raytrain_app.telemetry.publisher import Message, Publisher
from raytrain_app.utils.outage import Outage


class _Report(NamedTuple):
    writer: str
    cause: str | None
    time: float


class OutageLog:
    """An outage lasts from the first writer's failure until every writer that has failed succeeds again."""

    def __init__(self, publisher: Publisher, timeout_s: float) -> None:
        self._publisher = publisher
        self._timeout_s = timeout_s
        self._unread: deque[_Report] = deque()
        # This has the first report of each writer that is failing.
        self._failures: dict[str, _Report] = {}
        self._began_at = 0.0

    def report(self, writer: str, cause: str | None) -> None:
        """Takes the cause of a writer's failure, or None for its success. Any thread may call it."""
        self._unread.append(_Report(writer, cause, time.monotonic()))

    def publish(self) -> None:
        """Tells the user what has been reported. Only the publisher's own thread may call it."""
        while self._unread:
            report = self._unread.popleft()
            if report.cause is not None:
                if not self._failures:
                    self._begin(report)
                self._failures.setdefault(report.writer, report)
            elif self._failures.pop(report.writer, None) and not self._failures:
                text = f"The storage is back after {report.time - self._began_at:,.0f} s."
                self._publisher.messages.append(Message(text, is_warning=False))

    def current(self, writer: str | None = None) -> Outage | None:
        """Returns the outage of one writer, or else that of the writer that has been failing for longest."""
        for failure in self._failures.values():
            if failure.cause and writer in (None, failure.writer):
                return Outage(failure.cause, seconds=time.monotonic() - failure.time)
        return None

    def _begin(self, report: _Report) -> None:
        self._began_at = report.time
        self._publisher.record_outage(detail=report.cause or "")
        self._publisher.warn(
            f"{report.cause}. The run goes on and keeps trying. It fails if the storage is not back within "
            f"{self._timeout_s:g} s (run.storage_timeout_s)."
        )
