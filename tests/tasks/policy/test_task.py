"""Tests the policy's loss, and the units and arguments of its predictions."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import raytrain_app
from raytrain_app.core.contract import Samples
from raytrain_app.data.plan import DataShard
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import resolve
from tests.support import datasets
from tests.support.jobs import lines, policy_job, run_engine

CPU = torch.device("cpu")


def test_a_samples_loss_does_not_depend_on_the_robots_beside_it(tmp_path):
    narrow = datasets.lerobot(tmp_path / "a")
    wide = datasets.lerobot(tmp_path / "b", robot="b.1/é", action=5)
    resolved = resolve(policy_job(narrow, wide))
    task = resolved.build_task()
    model = task.build_model()
    first_batch = next(iter(resolved.training_batches(DataShard(), 0)))
    batch = first_batch.take(np.array([7, 0, 5, 1, 2]))

    def action_losses(batch):
        return task.losses(model, Samples(batch, CPU))["action"]

    losses_alone = [action_losses(batch.take(np.array([row]))) for row in range(len(batch))]
    torch.testing.assert_close(action_losses(batch), torch.cat(losses_alone))


class PredictZeros(torch.nn.Linear):
    def forward(self, observation, actions, time):
        return actions * self.weight * 0


def test_padding_in_time_or_width_does_not_change_the_loss(tmp_path):
    narrow = datasets.lerobot(tmp_path / "a")
    wide = datasets.lerobot(tmp_path / "b", robot="wide", action=9)
    model = {"task__model": f"{__name__}:PredictZeros", "task__model_args": {"in_features": 1, "out_features": 1}}

    def narrow_robots_loss(*roots, horizon):
        folder = tmp_path / str(horizon)
        run_engine(policy_job(*roots, task__horizon=horizon, train__steps=1, **model), folder)
        return lines(folder / "metrics.jsonl")[-1]["val_stats_loss/bot"]

    # The first two episodes are trained on. The third is held out, and has 4 frames.
    training_actions = np.array([*datasets.frames(0, 5)["action"], *datasets.frames(1, 7)["action"]])
    held_out_actions = np.array(datasets.frames(2, 4)["action"])
    normalised = (held_out_actions - training_actions.mean(axis=0)) / training_actions.std(axis=0)
    chunks = [normalised[frame:] for frame in range(4)]
    expected = np.mean(np.concatenate(chunks) ** 2)
    assert narrow_robots_loss(narrow, horizon=4) == pytest.approx(expected, rel=1e-5)
    assert narrow_robots_loss(narrow, wide, horizon=12) == pytest.approx(expected, rel=1e-5)


@pytest.fixture(scope="module")
def run_folder(tmp_path_factory):
    """Trains on a robot that rests for each whole episode, and whose first action is 50 + 10 times its state."""

    def make_resting(columns):
        state = np.sin(7.0 * columns["episode_index"][0])
        return columns | {"observation.state": [[state]] * 6, "action": [[50 + 10 * state, 3.0]] * 6}

    folder = tmp_path_factory.mktemp("policy")
    resting = datasets.lerobot(folder / "a", lengths=[6] * 30, change=make_resting)
    wide = datasets.lerobot(folder / "b", robot="wide", action=3)
    run_engine(policy_job(resting, wide, train__steps=1000, train__batch_size=32, optim__lr=0.01), folder / "run")
    return folder / "run"


def test_predictions_are_in_raw_units(run_folder):
    policy = raytrain_app.load(run_folder)
    actions = policy.predict(embodiment="bot", state=[[0.5], [-0.5]], seed=0)
    np.testing.assert_allclose(actions, np.broadcast_to([[[55, 3]], [[45, 3]]], (2, 4, 2)), atol=1.5)
    np.testing.assert_allclose(policy.predict(embodiment="bot", state=[0.5], seed=0), actions[0], rtol=1e-5)

    policy_without_ema = raytrain_app.load(run_folder, weights="model")
    assert not np.array_equal(policy_without_ema.predict(embodiment="bot", state=[0.5], seed=0), actions[0])


def test_an_unknown_robot_and_a_state_of_another_width_are_refused(run_folder):
    policy = raytrain_app.load(run_folder)
    with pytest.raises(JobError, match="Did you mean bot"):
        policy.predict(embodiment="bott", state=[0.5])
    with pytest.raises(JobError, match=r"takes \[1\]"):
        policy.predict(embodiment="bot", state=[0.5, 1])


@pytest.mark.slow
def test_loading_needs_neither_ray_nor_wandb(run_folder):
    code = "import sys, raytrain_app; raytrain_app.load(sys.argv[1]); print({'ray', 'wandb'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code, run_folder], text=True) == "set()\n"
