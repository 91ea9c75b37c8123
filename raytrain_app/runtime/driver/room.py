"""Finds room for a run's workers: waits for it before a fit, and notices during a fit when there is more."""

import math
import time
from collections.abc import Callable, Sequence

from raytrain_app.errors import Interrupted, RunFailed
from raytrain_app.runtime.cluster.capacity import Reservations
from raytrain_app.runtime.cluster.demand import ResourceDemand, can_autoscale
from raytrain_app.runtime.cluster.worker_nodes import WorkerNodes
from raytrain_app.runtime.driver.replacements import Replacements
from raytrain_app.runtime.driver.roster import Roster
from raytrain_app.telemetry.console import Console

_POLL_S = 0.05
# Once there is room for the minimum number of workers, the other reservations get this long to be granted.
_WAIT_FOR_MORE_ROOM_S = 1.0
# They get this long if the last fit had that room. Ray frees it only when that fit's processes have ended.
_WAIT_FOR_OWN_ROOM_S = 30.0
# New nodes tend to arrive together, and each new fit is a restart, so a training run waits this long before it grows.
_GROW_AFTER_S = 5.0
# On a cluster that is large enough, room usually comes at once. The user hears of a wait only after this long.
_FIRST_WAIT_MESSAGE_S = 3.0
_WAIT_MESSAGE_EVERY_S = 60.0


class Room:
    """`timeout_s` is `scaling.wait_timeout_s`."""

    def __init__(self, demand: ResourceDemand, nodes: WorkerNodes, console: Console, timeout_s: float | None) -> None:
        self.wait = _WaitForRoom(demand, console, timeout_s)
        self._demand = demand
        self._nodes = nodes
        self._console = console
        self._reservations = Reservations(demand)
        self._has_more_room_since: float | None = None
        self._avoided_nodes: set[str] = set()
        # The last fit had a slot on each of these nodes, and reservations for this many more workers.
        self._last_slot_nodes: Sequence[str] = ()
        self._last_reserved_workers = 0

    def wait_for_workers(self, should_stop: Callable[[], bool]) -> int:
        """Returns how many workers to start, once the cluster has room for at least the minimum."""
        demand = self._demand
        if demand.is_local_cluster:
            return demand.max_workers
        had_minimum_at = math.inf
        while True:
            lost_nodes = self._nodes.lost()
            self._reservations.request(running_workers=0, avoided_nodes=lost_nodes)
            ready_workers = self._reservations.ready_workers()
            if ready_workers >= demand.min_workers:
                had_minimum_at = min(had_minimum_at, time.monotonic())
                patience_s = _WAIT_FOR_OWN_ROOM_S if ready_workers < self._expected_workers() else _WAIT_FOR_MORE_ROOM_S
                has_waited = time.monotonic() - had_minimum_at >= patience_s
                if has_waited or ready_workers >= min(demand.max_workers, demand.capacity(lost_nodes)):
                    break
                self.wait.end()
            else:
                self.wait.go_on()
            if self.wait.has_timed_out():
                raise RunFailed(
                    f"The cluster had no room for {demand.min_workers} workers within scaling.wait_timeout_s. "
                    "Add nodes, or lower scaling.workers, and run the job again to continue."
                )
            if should_stop():
                raise Interrupted
            time.sleep(_POLL_S)
        self.wait.end()
        self._last_slot_nodes = ()
        self._last_reserved_workers = ready_workers
        # Ray Train makes a placement group of its own, which needs these resources.
        self.release()
        return ready_workers

    def should_grow(self, roster: Roster, replacements: Replacements, slots: int) -> bool:
        """Says whether the run should save and stop, so that another fit can use room that this one cannot."""
        covered_workers = self._covered_workers(roster, replacements, slots)
        if covered_workers is None:
            self.release()
            return False
        # A lost node is forgotten once Ray gives up on it. Asking anew for that reason would give up granted room.
        has_room = self._has_more_room_since is not None
        self._avoided_nodes = {*self._nodes.lost(), *(self._avoided_nodes if has_room else ())}
        self._reservations.request(running_workers=covered_workers, avoided_nodes=self._avoided_nodes)
        if not self._reservations.ready_workers():
            self._has_more_room_since = None
            return False
        if self._has_more_room_since is None:
            self._has_more_room_since = time.monotonic()
            self._console.info("The cluster has room for more workers. Saving a checkpoint to go on with them.")
        return roster.is_short_of_workers or time.monotonic() - self._has_more_room_since > _GROW_AFTER_S

    def end_fit(self, slot_nodes: Sequence[str]) -> None:
        """Notes the room that a fit had, so that the next one waits for it. `slot_nodes` has each slot's node."""
        # If no worker started, the room is still what was reserved for the fit.
        if slot_nodes:
            self._last_slot_nodes = slot_nodes
            self._last_reserved_workers = self._reservations.ready_workers()
        self.release()

    def release(self) -> None:
        self._reservations.release()
        self._has_more_room_since = None

    def _expected_workers(self) -> int:
        """Returns for how many workers the last fit had room, on nodes that can still take them."""
        preempted = self._nodes.preempted()
        slots = sum(self._nodes.answers(node_id) and node_id not in preempted for node_id in self._last_slot_nodes)
        return slots + self._last_reserved_workers

    def _covered_workers(self, roster: Roster, replacements: Replacements, slots: int) -> int | None:
        """Returns for how many workers the fit can find room by itself, or None if nothing should be reserved."""
        if self._demand.is_local_cluster or not (roster.is_training or roster.is_short_of_workers):
            return None
        # Ray moves a bundle only when it has given up on its node, and several only if there is room for them all.
        is_waiting_for_ray = roster.is_short_of_workers and replacements.stranded_slots > 0
        could_use_some = replacements.unplaced_slots > 1 and self._demand.min_workers < slots
        if is_waiting_for_ray or could_use_some:
            return self._demand.max_workers - 1
        # A reservation must not take the room that a replacement needs.
        return None if replacements.empty_slots else slots


class _WaitForRoom:
    """Times a wait for room on the cluster, and tells the user of it."""

    def __init__(self, demand: ResourceDemand, console: Console, timeout_s: float | None) -> None:
        self._demand = demand
        self._console = console
        self._timeout_s = timeout_s or math.inf
        self._started_at: float | None = None
        self._next_message_s = 0.0

    def go_on(self) -> None:
        if self._started_at is None:
            self._started_at = time.monotonic()
            is_large_enough = self._demand.capacity() >= self._demand.min_workers
            self._next_message_s = _FIRST_WAIT_MESSAGE_S if is_large_enough else 0.0
        waited_s = time.monotonic() - self._started_at
        if waited_s >= self._next_message_s:
            self._next_message_s += _WAIT_MESSAGE_EVERY_S
            self._console.info(_waiting_message(self._demand, waited_s))

    def has_timed_out(self) -> bool:
        return self._started_at is not None and time.monotonic() - self._started_at > self._timeout_s

    def end(self) -> None:
        self._started_at = None


def _waiting_message(demand: ResourceDemand, waited_s: float) -> str:
    resources = " and ".join(f"{amount} {resource}" for resource, amount in demand.bundle.items())
    noun = "workers" if demand.min_workers > 1 else "worker"
    hint = "Its autoscaler has been asked for nodes." if can_autoscale() else "`ray status` shows what holds it."
    return (
        f"Waiting for the cluster to have room for {demand.min_workers} {noun} of {resources}, "
        f"{waited_s:.0f} s so far. {hint}"
    )
