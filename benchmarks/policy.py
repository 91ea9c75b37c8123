"""The default policy's held-out error on real robots, and the time that `predict` takes."""

import argparse
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import raytrain_app
from raytrain_app.config.jobfile import parse_overrides, read_job
from raytrain_app.core.metrics import RankMetrics
from raytrain_app.data.plan import DataShard
from raytrain_app.engine.loop import Trainer
from raytrain_app.engine.trainer_io import TrainerIO
from raytrain_app.job.resolver import resolve
from raytrain_app.telemetry.stats import reduce_metrics
from raytrain_app.utils.storage import Location

ROBOTS = ("g1_inspire", "koch_screwdriver", "dobot_cr5", "gr1_arms")
EPISODES = {"all": None, "first20": list(range(20)), "spread20": list(range(4, 100, 5))}


def train(robots: Path, episodes: list[int] | None, overrides: dict[str, Any], folder: str) -> None:
    """Trains one policy on all the robots, and prints its errors. `episodes` limits the first robot's data."""
    sources: list[dict[str, Any]] = [{"path": robots / name, "embodiment": name} for name in ROBOTS]
    sources[0]["episodes"] = episodes
    job = {"run": {"storage": folder}, "task": {"use": "policy"}, "data": {"sources": sources}}
    resolved = resolve(read_job(job, {"train.steps": 4000, "train.validate_every": 4000} | overrides))
    validation_batches = list(resolved.validation_batches(DataShard()) or ())
    sent_metrics: list[RankMetrics] = []
    io = TrainerIO(
        partial(resolved.training_batches, DataShard()),
        lambda: validation_batches,
        send_metrics=sent_metrics.append,
        folder=Location.of(folder),
    )
    Trainer(resolved.build_task(), resolved.config, torch.device("cpu"), io).run()
    row = reduce_metrics(sent_metrics[-1:], resolved.metric_schema())
    for name in ROBOTS:
        errors = {kind: row.get(f"val_stats_metric/{name}_{kind}_error") for kind in ("action", "hold", "mean_action")}
        print(f"{name:17}", *(f"{kind} {error:.4g}" for kind, error in errors.items() if error is not None))


def time_predict(folder: str) -> None:
    policy = raytrain_app.load(folder)
    times_ms = []
    normaliser = policy.task.data.robots[ROBOTS[0]].state
    for state in np.random.default_rng(0).normal(normaliser.mean, normaliser.scale, size=(500, normaliser.width)):
        start = time.perf_counter()
        policy.predict(embodiment=ROBOTS[0], state=state)
        times_ms.append(1000 * (time.perf_counter() - start))
    print(f"predict on one core: median {statistics.median(times_ms):.1f} ms, 99% {np.quantile(times_ms, 0.99):.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("robots", type=Path, help="the folder that holds the datasets of docs/development.md")
    parser.add_argument("episodes", choices=EPISODES, help="of g1_inspire")
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    overrides = parse_overrides(arguments.overrides)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        train(arguments.robots, EPISODES[arguments.episodes], overrides=overrides, folder=folder)
        time_predict(folder)


if __name__ == "__main__":
    main()
