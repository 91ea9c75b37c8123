"""The control channel: how the driver learns what happens to the workers, and how it asks them to stop.

It is separate from the monitor, which writes files and talks to wandb and can therefore be slow or stuck. A stuck
monitor delays a checkpoint, which waits for its metrics to be stored, but it hides no failure and no stop request.

Workers and Ray Train's controller cannot call the driver, so they post events to a `ControlActor`, and the driver's
`ControlChannel` collects them. The driver keeps the resulting `WorkerGroupState`. The actor keeps nothing that lasts,
so Ray can replace it at any time. Both sides wait on a pending call, so a healthy run sends no control messages.
"""

import asyncio
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError

from raytrain_app.runtime.cluster.nodes import this_node

_NEXT_EVENTS_TIMEOUT_S = 0.05


@dataclass(frozen=True)
class ControllerStarted:
    """Ray Train has started the controller of a `fit`. The driver needs its handle to cancel that fit."""

    fit_id: str
    # The handle travels pickled, because unpickling it would make the control actor import all of Ray Train.
    pickled_handle: bytes


@dataclass(frozen=True)
class WorkersStarted:
    """All workers have built the trainer and are about to take their first step."""

    attempt_id: str


@dataclass(frozen=True)
class PreemptionNotice:
    """The nodes of these ranks are about to be taken away."""

    ranks: list[int]


@dataclass(frozen=True)
class WorkersFailed:
    """A worker died, hung or raised, so the attempt is over. `rank` is None if no one rank is known to be at fault."""

    rank: int | None
    detail: str


@dataclass(frozen=True)
class FatalError:
    """A worker met an error that a restart would meet again, and could not share it with the other ranks."""

    message: str


Event = ControllerStarted | WorkersStarted | PreemptionNotice | WorkersFailed | FatalError


class WorkerGroupState:
    """What the driver knows about the workers, from the events so far. An attempt is one start of all workers."""

    def __init__(self) -> None:
        # The newest attempt. It is empty until the first one has started.
        self.attempt_id = ""
        # Whether the workers have failed since that attempt started.
        self.has_failed = False
        # The failures that count toward `scaling.max_failures`.
        self.failure_count = 0
        self.fatal_error: str | None = None
        self.controller: ControllerStarted | None = None
        self._was_preempted = False
        self._seen_attempt_ids: set[str] = set()

    def apply(self, event: Event) -> None:
        match event:
            case ControllerStarted():
                self.controller = event
            # Rank 0 announces its attempt again to an actor that has been replaced.
            case WorkersStarted(attempt_id) if attempt_id not in self._seen_attempt_ids:
                self._seen_attempt_ids.add(attempt_id)
                self.attempt_id = attempt_id
                self.has_failed = False
                self._was_preempted = False
            case PreemptionNotice():
                self._was_preempted = True
            # The watchdog, Ray Train and the driver may all notice the same failure. It counts once.
            case WorkersFailed() if not self.has_failed:
                self.has_failed = True
                if not self._was_preempted:
                    self.failure_count += 1
            case FatalError(message) if self.fatal_error is None:
                self.fatal_error = message


class ControlActor:
    """Passes events to the driver, and the driver's stop request to rank 0."""

    def __init__(self, monitor: Any) -> None:
        self._monitor = monitor
        self._events: list[Event] = []
        self._stopping_attempt_id = ""
        self._newest_attempt_id = ""
        self._changed = asyncio.Condition()

    async def post(self, event: Event) -> None:
        # The monitor hears of these directly, so that it records a failure before the next attempt's metrics
        # arrive, even if the driver is held up. The actor never waits for the monitor's answer.
        if isinstance(event, WorkersFailed):
            self._monitor.record_worker_failure.remote(event.rank, event.detail)
        elif isinstance(event, PreemptionNotice):
            self._monitor.record_preemption.remote(event.ranks)
        async with self._changed:
            if isinstance(event, WorkersStarted):
                self._newest_attempt_id = event.attempt_id
            self._events.append(event)
            self._changed.notify_all()

    async def wait_for_events(self) -> list[Event]:
        """Returns the events since the last call, as soon as there is one. Only the driver calls this."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._events)
            events = self._events
            self._events = []
        return events

    async def request_stop(self, attempt_id: str) -> None:
        """The request names an attempt, so that a request to stop for a resize cannot stop the next attempt too."""
        async with self._changed:
            self._stopping_attempt_id = attempt_id
            self._changed.notify_all()

    async def run_attempt(self, attempt_id: str) -> bool:
        """Announces an attempt, and returns True once it should stop. It returns False if a newer attempt starts."""
        await self.post(WorkersStarted(attempt_id))
        async with self._changed:
            await self._changed.wait_for(
                lambda: self._stopping_attempt_id == attempt_id or self._newest_attempt_id != attempt_id
            )
            return self._stopping_attempt_id == attempt_id


class ControlChannel:
    """The driver's end of the channel. It starts the actor on the driver's node."""

    def __init__(self, monitor: Any) -> None:
        # When Ray replaces the actor, it sends the pending calls again.
        actor_class = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1, label_selector=this_node())
        self.actor = actor_class(ControlActor).remote(monitor)
        self.workers = WorkerGroupState()
        self._monitor = monitor
        self._pending_events = self.actor.wait_for_events.remote()

    def poll(self, timeout_s: float = 0.0) -> None:
        """Applies the events that have arrived to `workers`. It waits up to `timeout_s` if there is none yet."""
        while self._has_events(timeout_s):
            try:
                events = ray.get(self._pending_events)
            except RayError:
                events = []
            self._pending_events = self.actor.wait_for_events.remote()
            if not events:
                return
            for event in events:
                self.workers.apply(event)
            # The call returned with the first event, so later ones may be waiting in the actor.
            timeout_s = _NEXT_EVENTS_TIMEOUT_S

    def request_stop(self) -> None:
        """Asks the running attempt to save and stop. Repeat the call until it has, in case the actor is replaced."""
        self.actor.request_stop.remote(self.workers.attempt_id)

    def record_failure(self, detail: str) -> None:
        """Records a failure that the driver has noticed by itself."""
        self.workers.apply(WorkersFailed(rank=None, detail=detail))
        self._monitor.record_worker_failure.remote(None, detail)

    def close(self) -> None:
        # Ray would otherwise warn the user that it is going to retry this call.
        ray.cancel(self._pending_events)
        ray.kill(self.actor)

    def _has_events(self, timeout_s: float) -> bool:
        ready, _ = ray.wait([self._pending_events], timeout=timeout_s)
        return bool(ready)


class StopRequest:
    """Rank 0's end of the channel. Creating it tells the driver that the attempt has started."""

    def __init__(self, control_actor: Any, attempt_id: str) -> None:
        # The answer is only delivered while this reference lives.
        self._call = control_actor.run_attempt.remote(attempt_id)
        self._answer = self._call.future()

    def is_set(self) -> bool:
        """Says whether the driver has asked the run to save and stop. It never waits."""
        if not self._answer.done() or self._answer.exception():
            return False
        return self._answer.result()
