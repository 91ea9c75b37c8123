"""What a loader does: it loads a block, and packs it so that the worker can read it without a copy."""

import json
import math
import os
import threading
import time
import uuid
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import ray
from ray import cloudpickle

from raytrain_app.config import live
from raytrain_app.config.references import extend_sys_path
from raytrain_app.core.batch import Batch
from raytrain_app.core.crashes import CrashFindings
from raytrain_app.data.mixture import Mixture
from raytrain_app.data.plan import DataShard, Plan
from raytrain_app.data.stream import BatchStream

_KEEP_PROCESS_ALIVE_S = 300.0
# The trials of a sweep share the processes, and each has its own mixture.
_MAX_OPEN_MIXTURES = 4
_WARM_UP_PAUSE_S = 0.2
_WARM_UP_OUTAGE_S = 60.0
_HEADER = "header"

_keep_alive_timers: list[threading.Timer] = []
_open_mixtures: dict[str, tuple[Mixture, dict[str, Any]]] = {}


@dataclass(frozen=True)
class UserCode:
    """What a process needs in order to run the job's transform and its Python datasets."""

    # The folders from which the job's references are imported. The driver's current folder comes first.
    search_path: list[str]
    # These objects stay pickled until the search path is in place, since unpickling imports them.
    live_objects: bytes
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def set_up_imports(self) -> None:
        driver_folder = self.search_path[0]
        if os.path.isdir(driver_folder):
            os.chdir(driver_folder)
        extend_sys_path(self.search_path)


class LoadedBlock(NamedTuple):
    samples: Batch
    # This is how long the loading took.
    seconds: float


@dataclass(frozen=True)
class BlockLoader:
    """`load` is the function that Ray Data maps over a table of blocks, which has the columns `start` and `stop`."""

    code_id: str
    # This is the result of `share_mixture`.
    shared_mixture: Any
    plan: Plan
    shard: DataShard
    # These name the rows that are known to end the process which reads them.
    findings: CrashFindings

    def load(self, block: pa.Table) -> pa.Table:
        _keep_process_alive()
        start = block["start"][0].as_py()
        stop = block["stop"][0].as_py()
        stream = BatchStream(self._open_mixture(), self.plan, self.shard, start, stop)
        stream.mixture.watch.findings = self.findings
        if start == stop:
            stream.mixture.download(_WARM_UP_OUTAGE_S)
            # This is a warm-up. The pause keeps Ray from giving the others to the same process.
            time.sleep(_WARM_UP_PAUSE_S)
        began_at = time.perf_counter()
        samples = stream.load(start, stop)
        return _pack(LoadedBlock(samples, seconds=time.perf_counter() - began_at))

    def _open_mixture(self) -> Mixture:
        if self.code_id not in _open_mixtures:
            if len(_open_mixtures) == _MAX_OPEN_MIXTURES:
                del _open_mixtures[next(iter(_open_mixtures))]
            code, pickled_mixture = ray.get(self.shared_mixture)
            code.set_up_imports()
            _open_mixtures[self.code_id] = (cloudpickle.loads(pickled_mixture), cloudpickle.loads(code.live_objects))
        mixture, objects = _open_mixtures[self.code_id]
        live.REGISTRY.update(objects)
        return mixture


def share_mixture(mixture: Mixture, code: UserCode) -> Any:
    """Puts the mixture in Ray's object store, from which each loader's process takes it once."""
    return ray.put((code, cloudpickle.dumps(mixture)))


def _pack(block: LoadedBlock) -> pa.Table:
    """Returns a table of one row, which holds each array's bytes. Ray Data neither converts nor regroups such a row."""
    # Only the tag `error` holds objects, which are strings.
    arrays = {
        name: each.astype(str) if each.dtype == object else each for name, each in block.samples.to_columns().items()
    }
    header = {"seconds": block.seconds, "arrays": {name: [each.dtype.str, each.shape] for name, each in arrays.items()}}
    columns = {_HEADER: pa.array([json.dumps(header)])}
    for name, values in arrays.items():
        data = pa.py_buffer(np.ascontiguousarray(values).reshape(-1).view(np.uint8))
        offsets = pa.py_buffer(np.array([0, data.size], np.int64))
        columns[name] = pa.Array.from_buffers(pa.large_binary(), length=1, buffers=[None, offsets, data])
    return pa.table(columns)


def unpack(table: pa.Table) -> LoadedBlock:
    """Returns read-only arrays, which point into the table's memory."""
    header = json.loads(table[_HEADER][0].as_py())
    arrays = {}
    for name, (dtype, shape) in header["arrays"].items():
        # Taking the row as a scalar would copy its bytes.
        _, _, data = table[name].chunk(0).buffers()
        arrays[name] = np.frombuffer(data or b"", dtype, count=math.prod(shape)).reshape(shape)
    return LoadedBlock(Batch.from_columns(arrays), header["seconds"])


def _keep_process_alive() -> None:
    """Keeps Ray from ending this process between two blocks, because a new one takes seconds to start.

    On a node with no free CPU, Ray ends a process that has been idle for a second. It spares a process that owns an
    object, so a timer holds on to one.
    """
    while _keep_alive_timers:
        _keep_alive_timers.pop().cancel()
    timer = threading.Timer(_KEEP_PROCESS_ALIVE_S, lambda owned_object: None, args=[ray.put(None)])
    timer.daemon = True
    timer.start()
    _keep_alive_timers.append(timer)
