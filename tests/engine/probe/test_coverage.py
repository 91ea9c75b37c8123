"""Trainable parameters that get no gradient, and those that only seem to get none."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from raytrain_app.engine.probe import coverage
from raytrain_app.errors import JobError
from tests.support.probing import FunctionTask, make_batch, train


class TwoLayers(nn.Module):
    """`connect(model, x)` computes the input of the last layer."""

    def __init__(self, connect):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.last = nn.Linear(4, 5)
        self.connect = connect

    def forward(self, x):
        return self.last(self.connect(self, x))


def without_gradients(model, x):
    with torch.no_grad():
        return model.first(x)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(
    ("connect", "words"),
    [
        (lambda model, x: model.first(x).detach(), "are used but get no gradient"),
        (without_gradients, "are used but get no gradient"),
        (lambda model, x: (x, model.first(x))[0], "are used but get no gradient"),
        (lambda model, x: checkpoint(model.first, x, use_reentrant=True), "use_reentrant=False"),
        (lambda model, x: x, "are not used"),
    ],
)
def test_a_parameter_without_a_gradient_is_named(connect, words):
    (warning,) = train(FunctionTask(lambda: TwoLayers(connect))).warnings
    assert ": first.weight, first.bias." in warning
    assert words in warning


def test_a_layer_in_a_plain_list_is_named():
    def factory():
        model = TwoLayers(lambda model, x: model.hidden[0](model.first(x)))
        model.hidden = [nn.Linear(4, 4)]
        return model

    (warning,) = train(FunctionTask(factory)).warnings
    assert "hidden[0].weight, hidden[0].bias" in warning
    assert "nn.ModuleList" in warning


def behind_zeros():
    model = TwoLayers(lambda model, x: model.first(x))
    nn.init.zeros_(model.last.weight)
    return model


def rare_branch():
    return TwoLayers(lambda model, x: model.first(x) if x.max() > 100 else x)


def rare_rows():
    return TwoLayers(lambda model, x: model.first(x) if len(x[x > 100]) else x)


def rare_draw(draw):
    return lambda: TwoLayers(lambda model, x: model.first(x) if draw() < 1e-6 else x)


def late_phase():
    def connect(model, x):
        model.calls = getattr(model, "calls", 0) + 1
        return model.first(x) if model.calls > 1000 else x

    return TwoLayers(connect)


def idle_expert():
    model = TwoLayers(lambda model, x: model.experts[0](model.first(x)))
    model.experts = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
    return model


@pytest.mark.parametrize(
    ("factory", "late_name"),
    [
        (behind_zeros, None),
        (rare_branch, "first.weight"),
        (rare_rows, "first.weight"),
        (rare_draw(random.random), "first.weight"),
        (rare_draw(np.random.rand), "first.weight"),
        (late_phase, "first.weight"),
        (idle_expert, "experts.1.weight"),
    ],
)
def test_layers_that_other_samples_may_reach_are_named_only_late(monkeypatch, factory, late_name):
    monkeypatch.setattr(coverage, "_LATE_STEPS", 6)
    assert not train(FunctionTask(factory), steps=5).warnings
    warnings = train(FunctionTask(factory), steps=7).warnings
    assert [late_name in warning for warning in warnings] == [True] * bool(late_name)


@pytest.mark.parametrize("steps", [1, 2])
def test_a_branch_inside_one_part_does_not_hide_an_unused_layer_beside_it(steps):
    def factory():
        model = TwoLayers(lambda model, x: model.backbone(x)[:, :4])
        model.backbone = rare_branch()
        return model

    (warning,) = train(FunctionTask(factory), steps=steps).warnings
    assert "never change: first.weight, first.bias." in warning


def test_a_loss_that_starts_at_zero_is_not_refused():
    def hinge(model, samples):
        return (model(samples["x"][:, 1:]).abs() - 100).relu().mean(dim=1)

    (warning,) = train(FunctionTask(lambda: nn.Linear(4, 5), hinge)).warnings
    assert warning.startswith("The loss and its gradient were exactly zero")


def test_the_layer_of_an_embodiment_that_has_not_come_yet_is_not_named():
    def batch_fn(step):
        batch = make_batch(step)
        batch.tags["embodiment"][:] = 0
        return batch

    def loss_of(model, samples):
        x = samples["x"][:, 1:]
        return model(model.first(x) if 1 in samples.groups else x).square().mean(dim=1)

    assert not train(FunctionTask(lambda: TwoLayers(lambda model, x: x), loss_of), batch_fn=batch_fn).warnings


@pytest.mark.parametrize(
    ("spoil", "words"), [(torch.Tensor.detach, "No parameter of task.model"), (torch.round, "exactly zero")]
)
def test_a_loss_that_teaches_nothing_is_refused(spoil, words):
    def loss_of(model, samples):
        return (spoil(model(samples["x"][:, 1:])) - samples["y"]).square().mean(dim=1)

    with pytest.raises(JobError, match=words):
        train(FunctionTask(lambda: nn.Linear(4, 5), loss_of), steps=10)
