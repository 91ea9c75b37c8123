"""Runs a function on real processes joined by torch.distributed, with a deadline."""

import multiprocessing
import os
import pickle
import resource
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import cloudpickle
import torch
import torch.distributed as dist

from benchmarks.gpus import take_gpu

FORK = multiprocessing.get_context("forkserver")
FORK.set_forkserver_preload(["tests.support.preload"])


class Killed:
    """The result of a rank that died."""


class Raised:
    """The result of a rank whose function raised."""

    def __init__(self, error):
        self.type = type(error)
        self.message = str(error)
        self.traceback = traceback.format_exc()


def on_ranks(world_size, function, *, deadline=120, backend="gloo", may_fail=False):
    """Returns each rank's `function(rank)`. A rank that raises or dies fails the test, unless `may_fail`."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = (cloudpickle.dumps(function), world_size, backend, folder, dict(os.environ))
        processes = [FORK.Process(target=_main, args=(rank, *arguments), daemon=True) for rank in range(world_size)]
        end = time.monotonic() + deadline
        try:
            for process in processes:
                process.start()
            for process in processes:
                wait([process.sentinel], max(0, end - time.monotonic()))
                assert not process.is_alive(), f"a rank was still running after {deadline} s"
        finally:
            for process in processes:
                process.kill()
        files = [Path(folder, str(rank)) for rank in range(world_size)]
        results = [pickle.loads(file.read_bytes()) if file.exists() else Killed() for file in files]
    for rank, result in enumerate(results):
        assert may_fail or not isinstance(result, Killed | Raised), (
            f"rank {rank}: {getattr(result, 'traceback', 'died')}"
        )
    return results


def _main(rank, function, world_size, backend, folder, environment):
    os.environ.update(environment)
    torch.set_num_threads(1)
    if backend == "nccl":
        take_gpu(rank, world_size)
    store = dist.FileStore(f"{folder}/store", world_size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timedelta(seconds=60))
    try:
        result = pickle.loads(function)(rank)
        dist.barrier()
    except Exception as error:
        result = Raised(error)
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)  # A test may have lowered it.
    Path(folder, str(rank)).write_bytes(pickle.dumps(result))
    os._exit(0)
