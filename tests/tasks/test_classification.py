"""Trains classifiers with the supervised task, and compares them with plain torch."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

import raytrain_app
from raytrain_app.core.batch import Batch
from raytrain_app.core.contract import Samples
from raytrain_app.data.plan import DataShard
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import resolve
from raytrain_app.tasks import find_task
from tests.support import toys
from tests.support.jobs import SGD, lines, run_engine, table_job
from tests.support.pretrained import first_step, model_warnings

ROWS = 60
RNG = np.random.default_rng(0)
X = RNG.normal(size=(ROWS, 5)).astype(np.float32)
IDS = X[:, :3].argmax(axis=1)
SOFT = torch.tensor(X[:, :3]).softmax(1).numpy()
PIXEL_IDS = RNG.integers(0, 3, (ROWS, 4, 2))
TOKEN_IDS = RNG.integers(0, 3, (ROWS, 4))


class Scores(nn.Linear):
    """Returns scores of any shape, in one of the ways that models return them."""

    def __init__(self, shape=(3,), form="tensor"):
        super().__init__(5, int(np.prod(shape)))
        self.shape = shape
        self.form = form

    def forward(self, x):
        scores = super().forward(x).reshape(len(x), *self.shape)
        forms = {
            "tensor": scores,
            "object": SimpleNamespace(logits=scores),
            "dict": {"logits": scores},
            "tuple": (scores,),
            "softmax": scores.softmax(-1),
        }
        return forms[self.form]


def head_for(num_classes):
    return nn.Linear(5, num_classes)


def reads_logits(output, target):
    return functional.cross_entropy(output.logits, target, reduction="none")


def error_rate(scores, target):
    return (scores.argmax(1) != target).float().mean()


def job_for(folder, target, overrides=None, loss_mask=None, **model_args):
    columns = {"x": X, "target": target} | ({} if loss_mask is None else {"loss_mask": loss_mask})
    np.savez(folder / "rows.npz", **columns)
    task = {"use": "supervised", "loss": "cross_entropy"}
    if model_args:
        task |= {"model": f"{__name__}:Scores", "model_args": model_args}
    return table_job(folder / "rows.npz", {"task": task, "data.validation": 0.3} | (overrides or {}))


def with_label(labels, row, value):
    changed = labels.astype(np.result_type(labels, np.asarray(value)))
    changed[row] = value
    return changed


def mean_values(job):
    """Returns the scores and the labels of the job's first batch, and the mean of each loss and metric there."""
    task, model, batch = first_step(job)
    samples = Samples(batch, torch.device("cpu"), validating=True)
    mask = samples.masks.get("target", ...)
    means = {name: values[mask].mean().item() for name, values in task.losses(model, samples).items()}
    with torch.no_grad():
        scores = torch.tensor(task.predict(model, x=batch.inputs["x"]))
    return scores, samples, means


def test_training_matches_a_plain_loop_through_faults_and_a_resume_and_accuracy_is_exact(tmp_path):
    labels = with_label(IDS, slice(None, None, 4), -100)
    labels = with_label(labels, slice(1, None, 20), np.nan)
    faults = [{"kind": "oom", "step": 2}]
    overrides = SGD | {"train.batch_size": 7, "train.micro_batch_size": 2, "train.ema_decay": None}
    overrides |= {"guard.faults": faults, "task.metrics": [f"{__name__}:error_rate"]}
    run_engine(job_for(tmp_path, labels, overrides | {"train.steps": 6}, form="object"), tmp_path / "run", 3)
    job = job_for(tmp_path, labels, overrides | {"train.steps": 12}, form="object")
    run_engine(job, tmp_path / "run", world_size=2)

    torch.manual_seed(0)
    model = Scores()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in resolve(job).training_batches(DataShard(), 0):
        x, target = torch.tensor(batch.inputs["x"]), torch.tensor(batch.inputs["target"])
        optimizer.zero_grad()
        functional.cross_entropy(model(x[target >= 0]), target[target >= 0].long()).backward()
        optimizer.step()
    toys.assert_close(load_file(tmp_path / "run/final/model.safetensors"), model.state_dict())

    held_out = Batch.join(list(resolve(job).validation_batches(DataShard()))).inputs
    predicted = raytrain_app.load(tmp_path / "run/final").predict(x=held_out["x"]).argmax(axis=1)
    accuracy = (predicted == held_out["target"])[held_out["target"] >= 0].mean()
    metrics = lines(tmp_path / "run/metrics.jsonl")[-1]
    assert 0 < accuracy < 1
    assert metrics["val/accuracy"] == pytest.approx(accuracy, abs=1e-12)
    assert metrics["val/error_rate"] == pytest.approx(1 - accuracy)
    assert "val/mse" not in metrics


def test_the_default_model_learns_the_classes_of_the_data(tmp_path):
    run_engine(job_for(tmp_path, IDS, {"train.steps": 40, "optim.lr": 0.003}), tmp_path / "run")
    scores = raytrain_app.load(tmp_path / "run/final", weights="model").predict(x=X)
    assert scores.shape == (ROWS, 3)
    assert (scores.argmax(axis=1) == IDS).mean() > 0.85


@pytest.mark.parametrize(
    ("labels", "model_args", "class_axis"),
    [
        (IDS.astype(np.uint8), {}, 1),
        (IDS.astype(np.float32), {"form": "dict"}, 1),
        (IDS > 0, {}, 1),
        (IDS[:, None], {}, 1),
        (IDS, {"shape": [7]}, 1),
        (PIXEL_IDS, {}, 1),
        (PIXEL_IDS[:, None], {}, 1),
        (TOKEN_IDS, {"shape": [3, 4]}, 1),
        (TOKEN_IDS, {"shape": [4, 3], "form": "object"}, 2),
    ],
)
def test_class_ids_of_any_type_and_shape(tmp_path, labels, model_args, class_axis):
    scores, samples, means = mean_values(job_for(tmp_path, labels, **model_args))
    scores = scores.movedim(class_axis, 1)
    target = samples["target"].long().reshape(scores[:, 0].shape)
    assert means["target"] == pytest.approx(functional.cross_entropy(scores, target).item())
    assert means["val/accuracy"] == pytest.approx((scores.argmax(1) == target).float().mean().item())


@pytest.mark.parametrize(
    ("labels", "class_axis"),
    [
        (SOFT, 1),
        (np.eye(3, dtype=np.int64)[IDS], 1),
        (np.eye(3)[TOKEN_IDS], 2),
        (np.moveaxis(np.eye(3)[PIXEL_IDS], -1, 1), 1),
    ],
)
def test_soft_and_one_hot_labels(tmp_path, labels, class_axis):
    scores, samples, means = mean_values(job_for(tmp_path, labels))
    scores, target = scores.movedim(class_axis, 1), samples["target"].float().movedim(class_axis, 1)
    assert means["target"] == pytest.approx(functional.cross_entropy(scores, target).item())
    assert means["val/accuracy"] == pytest.approx((scores.argmax(1) == target.argmax(1)).float().mean().item())


def test_ignored_and_masked_labels_count_for_nothing_and_add_no_class(tmp_path):
    is_kept = RNG.random(PIXEL_IDS.shape) < 0.7
    labels = np.where(RNG.random(PIXEL_IDS.shape) < 0.2, 255, PIXEL_IDS)
    labels = np.where(is_kept, labels, RNG.choice([-7, 10**12], PIXEL_IDS.shape))
    job = job_for(tmp_path, labels, {"task.ignore_index": 255}, loss_mask=is_kept)
    scores, samples, means = mean_values(job)
    target = torch.where(samples["loss_mask"], samples["target"], 255)
    assert scores.shape[1] == 3
    assert means["target"] == pytest.approx(functional.cross_entropy(scores, target, ignore_index=255).item())
    assert means["val/accuracy"] == pytest.approx((scores.argmax(1) == target)[target != 255].float().mean().item())


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (with_label(IDS, 17, -1), "rows.npz, row 17: target holds -1, .*task.ignore_index"),
        (with_label(IDS, 17, 2.5), "row 17: target holds 2.5, which is not a class id"),
        (with_label(PIXEL_IDS, 17, 10**9), "row 17: target holds 1000000000, which is too large"),
        (with_label(SOFT, 17, 0.5), "row 17: target is negative or does not sum to 1"),
        (with_label(np.eye(3, dtype=int)[IDS], 17, 0), "row 17: target is negative or does not sum to 1"),
        (SOFT * 2, "row 0: .*Soft labels must sum to 1"),
        (IDS * 0, "at least two classes"),
        (IDS * 0 - 100, "Every label in target is masked"),
    ],
)
def test_wrong_labels_are_refused_before_training(tmp_path, labels, message):
    with pytest.raises(JobError, match=message):
        resolve(job_for(tmp_path, labels))


def test_classes_without_rows_get_a_warning(tmp_path):
    (warning,) = resolve(job_for(tmp_path, with_label(IDS, 17, 255))).warnings
    assert "256 classes, because rows.npz, row 17 holds 255" in warning
    assert "task.ignore_index" in warning
    assert resolve(job_for(tmp_path, IDS + 1, {"task.ignore_index": 0})).warnings == []


@pytest.mark.parametrize("loss", ["cross_entropy", "torch.nn:CrossEntropyLoss"])
@pytest.mark.parametrize(
    ("labels", "model_args", "message"),
    [
        (with_label(IDS, 17, 3), {"shape": [3]}, "scores 3 classes, and the labels have 4: rows.npz, row 17 holds 3"),
        (IDS % 2, {"shape": [1]}, "BCEWithLogitsLoss"),
        (IDS, {"shape": []}, "a score for each class"),
        (IDS, {"form": "tuple"}, "returned tuple"),
        (SOFT, {"shape": [4]}, r"soft or one-hot target has shape \[16, 3\]"),
    ],
)
def test_an_output_that_does_not_fit_the_labels_is_refused(tmp_path, loss, labels, model_args, message):
    job = job_for(tmp_path, labels, {"task.loss": loss, "task.metrics": "accuracy"}, **model_args)
    for meet_the_output in (model_warnings, mean_values):
        with pytest.raises(JobError, match=message):
            meet_the_output(job)


def test_doubts_about_the_output(tmp_path):
    assert model_warnings(job_for(tmp_path, IDS, form="object")) == []
    assert model_warnings(job_for(tmp_path, TOKEN_IDS[:, :3])) == []
    (warning,) = model_warnings(job_for(tmp_path, IDS, form="softmax"))
    assert "Remove the softmax" in warning
    (warning,) = model_warnings(job_for(tmp_path, TOKEN_IDS[:, :3], shape=[3, 3]))
    assert "its first or its last axis" in warning


@pytest.mark.parametrize(
    "metrics", ["accuracy", ["accuracy"], ["val/accuracy"], {"accuracy": True}, {"accuracy": None}]
)
def test_the_ways_to_name_accuracy(metrics):
    _, settings = find_task({"use": "supervised", "metrics": metrics})
    assert settings.metrics == {"accuracy": "accuracy"}


@pytest.mark.parametrize("loss", ["torch.nn:CrossEntropyLoss", f"{__name__}:reads_logits"])
def test_a_users_loss_gets_the_logits_or_the_whole_output(tmp_path, loss):
    job = job_for(tmp_path, IDS, {"task.loss": loss, "task.metrics": {"top1": "accuracy"}}, form="object")
    scores, samples, means = mean_values(job)
    assert means["target"] == pytest.approx(functional.cross_entropy(scores, samples["target"]).item())
    assert means["val/top1"] == pytest.approx((scores.argmax(1) == samples["target"]).float().mean().item())
    assert model_warnings(job) == []


def test_accuracy_under_a_binary_loss(tmp_path):
    overrides = {"task.loss": "torch.nn:BCEWithLogitsLoss", "task.metrics": ["accuracy"]}
    scores, samples, means = mean_values(job_for(tmp_path, (X[:, :3] > 0).astype(np.float32), overrides))
    assert means["val/accuracy"] == pytest.approx(((scores > 0) == samples["target"]).float().mean().item())


def test_a_factory_is_told_the_number_of_classes(tmp_path):
    _, model, _ = first_step(job_for(tmp_path, IDS, {"task.model": f"{__name__}:head_for"}))
    assert model.out_features == 3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"task.loss": "accuracy"}, "has no gradient"),
        ({"task.loss": "crossentropy"}, "cross_entropy"),
        ({"task.loss": "mse", "task.metrics": ["accuracy"]}, "Set task.loss to cross_entropy"),
        ({"task.loss": "torch.nn:CrossEntropyLoss", "task.ignore_index": 1}, "applies only to"),
        ({"task.metrics": ["acuracy"]}, "accuracy"),
    ],
)
def test_wrong_settings(tmp_path, overrides, message):
    with pytest.raises(JobError, match=message):
        resolve(job_for(tmp_path, IDS, overrides))
