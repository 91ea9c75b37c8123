"""Keeps Ray Data loading a stream's blocks, a bounded way ahead of the training loop.

Ray Data would run a whole Dataset ahead of its consumer, as far as the object store allows. The blocks are therefore
ordered in windows, with one short Dataset for each window and node. A window starts while the one before is finishing.
"""

import itertools
import threading
from collections import deque

import ray
from ray.exceptions import RayError

from raytrain_app.data.stream import BatchStream
from raytrain_app.runtime.loading.executor import Order
from raytrain_app.runtime.loading.pace import Pace
from raytrain_app.runtime.loading.pool import LoaderPool
from raytrain_app.runtime.loading.task import BlockLoader, LoadedBlock, unpack

_MAX_BLOCK_BYTES = 128 << 20
# A window has this many blocks for each loader.
_WINDOW_ROUNDS = 4
# The next window starts only when the loop has at most this many blocks for each loader left to take.
_RESERVE_ROUNDS = 2


class LoaderFailed(Exception):
    """Ray Data has not supplied a block."""


class Feed:
    """`take` returns the stream's blocks in order, for as long as `has_more` says that some have been ordered.

    That ends before the stream does if the pool has no loader left. It is false from the start if none is ready yet.
    """

    def __init__(self, stream: BatchStream, loader: BlockLoader, pool: LoaderPool, pace: Pace) -> None:
        # This is the first batch of the block that `take` returns next.
        self.next_batch = stream.start
        self._stream = stream
        self._loader = loader
        self._pool = pool
        self._pace = pace
        self._ordered_until = stream.start
        # These have not been taken yet.
        self._orders: deque[Order] = deque()
        # This is the number of loaders in the newest window.
        self._loaders = 0
        self._is_closed = False
        self._changed = threading.Condition()
        with self._changed:
            self._order_more()

    @property
    def has_more(self) -> bool:
        return bool(self._orders)

    def take(self) -> LoadedBlock:
        """Returns the next block. If its loader has failed or is stuck, this ends the feed and raises LoaderFailed."""
        order = self._orders[0]
        try:
            block = self._wait_for(order)
        except LoaderFailed:
            self.close()
            self._pool.record_failure(order.node_id)
            raise
        with self._changed:
            self._orders.popleft()
            self.next_batch = order.stop
            self._order_more()
        return block

    def close(self) -> None:
        """The blocks that have been ordered are still loaded, and then dropped."""
        with self._changed:
            self._is_closed = True
            self._orders.clear()

    def _wait_for(self, order: Order) -> LoadedBlock:
        patience_s = self._pace.patience_s(order.stop - order.start)
        with self._changed:
            if not self._changed.wait_for(lambda: order.result is not None, patience_s):
                raise LoaderFailed(f"A loader on node {order.node_id} took over {patience_s:.0f} s.")
        if isinstance(order.result, Exception):
            raise LoaderFailed(f"A loader on node {order.node_id} failed: {order.result}")
        try:
            return unpack(ray.get(order.result, timeout=patience_s))
        except RayError as error:
            raise LoaderFailed(f"A block from node {order.node_id} was lost: {error}") from None

    def _on_result(self) -> None:
        with self._changed:
            self._changed.notify_all()
            self._order_more()

    def _order_more(self) -> None:
        has_failed = any(isinstance(order.result, Exception) for order in self._orders)
        if self._is_closed or has_failed or self._ordered_until >= self._stream.stop:
            return
        unfinished = sum(order.result is None for order in self._orders)
        if len(self._orders) <= _RESERVE_ROUNDS * self._loaders and unfinished <= self._loaders:
            self._start_window()

    def _start_window(self) -> None:
        room = self._pool.request(self._stream.shard, self._pace.loaders_needed())
        if not room.slots:
            return
        batch_bytes = self._stream.batch_bytes
        blocks_per_loader = _WINDOW_ROUNDS + _RESERVE_ROUNDS
        loaders_that_fit = max(1, room.buffer_bytes // (blocks_per_loader * batch_bytes))
        # The other half is for the batches that the worker loads itself when a feed starts.
        batches_ahead = self._stream.max_batches_ahead // 2
        slots = room.slots[: min(loaders_that_fit, batches_ahead // blocks_per_loader)]
        if not slots:
            return
        block_bytes = min(_MAX_BLOCK_BYTES, room.buffer_bytes // (blocks_per_loader * len(slots)))
        batches_that_fit = min(block_bytes // batch_bytes, batches_ahead // (blocks_per_loader * len(slots)))
        block_batches = max(1, min(self._pace.loader_block_batches(), batches_that_fit))

        starts = range(self._ordered_until, self._stream.stop, block_batches)[: _WINDOW_ROUNDS * len(slots)]
        orders = []
        for start, node_id in zip(starts, itertools.cycle(slots)):
            orders.append(Order(start, min(start + block_batches, self._stream.stop), node_id))
        self._orders.extend(orders)
        self._ordered_until = orders[-1].stop
        self._loaders = len(slots)
        for node_id in {order.node_id for order in orders}:
            node_orders = [order for order in orders if order.node_id == node_id]
            self._pool.executor.submit(self._loader, node_orders, slots.count(node_id), self._on_result)
