"""Writes datasets of robots that follow a known rule, and trains small policies on them."""

import numpy as np

import raytrain_app
from raytrain_app.config.jobfile import dump_job
from raytrain_app.job.resolver import resolve
from tests.support import datasets
from tests.support.jobs import policy_job, run_engine

EPISODE_LENGTH = 8
_FAST_TRAINING = {"train__batch_size": 64, "optim__lr": 0.01, "train__validate_every": 10_000}


def write_robot(root, make_episode, episodes, **options):
    """Writes a LeRobot folder. `make_episode(rng, episode_index)` returns the columns of one episode."""
    rng = np.random.default_rng(0)

    def replace_columns(columns):
        return columns | make_episode(rng, columns["episode_index"][0])

    return datasets.lerobot(root, lengths=[EPISODE_LENGTH] * episodes, change=replace_columns, **options)


def episode_columns(states, actions):
    return {"observation.state": np.array(states).tolist(), "action": np.array(actions).tolist()}


def train_policy(folder, *roots, **overrides):
    """Trains in `folder / "run"`, and returns the loaded policy."""
    job = policy_job(*roots, **(_FAST_TRAINING | overrides))
    run_engine(job, folder / "run")
    # `raytrain eval` needs these two files, which the driver writes and the engine alone does not.
    (folder / "run/config.yaml").write_text(dump_job(resolve(job).stored_config))
    (folder / "run/run.json").write_text("{}")
    return raytrain_app.load(folder / "run")
