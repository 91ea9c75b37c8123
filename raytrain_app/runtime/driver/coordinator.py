"""Keeps one fit's roster in step with its workers. It calls them, notices the lost ones, and announces generations."""

import time
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import ActorDiedError, OutOfMemoryError, RayError

from raytrain_app.errors import JobError
from raytrain_app.runtime.cluster.worker_nodes import WorkerNodes
from raytrain_app.runtime.control import (
    ControlChannel,
    ControllerStarted,
    Event,
    Orders,
    ReplacementFailed,
    StatusChanged,
    WorkerFailed,
    WorkerStarted,
    WorkerStatus,
)
from raytrain_app.runtime.controller.callbacks import last_error_line
from raytrain_app.runtime.driver.failures import FailureLog, Loss
from raytrain_app.runtime.driver.fit import TrainerFit
from raytrain_app.runtime.driver.replacements import Replacements
from raytrain_app.runtime.driver.roster import Roster
from raytrain_app.runtime.worker.mailbox import exchange

_CALL_EVERY_S = 1.0
# While the members are held up, the driver asks this often, since any of them may have died.
_HURRIED_CALL_EVERY_S = 0.05
# A worker that holds up nobody may be silent for this much longer than `scaling.hang_timeout_s`.
_UNHURRIED_SILENCE_S = 60.0
# A longer gap between two polls means that the driver itself was stopped, and says nothing about the workers.
_DRIVER_PAUSE_S = 3.0


@dataclass
class _Link:
    """The driver's line to one worker. At most one call is under way."""

    worker: WorkerStarted
    actor: Any
    call: Any = None
    sent_orders: Orders | None = None
    has_news: bool = False
    called_at: float = 0.0
    answered_at: float = field(default_factory=time.monotonic)


class Coordinator:
    def __init__(
        self,
        *,
        fit: TrainerFit,
        roster: Roster,
        control: ControlChannel,
        nodes: WorkerNodes,
        failures: FailureLog,
        monitor: Any,
        hang_timeout_s: float,
    ) -> None:
        self.replacements = Replacements(fit, nodes, control.actor)
        # This is set if the workers could not regroup. One of them then saves, and all restart from that.
        self.needs_restart = False
        # This has the node of each slot's latest worker, even if that worker has been lost.
        self.nodes_by_slot: dict[int, str] = {}
        self._fit = fit
        self._roster = roster
        self._control = control
        self._nodes = nodes
        self._failures = failures
        self._monitor = monitor
        self._hang_timeout_s = hang_timeout_s
        self._links: dict[str, _Link] = {}
        self._preempted_nodes: set[str] = set()
        self._failed_generation = 0
        self._polled_at = time.monotonic()

    @property
    def has_workers(self) -> bool:
        return bool(self._links)

    def poll(self, timeout_s: float) -> None:
        """Waits up to `timeout_s` for news, and acts on it."""
        is_hurried = self._roster.is_held_up and not self._roster.is_short_of_workers
        call_every_s = _HURRIED_CALL_EVERY_S if is_hurried else _CALL_EVERY_S
        self._call_workers(call_every_s)
        calls = [link.call for link in self._links.values() if link.call is not None]
        ray.wait([self._control.pending_call, *calls], timeout=min(timeout_s, call_every_s))

        for event in self._control.take_events():
            self._apply(event)
        self._receive_statuses()
        self._drop_silent_workers()
        self._heed_preemption_notices()
        self._failures.poll()
        self._advance()
        self._call_workers(call_every_s)

    def dismiss_workers(self) -> None:
        """Lets the workers return. One that has not begun to listen is killed."""
        self._roster.is_over = True
        for worker_id, link in self._links.items():
            if self._roster.status_of(worker_id).phase in ("waiting", "finished"):
                link.actor.__ray_call__.remote(exchange, self._roster.orders())
            else:
                ray.kill(link.actor)

    def _apply(self, event: Event) -> None:
        match event:
            case ControllerStarted() if event.fit_id == self._fit.id:
                self._fit.controller = cloudpickle.loads(event.pickled_handle)
            case WorkerStarted() if event.fit_id == self._fit.id:
                self._fit.placement_group_id = event.placement_group_id
                self._links[event.worker_id] = _Link(event, cloudpickle.loads(event.pickled_handle))
                self._roster.add(event.worker_id, event.slot)
                self.nodes_by_slot[event.slot] = event.node_id
                self._nodes.watch(event.node_id)
                self.replacements.record_start(event)
            case WorkerFailed() if event.worker_id in self._links:
                self._lose(event.worker_id, event.detail)
            case ReplacementFailed() if event.fit_id == self._fit.id:
                if self.replacements.record_failed_start(event.slot):
                    detail = f"its replacement did not start: {event.detail}"
                    self._failures.record(Loss(rank=event.slot, detail=detail, step=self._roster.step, key=object()))
            case StatusChanged() if event.worker_id in self._links:
                self._links[event.worker_id].has_news = True

    def _call_workers(self, call_every_s: float) -> None:
        orders = self._roster.orders()
        now = time.monotonic()
        for link in self._links.values():
            is_due = link.has_news or link.sent_orders != orders or now - link.called_at >= call_every_s
            if link.call is None and is_due:
                link.call = link.actor.__ray_call__.remote(exchange, orders)
                link.sent_orders = orders
                link.has_news = False
                link.called_at = now

    def _receive_statuses(self) -> None:
        links = {link.call: link for link in self._links.values() if link.call is not None}
        ready_calls, _ = ray.wait(list(links), num_returns=len(links), timeout=0) if links else ([], [])
        for call in ready_calls:
            link = links[call]
            link.call = None
            worker_id = link.worker.worker_id
            try:
                status = ray.get(call)
            except OutOfMemoryError:
                self._lose(worker_id, "Ray ended it, because its node ran out of memory", has_died=True)
            except ActorDiedError:
                self._lose(worker_id, "its process or its node died", has_died=True)
            except RayError:
                # The worker cannot be reached for now. It counts as silent until a later call is answered.
                continue
            else:
                link.answered_at = time.monotonic()
                self._record_status(worker_id, status)

    def _record_status(self, worker_id: str, status: WorkerStatus) -> None:
        is_newcomer = self._roster.rank_of(worker_id) is None
        if status.phase == "finished" and is_newcomer and self._roster.holds_state:
            # A replacement that cannot start must not end a run that others are training.
            if status.result.exception_type is JobError:
                self.replacements.record_refusal(self._links[worker_id].worker)
                self._lose(worker_id, " ".join(status.result.text.split()), is_refusal=True)
            else:
                self._lose(worker_id, last_error_line(status.result.text))
        else:
            self._roster.update(worker_id, status)

    def _drop_silent_workers(self) -> None:
        now = time.monotonic()
        was_driver_paused = now - self._polled_at > _DRIVER_PAUSE_S
        self._polled_at = now
        lost_nodes = self._nodes.lost()
        is_held_up = self._roster.is_held_up
        for worker_id, link in list(self._links.items()):
            if was_driver_paused:
                link.answered_at = now
            holds_others_up = is_held_up and self._roster.rank_of(worker_id) is not None
            max_silence_s = _CALL_EVERY_S + self._hang_timeout_s + (0 if holds_others_up else _UNHURRIED_SILENCE_S)
            if link.worker.node_id in lost_nodes:
                self._lose(worker_id, lost_nodes[link.worker.node_id])
            elif now - link.answered_at > max_silence_s:
                self._lose(worker_id, f"no progress for {self._hang_timeout_s:g} s: its process does not answer")

    def _heed_preemption_notices(self) -> None:
        node_ids = {link.worker.node_id for link in self._links.values()}
        new_nodes = (self._nodes.preempted() & node_ids) - self._preempted_nodes
        if new_nodes:
            self._preempted_nodes |= new_nodes
            self._roster.save_requests += 1
            workers = [link.worker for link in self._links.values() if link.worker.node_id in new_nodes]
            self._monitor.record_preemption.remote(sorted(self._rank_or_slot(worker) for worker in workers))

    def _advance(self) -> None:
        """Takes the run to its next generation, if that is due."""
        roster = self._roster
        if roster.is_training:
            self._failures.record_training(roster.step)
        error = roster.group_failure()
        if error is not None and self._failed_generation != roster.last_number:
            self._failed_generation = roster.last_number
            detail = f"they lost touch with each other: {last_error_line(error)}"
            self._failures.record(Loss(rank=None, detail=detail, step=roster.step, key=roster.last_number))
            self.needs_restart |= not roster.has_trained
        roster.stop |= self.needs_restart or self._failures.is_over_limit

        if roster.has_come_to_rest:
            self._failures.record_regrouping(roster.step)
        if roster.can_form_generation() and self._failures.lets_workers_go_on():
            has_newcomer = any(roster.rank_of(worker_id) is None for worker_id in self._links)
            roster.form_generation(self._failures.crash_findings(is_in_a_hurry=not has_newcomer))
        if not roster.stop and roster.result is None and not roster.has_lost_shards:
            self.replacements.poll(is_short_of_workers=roster.is_short_of_workers)

    def _lose(self, worker_id: str, detail: str, *, has_died: bool = False, is_refusal: bool = False) -> None:
        link = self._links.pop(worker_id)
        worker = link.worker
        roster = self._roster
        status = roster.status_of(worker_id)
        is_member = roster.rank_of(worker_id) is not None
        # The members that one generation loses count as one failure.
        key = roster.last_number if is_member else worker_id
        can_read = has_died and status.breadcrumb and worker.node_id not in self._nodes.lost()
        loss = Loss(
            rank=self._rank_or_slot(worker),
            detail=detail,
            step=roster.step,
            key=None if worker.node_id in self._preempted_nodes else key,
            breadcrumb=(worker.node_id, status.breadcrumb) if can_read else None,
            is_consequence=self._fit.has_controller_died,
            is_refusal=is_refusal,
        )
        roster.remove(worker_id)
        # A worker that has finished its work is no loss.
        if status.phase != "finished":
            self._failures.record(replace(loss, has_survivors=is_member and roster.holds_state))
        ray.kill(link.actor)
        self.replacements.record_loss(worker)

    def _rank_or_slot(self, worker: WorkerStarted) -> int:
        rank = self._roster.rank_of(worker.worker_id)
        return worker.slot if rank is None else rank
