"""The demo's policy on two gloo ranks, with a fault in 5% of its steps."""

import argparse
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
from raytrain_app.data.prepare import run_in_process
from raytrain_app.engine.loop import Trainer
from raytrain_app.engine.trainer_io import TrainerIO
from raytrain_app.job.resolved import ResolvedJob
from raytrain_app.job.resolver import JobResolver

WORLD = 2
FAULTS: dict[str, dict[str, Any]] = {
    "NaN input": {"kind": "nonfinite_input", "samples": 1},
    "NaN loss": {"kind": "nonfinite_loss", "samples": 1},
    "NaN gradient": {"kind": "nonfinite_grad", "samples": 1},
    "OOM in transfer": {"kind": "oom", "phase": "transfer"},
    "OOM in forward": {"kind": "oom", "phase": "forward"},
    "OOM in backward": {"kind": "oom", "phase": "backward"},
    "a sample that never fits": {"kind": "oom", "samples": 1},
}


def rank_main(rank: int, resolved: ResolvedJob, names: dict[int, str], folder: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", WORLD), rank=rank, world_size=WORLD)
    trainer = Trainer(resolved.build_task(), resolved.config, torch.device("cpu"), TrainerIO(lambda step: []))
    spoilt = {fault.step for fault in resolved.config.guard.faults if fault.rank == rank and fault.samples}
    seconds, memory, clean_lost, bad_kept = defaultdict(list), [], 0, 0
    for step, batch in enumerate(resolved.training_batches(DataShard(rank, WORLD), 0), 1):
        start = time.perf_counter()
        outcome = trainer.step(batch)
        seconds[names.get(step, "healthy")].append(time.perf_counter() - start)
        lost, bad = set(range(len(batch))) - set(outcome.rows), {0} if step in spoilt else set()
        clean_lost, bad_kept = clean_lost + len(lost - bad), bad_kept + len(bad - lost)
        if step % (resolved.config.train.steps // 5) == 0:
            memory.append(psutil.Process().memory_info().rss >> 20)
    clean_lost, bad_kept = trainer.group.sum([clean_lost, bad_kept])
    if rank == 0:
        healthy = statistics.median(seconds.pop("healthy"))
        print(
            f"{trainer.state.updates} updates in {resolved.config.train.steps} steps, {len(names)} of them with a fault"
        )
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
    random = np.random.default_rng(0)
    chosen = random.choice(np.arange(1, steps + 1), steps // 20, replace=False).tolist()
    names = {step: list(FAULTS)[position % len(FAULTS)] for position, step in enumerate(chosen)}
    faults = [FAULTS[name] | {"step": step, "rank": int(random.integers(WORLD))} for step, name in names.items()]
    with tempfile.TemporaryDirectory() as folder:
        resolver = JobResolver(
            read_job(demo.JOB_FILE, {"run.storage": folder, "train.steps": steps, "guard.faults": faults})
        )
        resolver.prepare(run_in_process)
        torch.multiprocessing.spawn(rank_main, (resolver.resolve(), names, folder), WORLD)


if __name__ == "__main__":
    main()
