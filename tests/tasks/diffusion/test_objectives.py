"""Compares prediction types, schedules and min-SNR weighting with diffusers' schedulers."""

from importlib import import_module

import diffusers
import numpy as np
import pytest
import torch
from diffusers.training_utils import compute_snr

from raytrain_app.core.contract import Noise, Samples
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import resolve
from raytrain_app.tasks.diffusion import DiffusionSettings
from raytrain_app.tasks.diffusion.schedules import init_from_schedule_notes
from tests.tasks.diffusion.support import CPU, SHAPE, draws, first_batch, make_job, random_values
from tests.tasks.test_diffusion import FixedDenoiser

TYPES = ["epsilon", "v_prediction", "sample"]
BETAS = {"beta_start": 0.00085, "beta_end": 0.012}


def resolve_with(folder, **task):
    return resolve(make_job(folder, {"noise_schedule": "scaled_linear", **BETAS, **task}, x=random_values(*SHAPE)))


@pytest.mark.parametrize("snr_gamma", [None, 0.5])
@pytest.mark.parametrize("prediction_type", TYPES)
def test_losses(tmp_path, prediction_type, snr_gamma):
    resolved = resolve_with(tmp_path, prediction_type=prediction_type, snr_gamma=snr_gamma, loss="mse")
    batch = first_batch(resolved)
    model = FixedDenoiser()
    scheduler = diffusers.DDPMScheduler(
        beta_schedule="scaled_linear", **BETAS, prediction_type=prediction_type, clip_sample=False
    )
    samples, t, eps, _ = draws(batch)
    x0 = samples["target"]
    x_t = scheduler.add_noise(x0, eps, t)
    output = model(x_t, t, samples["x"])
    target = {"epsilon": eps, "v_prediction": scheduler.get_velocity(x0, eps, t), "sample": x0}[prediction_type]
    error = (output - target).square()
    predicted_x0 = torch.stack([scheduler.step(*row).pred_original_sample for row in zip(output, t, x_t, strict=True)])
    x0_error = (predicted_x0 - x0).square()

    expected = error
    if snr_gamma:
        snr = compute_snr(scheduler, t)[:, None, None, None]
        assert snr.min() < snr_gamma < snr.max()
        # This is the definition in the paper, which is the same for every prediction type.
        expected = snr.clamp(max=snr_gamma) * x0_error
    task = resolved.build_task()
    losses = task.losses(model, Samples(batch, CPU))
    torch.testing.assert_close(losses, {"mse": expected, "custom": x0_error}, rtol=1e-3, atol=1e-5)
    validation_losses = task.losses(model, Samples(batch, CPU, validating=True))
    torch.testing.assert_close(validation_losses["mse"], error, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("sampler", ["ddim", "ddpm"])
@pytest.mark.parametrize(
    "keys",
    [
        *({"prediction_type": name} for name in TYPES),
        {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True},
        {"prediction_type": "sample", "num_train_timesteps": 200},
    ],
)
def test_samplers(tmp_path, sampler, keys, monkeypatch):
    task = resolve_with(tmp_path, **keys).build_task()
    model = FixedDenoiser()
    scheduler_class = diffusers.DDIMScheduler if sampler == "ddim" else diffusers.DDPMScheduler
    scheduler = scheduler_class(
        beta_schedule="scaled_linear", **BETAS, **keys, clip_sample=False, timestep_spacing="trailing"
    )
    noise = Noise.seeded(seed=5, rows=3, device=CPU)
    monkeypatch.setattr("diffusers.schedulers.scheduling_ddpm.randn_tensor", lambda *_, **__: noise.normal(*SHAPE))
    condition = torch.linspace(-1, 1, 96).reshape(3, *SHAPE)
    scheduler.set_timesteps(10)
    x_t = noise.normal(*SHAPE)
    for t in scheduler.timesteps:
        step = scheduler.step(model(x_t, t.expand(3), condition), t, x_t)
        x_t = step.prev_sample
    generated = task.predict(model, x=condition, sampler=sampler, steps=10, seed=5)
    np.testing.assert_allclose(generated, step.pred_original_sample, atol=1e-4)


def test_the_variational_bound_is_the_same_for_the_same_prediction_of_x0(tmp_path):
    scheduler = diffusers.DDPMScheduler(beta_schedule="scaled_linear", **BETAS)

    class Converted(torch.nn.Module):
        def __init__(self, prediction_type):
            super().__init__()
            self.prediction_type = prediction_type

        def forward(self, x_t, t, conditioned):
            alpha = scheduler.alphas_cumprod[t][:, None, None, None]
            eps = (x_t - alpha.sqrt() * conditioned) / (1 - alpha).sqrt()
            outputs = {
                "epsilon": eps,
                "v_prediction": scheduler.get_velocity(conditioned, eps, t),
                "sample": conditioned,
            }
            return torch.cat([outputs[self.prediction_type], x_t.tanh()], dim=1)

    bounds = []
    for name in TYPES:
        resolved = resolve_with(tmp_path, prediction_type=name)
        bounds.append(resolved.build_task().losses(Converted(name), Samples(first_batch(resolved), CPU))["vb"])
    torch.testing.assert_close(bounds[1:], [bounds[0]] * 2, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("task", "text"),
    [
        ({"objective": "flow", "prediction_type": "sample"}, "task.prediction_type has no effect"),
        ({"objective": "flow", "snr_gamma": 5}, "task.snr_gamma has no effect"),
        ({"noise_schedule": "cosine", "beta_end": 0.1}, "task.beta_end has no effect"),
        ({"condition_dropout": 0.1}, "task.condition_dropout has no effect"),
        ({"null_condition": 3}, "task.null_condition has no effect"),
    ],
)
def test_a_key_without_effect_gets_a_warning(tmp_path, task, text):
    [note] = resolve(make_job(tmp_path, task)).build_task().job_notes()
    assert text in note.text


def test_noise_cannot_be_predicted_at_zero_snr(tmp_path):
    with pytest.raises(JobError, match="v_prediction or sample"):
        resolve(make_job(tmp_path, {"rescale_betas_zero_snr": True}))


def test_starting_from_a_run_with_another_schedule_gets_a_warning():
    earlier = {"use": "diffusion", "objective": "ddpm", "noise_schedule": "linear"}
    assert not init_from_schedule_notes(DiffusionSettings(use="diffusion", snr_gamma=5), earlier)
    [note] = init_from_schedule_notes(DiffusionSettings(use="diffusion", prediction_type="sample"), earlier)
    assert "with task.prediction_type=epsilon, and this job has task.prediction_type=sample" in note.text


def test_the_names_that_the_released_module_imported_are_still_there():
    names = """
        DataSpec Denoiser DiffusionSettings DiffusionTask Gaussian JobError NUM_TRAIN_TIMESTEPS Noise NonNegative Note
        Positive Samples ScoredSettings Table Task Term Text Tokens as_batch discrete_timesteps find_loss find_metrics
        format_list ignored_input_notes loss_notes optional_kwarg rescaling_notes sampling_timesteps shaped_like
        unsqueeze_like
    """
    assert set(names.split()) <= set(dir(import_module("raytrain_app.tasks.diffusion")))
