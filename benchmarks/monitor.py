"""The monitor actor under simulated workers. In each round, every worker sends one step's metrics in its own call."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import ray

from raytrain_app import demo
from raytrain_app.config.jobfile import read_job
from raytrain_app.config.schema import Ofu
from raytrain_app.core.metrics import Attempt, LossSums, RankMetrics, Term
from raytrain_app.runfolder.mirror import LocalMirror
from raytrain_app.runtime.cluster.connection import connected
from raytrain_app.runtime.cluster.nodes import WorkerLocation
from raytrain_app.runtime.monitor.actor import start_monitor
from raytrain_app.telemetry.stats import MetricSchema
from raytrain_app.telemetry.wandb_sink import WandbRun
from raytrain_app.utils.storage import Location

ROBOTS = [f"robot{number}" for number in range(8)]


def worker_metrics(step: int, rank: int, world_size: int) -> RankMetrics:
    counts = {
        f"{tag}_{unit}/{name}": step
        for tag in ("embodiment", "source")
        for unit in ("samples", "tokens")
        for name in ROBOTS
    }
    return RankMetrics(
        step=step,
        rank=rank,
        world_size=world_size,
        train=LossSums(np.ones(8), np.ones((8, 1)), np.ones((8, 1))),
        counts=counts,
        node=f"node{rank // 8}",
        work_done={"steps": 10, "samples": 80},
        seconds={"data_wait": 0.01, "compute": 0.9, "communication": 0.09},
    )


def cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=200)
    arguments = parser.parse_args()
    world_size = arguments.workers
    rounds = arguments.rounds
    round_seconds = []
    memory_mib = []
    with tempfile.TemporaryDirectory() as folder, connected(None):
        schema = MetricSchema(
            ROBOTS, [Term("action", "action")], batch_size=8 * world_size, training_rows=10**9, validation_rows=0
        )
        wandb = WandbRun.from_job(read_job(demo.JOB_FILE, {"wandb.mode": "offline"}), "benchmark", epochs=1)
        monitor = start_monitor(LocalMirror(Location.of(folder), Path(folder)), schema, wandb, Ofu())
        attempt = Attempt("only", 0, world_size, 0, "")
        locations = [WorkerLocation(rank, node_id="", node_name="", gpu_uuid=None) for rank in range(world_size)]
        incarnation = ray.get(monitor.record_metrics.remote(attempt, locations[0], [], "")).incarnation
        children = psutil.Process().children(recursive=True)
        process = next(child for child in children if "ray::Monitor" in " ".join(child.cmdline()))
        cpu_at_start = cpu_seconds(process)
        for number in range(1, rounds + 1):
            started_at = time.perf_counter()
            step = arguments.steps * number // rounds
            calls = []
            for location in locations:
                metrics = worker_metrics(step, location.rank, world_size)
                calls.append(monitor.record_metrics.remote(attempt, location, [metrics], incarnation))
            ray.get(calls)
            ray.get(monitor.publish.remote())
            round_seconds.append(time.perf_counter() - started_at)
            if number % (rounds // 5) == 0:
                memory_mib.append(process.memory_info().rss >> 20)
        cpu_per_round = (cpu_seconds(process) - cpu_at_start) / rounds
        rows = len(Path(folder, "metrics.jsonl").read_text().splitlines())
        ray.get(monitor.close.remote("finished"))
    print(f"{rows} rows from {rounds} rounds of {world_size} workers, over {arguments.steps:,} steps")
    print(f"a round takes {np.median(round_seconds):.2f} s (slowest {max(round_seconds):.2f})")
    print(f"and {cpu_per_round:.2f} s of the monitor's CPU")
    print(f"the monitor's resident memory after each fifth: {memory_mib} MiB")


if __name__ == "__main__":
    main()
