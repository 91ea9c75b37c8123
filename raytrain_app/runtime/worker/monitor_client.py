"""Sends one rank's metrics to the monitor actor, on a thread, and again if the monitor has been replaced."""

import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError

from raytrain_app.core.metrics import Attempt, RankMetrics
from raytrain_app.runtime.cluster.nodes import WorkerLocation

# A call to a monitor that does not answer is given up after this long.
MONITOR_TIMEOUT_S = 30.0
_FLUSH_POLL_S = 0.05
_RESEND_AFTER_S = 2.0
# Before a checkpoint, a row waits this long for the other ranks' times. It is then stored without them.
_PEERS_METRICS_WAIT_S = 3.0
_MAX_QUEUED_METRICS = 100_000
_RAMP_S = 40.0


@dataclass(frozen=True)
class GrowingInterval:
    """A pause between background calls, which grows over the first seconds of an attempt.

    Short pauses show the user the first steps at once. Longer ones take less CPU time from the training loop.
    """

    first_s: float
    last_s: float

    def since(self, started_at: float) -> float:
        fraction = min(1.0, (time.monotonic() - started_at) / _RAMP_S)
        return self.first_s + (self.last_s - self.first_s) * fraction


_SEND_INTERVAL = GrowingInterval(first_s=0.25, last_s=0.5)


class _Announcement(NamedTuple):
    attempt: Attempt
    location: WorkerLocation


class MonitorClient:
    def __init__(self, monitor: Any) -> None:
        # The newest step whose metrics the monitor has received from this rank.
        self.delivered_step = 0
        self._monitor = monitor
        self._node_name = ""
        # Metrics belong to the announcement that comes before them.
        self._unsent: deque[RankMetrics | _Announcement] = deque(maxlen=_MAX_QUEUED_METRICS)
        self._announcement: _Announcement | None = None
        # These have been sent but not yet written to the files, so a new monitor would need them again.
        self._unpublished: deque[RankMetrics] = deque(maxlen=_MAX_QUEUED_METRICS)
        self._incarnation = ""
        self._last_sent_at = 0.0
        self._send_lock = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._send_until_closed, name="monitor-client", daemon=True)

    def set_attempt(self, attempt: Attempt, location: WorkerLocation) -> None:
        """Says to which attempt the next metrics belong, and where their rank runs. It never waits."""
        self._node_name = location.node_name
        self._unsent.append(_Announcement(attempt, location))
        if self._thread.ident is None:
            self._thread.start()

    def send_metrics(self, metrics: RankMetrics) -> None:
        """Queues the metrics. The training loop calls this, so it never waits."""
        metrics.node = metrics.node or self._node_name
        self._unsent.append(metrics)

    def report_storage(self, cause: str | None) -> None:
        """Says why the storage is failing, or with None that it works. It never waits."""
        with suppress(RayError):
            self._monitor.report_storage.remote(cause)

    def flush_metrics(self, step: int, *, has_peers: bool) -> None:
        """Waits until the rows up to `step` are stored, because a run that resumes there will not make them again."""
        started_at = time.monotonic()
        while (waited_s := time.monotonic() - started_at) < MONITOR_TIMEOUT_S:
            self._send_now()
            waits_for_peers = has_peers and waited_s < _PEERS_METRICS_WAIT_S
            with suppress(RayError):
                if ray.get(self._monitor.flush_metrics.remote(step, waits_for_peers), timeout=MONITOR_TIMEOUT_S):
                    return
            time.sleep(_FLUSH_POLL_S)

    def close(self) -> None:
        """Sends whatever is still queued, and stops the thread."""
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join(2 * MONITOR_TIMEOUT_S)

    def _send_until_closed(self) -> None:
        started_at = time.monotonic()
        self._send_now()
        while not self._closed.wait(_SEND_INTERVAL.since(started_at)):
            # If earlier metrics stay unpublished, a call shows whether the monitor is new.
            is_overdue = bool(self._unpublished) and time.monotonic() - self._last_sent_at > _RESEND_AFTER_S
            if self._unsent or is_overdue:
                self._send_now()
        self._send_now()

    def _send_now(self) -> None:
        with self._send_lock:
            self._last_sent_at = time.monotonic()
            new_metrics: list[RankMetrics] = []
            for _ in range(len(self._unsent)):
                item = self._unsent.popleft()
                if isinstance(item, RankMetrics):
                    new_metrics.append(item)
                    continue
                if self._announcement is not None and item.attempt.id != self._announcement.attempt.id:
                    self._send(new_metrics)
                    new_metrics = []
                    self._unpublished.clear()
                self._announcement = item
            self._send(new_metrics)

    def _send(self, new_metrics: list[RankMetrics]) -> None:
        if self._announcement is None:
            return
        self._unpublished.extend(new_metrics)
        try:
            receipt = self._call_monitor(self._announcement, new_metrics)
            if receipt.incarnation != self._incarnation:
                self._incarnation = receipt.incarnation
                receipt = self._call_monitor(self._announcement, list(self._unpublished))
        except RayError:
            # Forgetting the incarnation makes the next call send everything again.
            self._incarnation = ""
            return
        if new_metrics:
            self.delivered_step = new_metrics[-1].step
        while self._unpublished and self._unpublished[0].step <= receipt.published_step:
            self._unpublished.popleft()

    def _call_monitor(self, announcement: _Announcement, metrics: list[RankMetrics]) -> Any:
        attempt, location = announcement
        call = self._monitor.record_metrics.remote(attempt, location, metrics, self._incarnation)
        return ray.get(call, timeout=MONITOR_TIMEOUT_S)
