"""Keeps Ray Data loading a stream's blocks, a bounded way ahead of the training loop.

Ray Data would run a whole Dataset ahead of its consumer, as far as the object store allows. The blocks are therefore
ordered in windows, with one short Dataset for each window and node. A window starts while the one before is finishing.
"""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import ray
from ray.exceptions import RayError

from raytrain_app.data.stream import BatchStream
from raytrain_app.runtime.cluster.nodes import on_node
from raytrain_app.runtime.cluster.ray_data import map_rows
from raytrain_app.runtime.loading.pace import Pace
from raytrain_app.runtime.loading.placement import Placement
from raytrain_app.runtime.loading.task import BlockLoader, LoadedBlock, unpack

_MAX_BLOCK_BYTES = 128 << 20
# A window has this many blocks for each loader.
_WINDOW_ROUNDS = 4
# The next window starts only when the loop has at most this many blocks for each loader left to take.
_RESERVE_ROUNDS = 2


class LoaderFailed(Exception):
    def __init__(self, node_id: str, cause: str) -> None:
        super().__init__(cause)
        self.node_id = node_id


@dataclass
class Order:
    """A block that a node's loaders have been asked for."""

    start: int
    stop: int
    node_id: str
    # This is the block's reference in Ray's object store, or the exception that was raised in its place.
    result: Any = None


def run_orders(loader: BlockLoader, orders: Sequence[Order], loaders: int, on_result: Callable[[], bool]) -> None:
    """Runs one node's orders as a Dataset, and sets their results. It ends early if `on_result` returns False."""
    rows = [pa.table({"start": [order.start], "stop": [order.stop]}) for order in orders]
    waiting = deque(orders)
    try:
        for reference in map_rows(loader.load, rows, concurrency=loaders, label_selector=on_node(orders[0].node_id)):
            waiting.popleft().result = reference
            if not on_result():
                return
    except Exception as error:
        for order in waiting:
            order.result = error
        on_result()


class Feed:
    """Creating one starts it. `take` returns the stream's blocks in order."""

    def __init__(self, stream: BatchStream, loader: BlockLoader, placement: Placement, pace: Pace) -> None:
        # This is the first batch of the block that `take` returns next.
        self.next_batch = stream.start
        # This is the number of loaders in the newest window.
        self.loaders = 0
        self._stream = stream
        self._loader = loader
        self._placement = placement
        self._pace = pace
        self._ordered_until = stream.start
        # These have not been taken yet.
        self._orders: deque[Order] = deque()
        self._is_closed = False
        self._changed = threading.Condition()
        with self._changed:
            self._order_more()

    def take(self) -> LoadedBlock:
        """Returns the next block. Raises LoaderFailed if its loader has failed or is stuck."""
        with self._changed:
            order = self._orders[0]
            patience_s = self._pace.patience_s(order.stop - order.start)
            if not self._changed.wait_for(lambda: order.result is not None, patience_s):
                raise LoaderFailed(order.node_id, f"it took over {patience_s:.0f} s")
            if isinstance(order.result, Exception):
                raise LoaderFailed(order.node_id, str(order.result))
            self._orders.popleft()
            self._order_more()
        try:
            table = ray.get(order.result, timeout=patience_s)
        except RayError as error:
            raise LoaderFailed(order.node_id, str(error)) from None
        self.next_batch = order.stop
        return unpack(table)

    def close(self) -> None:
        """Each Dataset ends when its next block arrives."""
        with self._changed:
            self._is_closed = True
            self._orders.clear()

    def _on_result(self) -> bool:
        with self._changed:
            self._changed.notify_all()
            self._order_more()
            return not self._is_closed

    def _order_more(self) -> None:
        if self._is_closed or self._ordered_until == self._stream.stop:
            return
        unfinished = sum(order.result is None for order in self._orders)
        if len(self._orders) <= _RESERVE_ROUNDS * self.loaders and unfinished <= self.loaders:
            self._start_window()

    def _start_window(self) -> None:
        room = self._placement.room(self._stream.shard)
        loaders_by_node = self._placement.choose(room, self._pace.loaders_needed())
        batch_bytes = self._stream.batch_bytes
        blocks_per_loader = _WINDOW_ROUNDS + _RESERVE_ROUNDS
        loaders_that_fit = max(1, room.buffer_bytes // (blocks_per_loader * batch_bytes))
        slots = list(loaders_by_node.elements())[:loaders_that_fit]
        block_bytes = min(_MAX_BLOCK_BYTES, room.buffer_bytes // (blocks_per_loader * len(slots)))
        block_batches = max(1, min(self._pace.loader_block_batches(), block_bytes // batch_bytes))

        starts = range(self._ordered_until, self._stream.stop, block_batches)[: _WINDOW_ROUNDS * len(slots)]
        orders = []
        for start, node_id in zip(starts, itertools.cycle(slots)):
            orders.append(Order(start, min(start + block_batches, self._stream.stop), node_id))
        self._orders.extend(orders)
        self._ordered_until = orders[-1].stop
        self.loaders = len(slots)
        for node_id in {order.node_id for order in orders}:
            node_orders = [order for order in orders if order.node_id == node_id]
            arguments = (self._loader, node_orders, slots.count(node_id), self._on_result)
            threading.Thread(target=run_orders, args=arguments, name="feed", daemon=True).start()
