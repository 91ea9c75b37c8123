"""Losses, metrics and models of a user's own task that compare samples, and those that only look as if they did."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from raytrain_app.errors import JobError
from tests.support.probing import FunctionTask, squared_error, train


def linear():
    return nn.Linear(4, 5)


def zeros():
    model = linear()
    nn.init.zeros_(model.weight)
    nn.init.zeros_(model.bias)
    return model


def predict(model, samples):
    return model(samples["x"][:, 1:]).float()


def info_nce(model, samples):
    logits = predict(model, samples) @ samples["y"].T
    return functional.cross_entropy(logits, torch.arange(len(logits)), reduction="none")


def triplet(model, samples):
    negatives = samples["y"].roll(1, dims=0)
    return functional.triplet_margin_loss(predict(model, samples), samples["y"], negatives, reduction="none")


def correlation(model, samples):
    pair = torch.stack([predict(model, samples)[:, 0], samples["y"][:, 0]])
    return (1 - torch.corrcoef(pair)[0, 1]).expand(len(samples["y"]))


def normalised_by_the_batch(model, samples):
    errors = squared_error(model, samples)
    return errors / errors.mean().detach()


def batch_mean(model, samples):
    errors = squared_error(model, samples)
    return errors.mean().expand_as(errors)


def noisy(model, samples):
    return (predict(model, samples) + torch.randn_like(samples["y"])).square().mean(dim=1)


def noisy_batch_mean(model, samples):
    errors = noisy(model, samples)
    return errors.mean().expand_as(errors)


def weighted_classes(model, samples):
    labels = samples["y"].argmax(dim=1)
    return functional.cross_entropy(predict(model, samples), labels, torch.arange(1.0, 6), reduction="none")


def in_training(loss_fn):
    return lambda model, samples: (loss_fn if model.training else squared_error)(model, samples)


def with_norm(**options):
    return lambda: nn.Sequential(linear(), nn.BatchNorm1d(5, **options), nn.Dropout())


def rejection_sampling(model, samples):
    return torch.distributions.Gamma(predict(model, samples).exp(), 1.0).rsample().mean(dim=1)


def functional_norm(model, samples):
    return (functional.batch_norm(predict(model, samples), None, None, training=True) - samples["y"]).square().mean(1)


class OwnNorm(nn.Linear):
    def __init__(self):
        super().__init__(4, 5)
        self.register_buffer("running_mean", torch.zeros(4))

    def forward(self, x):
        mean = x.mean(dim=0) if self.training else self.running_mean
        self.running_mean.lerp_(mean, 0.1)
        return super().forward(x - mean)


def recurrent_over_the_batch():
    class Recurrent(nn.GRU):
        def forward(self, x):
            return super().forward(x[:, None])[0][:, 0]

    return Recurrent(4, 5)


@pytest.mark.parametrize("train_keys", [{}, {"precision": "bf16"}, {"micro_batch_size": 1}])
@pytest.mark.parametrize("loss_fn", [info_nce, triplet, normalised_by_the_batch])
def test_a_loss_that_compares_samples_is_refused(loss_fn, train_keys):
    with pytest.raises(JobError, match="fit: this loss or metric compares samples"):
        train(FunctionTask(linear, loss_fn), train=train_keys)


@pytest.mark.parametrize(
    ("task", "name"),
    [
        (FunctionTask(zeros, info_nce), "fit"),
        (FunctionTask(linear, correlation), "fit"),
        (FunctionTask(with_norm(), in_training(info_nce)), "fit"),
        (FunctionTask(with_norm(track_running_stats=False), info_nce), "fit"),
        (FunctionTask(recurrent_over_the_batch), "fit"),
        (FunctionTask(linear, metric_fn=correlation), "val/score"),
    ],
)
def test_other_ways_to_compare_samples_are_refused(task, name):
    with pytest.raises(JobError, match=f"^{name}: this loss or metric compares samples"):
        train(task)


@pytest.mark.parametrize("loss_fn", [info_nce, triplet, correlation, normalised_by_the_batch])
def test_the_two_samples_of_a_costly_model_are_enough(monkeypatch, loss_fn):
    monkeypatch.setattr("raytrain_app.engine.probe.samples._COSTLY_PARAMETERS", 1)
    with pytest.raises(JobError, match="compares samples"):
        train(FunctionTask(linear, loss_fn))


def test_mixup_trains_with_a_warning():
    def mixup(model, samples):
        partners = torch.randperm(len(samples["y"]))
        x, y = (torch.lerp(samples[name], samples[name][partners], 0.3) for name in ("x", "y"))
        return squared_error(model, {"x": x, "y": y})

    (warning,) = train(FunctionTask(linear, in_training(mixup))).warnings
    assert "That suits mixup" in warning


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "task",
    [
        FunctionTask(linear, batch_mean),
        FunctionTask(linear, noisy),
        FunctionTask(linear, noisy_batch_mean),
        FunctionTask(linear, weighted_classes),
        FunctionTask(linear, rejection_sampling),
        FunctionTask(linear, functional_norm),
        FunctionTask(OwnNorm),
        FunctionTask(with_norm()),
        FunctionTask(with_norm(track_running_stats=False)),
    ],
)
def test_independent_samples_raise_no_alarm(task, precision):
    assert not train(task, steps=1, train={"precision": precision}).warnings
