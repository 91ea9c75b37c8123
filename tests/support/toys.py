"""A small model that fails from the inside, a task with two token kinds, and a plain loop to compare with."""

import os
import time

import numpy as np
import torch
from torch import nn

from raytrain_app.config.resolved import ResolvedConfig
from raytrain_app.config.schema import TaskSettings
from raytrain_app.core.batch import Batch
from raytrain_app.core.contract import Task
from raytrain_app.core.metrics import Term
from raytrain_app.core.spec import DataSpec
from raytrain_app.engine.loop import Trainer
from raytrain_app.engine.trainer_io import TrainerIO

# A sample's first feature says what is wrong with it.
CLEAN, NAN_INPUT, NAN_LOSS, NAN_GRAD, HUGE_FORWARD, HUGE_BACKWARD = range(6)
KINDS = {
    NAN_INPUT: "nonfinite_input",
    NAN_LOSS: "nonfinite_loss",
    NAN_GRAD: "nonfinite_grad",
    HUGE_FORWARD: "oom",
    HUGE_BACKWARD: "oom",
}
SPEC = DataSpec(sources=["toy"], embodiments=["a", "b", "c"])


class FailInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, error):
        ctx.error = error
        return value.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise type(ctx.error)(*ctx.error.args)  # a copy, or the graph would hold its own traceback


def oom():
    return torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def spoil(hidden, code):
    """Applies the faults that the samples carry."""
    if (code == HUGE_FORWARD).any():
        raise oom()
    if (code == HUGE_BACKWARD).any():
        hidden = FailInBackward.apply(hidden, oom())
    hidden = hidden * torch.where(code == NAN_LOSS, torch.nan, 1.0)[:, None]
    return hidden + torch.sqrt(hidden * 0 + (code != NAN_GRAD)[:, None])  # finite at 0, where its slope is not


class Net(nn.Module):
    """A trunk, and a head for each embodiment."""

    def __init__(self, batch_norm=False, dropout=0.0):
        super().__init__()
        self.first = nn.Linear(4, 8)
        self.middle = nn.Sequential(nn.BatchNorm1d(8) if batch_norm else nn.Identity(), nn.Dropout(dropout))
        self.second = nn.Linear(8, 8)
        self.heads = nn.ModuleList(nn.Linear(8, 5) for _ in range(3))
        self.interfere = lambda hidden: hidden

    def forward(self, x, embodiment):
        hidden = self.middle(self.interfere(spoil(self.first(x[:, 1:]), x[:, 0])))
        hidden = self.second(hidden.tanh())
        output = torch.zeros(len(x), 5, device=x.device)
        for each in embodiment.unique().tolist():
            output[embodiment == each] = self.heads[each](hidden[embodiment == each]).float()
        return output


class TableNet(nn.Module):
    """The same faults, for the supervised task."""

    def __init__(self, width=8, dropout=0.0, raise_in_training=False, pause=0.0):
        super().__init__()
        self.first, self.drop, self.second = nn.Linear(4, width), nn.Dropout(dropout), nn.Linear(width, 2)
        self.raise_in_training, self.pause = raise_in_training, pause

    def forward(self, x, timestep=None):
        if self.pause and not os.path.exists("hurry"):  # a test makes this file once it has done its interfering
            time.sleep(self.pause)
        if self.raise_in_training:
            raise KeyError("a bug in the user's model")
        return self.second(self.drop(spoil(self.first(x[:, 1:]), x[:, 0]).tanh()))


class ToyTask(Task):
    default_model = Net
    terms = (Term("near", "left"), Term("far", "right", 0.5))

    @classmethod
    def layout(cls, settings):
        raise AssertionError("these tests make their own batches")

    def losses(self, model, samples):
        error = model(samples["x"], samples.embodiment) - samples["y"]
        return {"near": error[:, :3].square(), "far": error[:, 3:].abs()}


def make_batch(step, size, codes=None, embodiments=3, density=0.6):
    """A global batch. `codes` maps rows to faults, and a row's index is 1000 x step + row."""
    random = np.random.default_rng(step)
    x, y = random.normal(size=(2, size, 5)).astype(np.float32)
    x[:, 0] = 0
    masks = {"left": random.random((size, 3)) < density, "right": random.random((size, 2)) < density / 2}
    for row, code in (codes or {}).items():
        x[row, 0] = code
        x[row, 2] = np.nan if code == NAN_INPUT else x[row, 2]
        masks["left"][row, 0] = True
    index, none = 1000 * step + np.arange(size), np.full(size, -1)
    tags = {"source": none + 1, "embodiment": random.integers(embodiments, size=size), "mode": none, "index": index}
    tags |= {"episode": none, "frame": none, "key": index.astype(np.uint64) << np.uint64(32)}
    return Batch({"x": x, "y": y}, masks, {kind: mask.sum(1) for kind, mask in masks.items()}, tags)


def deal(batch, rank, world_size):
    return batch.take(np.arange(rank, len(batch), world_size))


def make_job(**sections):
    defaults = {
        "run": {"name": "toy"},
        "train": {"steps": 1000, "validate_every": 1000},
        "optim": {"name": "sgd", "lr": 0.1, "schedule": "constant", "warmup_steps": 0, "clip_norm": None},
    }
    merged = {name: defaults.get(name, {}) | sections.get(name, {}) for name in {*defaults, *sections}}
    source = {"path": "toy", "name": "toy", "embodiment": "toy", "weight": 1}
    return ResolvedConfig(task={"use": "toy"}, data={"cache": "unused", "sources": [source]}, **merged)


def make_trainer(host=None, model_args=None, device="cpu", **sections):
    task = ToyTask(TaskSettings(use="toy", model_args=model_args or {}), SPEC)
    return Trainer(task, make_job(**sections), torch.device(device), host or TrainerIO(lambda step: []))


def plain_loss(model, batch):
    output = model(torch.tensor(batch.inputs["x"]), torch.tensor(batch.tags["embodiment"]))
    error = output - torch.tensor(batch.inputs["y"])
    near, far = error[:, :3][torch.tensor(batch.masks["left"])], error[:, 3:][torch.tensor(batch.masks["right"])]
    return (near.square().mean() if len(near) else 0) + (0.5 * far.abs().mean() if len(far) else 0)


def plain_loop(batches, lr=0.1):
    """One process, whole batches, stock torch."""
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr)
    for batch in batches:
        if len(batch) and torch.is_tensor(loss := plain_loss(model, batch)):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return model.state_dict()


def clean(batch):
    return batch.take(np.flatnonzero(batch.inputs["x"][:, 0] == CLEAN))


def weights_of(trainer):
    return trainer.state.weights()["model"]


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=tolerance)


def assert_identical(actual, expected):
    assert_close(actual, expected, 0)


def events_of(batch, outcome):
    """(kind, action, sample indices) for each event."""
    return [(event.kind, event.action, batch.tags["index"][event.rows].tolist()) for event in outcome.events]
