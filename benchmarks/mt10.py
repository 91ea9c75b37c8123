"""Closed-loop success on Meta-World's MT10, for the default policy and for a plain MLP that predicts one action."""

import argparse
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch
from torch import nn

import raytrain_app
from jobs.mt10 import INSTRUCTIONS, MetaWorld
from raytrain_app.config.jobfile import parse_overrides, read_job
from raytrain_app.data.plan import DataShard
from raytrain_app.engine.loop import Trainer
from raytrain_app.engine.trainer_io import TrainerIO
from raytrain_app.job.resolver import resolve
from raytrain_app.utils.storage import Location

JOB = Path(__file__).parents[1] / "jobs/mt10.yaml"
# These are the seeds that a job's `evaluate` section uses.
FIRST_SEED = 100_000
LOCKSTEP = 10
MLP_STEPS = 1000

# Given a task and a seed, this starts a batch of episodes. The function that it returns maps their states to actions.
Start = Callable[[str, int], Callable[[np.ndarray], np.ndarray]]


def train_policy(data: Path, seed: int, overrides: dict[str, Any], folder: str) -> Start:
    """Trains jobs/mt10.yaml without Ray."""
    paths = {"run.storage": folder, "data.sources.0.path": str(data)}
    resolved = resolve(read_job(JOB, paths | {"run.seed": seed, "evaluate.envs": []} | overrides))
    validation_batches = list(resolved.validation_batches(DataShard()) or ())
    batches = partial(resolved.training_batches, DataShard())
    io = TrainerIO(batches, lambda: validation_batches, folder=Location.of(folder))
    Trainer(resolved.build_task(), resolved.config, torch.device("cpu"), io).run()
    policy = raytrain_app.load(folder)

    def start(task: str, seed: int) -> Callable[[np.ndarray], np.ndarray]:
        controller = policy.controller(replan=4, seed=seed)
        return lambda states: controller.act(state=states, text=INSTRUCTIONS[task])

    return start


def train_mlp(data: Path, seed: int) -> Start:
    """Trains three layers of 512 on all the episodes, from the state and a one-hot task, with an absolute error."""
    table = pq.read_table(data / "data")
    states = torch.tensor(np.stack(table["observation.state"].to_numpy()))
    actions = torch.tensor(np.stack(table["action"].to_numpy()))
    tasks = torch.tensor(table["task_index"].to_numpy())
    mean = states.mean(dim=0)
    std = states.std(dim=0).clamp(min=1e-3)

    def features(states: torch.Tensor, tasks: torch.Tensor) -> torch.Tensor:
        return torch.cat([(states - mean) / std, nn.functional.one_hot(tasks, len(INSTRUCTIONS))], dim=1)

    torch.manual_seed(seed)
    inputs = features(states, tasks)
    layers = [layer for width in (inputs.shape[1], 512, 512) for layer in (nn.Linear(width, 512), nn.ReLU())]
    model = nn.Sequential(*layers, nn.Linear(512, actions.shape[1]))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, MLP_STEPS)
    for _ in range(MLP_STEPS):
        rows = torch.randint(len(inputs), (128,))
        optimizer.zero_grad()
        nn.functional.l1_loss(model(inputs[rows]), actions[rows]).backward()
        optimizer.step()
        schedule.step()

    @torch.no_grad()
    def act(task: str, states: np.ndarray) -> np.ndarray:
        tasks = torch.full((len(states),), list(INSTRUCTIONS).index(task))
        return model(features(torch.tensor(states), tasks)).numpy()

    return lambda task, seed: partial(act, task)


def count_successes(envs: Sequence[MetaWorld], seeds: range, act: Callable[[np.ndarray], np.ndarray]) -> int:
    """Plays one episode for each seed, side by side."""
    playing = dict(enumerate(envs[: len(seeds)]))
    states = np.stack([env.reset(seed=seeds[row])[0] for row, env in playing.items()])
    successes = 0
    while playing:
        actions = act(states.copy())
        for row, env in list(playing.items()):
            states[row], _, is_success, is_out_of_time, _ = env.step(actions[row])
            successes += is_success
            if is_success or is_out_of_time:
                del playing[row]
    return successes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that jobs/mt10.py has recorded, with all ten tasks")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--methods", nargs="+", choices=["policy", "mlp"], default=["policy", "mlp"])
    parser.add_argument("--episodes", type=int, default=50, help="of each task")
    arguments = parser.parse_args()
    torch.set_num_threads(1)

    starts: dict[str, Start] = {}
    for seed in arguments.seeds:
        if "policy" in arguments.methods:
            with tempfile.TemporaryDirectory() as folder:
                overrides = parse_overrides(arguments.overrides)
                starts[f"policy, seed {seed}"] = train_policy(arguments.data, seed, overrides, folder)
        if "mlp" in arguments.methods:
            starts[f"mlp, seed {seed}"] = train_mlp(arguments.data, seed)

    print(f"{'success, %':22}", *(f"{name:>16}" for name in starts), flush=True)
    seeds = range(FIRST_SEED, FIRST_SEED + arguments.episodes)
    batches = [seeds[first : first + LOCKSTEP] for first in range(0, len(seeds), LOCKSTEP)]
    rows = []
    for task in INSTRUCTIONS:
        envs = [MetaWorld(task) for _ in batches[0]]
        row = []
        for start in starts.values():
            successes = sum(count_successes(envs, batch, start(task, batch[0])) for batch in batches)
            row.append(100 * successes / len(seeds))
        print(f"{task:22}", *(f"{percent:16.1f}" for percent in row), flush=True)
        rows.append(row)
    print(f"{'all ten':22}", *(f"{percent:16.1f}" for percent in np.mean(rows, axis=0)))


if __name__ == "__main__":
    main()
