"""Starts loaders' processes before they are needed, and keeps track of the nodes on which they work.

A new process takes seconds to start, and its node may have to install the job's environment or download its data. The
training loop must not wait for that, so blocks are ordered only from loaders that have already answered.
"""

import logging
import math
import threading
import time
from collections import Counter
from dataclasses import dataclass, field

from raytrain_app.data.plan import DataShard
from raytrain_app.runtime.loading.executor import ExecutorClient, Order
from raytrain_app.runtime.loading.placement import Placement, Room
from raytrain_app.runtime.loading.task import BlockLoader

logger = logging.getLogger(__name__)

# A node on which a loader has failed is left alone for this long. Failures in a row double that.
_FIRST_RETRY_S = 5.0
_MAX_RETRY_S = 900.0


@dataclass
class _NodeLoaders:
    ready: int = 0
    # There is one of these for each loader that the node is to have. They ask for no batches.
    warm_up_orders: list[Order] = field(default_factory=list)
    pause_s: float = 0.0
    retry_at: float = -math.inf


class LoaderPool:
    """Any thread may call it. `loader` is used only to warm up."""

    def __init__(self, loader: BlockLoader, placement: Placement) -> None:
        self.executor = ExecutorClient()
        self._loader = loader
        self._placement = placement
        self._nodes: dict[str, _NodeLoaders] = {}
        self._lock = threading.RLock()

    def request(self, shard: DataShard, needed: int | None) -> Room:
        """Returns the loaders that are ready, of those that the rank needs and has room for. It starts the others."""
        with self._lock:
            resting_nodes = {node_id for node_id, node in self._nodes.items() if time.monotonic() < node.retry_at}
            room = self._placement.room(shard, needed, avoided=resting_nodes)
            ready = self._start_missing(Counter(room.slots))
            return room._replace(slots=list(ready.elements()))

    def _start_missing(self, wanted: Counter[str]) -> Counter[str]:
        ready: Counter[str] = Counter()
        for node_id, count in wanted.items():
            node = self._nodes.setdefault(node_id, _NodeLoaders())
            self._check_warm_up(node_id)
            if count > node.ready and not node.warm_up_orders and time.monotonic() >= node.retry_at:
                node.warm_up_orders = [Order(start=0, stop=0, node_id=node_id) for _ in range(count)]
                self.executor.submit(self._loader, node.warm_up_orders, count, on_result=lambda: None)
            ready[node_id] = min(count, node.ready)
        return ready

    def record_failure(self, node_id: str) -> None:
        with self._lock:
            node = self._nodes[node_id]
            node.ready = 0
            node.warm_up_orders = []
            if time.monotonic() - node.retry_at > _MAX_RETRY_S:
                node.pause_s = 0.0
            node.pause_s = min(_MAX_RETRY_S, max(_FIRST_RETRY_S, 2 * node.pause_s))
            node.retry_at = time.monotonic() + node.pause_s

    def _check_warm_up(self, node_id: str) -> None:
        node = self._nodes[node_id]
        results = [order.result for order in node.warm_up_orders]
        if not results or any(result is None for result in results):
            return
        node.warm_up_orders = []
        if error := next((result for result in results if isinstance(result, Exception)), None):
            logger.warning("No loader could start on node %s: %s", node_id, error)
            self.record_failure(node_id)
        else:
            node.ready = len(results)
