"""Calls `ray.train.report` on a thread.

That call is a barrier over all ranks, and then waits for the controller's next poll, so the training loop must not make
it. Each call makes the controller run its callbacks, which is what has the monitor publish.
"""

import logging
import threading
import time
from typing import Any

import ray.train
from ray.train.collective import broadcast_from_rank_zero

from raytrain_app.runtime.control import PreemptionNotice
from raytrain_app.runtime.worker.monitor_client import MONITOR_TIMEOUT_S, GrowingInterval, MonitorClient
from raytrain_app.utils.storage import Location

logger = logging.getLogger(__name__)
_REPORT_INTERVAL = GrowingInterval(first_s=1.0, last_s=3.0)
# Ray Train rewrites its whole index for each checkpoint that it hears of, so it hears of one only this often.
_REGISTER_CHECKPOINT_EVERY_S = 300.0


class RayTrainReporter:
    def __init__(self, monitor: MonitorClient, control_actor: Any, *, rank: int, watch_preemption: bool) -> None:
        self._monitor = monitor
        self._control_actor = control_actor
        self._rank = rank
        self._watch_preemption = watch_preemption
        self._has_seen_preemption = False
        self._save_requested = False
        self._checkpoint_to_register: Location | None = None
        self._next_registration_at = 0.0
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._report_until_closed, name="reporter", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def take_save_request(self) -> bool:
        """Returns True once after a preemption notice, which calls for a checkpoint at the next step."""
        if not self._save_requested:
            return False
        self._save_requested = False
        return True

    def on_checkpoint(self, folder: Location) -> None:
        if time.monotonic() >= self._next_registration_at:
            self._checkpoint_to_register = folder
            self._next_registration_at = time.monotonic() + _REGISTER_CHECKPOINT_EVERY_S

    def close(self) -> None:
        """Sends the last metrics and reports once more. Either every rank calls this, or none does."""
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join(2 * MONITOR_TIMEOUT_S)

    def _report_until_closed(self) -> None:
        """All ranks must report equally often, so rank 0 sets the pace and decides which round is the last."""
        started_at = time.monotonic()
        try:
            while True:
                if self._rank == 0:
                    self._closed.wait(_REPORT_INTERVAL.since(started_at))
                is_last_round = broadcast_from_rank_zero(self._closed.is_set())
                if is_last_round:
                    break
                if self._watch_preemption:
                    self._check_for_preemption()
                self._report()
            # This rank's loop may still be queueing its last metrics.
            self._closed.wait()
            self._monitor.send_now()
            self._report()
        except Exception:
            logger.exception("Reporting to Ray Train has stopped. Training goes on.")

    def _check_for_preemption(self) -> None:
        # This call is a barrier too, so it is made in every round, also after the notice.
        notice = ray.train.get_preemption_info()
        if notice and not self._has_seen_preemption:
            self._has_seen_preemption = True
            self._save_requested = True
            if self._rank == 0:
                self._control_actor.post.remote(PreemptionNotice(notice.preempted_ranks))

    def _report(self) -> None:
        checkpoint = None
        folder = self._checkpoint_to_register
        if folder is not None:
            self._checkpoint_to_register = None
            checkpoint = ray.train.Checkpoint(folder.path, folder.filesystem)
        ray.train.report(
            {"global_step": self._monitor.delivered_step},
            checkpoint,
            checkpoint_upload_mode=ray.train.CheckpointUploadMode.NO_UPLOAD,
        )
