"""Decides on which nodes a rank's loaders run.

Loaders reserve no CPU. A reservation could keep a replacement for a lost worker from starting, and would make an
autoscaler rent nodes. Each rank instead counts the CPUs that nothing has reserved, and keeps to its share of them.
"""

import itertools
import math
import os
import time
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import ray

from raytrain_app.data.plan import DataShard
from raytrain_app.runtime import ray_compat

_MAX_DEFAULT_LOADERS = 64
_REFRESH_EVERY_S = 15.0
# The blocks that are loaded ahead take at most this share of a node's object store.
_OBJECT_STORE_SHARE = 0.5


class Node(NamedTuple):
    id: str
    resources: Mapping[str, float]
    free_cpus: float


class Room(NamedTuple):
    """What one rank may use."""

    # This has a node's id for each loader, and starts with those on the rank's own node.
    slots: list[str]
    buffer_bytes: int


def find_room(
    nodes: Sequence[Node],
    *,
    own_node_id: str,
    cpus: int,
    usable_cores: int,
    shard: DataShard,
    avoided: Collection[str] = (),
) -> Room:
    """A rank uses another node than its own only if that has no GPU and runs nothing.

    `cpus` are those that the rank has reserved. `usable_cores` are those of its node, which may declare more.
    """
    own_node = next(node for node in nodes if node.id == own_node_id)
    reserved_cpus = own_node.resources.get("CPU", 0) - own_node.free_cpus
    workers_on_node = max(1, round(reserved_cpus / cpus))
    # The extra loader fills the pauses that Ray Data leaves between two tasks.
    own_slots = min(usable_cores, cpus + math.floor(own_node.free_cpus / workers_on_node)) + 1

    spare_slots = []
    for node in sorted(nodes, key=lambda node: node.id):
        is_idle = node.free_cpus == node.resources.get("CPU", 0) and not node.resources.get("GPU")
        if is_idle and node.id != own_node_id and node.id not in avoided:
            spare_slots += [node.id] * int(node.free_cpus)
    slots = [own_node_id] * own_slots + spare_slots[shard.rank :: shard.world_size]
    buffer_bytes = _OBJECT_STORE_SHARE * own_node.resources.get("object_store_memory", 0) / workers_on_node
    return Room(slots, int(buffer_bytes))


class Placement:
    """Follows the cluster as nodes come and go. `loaders` is `scaling.loaders`."""

    def __init__(self, cpus: int, loaders: int | None, uses_spare_nodes: bool = True) -> None:
        self._own_node_id = ray.get_runtime_context().get_node_id()
        self._cpus = cpus
        self._loaders = loaders
        self._uses_spare_nodes = uses_spare_nodes
        self._nodes: list[Node] = []
        self._refreshed_at = -math.inf

    def room(self, shard: DataShard, needed: int | None, avoided: Collection[str]) -> Room:
        """Returns a slot for each loader that the rank should have. `needed` is None while that is not known."""
        if time.monotonic() - self._refreshed_at > _REFRESH_EVERY_S:
            self._refreshed_at = time.monotonic()
            self._nodes = self._read_nodes()
        room = find_room(
            self._nodes,
            own_node_id=self._own_node_id,
            cpus=self._cpus,
            usable_cores=len(os.sched_getaffinity(0)),
            shard=shard,
            avoided=avoided,
        )
        if self._loaders is None:
            return room._replace(slots=room.slots[: min(_MAX_DEFAULT_LOADERS, needed or 1)])
        return room._replace(slots=list(itertools.islice(itertools.cycle(room.slots), self._loaders)))

    def _read_nodes(self) -> list[Node]:
        free_cpus = ray_compat.free_cpus_by_node()
        draining = ray_compat.draining_nodes()
        nodes = []
        for node in ray.nodes():
            node_id = node["NodeID"]
            is_usable = self._uses_spare_nodes and node["Alive"] and node_id not in draining
            if node_id == self._own_node_id or is_usable:
                nodes.append(Node(node_id, node["Resources"], free_cpus.get(node_id, 0)))
        return nodes
