"""Runs functions that return arrays as Ray Data tasks, and yields their results in order.

The driver prepares large sources this way, and each worker loads its batches through `map_rows`. The tasks reserve no
CPU, because the workers may hold every one.
"""

import logging
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import ray
import ray.data
from ray.exceptions import RayError, RayTaskError

from raytrain_app.core.batch import Arrays
from raytrain_app.data.formats.reader import ReadTask
from raytrain_app.errors import JobError
from raytrain_app.runtime.cluster.nodes import this_node

# Ray Data may run all of a Dataset's tasks ahead of their consumer, so a long list is split into several Datasets.
_MIN_READ_TASKS_PER_DATASET = 32


def run_with_ray_data(read_tasks: Sequence[ReadTask], needs_local_disk: bool) -> Iterator[Arrays]:
    """The `Executor` that prepares a source on the cluster. Other nodes may not see this one's disk."""
    if needs_local_disk:
        concurrency = os.cpu_count() or 1
        label_selector = this_node()
    else:
        # A head often declares no CPUs, and the other nodes may not have started yet.
        concurrency = max(os.cpu_count() or 1, int(ray.cluster_resources().get("CPU", 0)))
        label_selector = None
    window = max(_MIN_READ_TASKS_PER_DATASET, 2 * concurrency)
    for start in range(0, len(read_tasks), window):
        yield from _map_in_order(read_tasks[start : start + window], concurrency, label_selector)


def map_rows(
    function: Callable[[pa.Table], pa.Table],
    rows: Sequence[pa.Table],
    concurrency: int,
    label_selector: dict[str, str],
) -> Iterator[Any]:
    """Maps a function from one row to one row over a Dataset, and yields the references of the results in order.

    A task that fails is not run again, because the caller has a better place to do that.
    """
    _configure_ray_data()
    # This version of Ray has no other way to set `max_retries`, whose default is no limit.
    warnings.filterwarnings("ignore", message="`ray_remote_args` is deprecated")
    dataset = ray.data.from_blocks(list(rows)).map_batches(
        function,
        batch_size=None,
        batch_format="pyarrow",
        num_cpus=0,
        compute=ray.data.TaskPoolStrategy(size=concurrency),
        label_selector=label_selector,
        max_retries=0,
    )
    for bundle in dataset.iter_internal_ref_bundles():
        yield from bundle.block_refs


def _map_in_order(
    read_tasks: Sequence[ReadTask], concurrency: int, label_selector: dict[str, str] | None
) -> Iterator[Arrays]:
    """Runs the tasks as one Dataset. A task's JobError is raised as it is, and Ray's errors as ConnectionError."""
    _configure_ray_data()
    task_numbers = ray.data.from_blocks([pa.table({"number": [number]}) for number in range(len(read_tasks))])
    dataset = task_numbers.map_batches(
        _ReadByNumber(read_tasks).read,
        batch_size=None,
        num_cpus=0,
        compute=ray.data.TaskPoolStrategy(size=concurrency),
        label_selector=label_selector,
    )
    try:
        for block in dataset.iter_batches(batch_size=None):
            yield _decode_columns(block)
    except RayError as error:
        if isinstance(error, RayTaskError) and isinstance(error.cause, JobError):
            raise JobError(str(error.cause)) from None
        raise ConnectionError(f"Ray Data failed: {error}") from error


class _ReadByNumber:
    """The function that Ray Data maps over a table of task numbers."""

    def __init__(self, read_tasks: Sequence[ReadTask]) -> None:
        self._read_tasks = read_tasks

    def read(self, task_numbers: Arrays) -> Iterator[Arrays]:
        for number in task_numbers["number"]:
            columns = self._read_tasks[number]()
            # Arrow would otherwise keep the memory that it used to read Parquet, and that would pile up.
            pa.default_memory_pool().release_unused()
            if columns:
                yield _encode_columns(columns)


def _encode_columns(columns: Arrays) -> Arrays:
    """Disguises two kinds of column that are slow in Ray Data. Two digits before each name say what was done.

    Arrow would pack booleans into bits, so they travel as bytes. Ray Data would read every element of a
    one-dimensional column to learn its type, so such a column gets a second axis.
    """
    encoded = {}
    for name, values in columns.items():
        is_boolean = values.dtype == bool
        is_flat = values.ndim == 1 and values.dtype.kind in "biuf"
        if is_boolean:
            values = values.view(np.uint8)
        if is_flat:
            values = values[:, None]
        encoded[f"{is_boolean:d}{is_flat:d}{name}"] = values
    return encoded


def _decode_columns(encoded: Arrays) -> Arrays:
    columns = {}
    for encoded_name, values in encoded.items():
        was_boolean = encoded_name[0] == "1"
        was_flat = encoded_name[1] == "1"
        if was_boolean:
            values = values.view(bool)
        if was_flat:
            values = values[:, 0]
        columns[encoded_name[2:]] = values
    return columns


def _configure_ray_data() -> None:
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    context.memory_usage_poll_interval_s = None
    context.raise_original_map_exception = True
    logging.getLogger("ray.data").setLevel(logging.ERROR)
