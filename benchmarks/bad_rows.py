"""What a step with 1% bad rows costs in batches of 1,024, in healthy steps' time and in passes of the model."""

import argparse
import multiprocessing
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from raytrain_app.config.jobfile import read_job
from raytrain_app.data.plan import DataShard
from raytrain_app.engine.loop import Trainer
from raytrain_app.engine.trainer_io import TrainerIO
from raytrain_app.job.resolver import resolve

_BATCH_SIZE = 1024
_BAD_FRACTION = 0.01
# A row is bad if this is its first value.
_MARK = 7
_WIDTH = 256
_WARMUP_STEPS = 3
# Each case names the fault, and says whether the model has a BatchNorm.
_CASES = (("gradient", False), ("loss", False), ("gradient", True), ("activation", True))


class Model(nn.Module):
    """A perceptron that fails on the marked rows, and counts its passes."""

    def __init__(self, fault: str, batch_norm: bool) -> None:
        super().__init__()
        layers: list[nn.Module] = [nn.Linear(16, _WIDTH), nn.BatchNorm1d(_WIDTH) if batch_norm else nn.Identity()]
        for width in (_WIDTH, _WIDTH, 2):
            layers += [nn.SiLU(), nn.Linear(_WIDTH, width)]
        self.layers = nn.Sequential(*layers)
        self.fault = fault
        self.pass_sizes: list[int] = []

    def forward(self, x: Tensor) -> Tensor:
        self.pass_sizes.append(len(x))
        is_sound = (x[:, :1] != _MARK).float()
        output = self.layers(x / is_sound if self.fault == "activation" else x)
        if self.fault == "gradient":
            # The square root of 0 is finite, but its slope is not.
            return output * (0 * output + is_sound).sqrt()
        return output / is_sound


class Cost(NamedTuple):
    """The means over the steps of one run, on one rank."""

    seconds: float
    passes: float
    rows: float
    dropped: float


def _measure(folder: Path, case: tuple[str, bool], shard: DataShard, *, has_bad_rows: bool, steps: int) -> Cost:
    fault, batch_norm = case
    job = {
        "run": {"storage": str(folder / "runs")},
        "task": {
            "use": "supervised",
            "model": "benchmarks.bad_rows:Model",
            "model_args": {"fault": fault, "batch_norm": batch_norm},
        },
        "data": {"sources": [{"path": str(folder / f"{has_bad_rows}.npz")}], "validation": 0},
        "train": {"steps": _WARMUP_STEPS + steps + 1, "batch_size": _BATCH_SIZE},
    }
    resolved = resolve(read_job(job))
    batches = list(resolved.training_batches(shard, 0))
    trainer = Trainer(resolved.build_task(), resolved.config, torch.device("cpu"), TrainerIO(lambda step: []))
    model: Model = trainer.state.model  # type: ignore[assignment]
    dropped = 0
    start = 0.0
    for index, (batch, next_batch) in enumerate(pairwise(batches)):
        if index == _WARMUP_STEPS:
            model.pass_sizes.clear()
            dropped = 0
            start = time.process_time()
        dropped += trainer.step(batch, next_batch=next_batch).discarded_samples
    seconds = time.process_time() - start
    return Cost(seconds / steps, len(model.pass_sizes) / steps, sum(model.pass_sizes) / steps, dropped / steps)


def _run_rank(folder: Path, rank: int, world_size: int, steps: int) -> None:
    torch.set_num_threads(1)
    if world_size > 1:
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=world_size)
    shard = DataShard(rank, world_size)
    for case in _CASES:
        healthy = _measure(folder, case, shard, has_bad_rows=False, steps=steps)
        faulty = _measure(folder, case, shard, has_bad_rows=True, steps=steps)
        if rank == 0:
            fault, batch_norm = case
            print(
                f"| {world_size} | {fault} | {'yes' if batch_norm else 'no'} | {1000 * healthy.seconds:.1f} ms "
                f"| {faulty.seconds / healthy.seconds:.1f} | {faulty.passes:.1f} | {faulty.rows / healthy.rows:.1f} "
                f"| {faulty.dropped / _BATCH_SIZE:.2%} |",
                flush=True,
            )


def _write_tables(folder: Path) -> None:
    random = np.random.default_rng(0)
    x = random.normal(size=(20 * _BATCH_SIZE, 16)).astype(np.float32)
    target = x[:, 1:3].copy()
    np.savez(folder / "False.npz", x=x, target=target)
    x[random.choice(len(x), int(_BAD_FRACTION * len(x)), replace=False), 0] = _MARK
    np.savez(folder / "True.npz", x=x, target=target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    steps = parser.parse_args().steps
    print("| Ranks | Fault | BatchNorm | A healthy step's CPU time | Time | Passes | Rows | Dropped |")
    print("|---|---|---|---|---|---|---|---|", flush=True)
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _write_tables(folder)
        for world_size in (1, 2):
            ranks = [
                fork.Process(target=_run_rank, args=(folder, rank, world_size, steps)) for rank in range(world_size)
            ]
            for process in ranks:
                process.start()
            for process in ranks:
                process.join()
            if any(process.exitcode for process in ranks):
                raise SystemExit("A rank failed.")


if __name__ == "__main__":
    main()
