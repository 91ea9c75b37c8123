"""Each policy's loss and gradient, against those of its own `forward` when that is given the same random numbers."""

import numpy as np
import pytest
import torch

from raytrain_app.core.contract import Noise, Samples
from raytrain_app.engine.guard.faults import FaultInjector
from raytrain_app.engine.parallel.group import Group
from raytrain_app.engine.precision import Precision
from raytrain_app.engine.task_runner import TaskRunner
from raytrain_app.job.resolver import resolve
from tests.data.support import training_samples
from tests.lerobot.support import ENVIRONMENT, ROBOTS, STATE

CPU = torch.device("cpu")
CASES = [
    ("act", "wide", {}),
    ("act", "push", {"use_vae": False, "pre_norm": True}),
    ("diffusion", "wide", {"crop_is_random": False}),
    ("diffusion", "push", {"do_mask_loss_for_padding": True, "prediction_type": "sample", "n_obs_steps": 3}),
    ("diffusion", "wide", {"crop_shape": None, "use_separate_rgb_encoder_per_camera": False, "use_group_norm": False}),
    ("smolvla", "wide", {}),
    ("smolvla", "push", {"train_expert_only": False, "freeze_vision_encoder": False, "empty_cameras": 1}),
]


def lerobot_batch(task, batch, name):
    """Returns the batch as LeRobot's dataset and preprocessor would give it, from the normalised vectors."""
    config = task.family.config
    inputs = {key: torch.tensor(values) for key, values in batch.inputs.items()}
    states = inputs["state"]
    images = inputs["images"] / 255
    if config.type == "diffusion":
        states = torch.cat([inputs["history"], states[:, None]], dim=1)
        images = torch.cat([inputs["image_history"] / 255, images[:, None]], dim=1)
    if config.type != "smolvla":
        mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
        images = (images - mean) / std
    frames = batch.tags["frame"][:, None] + np.array(config.action_delta_indices)
    lengths = np.array([9, 7, 8, 6])[batch.tags["episode"], None]
    values = {"action": inputs["action"], "action_is_pad": torch.tensor((frames < 0) | (frames >= lengths))}
    values |= dict(zip(ROBOTS[name].cameras, images.unbind(dim=-4), strict=True))
    if config.type != "smolvla":
        return values | {STATE: states[..., : ROBOTS[name].state], ENVIRONMENT: states[..., ROBOTS[name].state :]}

    from lerobot.policies import make_pre_post_processors

    preprocessor, _ = make_pre_post_processors(config)
    tokens = preprocessor({STATE: states, "task": [task.data.texts[index] for index in batch.tags["text"]]})
    return values | {key: value for key, value in tokens.items() if key.startswith("observation.")}


def lerobot_loss(policy, values, keys, monkeypatch):
    """Runs the policy's `forward`, and replaces each of its random draws with that of the samples' keys."""
    noise = Noise(keys, CPU)
    rows = len(keys)

    def dropout(values, p=0.5, training=True, inplace=False):
        if not training:
            return values
        if values.shape[1] == rows and values.shape[2] == policy.config.dim_model:
            draws = noise.uniform(len(values), values.shape[2]).transpose(0, 1)
        else:
            # These are attention weights, with the samples and the heads on one axis.
            draws = noise.uniform(policy.config.n_heads, *values.shape[1:]).flatten(0, 1)
        return values * (draws >= p) / (1 - p)

    def crop(frames):
        corners = noise.uniform(2).repeat_interleave(policy.config.n_obs_steps, dim=0)
        starts = (corners * (64 - 56 + 1)).long().tolist()
        return torch.stack([frame[:, y : y + 56, x : x + 56] for frame, (y, x) in zip(frames, starts, strict=True)])

    if policy.name == "smolvla":
        eps = noise.normal(4, 32)
        return policy(values, noise=eps, time=noise.uniform() ** (1 / 1.5) * 0.999 + 0.001)[0]
    if policy.name == "diffusion":
        eps = noise.normal(*values["action"].shape[1:])
        timesteps = torch.tensor(noise.on_host() * 100).long()
        monkeypatch.setattr(torch, "randn", lambda *_, **__: eps)
        monkeypatch.setattr(torch, "randint", lambda *_, **__: timesteps)
        if policy.config.crop_shape and policy.config.crop_is_random:
            monkeypatch.setattr(policy.diffusion.rgb_encoder[0].maybe_random_crop, "forward", crop)
    monkeypatch.setattr(torch, "randn_like", lambda mean: noise.normal(mean.shape[1]))
    monkeypatch.setattr(torch.nn.functional, "dropout", dropout)
    return policy(values)[0]


def gradient(loss, policy):
    parameters = [parameter for parameter in policy.parameters() if parameter.requires_grad]
    parts = torch.autograd.grad(loss, parameters, allow_unused=True, materialize_grads=True)
    return torch.cat([part.flatten() for part in parts]).double()


@pytest.mark.parametrize(("kind", "name", "arguments"), CASES)
def test_loss_and_gradient_are_those_of_forward(jobs, monkeypatch, kind, name, arguments):
    resolved = resolve(jobs.job(kind, [name], **arguments))
    task = resolved.build_task()
    torch.manual_seed(0)
    policy = task.build_model().float().train()
    batch = training_samples(resolved).take(slice(7))
    runner = TaskRunner(
        task, policy, CPU, Precision(resolved.config.train, CPU), FaultInjector([], Group(), folder=None)
    )
    sums = runner.compute_losses(batch, active_terms=runner.term_weights != 0).sum(dim=0)
    loss = sums @ torch.tensor(runner.token_weights(runner.count_tokens(batch).sum(axis=0))).float()
    own_gradient = gradient(loss, policy)

    values = lerobot_batch(task, batch, name)
    assert values["action_is_pad"].any()
    expected = lerobot_loss(policy, values, batch.tags["key"], monkeypatch)
    expected_gradient = gradient(expected, policy)
    loss_error = abs(loss.item() / expected.item() - 1)
    gradient_error = ((own_gradient - expected_gradient).norm() / expected_gradient.norm()).item()
    print(f"{kind}: the loss differs by {loss_error:.1e}, and the gradient by {gradient_error:.1e}")
    assert loss_error < 1e-5
    assert gradient_error < 1e-5


@pytest.mark.parametrize("kind", ["act", "diffusion", "smolvla"])
def test_a_samples_loss_does_not_depend_on_its_batch(jobs, kind):
    resolved = resolve(jobs.job(kind, ROBOTS, {"train.batch_size": 3}))
    task = resolved.build_task()
    policy = task.build_model().float().train()
    batch = training_samples(resolved)
    assert len(set(batch.tags["embodiment"])) == 3

    @torch.no_grad()
    def losses(rows):
        return task.losses(policy, Samples(batch.take(rows), CPU))["action"]

    alone = torch.cat([losses(slice(row, row + 1)) for row in range(len(batch))])
    torch.testing.assert_close(alone, losses(slice(None)), atol=1e-4, rtol=1e-4)


def test_smolvlas_times_have_its_own_distribution(jobs):
    resolved = resolve(jobs.job("smolvla", ["push"], {"task.image_size": 16}, resize_imgs_with_padding=[16, 16]))
    task = resolved.build_task()
    policy = task.build_model()
    batch = training_samples(resolved).take(np.zeros(10_000, int))
    batch.tags["key"] = Noise.keys(0, len(batch))
    policy.model.forward = lambda *arguments: arguments[-1][:, None, None]
    times = task.losses(policy, Samples(batch, CPU))["action"].flatten()
    torch.manual_seed(0)
    levels = torch.linspace(0.1, 0.9, 5)
    expected = policy.model.sample_time(100_000, CPU).quantile(levels)
    torch.testing.assert_close(times.quantile(levels), expected, atol=0.02, rtol=0)
