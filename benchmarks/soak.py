"""The demo's policy on two gloo ranks, with a fault in 5% of its steps."""

import argparse
import itertools
import statistics
import tempfile
import time
from collections import defaultdict
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist

from raytrain_app import demo
from raytrain_app.config.jobfile import read_job
from raytrain_app.data.plan import DataShard
from raytrain_app.engine.loop import Trainer
from raytrain_app.engine.trainer_io import TrainerIO
from raytrain_app.job.resolved import ResolvedJob
from raytrain_app.job.resolver import resolve

WORLD_SIZE = 2
FAULTS: dict[str, dict[str, Any]] = {
    "NaN input": {"kind": "nonfinite_input", "samples": 1},
    "NaN loss": {"kind": "nonfinite_loss", "samples": 1},
    "NaN gradient": {"kind": "nonfinite_grad", "samples": 1},
    "OOM in transfer": {"kind": "oom", "phase": "transfer"},
    "OOM in forward": {"kind": "oom", "phase": "forward"},
    "OOM in backward": {"kind": "oom", "phase": "backward"},
    "a sample that never fits": {"kind": "oom", "samples": 1},
}


def rank_main(rank: int, resolved: ResolvedJob, fault_by_step: dict[int, str], folder: str) -> None:
    """Trains one rank. Rank 0 then prints which samples were dropped, and the time that each kind of fault cost."""
    torch.set_num_threads(1)
    store = dist.FileStore(f"{folder}/store", WORLD_SIZE)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=WORLD_SIZE)
    trainer = Trainer(resolved.build_task(), resolved.config, torch.device("cpu"), TrainerIO(lambda step: []))
    num_steps = resolved.config.train.steps
    bad_sample_steps = {fault.step for fault in resolved.config.guard.faults if fault.rank == rank and fault.samples}
    seconds = defaultdict(list)
    memory = []
    clean_lost = 0
    bad_kept = 0
    batches = resolved.training_batches(DataShard(rank, WORLD_SIZE), steps_taken=0)
    for step, batch in enumerate(batches, start=1):
        start = time.perf_counter()
        result = trainer.step(batch)
        seconds[fault_by_step.get(step, "healthy")].append(time.perf_counter() - start)
        dropped_rows = set(range(len(batch))) - set(result.rows)
        # A fault that is injected into one sample takes the first row of the shard.
        bad_rows = {0} if step in bad_sample_steps else set()
        clean_lost += len(dropped_rows - bad_rows)
        bad_kept += len(bad_rows - dropped_rows)
        if step % (num_steps // 5) == 0:
            memory.append(psutil.Process().memory_info().rss >> 20)
    clean_lost, bad_kept = trainer.group.all_reduce([clean_lost, bad_kept])
    if rank == 0:
        healthy = statistics.median(seconds.pop("healthy"))
        print(f"{trainer.state.updates} updates in {num_steps} steps, {len(fault_by_step)} of them with a fault")
        print(f"clean samples lost: {clean_lost:.0f}; bad samples kept: {bad_kept:.0f}")
        print(f"resident memory of rank 0 after each fifth: {memory} MiB")
        print(f"healthy step: {1000 * healthy:.1f} ms. Median time lost to each fault:")
        for name in FAULTS:
            extra = statistics.median(seconds[name]) - healthy
            print(f"  {name:25} {1000 * extra:6.1f} ms  {extra / healthy:4.1f} steps  (n={len(seconds[name])})")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    steps = parser.parse_args().steps
    rng = np.random.default_rng(0)
    faulty_steps = rng.choice(np.arange(1, steps + 1), size=steps // 20, replace=False).tolist()
    fault_by_step = dict(zip(faulty_steps, itertools.cycle(FAULTS), strict=False))
    faults = []
    for step, name in fault_by_step.items():
        faults.append(FAULTS[name] | {"step": step, "rank": int(rng.integers(WORLD_SIZE))})
    with tempfile.TemporaryDirectory() as folder:
        job = read_job(demo.JOB_FILE, {"run.storage": folder, "train.steps": steps, "guard.faults": faults})
        torch.multiprocessing.spawn(rank_main, args=(resolve(job), fault_by_step, folder), nprocs=WORLD_SIZE)


if __name__ == "__main__":
    main()
