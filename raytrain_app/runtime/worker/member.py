"""Takes one worker's trainer from generation to generation, as the driver's orders say. It uses no Ray."""

import logging
import os
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from raytrain_app.engine import regroup
from raytrain_app.engine.loop import RegroupRequested, Trainer
from raytrain_app.engine.parallel.group import PeerLost, lost_peer_errors
from raytrain_app.engine.parallel.process_group import ProcessGroup, StoreAddress, group_of_one
from raytrain_app.engine.trainer_io import Signals
from raytrain_app.runtime.control import Generation, Orders
from raytrain_app.runtime.worker.mailbox import Mailbox
from raytrain_app.runtime.worker.watchdog import Watchdog

logger = logging.getLogger(__name__)
_INTERRUPT_EVERY_S = 0.25
# The last worker to hold the state saves it before it goes on. It waits this long for the write, or longer if it is
# about to run rows that are suspected of ending the process.
_LONE_SAVE_WAIT_S = 0.3
_LONE_SAVE_WAIT_FOR_SUSPECTS_S = 60.0


class Member:
    """`build_trainer` builds one in the current process group. `notify` tells the driver of a new status."""

    def __init__(
        self,
        worker_id: str,
        mailbox: Mailbox,
        *,
        backend: str,
        watchdog: Watchdog,
        build_trainer: Callable[[], Trainer],
        notify: Callable[[], None],
    ) -> None:
        self.trainer: Trainer | None = None
        self._id = worker_id
        self._mailbox = mailbox
        self._backend = backend
        self._watchdog = watchdog
        self._build_trainer = build_trainer
        self._notify = notify
        # This is the process group that the training thread is in, together with its generation's number.
        self._current: tuple[int, ProcessGroup] | None = None
        self._seen_save_requests = 0
        # This is set from the start of a step until the next. The trainer's own count includes the step under way.
        self._completed_step: int | None = None
        self._saved_position: regroup.Position | None = None
        mailbox.live_fields = self._live_fields
        threading.Thread(target=self._interrupt_broken_groups, name="interrupter", daemon=True).start()

    def run(self) -> bool | None:
        """Returns what `Trainer.run` returned in the end, or None if the fit ended without this worker."""
        error = ""
        while True:
            self.set_status(phase="waiting", has_trainer=self.trainer is not None, error=error)
            with self._watchdog.paused():
                orders = self._mailbox.wait_for(self._concern_me)
            generation = self._new_generation(orders)
            if orders.is_over:
                return None
            if generation is not None and orders.is_broken:
                self.set_status(generation=generation.number)
            elif generation is not None:
                try:
                    return self._train_in(generation, has_lost_peers=bool(error))
                except RegroupRequested:
                    error = ""
                except PeerLost as lost:
                    error = str(lost) or "a collective failed"
                    logger.warning("Leaving generation %d: %s", generation.number, error)
                # This comes after the `except` block, whose traceback would keep the process group alive.
                if generation.is_sharded:
                    self._abandon()
                else:
                    self._leave(is_broken=bool(error))
            elif self.trainer is None:
                self._build_alone()
            elif orders.stop:
                self._save_alone(self.trainer)
                self.trainer.wait_for_checkpoint()
                return False
            else:
                self._save_alone(self.trainer)

    def poll_signals(self) -> Signals:
        """The trainer calls this before each step."""
        self._watchdog.begin_step()
        assert self.trainer is not None
        self._completed_step = self.trainer.state.step
        orders = self._mailbox.orders
        should_save = orders.save_requests > self._seen_save_requests
        self._seen_save_requests = orders.save_requests
        return Signals(save=should_save, stop=orders.stop, regroup=orders.regroup)

    def set_status(self, **changes: Any) -> None:
        self._mailbox.status = replace(self._mailbox.status, **changes)
        self._notify()

    def _concern_me(self, orders: Orders) -> bool:
        if orders.is_over or self._new_generation(orders) is not None:
            return True
        if orders.generation is not None and orders.generation.is_sharded:
            # One worker can neither build a sharded trainer nor save it.
            return False
        if self.trainer is None:
            # Once there has been a generation, a worker must have its trainer ready, so that no survivor waits for it.
            return orders.generation is not None
        return orders.saver == self._id and (orders.stop or self._saved_position != regroup.position_of(self.trainer))

    def _new_generation(self, orders: Orders) -> Generation | None:
        generation = orders.generation
        if generation is None or generation.number <= self._mailbox.status.generation:
            return None
        return generation if self._id in generation.members else None

    def _build_alone(self) -> None:
        self.set_status(phase="starting")
        self._watchdog.allow_start_up()
        with group_of_one():
            self.trainer = self._build_trainer()
            regroup.leave(self.trainer)

    def _train_in(self, generation: Generation, *, has_lost_peers: bool) -> bool:
        self.set_status(phase="joining", generation=generation.number, error="")
        self._watchdog.allow_start_up()
        rank = generation.members.index(self._id)
        world_size = len(generation.members)
        if self.trainer is not None and world_size == 1 and has_lost_peers:
            # Whatever killed its peer may be in the step that this worker is about to take again.
            self._save_alone(self.trainer)
            has_suspects = bool(generation.crashes.suspects)
            self.trainer.wait_for_checkpoint(_LONE_SAVE_WAIT_FOR_SUSPECTS_S if has_suspects else _LONE_SAVE_WAIT_S)

        os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size))
        process_group = ProcessGroup(
            backend=self._backend,
            store=StoreAddress(*generation.store),
            name=f"generation-{generation.number}",
            rank=rank,
            world_size=world_size,
        )
        self._current = (generation.number, process_group)
        with lost_peer_errors():
            process_group.open()

        trainer = self.trainer
        if trainer is None:
            trainer = self._build_trainer()
            trainer.generation = generation.number
            trainer.io.crashes = generation.crashes
            self.trainer = trainer
            trainer.start()
        else:
            trainer.io.crashes = generation.crashes
            regroup.join(trainer, generation.number)
        self.set_status(phase="training", has_trainer=True)
        return trainer.run()

    def _leave(self, *, is_broken: bool) -> None:
        assert self._current is not None
        _, process_group = self._current
        self._current = None
        self._completed_step = None
        self._watchdog.allow_start_up()
        if is_broken:
            # This frees any peer that is waiting for this worker.
            process_group.interrupt()
        if self.trainer is not None:
            regroup.leave(self.trainer)
        process_group.close()
        if is_broken and self._backend == "nccl":
            # If the abort has left the device unusable, this raises or hangs, and the worker is replaced.
            torch.cuda.synchronize()

    def _abandon(self) -> None:
        """Frees any peer that is waiting for this worker. The process ends with the fit, so nothing is put in order."""
        assert self._current is not None
        _, process_group = self._current
        self._completed_step = None
        process_group.interrupt()

    def _save_alone(self, trainer: Trainer) -> None:
        position = regroup.position_of(trainer)
        if position is not None and position != self._saved_position:
            self._watchdog.allow_start_up()
            self._saved_position = position
            trainer.save_checkpoint(wait=False)

    def _live_fields(self) -> dict[str, Any]:
        trainer = self.trainer
        if trainer is None or trainer.attempt is None:
            return {"is_stalled": self._watchdog.is_stalled}
        completed_step = self._completed_step
        position = regroup.position_of(trainer) if completed_step is None else (completed_step, 0)
        return {
            "is_stalled": self._watchdog.is_stalled,
            "position": position and tuple(position),
            "attempt_id": trainer.attempt.id,
        }

    def _interrupt_broken_groups(self) -> None:
        """Frees the training thread if it waits for a peer that will never answer."""
        while not self._mailbox.wait_for(lambda orders: orders.is_broken or orders.is_over).is_over:
            orders = self._mailbox.orders
            current = self._current
            if current is not None and orders.is_broken and orders.generation is not None:
                number, process_group = current
                if number == orders.generation.number:
                    self._watchdog.stop_excusing_waits()
                    process_group.interrupt()
            time.sleep(_INTERRUPT_EVERY_S)
