"""Keeps one OFU sampler actor on each node that has workers. The monitor owns them, so they die with it."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError

from raytrain_app.config.schema import Ofu
from raytrain_app.core.metrics import Attempt
from raytrain_app.runtime.cluster.nodes import WorkerLocation, on_node
from raytrain_app.telemetry.ofu.aggregator import OfuAggregator
from raytrain_app.telemetry.ofu.sampler import OfuSampler

_MAX_SAMPLER_RESTARTS = 3


class _Node(NamedTuple):
    id: str
    name: str


@dataclass
class _RunningSampler:
    gpu_uuids: set[str]
    actor: Any
    pending_drain: Any  # The reference of the call that will bring the next samples.


class OfuSamplers:
    def __init__(self, settings: Ofu, warn_once: Callable[[str, str], None]) -> None:
        self.aggregator = OfuAggregator(settings.max_clock_mhz)
        self._settings = settings
        self._warn_once = warn_once
        self._generation = 0
        self._locations: dict[int, WorkerLocation] = {}
        self._samplers: dict[_Node, _RunningSampler] = {}

    def register_worker(self, attempt: Attempt, location: WorkerLocation) -> None:
        """Notes where a rank runs. Once every rank of the generation is known, the samplers move to their nodes."""
        if attempt.generation > self._generation:
            self._generation = attempt.generation
            self._locations = {}
        if attempt.generation < self._generation or location.rank in self._locations:
            return
        self._locations[location.rank] = location
        if len(self._locations) == attempt.world_size and self._settings.backend != "none":
            self._move_samplers()

    def collect(self) -> None:
        """Takes the samples that have arrived and asks for more. It never waits."""
        node_of_call = {sampler.pending_drain: node for node, sampler in self._samplers.items()}
        if not node_of_call:
            return
        finished_calls, _ = ray.wait(list(node_of_call), num_returns=len(node_of_call), timeout=0)
        for call in finished_calls:
            self._collect_from(node_of_call[call])

    def close(self) -> None:
        for node in list(self._samplers):
            self._stop_sampler(node)

    def _collect_from(self, node: _Node) -> None:
        sampler = self._samplers[node]
        try:
            samples, problem = ray.get(sampler.pending_drain)
            sampler.pending_drain = sampler.actor.drain.remote()
        except RayError:
            samples = []
            problem = "its sampler died"
            del self._samplers[node]
        self.aggregator.add(node.name, samples)
        if problem:
            self._warn_once(f"ofu {problem}", f"OFU is not being measured on {node.name} ({problem}).")

    def _move_samplers(self) -> None:
        gpus_by_node = self._gpus_to_watch()
        for node, sampler in list(self._samplers.items()):
            if gpus_by_node.get(node) != sampler.gpu_uuids:
                self._stop_sampler(node)
        for node in gpus_by_node.keys() - self._samplers.keys():
            self._start_sampler(node, gpus_by_node[node])

    def _gpus_to_watch(self) -> dict[_Node, set[str]]:
        """An empty set means every GPU of that node. That happens when the job names a back end for CPU workers."""
        gpus_by_node: dict[_Node, set[str]] = defaultdict(set)
        for location in self._locations.values():
            node = _Node(location.node_id, location.node_name)
            if location.gpu_uuid:
                gpus_by_node[node].add(location.gpu_uuid)
            elif self._settings.backend != "auto":
                gpus_by_node.setdefault(node, set())
        return gpus_by_node

    def _start_sampler(self, node: _Node, gpu_uuids: set[str]) -> None:
        actor_class = ray.remote(
            num_cpus=0,
            max_restarts=_MAX_SAMPLER_RESTARTS,
            max_task_retries=_MAX_SAMPLER_RESTARTS,
            label_selector=on_node(node.id),
            # In a sweep, an actor would otherwise join the trial's placement group, which is on the driver's node.
            scheduling_strategy="DEFAULT",
        )
        actor = actor_class(OfuSampler).remote(self._settings, gpu_uuids)
        self._samplers[node] = _RunningSampler(gpu_uuids, actor, pending_drain=actor.drain.remote())

    def _stop_sampler(self, node: _Node) -> None:
        ray.kill(self._samplers.pop(node).actor)
