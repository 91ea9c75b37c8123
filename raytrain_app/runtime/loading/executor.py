"""Runs Ray Data's executor in an actor beside the worker.

The executor polls its tasks in Python. In the worker's own process, it would take the GIL from the training loop.
"""

import threading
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
    """The actor. It owns the blocks, so they and its tasks go when it does."""

    def run(self, loader: BlockLoader, orders: Sequence[Order], loaders: int) -> Iterator[list[Any]]:
        # Only this process needs Ray Data, which is slow to import.
        from raytrain_app.runtime.cluster.ray_data import map_rows

        rows = [pa.table({"start": [order.start], "stop": [order.stop]}) for order in orders]
        for reference in map_rows(loader.load, rows, concurrency=loaders, label_selector=on_node(orders[0].node_id)):
            yield [reference]


class ExecutorClient:
    """Creating one starts the actor, which ends with `close` or with this process."""

    def __init__(self) -> None:
        options = {"num_cpus": 0, "max_concurrency": _MAX_DATASETS, "max_restarts": -1, "label_selector": this_node()}
        self._actor = ray.remote(LoadingExecutor).options(**options).remote()

    def submit(self, loader: BlockLoader, orders: Sequence[Order], loaders: int, on_result: Callable[[], None]) -> None:
        """Runs one node's orders as a Dataset. A thread sets their results in turn, and calls `on_result` for each."""
        results = self._actor.run.remote(loader, orders, loaders)
        threading.Thread(target=_collect, args=(results, deque(orders), on_result), name="loading", daemon=True).start()

    def close(self) -> None:
        ray.kill(self._actor)


def _collect(results: Iterator[Any], waiting: deque[Order], on_result: Callable[[], None]) -> None:
    try:
        for result in results:
            (reference,) = ray.get(result)
            waiting.popleft().result = reference
            on_result()
    except Exception as error:
        for order in waiting:
            order.result = error
        on_result()
