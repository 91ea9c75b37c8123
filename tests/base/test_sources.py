"""A base that has a lasting source is not stored, and must be the same whenever it is loaded again."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import raytrain_app
from raytrain_app import JobError
from raytrain_app.commands.evaluation import evaluate
from raytrain_app.config import live
from raytrain_app.config.schema import replace_keys
from raytrain_app.data.plan import DataShard
from raytrain_app.engine import regroup
from raytrain_app.engine.loop import Trainer
from raytrain_app.job.resolver import resolve
from raytrain_app.model_state.base.checksums import checksum
from raytrain_app.telemetry.console import Console
from tests.base.support import (
    checkpoint_of,
    folder_of,
    from_file,
    loaded_outputs,
    make_job,
    meta_of,
    model_keys,
    outputs,
    save_trunk,
    saved_names,
    start,
    train,
)
from tests.released.support import train_without_ray
from tests.support import pretrained, toys
from tests.support.jobs import SGD, run_engine, trainer_io
from tests.support.ranks import on_ranks

HEAD = {"second.weight", "second.bias"}
LORA = {"finetune.lora": {"r": 2, "target_modules": "all-linear"}, "train.steps": 2, "run.name": "run", **SGD}
TOKENS = torch.tensor([[6, 7, 8, 9]])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_checksum_is_a_stored_format_and_ignores_widening():
    values = torch.arange(6.0).reshape(2, 3)
    assert checksum(values) == checksum(values.bfloat16()) == checksum(values.T.contiguous().T) == "90553d0288b7b08e"
    assert checksum(values) != checksum(values.reshape(3, 2))


@pytest.mark.parametrize(("name", "cast"), [("trunk.pt", False), ("trunk.safetensors", False), ("trunk.pt", True)])
def test_a_factorys_own_file_is_a_source(tmp_path, name, cast):
    path = save_trunk(tmp_path / name)
    job = make_job(tmp_path, model=model_keys(from_file, path=path, cast=cast))
    trainer = train(job)

    assert saved_names(folder_of(job)) == HEAD
    assert meta_of(folder_of(job))["base"]["name"] == path
    assert f"The base is {path}" in trainer.start_message
    assert torch.equal(loaded_outputs(folder_of(job) / "final", weights="model"), outputs(trainer.state.model))


def edited(path):
    model = from_file(path)
    model.first.weight.data[0, 0] += 1
    return model


def from_temporary_copy(path):
    copy = shutil.copy(path, f"{path}.copy.pt")
    try:
        return from_file(copy)
    finally:
        Path(copy).unlink()


@pytest.mark.parametrize(
    ("factory", "folder", "stored"),
    [
        (edited, "weights", {"first.weight"}),
        (from_temporary_copy, "weights", {"first.weight", "first.bias"}),
        (from_file, "working_dir_files", {"first.weight", "first.bias"}),
        (from_file, "earlier/best", {"first.weight", "first.bias"}),
    ],
)
def test_what_is_edited_or_will_not_last_is_stored(tmp_path, factory, folder, stored):
    (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "earlier").mkdir(exist_ok=True)
    (tmp_path / "earlier/run.json").write_text("{}")
    job = make_job(tmp_path, model=model_keys(factory, path=save_trunk(tmp_path / folder / "trunk.pt")))
    start(job)
    assert saved_names(folder_of(job)) == stored


@pytest.mark.parametrize(("is_gone", "message"), [(False, "The base model has changed"), (True, "is not there")])
def test_a_base_that_has_changed_or_gone_is_refused_everywhere_and_nothing_is_lost(tmp_path, is_gone, message):
    path = tmp_path / "trunk.safetensors"
    job = make_job(tmp_path, model=model_keys(from_file, path=save_trunk(path)))
    train(job)
    run = folder_of(job)
    expected = loaded_outputs(run)
    before = contents(run)
    path.unlink()
    if not is_gone:
        save_trunk(path, seed=2)

    for use in (
        lambda: raytrain_app.load(run),
        lambda: raytrain_app.load(checkpoint_of(run, 2)),
        lambda: evaluate(str(checkpoint_of(run, 2)), {}, None, Console(sys.stdout)),
        lambda: start(replace_keys(job, {"train.steps": 6})),
        lambda: start(replace_keys(job, {"run.name": "next", "run.init_from": str(run)})),
        lambda: start(replace_keys(job, {"run.name": "whole", "run.init_from": str(run), "finetune.freeze": []})),
    ):
        with pytest.raises(JobError, match=message) as caught:
            use()
        assert str(path) in str(caught.value)

    assert contents(run) == before
    save_trunk(path)
    assert torch.equal(loaded_outputs(run), expected)


def differs_by_rank(paths):
    return from_file(paths[torch.distributed.is_initialized() and torch.distributed.get_rank()])


def test_a_rank_whose_source_differs_stops_all_ranks(tmp_path):
    paths = [save_trunk(tmp_path / f"{seed}.pt", seed) for seed in (1, 2)]
    job = make_job(tmp_path, model=model_keys(differs_by_rank, paths=paths))
    for result in run_engine(job, tmp_path / "run", world_size=2, may_fail=True):
        assert result.type is JobError
        assert "The base model has changed" in result.message


def test_a_survivor_saves_before_a_replacement_with_another_source_ends_the_run(tmp_path):
    paths = [save_trunk(tmp_path / f"{seed}.pt", seed) for seed in (1, 2)]
    resolved = resolve(make_job(tmp_path, model=model_keys(differs_by_rank, paths=paths)))

    def join(rank):
        io = trainer_io(resolved, DataShard(), tmp_path / "run")
        trainer = Trainer(resolved.build_task(), resolved.config, torch.device("cpu"), io, starts=False)
        regroup.leave(trainer)
        if rank == 1:
            trainer.start()
            trainer.state.step = 3
        with pytest.raises(JobError, match="The base model has changed"):
            regroup.join(trainer, generation=1)

    on_ranks(2, join)
    saved = raytrain_app.load(checkpoint_of(tmp_path / "run", 3), model=lambda paths: from_file(paths[1]))
    assert saved.meta["base"]["name"] == paths[1]


def test_a_moved_base_loads_scores_and_resumes(tmp_path):
    (tmp_path / "old").mkdir()
    job = make_job(tmp_path, model=model_keys(from_file, path=save_trunk(tmp_path / "old/trunk.pt")))
    run = train_without_ray(job.model_dump(), {})
    expected = loaded_outputs(run)
    (tmp_path / "old").rename(tmp_path / "new")
    moved = {str(tmp_path / "old"): str(tmp_path / "new")}

    assert torch.equal(loaded_outputs(run, moved=moved), expected)
    assert raytrain_app.load(run, moved=moved).meta["base"]["name"] == str(tmp_path / "new/trunk.pt")
    evaluate(str(run), {"finetune.moved": moved}, None, Console(sys.stdout))
    train_without_ray(run / "config.yaml", {"finetune.moved": moved, "train.steps": 6})
    train_without_ray(run / "config.yaml", {"train.steps": 8})
    assert raytrain_app.load(run / "final").meta["step"] == 8
    assert meta_of(run)["base"]["name"] == str(tmp_path / "new/trunk.pt")


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS).logits


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"), [("llama", {"tie_word_embeddings": True}), ("mixtral", pretrained.EXPERTS)]
)
def test_a_named_model_is_not_stored_even_if_its_loader_fuses_weights(tmp_path, monkeypatch, kind, settings):
    monkeypatch.chdir(tmp_path)
    pretrained.save_model(tmp_path / "model", kind, **settings)
    overrides = LORA | {"finetune.lora": {"r": 2, "target_modules": ["q_proj"]}}
    job = pretrained.text_job(tmp_path, {"model": "model"}, overrides=overrides)
    trainer = train(job)
    run = folder_of(job)
    monkeypatch.chdir(run)

    assert all("lora_" in name for name in saved_names(run))
    assert meta_of(run)["base"]["name"] == str(tmp_path / "model")
    for path in (run, checkpoint_of(run, 2)):
        trained = raytrain_app.load(path, weights="model")
        assert torch.equal(logits(trained.model), logits(trainer.state.model))
        assert isinstance(trained.predict(text="w1", max_new_tokens=2), str)

    config = tmp_path / "model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"hidden_act": "relu"}))
    with pytest.raises(JobError, match=r"its config\.json differs"):
        raytrain_app.load(run)


@pytest.mark.slow
def test_a_hub_model_loads_at_its_recorded_revision_after_main_has_moved(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub/models--org--tiny"
    (repository / "refs").mkdir(parents=True)

    def publish(commit, **settings):
        pretrained.save_model(repository / "snapshots" / commit, **settings)
        (repository / "refs/main").write_text(commit)

    publish("a" * 40)
    job = pretrained.text_job(tmp_path, {"model": "org/tiny"}, overrides=LORA)
    expected = logits(train(job).state.model)
    publish("b" * 40, initializer_range=0.5)

    trained = raytrain_app.load(folder_of(job), weights="model")
    assert (trained.meta["base"]["name"], trained.meta["base"]["revision"]) == ("org/tiny", "a" * 40)
    assert torch.equal(logits(trained.model), expected)
    assert torch.equal(logits(start(job).state.model), expected)
    shutil.rmtree(repository / "snapshots" / ("a" * 40))
    with pytest.raises(JobError, match="Cannot load this run's base, org/tiny at revision aaaa"):
        raytrain_app.load(folder_of(job))


class TwoLibraries(nn.Module):
    """Keeps only parts of what it loads, so that no module in it knows its source."""

    def __init__(self, folder):
        super().__init__()
        import diffusers
        import transformers

        classifier = transformers.AutoModelForSequenceClassification.from_pretrained(f"{folder}/text", num_labels=16)
        self.mlp = classifier.model.layers[0].mlp.up_proj
        self.new = classifier.score
        self.quantiser = diffusers.AutoencoderKL.from_pretrained(folder, subfolder="vae").quant_conv
        self.second = nn.Linear(16, 2)

    def forward(self, x):
        hidden = self.new(self.mlp(x[:, 1:].repeat(1, 4)))
        return self.second(self.quantiser(hidden.reshape(-1, 8, 2, 1)).flatten(1))


@pytest.mark.slow
def test_a_wrapper_has_several_sources_and_stores_only_its_new_frozen_head(tmp_path):
    import diffusers

    pretrained.save_model(tmp_path / "text")
    diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2).save_pretrained(tmp_path / "vae")
    keys = model_keys(TwoLibraries, folder=str(tmp_path))
    job = make_job(tmp_path, model=keys, finetune__freeze=["mlp.*", "new.*", "quantiser.*"])
    trainer = train(job)
    run = folder_of(job)

    assert saved_names(run) == HEAD | {"new.weight"}
    sources = [(each["name"], each["subfolder"]) for each in meta_of(run)["base"]["sources"]]
    assert sources == [(str(tmp_path / "text"), ""), (str(tmp_path), "vae")]
    assert torch.equal(loaded_outputs(run / "final", weights="model"), outputs(trainer.state.model))


@pytest.mark.slow
def test_a_module_that_was_loaded_beforehand_keeps_its_sources(tmp_path):
    import diffusers
    import transformers

    pretrained.save_model(tmp_path / "text")
    diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2).save_pretrained(tmp_path / "vae")
    module = toys.TableNet()
    module.text = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "text")
    module.vae = diffusers.AutoencoderKL.from_pretrained(tmp_path / "vae")
    module.vae.quant_conv.bias.data += 1
    keys = {"model": {"task.model": "live:Net"}, "finetune__freeze": ["text.*", "vae.*"]}
    with live.registered({"live:Net": module}):
        trainer = train(make_job(tmp_path, **keys))
        shutil.rmtree(tmp_path / "vae")
        start(make_job(tmp_path, "gone", **keys))

    run = tmp_path / "runs/run"
    assert saved_names(run / "base") == {"vae.quant_conv.bias"}
    assert {each["name"] for each in meta_of(run)["base"]["sources"]} == {str(tmp_path / "text"), str(tmp_path / "vae")}
    assert saved_names(tmp_path / "runs/gone/base") == {f"vae.{name}" for name in module.vae.state_dict()}
    loaded = raytrain_app.load(run / "final", model=module, weights="model").model
    toys.assert_identical(loaded.state_dict(), trainer.state.model.state_dict())


@pytest.mark.slow
def test_a_library_that_the_factory_imports_is_watched_and_then_left_as_it_was(tmp_path):
    program = """
import sys, torch
from raytrain_app.model_state.base.sources import build_and_trace

def factory():
    assert "transformers" not in sys.modules
    import transformers
    return transformers.AutoModel.from_pretrained(sys.argv[1])

load = torch.load
model, origins = build_and_trace(factory)
assert [source.name for source in origins.seen] == [sys.argv[1]]
assert torch.load is load and not hasattr(type(model).from_pretrained, "__wrapped__")
"""
    subprocess.run([sys.executable, "-c", program, pretrained.save_model(tmp_path)], check=True, timeout=120)
