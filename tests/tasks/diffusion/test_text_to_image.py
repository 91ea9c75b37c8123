"""The shipped recipe for a Stable Diffusion pipeline, on a tiny one, against plain diffusers and peft."""

import json
import shutil
from pathlib import Path

import diffusers
import numpy as np
import peft
import pytest
import torch
import transformers
from diffusers.training_utils import compute_snr
from PIL import Image
from safetensors.torch import load_file

import raytrain_app
from jobs import captioned, tiny_pipeline
from raytrain_app.config.jobfile import read_job
from raytrain_app.core.contract import Noise, Samples
from raytrain_app.data.plan import DataShard
from raytrain_app.data.prepare import run_in_process
from raytrain_app.engine.model import build_model
from raytrain_app.errors import JobError
from raytrain_app.integrations.merging import merge_adapters
from raytrain_app.job.resolver import JobResolver, resolve
from raytrain_app.tasks.diffusion.exporting import save_pretrained
from tests.support import toys
from tests.support.jobs import SGD, run_engine
from tests.tasks.diffusion.support import CPU, first_batch, run_printed_python, train

JOB = Path(__file__).parents[3] / "jobs/diffusion_lora.yaml"
LORA = {"r": 2, "lora_alpha": 16, "target_modules": ["to_q", "to_k", "to_v", "to_out.0"]}
LATENT_SHAPE = (4, 8, 8)
PROMPTS = ["a red disc", "a blue square"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-pipeline")
    tiny_pipeline.build_pipeline().save_pretrained(folder)
    return folder


def recipe(base, folder, overrides=None):
    keys = {
        "run.storage": str(folder),
        "task.model": str(base),
        "task.condition_dropout": 0.4,
        "finetune.lora": LORA,
        "data.sources.0.args": {"rows": 16, "size": 16},
        "data.image_size": None,
        "data.validation": 0,
        "train.steps": 2,
    }
    return read_job(JOB, SGD | keys | (overrides or {}))


@pytest.fixture(scope="module")
def run(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    train(recipe(base, folder, {"optim.lr": 1.0}), folder / "run")
    return folder / "run"


def plain_loop(base, job, dropped_row_at):
    """Trains as diffusers' LoRA script does, on the job's batches, with its noise and its first adapters."""
    resolved = resolve(job)
    pipeline = diffusers.StableDiffusionPipeline.from_pretrained(base)
    scheduler = diffusers.DDPMScheduler.from_config(pipeline.scheduler.config)
    unet = pipeline.unet.requires_grad_(False)
    unet.add_adapter(peft.LoraConfig(**LORA))
    first_weights = build_model(resolved.build_task(), resolved.config, CPU).model.unet.state_dict()
    unet.load_state_dict({name: value for name, value in first_weights.items() if "lora_A" in name}, strict=False)
    optimizer = torch.optim.SGD([parameter for parameter in unet.parameters() if parameter.requires_grad], 0.1)
    rows = captioned.shapes(rows=16, size=16)

    for step, batch in enumerate(resolved.training_batches(DataShard(), 0), start=1):
        tags = batch.take(slice(1 if step == dropped_row_at else 0, None)).tags
        noise = Noise(tags["key"], CPU)
        with torch.no_grad():
            pixels = pipeline.image_processor.preprocess([rows[index]["target"] for index in tags["index"]])
            posterior = pipeline.vae.encode(pixels).latent_dist
            latents = (posterior.mean + posterior.std * noise.normal(*LATENT_SHAPE)) * 0.18215
            t = (1000 * noise.uniform()).long()
            eps = noise.normal(*LATENT_SHAPE)
            chances = zip(tags["index"], noise.uniform(), strict=True)
            captions = ["" if chance < 0.4 else rows[index]["text"] for index, chance in chances]
            states, _ = pipeline.encode_prompt(captions, CPU, 1, do_classifier_free_guidance=False)
        errors = (unet(scheduler.add_noise(latents, eps, t), t, states).sample - eps).square().mean(dim=(1, 2, 3))
        snr = compute_snr(scheduler, t)
        optimizer.zero_grad()
        (errors * snr.clamp(max=5) / snr).mean().backward()
        optimizer.step()
    return unet


@pytest.mark.slow
def test_lora_matches_a_plain_loop_through_a_nan_an_oom_and_a_resume_on_two_workers(base, tmp_path):
    faults = [{"kind": "nonfinite_loss", "step": 2}, {"kind": "oom", "step": 3, "above": 1}]
    first = train(recipe(base, tmp_path, {"guard.faults": faults, "train.steps": 3}), tmp_path / "run").state.model
    assert first.unet.is_gradient_checkpointing
    assert not any(module.training for module in (*first.vae.modules(), *first.text_encoder.modules()))
    job = recipe(base, tmp_path, {"train.steps": 5})
    run_engine(job, tmp_path / "run", world_size=2, deadline=300)

    expected = plain_loop(base, job, dropped_row_at=2).state_dict()
    assert max(value.abs().max() for name, value in expected.items() if "lora_B" in name) > 1e-3
    toys.assert_close(raytrain_app.load(tmp_path / "run", weights="model").model.unet.state_dict(), expected)


def test_the_run_holds_no_copy_of_the_pipeline(base, run):
    names = [name for file in run.rglob("*.safetensors") for name in load_file(file)]
    assert any("lora_B" in name for name in names)
    parts = ("unet.", "vae.", "text_encoder.")
    assert not [name for name in names if "lora_" not in name and any(part in name for part in parts)]
    run_bytes = sum(file.stat().st_size for file in run.rglob("*") if file.is_file())
    assert run_bytes < (base / "unet/diffusion_pytorch_model.safetensors").stat().st_size


@pytest.mark.parametrize("as_adapter", [True, False])
def test_diffusers_gives_our_pictures_from_an_export(base, run, tmp_path, as_adapter):
    trained = raytrain_app.load(run)
    latents = torch.randn(2, *LATENT_SHAPE, generator=torch.Generator().manual_seed(0))
    inputs = {"prompt": PROMPTS, "negative_prompt": ["", "green"], "latents": latents}
    pictures = trained.predict(**inputs, steps=4)
    if not as_adapter:
        merge_adapters(trained.model)
    save_pretrained(trained.task, trained.model, tmp_path, as_adapter=as_adapter, shown_as="out")

    def generate(pipeline):
        return 2 * pipeline(**inputs, num_inference_steps=4, output_type="pt").images.numpy() - 1

    pipeline = diffusers.StableDiffusionPipeline.from_pretrained(base if as_adapter else tmp_path)
    if as_adapter:
        pipeline.scheduler = diffusers.DDIMScheduler.from_pretrained(tmp_path)
        assert np.abs(generate(pipeline) - pictures).max() > 1e-2
        pipeline.load_lora_weights(tmp_path, weight_name="pytorch_lora_weights.safetensors")
    np.testing.assert_allclose(generate(pipeline), pictures, atol=1e-4)


@pytest.mark.slow
def test_the_printed_python_loads_the_variant_that_was_trained(tmp_path):
    tiny_pipeline.build_pipeline().to(torch.float16).save_pretrained(tmp_path / "base", variant="fp16")
    keys = {"task.model_args": {"variant": "fp16"}, "train.steps": 1, "finetune.lora": LORA | {"use_dora": True}}
    train(recipe(tmp_path / "base", tmp_path, keys), tmp_path / "run")
    opened = run_printed_python(tmp_path / "run", tmp_path / "out")["pipeline"]
    inputs = (torch.ones(1, *LATENT_SHAPE), 500, torch.ones(1, 20, 16))
    torch.testing.assert_close(opened.unet(*inputs).sample, raytrain_app.load(tmp_path / "run").model(*inputs))


def test_a_pipeline_with_another_tokenizer_is_refused(base, run, tmp_path):
    copy = shutil.copytree(base, tmp_path / "copy")
    file = copy / "tokenizer/tokenizer.json"
    definition = json.loads(file.read_text())
    vocabulary = definition["model"]["vocab"]
    vocabulary.update(a=vocabulary["b"], b=vocabulary["a"])
    file.write_text(json.dumps(definition))
    with pytest.raises(JobError, match=r"the tokenizer of .*copy is not the one"):
        raytrain_app.load(run, moved={base: copy})


def identity_of(job):
    resolver = JobResolver(job)
    resolver.prepare(run_in_process)
    return resolver.identity().values


@pytest.mark.slow
def test_a_pipeline_that_has_a_relative_path_resumes_after_a_move(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(base, "old")
    job = recipe("old", tmp_path, {"run.name": "run", "train.steps": 1})
    identity = identity_of(job)
    train(job, tmp_path / "run")
    Path("old").rename("new")
    moved = recipe("old", tmp_path, {"run.name": "run", "finetune.moved": {"old": "new"}})
    assert identity_of(moved) == identity
    assert "Resumed" in train(moved, tmp_path / "run").start_message

    monkeypatch.chdir(tmp_path / "run")
    assert raytrain_app.load("final").meta["base"]["name"] == str(tmp_path / "new")
    with pytest.raises(JobError, match="the job's relative path new does not lead there"):
        resolve(moved)


def test_a_run_that_trains_the_whole_unet_holds_no_other_part(base, tmp_path):
    job = recipe(base, tmp_path, {"finetune.lora": None, "optim.lr": None, "train.steps": 1})
    assert resolve(job).config.optim.lr == 5e-5
    model = train(job, tmp_path / "run").state.model
    names = [name for file in (tmp_path / "run").rglob("*.safetensors") for name in load_file(file)]
    assert all("unet." in name for name in names)
    toys.assert_identical(raytrain_app.load(tmp_path / "run", weights="model").model.state_dict(), model.state_dict())


def test_predict(run):
    trained = raytrain_app.load(run)
    single = trained.predict(prompt=PROMPTS[0], steps=1, seed=0)
    pair = trained.predict(prompt=PROMPTS[0], count=2, steps=1, seed=0)
    assert pair.shape == (2, 3, 16, 16)
    np.testing.assert_allclose(single, pair[0], atol=1e-4)
    with pytest.warns(UserWarning, match="cut off"):
        trained.predict(prompt="word " * 9, steps=1)
    for inputs in ({}, {"x": [1]}, {"prompt": PROMPTS, "count": 2}, {"prompt": "a", "latents": np.zeros(3)}):
        with pytest.raises(JobError, match="Pass"):
            trained.predict(**inputs)


@pytest.mark.slow
def test_frozen_weights_in_bf16(base, run, tmp_path):
    job = recipe(base, tmp_path, {"train.precision": "bf16", "optim.lr": 1.0})
    trainer = train(job, tmp_path / "run")
    model = trainer.state.model
    for part in (model.unet, model.vae, model.text_encoder):
        assert torch.bfloat16 in {parameter.dtype for parameter in part.parameters() if not parameter.requires_grad}
    trained = {name: value for name, value in model.named_parameters() if "lora_B" in name}
    exact = dict(raytrain_app.load(run, weights="model").model.named_parameters())
    updates = [torch.cat([weights[name].flatten() for name in trained]) for weights in (trained, exact)]
    assert torch.cosine_similarity(*updates, dim=0) > 0.95
    resolved = resolve(job)
    with torch.no_grad():
        assert resolved.build_task().picture(model.eval(), Samples(first_batch(resolved).take(slice(1)), CPU))


def write_table(folder, captions, column="text", size=16):
    Image.new("L", (size, size), 128).save(folder / "grey.png")
    rows = [json.dumps({"target": {"path": "grey.png"}, column: caption}) for caption in captions]
    (folder / "rows.jsonl").write_text("\n".join(rows))
    return {"data.sources": [{"path": str(folder / "rows.jsonl")}]}


def test_a_table_of_grey_pictures_with_its_own_caption_column(base, tmp_path):
    keys = write_table(tmp_path, ["a", "", "word " * 9, "b"], column="caption") | {"task.caption_column": "caption"}
    resolved = resolve(recipe(base, tmp_path, keys))
    assert any("reads 20 tokens" in text and "1 row" in text for text in resolved.warnings)
    task = resolved.build_task()
    assert task.losses(task.build_model(), Samples(first_batch(resolved), CPU))["mse"].shape == (4, 1, 16, 16)


def test_a_changed_tokenizer_gives_new_ids(base, tmp_path):
    copy = shutil.copytree(base, tmp_path / "copy")
    job = recipe(copy, tmp_path, write_table(tmp_path, ["a"] * 4))
    assert resolve(job).mixture.spec.columns["text"].shape == (20,)
    file = copy / "tokenizer/tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"model_max_length": 9}))
    assert resolve(job).mixture.spec.columns["text"].shape == (9,)


@pytest.mark.parametrize(
    ("table", "keys", "text"),
    [
        ({"captions": ["a", None]}, {}, "row 1.* text is missing"),
        ({"captions": [["a", "b"]]}, {}, "must be one string"),
        ({"captions": ["a"], "column": "alt"}, {}, "set task.caption_column to one of: target, alt"),
        ({"captions": ["a"], "size": 15}, {}, "multiples of 2"),
        ({"captions": ["a"]}, {"task.loss": "mse"}, "predicts only latents"),
        ({"captions": ["a"]}, {"task.model": None, "task.caption_column": "text"}, "needs a Stable Diffusion pipeline"),
    ],
)
def test_what_the_recipe_cannot_use_is_refused(base, tmp_path, table, keys, text):
    with pytest.raises(JobError, match=text):
        resolve(recipe(base, tmp_path, write_table(tmp_path, **table) | keys)).build_task().build_model()


@pytest.mark.parametrize("has_metadata", [True, False])
def test_a_folder_of_pictures_of_several_sizes(base, tmp_path, has_metadata):
    folder = tmp_path / "pictures"
    folder.mkdir()
    for name, size in (("red", (40, 20)), ("blue", (20, 30))):
        Image.new("RGB", size, name).save(folder / f"{name}.png")
        if has_metadata:
            with (folder / "metadata.jsonl").open("a") as file:
                print(json.dumps({"file_name": f"{name}.png", "text": name}), file=file)
        else:
            (folder / f"{name}.txt").write_text(f"{name}\n")
    keys = {"data.sources": [{"path": str(folder)}], "data.image_size": 16, "train.batch_size": 2}
    resolved = resolve(recipe(base, tmp_path, keys))
    assert resolved.warnings == []
    batch = first_batch(resolved)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base / "tokenizer")
    for ids, picture in zip(batch.inputs["text"], batch.inputs["target"], strict=True):
        colour = "red" if picture[0].min() == 1 else "blue"
        assert ids.tolist() == tokenizer(colour, padding="max_length").input_ids
    assert sorted(batch.inputs["target"][:, 0].mean(axis=(1, 2))) == [-1, 1]

    for file in [*folder.glob("*.txt"), *folder.glob("*.jsonl")]:
        file.unlink()
    with pytest.raises(JobError, match=r"without captions\. Put a \.txt file"):
        resolve(recipe(base, tmp_path, keys))


def masked_shapes():
    mask = np.zeros((1, 16, 16), bool)
    mask[:, :4] = True
    return [row | {"loss_mask": mask} for row in captioned.shapes(rows=4, size=16)]


def test_a_loss_mask_counts_the_latents_under_it(base, tmp_path):
    keys = {"data.sources": [{"path": f"{__name__}:masked_shapes"}], "task.snr_gamma": None}
    resolved = resolve(recipe(base, tmp_path, keys))
    task = resolved.build_task()
    model = task.build_model()
    errors = torch.arange(8.0)[:, None].expand(4, *LATENT_SHAPE)
    batch = first_batch(resolved)
    noise = Noise(batch.tags["key"], CPU)
    _, _, eps = noise.normal(*LATENT_SHAPE), noise.uniform(), noise.normal(*LATENT_SHAPE)
    model.forward = lambda *_: eps + errors
    samples = Samples(batch, CPU)
    # The mask covers the first two rows of latents, whose errors are 0 and 1.
    assert task.losses(model, samples)["mse"][samples.masks["target"]].mean() == pytest.approx(0.5, abs=1e-5)
