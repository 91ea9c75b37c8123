"""The policy's noise, loss and predictions."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import raytrain_app
from raytrain_app.core.contract import Noise, Samples
from raytrain_app.data.plan import DataShard
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import resolve
from raytrain_app.utils.hashing import keyed_hash
from tests.support import datasets
from tests.support.jobs import lines, policy_job, run_engine

CPU = torch.device("cpu")


def test_noise_is_standard_normal_and_belongs_to_the_sample():
    keys = keyed_hash(np.arange(400))
    noise = Noise(keys, CPU)
    first, second = noise.normal(500), noise.normal(500)
    assert torch.equal(Noise(keys[7:9], CPU).normal(500), first[7:9])
    ordered = first.flatten().sort().values
    assert (torch.special.ndtr(ordered) - torch.linspace(0, 1, len(ordered))).abs().max() < 0.004  # Kolmogorov-Smirnov
    for one, other in ((first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])):
        assert abs((one * other).mean()) < 0.01


def test_a_samples_loss_does_not_depend_on_the_robots_beside_it(tmp_path):
    resolved = resolve(
        policy_job(datasets.lerobot(tmp_path / "a"), datasets.lerobot(tmp_path / "b", robot="b.1/é", action=5))
    )
    task, batch = (
        resolved.build_task(),
        next(iter(resolved.training_batches(DataShard(), 0))).take(np.array([7, 0, 5, 1, 2])),
    )
    model = task.build_model()
    sync_errors = task.losses(model, Samples(batch, CPU))["action"]
    alone = [task.losses(model, Samples(batch.take(np.array([row])), CPU))["action"] for row in range(5)]
    torch.testing.assert_close(sync_errors, torch.cat(alone))


class Silent(torch.nn.Linear):
    def forward(self, observation, actions, time):
        return actions * self.weight * 0


def test_padding_in_time_or_width_does_not_change_the_loss(tmp_path):
    narrow, wide = datasets.lerobot(tmp_path / "a"), datasets.lerobot(tmp_path / "b", robot="wide", action=9)
    model = {"task__model": f"{__name__}:Silent", "task__model_args": {"in_features": 1, "out_features": 1}}
    losses = []
    for horizon, roots in ((4, [narrow]), (12, [narrow, wide])):  # the held-out episode has 4 frames
        run_engine(policy_job(*roots, task__horizon=horizon, train__steps=1, **model), tmp_path / str(horizon))
        losses.append(lines(tmp_path / str(horizon) / "metrics.jsonl")[-1]["val_stats_loss/bot"])
    trained_on = np.array([*datasets.frames(0, 5)["action"], *datasets.frames(1, 7)["action"]])
    held_out = (np.array(datasets.frames(2, 4)["action"]) - trained_on.mean(0)) / trained_on.std(0)
    expected = np.mean(np.concatenate([held_out[frame:] for frame in range(4)]) ** 2)
    assert losses == pytest.approx([expected] * 2, 1e-5)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A robot whose action is 50 + 10 x its state, which rests all episode."""

    def resting(columns):
        state = np.sin(7.0 * columns["episode_index"][0])
        return columns | {"observation.state": [[state]] * 6, "action": [[50 + 10 * state, 3.0]] * 6}

    folder = tmp_path_factory.mktemp("policy")
    roots = (
        datasets.lerobot(folder / "a", [6] * 30, change=resting),
        datasets.lerobot(folder / "b", robot="wide", action=3),
    )
    run_engine(policy_job(*roots, train__steps=1000, train__batch_size=32, optim__lr=0.01), folder / "run")
    return folder / "run"


def test_predictions_are_in_raw_units(trained):
    policy = raytrain_app.load(trained)
    actions = policy.predict(embodiment="bot", state=[[0.5], [-0.5]], seed=0)
    np.testing.assert_allclose(actions, np.broadcast_to([[[55, 3]], [[45, 3]]], (2, 4, 2)), atol=1.5)
    np.testing.assert_allclose(policy.predict(embodiment="bot", state=[0.5], seed=0), actions[0], 1e-5)
    other = raytrain_app.load(trained, weights="model").predict(embodiment="bot", state=[0.5], seed=0)
    assert not np.array_equal(other, actions[0])


def test_wrong_questions(trained):
    policy = raytrain_app.load(trained)
    with pytest.raises(JobError, match="Did you mean bot"):
        policy.predict(embodiment="bott", state=[0.5])
    with pytest.raises(JobError, match=r"takes \[1\]"):
        policy.predict(embodiment="bot", state=[0.5, 1])


def test_loading_needs_neither_ray_nor_wandb(trained):
    code = "import sys, raytrain_app; raytrain_app.load(sys.argv[1]); print({'ray', 'wandb'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code, trained], text=True) == "set()\n"
