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
from typing import Any

import torch

from raytrain_app import demo
from raytrain_app.config.jobfile import read_job
from raytrain_app.data.plan import DataShard
from raytrain_app.engine.loop import Trainer
from raytrain_app.engine.trainer_io import TrainerIO
from raytrain_app.job.resolver import resolve
from raytrain_app.models.policy import Inputs, PolicyNetwork
from raytrain_app.utils.storage import Location


def stamped(embodiments: dict[str, tuple[int, int]], horizon: int, inputs: Inputs, stamps: str) -> PolicyNetwork:
    """Returns the default policy. After its first step, it creates a file in `stamps` that is named after its pid."""
    model = PolicyNetwork(embodiments, horizon, inputs)
    forward_passes = itertools.count(1)

    def stamp(*_: Any) -> None:
        # The second forward pass shows that the first step is complete.
        if next(forward_passes) == 2:
            Path(stamps, str(os.getpid())).touch()

    model.register_forward_pre_hook(stamp)
    return model


class Run:
    """A running demo, which is watched through the stamp files that its workers create."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def stamps(self) -> set[Path]:
        return set((self.folder / "stamps").iterdir())

    def wait_for_new_worker(self, old_stamps: set[Path]) -> float:
        """Waits until a new worker has taken its first step, and returns the time at which it did."""
        deadline = time.time() + 180
        while True:
            new_stamps = self.stamps() - old_stamps
            if new_stamps:
                return min(stamp.stat().st_mtime for stamp in new_stamps)
            if time.time() > deadline:
                raise TimeoutError((self.folder / "output").read_text())
            time.sleep(0.1)

    def kill_worker(self) -> None:
        newest_stamp = max(self.stamps(), key=lambda stamp: stamp.stat().st_mtime)
        os.kill(int(newest_stamp.name), signal.SIGKILL)

    def time_recovery(self, cause_failure: Callable[[], None]) -> float:
        """Returns the seconds from a failure to the first step of a new worker."""
        old_stamps = self.stamps()
        start = time.time()
        cause_failure()
        return self.wait_for_new_worker(old_stamps) - start


@contextmanager
def running(*overrides: str, **environment: str) -> Iterator[Run]:
    """Starts an endless demo and waits for its first step. When the block ends, stops it and prints its goodput."""
    with tempfile.TemporaryDirectory() as name, Path(name, "output").open("w") as output:
        run = Run(Path(name))
        (run.folder / "stamps").mkdir()
        job = [f"run.storage={name}", "run.name=run", "train.steps=10000000", "train.validate_every=2000"]
        job += ["task.model=benchmarks.recovery:stamped", f"task.model_args.stamps={name}/stamps", *overrides]
        command = [sys.executable, "-m", "raytrain_app", "demo", *job]
        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | environment)
        try:
            run.wait_for_new_worker(old_stamps=set())
            yield run
        finally:
            process.terminate()
            process.wait(120)
        summary = json.loads((run.folder / "run/summary.json").read_text())
        badput = ", ".join(f"{cause} {fraction:.1%}" for cause, fraction in summary["badput"].items())
        counts = f"{summary['steps']} steps, {summary['restarts']} restarts"
        print(f"  {counts}, goodput {summary['goodput']:.1%} ({badput})")


def print_recovery_times(failure: str, seconds: list[float]) -> None:
    rounded = [round(value, 1) for value in seconds]
    print(f"{failure} to the next step: median {statistics.median(seconds):.1f} s of {rounded}")


def goodput(minutes: float, minutes_between_kills: float) -> None:
    # The small amount that is subtracted leaves out a kill at the very end of the run.
    num_kills = int(minutes / minutes_between_kills - 1e-9)
    with running("scaling.max_failures=null") as run:
        start = time.time()
        seconds = []
        for kill in range(1, num_kills + 1):
            time.sleep(max(0, start + 60 * minutes_between_kills * kill - time.time()))
            seconds.append(run.time_recovery(run.kill_worker))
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
                time.sleep(12)
                seconds.append(run.time_recovery(lambda: cluster.remove_node(nodes.pop(0), allow_graceful=False)))
                # The run restarts to use the new node, and the next round must wait for that.
                run.time_recovery(lambda: nodes.append(cluster.add_node(num_cpus=1)))
            print_recovery_times("A lost node", seconds)
    finally:
        cluster.shutdown()


def pause() -> None:
    """Prints how long the loop pauses for a checkpoint, when it does not have to wait for the previous one."""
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
        print(f"Pause per checkpoint, {parameters / 1e6:.1f}M parameters: {1000 * statistics.median(pauses):.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["goodput", "node", "pause"])
    parser.add_argument("--minutes", type=float, default=10, help="goodput: the run's length")
    parser.add_argument("--every", type=float, default=3, help="goodput: minutes between kills")
    arguments = parser.parse_args()
    if arguments.what == "goodput":
        goodput(arguments.minutes, arguments.every)
    elif arguments.what == "node":
        lost_node()
    else:
        pause()


if __name__ == "__main__":
    main()
