"""What `raytrain export` refuses, what it warns of, and how its folder appears."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from click.testing import CliRunner
from safetensors.torch import load_file

import raytrain_app
from raytrain_app.cli import main
from raytrain_app.commands.export.destination import staged
from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location
from tests.commands.export import support
from tests.commands.export.support import LORA, run_export, train_text
from tests.support import pretrained
from tests.tasks.diffusion import support as diffusion

pytestmark = pytest.mark.slow
RELEASED = Path(__file__).parents[2] / "released"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = pretrained.save_model(tmp_path_factory.mktemp("base"), num_hidden_layers=1)
    transformers.GenerationConfig(do_sample=True, temperature=0.3, eos_token_id=2).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory, base):
    return train_text(tmp_path_factory.mktemp("run"), {"model": base}, {"finetune.lora": LORA, "train.ema_decay": 0.9})


def test_the_command_writes_an_adapter_that_names_its_base(tmp_path, base, run):
    result = CliRunner().invoke(main, ["export", str(run), str(tmp_path / "new/out")])
    assert result.exit_code == 0, result.output
    assert f"peft.AutoPeftModelForCausalLM.from_pretrained('{tmp_path}/new/out'" in result.output
    assert "warning" not in result.output
    assert json.loads((tmp_path / "new/out/adapter_config.json").read_text())["base_model_name_or_path"] == base
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["out"]

    again = CliRunner().invoke(main, ["export", str(run), str(tmp_path / "new/out"), "--merge"])
    assert again.exit_code == JobError.status
    assert "already exists" in again.output
    assert not (tmp_path / "new/out/config.json").exists()


def test_the_choice_of_weights_and_a_checkpoint(tmp_path, run):
    def weights(name, path, **options):
        return load_file(run_export(path, tmp_path / name, **options).folder / "adapter_model.safetensors")

    ema = weights("ema", run)
    model = weights("model", run, weights="model")
    torch.testing.assert_close(weights("checkpoint", max(run.glob("checkpoints/step-*")), weights="model"), model)
    assert not any(torch.equal(ema[name], model[name]) for name in model)


def test_generation_keeps_the_bases_settings_and_stops_at_the_end_of_a_turn(tmp_path, run):
    model = transformers.AutoModelForCausalLM.from_pretrained(run_export(run, tmp_path / "out", merge=True).folder)
    assert model.generation_config.temperature == 0.3
    assert model.generation_config.eos_token_id == [2, pretrained.WORDS.index("<end>")]
    assert model.config.use_cache


def test_a_base_that_has_moved(tmp_path, base):
    old = shutil.copytree(base, tmp_path / "old")
    run = train_text(tmp_path, {"model": str(old)}, {"finetune.lora": LORA})
    new = old.rename(tmp_path / "new")
    result = CliRunner().invoke(main, ["export", str(run), str(tmp_path / "out"), "--moved", str(old), str(new)])
    assert result.exit_code == 0, result.output
    assert json.loads((tmp_path / "out/adapter_config.json").read_text())["base_model_name_or_path"] == str(new)


@pytest.mark.parametrize(
    ("make_task", "message"),
    [
        (lambda base: support.factory(support.resized, base), "config.vocab_size"),
        (lambda base: pretrained.factory(pretrained.from_config, base), "differs from"),
        (lambda base: {"model": f"{pretrained.__name__}:unnamed"}, "has no name or folder"),
        (lambda base: {"model": base, "model_args": {"rms_norm_eps": 0.1}}, "config.rms_norm_eps"),
    ],
)
def test_an_adapter_that_would_lose_something_is_refused(tmp_path, base, make_task, message):
    run = train_text(tmp_path, make_task(base), {"finetune.lora": LORA, "run.seed": 1})
    with pytest.raises(JobError, match=f"{message}.*--merge"):
        run_export(run, tmp_path / "exports/out")
    assert not list((tmp_path / "exports").iterdir())
    assert (run_export(run, tmp_path / "exports/out", merge=True).folder / "model.safetensors").exists()


def test_an_adapter_on_an_earlier_runs_weights_is_refused(tmp_path, base):
    earlier = train_text(tmp_path / "earlier", {"model": base})
    run = train_text(tmp_path, {"model": base}, {"finetune.lora": LORA, "run.init_from": str(earlier)})
    with pytest.raises(JobError, match=r"run\.init_from.*--merge"):
        run_export(run, tmp_path / "out")


def test_an_adapter_on_a_rounded_base_gets_a_warning(tmp_path, base):
    run = train_text(tmp_path, {"model": base}, {"finetune.lora": LORA, "finetune.frozen_dtype": "bf16"})
    (warning,) = run_export(run, tmp_path / "out").warnings
    assert "in 16 bits" in warning


def test_lora_weights_for_diffusers_need_a_base_with_a_name(tmp_path):
    task = diffusion.stock("UNet2DModel", diffusion.UNET)
    lora = {"r": 2, "target_modules": ["conv1"]}
    diffusion.train(diffusion.make_job(tmp_path, task, overrides={"finetune.lora": lora}), tmp_path / "run")
    with pytest.raises(JobError, match=r"has no name or folder.*--merge"):
        run_export(tmp_path / "run", tmp_path / "out")
    assert "DDPMPipeline" in run_export(tmp_path / "run", tmp_path / "out", merge=True).usage


def test_a_wrapper_says_what_is_left_out(tmp_path, base):
    run = train_text(tmp_path, support.factory(support.WithOwnHead, base))
    exported = run_export(run, tmp_path / "out", merge=True)
    assert "--merge has no effect" in exported.warnings[0]
    assert "Only the LlamaModel inside WithOwnHead" in exported.warnings[1]
    assert "these layers: head" in exported.warnings[1]
    opened = transformers.AutoModel.from_pretrained(exported.folder)
    torch.testing.assert_close(opened.state_dict(), raytrain_app.load(run).model.backbone.state_dict())


@pytest.mark.parametrize(
    ("make_task", "overrides", "message"),
    [
        (lambda base: support.factory(support.WithOwnHead, base), {"finetune.freeze": ["backbone.*"]}, "stayed frozen"),
        (lambda base: support.factory(support.Ensemble, base), {}, "several models.*first, second"),
        (lambda base: support.factory(support.with_another_activation, base), {}, "layers.0.mlp.act_fn"),
        (lambda base: pretrained.factory(pretrained.prompt_tuned, base), {}, "cannot be merged"),
    ],
)
def test_models_that_cannot_be_written_whole(tmp_path, base, make_task, overrides, message):
    run = train_text(tmp_path, make_task(base), overrides)
    with pytest.raises(JobError, match=message):
        run_export(run, tmp_path / "out", merge=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["supervised", "causal_lm", "diffusion"])
def test_a_plain_model_is_left_to_load(tmp_path, name):
    with pytest.raises(JobError, match=r"raytrain_app\.load\("):
        run_export(RELEASED / "v1/finished" / name, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_object_storage(tmp_path, run, s3):
    local = run_export(run, tmp_path / "out").folder
    run_export(run, s3("out"))
    uploaded = {file.name: file.read_bytes() for file in Location.of(s3("out")).files()}
    assert uploaded == {file.name: file.read_bytes() for file in local.iterdir()}

    s3.fail_with = lambda request: (
        403 if request["REQUEST_METHOD"] in ("PUT", "POST") and "adapter_config" in request["PATH_INFO"] else None
    )
    with pytest.raises(OSError):
        run_export(run, s3("failed"))
    assert Location.of(s3("failed")).files() == []


def test_an_empty_folder_is_filled_in_place_and_takes_no_pickle(tmp_path):
    with pytest.raises(JobError, match="pickle"), staged(Location.of(tmp_path)) as folder:
        (folder / "config.json").write_text("{}")
        (folder / "pytorch_model.bin").write_text("")
    assert not list(tmp_path.iterdir())

    inode = tmp_path.stat().st_ino
    with staged(Location.of(tmp_path)) as folder:
        (folder / "unet").mkdir()
        (folder / "unet/config.json").write_text("{}")
    assert [path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*")] == ["unet", "unet/config.json"]
    assert tmp_path.stat().st_ino == inode
