"""What a lost worker or node costs, on the demo's job."""

import argparse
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
from raytrain_app.data.prepare import run_in_process
from raytrain_app.engine.loop import Trainer
from raytrain_app.engine.trainer_io import TrainerIO
from raytrain_app.job.resolver import JobResolver
from raytrain_app.models.policy import Inputs, PolicyNetwork
from raytrain_app.utils.storage import Location


def stamped(embodiments: dict[str, tuple[int, int]], horizon: int, inputs: Inputs, stamps: str) -> PolicyNetwork:
    """The default policy. After its first step it leaves a file named for its process."""
    model, calls = PolicyNetwork(embodiments, horizon, inputs), iter(range(2))

    def stamp(*_: Any) -> None:
        if next(calls, None) == 1:
            Path(stamps, str(os.getpid())).touch()

    model.register_forward_pre_hook(stamp)
    return model


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def workers(self) -> set[Path]:
        return set((self.folder / "stamps").iterdir())

    def next_step(self, known: set[Path]) -> float:
        """When a worker that is not `known` has taken a step."""
        deadline = time.time() + 180
        while not (new := self.workers() - known):
            if time.time() > deadline:
                raise TimeoutError((self.folder / "output").read_text())
            time.sleep(0.1)
        return min(path.stat().st_mtime for path in new)

    def kill_worker(self) -> None:
        os.kill(int(max(self.workers(), key=lambda path: path.stat().st_mtime).name), signal.SIGKILL)

    def recovery(self, fault: Callable[[], None]) -> float:
        known, start = self.workers(), time.time()
        fault()
        return self.next_step(known) - start


@contextmanager
def running(*overrides: str, **environment: str) -> Iterator[Run]:
    """An endless demo, from its first step. Leaving stops it, and prints its goodput."""
    with tempfile.TemporaryDirectory() as name, Path(name, "output").open("w") as output:
        run = Run(Path(name))
        (run.folder / "stamps").mkdir()
        job = [f"run.storage={name}", "run.name=run", "train.steps=10000000", "train.validate_every=2000"]
        job += ["task.model=benchmarks.recovery:stamped", f"task.model_args.stamps={name}/stamps", *overrides]
        command = [sys.executable, "-m", "raytrain_app", "demo", *job]
        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | environment)
        try:
            run.next_step(set())
            yield run
        finally:
            process.terminate()
            process.wait(120)
        summary = json.loads((run.folder / "run/summary.json").read_text())
        rest = ", ".join(f"{cause} {share:.1%}" for cause, share in summary["badput"].items())
        print(f"  {summary['steps']} steps, {summary['restarts']} restarts, goodput {summary['goodput']:.1%} ({rest})")


def show(what: str, seconds: list[float]) -> None:
    print(f"{what} to the next step: median {statistics.median(seconds):.1f} s of {[round(s, 1) for s in seconds]}")


def goodput(minutes: float, every: float) -> None:
    with running("scaling.max_failures=null") as run:
        start, seconds = time.time(), []
        for kill in range(1, int(minutes / every - 1e-9) + 1):
            time.sleep(max(0, start + 60 * every * kill - time.time()))
            seconds.append(run.recovery(run.kill_worker))
        time.sleep(max(0, start + 60 * minutes - time.time()))
        show("A killed worker", seconds)


def lost_node() -> None:
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())
    from ray.cluster_utils import Cluster

    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
    try:
        nodes, seconds = [cluster.add_node(num_cpus=1) for _ in range(2)], []
        with running("scaling.workers=[1,2]", RAY_ADDRESS=cluster.address) as run:
            for _ in range(3):
                time.sleep(12)
                seconds.append(run.recovery(lambda: cluster.remove_node(nodes.pop(0), allow_graceful=False)))
                run.recovery(lambda: nodes.append(cluster.add_node(num_cpus=1)))
            show("A lost node", seconds)
    finally:
        cluster.shutdown()


def pause() -> None:
    """The time that the loop spends on a checkpoint when the one before has been written."""
    torch.set_num_threads(1)
    for model in ({}, {"width": 2048, "depth": 12}):
        with tempfile.TemporaryDirectory() as folder:
            overrides = {"run.storage": folder, "task.model_args": model, "train.batch_size": 8}
            pauses = []
            for steps in range(1, 4):
                resolver = JobResolver(
                    read_job(demo.JOB_FILE, overrides | {"train.steps": steps, "data.validation": 0})
                )
                resolver.prepare(run_in_process)
                resolved = resolver.resolve()
                host = TrainerIO(partial(resolved.training, DataShard()), folder=Location.of(folder) / str(steps))
                trainer = Trainer(resolved.build_task(), resolved.config, torch.device("cpu"), host)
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
