"""Sees training through to its end: starts a fit when there is room for its workers, and stops it on request.

Within a fit, the coordinator replaces lost workers while the survivors keep their state. The supervisor starts another
fit only when that cannot serve: when the run grows beyond the fit's slots, when the controller has died, or when the
workers cannot regroup. If any worker still holds the state, it saves first, so no step is undone.

A sharded run is the exception. A lost worker takes its part of the state with it, so all workers restart from the last
checkpoint in another fit. New processes are used, because a GPU may have no room for anything that the old ones keep.
"""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing

import ray

from raytrain_app.engine.parallel.group import RankError
from raytrain_app.engine.parallel.process_group import serve_store
from raytrain_app.errors import Interrupted, RunFailed
from raytrain_app.runfolder.crashes import CrashLedger
from raytrain_app.runtime import ray_compat
from raytrain_app.runtime.cluster.capacity import free_abandoned_placement_groups
from raytrain_app.runtime.cluster.demand import ResourceDemand
from raytrain_app.runtime.cluster.priority import BackgroundPriority
from raytrain_app.runtime.cluster.worker_nodes import WorkerNodes
from raytrain_app.runtime.control import ControlChannel
from raytrain_app.runtime.driver.coordinator import Coordinator
from raytrain_app.runtime.driver.failures import FailureLog, Loss
from raytrain_app.runtime.driver.fit import TrainerFit, describe_controller_death
from raytrain_app.runtime.driver.monitor_handle import MonitorHandle
from raytrain_app.runtime.driver.room import Room
from raytrain_app.runtime.driver.roster import Roster
from raytrain_app.runtime.worker.train_fn import WorkerArgs
from raytrain_app.telemetry.console import Console
from raytrain_app.utils.outage import wait_for_storage

_POLL_S = 0.25
_INQUIRY_POLL_S = 0.05
_MAX_FAILED_STARTS = 4
_CONTROLLER_START_TIMEOUT_S = 15.0
_MAX_ERROR_LENGTH = 2000
_LOST_SHARDS = "The run is sharded, so no worker holds its whole state."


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
        self._monitor = monitor
        self._console = console
        self._should_stop = should_stop
        self._config = worker_args.job.config
        self._nodes = WorkerNodes(demand.is_local_cluster)
        self._failures = FailureLog(monitor.actor, CrashLedger(worker_args.folder), self._config.scaling.max_failures)
        self._room = Room(demand, self._nodes, console, self._config.scaling.wait_timeout_s)
        # The store is on the driver, so that no worker's death takes it away.
        self._store, self._store_address = serve_store(ray.util.get_node_ip_address())
        self._last_generation = 0
        self._failed_starts = 0
        self._has_lost_shards = False

    def run(self) -> None:
        """Returns when the run has finished. Otherwise it raises JobError, RunFailed or Interrupted."""
        if not self._demand.is_local_cluster:
            ray_compat.start_ray_data_services()
        with closing(self._nodes), closing(self._failures), ExitStack() as stack:
            stack.callback(self._room.release)
            while not self._fit(self._room.wait_for_workers(self._should_stop)):
                while self._failures.has_open_inquiries:
                    time.sleep(_INQUIRY_POLL_S)
                    self._failures.poll()
                self._monitor.update_console(None)
                if self._should_stop():
                    if self._has_lost_shards:
                        self._console.info(f"{_LOST_SHARDS} The steps since the last checkpoint could not be saved.")
                    raise Interrupted
                if self._failures.is_over_limit:
                    raise RunFailed(self._failures.explain_giving_up())
                if self._has_lost_shards:
                    self._console.info(f"{_LOST_SHARDS} All workers restart from the last checkpoint, if there is one.")

    def _fit(self, num_workers: int) -> bool:
        """Returns True if the run has finished, and False if it has stopped or should go on in another fit."""
        fit = self._start_fit(num_workers)
        # A plain pair reaches a worker without making it import torch.
        host, port = self._store_address
        roster = Roster(
            min_workers=self._demand.min_workers,
            store=(host, port),
            last_number=self._last_generation,
            is_sharded=self._config.scaling.shard != "none" and num_workers > 1,
        )
        coordinator = Coordinator(
            fit=fit,
            roster=roster,
            control=self._control,
            nodes=self._nodes,
            failures=self._failures,
            monitor=self._monitor.actor,
            hang_timeout_s=self._config.scaling.hang_timeout_s,
        )
        try:
            self._watch(fit, roster, coordinator)
            error = fit.ended.exception() if fit.ended.done() else None
        finally:
            self._last_generation = roster.last_number
            self._room.end_fit(list(coordinator.nodes_by_slot.values()))
            # Only the controller can cancel a fit, so a fit that has just been started needs a moment to have one.
            deadline = time.monotonic() + _CONTROLLER_START_TIMEOUT_S
            while fit.controller is None and not fit.ended.done() and time.monotonic() < deadline:
                coordinator.poll(_POLL_S)
            coordinator.dismiss_workers()
            fit.close(is_ending=roster.result is not None)

        if isinstance(roster.result, RankError):
            raise roster.result.to_exception()
        self._has_lost_shards = roster.has_lost_shards
        self._failed_starts = 0 if roster.generation else self._failed_starts + 1
        if roster.result is None and error is not None:
            self._raise_unless_retryable(error, fit, roster)
        return roster.result is True

    def _start_fit(self, num_workers: int) -> TrainerFit:
        def start() -> TrainerFit:
            return TrainerFit(
                worker_args=self._worker_args,
                demand=self._demand,
                num_workers=num_workers,
                avoided_nodes=self._nodes.lost(),
            )

        def on_error(error: OSError) -> None:
            self._console.info_throttled(f"Waiting for {self._worker_args.folder}: {error}")
            if self._should_stop():
                raise Interrupted

        try:
            return wait_for_storage(start, timeout_s=self._config.run.storage_timeout_s, on_error=on_error)
        except OSError as error:
            raise RunFailed(
                f"Cannot use {self._worker_args.folder} within run.storage_timeout_s: {error}. "
                "Free some space or restore access, then run the job again to continue."
            ) from None

    def _watch(self, fit: TrainerFit, roster: Roster, coordinator: Coordinator) -> None:
        """Returns when the workers have come to a result, or when the fit can do no more for the run."""
        background = BackgroundPriority()
        next_round_at = 0.0
        while roster.result is None and not roster.must_restart and not fit.ended.done():
            coordinator.poll(_POLL_S)
            if time.monotonic() < next_round_at:
                continue
            next_round_at = time.monotonic() + _POLL_S
            self._monitor.update_console(roster.attempt_id if roster.is_training else None)

            replacements = coordinator.replacements
            if roster.is_training and not replacements.empty_slots:
                background.apply()
            lacks_room = replacements.unplaced_slots + replacements.stranded_slots > 0
            if roster.is_short_of_workers and lacks_room:
                self._room.wait.go_on()
            else:
                self._room.wait.end()
            # A run that is stopping keeps its reservations until the fit ends.
            should_grow = not roster.stop and self._room.should_grow(roster, replacements, fit.num_workers)
            roster.stop |= self._should_stop() or should_grow or self._room.wait.has_timed_out()
            if not roster.holds_state and (roster.stop or lacks_room):
                # There is nothing to save, and nothing for which to keep these workers.
                return

    def _raise_unless_retryable(self, error: BaseException, fit: TrainerFit, roster: Roster) -> None:
        death = describe_controller_death(error)
        # If the workers did not start, a node died at that moment, or another job took the room.
        is_retryable = death is not None or ray_compat.is_worker_startup_error(error)
        if not is_retryable or self._failed_starts >= _MAX_FAILED_STARTS:
            raise RunFailed(f"Ray Train failed: {death or str(error).strip()[-_MAX_ERROR_LENGTH:]}") from error
        if death is None:
            return
        self._failures.record(Loss(rank=None, detail=death, step=roster.step, key=fit.id))
        if not fit.placement_group_id:
            free_abandoned_placement_groups()
