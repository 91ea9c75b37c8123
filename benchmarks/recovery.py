"""What a lost worker or node costs, on the demo's job."""

import argparse
import itertools
import json
import os
import secrets
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch

from benchmarks.updates import Update, UpdateLog
from raytrain_app import demo
from raytrain_app.config.jobfile import read_job
from raytrain_app.data.plan import DataShard
from raytrain_app.engine.loop import Trainer
from raytrain_app.engine.trainer_io import TrainerIO
from raytrain_app.job.resolver import resolve
from raytrain_app.utils.storage import Location

_DEADLINE_S = 180
# A run has recovered only if it also gets through this many steps after the first.
_STEPS_AFTER_RECOVERY = 10


class Run:
    """A running demo, which is watched through the log of its optimiser steps."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.log = UpdateLog(folder / "updates")

    def wait_for(self, condition: Callable[[Update], bool]) -> Update:
        """Returns the first update from now on that meets the condition."""
        deadline = time.time() + _DEADLINE_S
        seen = len(self.log.read())
        while time.time() < deadline:
            time.sleep(0.1)
            updates = self.log.read()
            for update in updates[seen:]:
                if condition(update):
                    return update
            seen = len(updates)
        raise TimeoutError((self.folder / "output").read_text())

    def kill_worker(self, rank: int) -> None:
        pid = next(update.pid for update in reversed(self.log.read()) if update.rank == rank)
        os.kill(pid, signal.SIGKILL)

    def time_recovery(self, cause_failure: Callable[[], None]) -> float:
        """Returns the seconds from a failure to the end of the first step that had not begun by then."""
        start = time.time()
        cause_failure()
        self.wait_for(lambda update: True)
        last_number = max(update.number for update in self.log.read() if update.time < start)
        self.wait_for(lambda update: update.number > last_number + _STEPS_AFTER_RECOVERY)
        # A step that was under way may have ended without the lost worker's help, so the next one is timed.
        return next(update.time for update in self.log.read() if update.number == last_number + 2) - start

    def print_steps(self) -> None:
        updates = self.log.read()
        times_by_number: dict[int, float] = {}
        for update in updates:
            times_by_number.setdefault(update.number, update.time)
        # Two ranks make each update, so it counts as repeated only if the same rank makes it again.
        repeated = len(updates) - len({(update.rank, update.number) for update in updates})
        intervals = [later - earlier for earlier, later in itertools.pairwise(times_by_number.values())]
        longest = ", ".join(f"{seconds:.1f}" for seconds in sorted(intervals, reverse=True)[:8])
        print(f"  {repeated} updates were repeated. The longest pauses between steps, in seconds: {longest}")


@contextmanager
def running(*overrides: str, **environment: str) -> Iterator[Run]:
    """Starts an endless demo and waits for its first step. When the block ends, stops it and prints its goodput."""
    with tempfile.TemporaryDirectory() as name, Path(name, "output").open("w") as output:
        run = Run(Path(name))
        job = [f"run.storage={name}", "run.name=run", "train.steps=10000000", "train.validate_every=2000"]
        job += ["task.model=benchmarks.updates:policy", f"task.model_args.log={name}/updates", *overrides]
        command = [sys.executable, "-m", "raytrain_app", "demo", *job]
        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | environment)
        try:
            run.wait_for(lambda update: True)
            yield run
        finally:
            process.terminate()
            process.wait(120)
        summary = json.loads((run.folder / "run/summary.json").read_text())
        badput = ", ".join(f"{cause} {fraction:.1%}" for cause, fraction in summary["badput"].items())
        counts = f"{summary['steps']} steps, {summary['restarts']} restarts"
        print(f"  {counts}, goodput {summary['goodput']:.1%} ({badput})")
        run.print_steps()


def print_recovery_times(failure: str, seconds: list[float]) -> None:
    rounded = [round(value, 2) for value in seconds]
    print(f"{failure} to the next step: median {statistics.median(seconds):.2f} s of {rounded}")


def goodput(minutes: float, minutes_between_kills: float, workers: str) -> None:
    """Kills rank 0 and rank 1 in turn."""
    # The small amount that is subtracted leaves out a kill at the very end of the run.
    num_kills = int(minutes / minutes_between_kills - 1e-9)
    with running(f"scaling.workers={workers}") as run:
        start = time.time()
        seconds = []
        for kill in range(num_kills):
            time.sleep(max(0, start + 60 * minutes_between_kills * (kill + 1) - time.time()))
            run.wait_for(lambda update: update.world_size == 2)
            seconds.append(run.time_recovery(partial(run.kill_worker, rank=kill % 2)))
        time.sleep(max(0, start + 60 * minutes - time.time()))
        print_recovery_times("A killed worker", seconds)


def lost_node() -> None:
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())
    from ray.cluster_utils import Cluster

    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
    try:
        nodes = [cluster.add_node(num_cpus=1) for _ in range(2)]
        seconds = []
        with running("scaling.workers=[1,2]", RAY_ADDRESS=cluster.address) as run:
            for _ in range(3):
                time.sleep(10)
                seconds.append(run.time_recovery(lambda: cluster.remove_node(nodes.pop(0), allow_graceful=False)))
                nodes.append(cluster.add_node(num_cpus=1))
                run.wait_for(lambda update: update.world_size == 2)
            print_recovery_times("A lost node", seconds)
    finally:
        cluster.shutdown()


def pause() -> None:
    """Prints how long the loop pauses for a run's last checkpoint, for which it also waits for the write."""
    torch.set_num_threads(1)
    for model_args in ({}, {"width": 2048, "depth": 12}):
        with tempfile.TemporaryDirectory() as folder:
            overrides = {"run.storage": folder, "task.model_args": model_args, "train.batch_size": 8}
            pauses = []
            for steps in range(1, 4):
                resolved = resolve(read_job(demo.JOB_FILE, overrides | {"train.steps": steps, "data.validation": 0}))
                run_folder = Location.of(folder) / str(steps)
                io = TrainerIO(partial(resolved.training_batches, DataShard()), folder=run_folder)
                trainer = Trainer(resolved.build_task(), resolved.config, torch.device("cpu"), io)
                trainer.run()
                pauses.append(trainer.meter.counts["seconds/checkpoint"])
        parameters = sum(parameter.numel() for parameter in trainer.state.parameters)
        print(f"Last checkpoint, {parameters / 1e6:.1f}M parameters: {1000 * statistics.median(pauses):.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["goodput", "node", "pause"])
    parser.add_argument("--minutes", type=float, default=10, help="goodput: the run's length")
    parser.add_argument("--every", type=float, default=3, help="goodput: minutes between kills")
    parser.add_argument("--workers", default="[1,2]", help="goodput: scaling.workers, which must allow two")
    arguments = parser.parse_args()
    if arguments.what == "goodput":
        goodput(arguments.minutes, arguments.every, arguments.workers)
    elif arguments.what == "node":
        lost_node()
    else:
        pause()


if __name__ == "__main__":
    main()
