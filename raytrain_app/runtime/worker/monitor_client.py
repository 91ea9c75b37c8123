"""A worker's line to the monitor and to Ray Train. Threads do all the waiting, and the loop does none."""

import logging
import threading
import time
from collections import deque
from contextlib import suppress
from typing import Any

import ray
import ray.train
from ray.exceptions import RayError
from ray.train.collective import broadcast_from_rank_zero

from raytrain_app.core.metrics import Attempt, RankMetrics
from raytrain_app.runtime.cluster.nodes import WorkerLocation
from raytrain_app.utils.storage import Location

logger = logging.getLogger(__name__)
# Each call takes CPU time from the loop. So these waits grow from their first value to their second as a run goes on.
_SEND_S = (0.25, 0.5)
_REPORT_S = (1.0, 3.0)
_SETTLED_S = 40.0
_PATIENCE_S = 30.0  # how long anything waits for a monitor that does not answer
_REGISTER_EVERY_S = 300.0
_MOST_KEPT = 100_000


class MonitorClient:
    def __init__(self, monitor: Any, place: WorkerLocation, watch_preemption: bool) -> None:
        self._monitor, self._place, self._rank, self._watch_preemption = monitor, place, place.rank, watch_preemption
        self._outbox: deque[RankMetrics] = deque(maxlen=_MOST_KEPT)
        self._unpublished: deque[RankMetrics] = deque(
            maxlen=_MOST_KEPT
        )  # sent, but a new monitor would need them again
        self._incarnation = ""
        self._sending = threading.Lock()
        self._step, self._sent_at = 0, 0.0
        self._checkpoint: Location | None = None
        self._register_at = 0.0
        self._save = self._stop = False
        self._done = threading.Event()
        self._threads: list[threading.Thread] = []

    def start(self, attempt: Attempt) -> None:
        self._attempt, self._started_at = attempt, time.monotonic()
        self._threads = [
            threading.Thread(target=each, daemon=True) for each in (self._keep_sending, self._keep_reporting)
        ]
        for thread in self._threads:
            thread.start()

    def send_metrics(self, report: RankMetrics) -> None:
        report.node = self._place.node
        self._outbox.append(report)

    def poll_signals(self) -> tuple[bool, bool]:
        if not self._save:
            return False, self._stop
        self._save = False
        return True, self._stop

    def on_checkpoint(self, folder: Location) -> None:
        """Ray Train rewrites its whole index for each checkpoint that it is told of, so it hears of only some."""
        if time.monotonic() >= self._register_at:
            self._checkpoint, self._register_at = folder, time.monotonic() + _REGISTER_EVERY_S

    def flush_metrics(self, step: int) -> None:
        """Waits until the rows up to `step` are stored: a run that resumes from there will not make them again."""
        deadline = time.monotonic() + _PATIENCE_S
        while time.monotonic() < deadline:
            self._send()
            with suppress(RayError):
                if ray.get(self._monitor.flush_metrics.remote(step), timeout=_PATIENCE_S):
                    return
            time.sleep(0.05)

    def close(self) -> None:
        """Every rank must call it, or none."""
        self._done.set()
        for thread in self._threads:
            thread.join(2 * _PATIENCE_S)

    def _pace(self, first: float, last: float) -> float:
        return first + (last - first) * min(1.0, (time.monotonic() - self._started_at) / _SETTLED_S)

    def _keep_sending(self) -> None:
        self._send()
        while not self._done.wait(self._pace(*_SEND_S)):
            if self._outbox or self._rank == 0:  # rank 0 listens for the wish to stop
                self._send()

    def _send(self) -> None:
        with self._sending:
            self._sent_at = time.monotonic()
            fresh = [self._outbox.popleft() for _ in range(len(self._outbox))]
            self._unpublished.extend(fresh)
            try:
                receipt = self._deliver(fresh)
                if receipt.incarnation != self._incarnation:
                    self._incarnation = receipt.incarnation
                    receipt = self._deliver(list(self._unpublished))
            except RayError:
                self._incarnation = ""
                return
            self._stop = receipt.stop
            self._step = fresh[-1].step if fresh else self._step
            while self._unpublished and self._unpublished[0].step <= receipt.step:
                self._unpublished.popleft()

    def _deliver(self, reports: list[RankMetrics]) -> Any:
        return ray.get(
            self._monitor.record.remote(self._attempt, self._place, reports, self._incarnation), timeout=_PATIENCE_S
        )

    def _keep_reporting(self) -> None:
        """`ray.train.report` is a barrier and then waits for the controller's poll, so rank 0 sets the pace."""
        done = warned = False
        try:
            while not done:
                if self._rank == 0:
                    self._done.wait(self._pace(*_REPORT_S))
                if done := broadcast_from_rank_zero(self._done.is_set()):
                    self._done.wait()
                elif self._watch_preemption and (notice := ray.train.get_preemption_info()) and not warned:
                    self._save = warned = True
                    if self._rank == 0:
                        self._monitor.preempted.remote(notice.preempted_ranks)
                if done or self._outbox or (self._unpublished and time.monotonic() - self._sent_at > 2.0):
                    self._send()
                folder, self._checkpoint = self._checkpoint, None
                ray.train.report(
                    {"global_step": self._step},
                    folder and ray.train.Checkpoint(folder.path, folder.filesystem),
                    checkpoint_upload_mode=ray.train.CheckpointUploadMode.NO_UPLOAD,
                )
        except Exception:
            logger.exception("Reporting to Ray Train has stopped. Training goes on.")
