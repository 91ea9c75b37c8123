"""The control channel: how the driver steers the workers, and how it learns what happens to them.

It is separate from the monitor, which writes files and talks to wandb and can therefore be slow or stuck.

The driver calls each worker about once a second, hands it the current `Orders`, and gets its `WorkerStatus` back. Both
are complete every time, so a lost call loses nothing. Workers and Ray Train's controller cannot call the driver, so
they post events to a `ControlActor`, where the driver waits for them. The actor keeps nothing that lasts, and Ray can
replace it at any time.
"""

import asyncio
from dataclasses import dataclass, field
from typing import Any, Literal

import ray
from ray.exceptions import RayError

from raytrain_app.core.crashes import CrashFindings
from raytrain_app.runtime.cluster.nodes import this_node


@dataclass(frozen=True)
class Generation:
    """One process group. Whenever a worker leaves or joins, the driver announces the next."""

    number: int
    # These are the workers' ids, in order of rank.
    members: tuple[str, ...]
    # The members meet at the store that the driver serves at this host and port.
    store: tuple[str, int]
    crashes: CrashFindings = field(default_factory=CrashFindings)
    # Each member holds only a part of the state, so this generation is the last of its fit.
    is_sharded: bool = False


@dataclass(frozen=True)
class Orders:
    """What the driver wants of a fit's workers."""

    generation: Generation | None = None
    # The members must leave the generation at once, because one of them has failed.
    is_broken: bool = False
    # They should leave it after their next step, because a worker is waiting to join.
    regroup: bool = False
    # They should save and stop.
    stop: bool = False
    # Each rise of this count asks for a checkpoint.
    save_requests: int = 0
    # No generation can be formed for now, and the waiting worker with this id should save the state by itself.
    saver: str = ""
    # The fit is over, and every worker should return.
    is_over: bool = False


@dataclass(frozen=True)
class WorkerStatus:
    phase: Literal["starting", "waiting", "joining", "training", "finished"] = "starting"
    # This is the number of the last generation of which the worker knows that it is or was a member.
    generation: int = 0
    has_trainer: bool = False
    # This says how far the worker's state has come, and starts with the step. It is None if it holds no state.
    position: tuple[int, int] | None = None
    attempt_id: str = ""
    # This says why the worker left its last generation. It is empty if it was asked to.
    error: str = ""
    # This is true if the worker has waited for its peers for longer than `scaling.hang_timeout_s`.
    is_stalled: bool = False
    # A finished worker has True if the run reached its last step, False if it saved and stopped, or else a RankError.
    result: Any = None
    # This is the file, on the worker's node, that says which rows its model is running.
    breadcrumb: str = ""


@dataclass(frozen=True)
class ControllerStarted:
    """Ray Train has started the controller of a `fit`."""

    fit_id: str
    # Handles travel pickled, because unpickling one would make the control actor import all of Ray Train.
    pickled_handle: bytes


@dataclass(frozen=True)
class WorkerStarted:
    """Ray Train has started a worker. Its slot is its bundle in the fit's placement group, and its rank to Ray."""

    fit_id: str
    worker_id: str
    slot: int
    bundle_index: int
    node_id: str
    placement_group_id: str
    pickled_handle: bytes


@dataclass(frozen=True)
class WorkerFailed:
    """A worker has hung, or its training function has raised."""

    worker_id: str
    detail: str


@dataclass(frozen=True)
class ReplacementFailed:
    """Ray Train could not start a new worker in this slot."""

    fit_id: str
    slot: int
    detail: str


@dataclass(frozen=True)
class StatusChanged:
    """A worker asks the driver to call it now, and not at its next round."""

    worker_id: str


Event = ControllerStarted | WorkerStarted | WorkerFailed | ReplacementFailed | StatusChanged


class ControlActor:
    """Keeps events until the driver takes them."""

    def __init__(self) -> None:
        self._events: list[Event] = []
        self._changed = asyncio.Condition()

    async def post(self, *events: Event) -> None:
        async with self._changed:
            self._events += events
            self._changed.notify_all()

    async def wait_for_events(self) -> list[Event]:
        """Returns the events since the last call, as soon as there is one."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._events)
            events = self._events
            self._events = []
        return events


class ControlChannel:
    """The driver's end of the channel. It starts the actor on the driver's node."""

    def __init__(self) -> None:
        # When Ray replaces the actor, it sends the pending calls again.
        actor_class = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1, label_selector=this_node())
        self.actor = actor_class(ControlActor).remote()
        # This call is ready as soon as there are events.
        self.pending_call = self.actor.wait_for_events.remote()

    def take_events(self) -> list[Event]:
        """Returns the events that have arrived. It never waits."""
        ready, _ = ray.wait([self.pending_call], timeout=0)
        if not ready:
            return []
        try:
            return ray.get(self.pending_call)
        except RayError:
            return []
        finally:
            self.pending_call = self.actor.wait_for_events.remote()

    def close(self) -> None:
        # Ray would otherwise warn the user that it is going to retry this call.
        ray.cancel(self.pending_call)
        ray.kill(self.actor)
