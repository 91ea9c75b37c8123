"""Ray Data pipelines: one prepares large sources, and each rank runs its own to load batches.

Ray Train's `streaming_split` is not used, since which rows it gives a rank depends on timing and worker count.
Tasks reserve no CPU, because the workers may hold every one.
"""

import dataclasses
import functools
import itertools
import logging
import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import ray
import ray.data
from ray.exceptions import RayError, RayTaskError

from raytrain_app.core.batch import Arrays, Batch
from raytrain_app.data.formats.reader import ReadTask
from raytrain_app.data.stream import BatchStream
from raytrain_app.errors import JobError
from raytrain_app.runtime.cluster.nodes import this_node

_WINDOW = 8  # blocks a task in each Dataset: starting one takes time, and they may all be loaded ahead
_PIECES = 32
_LINGER_S = 300.0
_KEEP_BYTES = 256 << 20


def run_with_ray_data(pieces: Sequence[ReadTask], local: bool) -> Iterator[Arrays]:
    """Other nodes may not see this one's disk, so local files are read here."""
    tasks = (os.cpu_count() or 1) if local else max(1, int(ray.cluster_resources().get("CPU", 1)))
    options = {"compute": ray.data.TaskPoolStrategy(size=tasks), "label_selector": this_node() if local else None}
    for first in range(0, len(pieces), window := max(_PIECES, 2 * tasks)):
        yield from _in_order(pieces[first : first + window], **options)


def batches(stream: BatchStream, tasks: int) -> Iterator[Batch]:
    """Blocks are loaded on this node, where the store is mapped, and fetched a little ahead."""
    here = this_node()

    def blocks() -> Iterator[Batch]:
        ranges = stream.blocks()
        while window := list(itertools.islice(ranges, _WINDOW * tasks)):
            work = [functools.partial(_load, stream, *span) for span in window]
            yield from map(
                Batch.from_columns, _in_order(work, compute=ray.data.TaskPoolStrategy(size=tasks), label_selector=here)
            )

    # Ray Data takes seconds to start its processes. Until it delivers, this process loads the same batches itself.
    direct = iter(stream)
    first = list(itertools.islice(direct, 2))  # what the first step asks for, which those processes would delay
    yield from first
    pipeline, served = _Ahead(blocks(), 2), len(first)
    while not pipeline.started and (batch := next(direct, None)) is not None:
        yield batch
        served += 1
    try:
        for batch in itertools.islice(stream.rebatch(pipeline), served, None):
            yield batch
            served += 1
    except ConnectionError as error:  # a node with a preemption notice takes no new tasks, for one
        logging.getLogger(__name__).warning("This worker loads its own batches from here on. %s", error)
        yield from dataclasses.replace(stream, first=stream.first + served)


_lingering: list[threading.Timer] = []


def _load(stream: BatchStream, first: int, last: int) -> Arrays:
    # Where no CPU is free, Ray ends a process that idles for a second, and the next costs seconds to start.
    # It spares one that owns an object, so a timer holds one.
    while _lingering:
        _lingering.pop().cancel()
    _lingering.append(timer := threading.Timer(_LINGER_S, id, [ray.put(None)]))
    timer.daemon = True
    timer.start()
    return stream.load(first, last).to_columns()


def repeatable(stream: BatchStream, tasks: int) -> Callable[[], Iterable[Batch]]:
    """For validation, which goes over the same batches each time. If they are few, they are loaded once and kept."""
    if stream.batch_bytes * (stream.last - stream.first) > _KEEP_BYTES:
        return lambda: batches(stream, tasks)
    return functools.cache(lambda: list(stream))


def _in_order(work: Sequence[Callable[[], Arrays]], **options: Any) -> Iterator[Arrays]:
    _configure()
    numbers = ray.data.from_blocks([pa.table({"number": [number]}) for number in range(len(work))])
    dataset = numbers.map_batches(_Task(work).load, batch_size=None, num_cpus=0, **options)
    try:
        for columns in dataset.iter_batches(batch_size=None):
            yield dict(itertools.starmap(_unpack, columns.items()))
    except RayError as error:
        if isinstance(error, RayTaskError) and isinstance(error.cause, JobError):
            raise JobError(str(error.cause)) from None
        raise ConnectionError(f"Ray Data failed: {error}") from error


class _Task:
    def __init__(self, work: Sequence[Callable[[], Arrays]]) -> None:
        self._work = work

    def load(self, numbers: Arrays) -> Iterator[Arrays]:
        for number in numbers["number"]:
            columns = self._work[number]()
            pa.default_memory_pool().release_unused()  # else what reading Parquet took would pile up
            if columns:
                yield dict(itertools.starmap(_pack, columns.items()))


def _pack(name: str, values: np.ndarray) -> tuple[str, np.ndarray]:
    """Arrow would turn booleans into bits, and Ray Data reads every element of a flat column to learn its type."""
    flags, flat = values.dtype == bool, values.ndim == 1 and values.dtype.kind in "biuf"
    values = values.view(np.uint8) if flags else values
    return f"{flags:d}{flat:d}{name}", values[:, None] if flat else values


def _unpack(name: str, values: np.ndarray) -> tuple[str, np.ndarray]:
    values = values.view(bool) if name[0] == "1" else values
    return name[2:], values[:, 0] if name[1] == "1" else values


def _configure() -> None:
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    context.memory_usage_poll_interval_s = None
    context.raise_original_map_exception = True
    logging.getLogger("ray.data").setLevel(logging.ERROR)


class _Ahead:
    """Runs an iterator on a thread from now on, which hides the pause between one Dataset and the next."""

    def __init__(self, blocks: Iterator[Batch], depth: int) -> None:
        self._ready: queue.Queue[Batch | Exception | None] = queue.Queue(depth)
        threading.Thread(target=self._fill, args=(blocks,), name="ingest", daemon=True).start()

    @property
    def started(self) -> bool:
        return not self._ready.empty()

    def __iter__(self) -> Iterator[Batch]:
        while (block := self._ready.get()) is not None:
            if isinstance(block, Exception):
                raise block
            yield block

    def _fill(self, blocks: Iterator[Batch]) -> None:
        try:
            for block in blocks:
                self._ready.put(block)
            self._ready.put(None)
        except Exception as error:
            self._ready.put(error)
