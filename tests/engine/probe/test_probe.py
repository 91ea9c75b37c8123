"""The probe leaves no trace, survives bad samples, and reports on every rank."""

import random
from functools import cached_property
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from raytrain_app.core.notes import Note
from raytrain_app.engine.probe import snapshot
from raytrain_app.engine.probe.probe import Probe, ProbeResult
from raytrain_app.errors import JobError, RunFailed
from tests.support import toys
from tests.support.probing import FunctionTask, make_batch, train
from tests.support.ranks import on_ranks


class Restless(nn.Module):
    """Changes every kind of state in each forward pass, in either mode."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout(0.2))
        self.codes = nn.Embedding(3, 5, max_norm=0.5)
        self.centre = nn.Parameter(torch.zeros(5), requires_grad=False)
        self.register_buffer("total", torch.zeros(5), persistent=False)
        self.plain = torch.zeros(5)
        self.history = []
        self.calls = 0
        self.torch_generator = torch.Generator().manual_seed(1)
        self.numpy_generator = np.random.default_rng(1)

    def forward(self, x):
        hidden = self.layers(x) + self.codes(torch.tensor(self.calls % 3))
        mean = hidden.detach().mean(dim=0)
        self.calls += 1
        self.history.append(mean)
        self.centre.data.lerp_(mean, 0.1)
        self.total = self.total + mean
        self.plain += mean
        noise = torch.rand(5, generator=self.torch_generator) + self.numpy_generator.random() + random.random()
        return hidden + 0.01 * (self.centre + self.total + self.plain + noise + len(self.history))


@pytest.mark.parametrize(("precision", "large_size"), [("fp32", 1), ("fp32", 1000), ("bf16", 1), ("fp16", 1000)])
def test_a_run_is_bit_identical_without_the_probe(monkeypatch, precision, large_size):
    monkeypatch.setattr(snapshot, "_LARGE_PARAMETER_SIZE", large_size)
    faults = [{"kind": "oom", "step": 1}, {"kind": "nonfinite_loss", "step": 2}]
    sections = {"train": {"precision": precision, "loss_scale": 8}, "guard": {"faults": faults}}
    probed = train(FunctionTask(Restless), **sections)
    with mock.patch.object(Probe, "run", return_value=ProbeResult(notes=[], refusal=None, trace=None)):
        plain = train(FunctionTask(Restless), **sections)
    toys.assert_identical(toys.weights_of(probed.trainer), toys.weights_of(plain.trainer))
    assert probed.model.calls == plain.model.calls
    assert probed.trainer.meter.counts["guard_retried/oom"] == 1
    (warning,) = probed.warnings
    assert warning.startswith("Training changes plain, calls in task.model")


class Caches(nn.Linear):
    def __init__(self):
        super().__init__(4, 5)
        self.register_buffer("table", None, persistent=False)

    def forward(self, x):
        self.table = torch.arange(4.0)
        self.last_input = x
        return super().forward(x + self.table)


class WarmsUp(nn.Linear):
    def __init__(self):
        super().__init__(4, 5)
        self.calls = 1

    def forward(self, x):
        self.calls += self.training
        return super().forward(x) * self.calls / 10

    def get_extra_state(self):
        return torch.tensor(self.calls)

    def set_extra_state(self, calls):
        self.calls = int(calls)


@pytest.mark.parametrize("factory", [Caches, WarmsUp])
def test_a_cache_and_extra_state_are_not_taken_for_unsaved_state(factory):
    assert not train(FunctionTask(factory), steps=1).warnings


class WarmsUpInTraining(WarmsUp):
    """Its extra state leaves out `scale`."""

    scale = 1.0

    def forward(self, x):
        if not self.training:
            return super().forward(x)
        self.scale *= 0.9
        return super().forward(x) * self.scale


def test_state_that_only_training_reads_and_extra_state_lacks_is_named():
    (warning,) = train(FunctionTask(WarmsUpInTraining), steps=1).warnings
    assert warning.startswith("Training changes scale in task.model")
    assert "other weights" in warning
    assert "exported" not in warning


class Reports(FunctionTask):
    """Obeys the fault codes, and says how its `model_notes` was called."""

    def __init__(self):
        super().__init__(lambda: nn.Linear(4, 5), self.loss_of)

    @staticmethod
    def loss_of(model, samples):
        return toys.spoil(model(samples["x"][:, 1:]), code=samples["x"][:, 0]).square().mean(dim=1)

    def model_notes(self, model, samples):
        is_finite = bool(self.loss_of(model, samples).isfinite().all())
        return [Note(f"finite {is_finite}, training {model.training}, gradients {torch.is_grad_enabled()}")]


@pytest.mark.parametrize("code", [toys.NAN_INPUT, toys.NAN_LOSS, toys.NAN_GRAD, toys.HUGE_FORWARD, toys.HUGE_BACKWARD])
def test_the_task_is_asked_about_sound_samples(code):
    run = train(Reports(), steps=1, batch_fn=lambda step: make_batch(step, codes={0: code, 5: code}))
    assert run.warnings == ["finite True, training False, gradients False"]
    assert run.trainer.meter.counts["guard/samples_dropped"] == 2


def test_a_model_that_takes_only_its_own_batch_size_trains():
    def loss_of(model, samples):
        return model(samples["x"][:, 1:].reshape(12, 4)).square().mean(dim=1)

    run = train(FunctionTask(lambda: nn.Linear(4, 5), loss_of))
    assert run.trainer.state.updates == 3
    assert not run.warnings


class Refuses(Reports):
    def model_notes(self, model, samples):
        raise JobError("This model cannot be meant.")


@pytest.mark.slow
def test_a_refusal_reaches_ranks_with_empty_shards():
    def run_rank(rank):
        train(Refuses(), batch_fn=lambda step: toys.deal(make_batch(step, size=1), rank, 2))

    for result in on_ranks(2, run_rank, may_fail=True):
        assert result.type is JobError
        assert result.message == "This model cannot be meant."


def test_a_run_that_has_begun_resumes_with_a_warning(tmp_path):
    train(Reports(), steps=1, folder=tmp_path)
    (warning,) = train(Refuses(), steps=2, folder=tmp_path).warnings
    assert "This model cannot be meant." in warning


@pytest.mark.parametrize("failing_step", [0, 1])
def test_an_exception_is_left_for_the_step_to_report(failing_step):
    def loss_of(model, samples):
        if samples.host.tags["index"][0] // 1000 == failing_step:
            raise KeyError("no such joint")
        return Reports.loss_of(model, samples)

    with pytest.raises(RunFailed, match="KeyError: 'no such joint'") as caught:
        train(FunctionTask(lambda: nn.Linear(4, 5), loss_of))
    assert f"at step {failing_step + 1}" in str(caught.value)


class Counter:
    calls = 0

    def count(self):
        self.calls += 1


def test_a_plain_helper_is_restored_and_a_cached_property_is_built_once():
    builds = []

    class WithHelpers(FunctionTask):
        @cached_property
        def encoder(self):
            builds.append(1)
            return nn.Identity()

        def losses(self, model, samples):
            if not samples.validating:
                self.counter.count()
            return {"fit": self.encoder(super().losses(model, samples)["fit"])}

    def calls(task):
        task.counter = Counter()
        train(task)
        return task.counter.calls

    with_probe = calls(WithHelpers(lambda: nn.Linear(4, 5)))
    assert len(builds) == 1
    with mock.patch.object(Probe, "run", return_value=ProbeResult([], None, None)):
        assert calls(WithHelpers(lambda: nn.Linear(4, 5))) == with_probe
