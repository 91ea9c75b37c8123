"""Whether a run that meets every kind of fault, at random, ends with the weights of clean training.

An elastic run trains on two Ray nodes. Its data has bad rows of every kind, its job injects faults at seeded steps, and
this script kills its processes and nodes at seeded times. The result is compared with a plain loop over the sound rows.
"""

import argparse
import json
import os
import random
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from ray.cluster_utils import Cluster
from safetensors.torch import load_file

from benchmarks.fragile import SOUND, FragileNet, write_table
from raytrain_app.config.jobfile import read_job
from raytrain_app.data.plan import DataShard
from raytrain_app.job.resolver import resolve

# With the pauses that the faults cause, the run takes about this many steps in a minute.
STEPS_PER_MINUTE = 1500
# The learning rate is this divided by the steps. So little training forgets nothing, and an early mistake still shows.
TOTAL_LR = 1.0
SECONDS_BETWEEN_KILLS = 75
# Each of these is injected once in 15 minutes.
INJECTED_FAULTS: list[dict[str, Any]] = [
    {"kind": "oom", "phase": "transfer"},
    {"kind": "oom", "phase": "forward"},
    {"kind": "oom", "phase": "backward"},
    {"kind": "kill"},
    {"kind": "hang"},
    {"kind": "freeze"},
    {"kind": "kill_controller"},
    {"kind": "storage", "seconds": 40},
    {"kind": "diverged"},
]
RECOVERY_DEADLINE_S = 300


def make_job(folder: Path, minutes: float, rng: random.Random) -> dict[str, Any]:
    steps = round(STEPS_PER_MINUTE * minutes)
    faults = INJECTED_FAULTS * max(1, round(minutes / 15))
    fault_steps = rng.sample(range(100, steps), len(faults))
    faults = [fault | {"step": step} for fault, step in zip(faults, fault_steps, strict=True)]
    for fault in faults:
        if fault["kind"] not in ("storage", "diverged"):
            fault["rank"] = rng.randrange(2)
    return {
        "run": {"name": "run", "storage": str(folder)},
        "task": {"use": "supervised", "model": "benchmarks.fragile:FragileNet", "model_args": {"pause": 0.02}},
        "data": {"sources": [{"path": str(write_table(folder / "table.parquet", rng))}], "validation": 0},
        "train": {"steps": steps, "batch_size": 16, "log_every": 50, "ema_decay": None},
        "optim": {"name": "sgd", "lr": TOTAL_LR / steps, "schedule": "constant", "warmup_steps": 0, "clip_norm": None},
        # A rollback that keeps the learning rate can be compared with clean training.
        "guard": {"faults": faults, "spike_factor": 1000, "max_rollbacks": len(faults), "rollback_lr_factor": 1},
        "scaling": {"workers": [1, 2], "gpu": False, "hang_timeout_s": 10},
        "wandb": {"mode": "offline"},
    }


class Run:
    """The cluster and the driver. Each method that starts with `kill` or `stop` is one way to disturb them."""

    def __init__(self, folder: Path, cluster: Cluster, rng: random.Random) -> None:
        self._folder = folder
        self._cluster = cluster
        self._rng = rng
        self._nodes = [cluster.add_node(num_cpus=1) for _ in range(2)]
        self.driver = self._start_driver()

    def step(self) -> int:
        with suppress(OSError, IndexError, ValueError):
            return json.loads((self._folder / "run/metrics.jsonl").read_text().splitlines()[-1])["global_step"]
        return 0

    def wait_for_progress(self) -> None:
        deadline = time.monotonic() + RECOVERY_DEADLINE_S
        goal = self.step() + 100
        while self.step() < goal and self.driver.poll() is None:
            if time.monotonic() > deadline:
                sys.exit(f"The run is stuck at step {self.step()}.")
            time.sleep(1)

    def kill_a_worker(self) -> None:
        self._kill("ray::RayTrainWorker")

    def kill_two_workers_in_turn(self) -> None:
        self.kill_a_worker()
        time.sleep(self._rng.uniform(0, 10))
        self.kill_a_worker()

    def kill_the_monitor(self) -> None:
        self._kill("ray::Monitor")

    def kill_the_control_actor(self) -> None:
        self._kill("ray::ControlActor")

    def kill_a_node(self) -> None:
        self._cluster.remove_node(self._nodes.pop(self._rng.randrange(2)), allow_graceful=False)
        time.sleep(self._rng.uniform(0, 30))
        self._nodes.append(self._cluster.add_node(num_cpus=1))

    def kill_the_driver(self) -> None:
        self._restart_driver(signal.SIGKILL)

    def stop_the_driver(self) -> None:
        self._restart_driver(signal.SIGTERM)

    def _restart_driver(self, signal_number: int) -> None:
        self.driver.send_signal(signal_number)
        self.driver.wait(RECOVERY_DEADLINE_S)
        self.driver = self._start_driver()

    def _start_driver(self) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", "raytrain_app", "train", str(self._folder / "job.yaml")]
        with (self._folder / "output.txt").open("a") as output:
            environment = os.environ | {"RAY_ADDRESS": self._cluster.address}
            return subprocess.Popen(command, stdout=output, stderr=output, env=environment)

    def _kill(self, title: str) -> None:
        """Kills one of the processes that this script's cluster runs under that title."""
        descendants = psutil.Process().children(recursive=True)
        with suppress(psutil.NoSuchProcess, IndexError):
            self._rng.choice([process for process in descendants if title in " ".join(process.cmdline())]).kill()


def train_and_disturb(run: Run, rng: random.Random) -> None:
    actions = [getattr(run, name) for name in vars(Run) if name.startswith(("kill", "stop"))]
    remaining: list[Callable[[], None]] = []
    while True:
        run.wait_for_progress()
        with suppress(subprocess.TimeoutExpired):
            run.driver.wait(rng.uniform(0, 2 * SECONDS_BETWEEN_KILLS))
        if run.driver.poll() is not None:
            return
        remaining = remaining or rng.sample(actions, len(actions))
        action = remaining.pop()
        print(f"step {run.step()}: {action.__name__.replace('_', ' ')}", flush=True)
        action()


def plain_loop(job: dict[str, Any], left_out_step: int | None = None) -> tuple[dict[str, torch.Tensor], int]:
    """Returns the weights of stock torch on the sound rows of the job's batches, and how many rows were not sound."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = FragileNet()
    optimizer = torch.optim.SGD(model.parameters(), job["optim"]["lr"])
    bad_rows = 0
    for step, batch in enumerate(resolve(read_job(job)).training_batches(DataShard(), 0), start=1):
        rows = np.flatnonzero(batch.inputs["x"][:, 0] == SOUND)
        bad_rows += len(batch) - len(rows)
        if step != left_out_step:
            optimizer.zero_grad()
            output = model(torch.tensor(batch.inputs["x"][rows]))
            torch.nn.functional.mse_loss(output, torch.tensor(batch.inputs["target"][rows])).backward()
            optimizer.step()
    return dict(model.named_parameters()), bad_rows


def compare(run: Path, job: dict[str, Any]) -> None:
    def distance(weights: dict[str, torch.Tensor]) -> float:
        return max((weights[name] - weight).abs().max().item() for name, weight in expected.items())

    steps = job["train"]["steps"]
    expected, bad_rows = plain_loop(job)
    one_step_short, _ = plain_loop(job, left_out_step=steps // 2)
    summary = json.loads((run / "summary.json").read_text())
    kinds = Counter(json.loads(line)["kind"] for line in (run / "incidents.jsonl").read_text().splitlines())
    logged_steps = [json.loads(line)["global_step"] for line in (run / "metrics.jsonl").read_text().splitlines()]
    difference = distance(load_file(run / "final/model.safetensors"))
    print(f"Incidents: {dict(kinds)}")
    print(f"{summary['steps']} steps, {summary['restarts']} restarts, goodput {summary['goodput']:.0%}")
    print(f"{summary['samples_dropped']} samples were dropped, and the batches held {bad_rows} bad ones.")
    print(f"The largest difference from the plain loop's weights is {difference:.1e}.")
    print(f"Leaving one step out of the plain loop would make it {distance(one_step_short):.1e}.")
    has_every_row_once = logged_steps == list(range(50, steps + 1, 50))
    if difference > distance(one_step_short) or summary["samples_dropped"] != bad_rows or not has_every_row_once:
        sys.exit("The faults have changed the run.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    folder = Path(tempfile.mkdtemp())
    print(f"The run and its output are in {folder}.", flush=True)
    job = make_job(folder, arguments.minutes, rng)
    (folder / "job.yaml").write_text(json.dumps(job))

    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
    start = time.monotonic()
    run = Run(folder, cluster, rng)
    try:
        train_and_disturb(run, rng)
    finally:
        run.driver.kill()
        cluster.shutdown()
    if run.driver.wait():
        sys.exit(f"The run ended with status {run.driver.returncode}.")
    print(f"The run finished after {(time.monotonic() - start) / 60:.1f} minutes.")
    compare(folder / "run", job)


if __name__ == "__main__":
    main()
