"""Sees training through to its end: finds room for the workers, resizes the run, and stops it on request.

Ray Train replaces failed workers by itself. The supervisor does the resizing, because Ray's elastic policy acts on a
view of the cluster that is up to 20 s old, and grows a run by restarting it without saving first.
"""

import math
import time
from collections.abc import Callable
from concurrent.futures import wait

from ray.train import WorkerGroupError

from raytrain_app.engine.parallel.group import RankError
from raytrain_app.errors import Interrupted, RunFailed
from raytrain_app.runtime import ray_compat
from raytrain_app.runtime.cluster.capacity import Reservations
from raytrain_app.runtime.cluster.demand import ResourceDemand, can_autoscale
from raytrain_app.runtime.control import ControlChannel
from raytrain_app.runtime.controller.callbacks import last_error_line
from raytrain_app.runtime.driver.fit import TrainerFit
from raytrain_app.runtime.driver.monitor_handle import MonitorHandle
from raytrain_app.runtime.worker.train_fn import WorkerArgs
from raytrain_app.telemetry.console import Console

_POLL_S = 0.25
_RESERVATION_POLL_S = 0.05
# Once there is room for the minimum number of workers, the other reservations get this long to be granted.
_WAIT_FOR_MORE_ROOM_S = 1.0
# New nodes tend to arrive together, and each resize is a restart, so the run waits this long before it grows.
_GROW_AFTER_S = 5.0
_MAX_FAILED_STARTS = 4
# On a cluster that is large enough, room usually comes at once. The user hears of a wait only after this long.
_FIRST_WAIT_MESSAGE_S = 3.0
_WAIT_MESSAGE_EVERY_S = 60.0
_MAX_ERROR_LENGTH = 2000


class Supervisor:
    """`should_stop` is called several times a second. It says whether to save and stop, and raises to stop at once."""

    def __init__(
        self,
        *,
        worker_args: WorkerArgs,
        demand: ResourceDemand,
        control: ControlChannel,
        monitor: MonitorHandle,
        console: Console,
        should_stop: Callable[[], bool],
    ) -> None:
        self._worker_args = worker_args
        self._demand = demand
        self._control = control
        self._workers = control.workers
        self._monitor = monitor
        self._console = console
        self._should_stop = should_stop
        self._scaling = worker_args.job.config.scaling
        self._reservations = Reservations(demand)
        # The newest attempt from before the current fit.
        self._attempt_id_before_fit = ""
        self._failed_starts = 0

    def run(self) -> None:
        """Returns when the run has finished. Otherwise it raises JobError, RunFailed or Interrupted."""
        try:
            while True:
                num_workers = self._wait_for_room()
                has_finished = self._fit(num_workers)
                if has_finished:
                    return
                if self._should_stop():
                    raise Interrupted
        finally:
            self._reservations.release()

    def _wait_for_room(self) -> int:
        """Returns how many workers to start, once the cluster has room for at least the minimum."""
        demand = self._demand
        if demand.is_local_cluster:
            return demand.max_workers
        self._reservations.request(running_workers=0)
        started_at = time.monotonic()
        had_minimum_at = math.inf
        next_message_s = _FIRST_WAIT_MESSAGE_S if demand.capacity() >= demand.min_workers else 0.0
        while (ready_workers := self._reservations.ready_workers()) < demand.max_workers:
            now = time.monotonic()
            waited_s = now - started_at
            if ready_workers >= demand.min_workers:
                had_minimum_at = min(had_minimum_at, now)
                if now - had_minimum_at >= _WAIT_FOR_MORE_ROOM_S or ready_workers >= self._capacity():
                    break
            elif waited_s > (self._scaling.wait_timeout_s or math.inf):
                raise RunFailed(
                    f"The cluster had no room for {demand.min_workers} workers within scaling.wait_timeout_s. "
                    "Add nodes, or lower scaling.workers, and run the job again to continue."
                )
            elif waited_s > next_message_s:
                next_message_s += _WAIT_MESSAGE_EVERY_S
                self._console.info(_waiting_message(demand, waited_s))
            if self._should_stop():
                raise Interrupted
            time.sleep(_RESERVATION_POLL_S)
        # Ray Train makes a placement group of its own, which needs these resources.
        self._reservations.release()
        return ready_workers

    def _fit(self, num_workers: int) -> bool:
        """Returns True if the run has finished, and False if it has stopped or should go on in another fit."""
        self._poll_control()
        failures_left = self._failures_left()
        if failures_left is not None and failures_left < 0:
            raise self._too_many_failures("A node was lost.")
        self._attempt_id_before_fit = self._workers.attempt_id
        fit = TrainerFit(
            worker_args=self._worker_args,
            demand=self._demand,
            control=self._control,
            num_workers=num_workers,
            failures_left=failures_left,
        )
        try:
            has_ended = self._watch(fit)
        finally:
            self._reservations.release()
            fit.close()
        if not has_ended:
            return False

        error = fit.result.exception()
        if error is not None:
            self._raise_unless_retryable(error)
            return False
        result = fit.result.result()
        if isinstance(result, RankError):
            raise result.to_exception()
        return result

    def _watch(self, fit: TrainerFit) -> bool:
        """Returns True when the fit has ended, and False as soon as the cluster has become too small for it."""
        growth = _Growth(self._reservations, self._console, fit.num_workers, self._demand.max_workers)
        while not wait([fit.result], _POLL_S).done:
            self._poll_control()
            is_training = self._has_fit_started() and not self._workers.has_failed
            should_stop = self._should_stop()
            if should_stop and not is_training:
                # Nothing is training, so there is nothing to save.
                raise Interrupted
            should_grow = growth.should_grow(is_training)
            if should_stop or should_grow:
                self._control.request_stop()
            self._monitor.update_console(self._workers.attempt_id if is_training else None)
            if not self._demand.is_local_cluster and self._capacity() < fit.num_workers:
                self._control.record_failure("a node left the cluster")
                self._monitor.update_console(None)
                return False
        # If the fit failed, the event that says why may still be on its way.
        self._poll_control(timeout_s=_POLL_S if fit.result.exception() else 0.0)
        self._monitor.update_console(None)
        return True

    def _raise_unless_retryable(self, error: BaseException) -> None:
        if isinstance(error, WorkerGroupError):
            # Ray Train has used up its failures. It counts a preempted node as one when the other ranks raise too,
            # so the run's own count decides.
            if self._has_fit_started() and self._workers.failure_count <= (self._scaling.max_failures or 0):
                return
            raise self._too_many_failures(last_error_line(error))

        self._failed_starts = 1 if self._has_fit_started() else self._failed_starts + 1
        if ray_compat.is_worker_startup_error(error) and self._failed_starts < _MAX_FAILED_STARTS:
            # A node died at that moment, or another job took the room.
            return
        raise RunFailed(f"Ray Train failed: {str(error).strip()[-_MAX_ERROR_LENGTH:]}") from error

    def _poll_control(self, timeout_s: float = 0.0) -> None:
        self._control.poll(timeout_s)
        if self._workers.fatal_error:
            raise RunFailed(self._workers.fatal_error)

    def _has_fit_started(self) -> bool:
        """Says whether the current fit has got any workers as far as training."""
        return self._workers.attempt_id != self._attempt_id_before_fit

    def _capacity(self) -> int:
        # After a failure, a node may be dead although Ray still lists it as alive.
        return self._demand.capacity(ping_nodes=self._workers.has_failed)

    def _failures_left(self) -> int | None:
        if self._scaling.max_failures is None:
            return None
        return self._scaling.max_failures - self._workers.failure_count

    def _too_many_failures(self, last_cause: str) -> RunFailed:
        return RunFailed(
            f"Workers were lost more often than scaling.max_failures ({self._scaling.max_failures}) allows. "
            f"The last time: {last_cause}\nlog.txt has the details. Run the job again to continue."
        )


class _Growth:
    """Decides when an elastic run should stop so that it can start again with more workers."""

    def __init__(self, reservations: Reservations, console: Console, num_workers: int, max_workers: int) -> None:
        self._reservations = reservations
        self._console = console
        self._num_workers = num_workers
        self._can_grow = num_workers < max_workers
        self._has_asked_for_room = False
        self._has_room_since: float | None = None

    def should_grow(self, is_training: bool) -> bool:
        if not is_training:
            # The workers are starting or restarting, and must not have to compete with the reservations.
            self._reservations.release()
            self._has_asked_for_room = False
            self._has_room_since = None
            return False
        if self._can_grow and not self._has_asked_for_room:
            self._has_asked_for_room = True
            self._reservations.request(running_workers=self._num_workers)
        if self._has_room_since is None and self._reservations.ready_workers():
            self._has_room_since = time.monotonic()
            self._console.info("The cluster has room for more workers. Saving a checkpoint to go on with them.")
        return self._has_room_since is not None and time.monotonic() - self._has_room_since > _GROW_AFTER_S


def _waiting_message(demand: ResourceDemand, waited_s: float) -> str:
    resources = " and ".join(f"{amount} {resource}" for resource, amount in demand.bundle.items())
    noun = "workers" if demand.min_workers > 1 else "worker"
    hint = "Its autoscaler has been asked for nodes." if can_autoscale() else "`ray status` shows what holds it."
    return (
        f"Waiting for the cluster to have room for {demand.min_workers} {noun} of {resources}, "
        f"{waited_s:.0f} s so far. {hint}"
    )
