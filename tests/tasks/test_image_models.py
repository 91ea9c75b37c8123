"""Trains transformers' image classifiers without a wrapper."""

import shutil

import numpy as np
import pytest
import torch
import transformers

import raytrain_app
from raytrain_app.core.contract import FINE_TUNING_LR
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import resolve
from tests.support import classifiers, pretrained
from tests.support.classifiers import MEAN, STD, classifier_job, photos, save_classifier
from tests.support.pretrained import first_step, model_warnings, train_here

pytestmark = pytest.mark.slow
FACTORY = f"{classifiers.__name__}:factory"


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    return save_classifier(tmp_path_factory.mktemp("vit"))


@pytest.mark.parametrize(("is_factory", "mode"), [(False, "RGB"), (False, "L"), (True, "RGB")])
def test_the_model_gets_what_its_processor_would_give_it(tmp_path, vit, is_factory, mode):
    overrides = {"task.model": FACTORY, "task.model_args": {"folder": vit}} if is_factory else {}
    job = classifier_job(tmp_path, vit, overrides, mode=mode)
    task, model, _ = first_step(job)
    pictures = [row["x"] for row in photos(mode=mode)]
    processor = transformers.AutoImageProcessor.from_pretrained(vit, do_resize=False)
    with torch.no_grad():
        expected = model(**processor([each.convert("RGB") for each in pictures], return_tensors="pt")).logits
        np.testing.assert_allclose(task.predict(model, x=pictures), expected, atol=1e-6)
    assert expected.shape == (12, 3)
    assert model_warnings(job) == []

    resolved = resolve(job)
    assert resolved.stored_config.task["image_normalisation"] == {"mean": MEAN, "std": STD}
    assert resolved.config.optim.lr == FINE_TUNING_LR
    assert resolved.warnings == []


def test_an_export_needs_neither_the_base_nor_its_processor(tmp_path):
    base = save_classifier(tmp_path / "base", "resnet")
    names = {0: "cat", 1: "dog", 2: "fish"}
    run = train_here(classifier_job(tmp_path, base, {"task.model_args": {"id2label": names}, "data.validation": 0.4}))
    shutil.rmtree(base)
    trained = raytrain_app.load(run)
    assert trained.model.config.id2label == names
    assert trained.predict(x=photos()[0]["x"]).shape == (3,)


def test_a_job_with_another_loss_keeps_its_inputs_and_is_told(tmp_path, vit):
    model_args = {"folder": vit, "num_classes": 3}
    job = classifier_job(tmp_path, FACTORY, {"task.loss": "torch.nn:CrossEntropyLoss", "task.model_args": model_args})
    (warning,) = model_warnings(job)
    assert f"Set task.image_normalisation to {{mean: {MEAN}, std: {STD}}}" in warning


def test_images_of_another_size(tmp_path, vit):
    with pytest.raises(JobError, match=r"24 x 24 pixels .*set data.image_size"):
        model_warnings(classifier_job(tmp_path, vit, size=[24, 24]))
    enlarged = {"task.model_args": {"image_size": 24}, "finetune.lora": {"target_modules": "all-linear"}}
    (warning,) = model_warnings(classifier_job(tmp_path, vit, enlarged, size=[24, 24]))
    assert "in another shape: vit.embeddings.position_embeddings. " in warning
    resnet = save_classifier(tmp_path / "resnet", "resnet", size={"shortest_edge": 64})
    (warning,) = model_warnings(classifier_job(tmp_path, resnet))
    assert "pretrained on 64" in warning


@pytest.mark.parametrize(
    ("model_args", "message"),
    [
        ({"id2label": {1: "cat", 2: "dog", 3: "fish"}}, "every class id from 0"),
        ({"id2label": ["cat", "dog", "fish"]}, "every class id from 0"),
        ({"id2label": {0: "cat", 1: "dog", 2: "fish"}, "num_labels": 4}, "names 3 classes, and num_labels is 4"),
    ],
)
def test_class_names_that_would_go_to_other_classes(tmp_path, vit, model_args, message):
    with pytest.raises(JobError, match=rf"^task\.model_args\.id2label .*{message}"):
        first_step(classifier_job(tmp_path, vit, {"task.model_args": model_args}))


def test_the_new_head_of_a_clip_model_is_not_taken_for_its_backbone(tmp_path, vit):
    shape = classifiers.SHAPES["vit"]
    clip = shutil.copytree(vit, tmp_path / "clip")
    config = transformers.CLIPConfig(vision_config=shape, text_config=pretrained.SHAPE)
    transformers.CLIPModel(config).save_pretrained(clip)
    assert model_warnings(classifier_job(tmp_path, str(clip))) == []


def test_models_that_cannot_be_named(tmp_path, vit):
    with pytest.raises(JobError, match=r"llama model, .*only image classifiers"):
        resolve(classifier_job(tmp_path, pretrained.save_model(tmp_path / "llama", has_tokenizer=False)))
    with pytest.raises(JobError, match=r"Set task\.loss to cross_entropy"):
        resolve(classifier_job(tmp_path, vit, {"task.loss": "mse"}))
    flipping = save_classifier(tmp_path / "flipping", image_processor_type="MobileViTImageProcessor")
    with pytest.raises(JobError, match="reorders the channels"):
        resolve(classifier_job(tmp_path, flipping))
