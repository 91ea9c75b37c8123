"""Loads one rank's batches through a Ray Data pipeline of its own.

Ray Train's `streaming_split` is not used, because which rows it gives to a rank depends on timing and on the world
size. A block holds many batches, since each block costs Ray Data some 20 ms.
"""

import dataclasses
import functools
import itertools
import logging
import queue
import threading
from collections.abc import Callable, Iterable, Iterator

import ray

from raytrain_app.core.batch import Arrays, Batch
from raytrain_app.data.stream import BatchStream
from raytrain_app.runtime.cluster.nodes import this_node
from raytrain_app.runtime.cluster.ray_data import map_in_order

logger = logging.getLogger(__name__)
# Each Dataset covers this many blocks for each concurrent task. Starting a Dataset takes time, but Ray Data may load
# all of its blocks ahead, and those take memory.
_BLOCKS_PER_TASK = 8
_PREFETCHED_BLOCKS = 2
# The first step needs its own batch and, to count its tokens ahead, the next one.
_FIRST_STEP_BATCHES = 2
_KEEP_PROCESS_ALIVE_S = 300.0
_MAX_CACHED_VALIDATION_BYTES = 256 << 20

_keep_alive_timers: list[threading.Timer] = []


def batches(stream: BatchStream, tasks: int) -> Iterator[Batch]:
    """Yields the stream's batches. They are the same whether Ray Data or this process loads them."""
    if _fits_in_one_block(stream):
        # Ray Data works a block ahead of the training loop, so it cannot help with the only one.
        yield from stream
        return

    # Ray Data takes seconds to start its processes, and starting them would slow the first step. This process
    # therefore loads the first batches itself, and goes on doing so until Ray Data delivers.
    local_batches = iter(stream)
    first_batches = list(itertools.islice(local_batches, _FIRST_STEP_BATCHES))
    yield from first_batches
    served = len(first_batches)
    blocks = _BlockPrefetcher(_load_blocks(stream, tasks, this_node()))
    try:
        while not blocks.started and (batch := next(local_batches, None)) is not None:
            yield batch
            served += 1
        for batch in itertools.islice(stream.rebatch(blocks), served, None):
            yield batch
            served += 1
    except ConnectionError as error:
        # One cause is a preemption notice, after which a node takes no new tasks.
        logger.warning("This worker loads its own batches from here on. %s", error)
        yield from dataclasses.replace(stream, start=stream.start + served)
    finally:
        # The trainer drops its batches when the run regroups.
        blocks.close()


def validation_loader(stream: BatchStream, tasks: int) -> Callable[[], Iterable[Batch]]:
    """Returns a function that gives the same batches on every call. A small validation set is loaded once and kept."""
    total_bytes = stream.batch_bytes * (stream.stop - stream.start)
    if total_bytes > _MAX_CACHED_VALIDATION_BYTES:
        return lambda: batches(stream, tasks)
    return functools.cache(lambda: list(stream))


def _fits_in_one_block(stream: BatchStream) -> bool:
    first_two_blocks = list(itertools.islice(stream.blocks(), 2))
    return len(first_two_blocks) < 2


def _load_blocks(stream: BatchStream, tasks: int, node: dict[str, str]) -> Iterator[Batch]:
    """Loads the blocks on the worker's own node, where the prepared data is memory-mapped."""
    block_ranges = stream.blocks()
    while window := list(itertools.islice(block_ranges, _BLOCKS_PER_TASK * tasks)):
        read_tasks = [functools.partial(_load_block, stream, first, last) for first, last in window]
        for columns in map_in_order(read_tasks, concurrency=tasks, label_selector=node):
            yield Batch.from_columns(columns)


def _load_block(stream: BatchStream, first: int, last: int) -> Arrays:
    """Runs in a Ray Data task."""
    _keep_process_alive()
    return stream.load(first, last).to_columns()


def _keep_process_alive() -> None:
    """Keeps Ray from ending this task's process between two blocks, because a new one takes seconds to start.

    On a node with no free CPU, Ray ends a process that has been idle for a second. It spares a process that owns an
    object, so a timer holds on to one.
    """
    while _keep_alive_timers:
        _keep_alive_timers.pop().cancel()
    timer = threading.Timer(_KEEP_PROCESS_ALIVE_S, lambda owned_object: None, args=[ray.put(None)])
    timer.daemon = True
    timer.start()
    _keep_alive_timers.append(timer)


class _BlockPrefetcher:
    """Runs an iterator of blocks on a thread, which hides the pause between one Dataset and the next."""

    def __init__(self, blocks: Iterator[Batch]) -> None:
        # None marks the end of the blocks.
        self._queue: queue.Queue[Batch | Exception | None] = queue.Queue(_PREFETCHED_BLOCKS)
        self._is_closed = False
        threading.Thread(target=self._fill, args=(blocks,), name="ingest", daemon=True).start()

    @property
    def started(self) -> bool:
        """Whether the first block, or an error, has arrived."""
        return not self._queue.empty()

    def close(self) -> None:
        """Ends the thread once the block that it is loading has arrived."""
        self._is_closed = True
        while not self._queue.empty():
            self._queue.get()

    def __iter__(self) -> Iterator[Batch]:
        while (block := self._queue.get()) is not None:
            if isinstance(block, Exception):
                raise block
            yield block

    def _fill(self, blocks: Iterator[Batch]) -> None:
        try:
            for block in blocks:
                if self._is_closed:
                    return
                self._queue.put(block)
            self._queue.put(None)
        except Exception as error:
            self._queue.put(error)
