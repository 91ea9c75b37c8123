"""What it costs to read a source in place from a local S3 server.

`train` runs on two workers, on a dataset ten times the cache's limit. It reports the most that the cache held, and the
bytes that the server sent for each epoch, with the start and the validations. `start-up` compares a dataset with one
of ten times the shards.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from raytrain_app.config.jobfile import read_job
from raytrain_app.data.plan import DataShard
from raytrain_app.job.resolver import resolve
from tests.data.streaming.support import bytes_on_disk, write_shards
from tests.support import datasets, videos
from tests.support.jobs import lines
from tests.support.s3 import Bucket

FORMATS = ("parquet", "tar", "lerobot")
# A row takes 16 kB, as a small photograph does.
ROW_VALUES = 4000
BATCH_SIZE = 16
PATIENCE_S = 600.0


class CountingBucket(Bucket):
    """Adds up the bytes of all its answers, listings included."""

    sent_bytes = 0

    def _serve(self, environ: dict[str, Any], start_response: Any) -> Iterator[bytes]:
        for chunk in super()._serve(environ, start_response):
            self.sent_bytes += len(chunk)
            yield chunk


def write_dataset(folder: Path, kind: str, shards: int, rows: int) -> int:
    """Returns the dataset's size. A robot's shard is an episode, whose video is noise."""
    if kind == "lerobot":
        datasets.lerobot(folder, [rows] * shards)
        video_path = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
        videos.declare(folder, "observation.images.top", video_path=video_path)
        first = videos.video_file(folder, 0)
        videos.write_video(first, list(np.random.default_rng(0).integers(0, 256, (rows, 144, 192, 3), np.uint8)))
        for episode in range(1, shards):
            videos.video_file(folder, episode).parent.mkdir(parents=True, exist_ok=True)
            videos.video_file(folder, episode).hardlink_to(first)
    else:
        write_shards(folder, [rows] * shards, f".{kind}", width=ROW_VALUES)
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def write_job(folder: Path, kind: str, address: str, limit_bytes: float, train: dict[str, Any]) -> Path:
    task: dict[str, Any] = {"use": "supervised", "model_args": {"width": 16}}
    source: dict[str, Any] = {"path": address, "cache": False}
    if kind == "lerobot":
        task = {"use": "policy", "horizon": 4, "image_size": 32, "model_args": {"width": 32, "depth": 1}}
        source["cameras"] = ["top"]
    job = {
        "run": {"name": "run", "storage": str(folder / "runs")},
        "task": task,
        "data": {"local_cache_gb": limit_bytes / 1e9, "sources": [source]},
        "optim": {"lr": 1e-5},
        "train": {"batch_size": BATCH_SIZE, "log_every": 1, **train},
        "scaling": {"workers": 2, "gpu": False},
        "wandb": {"mode": "disabled"},
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    return folder / "job.yaml"


def measure_training(folder: Path, bucket: CountingBucket, kind: str, arguments: argparse.Namespace) -> None:
    size = write_dataset(folder / "data", kind, arguments.shards, arguments.rows)
    limit_bytes = size / 10
    length = {"epochs": arguments.epochs}
    if kind == "tar" and not arguments.count_tars:
        # Half of each of four tars is held out.
        length = {"steps": arguments.epochs * (arguments.shards - 2) * arguments.rows // BATCH_SIZE}
    job = write_job(folder, kind, bucket.upload(folder / "data", kind), limit_bytes, length)
    bucket.sent_bytes = 0

    peak_bytes = 0
    deadline = time.monotonic() + PATIENCE_S
    with subprocess.Popen([sys.executable, "-m", "raytrain_app", "train", job], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            if time.monotonic() > deadline:
                process.terminate()
            peak_bytes = max(peak_bytes, bytes_on_disk(folder / "cache"))
            time.sleep(0.05)
    if process.returncode:
        sys.exit(f"The run ended with status {process.returncode}.")
    epochs = max(row.get("epoch", 0) for row in lines(folder / "runs/run/metrics.jsonl"))
    print(
        f"{kind}: {size / 1e6:.0f} MB in {arguments.shards} shards, {epochs:.2f} epochs. The cache held at most "
        f"{peak_bytes / 1e6:.1f} of {limit_bytes / 1e6:.1f} MB. "
        f"The server sent {bucket.sent_bytes / size / epochs:.2f} times the dataset for each epoch."
    )


def measure_start_up(folder: Path, bucket: CountingBucket, kind: str, arguments: argparse.Namespace) -> None:
    limit_bytes = 0.0
    for shards in (arguments.shards, 10 * arguments.shards):
        own_folder = folder / str(shards)
        size = write_dataset(own_folder / "data", kind, shards, arguments.rows)
        limit_bytes = limit_bytes or size / 10
        address = bucket.upload(own_folder / "data", f"{kind}-{shards}")
        job = write_job(own_folder, kind, address, limit_bytes, {"steps": 100})
        figures = []
        for start in ("first", "later"):
            bucket.sent_bytes = 0
            # Each start is on a node with an empty cache. The later one finds what data.cache has remembered.
            environment = os.environ | {"XDG_CACHE_HOME": str(own_folder / start)}
            command = [sys.executable, "-m", "benchmarks.streaming", "first-batch", "--job", str(job)]
            output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
            figures.append(f"{start} start {output.strip()}, {bucket.sent_bytes / 1e6:.1f} MB read")
        print(f"{kind}, {shards} shards: {'; '.join(figures)}")


def load_first_batch(job: Path) -> None:
    """Runs in a process of its own. The time leaves out the first imports, and the memory includes them."""
    began_at = time.perf_counter()
    earlier_cpu_s = time.process_time()
    resolve(read_job(json.loads(job.read_text()))).training_batches(DataShard(), steps_taken=0).load(0, 1)
    # `getrusage` would give the peak of the parent, which holds the bucket.
    peak_mib = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
    cpu_s = time.process_time() - earlier_cpu_s
    print(f"{time.perf_counter() - began_at:.2f} s ({cpu_s:.2f} s of CPU), {peak_mib:.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["train", "start-up", "first-batch"])
    parser.add_argument("--format", choices=FORMATS, action="append", help="the default is all of them")
    parser.add_argument("--shards", type=int, default=80)
    parser.add_argument("--rows", type=int, help="the rows of each shard: 96 in `train`, and 24 in `start-up`")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--count-tars", action="store_true", help="set train.epochs on tars, and not train.steps")
    parser.add_argument("--job", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.what == "first-batch":
        load_first_batch(arguments.job)
        return
    arguments.rows = arguments.rows or (96 if arguments.what == "train" else 24)
    measure = measure_training if arguments.what == "train" else measure_start_up
    os.environ.update(AWS_ACCESS_KEY_ID="test", AWS_SECRET_ACCESS_KEY="test", AWS_EC2_METADATA_DISABLED="true")
    for kind in arguments.format or FORMATS:
        with tempfile.TemporaryDirectory() as name, closing(CountingBucket()) as bucket:
            os.environ["XDG_CACHE_HOME"] = str(Path(name, "cache"))
            measure(Path(name), bucket, kind, arguments)


if __name__ == "__main__":
    main()
