"""Runs Ray Data's executor in an actor beside the worker.

The executor polls its tasks in Python. In the worker's own process, it would take the GIL from the training loop.
"""

import itertools
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import ray

from raytrain_app.runtime.cluster.nodes import on_node, this_node
from raytrain_app.runtime.loading.task import BlockLoader

# Each Dataset that is running takes one of the actor's threads.
_MAX_DATASETS = 256


@dataclass
class Order:
    """A block that a node's loaders have been asked for."""

    start: int
    stop: int
    node_id: str
    # This is the block's reference in Ray's object store, or the exception that was raised in its place.
    result: Any = None


class LoadingExecutor:
    """The actor. It owns the blocks, so they and its tasks go when it does.

    Each block has a call of its own. Ray can lose count of a reference that a generator yields, and delete its object.
    """

    def __init__(self) -> None:
        self._datasets: dict[str, Iterator[Any]] = {}

    def start(self, dataset_id: str, loader: BlockLoader, orders: Sequence[Order], loaders: int) -> None:
        # Only this process needs Ray Data, which is slow to import.
        from raytrain_app.runtime.cluster.ray_data import map_rows

        rows = [pa.table({"start": [order.start], "stop": [order.stop]}) for order in orders]
        node = on_node(orders[0].node_id)
        self._datasets[dataset_id] = map_rows(loader.load, rows, concurrency=loaders, label_selector=node)

    def next_block(self, dataset_id: str) -> list[Any]:
        """Returns a list of one reference, or an empty list at the end. A Dataset that raises is forgotten too."""
        references = self._datasets.pop(dataset_id)
        block = list(itertools.islice(references, 1))
        if block:
            self._datasets[dataset_id] = references
        return block


class ExecutorClient:
    """Creating one starts the actor, which ends with `close` or with this process."""

    def __init__(self) -> None:
        options = {"num_cpus": 0, "max_concurrency": _MAX_DATASETS, "max_restarts": -1, "label_selector": this_node()}
        self._actor = ray.remote(LoadingExecutor).options(**options).remote()
        self._is_closed = False

    def submit(self, loader: BlockLoader, orders: Sequence[Order], loaders: int, on_result: Callable[[], None]) -> None:
        """Runs one node's orders as a Dataset. A thread sets their results in turn, and calls `on_result` for each."""
        threading.Thread(
            target=self._run, args=(loader, orders, loaders, on_result), name="loading", daemon=True
        ).start()

    def close(self) -> None:
        self._is_closed = True
        ray.kill(self._actor)

    def _run(self, loader: BlockLoader, orders: Sequence[Order], loaders: int, on_result: Callable[[], None]) -> None:
        dataset_id = uuid.uuid4().hex
        waiting = deque(orders)
        try:
            ray.get(self._actor.start.remote(dataset_id, loader, orders, loaders))
            while not self._is_closed and (block := ray.get(self._actor.next_block.remote(dataset_id))):
                waiting.popleft().result = block[0]
                on_result()
        except Exception as error:
            for order in waiting:
                order.result = error
            on_result()
