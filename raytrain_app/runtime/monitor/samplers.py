"""The monitor's OFU samplers: one actor on each node that has workers. They belong to it, and die with it."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError

from raytrain_app.config.schema import Ofu
from raytrain_app.core.metrics import Attempt
from raytrain_app.runtime.cluster.nodes import WorkerLocation, on_node
from raytrain_app.telemetry.ofu.aggregator import OfuAggregator
from raytrain_app.telemetry.ofu.sampler import OfuSampler


@dataclass
class _Running:
    uuids: set[str]
    actor: Any
    asked: Any


class Samplers:
    def __init__(self, settings: Ofu, warn_once: Callable[[str, str], None]) -> None:
        self.aggregator = OfuAggregator(settings.max_clock_mhz)
        self._settings, self._complain = settings, warn_once
        self._attempt = ""
        self._places: dict[int, WorkerLocation] = {}
        self._running: dict[tuple[str, str], _Running] = {}  # by node id and name

    def follow(self, attempt: Attempt, place: WorkerLocation) -> None:
        """Once every worker of an attempt has said where it is, the samplers move there."""
        if attempt.id != self._attempt:
            self._attempt, self._places = attempt.id, {}
        if place.rank in self._places:
            return
        self._places[place.rank] = place
        if len(self._places) < attempt.world_size or self._settings.backend == "none":
            return
        wanted: dict[tuple[str, str], set[str]] = defaultdict(set)
        for each in self._places.values():
            if each.gpu or self._settings.backend != "auto":
                wanted[each.node_id, each.node].update(filter(None, [each.gpu]))
        for node in [node for node, running in self._running.items() if wanted.get(node) != running.uuids]:
            ray.kill(self._running.pop(node).actor)
        for node in wanted.keys() - self._running.keys():
            # In a sweep, the default is the trial's placement group, which is on the driver's node.
            where = {"label_selector": on_node(node[0]), "scheduling_strategy": "DEFAULT"}
            kind = ray.remote(num_cpus=0, max_restarts=3, max_task_retries=3, **where)(OfuSampler)
            actor = kind.remote(self._settings, wanted[node])
            self._running[node] = _Running(wanted[node], actor, actor.drain.remote())

    def collect(self) -> None:
        """Takes what has arrived and asks for more, without waiting."""
        asked = {running.asked: node for node, running in self._running.items()}
        for ready in ray.wait(list(asked), num_returns=len(asked), timeout=0)[0] if asked else ():
            node = asked[ready]
            try:
                samples, problem = ray.get(ready)
                self._running[node].asked = self._running[node].actor.drain.remote()
            except RayError:
                samples, problem = [], "its sampler died"
                del self._running[node]
            self.aggregator.add(node[1], samples)
            if problem:
                self._complain(f"ofu {problem}", f"OFU is not being measured on {node[1]} ({problem}).")

    def close(self) -> None:
        while self._running:
            ray.kill(self._running.popitem()[1].actor)
