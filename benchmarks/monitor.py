"""The monitor actor under simulated workers. Each round is one report from every worker, in a call of its own."""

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


def report(step: int, rank: int, world_size: int) -> RankMetrics:
    counts = {
        f"{tag}_{unit}/{name}": step
        for tag in ("embodiment", "source")
        for unit in ("samples", "tokens")
        for name in ROBOTS
    }
    sums = LossSums(np.ones(8), np.ones((8, 1)), np.ones((8, 1)))
    seconds, done = {"data_wait": 0.01, "compute": 0.9, "communication": 0.09}, {"steps": 10, "samples": 80}
    return RankMetrics(step, rank, world_size, sums, counts=counts, node=f"node{rank // 8}", done=done, seconds=seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=200)
    arguments = parser.parse_args()
    world_size, rounds = arguments.workers, arguments.rounds
    with tempfile.TemporaryDirectory() as folder, connected(None):
        schema = MetricSchema(ROBOTS, [Term("action", "action")], 8 * world_size, 10**9, 0)
        wandb = WandbRun.of(read_job(demo.JOB_FILE, {"wandb.mode": "offline"}), "benchmark", 1)
        monitor = start_monitor(LocalMirror(Location.of(folder), Path(folder)), schema, wandb, Ofu())
        attempt, places = (
            Attempt("only", 0, world_size, 0, ""),
            [WorkerLocation(rank, "", "", None) for rank in range(world_size)],
        )
        incarnation = ray.get(monitor.record.remote(attempt, places[0], [], "")).incarnation
        process = next(each for each in psutil.Process().children(True) if "ray::Monitor" in " ".join(each.cmdline()))
        seconds, memory, cpu = [], [], sum(process.cpu_times()[:2])
        for number in range(1, rounds + 1):
            start, step = time.perf_counter(), arguments.steps * number // rounds
            ray.get(
                [monitor.record.remote(attempt, p, [report(step, p.rank, world_size)], incarnation) for p in places]
            )
            ray.get(monitor.publish.remote())
            seconds.append(time.perf_counter() - start)
            if number % (rounds // 5) == 0:
                memory.append(process.memory_info().rss >> 20)
        cpu = (sum(process.cpu_times()[:2]) - cpu) / rounds
        rows = len(Path(folder, "metrics.jsonl").read_text().splitlines())
        ray.get(monitor.close.remote("finished"))
    print(f"{rows} rows from {rounds} rounds of {world_size} reports, over {arguments.steps:,} steps")
    print(
        f"a round takes {np.median(seconds):.2f} s (slowest {max(seconds):.2f}), and {cpu:.2f} s of the monitor's CPU"
    )
    print(f"the monitor's resident memory after each fifth: {memory} MiB")


if __name__ == "__main__":
    main()
