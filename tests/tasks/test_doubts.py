"""What the supervised and the diffusion task doubt in a job, a model and the inputs of `predict`."""

import numpy as np
import pytest
import torch
from torch import nn

from raytrain_app.core.contract import Samples
from raytrain_app.core.spec import Column, DataSpec
from raytrain_app.errors import JobError
from raytrain_app.tasks import find_task
from tests.support import datasets, toys
from tests.support.jobs import lines, run_engine, table_job

COLUMNS = {"x": Column(shape=(2,), dtype="float32"), "target": Column(shape=(2,), dtype="float32")}
TIMESTEP = {"timestep": Column(shape=(), dtype="int64")}


def make_task(use, columns=COLUMNS, **keys):
    task_class, settings = find_task({"use": use, **keys})
    return task_class(settings, DataSpec(sources=["toy"], embodiments=["toy"], columns=columns))


def model_warnings(task, model, **columns):
    batch = toys.make_batch(0, 4)
    batch.inputs.update(x=batch.inputs["x"][:, 1:3], target=batch.inputs["y"][:, :2], **columns)
    with torch.no_grad():
        return [note.text for note in task.model_notes(model, Samples(batch, torch.device("cpu")))]


class Swallows(nn.Linear):
    def forward(self, x, *args, **kwargs):
        return super().forward(x)


def test_an_input_that_the_model_swallows_is_named():
    (warning,) = model_warnings(make_task("supervised"), Swallows(2, 2), timestep=np.arange(1, 5))
    assert "`timestep`" in warning
    time_warning, condition_warning = model_warnings(make_task("diffusion"), Swallows(2, 2))
    assert "`t`" in time_warning
    assert "`conditioned`" in condition_warning


@pytest.mark.parametrize("use", ["supervised", "diffusion"])
def test_a_model_that_starts_at_zero_is_not_taken_to_ignore_its_inputs(use):
    task = make_task(use)
    model = task.build_model()
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    assert not model_warnings(task, model, timestep=np.arange(1, 5))


def test_timesteps_that_count_from_zero_are_doubted():
    task = make_task("supervised")
    (warning,) = model_warnings(task, task.build_model(), timestep=np.arange(4))
    assert "count from 1" in warning


@pytest.mark.parametrize(
    ("keys", "named_key"),
    [
        ({"objective": "flow", "noise_schedule": "cosine"}, "task.noise_schedule"),
        ({"loss_weight": 2}, "task.loss_weight"),
        ({"loss": "huber", "loss_weight": 0}, "task.loss "),
        ({"noise_schedule": "cosine", "loss": "huber", "loss_weight": 2}, None),
    ],
)
def test_a_setting_without_effect_is_named(keys, named_key):
    notes = make_task("diffusion", **keys).job_notes()
    assert [note.text.startswith(named_key) for note in notes] == [True] * bool(named_key)


@torch.no_grad()
def test_a_count_of_zero_gives_no_samples():
    task = make_task("diffusion", {"target": COLUMNS["target"]})
    model = task.build_model()
    assert task.predict(model, count=0).shape == (0, 2)
    with pytest.raises(JobError, match="count is -1"):
        task.predict(model, count=-1)


@pytest.mark.parametrize(
    ("columns", "inputs", "words"),
    [
        ({}, {"x": [np.nan, 0]}, "NaN or infinity"),
        ({"x": Column(shape=(2,), dtype="uint8")}, {"x": [0.2, 0.9]}, "was uint8 in training"),
        ({"x": Column(shape=(2,), dtype="uint8")}, {"x": [300, 1]}, "was uint8 in training"),
        (TIMESTEP, {"x": [0, 0]}, "trained with a timestep"),
        (TIMESTEP, {"x": [0, 0], "timestep": 0}, "count from 1"),
        ({}, {"x": [0, 0], "timestep": 1}, "trained without a timestep"),
    ],
)
@torch.no_grad()
def test_predict_warns_of_inputs_unlike_those_of_training(columns, inputs, words):
    task = make_task("supervised", COLUMNS | columns)
    with pytest.warns(UserWarning, match=words):
        task.predict(task.build_model(), **inputs)


def test_predict_refuses_what_is_no_array():
    task = make_task("supervised")
    with pytest.raises(JobError, match="x is not an array of numbers"):
        task.predict(task.build_model(), x=[[1.0], [1.0, 2.0]])


class Exact(nn.Linear):
    def forward(self, x):
        return x + 0 * super().forward(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "target", "expected_mse"),
    [
        ({"task.model": f"{__name__}:Exact", "task.loss": "torch.nn:L1Loss"}, [1.0, 2.0], 0),
        ({"task.model": "torch.nn:Linear", "task.loss": "torch.nn:CrossEntropyLoss"}, 1, None),
    ],
)
def test_an_optional_metric_is_logged_if_it_applies_even_when_it_is_zero(tmp_path, keys, target, expected_mse):
    path = datasets.write_parquet(tmp_path / "t.parquet", {"x": [[1.0, 2.0]] * 20, "target": [target] * 20})
    overrides = keys | {"task.model_args": {"in_features": 2, "out_features": 2}, "train.steps": 1}
    run_engine(table_job(path, overrides), tmp_path / "run")
    assert lines(tmp_path / "run/metrics.jsonl")[-1].get("val/mse") == expected_mse


@pytest.mark.slow
def test_info_nce_as_task_loss_is_refused_on_every_rank(tmp_path):
    job = table_job(datasets.table(tmp_path / "t.parquet"), {"task.loss": "tests.tasks.test_loss_checks:info_nce"})
    for result in run_engine(job, tmp_path / "run", world_size=2, may_fail=True):
        assert result.type is JobError
        assert "task.loss compares samples" in result.message
