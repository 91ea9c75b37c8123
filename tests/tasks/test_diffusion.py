"""Diffusion, against diffusers' schedulers and against closed forms."""

import math

import numpy as np
import pytest
import torch
from PIL import Image
from torch.distributions import Normal, kl_divergence

import raytrain_app
from raytrain_app.core.contract import Noise, Samples
from raytrain_app.data.plan import DataShard
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import resolve
from raytrain_app.tasks.gaussian import Gaussian
from tests.support.jobs import lines, run_engine, table_job

CPU = torch.device("cpu")
SCHEDULES = {"linear": "linear", "cosine": "squaredcos_cap_v2"}


def pictures(folder, shape=(2, 4, 4), conditional=True, **task):
    target = np.random.default_rng(0).uniform(-1, 1, (40, *shape))
    np.savez(folder / "t.npz", target=target, **({"x": -target} if conditional else {}))
    return table_job(folder / "t.npz", {"task": {"use": "diffusion", **task}, "train.batch_size": 8, "train.steps": 2})


class Known(torch.nn.Linear):
    """Depends on all three of its inputs, and keeps samples of a moderate size."""

    def __init__(self, doubled=False):
        super().__init__(1, 1)
        self.doubled = doubled

    def forward(self, noised, t, conditioned):
        output = (0.9 + t / 10_000).reshape(-1, 1, 1, 1) * noised + 0.01 * conditioned.sin()
        return torch.cat([output, noised.tanh()], dim=1) if self.doubled else output


def scheduler(name, schedule="linear", **options):
    import diffusers

    return getattr(diffusers, name)(beta_schedule=SCHEDULES[schedule], timestep_spacing="trailing", **options)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_noise_prediction_loss(tmp_path, schedule):
    resolved = resolve(pictures(tmp_path, noise_schedule=schedule, loss="mse", metrics={"error": "huber"}))
    batch, reference = (
        next(iter(resolved.training_batches(DataShard(), 0))),
        scheduler("DDPMScheduler", schedule, clip_sample=False),
    )
    losses = resolved.build_task().losses(Known(), Samples(batch, CPU, validating=True))
    samples = Samples(batch, CPU)
    t, noise = (1000 * samples.noise.uniform()).long(), samples.noise.normal(2, 4, 4)
    noised = reference.add_noise(samples["target"], noise, t)
    guess = Known()(noised, t, samples["x"])
    clean = torch.stack([reference.step(*each).pred_original_sample for each in zip(guess, t, noised, strict=True)])
    expected = {
        "mse": (guess - noise).square(),
        "custom": (clean - samples["target"]).square(),
        "val/error": torch.nn.functional.huber_loss(clean, samples["target"], reduction="none"),
    }
    torch.testing.assert_close(losses, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("clip", [None, 1.0])
@pytest.mark.parametrize(
    ("sampler", "steps", "schedule", "learned"),
    [
        ("ddpm", 1000, "linear", False),
        ("ddpm", 50, "linear", True),
        ("ddpm", 20, "cosine", True),
        ("ddim", 50, "linear", True),
        ("ddim", 10, "cosine", False),
    ],
)
def test_ddpm_and_ddim_samplers(tmp_path, sampler, steps, schedule, learned, clip, monkeypatch):
    task, model = resolve(pictures(tmp_path, noise_schedule=schedule, clip=clip)).build_task(), Known(learned)
    x = torch.linspace(-1, 1, 96).reshape(3, 2, 4, 4)
    noise = Noise.seeded(5, 3, CPU)
    if sampler == "ddpm":
        reference = scheduler(
            "DDPMScheduler",
            schedule,
            clip_sample=bool(clip),
            variance_type="learned_range" if learned else "fixed_small",
        )
        monkeypatch.setattr("diffusers.schedulers.scheduling_ddpm.randn_tensor", lambda *_, **__: noise.normal(2, 4, 4))
        options = {}
    else:
        reference, options = (
            scheduler("DDIMScheduler", schedule, clip_sample=bool(clip)),
            {"use_clipped_model_output": True},
        )
    reference.set_timesteps(steps)
    sample = noise.normal(2, 4, 4)
    for t in reference.timesteps:
        output = model(sample, t.expand(3), x)
        result = reference.step(output if sampler == "ddpm" else output[:, :2], t, sample, **options)
        sample = result.prev_sample
    sample = result.pred_original_sample  # the last step adds no noise, which diffusers omits only at t = 0
    ours = task.predict(model, x=x, sampler=sampler, steps=steps, seed=5)
    np.testing.assert_allclose(ours, sample, atol=2e-3 * float(sample.abs().max()))


def test_flow_matching_and_its_euler_sampler(tmp_path):
    from diffusers import FlowMatchEulerDiscreteScheduler

    resolved, reference = resolve(pictures(tmp_path, objective="flow")), FlowMatchEulerDiscreteScheduler()
    batch = next(iter(resolved.training_batches(DataShard(), 0)))
    samples = Samples(batch, CPU)
    time, noise = samples.noise.uniform(), samples.noise.normal(2, 4, 4)
    reference.set_timesteps(sigmas=time.tolist())
    noised = reference.scale_noise(samples["target"], reference.timesteps, noise)
    expected = (Known()(noised, reference.timesteps, samples["x"]) - (noise - samples["target"])).square()
    torch.testing.assert_close(resolved.build_task().losses(Known(), Samples(batch, CPU)), {"mse": expected})

    reference.set_timesteps(sigmas=np.linspace(1, 0.05, 20).tolist())
    sample = Noise.seeded(1, 8, CPU).normal(2, 4, 4)
    for t in reference.timesteps:
        sample = reference.step(Known()(sample, t.expand(8), samples["x"]), t, sample).prev_sample
    np.testing.assert_allclose(
        resolved.build_task().predict(Known(), x=samples["x"], steps=20, seed=1), sample, atol=1e-5
    )


@pytest.mark.parametrize("t", [0, 1, 2, 300, 999])
def test_the_variational_term(t):
    """Bayes' rule for the posterior, torch's own KL, and the normal's mass over a bin, all in float64."""
    clean = torch.tensor([[-1, -0.5, 0.1, 0.7, 1.0]], dtype=torch.float64)
    noise, error, learned = torch.rand(3, 1, 5, generator=torch.Generator().manual_seed(t), dtype=torch.float64) * 2 - 1
    betas = torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64)
    signal = (1 - betas).cumprod(0)
    noised = signal[t].sqrt() * clean + (1 - signal[t]).sqrt() * noise
    guessed = (noised - (1 - signal[t]).sqrt() * (noise + error)) / signal[t].sqrt()
    step = max(t, 1)
    variance = 1 / ((1 - betas[step]) / betas[step] + 1 / (1 - signal[step - 1]))
    spread = (betas[t] ** ((learned + 1) / 2) * variance ** ((1 - learned) / 2)).sqrt()

    def mean(origin):
        return variance * (
            (1 - betas[t]).sqrt() / betas[t] * noised + signal[t - 1].sqrt() / (1 - signal[t - 1]) * origin
        )

    if t:
        nats = kl_divergence(Normal(mean(clean), variance.sqrt()), Normal(mean(guessed), spread))
    else:
        upper, lower = (
            torch.where(clean == 1, math.inf, clean + 1 / 255),
            torch.where(clean == -1, -math.inf, clean - 1 / 255),
        )
        nats = -(Normal(guessed, spread).cdf(upper) - Normal(guessed, spread).cdf(lower)).log()
    guess, learned = ((each.float().requires_grad_()) for each in (noise + error, learned))
    bits = Gaussian("linear").variational(clean.float(), noised.float(), torch.tensor([t]), guess, learned)
    torch.testing.assert_close(bits.double(), nats / math.log(2), rtol=1e-3, atol=1e-7)
    bits.sum().backward()
    assert guess.grad is None and learned.grad.isfinite().all() and learned.grad.any()


WIDIT = {"hidden_size": 16, "depth": 1, "num_heads": 2, "window_size": 2}


@pytest.mark.parametrize(
    ("shape", "conditional", "task"),
    [
        ((3,), True, {"objective": "flow"}),
        ((2, 5, 3), False, {"model_args": {"learn_variance": True}, "loss": "huber", "loss_weight": 0.25}),
        ((1, 4, 4), True, {"model": "widit:WiDiT", "model_args": WIDIT | {"out_channels": 2}}),
        ((1, 4, 4, 4), False, {"model": "widit:WiDiT", "model_args": WIDIT | {"use_conditioning": False}}),
        ((2, 3, 4, 5), True, {"metrics": {"mae": "torch.nn:L1Loss"}}),
    ],
)
def test_models_train_and_sample(tmp_path, shape, conditional, task):
    run_engine(pictures(tmp_path, shape, conditional, **task), tmp_path / "run")
    row = lines(tmp_path / "run/metrics.jsonl")[-1]
    learned = "learn_variance" in task.get("model_args", {}) or "out_channels" in task.get("model_args", {})
    assert ("train/vb_loss" in row, "val/mae" in row) == (learned, "metrics" in task)
    assert row["train/loss"] == pytest.approx(
        row["train/mse_loss"] + row.get("train/vb_loss", 0) + row.get("train/custom_loss", 0) / 4
    )
    rest = row["val/vb_loss"] + row["val/custom_loss"] / 4 if "loss" in task else 0
    assert row["val/loss"] == pytest.approx(row["val/mse_loss"] + rest)
    if len(shape) > 1:  # four samples across, and a row each for condition, sample and target
        assert Image.open(tmp_path / "run/samples.png").size == (4 * shape[-1], (2 + conditional) * shape[-2])
    model = raytrain_app.load(tmp_path / "run")
    one, many = ({"x": np.zeros(shape)}, {"x": np.zeros((2, *shape))}) if conditional else ({}, {"count": 2})
    first, both = model.predict(**one, steps=3, seed=0), model.predict(**many, steps=3, seed=0)
    np.testing.assert_allclose(first, both[0], rtol=1e-3, atol=1e-3)
    assert both.shape == (2, *shape) and not np.allclose(both[0], both[1])


@pytest.mark.parametrize("name", ["loss", "", "val/psnr", "mse_loss"])
def test_metric_names_are_checked_before_training(tmp_path, name):
    with pytest.raises(JobError, match="A metric cannot be called"):
        resolve(pictures(tmp_path, metrics={name: "mse"}))
