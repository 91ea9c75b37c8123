"""How fast Ray Data supplies batches, beside a torch DataLoader that does the same work on the same cores.

Nothing trains, so loading is the limit. The two take turns, and each figure is the median of the turns.
"""

import argparse
import io
import os
import statistics
import tempfile
import time
from collections.abc import Iterator, Sized
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from PIL import Image

from benchmarks.photographs import AUGMENT, PillowPhotographs, resolve_job, write_jpegs, write_robot
from raytrain_app.config.references import search_path
from raytrain_app.core.metrics import BATCHES_FROM_RAY_DATA, BATCHES_LOADED
from raytrain_app.data.plan import DataShard
from raytrain_app.data.store import RAGGED, end_column
from raytrain_app.job.resolved import ResolvedJob
from raytrain_app.runtime.cluster import connection
from raytrain_app.runtime.loading.loaders import Loaders
from raytrain_app.runtime.loading.task import UserCode

BATCH_SIZE = 32
SIDE = 224
PICTURES = 320
STEPS = 10**6
CORES = len(os.sched_getaffinity(0))
# What was loaded ahead during the other's turn is used up in this time, which is not counted.
SETTLING_S = 3.0


class Turn(NamedTuple):
    samples_per_s: float
    # This is the CPU time of all threads of this process, which stands for the trainer's.
    own_ms_per_batch: float


class Work(NamedTuple):
    job: ResolvedJob
    dataset: torch.utils.data.Dataset[Any]


class CameraFrames(torch.utils.data.Dataset[Any]):
    """Decodes the JPEGs that raytrain has prepared, so both sides decode the same bytes."""

    def __init__(self, job: ResolvedJob) -> None:
        self._jpegs = []
        for store in job.mixture.sources[0].cameras.values():
            name = next(name for name in store.input_names if name.endswith(RAGGED))
            self._jpegs.append(np.split(store.arrays[name], store.arrays[end_column(name)][:-1]))

    def __len__(self) -> int:
        return len(self._jpegs[0])

    def __getitem__(self, row: int) -> np.ndarray:
        frames = [np.asarray(Image.open(io.BytesIO(jpegs[row]))) for jpegs in self._jpegs]
        return np.stack([frame.transpose(2, 0, 1) for frame in frames])


def cameras(folder: Path) -> Work:
    names = write_robot(folder / "robot", write_jpegs(folder / "jpegs", PICTURES))
    source = {"path": str(folder / "robot"), "cameras": names}
    job = resolve_job(folder, [source], {"task": {"use": "policy", "image_size": SIDE}, "train.steps": STEPS})
    return Work(job, CameraFrames(job))


def photographs(folder: Path) -> Work:
    files = write_jpegs(folder / "jpegs", PICTURES)
    overrides = {"data.image_size": SIDE, "data.augment": AUGMENT, "train.steps": STEPS}
    return Work(resolve_job(folder, [{"path": str(folder / "jpegs")}], overrides), PillowPhotographs(files))


def torch_batches(dataset: Any) -> Iterator[Sized]:
    sampler = torch.utils.data.RandomSampler(dataset, replacement=True, num_samples=10**9)
    return iter(torch.utils.data.DataLoader(dataset, BATCH_SIZE, sampler=sampler, num_workers=CORES))


def take_turn(batches: Iterator[Sized], seconds: float) -> Turn:
    def consume(seconds: float) -> int:
        count = 0
        deadline = time.perf_counter() + seconds
        while time.perf_counter() < deadline:
            next(batches)
            count += 1
        return count

    consume(SETTLING_S)
    began_at = time.perf_counter()
    cpu_began_at = time.process_time()
    count = consume(seconds)
    turn = Turn(
        samples_per_s=count * BATCH_SIZE / (time.perf_counter() - began_at),
        own_ms_per_batch=1000 * (time.process_time() - cpu_began_at) / count,
    )
    # The loaders go on until they have filled their buffers.
    time.sleep(SETTLING_S)
    return turn


def describe(turns: list[Turn]) -> str:
    rate = statistics.median(turn.samples_per_s for turn in turns) / CORES
    own_ms = statistics.median(turn.own_ms_per_batch for turn in turns)
    return f"{rate:,.0f} samples a second for each of {CORES} cores, and {own_ms:.2f} ms a batch in this process"


def main() -> None:
    works = {"cameras": cameras, "photographs": photographs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=works)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=8)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        work = works[arguments.what](Path(folder))
        # The DataLoader forks its processes before Ray has started any thread.
        reference = torch_batches(work.dataset)
        with connection.connected(None):
            stream = work.job.training_batches(DataShard(), steps_taken=0)
            loaders = Loaders(stream, UserCode(search_path(), cloudpickle.dumps({})), cpus=CORES, loaders=None)
            batches = loaders.training_batches(stream)
            # The loaders start during this turn.
            take_turn(batches, arguments.seconds)
            loaders.take_counts()
            ours = []
            theirs = []
            for _ in range(arguments.turns):
                ours.append(take_turn(batches, arguments.seconds))
                theirs.append(take_turn(reference, arguments.seconds))
            counts = loaders.take_counts()
            loaders.close()
    ratios = [our.samples_per_s / their.samples_per_s for our, their in zip(ours, theirs, strict=True)]
    print(f"Ray Data, which loaded {counts[BATCHES_FROM_RAY_DATA] / counts[BATCHES_LOADED]:.0%}: {describe(ours)}")
    print(f"DataLoader: {describe(theirs)}")
    print(f"The ratio is {statistics.median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}.")


if __name__ == "__main__":
    main()
