"""Has Ray Train start a new worker in each slot that has lost one, as soon as the slot's bundle is on a live node.

When a node dies, Ray itself moves the bundles that were on it, and asks the autoscaler for room. It moves either all
of them or none.
"""

import time
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError

from raytrain_app.runtime import ray_compat
from raytrain_app.runtime.cluster.capacity import bundle_nodes
from raytrain_app.runtime.cluster.worker_nodes import WorkerNodes
from raytrain_app.runtime.control import WorkerStarted
from raytrain_app.runtime.controller.callbacks import last_error_line
from raytrain_app.runtime.driver.fit import TrainerFit

_LOOK_EVERY_S = 0.5


class Replacements:
    def __init__(self, fit: TrainerFit, nodes: WorkerNodes) -> None:
        # These count the empty slots whose bundles have no node, and those whose bundles are still on a lost one.
        self.unplaced_slots = 0
        self.stranded_slots = 0
        self._fit = fit
        self._nodes = nodes
        # This has the last worker of each empty slot.
        self._vacancies: dict[int, WorkerStarted] = {}
        # This has the controller's call for each slot that it is filling, and the node on which it does so.
        self._calls: dict[int, tuple[Any, str]] = {}
        self._looked_at = 0.0

    @property
    def empty_slots(self) -> int:
        return len(self._vacancies)

    def record_loss(self, worker: WorkerStarted) -> None:
        self._vacancies[worker.slot] = worker

    def record_start(self, worker: WorkerStarted) -> None:
        self._vacancies.pop(worker.slot, None)
        self._calls.pop(worker.slot, None)
        if not self._vacancies:
            self.unplaced_slots = 0
            self.stranded_slots = 0

    def poll(self) -> list[tuple[int, str]]:
        """Starts the replacements that can start. Returns the slot and the error of each that has failed to."""
        if not self._vacancies or self._fit.controller is None or time.monotonic() - self._looked_at < _LOOK_EVERY_S:
            return []
        self._looked_at = time.monotonic()
        errors = self._take_errors()
        node_ids = bundle_nodes(self._fit.placement_group_id)
        self.unplaced_slots = 0
        self.stranded_slots = 0
        for slot, worker in self._vacancies.items():
            node_id = node_ids.get(worker.bundle_index)
            if not node_id:
                self.unplaced_slots += 1
                continue
            self._nodes.watch(node_id)
            if node_id in self._nodes.lost() or node_id in self._nodes.preempted():
                self.stranded_slots += 1
            elif slot not in self._calls and self._nodes.answers(node_id):
                self._calls[slot] = (ray_compat.replace_worker(self._fit.controller, slot), node_id)
        return errors

    def _take_errors(self) -> list[tuple[int, str]]:
        errors = []
        for slot, (call, node_id) in list(self._calls.items()):
            try:
                ready_calls, _ = ray.wait([call], timeout=0)
                ray.get(ready_calls)
            except RayError as error:
                del self._calls[slot]
                # A dead controller and a dead node are failures that have been recorded by themselves.
                is_own_failure = not isinstance(error, RayActorError) and self._nodes.answers(node_id)
                if is_own_failure:
                    errors.append((slot, f"its replacement did not start: {last_error_line(error)}"))
        return errors
