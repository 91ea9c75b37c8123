"""Compares the diffusion task's losses and samplers with diffusers' schedulers, and trains some small models."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

import raytrain_app
from raytrain_app.core.contract import Noise, Samples
from raytrain_app.data.plan import DataShard
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import resolve
from tests.support.jobs import lines, run_engine, table_job

CPU = torch.device("cpu")
SHAPE = (2, 4, 4)
# This maps the name of each noise schedule to diffusers' name for it.
SCHEDULES = {"linear": "linear", "cosine": "squaredcos_cap_v2"}
WIDIT = {"hidden_size": 16, "depth": 1, "num_heads": 2, "window_size": 2}


def diffusion_job(folder, shape=SHAPE, is_conditional=True, **task):
    """Writes random targets of this shape, and returns a job of two steps on them."""
    target = np.random.default_rng(0).uniform(-1, 1, (40, *shape))
    columns = {"target": target}
    if is_conditional:
        columns["x"] = -target
    np.savez(folder / "t.npz", **columns)
    return table_job(folder / "t.npz", {"task": {"use": "diffusion", **task}, "train.batch_size": 8, "train.steps": 2})


class FixedDenoiser(torch.nn.Linear):
    """A fixed function of all three inputs, which keeps the samples at a moderate size."""

    def __init__(self, learn_variance=False):
        super().__init__(1, 1)
        self.learn_variance = learn_variance

    def forward(self, x_t, t, conditioned):
        prediction = (0.9 + t / 10_000).reshape(-1, 1, 1, 1) * x_t + 0.01 * conditioned.sin()
        if self.learn_variance:
            return torch.cat([prediction, x_t.tanh()], dim=1)
        return prediction


def diffusers_scheduler(name, schedule, **options):
    import diffusers

    return getattr(diffusers, name)(beta_schedule=SCHEDULES[schedule], timestep_spacing="trailing", **options)


def first_batch(resolved):
    return next(iter(resolved.training_batches(DataShard(), 0)))


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_noise_prediction_loss(tmp_path, schedule):
    resolved = resolve(diffusion_job(tmp_path, noise_schedule=schedule, loss="mse", metrics={"error": "huber"}))
    batch = first_batch(resolved)
    model = FixedDenoiser()
    losses = resolved.build_task().losses(model, Samples(batch, CPU, validating=True))

    # New `Samples` of the same batch repeat the task's random draws.
    samples = Samples(batch, CPU)
    x0 = samples["target"]
    timesteps = (1000 * samples.noise.uniform()).long()
    eps = samples.noise.normal(*SHAPE)
    scheduler = diffusers_scheduler("DDPMScheduler", schedule, clip_sample=False)
    x_t = scheduler.add_noise(x0, eps, timesteps)
    predicted_eps = model(x_t, timesteps, samples["x"])
    outputs = [scheduler.step(predicted_eps[row], timesteps[row], x_t[row]) for row in range(len(batch))]
    predicted_x0 = torch.stack([output.pred_original_sample for output in outputs])
    expected = {
        "mse": (predicted_eps - eps).square(),
        "custom": (predicted_x0 - x0).square(),
        "val/error": functional.huber_loss(predicted_x0, x0, reduction="none"),
    }
    torch.testing.assert_close(losses, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("clip", [None, 1.0])
@pytest.mark.parametrize(
    ("sampler", "steps", "schedule", "learn_variance"),
    [
        ("ddpm", 1000, "linear", False),
        ("ddpm", 50, "linear", True),
        ("ddpm", 20, "cosine", True),
        ("ddim", 50, "linear", True),
        ("ddim", 10, "cosine", False),
    ],
)
def test_ddpm_and_ddim_samplers(tmp_path, sampler, steps, schedule, learn_variance, clip, monkeypatch):
    task = resolve(diffusion_job(tmp_path, noise_schedule=schedule, clip=clip)).build_task()
    model = FixedDenoiser(learn_variance)
    condition = torch.linspace(-1, 1, 96).reshape(3, *SHAPE)
    noise = Noise.seeded(seed=5, rows=3, device=CPU)
    if sampler == "ddpm":
        variance_type = "learned_range" if learn_variance else "fixed_small"
        scheduler = diffusers_scheduler("DDPMScheduler", schedule, clip_sample=bool(clip), variance_type=variance_type)
        monkeypatch.setattr("diffusers.schedulers.scheduling_ddpm.randn_tensor", lambda *_, **__: noise.normal(*SHAPE))
    else:
        scheduler = diffusers_scheduler("DDIMScheduler", schedule, clip_sample=bool(clip))

    scheduler.set_timesteps(steps)
    x_t = noise.normal(*SHAPE)
    for t in scheduler.timesteps:
        model_output = model(x_t, t.expand(3), condition)
        if sampler == "ddpm":
            step_output = scheduler.step(model_output, t, x_t)
        else:
            eps = model_output[:, :2]
            step_output = scheduler.step(eps, t, x_t, use_clipped_model_output=True)
        x_t = step_output.prev_sample
    # The task's last step adds no noise. diffusers leaves it out only at t = 0, so its prediction of x0 is compared.
    expected = step_output.pred_original_sample

    generated = task.predict(model, x=condition, sampler=sampler, steps=steps, seed=5)
    np.testing.assert_allclose(generated, expected, atol=2e-3 * float(expected.abs().max()))


def test_flow_matching_and_its_euler_sampler(tmp_path):
    from diffusers import FlowMatchEulerDiscreteScheduler

    resolved = resolve(diffusion_job(tmp_path, objective="flow"))
    task = resolved.build_task()
    model = FixedDenoiser()
    scheduler = FlowMatchEulerDiscreteScheduler()
    batch = first_batch(resolved)
    samples = Samples(batch, CPU)
    x0 = samples["target"]
    condition = samples["x"]

    time = samples.noise.uniform()
    eps = samples.noise.normal(*SHAPE)
    scheduler.set_timesteps(sigmas=time.tolist())
    x_t = scheduler.scale_noise(x0, scheduler.timesteps, eps)
    expected_loss = (model(x_t, scheduler.timesteps, condition) - (eps - x0)).square()
    torch.testing.assert_close(task.losses(model, Samples(batch, CPU)), {"mse": expected_loss})

    scheduler.set_timesteps(sigmas=np.linspace(1, 0.05, 20).tolist())
    x_t = Noise.seeded(seed=1, rows=8, device=CPU).normal(*SHAPE)
    for t in scheduler.timesteps:
        velocity = model(x_t, t.expand(8), condition)
        x_t = scheduler.step(velocity, t, x_t).prev_sample
    np.testing.assert_allclose(task.predict(model, x=condition, steps=20, seed=1), x_t, atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "is_conditional", "task"),
    [
        ((3,), True, {"objective": "flow"}),
        ((2, 5, 3), False, {"model_args": {"learn_variance": True}, "loss": "huber", "loss_weight": 0.25}),
        ((1, 4, 4), True, {"model": "widit:WiDiT", "model_args": WIDIT | {"out_channels": 2}}),
        ((1, 4, 4, 4), False, {"model": "widit:WiDiT", "model_args": WIDIT | {"use_conditioning": False}}),
        ((2, 3, 4, 5), True, {"metrics": {"mae": "torch.nn:L1Loss"}}),
    ],
)
def test_models_train_and_sample(tmp_path, shape, is_conditional, task):
    run_engine(diffusion_job(tmp_path, shape, is_conditional, **task), tmp_path / "run")
    metrics = lines(tmp_path / "run/metrics.jsonl")[-1]
    model_args = task.get("model_args", {})
    learns_variance = "learn_variance" in model_args or "out_channels" in model_args
    assert ("train/vb_loss" in metrics) == learns_variance
    assert ("val/mae" in metrics) == ("metrics" in task)

    train_loss = metrics["train/mse_loss"] + metrics.get("train/vb_loss", 0) + metrics.get("train/custom_loss", 0) / 4
    assert metrics["train/loss"] == pytest.approx(train_loss)
    val_loss = metrics["val/mse_loss"]
    if "loss" in task:
        val_loss += metrics["val/vb_loss"] + metrics["val/custom_loss"] / 4
    assert metrics["val/loss"] == pytest.approx(val_loss)

    if len(shape) > 1:
        # The grid has four columns, and a row each for any condition, the generated sample and the target.
        grid_rows = 3 if is_conditional else 2
        assert Image.open(tmp_path / "run/samples.png").size == (4 * shape[-1], grid_rows * shape[-2])

    model = raytrain_app.load(tmp_path / "run")
    if is_conditional:
        single = model.predict(x=np.zeros(shape), steps=3, seed=0)
        pair = model.predict(x=np.zeros((2, *shape)), steps=3, seed=0)
    else:
        single = model.predict(steps=3, seed=0)
        pair = model.predict(count=2, steps=3, seed=0)
    np.testing.assert_allclose(single, pair[0], rtol=1e-3, atol=1e-3)
    assert pair.shape == (2, *shape)
    assert not np.allclose(pair[0], pair[1])


@pytest.mark.parametrize("name", ["loss", "", "val/psnr", "mse_loss"])
def test_metric_names_are_checked_before_training(tmp_path, name):
    with pytest.raises(JobError, match="A metric cannot be called"):
        resolve(diffusion_job(tmp_path, metrics={name: "mse"}))
