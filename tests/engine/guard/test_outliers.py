"""Finite but absurd values that would wreck a model's running statistics."""

from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import skimage
import torch
from safetensors.torch import load_file
from torch import nn

from raytrain_app.config.jobfile import read_job
from raytrain_app.data.plan import DataShard
from raytrain_app.engine.guard.outliers import OutlierWatch
from raytrain_app.engine.loop import Trainer
from raytrain_app.engine.trainer_io import TrainerIO
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import resolve
from tests.engine.steps import run_steps, take_steps
from tests.support import probing, toys
from tests.support.jobs import SGD, lines, run_engine
from tests.support.toys import make_batch, make_trainer, weights_of

BATCH_NORM = {"batch_norm": True, "dropout": 0.2}


class RunningMean(toys.Net):
    """A model that keeps statistics of its own, under names that do not say so."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(8), persistent=False)
        self.register_buffer("spread", torch.ones(8), persistent=False)
        self.interfere = self.normalise

    def normalise(self, hidden):
        self.centre.lerp_(hidden.detach().mean(0), 0.1)
        self.spread.lerp_(hidden.detach().square().mean(0), 0.1)
        return (hidden - self.centre) / self.spread.sqrt()


def with_values(batch, values):
    for row, value in values.items():
        batch.inputs["x"][row, 2] = value
    return batch


def without(batch, rows):
    return batch.take(np.setdiff1d(np.arange(len(batch)), rows))


def drops(run):
    events = [event for steps in run.steps_by_rank for step in steps for event in step.events]
    return [(kind, indices) for kind, action, indices in events if action != "retried"]


@pytest.mark.parametrize("micro_batch_size", [None, 5])
@pytest.mark.parametrize("values", [{3: 65535}, {0: -99999, 7: 1e30}])
def test_an_outlier_is_named_and_leaves_no_trace(values, micro_batch_size):
    settings = {"world_size": 1, "model_args": BATCH_NORM, "train": {"micro_batch_size": micro_batch_size}}
    batches = [make_batch(step, 16) for step in range(3)]
    clean_run = run_steps([batches[0], without(batches[1], [*values]), batches[2]], **settings)
    run = run_steps([batches[0], with_values(batches[1], values), batches[2]], **settings)
    assert {kind for kind, _ in drops(run)} == {"outlier"}
    assert sorted(index for _, indices in drops(run) for index in indices) == [1000 + row for row in values]
    toys.assert_identical(run.weights, clean_run.weights)


def test_an_outlier_is_found_beside_other_faults():
    batch = with_values(make_batch(0, 32, {1: toys.NAN_LOSS, 30: toys.NAN_GRAD}), {9: 65535})
    faults = [{"kind": "oom", "step": 1, "above": 16}]
    run = run_steps([batch], world_size=1, model_args=BATCH_NORM, guard={"faults": faults})
    assert sorted(drops(run)) == [("nonfinite_grad", [30]), ("nonfinite_loss", [1]), ("outlier", [9])]


def test_a_models_own_running_statistics_are_watched_too(monkeypatch):
    monkeypatch.setattr(toys.ToyTask, "default_model", RunningMean)
    batches = [make_batch(0, 16), with_values(make_batch(1, 16), {5: 65535}), with_values(make_batch(2, 16), {5: 300})]
    assert drops(run_steps(batches, world_size=1)) == [("outlier", [1005])]


@pytest.mark.parametrize("batch_size", [4, 64])
@pytest.mark.parametrize("distribution", ["student", "lognormal", "pareto", "unscaled", "rare_flags"])
def test_heavy_tails_raise_no_alarm_and_change_no_bit(distribution, batch_size):
    random = np.random.default_rng(0)
    shape = (40, batch_size, 4)
    values = {
        "student": random.standard_t(2, shape),
        "lognormal": random.lognormal(sigma=2, size=shape),
        "pareto": random.pareto(1.2, shape),
        "unscaled": random.normal(size=shape) * [1e5, 1, 1e-3, 100] + [0, 1e4, 0, 0],
        "rare_flags": 100 * (random.random(shape) < 0.01),
    }[distribution]
    batches = [make_batch(step, batch_size, density=1) for step in range(len(values))]
    for batch, features in zip(batches, values, strict=True):
        batch.inputs["x"][:, 1:] = features
    trainer = make_trainer(model_args={"batch_norm": True})
    assert not any(result.events for result in take_steps(trainer, batches))

    # Some of these steps were searched for outliers, which must not have changed their gradients or their buffers.
    unwatched = make_trainer(model_args={"batch_norm": True})
    with mock.patch.object(OutlierWatch, "compare_statistics"):
        take_steps(unwatched, batches)
    toys.assert_identical(weights_of(trainer), weights_of(unwatched))


def photograph_batch(step, scale):
    """Has patches of a photograph, some of them blank. In every third batch, all are black but one."""
    random = np.random.default_rng(step)
    patches = skimage.util.view_as_blocks(skimage.data.camera(), (16, 16)).reshape(-1, 1, 16, 16)
    pictures = random.choice(patches, 12).astype(np.float32)
    pictures[0] = 255
    pictures[1 : 2 if step % 3 else None] = 0
    batch = probing.make_batch(step)
    batch.inputs["picture"] = scale * pictures
    return batch


def convolutional_net():
    layers = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Conv2d(4, 5, 3), nn.BatchNorm2d(5)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def train_on_pictures(batches):
    task = probing.FunctionTask(
        convolutional_net, lambda model, samples: (model(samples["picture"]) - samples["y"]).square().mean(dim=1)
    )
    trainer = Trainer(task, toys.make_job(), torch.device("cpu"), TrainerIO(list))
    results = take_steps(trainer, batches)
    return trainer, [event for pair in zip(batches, results, strict=True) for event in toys.events_of(*pair)]


@pytest.mark.parametrize("scale", [1 / 255, 1, 257])
def test_photographs_of_any_depth_raise_no_alarm(scale):
    _, events = train_on_pictures([photograph_batch(step, scale) for step in range(9)])
    assert events == []


@pytest.mark.parametrize("value", [65535, 3e38])
def test_one_absurd_pixel_costs_its_picture_alone(value):
    batches = [photograph_batch(step, 1 / 255) for step in range(3)]
    batches[1].inputs["picture"][5, 0, 8, 8] = value
    trainer, events = train_on_pictures(batches)
    assert events == [("outlier", "dropped", [1005])]

    torch.manual_seed(0)
    model = convolutional_net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in [batches[0], without(batches[1], [5]), batches[2]]:
        optimizer.zero_grad()
        output = model(torch.tensor(batch.inputs["picture"]))
        nn.functional.mse_loss(output, torch.tensor(batch.inputs["y"])).backward()
        optimizer.step()
    toys.assert_close(trainer.state.model.state_dict(), model.state_dict())


def test_an_injected_outlier_is_found_on_any_rank():
    faults = [{"kind": "outlier", "step": 2, "rank": 1, "samples": 2}]
    run = run_steps([make_batch(step, 32) for step in range(3)], model_args=BATCH_NORM, guard={"faults": faults})
    assert drops(run) == [("outlier", [1001, 1003])]


def test_an_outlier_is_not_injected_into_a_model_without_running_statistics():
    trainer = make_trainer(guard={"faults": [{"kind": "outlier", "step": 50}]})
    with pytest.raises(JobError, match="the model has no running statistics"):
        trainer.step(make_batch(0, 8))


@pytest.mark.parametrize("is_frozen", [False, True])
def test_an_outlier_is_injected_only_if_the_statistics_move(is_frozen):
    def build():
        norm = nn.BatchNorm1d(5).requires_grad_(not is_frozen).train(not is_frozen)
        return nn.Sequential(nn.Linear(4, 5), norm)

    guard = {"faults": [{"kind": "outlier", "step": 2}]}
    with pytest.raises(JobError, match="no running statistics") if is_frozen else nullcontext():
        run = probing.train(probing.FunctionTask(build), guard=guard)
        assert run.trainer.meter.counts["guard_dropped/outlier"] == 1


class TableNorm(nn.Sequential):
    """It divides by zero in a row whose first value is 7."""

    def __init__(self):
        super().__init__(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.SiLU(), nn.Linear(8, 2))

    def forward(self, x):
        return super().forward(x / (x[:, :1] != 7))


def test_a_whole_job_names_its_bad_rows_in_training_and_in_validation(tmp_path):
    x = np.random.default_rng(0).normal(size=(256, 4)).astype(np.float32)
    target = x[:, :2].copy()
    x[::32, 0] = 7
    x[5::32, 1] = 65535
    np.savez(tmp_path / "t.npz", x=x, target=target)
    job = {
        "run": {"storage": str(tmp_path / "runs")},
        "task": {"use": "supervised", "model": f"{__name__}:TableNorm"},
        "data": {"sources": [{"path": str(tmp_path / "t.npz")}], "validation": 0.25},
        "train": {"epochs": 4, "batch_size": 32},
    }
    job = read_job(job, SGD)
    run_engine(job, tmp_path / "run")

    incidents = lines(tmp_path / "run/incidents.jsonl")
    assert {incident["action"] for incident in incidents} == {"dropped"}
    assert {incident["phase"] for incident in incidents if incident["kind"] == "outlier"} == {"forward", "validation"}
    named = {(incident["kind"], sample["index"]) for incident in incidents for sample in incident["samples"]}
    bad_losses = {("nonfinite_loss", row) for row in range(0, 256, 32)}
    assert named == bad_losses | {("outlier", row) for row in range(5, 256, 32)}

    torch.manual_seed(0)
    model = TableNorm()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in resolve(job).training_batches(DataShard(), 0):
        rows = ~np.isin(batch.tags["index"] % 32, [0, 5])
        optimizer.zero_grad()
        output = model(torch.tensor(batch.inputs["x"][rows]))
        nn.functional.mse_loss(output, torch.tensor(batch.inputs["target"][rows])).backward()
        optimizer.step()
    toys.assert_close(load_file(tmp_path / "run/final/model.safetensors"), model.state_dict())
