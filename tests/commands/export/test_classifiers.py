"""An exported classifier gives raytrain's scores and probabilities when transformers prepares its inputs."""

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import raytrain_app
from tests.commands.export.support import LARGE_STEPS, LORA, run_export
from tests.support import classifiers
from tests.support.classifiers import classifier_job, photos, text_classifier_job
from tests.support.pretrained import train_here

pytestmark = pytest.mark.slow
TOLERANCE = 1e-4


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return classifiers.save_text_classifier(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    return classifiers.save_classifier(tmp_path_factory.mktemp("vit"))


def open_export(exported):
    return eval(exported.usage, {"peft": peft, "transformers": transformers})


@torch.no_grad()
def assert_same_scores(run, exported):
    images = [row["x"] for row in photos()]
    inputs = transformers.AutoImageProcessor.from_pretrained(exported.folder)(images, return_tensors="pt")
    ours = raytrain_app.load(run).predict(x=images)
    np.testing.assert_allclose(open_export(exported)(**inputs).logits, ours, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize(
    ("loss", "activation", "merge"),
    [("cross_entropy", "softmax", False), ("torch.nn:BCEWithLogitsLoss", "sigmoid", False), ("mse", None, True)],
)
def test_a_text_pipeline_applies_the_activation_of_the_loss(tmp_path, bert, loss, activation, merge):
    overrides = LARGE_STEPS | {
        "task.loss": loss,
        "task.padding_id": 0,
        "finetune.lora": LORA | {"task_type": "SEQ_CLS"},
    }
    run = train_here(text_classifier_job(tmp_path, bert, overrides, is_multi_label=loss != "cross_entropy"))
    exported = run_export(run, tmp_path / "out", merge=merge)
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported.folder)
    pipeline = transformers.pipeline("text-classification", open_export(exported), tokenizer=tokenizer, top_k=None)
    theirs = [each["score"] for each in sorted(pipeline(["w1 w2"])[0], key=lambda each: each["label"])]

    scores = torch.tensor(raytrain_app.load(run).predict(x=[7, 8, 0, 0, 0, 0]))
    ours = {"softmax": scores.softmax(0), "sigmoid": scores.sigmoid(), None: scores}[activation]
    np.testing.assert_allclose(theirs, ours, rtol=0, atol=TOLERANCE)
    assert exported.warnings == []


@pytest.mark.parametrize("lora", [None, LORA | {"modules_to_save": ["classifier"]}])
def test_a_head_that_the_factory_replaced(tmp_path, vit, lora):
    overrides = LARGE_STEPS | {"task.model_args": {"folder": vit}, "finetune.lora": lora}
    run = train_here(classifier_job(tmp_path, f"{classifiers.__name__}:with_replaced_head", overrides))
    exported = run_export(run, tmp_path / "out")
    assert_same_scores(run, exported)
    if lora:
        assert exported.usage.partition(", ")[2] in (exported.folder / "README.md").read_text()


def test_a_hook_is_named_and_its_inputs_are_left_alone(tmp_path, vit):
    run = train_here(
        classifier_job(tmp_path, f"{classifiers.__name__}:with_hook", {"task.model_args": {"folder": vit}})
    )
    (warning,) = run_export(run, tmp_path / "out").warnings
    assert "are left out of the model itself" in warning
    assert raytrain_app.load(run).task.settings.image_normalisation is None


@pytest.mark.parametrize(
    ("finetune", "do_statistics_move"),
    [
        ({"freeze": ["resnet.*"]}, False),
        ({"lora": LORA | {"target_modules": ["convolution"], "modules_to_save": ["classifier"]}}, False),
        (
            {"lora": LORA | {"target_modules": ["convolution"], "modules_to_save": ["classifier", "normalization"]}},
            True,
        ),
    ],
)
def test_batch_norm_statistics_and_the_ema(tmp_path, finetune, do_statistics_move):
    resnet = classifiers.save_classifier(tmp_path / "resnet", "resnet")
    run = train_here(classifier_job(tmp_path, resnet, LARGE_STEPS | {"finetune": finetune, "train.ema_decay": 0.9}))
    assert_same_scores(run, run_export(max(run.glob("checkpoints/step-*")), tmp_path / "out"))

    base = load_file(tmp_path / "resnet/model.safetensors")
    merged = load_file(run_export(run, tmp_path / "merged", merge=True).folder / "model.safetensors")
    has_moved = {not torch.equal(base[name], merged[name]) for name in base if name.endswith("running_mean")}
    assert has_moved == {do_statistics_move}
