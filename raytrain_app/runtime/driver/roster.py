"""Who is in the run: decides from the workers' statuses when a generation is over, and who forms the next.

It uses neither Ray nor a clock. `coordinator.py` feeds it, and delivers its orders.
"""

from dataclasses import dataclass, field
from typing import Any

from raytrain_app.core.crashes import CrashFindings
from raytrain_app.runtime.control import Generation, Orders, WorkerStatus


@dataclass
class _Worker:
    slot: int
    status: WorkerStatus = field(default_factory=WorkerStatus)


class Roster:
    """The live workers of one fit. Generations are numbered on from `last_number`, so that none is used twice.

    A sharded fit has only one generation, because no worker could hand the state to the next.
    """

    def __init__(
        self, *, min_workers: int, store: tuple[str, int], last_number: int = 0, is_sharded: bool = False
    ) -> None:
        self.generation: Generation | None = None
        self.last_number = last_number
        # These are set from outside. See `Orders`.
        self.stop = False
        self.is_over = False
        self.save_requests = 0
        # This is true once every member of the generation has begun to train.
        self.has_trained = False
        self._min_workers = min_workers
        self._store = store
        self._is_sharded = is_sharded
        self._workers: dict[str, _Worker] = {}
        self._is_broken = False
        self._has_lost_member = False
        self._results: list[Any] = []

    def add(self, worker_id: str, slot: int) -> None:
        self._workers[worker_id] = _Worker(slot)

    def remove(self, worker_id: str) -> None:
        """Takes out a worker that has died, or is about to be killed."""
        del self._workers[worker_id]
        if self.rank_of(worker_id) is not None:
            self._is_broken = True
            self._has_lost_member = True

    def update(self, worker_id: str, status: WorkerStatus) -> None:
        worker = self._workers[worker_id]
        if status.phase == "finished" and worker.status.phase != "finished":
            self._results.append(status.result)
        worker.status = status

        members = self._members()
        if members and all(member.is_stalled for member in members):
            # No rank is at fault by itself, so the network between them is.
            self._is_broken = True
        has_failed = status.error or not isinstance(status.result, bool | None)
        if has_failed and self.rank_of(worker_id) is not None and status.generation == self.last_number:
            self._is_broken = True
        self.has_trained |= self.is_training

    def status_of(self, worker_id: str) -> WorkerStatus:
        return self._workers[worker_id].status

    def rank_of(self, worker_id: str) -> int | None:
        """Returns None for a worker that is no member of the current generation."""
        members = self.generation.members if self.generation else ()
        return members.index(worker_id) if worker_id in members else None

    @property
    def is_training(self) -> bool:
        members = self._members()
        have_begun = all(member.phase == "training" and member.generation == self.last_number for member in members)
        return bool(members) and have_begun and not self._is_broken

    @property
    def is_held_up(self) -> bool:
        """Whether any member is waiting for another that has not answered."""
        return self._is_broken or any(member.is_stalled or self._has_left(member) for member in self._members())

    @property
    def is_short_of_workers(self) -> bool:
        """Whether training has stopped until more workers are ready."""
        return self.generation is not None and self._have_all_left() and len(self._ready_ids()) < self._min_workers

    @property
    def step(self) -> int:
        """The furthest step that any live worker has reached."""
        return max([status.position[0] for status in self._statuses() if status.position], default=0)

    @property
    def holds_state(self) -> bool:
        return any(status.position is not None for status in self._statuses())

    @property
    def has_come_to_rest(self) -> bool:
        """Whether all members have left their generation with the run's state, so that `step` is exact."""
        return self.holds_state and self._have_all_left()

    @property
    def has_lost_shards(self) -> bool:
        """Whether a sharded generation has broken, so that the run can only restart from its checkpoint."""
        return self._is_sharded and self._is_broken and not self._results

    @property
    def must_restart(self) -> bool:
        """Whether the fit is over without a result. The survivors leave first, so that every loss is known."""
        return self.has_lost_shards and self._have_all_left()

    @property
    def attempt_id(self) -> str:
        return next((member.attempt_id for member in self._members()), "")

    @property
    def result(self) -> Any:
        """What the fit came to, once a worker has finished and no member is still at work. An error comes first."""
        if not self._results or not self._have_all_left():
            return None
        errors = [result for result in self._results if not isinstance(result, bool)]
        return errors[0] if errors else any(self._results)

    def group_failure(self) -> str | None:
        """Returns the error if all members have left a broken generation, and none of them was lost."""
        if not self._is_broken or self._has_lost_member or self._results or not self._have_all_left():
            return None
        errors = [member.error for member in self._members()]
        # A member that left when it was asked to may have closed its connections just before the others.
        return errors[0] if all(errors) else None

    def can_form_generation(self) -> bool:
        if self.stop or self._results or self._has_sharded_generation or not self._have_all_left():
            return False
        ready_ids = self._ready_ids()
        if not self.holds_state and len(ready_ids) < len(self._workers):
            # Nothing is lost by waiting for the workers that are still starting.
            return False
        return len(ready_ids) >= self._min_workers

    def form_generation(self, crashes: CrashFindings) -> None:
        """The ranks follow the slots, so a replacement takes the rank of the worker that it replaces."""
        members = sorted(self._ready_ids(), key=lambda worker_id: self._workers[worker_id].slot)
        self.last_number += 1
        self.generation = Generation(
            self.last_number, tuple(members), self._store, crashes, is_sharded=self._is_sharded
        )
        self._is_broken = False
        self._has_lost_member = False
        self.has_trained = False

    def orders(self) -> Orders:
        has_newcomer = any(self.rank_of(worker_id) is None for worker_id in self._ready_ids())
        # Sharded members take a newcomer in by saving and stopping, after which another fit starts them all.
        should_resize = has_newcomer and self._has_sharded_generation
        return Orders(
            generation=self.generation,
            is_broken=self._is_broken,
            regroup=self.generation is not None and has_newcomer and not should_resize,
            stop=self.stop or should_resize,
            save_requests=self.save_requests,
            saver=self._saver(),
            is_over=self.is_over,
        )

    @property
    def _has_sharded_generation(self) -> bool:
        return self._is_sharded and self.generation is not None

    def _saver(self) -> str:
        """The survivors may have to wait for long, or be stopped. The furthest of them then saves the state."""
        if self._is_sharded:
            return ""
        if self._results or not self._have_all_left() or not (self.stop or self.is_short_of_workers):
            return ""
        positions = {worker_id: worker.status.position for worker_id, worker in self._workers.items()}
        holders = {worker_id: position for worker_id, position in positions.items() if position is not None}
        return max(holders, key=lambda worker_id: holders[worker_id], default="")

    def _statuses(self) -> list[WorkerStatus]:
        return [worker.status for worker in self._workers.values()]

    def _members(self) -> list[WorkerStatus]:
        """Returns the statuses of the generation's live members, in order of rank."""
        member_ids = self.generation.members if self.generation else ()
        return [self._workers[worker_id].status for worker_id in member_ids if worker_id in self._workers]

    def _has_left(self, member: WorkerStatus) -> bool:
        return member.phase in ("starting", "waiting", "finished") and member.generation == self.last_number

    def _have_all_left(self) -> bool:
        return all(self._has_left(member) for member in self._members())

    def _ready_ids(self) -> list[str]:
        """The first generation builds its trainers together. For any later one, a worker must bring its own."""
        needs_trainer = self.generation is not None and not self._is_sharded
        return [
            worker_id
            for worker_id, worker in self._workers.items()
            if worker.status.phase == "waiting" and (worker.status.has_trainer or not needs_trainer)
        ]
