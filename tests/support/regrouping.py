"""A run of the engine whose workers are killed at chosen collectives, with a small coordinator in place of Ray."""

import os
import pickle
import queue
import signal
import threading
import time
import traceback
from collections import defaultdict
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

import cloudpickle
import torch

from raytrain_app.config.schema import TaskSettings
from raytrain_app.engine import regroup
from raytrain_app.engine.loop import RegroupRequested, Trainer
from raytrain_app.engine.parallel.gradients import GradientReducer
from raytrain_app.engine.parallel.group import Group, PeerLost, lost_peer_errors
from raytrain_app.engine.parallel.process_group import ProcessGroup, group_of_one, serve_store
from raytrain_app.engine.trainer_io import Signals, TrainerIO
from raytrain_app.telemetry.publisher import Publisher
from raytrain_app.telemetry.stats import MetricSchema
from raytrain_app.utils.storage import Location
from tests.support import toys
from tests.support.ranks import FORK

COLLECTIVES = {
    ProcessGroup: ("open",),
    Group: ("all_reduce", "all_gather_object", "broadcast", "send", "receive"),
    GradientReducer: ("attach", "finalize_backward"),
}


class Kill(NamedTuple):
    """Ends the worker in `slot` just before or after one of its collectives."""

    # This is ("step", N) for step N and the work that follows it, or ("join", N) for the start of generation N.
    stage: tuple[str, int]
    index: int
    slot: int
    is_after: bool = False
    # The worker in this slot does not get the collective's result, as if the victim's last message had been cut off.
    laggard: int | None = None
    signal: int = signal.SIGKILL


@dataclass
class Scenario:
    """`batches` and `validation` are global batches, and `sections` are the keys of `toys.make_job`."""

    batches: list
    validation: list = field(default_factory=list)
    sections: dict = field(default_factory=dict)
    model_args: dict = field(default_factory=dict)
    task_class: type = toys.ToyTask
    workers: int = 3
    # The survivors take this many steps before a replacement joins. With 0 they wait for it.
    steps_alone: int = 0
    # The workers regroup after each step, although none was lost.
    always_regroups: bool = False
    backend: str = "gloo"
    # Each worker calls this with its trainer whenever it has left a group, and the outcome keeps the results.
    inspect: object = None


@dataclass
class Outcome:
    folder: Path
    # These three are by slot. The last lists the names of the collectives of each stage.
    states: dict = field(default_factory=dict)
    inspections: dict = field(default_factory=lambda: defaultdict(list))
    collectives: dict = field(default_factory=dict)
    kills: list = field(default_factory=list)
    world_sizes: list = field(default_factory=list)
    # For each generation, this is the furthest step that any of its members had completed, and the steps that it took.
    steps_held: list = field(default_factory=list)
    steps_taken: dict = field(default_factory=lambda: defaultdict(set))
    # These are the seconds from each kill to the end of the next step.
    recovery_seconds: list = field(default_factory=list)


class _Generation(NamedTuple):
    number: int
    slots: list[int]
    kills: list[Kill]
    regroup_after: float


def run_with_kills(scenario, folder, kills=(), deadline=120):
    """Trains in `folder`, replaces each worker that is killed, and publishes the metrics as the monitor would."""
    folder.mkdir()
    coordinator = _Coordinator(scenario, folder, kills)
    try:
        return coordinator.run(time.monotonic() + deadline)
    finally:
        for process in coordinator.processes.values():
            process.kill()


class _Coordinator:
    def __init__(self, scenario, folder, kills):
        self.processes = {}
        self._scenario = scenario
        self._folder = folder
        self._kills = list(kills)
        self._store, self._address = serve_store("127.0.0.1")
        schema = MetricSchema(
            embodiments=toys.SPEC.embodiments,
            terms=scenario.task_class.terms,
            batch_size=len(scenario.batches[0]),
            training_rows=sum(map(len, scenario.batches)),
            validation_rows=sum(map(len, scenario.validation)),
        )
        self._publisher = Publisher(folder, schema, lambda row: None)
        self._outcome = Outcome(folder)
        self._pipes = {}
        self._waiting = set()
        self._members = []
        self._last_steps = {}
        # Like the monitor's client, a worker takes a moment to deliver its metrics. It dies with the last of them.
        self._undelivered = {}
        # A replacement may join once the run has completed this step.
        self._joins_after = {}
        self._killed_at = None

    def run(self, end):
        for slot in range(self._scenario.workers):
            self._start_worker(slot, builds_alone=False)
        while not self._outcome.states or any(self._is_at_work(slot) for slot in self._members):
            ready = wait(list(self._pipes.values()), max(0, end - time.monotonic()))
            assert ready, f"the run hangs after {self._outcome.kills}, with {self._waiting} waiting"
            for slot in [slot for slot, pipe in self._pipes.items() if pipe in ready]:
                kind, *arguments = pickle.loads(self._pipes[slot].recv_bytes())
                getattr(self, f"_on_{kind}")(slot, *arguments)
            self._form_generation_if_ready()
        for slot in list(self._undelivered):
            self._deliver(slot)
        self._publisher.close()
        return self._outcome

    def _is_at_work(self, slot):
        return slot not in self._waiting and slot not in self._outcome.states

    def _start_worker(self, slot, *, builds_alone):
        self._pipes[slot], workers_end = FORK.Pipe()
        settings = cloudpickle.dumps((self._scenario, self._folder, self._address, slot, builds_alone))
        self.processes[slot] = FORK.Process(target=_main, args=(settings, workers_end, dict(os.environ)), daemon=True)
        self.processes[slot].start()

    def _form_generation_if_ready(self):
        if self._outcome.states or any(self._is_at_work(slot) for slot in self._members):
            return
        step = max(self._last_steps.values(), default=0)
        slots = [slot for slot in sorted(self._pipes) if self._joins_after.get(slot, 0) <= step] or sorted(self._pipes)
        if not self._waiting.issuperset(slots):
            return
        self._joins_after = {slot: after for slot, after in self._joins_after.items() if slot not in slots}
        regroup_after = 0 if self._scenario.always_regroups else min(self._joins_after.values(), default=float("inf"))
        self._members = slots
        self._waiting -= set(slots)
        self._outcome.world_sizes.append(len(slots))
        self._outcome.steps_held.append(step)
        for slot in slots:
            self._pipes[slot].send(_Generation(len(self._outcome.world_sizes), slots, self._kills, regroup_after))

    def _deliver(self, slot):
        if slot in self._undelivered:
            attempt, metrics = self._undelivered.pop(slot)
            self._publisher.record_metrics(attempt, [metrics])
            self._publisher.publish()

    def _on_waiting(self, slot, inspection):
        self._waiting.add(slot)
        self._deliver(slot)
        self._outcome.inspections[slot].append(inspection)

    def _on_metrics(self, slot, attempt, metrics):
        self._deliver(slot)
        self._undelivered[slot] = (attempt, metrics)

    def _on_step(self, slot, generation, step, now):
        self._last_steps[slot] = step
        self._outcome.steps_taken[generation].add(step)
        if self._killed_at is not None and generation > self._killed_at[0]:
            self._outcome.recovery_seconds.append(now - self._killed_at[1])
            self._killed_at = None

    def _on_joined(self, slot, step):
        self._last_steps[slot] = step

    def _on_dying(self, slot, kill, now):
        generation = len(self._outcome.world_sizes)
        self._kills.remove(kill)
        self._outcome.kills.append(kill)
        self._killed_at = (generation, now)
        self._undelivered.pop(slot, None)
        self._members.remove(slot)
        self._joins_after[slot] = self._last_steps.pop(slot, 0) + self._scenario.steps_alone
        if not self._scenario.steps_alone:
            del self._joins_after[slot]
        for member in self._members:
            self._pipes[member].send(generation)
        # A stopped process is kept to the end, so that its connections stay open and silent.
        self.processes[kill] = self.processes[slot]
        self._start_worker(slot, builds_alone=True)

    def _on_finished(self, slot, state, collectives):
        self._outcome.states[slot] = state
        self._outcome.collectives[slot] = collectives

    def _on_raised(self, slot, text):
        raise AssertionError(f"slot {slot} raised after {self._outcome.kills}:\n{text}")


def _main(settings, pipe, environment):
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
            with group_of_one():
                self._build_trainer()
                regroup.leave(self._trainer)
        for owner, names in COLLECTIVES.items():
            for name in names:
                setattr(owner, name, self._with_kills(getattr(owner, name)))
        while True:
            inspect = self._scenario.inspect
            self.tell("waiting", inspect(self._trainer) if inspect and self._trainer else None)
            self._generation = self._generations.get()
            try:
                assert self._train()
                break
            except RegroupRequested:
                is_broken = False
            except PeerLost:
                is_broken = True
            if self._trainer is not None and self._trainer.attempt is not None:
                self.tell("joined", self._trainer.state.step)
            if is_broken:
                self._process_group.interrupt()
            if self._trainer is not None:
                regroup.leave(self._trainer)
            self._process_group.close()
        state = {name: part.state_dict() for name, part in self._trainer.parts.items()}
        self.tell("finished", state, self._collectives)

    def _listen(self):
        """Takes the coordinator's messages. A number says that this generation is broken."""
        while True:
            if not self._pipe.poll(0.05 if self._is_broken() else None):
                pass
            elif isinstance(message := self._pipe.recv(), _Generation):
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
        self._begin_stage("join", generation.number)
        with lost_peer_errors():
            process_group.open()
        if self._trainer is None and generation.number == 1:
            self._build_trainer()
            self._trainer.generation = generation.number
            self._trainer.start()
        else:
            regroup.join(self._trainer, generation.number)
        return self._trainer.run()

    def _build_trainer(self):
        scenario = self._scenario
        device = torch.device("cpu")
        if scenario.backend == "nccl":
            device = torch.device("cuda", self._slot)
            torch.cuda.set_device(device)
        io = TrainerIO(
            batches=lambda steps_taken: self._deal(scenario.batches[steps_taken:]),
            validation=(lambda: self._deal(scenario.validation)) if scenario.validation else None,
            send_metrics=lambda metrics: self.tell("metrics", self._trainer.attempt, metrics),
            folder=Location.of(self._folder),
            poll_signals=self._poll_signals,
        )
        task = scenario.task_class(TaskSettings(use="toy", model_args=scenario.model_args), toys.SPEC)
        train = {"steps": len(scenario.batches)} | scenario.sections.get("train", {})
        config = toys.make_job(**scenario.sections | {"train": train})
        self._trainer = Trainer(task, config, device, io, starts=False)
        record_step = self._trainer.meter.record_step

        def report_step(step, *arguments, **keywords):
            record_step(step, *arguments, **keywords)
            self.tell("step", self._generation.number, step, time.monotonic())

        self._trainer.meter.record_step = report_step

    def _deal(self, batches):
        group = self._trainer.group
        return [toys.deal(batch, group.rank, group.world_size) for batch in batches]

    def _poll_signals(self):
        step = self._trainer.state.step + 1
        self._begin_stage("step", step)
        return Signals(save=False, stop=False, regroup=step >= self._generation.regroup_after)

    def _begin_stage(self, *stage):
        self._stage = stage
        self._collectives[stage] = []

    def _with_kills(self, collective):
        def run(*arguments, **keywords):
            if self._is_in_collective:
                return collective(*arguments, **keywords)
            names = self._collectives[self._stage]
            kills = [kill for kill in self._generation.kills if (kill.stage, kill.index) == (self._stage, len(names))]
            names.append(collective.__name__)
            self._die_of([kill for kill in kills if not kill.is_after])
            self._is_in_collective = True
            try:
                result = collective(*arguments, **keywords)
            finally:
                self._is_in_collective = False
            self._die_of(kills)
            if any(kill.laggard == self._slot and kill.slot in self._generation.slots for kill in kills):
                # The others get a moment to finish the collective, before this worker closes its connections.
                time.sleep(0.05)
                raise PeerLost("the last message was cut off")
            return result

        return run

    def _die_of(self, kills):
        for kill in kills:
            if kill.slot == self._slot:
                self.tell("dying", kill, time.monotonic())
                os.kill(os.getpid(), kill.signal)
