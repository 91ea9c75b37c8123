"""Sees a run through to its end: shows its progress, resizes it, and stops it when asked.

Ray Train replaces dead workers by itself. Resizing is done here, since Ray's own elastic policy acts on a view of
the cluster up to 20 s old, and grows by restarting without saving first.
"""

import time
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress

import ray
from ray.exceptions import RayError
from ray.train import WorkerGroupError
from ray.train.v2._internal.exceptions import WorkerGroupStartupFailedError, WorkerGroupStartupTimeoutError

from raytrain_app.engine.parallel.group import RankError
from raytrain_app.errors import Interrupted, RunFailed
from raytrain_app.runtime.cluster.capacity import Reservations
from raytrain_app.runtime.cluster.demand import Demand, may_grow
from raytrain_app.runtime.controller.callbacks import gist
from raytrain_app.runtime.driver.fit import Fit
from raytrain_app.runtime.monitor.actor import Status
from raytrain_app.runtime.worker.train_fn import WorkerArgs
from raytrain_app.telemetry.console import Console

_POLL_S = 0.25
_SETTLE_S = 1.0  # for the last few reservations, once there are enough to start
_GROW_AFTER_S = 5.0  # nodes arrive together, and each resize is a restart
_START_UP_ERRORS = (WorkerGroupStartupFailedError, WorkerGroupStartupTimeoutError)
_MOST_FALSE_STARTS = 4
_TELL_EVERY_S = 60.0


def show(status: Status, console: Console) -> None:
    for warns, text in status.messages:
        (console.warn if warns else console.info)(text)


class Supervisor:
    """`stopping` is asked all the time. It says whether to save and stop, and may raise to stop at once.

    `earlier` is the last attempt before this driver's.
    """

    def __init__(
        self, brief: WorkerArgs, demand: Demand, console: Console, stopping: Callable[[], bool], earlier: str
    ) -> None:
        self._brief, self._demand, self._console, self._stopping = brief, demand, console, stopping
        self._scaling = brief.resolved.config.scaling
        self._reservations = Reservations(demand)
        self._status = Status([], {}, earlier, False, 0, "")
        self._asked = None
        self._heard = False
        self._false_starts = 0

    def run(self) -> None:
        """Returns when the run has finished. Otherwise it raises JobError, RunFailed or Interrupted."""
        try:
            while not self._fit(self._find_room()):
                if self._stopping():
                    raise Interrupted
        finally:
            self._reservations.release()

    def _find_room(self) -> int:
        demand = self._demand
        if demand.local:
            return demand.most
        self._reservations.request(running=0)
        start, enough_at = time.monotonic(), None
        tell_at = 3.0 if demand.capacity() >= demand.least else 0.0
        while (ready := self._reservations.ready()) < demand.most:
            waited = time.monotonic() - start
            if ready >= demand.least:
                enough_at = waited if enough_at is None else enough_at
                if waited - enough_at >= _SETTLE_S or ready >= demand.capacity(doubt=self._status.lost):
                    break
            elif waited > (self._scaling.wait_timeout_s or float("inf")):
                raise RunFailed(
                    f"The cluster had no room for {demand.least} workers within scaling.wait_timeout_s. "
                    "Add nodes, or lower scaling.workers, and run the job again to continue."
                )
            elif waited > tell_at:
                tell_at += _TELL_EVERY_S
                self._console.info(self._waiting(waited))
            if self._stopping():
                raise Interrupted
            time.sleep(0.05)
        self._reservations.release()
        return ready

    def _waiting(self, waited: float) -> str:
        demand = self._demand
        each = " and ".join(f"{count} {name}" for name, count in demand.bundle.items())
        why = "Its autoscaler has been asked for nodes." if may_grow() else "`ray status` shows what holds it."
        wanted = f"{demand.least} worker{'s' * (demand.least > 1)} of {each}"
        return f"Waiting for the cluster to have room for {wanted}, {waited:.0f} s so far. {why}"

    def _fit(self, workers: int) -> bool:
        """Returns False if the run should go on at another size, or has saved and stopped."""
        limit = self._scaling.max_failures
        if self._heard:  # else the monitor is still starting, and has nothing to tell
            self._poll("")
        if limit is not None and self._status.failures > limit:
            raise self._gave_up("A node was lost.")
        earlier = self._status.started
        fit = Fit(self._brief, self._demand, workers, None if limit is None else limit - self._status.failures)
        try:
            if not self._watch(fit, earlier):
                return False
        finally:
            self._reservations.release()
            if not fit.result.done():
                fit.abort()
            fit.close()
        if error := fit.result.exception():
            if isinstance(error, WorkerGroupError):
                if self._status.started != earlier and self._status.failures <= (limit or 0):
                    return False  # Ray counts a preempted node as a failure when the other ranks raise too
                raise self._gave_up(gist(error))
            self._false_starts = 1 + (self._false_starts if self._status.started == earlier else 0)
            cause = getattr(error, "controller_failure", None)
            if isinstance(cause, _START_UP_ERRORS) and self._false_starts < _MOST_FALSE_STARTS:
                return False  # a node died just then, or another job took the room
            raise RunFailed(f"Ray Train failed: {str(error).strip()[-2000:]}") from error
        if isinstance(result := fit.result.result(), RankError):
            raise result.error()
        return result

    def _watch(self, fit: Fit, earlier: str) -> bool:
        """Until the fit ends, or the cluster no longer holds it."""
        asked_for_more, room_since = False, None
        while not wait([fit.result], _POLL_S).done:
            attempt = self._status.started if self._status.started != earlier and not self._status.lost else ""
            if (stop := self._stopping()) and not attempt:
                raise Interrupted  # nothing is training, so there is nothing to save
            if attempt and not asked_for_more and fit.workers < self._demand.most:
                asked_for_more = True
                self._reservations.request(running=fit.workers)
            elif asked_for_more and not attempt:  # the workers are restarting, and need their own room back
                asked_for_more, room_since = False, None
                self._reservations.release()
            if room_since is None and self._reservations.ready():
                room_since = time.monotonic()
                self._console.info("The cluster has room for more workers. Saving a checkpoint to go on with them.")
            grow = room_since is not None and time.monotonic() - room_since > _GROW_AFTER_S
            self._poll(attempt if stop or grow else "")
            fit.track()
            if attempt:
                self._console.progress(self._status.latest, self._brief.resolved.config.train.steps)
            if not self._demand.local and self._demand.capacity(doubt=self._status.lost) < fit.workers:
                self._brief.monitor.lost.remote(None, "a node left the cluster")
                return False
        self._poll("")
        return True

    def _poll(self, stop: str) -> None:
        """One question at a time, so that no news is lost while the monitor is slow or being replaced."""
        self._asked = self._asked or self._brief.monitor.status.remote(stop)
        if ray.wait([self._asked], timeout=_POLL_S if self._heard else 30)[0]:
            asked, self._asked = self._asked, None
            with suppress(RayError):
                self._status = ray.get(asked)
                self._heard = True
                show(self._status, self._console)
        if self._status.fatal:
            raise RunFailed(self._status.fatal)

    def _gave_up(self, cause: str) -> RunFailed:
        return RunFailed(
            f"Workers were lost more often than scaling.max_failures ({self._scaling.max_failures}) allows. "
            f"The last time: {cause}\nlog.txt has the details. Run the job again to continue."
        )
