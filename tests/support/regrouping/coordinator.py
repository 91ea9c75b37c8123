"""Starts the workers, replaces those that are killed, and says who is in each group."""

import os
import pickle
from multiprocessing.connection import wait

import cloudpickle

from raytrain_app.engine.parallel.process_group import serve_store
from raytrain_app.telemetry.publisher import Publisher
from raytrain_app.telemetry.stats import MetricSchema
from tests.support import toys
from tests.support.ranks import FORK
from tests.support.regrouping import worker
from tests.support.regrouping.scenario import JOIN, Generation, Outcome

_MAX_SILENCE_S = 120


def run_with_kills(scenario, folder, kills=()):
    """Trains in `folder`, replaces each worker that is killed, and publishes the metrics as the monitor would.

    Each group meets at most one kill, which is the first of `kills` whose stage is still to come.
    """
    folder.mkdir()
    coordinator = _Coordinator(scenario, folder, kills)
    try:
        return coordinator.run()
    finally:
        for process in coordinator.processes.values():
            process.kill()
            process.join()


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

    def run(self):
        for slot in range(self._scenario.workers):
            self._start_worker(slot, builds_alone=False)
        while not self._outcome.states or any(self._is_at_work(slot) for slot in self._members):
            ready = wait(list(self._pipes.values()), _MAX_SILENCE_S)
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
        self.processes[slot] = FORK.Process(
            target=worker.main, args=(settings, workers_end, dict(os.environ)), daemon=True
        )
        self.processes[slot].start()

    def _form_generation_if_ready(self):
        if self._outcome.states or any(self._is_at_work(slot) for slot in self._members):
            return
        step = max(self._last_steps.values(), default=(0, 0))
        slots = [slot for slot in sorted(self._pipes) if self._joins_after.get(slot, step) <= step]
        slots = slots or sorted(self._pipes)
        if not self._waiting.issuperset(slots):
            return
        self._joins_after = {slot: after for slot, after in self._joins_after.items() if slot not in slots}
        regroup_after = (0, 0) if self._scenario.always_regroups else min(self._joins_after.values(), default=None)
        self._members = slots
        self._waiting -= set(slots)
        self._outcome.world_sizes.append(len(slots))
        self._outcome.steps_held.append(step)
        number = len(self._outcome.world_sizes)
        kill = next((kill for kill in self._kills if kill.stage == JOIN or kill.stage > step), None)
        for slot in slots:
            self._pipes[slot].send(Generation(number, slots, kill, regroup_after))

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

    def _on_step(self, slot, generation, step):
        self._last_steps[slot] = step
        self._outcome.steps_taken[generation].add(step)

    def _on_joined(self, slot, step):
        self._last_steps[slot] = step

    def _on_dying(self, slot, kill):
        generation = len(self._outcome.world_sizes)
        del self._kills[: self._kills.index(kill) + 1]
        self._outcome.kills.append(kill)
        self._undelivered.pop(slot, None)
        self._members.remove(slot)
        rollbacks, step = self._last_steps.pop(slot, (0, 0))
        if self._scenario.steps_alone:
            self._joins_after[slot] = (rollbacks, step + self._scenario.steps_alone)
        for member in self._members:
            self._pipes[member].send(generation)
        # A stopped process is kept to the end, so that its connections stay open and silent.
        self.processes[f"victim of generation {generation}"] = self.processes[slot]
        self._start_worker(slot, builds_alone=True)

    def _on_finished(self, slot, state, collectives):
        self._outcome.states[slot] = state
        self._outcome.collectives[slot] = collectives

    def _on_attempt(self, slot, attempt):
        self._deliver(slot)
        self._publisher.record_metrics(attempt, [])

    def _on_failed(self, slot, message):
        self._outcome.failure = message

    def _on_raised(self, slot, text):
        raise AssertionError(f"slot {slot} raised after {self._outcome.kills}:\n{text}")
