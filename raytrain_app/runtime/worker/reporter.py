"""Calls `ray.train.report` on a thread. Each call makes the controller run its callbacks, and so the monitor publish.

Only rank 0 reports, because a barrier over all of Ray's ranks would stall while one of them is missing. The call waits
for the controller's next poll, so the training loop must not make it.
"""

import logging
import threading
import time
from collections.abc import Callable

import ray.train

from raytrain_app.runtime import ray_compat
from raytrain_app.runtime.worker.monitor_client import MONITOR_TIMEOUT_S, GrowingInterval, MonitorClient
from raytrain_app.utils.storage import Location

logger = logging.getLogger(__name__)
_REPORT_INTERVAL = GrowingInterval(first_s=1.0, last_s=3.0)
# Ray Train rewrites its whole index for each checkpoint that it hears of, so it hears of one only this often.
_REGISTER_CHECKPOINT_EVERY_S = 300.0


class RayTrainReporter:
    def __init__(self, monitor: MonitorClient, is_rank_zero: Callable[[], bool], has_listeners: bool = False) -> None:
        """`has_listeners` says that the job has `ray_callbacks`, which should hear of all checkpoints."""
        self._registration_interval_s = 0.0 if has_listeners else _REGISTER_CHECKPOINT_EVERY_S
        self._error = ""
        self._monitor = monitor
        self._is_rank_zero = is_rank_zero
        self._checkpoint_to_register: Location | None = None
        self._next_registration_at = 0.0
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._report_until_closed, name="reporter", daemon=True)

    def start(self) -> None:
        """Starts to report, unless that has begun."""
        if self._thread.ident is None:
            ray_compat.report_alone()
            self._thread.start()

    def on_checkpoint(self, folder: Location) -> None:
        if time.monotonic() >= self._next_registration_at:
            self._checkpoint_to_register = folder
            self._next_registration_at = time.monotonic() + self._registration_interval_s

    def close(self, error: str = "") -> None:
        """Reports once more, with the error that has ended the run if there is one."""
        self._error = error
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join(MONITOR_TIMEOUT_S)

    def _report_until_closed(self) -> None:
        started_at = time.monotonic()
        is_last_round = False
        try:
            while not is_last_round:
                is_last_round = self._closed.wait(_REPORT_INTERVAL.since(started_at))
                if self._is_rank_zero():
                    self._report(is_last=is_last_round)
        except Exception:
            logger.exception("Reporting to Ray Train has stopped. Training goes on.")

    def _report(self, *, is_last: bool) -> None:
        report: dict[str, object] = {"global_step": self._monitor.delivered_step}
        if is_last and self._error:
            report["error"] = self._error
        checkpoint = None
        folder = self._checkpoint_to_register
        if folder is not None:
            self._checkpoint_to_register = None
            checkpoint = ray.train.Checkpoint(folder.path, folder.filesystem)
            report["checkpoint_step"] = int(folder.name.split("-")[1])
        ray.train.report(report, checkpoint, checkpoint_upload_mode=ray.train.CheckpointUploadMode.NO_UPLOAD)
