"""Pretrained weights that train get the fine-tuning rate, in any task."""

import subprocess
import sys

import pytest
from torch import nn

from raytrain_app.job.resolver import resolve
from raytrain_app.tasks.supervised import SupervisedTask
from tests.support import datasets
from tests.support.jobs import table_job

pytestmark = pytest.mark.slow


def classifier(folder, target_shape, way):
    import peft
    import transformers

    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=target_shape[0])
    if way == "frozen":
        model.base_model.requires_grad_(False)
    if way == "adapted":
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    if way == "one layer":
        model = model.base_model.layers[0]
    if way == "random":
        model = transformers.AutoModel.from_config(model.config)
    return nn.ModuleList([model, nn.Linear(2, 2)])


def autoencoder(folder, is_pretrained):
    import diffusers

    model = diffusers.AutoencoderTiny.from_pretrained(folder)
    return model if is_pretrained else diffusers.AutoencoderTiny.from_config(model.config)


class OwnRate(SupervisedTask):
    @classmethod
    def default_lr(cls, settings):
        return 0.25


def rate(tmp_path, factory, overrides=None, **model_args):
    task = {"task.model": f"{__name__}:{factory.__name__}", "task.model_args": model_args}
    resolved = resolve(table_job(datasets.table(tmp_path / "t.parquet"), task | (overrides or {})))
    assert resolved.stored_config.optim.lr == resolved.config.optim.lr
    return resolved.config.optim.lr


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    from tests.support.pretrained import save_model

    return save_model(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize(
    ("way", "lr"), [("whole", 5e-5), ("adapted", 5e-5), ("one layer", 5e-5), ("frozen", 1e-3), ("random", 1e-3)]
)
def test_the_rate_follows_what_trains(tmp_path, folder, way, lr):
    assert rate(tmp_path, classifier, folder=folder, way=way) == lr


def test_a_rate_that_the_user_chose_stands(tmp_path, folder):
    assert rate(tmp_path, classifier, {"optim.lr": 0.5}, folder=folder, way="whole") == 0.5
    assert rate(tmp_path, classifier, {"task.use": f"{__name__}:OwnRate"}, folder=folder, way="whole") == 0.25


def test_a_diffusers_model(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"encoder_block_out_channels": [4], "decoder_block_out_channels": [4]}
    diffusers.AutoencoderTiny(**sizes, num_encoder_blocks=[1], num_decoder_blocks=[1]).save_pretrained(tmp_path / "vae")
    assert rate(tmp_path, autoencoder, folder=str(tmp_path / "vae"), is_pretrained=True) == 5e-5
    assert rate(tmp_path, autoencoder, folder=str(tmp_path / "vae"), is_pretrained=False) == 1e-3


def test_a_model_without_hugging_face_is_not_built_and_imports_none_of_it(tmp_path):
    (tmp_path / "plain.py").write_text("def factory():\n    raise SystemExit('It was built.')\n")
    (tmp_path / "lazy.py").write_text("def factory():\n    import transformers\n")
    job = table_job(datasets.table(tmp_path / "t.parquet"), {"task.model": "plain:factory"})
    script = f"""
import sys, lazy
from raytrain_app.config.jobfile import read_job
from raytrain_app.integrations.recognition import may_use_library
from raytrain_app.job.resolver import resolve
assert resolve(read_job({job.model_dump(mode="json")!r})).config.optim.lr == 1e-3
assert may_use_library(lazy.factory)
assert "transformers" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=120)


class OwnModelNames(SupervisedTask):
    def model_factory(self):
        return {"small": lambda: nn.Linear(5, 2)}[self.settings.model], {}


def test_a_task_may_give_the_models_name_a_meaning_of_its_own(tmp_path):
    task = {"use": f"{__name__}:OwnModelNames", "model": "small"}
    resolved = resolve(table_job(datasets.table(tmp_path / "t.parquet"), {"task": task}))
    assert resolved.config.optim.lr == 1e-3
    assert resolved.warnings == []
