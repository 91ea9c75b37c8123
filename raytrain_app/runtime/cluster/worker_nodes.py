"""What the driver knows of the nodes that its workers use: which are lost, and which are about to be taken away."""

import time

import ray

from raytrain_app.runtime import ray_compat
from raytrain_app.runtime.cluster.liveness import NodeWatch

_REFRESH_EVERY_S = 2.0


class WorkerNodes:
    """Ray takes a minute to give up on a node whose packets just stop, so the driver asks the nodes itself.

    A local cluster's only node is the driver's own, and is not watched.
    """

    def __init__(self, is_local_cluster: bool) -> None:
        self._watch = None if is_local_cluster else NodeWatch()
        self._node_ids: set[str] = set()
        self._preempted: set[str] = set()
        self._refreshed_at = 0.0

    def watch(self, node_id: str) -> None:
        if node_id not in self._node_ids:
            self._node_ids.add(node_id)
            self._refreshed_at = 0.0

    def lost(self) -> dict[str, str]:
        """Returns the reason for each node that does not answer, and that Ray still takes for alive."""
        if self._watch is None:
            return {}
        self._refresh(self._watch)
        return self._watch.lost_nodes()

    def answers(self, node_id: str) -> bool:
        return self._watch is None or self._watch.answers(node_id)

    def preempted(self) -> set[str]:
        return self._preempted

    def close(self) -> None:
        if self._watch is not None:
            self._watch.close()

    def _refresh(self, watch: NodeWatch) -> None:
        if time.monotonic() - self._refreshed_at < _REFRESH_EVERY_S:
            return
        self._refreshed_at = time.monotonic()
        nodes = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] in self._node_ids]
        watch.watch({node["NodeID"]: (node["NodeManagerAddress"], node["NodeManagerPort"]) for node in nodes})
        self._preempted = ray_compat.draining_nodes()
