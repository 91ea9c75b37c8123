"""diffusers' denoisers as `task.model`: how they are called, loaded by name, and exported."""

import io
import json
import shutil

import diffusers
import numpy as np
import peft
import pytest
import torch
from torch.nn import functional

import raytrain_app
from raytrain_app.commands.evaluation import evaluate
from raytrain_app.core.contract import Noise, Samples
from raytrain_app.data.plan import DataShard
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import resolve
from raytrain_app.tasks.diffusion.exporting import save_pretrained
from raytrain_app.telemetry.console import Console
from tests.support import toys
from tests.tasks.diffusion.support import (
    CLASSES,
    CONDITION_UNET,
    CPU,
    DIT,
    SHAPE,
    UNET,
    draws,
    examine,
    first_batch,
    make_job,
    random_values,
    run_printed_python,
    stock,
    train,
)

UNET_1D = {
    "in_channels": 3,
    "out_channels": 2,
    "block_out_channels": [8, 8],
    "down_block_types": ["DownResnetBlock1D"] * 2,
    "up_block_types": ["UpResnetBlock1D"],
    "mid_block_type": "MidResTemporalBlock1D",
    "out_block_type": "OutConv1DBlock",
    "time_embedding_type": "positional",
    "use_timestep_embedding": True,
    "act_fn": "mish",
}
PIXART = {key: DIT[key] for key in DIT if key != "num_embeds_ada_norm"} | {"cross_attention_dim": 6}
WITHOUT_CROSS_ATTENTION = CONDITION_UNET | {"mid_block_type": "UNetMidBlock2D"}
SCHEDULE = {
    "beta_schedule": "scaled_linear",
    "beta_end": 0.03,
    "num_train_timesteps": 200,
    "prediction_type": "v_prediction",
}


def with_channels(model, x_t, t, x):
    return model(torch.cat([x_t, x], dim=1), t)


def with_labels(model, x_t, t, x):
    return model(x_t, t, class_labels=x.reshape(-1))


def with_states(model, x_t, t, x):
    return model(x_t, timestep=t, encoder_hidden_states=x.reshape(len(x), -1, 6))


def load_unet(folder):
    return diffusers.UNet2DModel.from_pretrained(folder)


def adapted_unet():
    unet = diffusers.UNet2DModel(**UNET, num_class_embeds=3)
    return peft.get_peft_model(unet, peft.LoraConfig(target_modules=["to_q"]))


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    torch.manual_seed(0)
    diffusers.DDPMPipeline(diffusers.UNet2DModel(**UNET), diffusers.DDPMScheduler(**SCHEDULE)).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("task", "x", "call"),
    [
        (stock("UNet2DModel", UNET), None, lambda model, x_t, t, x: model(x_t, t)),
        (stock("UNet2DModel", UNET | {"in_channels": 3}), random_values(1, 4, 4), with_channels),
        (stock("UNet2DModel", UNET | {"num_class_embeds": 3}), CLASSES[:, None], with_labels),
        (stock("UNet1DModel", UNET_1D), random_values(1, 8), with_channels),
        (stock("UNet2DConditionModel", CONDITION_UNET), random_values(5, 6), with_states),
        (stock("UNet2DConditionModel", CONDITION_UNET), random_values(6), with_states),
        (
            stock("UNet2DConditionModel", WITHOUT_CROSS_ATTENTION | {"num_class_embeds": 3}),
            CLASSES,
            lambda model, x_t, t, x: model(x_t, t, None, class_labels=x),
        ),
        (stock("DiTTransformer2DModel", DIT), CLASSES, with_labels),
        (stock("PixArtTransformer2DModel", PIXART), random_values(5, 6), with_states),
        ({"model": f"{__name__}:adapted_unet"}, CLASSES, with_labels),
    ],
)
def test_the_condition_reaches_the_right_argument(tmp_path, task, x, call):
    job = make_job(tmp_path, task, x, shape=(2, 8) if "1D" in task["model"] else SHAPE)
    assert not examine(job)
    resolved = resolve(job)
    built_task = resolved.build_task()
    model = built_task.build_model()
    batch = first_batch(resolved)
    samples, t, eps, _ = draws(batch)
    x_t = diffusers.DDPMScheduler().add_noise(samples["target"], eps, t)
    # The task runs in training mode, in which a DiT would otherwise drop labels by itself.
    losses = built_task.losses(model.train(), Samples(batch, CPU))
    output = call(model.eval(), x_t, t, samples.get("x")).sample
    torch.testing.assert_close(losses["mse"], (output[:, :2] - eps).square(), rtol=1e-3, atol=1e-4)
    assert ("vb" in losses) == (output.shape[1] == 4)


@pytest.mark.parametrize(
    ("task", "x", "text"),
    [
        (stock("UNet2DModel", UNET), CLASSES, "only as further channels"),
        (stock("UNet2DModel", UNET), random_values(1, 4, 4), "in_channels 2, and target and x together have 3"),
        (stock("UNet2DModel", UNET | {"num_class_embeds": 3}), None, "needs class_labels"),
        (stock("UNet2DModel", UNET | {"num_class_embeds": 3}), CLASSES / 2, "one integer"),
        (stock("UNet2DModel", UNET | {"num_class_embeds": 2}), CLASSES, "x is 2, .* classes 0 to 1"),
        (stock("UNet2DModel", UNET | {"num_class_embeds": 3}, condition_dropout=0.1), CLASSES, "classes plus 1"),
        (stock("UNet2DModel", UNET | {"time_embedding_type": "fourier"}), None, "noise levels"),
        (stock("UNet2DModel", UNET | {"time_embedding_type": "learned", "num_train_timesteps": 9}), None, "9 whole"),
        (stock("UNet2DConditionModel", CONDITION_UNET), None, "needs encoder_hidden_states"),
        (stock("UNet2DConditionModel", CONDITION_UNET), random_values(5), r"\[tokens, 6\]"),
        (stock("UNet2DConditionModel", WITHOUT_CROSS_ATTENTION), random_values(5, 6), "only as further channels"),
        (stock("UNet2DConditionModel", CONDITION_UNET | {"num_class_embeds": 3}), CLASSES, "needs both"),
        (stock("UNet2DConditionModel", CONDITION_UNET | {"time_cond_proj_dim": 4}), random_values(6), "timestep_cond"),
        (stock("PixArtTransformer2DModel", PIXART | {"sample_size": 128}), random_values(6), "added_cond_kwargs"),
        (stock("DiTTransformer2DModel", DIT | {"num_embeds_ada_norm": 2}), CLASSES, "num_embeds_ada_norm"),
        (stock("Transformer2DModel", {"in_channels": 2, "norm_num_groups": 1}), None, "never uses the timestep"),
        (stock("AutoencoderKL", {"norm_num_groups": 2, "block_out_channels": [4]}), None, "without a timestep"),
    ],
)
def test_a_model_that_does_not_fit_the_data_is_refused(tmp_path, task, x, text):
    with pytest.raises(JobError, match=text):
        examine(make_job(tmp_path, task, x))


@pytest.mark.parametrize(
    "task",
    [stock("UNet2DModel", UNET | {"num_class_embeds": 4}), stock("DiTTransformer2DModel", DIT | {"out_channels": 2})],
)
def test_training_with_dropout_matches_a_plain_loop_whose_null_is_the_spare_class(tmp_path, task):
    job = make_job(tmp_path, task | {"condition_dropout": 0.4}, CLASSES, overrides={"train.micro_batch_size": 5})
    trained = train(job, tmp_path / "run").state.model

    torch.manual_seed(0)
    model = getattr(diffusers, task["model"].removeprefix("diffusers:"))(**task["model_args"]).eval()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in resolve(job).training_batches(DataShard(), 0):
        samples, t, eps, chance = draws(batch)
        x_t = diffusers.DDPMScheduler().add_noise(samples["target"], eps, t)
        labels = torch.where(chance < 0.4, 3, samples["x"])
        optimizer.zero_grad()
        functional.mse_loss(model(x_t, t, class_labels=labels).sample, eps).backward()
        optimizer.step()
    toys.assert_close(trained.state_dict(), model.state_dict())


@pytest.mark.parametrize("part", ["", "unet"])
def test_a_pretrained_model_brings_its_weights_and_its_schedule(tmp_path, pipeline, part):
    resolved = resolve(make_job(tmp_path, {"model": str(pipeline / part)}, overrides={"optim.lr": None}))
    expected = {"noise_schedule": "scaled_linear", "beta_end": 0.03, "num_train_timesteps": 200, "clip": 1.0}
    assert resolved.config.task.items() >= (expected | {"prediction_type": "v_prediction"}).items()
    assert resolved.config.optim.lr == 5e-5
    assert not resolved.build_task().job_notes()
    toys.assert_identical(resolved.build_task().build_model().state_dict(), load_unet(pipeline / "unet").state_dict())


def test_another_schedule_than_the_models_own_is_reported(tmp_path, pipeline):
    resolved = resolve(make_job(tmp_path, {"model": str(pipeline), "prediction_type": "epsilon"}))
    assert resolved.config.task["num_train_timesteps"] == 200
    mismatch = "with task.prediction_type=v_prediction, and this job has task.prediction_type=epsilon."
    assert any(mismatch in text for text in resolved.warnings)

    factory = {"model": f"{__name__}:load_unet", "model_args": {"folder": str(pipeline / "unet")}}
    [warning] = examine(make_job(tmp_path, factory))
    assert "task.num_train_timesteps=200, task.noise_schedule=scaled_linear" in warning


def test_a_schedule_that_is_unknown_or_missing_is_reported(tmp_path, pipeline):
    folder = shutil.copytree(pipeline, tmp_path / "copy")
    diffusers.DDPMScheduler(beta_schedule="sigmoid").save_pretrained(folder / "scheduler")
    with pytest.raises(JobError, match="whose schedule the diffusion task does not have"):
        resolve(make_job(tmp_path, {"model": str(folder)}))
    chosen = {"model": str(folder), "noise_schedule": "linear"}
    assert any("another schedule" in text for text in resolve(make_job(tmp_path, chosen)).warnings)

    shutil.rmtree(folder / "scheduler")
    assert any("is unknown" in text for text in resolve(make_job(tmp_path, {"model": str(folder)})).warnings)
    assert not any("is unknown" in text for text in resolve(make_job(tmp_path, chosen)).warnings)


def test_what_cannot_be_loaded_by_name_is_refused(tmp_path, pipeline):
    with pytest.raises(JobError, match=r"found no config\.json of a diffusers model"):
        resolve(make_job(tmp_path, {"model": str(tmp_path)}))
    with pytest.raises(JobError, match=r"model_args\.dropuot: .* dropout"):
        examine(make_job(tmp_path, {"model": str(pipeline), "model_args": {"dropuot": 0.1}}))
    index = {"_class_name": "DiTPipeline", "transformer": ["diffusers", "DiT"], "vae": ["diffusers", "AutoencoderKL"]}
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    with pytest.raises(JobError, match="subfolder to transformer"):
        resolve(make_job(tmp_path, {"model": str(tmp_path)}))


def test_a_whole_run_opens_without_its_base_and_exports_as_a_pipeline(tmp_path, pipeline):
    base = shutil.copytree(pipeline, tmp_path / "base")
    train(make_job(tmp_path, {"model": str(base)}), tmp_path / "run")
    shutil.rmtree(base)
    trained = raytrain_app.load(tmp_path / "run")
    text = io.StringIO()
    (checkpoint,) = (tmp_path / "run").glob("checkpoints/step-*")
    evaluate(str(checkpoint), {"data.validation": 0.5}, None, Console(text))
    assert "loss" in text.getvalue()
    (tmp_path / "out").mkdir()
    save_pretrained(trained.task, trained.model, tmp_path / "out", as_adapter=False, shown_as="out")

    opened = diffusers.DDPMPipeline.from_pretrained(tmp_path / "out")
    assert opened(num_inference_steps=2, output_type="np").images.shape == (1, 4, 4, 2)
    scheduler = diffusers.DDIMScheduler.from_config(opened.scheduler.config)
    scheduler.set_timesteps(5)
    x_t = Noise.seeded(1, rows=2, device=CPU).normal(*SHAPE)
    for t in scheduler.timesteps:
        x_t = scheduler.step(opened.unet(x_t, t).sample.detach(), t, x_t, use_clipped_model_output=True).prev_sample
    np.testing.assert_allclose(trained.predict(count=2, steps=5, seed=1), x_t, atol=1e-4)
    # The export is itself a pretrained model, with the same schedule.
    assert resolve(make_job(tmp_path, {"model": str(tmp_path / "out")})).config.task["num_train_timesteps"] == 200


@pytest.mark.parametrize(
    ("class_name", "arguments", "x", "call"),
    [
        ("UNet2DConditionModel", CONDITION_UNET, random_values(5, 6), with_states),
        ("DiTTransformer2DModel", DIT, CLASSES, with_labels),
    ],
)
def test_a_denoisers_adapters_open_with_the_printed_python(tmp_path, class_name, arguments, x, call):
    base_model = getattr(diffusers, class_name)(**arguments).eval()
    base_model.save_pretrained(tmp_path / "base")
    lora = {"r": 2, "lora_alpha": 6, "target_modules": ["to_q", "to_v"], "init_lora_weights": False}
    job = make_job(tmp_path, {"model": str(tmp_path / "base")}, x, overrides={"finetune.lora": lora})
    train(job, tmp_path / "run")
    trained = raytrain_app.load(tmp_path / "run")
    folder = tmp_path / "out"
    names = run_printed_python(tmp_path / "run", folder)

    samples, t, eps, _ = draws(first_batch(resolve(job)))
    before = call(base_model, eps, t, samples["x"]).sample
    expected = call(trained.model, eps, t, samples["x"]).sample
    torch.testing.assert_close(call(names["base_model"], eps, t, samples["x"]).sample, expected, rtol=0, atol=1e-4)
    assert (before - expected).abs().max() > 1e-2
    variance_type = diffusers.DDPMScheduler.from_pretrained(folder).config.variance_type
    assert variance_type == ("learned_range" if arguments is DIT else "fixed_small")


class Wrapper(torch.nn.Module):
    def __init__(self, has_head=False):
        super().__init__()
        self.unet = diffusers.UNet2DModel(**UNET)
        self.head = torch.nn.Conv2d(2, 2, 1) if has_head else torch.nn.Identity()

    def forward(self, x_t, t):
        return self.unet(self.head(x_t), t)


def test_a_wrapped_flow_model_is_exported_without_its_wrapper(tmp_path):
    job = make_job(tmp_path, {"model": f"{__name__}:Wrapper", "objective": "flow"})
    assert not examine(job)
    task = resolve(job).build_task()
    model = task.build_model()
    with pytest.warns(UserWarning, match="only its submodule unet"):
        save_pretrained(task, model, tmp_path / "out", as_adapter=False, shown_as="out")
    toys.assert_identical(load_unet(tmp_path / "out").state_dict(), model.unet.state_dict())
    assert resolve(make_job(tmp_path, {"model": str(tmp_path / "out")})).config.task["objective"] == "flow"
    with pytest.raises(JobError, match="weights outside"):
        save_pretrained(task, Wrapper(has_head=True), tmp_path / "other", as_adapter=False, shown_as="other")


class Small(diffusers.UNet2DModel):
    def __init__(self):
        super().__init__(**UNET)


@pytest.mark.parametrize(
    ("layer", "replacement"),
    [("conv_act", torch.nn.ReLU()), ("conv_out", torch.nn.Conv2d(8, 2, 1)), ("extra", torch.nn.Linear(1, 1))],
)
def test_a_subclass_is_exported_as_the_librarys_model_unless_it_has_other_layers(tmp_path, layer, replacement):
    task = resolve(make_job(tmp_path, {"model": f"{__name__}:Small"})).build_task()
    model = task.build_model()
    code = save_pretrained(task, model, tmp_path / "out", as_adapter=False, shown_as=str(tmp_path / "out"))
    toys.assert_identical(eval(code.splitlines()[0]).state_dict(), model.state_dict())

    setattr(model, layer, replacement)
    with pytest.raises(JobError, match=f"differs from a UNet2DModel of its configuration in: {layer}"):
        save_pretrained(task, model, tmp_path / "other", as_adapter=False, shown_as="other")
