"""The memory and the time that checkpoints take, for 101M parameters with AdamW and an EMA. It needs Linux, and no Ray.

`costs` measures one save and one resume. `peak` measures each worker's peak memory over a whole run, with its
validations, checkpoints and exports, and then over a run that resumes it. `held` measures what each worker holds
between two steps.
"""

import argparse
import ctypes
import itertools
import resource
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
import torch.multiprocessing

from raytrain_app.config.jobfile import read_job
from raytrain_app.data.plan import DataShard
from raytrain_app.engine.loop import Trainer
from raytrain_app.engine.trainer_io import TrainerIO
from raytrain_app.job.resolver import resolve
from raytrain_app.utils.storage import Location

GIB = 1 << 30
# The weights, their EMA and AdamW's two moments take four bytes each.
STATE_BYTES_PER_PARAMETER = 16


@dataclass(frozen=True)
class Setup:
    folder: Path
    workers: int
    shard: str
    width: int

    def job(self, **train: int) -> Any:
        job = {
            "run": {"storage": str(self.folder)},
            "task": {"use": "supervised", "model_args": {"width": self.width, "depth": 12}},
            "data": {"sources": [{"path": str(self.folder / "table.parquet")}], "validation": 0.05},
            "train": {"batch_size": 2 * self.workers, "ema_decay": 0.99, **train},
            "optim": {"lr": 1e-5},
            "checkpoint": {"every": 2, "keep": 1},
            "scaling": {"shard": self.shard},
        }
        return resolve(read_job(job))

    def trainer(self, *, starts: bool = True, **train: int) -> Trainer:
        job = self.job(**train)
        shard = DataShard(dist.get_rank(), self.workers)
        io = TrainerIO(
            batches=partial(job.training_batches, shard),
            validation=partial(job.validation_batches, shard),
            folder=Location.of(self.folder / "run"),
        )
        return Trainer(job.build_task(), job.config, torch.device("cpu"), io, starts=starts)


def resident_bytes() -> int:
    _, pages, *_ = Path("/proc/self/statm").read_text().split()
    return int(pages) * resource.getpagesize()


def settled_bytes() -> int:
    """Returns the resident memory once the allocator has given back what is free, which could hide an allocation."""
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    return resident_bytes()


@contextmanager
def memory_samples() -> Iterator[list[int]]:
    """Yields a list that gets the resident memory every 2 ms."""
    samples = [resident_bytes()]
    is_over = threading.Event()

    def sample() -> None:
        while not is_over.wait(0.002):
            samples.append(resident_bytes())

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        is_over.set()
        thread.join()


def seconds_of(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def measure_save(setup: Setup) -> None:
    trainer = setup.trainer(steps=10_000)
    batches = iter(trainer.io.batches(0))

    def step_seconds() -> float:
        return seconds_of(partial(trainer.step, next(batches)))

    usual_s = statistics.median([step_seconds() for _ in range(7)][2:])
    parameters = sum(parameter.numel() for parameter in trainer.state.parameters)
    state_bytes = STATE_BYTES_PER_PARAMETER * parameters
    before = settled_bytes()
    with memory_samples() as samples:
        trainer.save_checkpoint(wait=True)
    (added,) = trainer.group.all_reduce([max(samples) - before])

    step_seconds()
    published = threading.Event()
    trainer.io.on_checkpoint = lambda folder: published.set()
    pause_s = seconds_of(partial(trainer.save_checkpoint, wait=False))
    busy_steps = []
    while not trainer.group.any(published.is_set()):
        busy_steps.append(step_seconds())
    trainer.wait_for_checkpoint()
    if dist.get_rank() == 0:
        print(f"{parameters / 1e6:.0f}M parameters, a state of {state_bytes / GIB:.2f} GiB")
        print(f"A save adds {added / GIB:.2f} GiB over all ranks: {added / state_bytes:.2f} times the state.")
        print(f"It pauses training for {pause_s:.2f} s, and is published {sum(busy_steps):.1f} s later.")
        slowest_s = max(busy_steps, default=usual_s)
        lost_s = sum(busy_steps) - usual_s * len(busy_steps)
        print(f"A step takes {usual_s:.2f} s. During the write: up to {slowest_s:.2f} s, {lost_s:+.2f} s in all.")


def measure_resume(setup: Setup) -> None:
    trainer = setup.trainer(steps=10_000, starts=False)
    state_bytes = STATE_BYTES_PER_PARAMETER * sum(parameter.numel() for parameter in trainer.state.parameters)
    # The optimiser's moments come into being as they are loaded. They are state, and no cost of resuming.
    moment_bytes = state_bytes / 2 / (1 if setup.shard == "none" else setup.workers)
    before = settled_bytes()
    with memory_samples() as samples:
        seconds = seconds_of(trainer.start)
    assert trainer.state.step
    (added,) = trainer.group.all_reduce([max(samples) - before - moment_bytes])
    if dist.get_rank() == 0:
        print(f"Resuming adds {added / GIB:.2f} GiB over all ranks: {added / state_bytes:.2f} times the state.")
        print(f"It takes {seconds:.1f} s.")


def measure_run(setup: Setup, steps: int) -> None:
    trainer = setup.trainer(steps=steps, validate_every=2)
    first_step = trainer.state.step
    assert trainer.run()
    peaks = trainer.group.all_gather_object(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    if dist.get_rank() == 0:
        figures = ", ".join(f"{peak / GIB:.2f}" for peak in peaks)
        print(f"From step {first_step} to step {steps}, the workers' peaks are {figures} GiB.")


def measure_held(setup: Setup) -> None:
    """A tiny model goes first, so that the code which a step imports is not counted."""
    for each in (replace(setup, width=8), setup):
        before = settled_bytes()
        trainer = each.trainer(steps=10_000, starts=False)
        for batch in itertools.islice(trainer.io.batches(0), 2):
            trainer.step(batch)
    parameters = sum(parameter.numel() for parameter in trainer.state.parameters)
    held = trainer.group.all_gather_object((settled_bytes() - before) / parameters)
    if dist.get_rank() == 0:
        figures = ", ".join(f"{byte_count:.1f}" for byte_count in held)
        print(f"With {parameters / 1e6:.0f}M parameters, the workers hold {figures} bytes for each.")


def on_workers(setup: Setup, measure: Callable[[Setup], None]) -> None:
    """Each measurement gets new processes."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_work, args=(setup, measure, f"{folder}/store"), nprocs=setup.workers)


def _work(rank: int, setup: Setup, measure: Callable[[Setup], None], store: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(store, setup.workers), rank=rank, world_size=setup.workers)
    measure(setup)
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["costs", "peak", "held"])
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--shard", choices=["none", "optimizer", "full"], default="none")
    parser.add_argument("--width", type=int, default=2048, help="the width of the model's 12 blocks")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        setup = Setup(Path(folder), arguments.workers, arguments.shard, arguments.width)
        x = np.random.default_rng(0).normal(size=(160, 8)).astype(np.float32)
        pq.write_table(pa.table({"x": x.tolist(), "target": x[:, :2].tolist()}), setup.folder / "table.parquet")
        # The data is prepared once, before the workers look for it.
        setup.job(steps=1)
        if arguments.what == "costs":
            on_workers(setup, measure_save)
            on_workers(setup, measure_resume)
        elif arguments.what == "held":
            on_workers(setup, measure_held)
        else:
            on_workers(setup, partial(measure_run, steps=4))
            on_workers(setup, partial(measure_run, steps=6))


if __name__ == "__main__":
    main()
