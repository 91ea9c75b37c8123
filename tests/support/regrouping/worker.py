"""One worker, which takes its trainer from group to group and dies where it is told to."""

import os
import pickle
import queue
import threading
import time
import traceback

import torch

from benchmarks.gpus import take_gpu
from raytrain_app.config.schema import TaskSettings
from raytrain_app.engine import regroup
from raytrain_app.engine.loop import RegroupRequested, Trainer
from raytrain_app.engine.parallel.gradients import GradientReducer
from raytrain_app.engine.parallel.group import Group, PeerLost, lost_peer_errors
from raytrain_app.engine.parallel.process_group import ProcessGroup, group_of_one
from raytrain_app.engine.trainer_io import Signals, TrainerIO
from raytrain_app.errors import RunFailed
from raytrain_app.utils.storage import Location
from tests.support import toys
from tests.support.regrouping.scenario import JOIN, Generation

COLLECTIVES = {
    ProcessGroup: ("open",),
    Group: ("all_reduce", "all_gather_object", "broadcast", "send", "receive"),
    GradientReducer: ("attach", "finalize_backward"),
}


def main(settings, pipe, environment):
    os.environ.update(environment)
    torch.set_num_threads(1)
    worker = _Worker(pipe, *pickle.loads(settings))
    try:
        worker.run()
    except Exception:
        worker.tell("raised", traceback.format_exc())
    # A worker that has finished keeps its connections, as Ray's does.
    threading.Event().wait()


class _Worker:
    def __init__(self, pipe, scenario, folder, address, slot, builds_alone):
        self._pipe = pipe
        self._scenario = scenario
        self._folder = folder
        self._address = address
        self._slot = slot
        self._builds_alone = builds_alone
        self._device = take_gpu(slot, scenario.workers) if scenario.backend == "nccl" else torch.device("cpu")
        self._trainer = None
        self._generation = None
        self._process_group = None
        self._generations = queue.SimpleQueue()
        self._broken_generation = 0
        self._stage = None
        self._collectives = {}
        self._is_in_collective = False

    def tell(self, *message):
        self._pipe.send_bytes(pickle.dumps(message))

    def run(self):
        threading.Thread(target=self._listen, daemon=True).start()
        if self._builds_alone:
            self._build_alone()
        for owner, names in COLLECTIVES.items():
            for name in names:
                setattr(owner, name, self._with_kills(getattr(owner, name)))
        while True:
            if self._trainer is None and self._generation is not None:
                self._build_alone()
            inspect = self._scenario.inspect
            self.tell("waiting", inspect(self._trainer) if inspect and self._trainer else None)
            self._generation = self._generations.get()
            try:
                assert self._train()
                break
            except RunFailed as error:
                self.tell("failed", str(error))
                break
            except RegroupRequested:
                is_broken = False
            except PeerLost:
                is_broken = True
            if self._trainer is not None and self._trainer.attempt is not None:
                self.tell("joined", self._progress(self._trainer.state.step))
            self._leave(is_broken)
        state = {name: part.state_dict() for name, part in self._trainer.parts.items()}
        self.tell("finished", state, self._collectives)

    def _progress(self, step):
        return len(self._trainer.attempt.divergences), step

    def _build_alone(self):
        self._stage = None
        with group_of_one():
            self._build_trainer()
            regroup.leave(self._trainer)

    def _leave(self, is_broken):
        self._stage = None
        trainer = self._trainer
        if is_broken:
            self._process_group.interrupt()
        if trainer is not None:
            regroup.leave(trainer)
        self._process_group.close()
        is_saver = is_broken and self._scenario.saves_alone and self._slot == self._generation.slots[-1]
        if is_saver and trainer is not None and trainer.attempt is not None:
            trainer.save_checkpoint(wait=False)

    def _listen(self):
        """Takes the coordinator's messages. A number says that this generation is broken."""
        while True:
            if not self._pipe.poll(0.05 if self._is_broken() else None):
                pass
            elif isinstance(message := self._pipe.recv(), Generation):
                self._generations.put(message)
            else:
                self._broken_generation = message
            process_group = self._process_group
            if self._is_broken():
                process_group.interrupt()

    def _is_broken(self):
        return self._process_group is not None and self._process_group.number == self._broken_generation

    def _train(self):
        generation = self._generation
        process_group = ProcessGroup(
            backend=self._scenario.backend,
            store=self._address,
            name=f"generation-{generation.number}",
            rank=generation.slots.index(self._slot),
            world_size=len(generation.slots),
        )
        process_group.number = generation.number
        self._process_group = process_group
        if self._is_broken():
            process_group.interrupt()
        self._begin_stage(JOIN)
        with lost_peer_errors():
            process_group.open()
        if self._trainer is None:
            self._build_trainer()
            self._trainer.generation = generation.number
            self._trainer.start()
        else:
            regroup.join(self._trainer, generation.number)
        return self._trainer.run()

    def _build_trainer(self):
        scenario = self._scenario
        io = TrainerIO(
            batches=lambda steps_taken: self._deal(scenario.batches[steps_taken:]),
            validation=(lambda: self._deal(scenario.validation)) if scenario.validation else None,
            send_metrics=lambda metrics: self.tell("metrics", self._trainer.attempt, metrics),
            on_attempt=lambda attempt: self.tell("attempt", attempt),
            crashes=scenario.crashes,
            folder=Location.of(self._folder),
            poll_signals=self._poll_signals,
        )
        task = scenario.task_class(TaskSettings(use="toy", model_args=scenario.model_args), toys.SPEC)
        train = {"steps": len(scenario.batches)} | scenario.sections.get("train", {})
        config = toys.make_job(**scenario.sections | {"train": train})
        self._trainer = Trainer(task, config, self._device, io, starts=False)
        record_step = self._trainer.meter.record_step

        def report_step(step, *arguments, **keywords):
            record_step(step, *arguments, **keywords)
            self.tell("step", self._generation.number, self._progress(step))

        self._trainer.meter.record_step = report_step

    def _deal(self, batches):
        group = self._trainer.group
        return [toys.deal(batch, group.rank, group.world_size) for batch in batches]

    def _poll_signals(self):
        step = self._progress(self._trainer.state.step + 1)
        self._begin_stage(step)
        regroup_after = self._generation.regroup_after
        return Signals(save=False, stop=False, regroup=regroup_after is not None and step >= regroup_after)

    def _begin_stage(self, stage):
        self._stage = stage
        self._collectives[stage] = []

    def _with_kills(self, collective):
        def run(*arguments, **keywords):
            if self._is_in_collective or self._stage is None:
                return collective(*arguments, **keywords)
            names = self._collectives[self._stage]
            if collective.__name__ in ("send", "receive") and names[-2:] == [collective.__name__] * 2:
                # A hand-over's first two tensors stand for all the others.
                return collective(*arguments, **keywords)
            kill = self._generation.kill
            is_due = kill is not None and kill.stage == self._stage and kill.index in (len(names), collective.__name__)
            names.append(collective.__name__)
            if is_due and kill.slot == self._slot and not kill.is_after:
                self._die_of(kill)
            self._is_in_collective = True
            try:
                result = collective(*arguments, **keywords)
            finally:
                self._is_in_collective = False
            if is_due and kill.slot == self._slot:
                self._die_of(kill)
            if is_due and kill.laggard == self._slot and kill.slot in self._generation.slots:
                # The others get a moment to finish the collective, before this worker closes its connections.
                time.sleep(0.05)
                raise PeerLost("the last message was cut off")
            return result

        return run

    def _die_of(self, kill):
        self.tell("dying", kill)
        os.kill(os.getpid(), kill.signal)
