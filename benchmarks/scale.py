"""Large data and long runs: preparation, start-up, memory, resuming, and the data pipeline alone."""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from raytrain_app.config.jobfile import read_job
from raytrain_app.data.plan import DataShard
from raytrain_app.data.prepare import run_in_process
from raytrain_app.engine.checkpoint import checkpoints
from raytrain_app.job.resolver import JobResolver
from raytrain_app.runtime.cluster import connection
from raytrain_app.runtime.worker import ingest
from raytrain_app.telemetry.progress import Progress
from raytrain_app.utils.storage import Location

_EPISODE, _FILE, _WIDTH = 250, 250_000, 14
_ROLES = {"raytrain_app": "driver", "RayTrainWorker": "worker", "Monitor": "monitor", "IDLE": "data", "Map": "data"}


def job_on(folder: Path, frames: int) -> Path:
    """A two-armed robot's LeRobot v3.0 dataset of random walks, and a job for it."""
    root, random = folder / str(frames), np.random.default_rng(0)
    for part in ("data", "meta/episodes"):
        (root / part).mkdir(parents=True)
    for number, first in enumerate(range(0, frames, _FILE)):
        state = random.standard_normal((_FILE // _EPISODE, _EPISODE, _WIDTH), np.float32).cumsum(1)
        vectors = {"observation.state": state, "action": np.roll(state, -1, 1)}
        columns = {name: pa.FixedSizeListArray.from_arrays(each.ravel(), _WIDTH) for name, each in vectors.items()}
        episode, frame = np.divmod(np.arange(first, first + _FILE), _EPISODE)
        pq.write_table(
            pa.table(columns | {"episode_index": episode, "frame_index": frame}), root / f"data/{number}.parquet"
        )
    episodes = np.arange(frames // _EPISODE)
    places = {"data/chunk_index": 0 * episodes, "data/file_index": episodes * _EPISODE // _FILE}
    pq.write_table(
        pa.table({"episode_index": episodes, "length": 0 * episodes + _EPISODE} | places),
        root / "meta/episodes/0.parquet",
    )
    (root / "meta/info.json").write_text(json.dumps({"codebase_version": "v3.0", "data_path": "data/{file}.parquet"}))
    job = {"run": {"storage": str(folder)}, "task": {"use": "policy"}, "scaling": {"workers": 2}}
    data = {"validation": 0, "sources": [{"path": str(root)}]}
    (file := folder / f"{frames}.yaml").write_text(json.dumps(job | {"data": data}))
    return file


class Run:
    """`raytrain train`, with the time of each line that it prints and the private memory of each kind of process."""

    def __init__(self, job: Path, name: str, *overrides: str, until: str | None = None) -> None:
        command = [sys.executable, "-m", "raytrain_app", "train", str(job), f"run.name={name}", *overrides]
        self.folder, self.lines = job.parent / name, list[tuple[float, str]]()
        self.memory: dict[str, list[tuple[float, float]]] = defaultdict(list)
        self._start, self._process = time.time(), psutil.Popen(command, stdout=subprocess.PIPE, text=True)
        watcher = threading.Thread(target=self._watch)
        watcher.start()
        for line in self._process.stdout:
            self.lines.append((time.time() - self._start, line))
            if until and until in line:
                for process in [*self._process.children(recursive=True), self._process]:
                    with suppress(psutil.Error):
                        process.kill()
                break
        if self._process.wait() and not until:
            sys.exit("".join(line for _, line in self.lines))
        watcher.join()

    def _watch(self) -> None:
        with suppress(psutil.NoSuchProcess):
            while self._process.status() != psutil.STATUS_ZOMBIE:
                now: dict[str, float] = defaultdict(float)
                for process in [self._process, *self._process.children(recursive=True)]:
                    with suppress(psutil.Error):
                        title, sizes = " ".join(process.cmdline()[:3]), process.memory_info()
                        if role := next((role for word, role in _ROLES.items() if word in title), None):
                            now[role] = max(now[role], (sizes.rss - sizes.shared) / 2**20)
                for role, size in now.items():
                    self.memory[role].append((time.time() - self._start, size))
                preparing = self.lines and "Preparing" in self.lines[-1][1]
                time.sleep(0.05 if preparing else 1)  # a piece is read in a fraction of a second

    def at(self, words: str) -> float:
        return next(seconds for seconds, line in self.lines if words in line)

    def peaks(self, first: float = 0, last: float = float("inf")) -> str:
        sizes = {role: [size for at, size in each if first <= at <= last] for role, each in self.memory.items()}
        return ", ".join(f"{role} {max(each):.0f}" for role, each in sorted(sizes.items()) if each)

    def steady(self, key: str) -> list[float]:
        """Over the second half of the run."""
        rows = [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]
        return [row[key] for row in rows[len(rows) // 2 :] if key in row]


def sizes(folder: Path) -> None:
    for frames in (1_000_000, 10_000_000):
        run = Run(job_on(folder, frames), f"run-{frames}", "train.steps=1600")
        prepared = run.at("rows to train on") - run.at("Preparing")
        step = 1000 / statistics.harmonic_mean(run.steady("train/steps_per_sec"))
        print(f"{frames:,} frames: prepared in {prepared:.1f} s, {step:.1f} ms a step,")
        print(f"  data wait {statistics.fmean(run.steady('time/data_wait')):.2f}%, peak private MiB: {run.peaks()}")


def start_up(folder: Path) -> None:
    job, far = job_on(folder, 1_000_000), 10_000_000
    run = Run(job, "far", "train.steps=10")
    files = checkpoints.Checkpoints(Location.of(run.folder / "checkpoints"), 3)
    _, snapshot = files.newest(print)
    snapshot.values["state"]["step"] = far
    files.save(snapshot, lambda: None, lambda folder: None)
    files.wait()
    row = json.loads((run.folder / "metrics.jsonl").read_text().splitlines()[-1])
    text = json.dumps(row | {"global_step": "STEP"}) + "\n"
    with (run.folder / "metrics.jsonl").open("a") as file:
        file.writelines(text.replace('"STEP"', str(step)) for step in range(20, far + 1, 10))
        file.flush()
        os.fsync(file.fileno())  # as a real run would have long ago
    replace(Progress.load(run.folder), step=far).save(run.folder)  # else those rows would be taken back as undone
    times: dict[str, list[float]] = defaultdict(list)
    for number, (what, name) in itertools.product(range(3), (("A new run", "new"), (f"Resumed at {far:,}", "far"))):
        overrides = [f"train.steps={2 * far}", "train.log_every=1", "checkpoint.every_minutes=null"]
        started = Run(job, name if name == "far" else f"new-{number}", *overrides, until="steps/s")
        times[what].append(round(started.at("steps/s"), 1))
    for what, seconds in times.items():
        print(f"{what}: the first step is shown after {statistics.median(seconds)} s, the median of {seconds}")


def long_run(folder: Path) -> None:
    small = ["task.model_args={width: 16, depth: 1}", "train.batch_size=32", "scaling.workers=1"]
    run = Run(job_on(folder, 1_000_000), "long", "train.steps=50000", *small)
    first, last = run.at("steps/s"), run.at("step 50,000/")
    for tenth in (1, 4, 9):
        window = (first + (last - first) * (tenth + end) / 10 for end in (0, 1))
        print(f"Peak private MiB from about step {5000 * tenth:,} on: {run.peaks(*window)}")


def pipeline(folder: Path) -> None:
    resolver = JobResolver(read_job(job_on(folder, 1_000_000), {"train.steps": 10**6, "train.batch_size": 256}))
    resolver.prepare(run_in_process)
    with connection.connected(None):
        batches = ingest.batches(resolver.resolve().training_batches(DataShard(), 0), tasks=2)
        for seconds in (12, 10):  # the first is for Ray Data to start
            start, count = time.time(), 0
            while time.time() - start < seconds:
                count += len(next(batches))
        print(f"The pipeline alone: {count / (time.time() - start):,.0f} samples a second")
        time.sleep(3)  # for its thread to fill its queue and wait, or it would start another Ray


def main() -> None:
    parts = {"sizes": sizes, "start": start_up, "long": long_run, "pipeline": pipeline}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=parts)
    with tempfile.TemporaryDirectory() as folder:
        parts[parser.parse_args().what](Path(folder))


if __name__ == "__main__":
    main()
