"""Small models that fail from the inside, a task with two kinds of token, and a plain training loop to compare with."""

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
from raytrain_app.engine.exporting import export_weights
from raytrain_app.engine.loop import Trainer
from raytrain_app.engine.memory import copy_to_host
from raytrain_app.engine.trainer_io import TrainerIO

# A sample's first feature is one of these fault codes, which tells the model how to fail on it.
CLEAN, NAN_INPUT, NAN_LOSS, NAN_GRAD, HUGE_FORWARD, HUGE_BACKWARD = range(6)
# This is the kind of incident that each fault code should cause.
KINDS = {
    NAN_INPUT: "nonfinite_input",
    NAN_LOSS: "nonfinite_loss",
    NAN_GRAD: "nonfinite_grad",
    HUGE_FORWARD: "oom",
    HUGE_BACKWARD: "oom",
}
SPEC = DataSpec(sources=["toy"], embodiments=["a", "b", "c"])


class FailInBackward(torch.autograd.Function):
    """Passes a value through in the forward pass, and raises `error` in the backward pass."""

    @staticmethod
    def forward(ctx, value, error):
        ctx.error = error
        return value.clone()

    @staticmethod
    def backward(ctx, gradient):
        # Raising the original would attach a traceback to it, and the graph would then keep itself alive.
        raise type(ctx.error)(*ctx.error.args)


def oom():
    return torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def spoil(hidden, code):
    """Applies to each row of `hidden` the fault that its code asks for."""
    if (code == HUGE_FORWARD).any():
        raise oom()
    if (code == HUGE_BACKWARD).any():
        hidden = FailInBackward.apply(hidden, oom())
    hidden = hidden * torch.where(code == NAN_LOSS, torch.nan, 1.0)[:, None]
    # The square root of 0 is finite, but its slope is not.
    radicand = hidden * 0 + torch.where(code == NAN_GRAD, 0, 1)[:, None]
    return hidden + torch.sqrt(radicand)


class Net(nn.Module):
    """A trunk, and a head for each embodiment. A test may replace `interfere` to tamper with the hidden layer."""

    def __init__(self, batch_norm=False, dropout=0.0):
        super().__init__()
        self.first = nn.Linear(4, 8)
        self.middle = nn.Sequential(nn.BatchNorm1d(8) if batch_norm else nn.Identity(), nn.Dropout(dropout))
        self.second = nn.Linear(8, 8)
        self.heads = nn.ModuleList(nn.Linear(8, 5) for _ in range(3))
        self.interfere = lambda hidden: hidden

    def forward(self, x, embodiment):
        hidden = spoil(self.first(x[:, 1:]), code=x[:, 0])
        hidden = self.middle(self.interfere(hidden))
        hidden = self.second(hidden.tanh())
        output = torch.zeros(len(x), 5, device=x.device)
        for head in embodiment.unique().tolist():
            rows = embodiment == head
            output[rows] = self.heads[head](hidden[rows]).float()
        return output


class TableNet(nn.Module):
    """A model for the supervised task that obeys the same fault codes."""

    def __init__(self, width=8, dropout=0.0, raise_in_training=False, pause=0.0):
        super().__init__()
        self.first = nn.Linear(4, width)
        self.drop = nn.Dropout(dropout)
        self.second = nn.Linear(width, 2)
        self.raise_in_training = raise_in_training
        self.pause = pause

    def forward(self, x, timestep=None):
        # The pause gives a test time to interfere with the run. The test creates this file once it has done so.
        if self.pause and not os.path.exists("hurry"):
            time.sleep(self.pause)
        if self.raise_in_training:
            raise KeyError("a bug in the user's model")
        hidden = spoil(self.first(x[:, 1:]), code=x[:, 0])
        return self.second(self.drop(hidden.tanh()))


def relu_net():
    """A model for the same tables that can blow up, since nothing in it saturates."""
    return nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 2))


class ToyTask(Task):
    """A squared error on three outputs and an absolute error on two, each with a mask of its own."""

    default_model = Net
    terms = (Term("near", "left"), Term("far", "right", 0.5))

    @classmethod
    def layout(cls, settings):
        raise AssertionError("these tests make their own batches")

    def losses(self, model, samples):
        error = model(samples["x"], samples.embodiment) - samples["y"]
        return {"near": error[:, :3].square(), "far": error[:, 3:].abs()}


def make_batch(step, size, codes=None, embodiments=3, density=0.6):
    """Returns a global batch in which a row's index is 1000 x step + row.

    `codes` maps rows to fault codes, and `density` is the fraction of the "left" tokens that count.
    """
    random = np.random.default_rng(step)
    x, y = random.normal(size=(2, size, 5)).astype(np.float32)
    x[:, 0] = CLEAN
    masks = {"left": random.random((size, 3)) < density, "right": random.random((size, 2)) < density / 2}
    for row, code in (codes or {}).items():
        x[row, 0] = code
        if code == NAN_INPUT:
            x[row, 2] = np.nan
        # A fault shows in the loss only if its sample has a token.
        masks["left"][row, 0] = True
    index = 1000 * step + np.arange(size)
    tags = {
        "source": np.full(size, 0),
        "embodiment": random.integers(embodiments, size=size),
        "mode": np.full(size, -1),
        "index": index,
        "episode": np.full(size, -1),
        "frame": np.full(size, -1),
        "key": index.astype(np.uint64) << np.uint64(32),
    }
    tokens = {kind: mask.sum(1) for kind, mask in masks.items()}
    return Batch(inputs={"x": x, "y": y}, masks=masks, tokens=tokens, tags=tags)


def deal(batch, rank, world_size):
    """Returns one rank's shard of a global batch."""
    return batch.take(np.arange(rank, len(batch), world_size))


def make_job(**sections):
    """Returns a resolved config for plain SGD. Each keyword gives keys to set in one section."""
    config = {
        "run": {"name": "toy"},
        "train": {"steps": 1000, "validate_every": 1000},
        "optim": {"name": "sgd", "lr": 0.1, "schedule": "constant", "warmup_steps": 0, "clip_norm": None},
    }
    for name, keys in sections.items():
        config[name] = config.get(name, {}) | keys if isinstance(keys, dict) else keys
    source = {"path": "toy", "name": "toy", "embodiment": "toy", "weight": 1}
    return ResolvedConfig(task={"use": "toy"}, data={"cache": "unused", "sources": [source]}, **config)


def make_trainer(io=None, model_args=None, device="cpu", **sections):
    """Returns a trainer of `Net`. Without `io` it has no batches, and a test calls its `step`."""
    task = ToyTask(TaskSettings(use="toy", model_args=model_args or {}), SPEC)
    return Trainer(task, make_job(**sections), torch.device(device), io or TrainerIO(lambda step: []))


def plain_loss(model, batch):
    """Returns `ToyTask`'s loss as stock torch would compute it, or the number 0 if the batch has no tokens."""
    output = model(torch.tensor(batch.inputs["x"]), torch.tensor(batch.tags["embodiment"]))
    error = output - torch.tensor(batch.inputs["y"])
    near = error[:, :3][torch.tensor(batch.masks["left"])]
    far = error[:, 3:][torch.tensor(batch.masks["right"])]
    near_loss = near.square().mean() if len(near) else 0
    far_loss = far.abs().mean() if len(far) else 0
    return near_loss + 0.5 * far_loss


def plain_loop(batches, lr=0.1):
    """Returns the weights that stock torch reaches in one process, on whole batches."""
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr)
    for batch in batches:
        if not len(batch):
            continue
        loss = plain_loss(model, batch)
        if torch.is_tensor(loss):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return model.state_dict()


def clean(batch):
    """Returns the batch without the samples that carry a fault."""
    return batch.take(np.flatnonzero(batch.inputs["x"][:, 0] == CLEAN))


def weights_of(trainer, name="model"):
    """Returns a copy of the weights that an unsharded trainer would export."""
    return copy_to_host(export_weights(trainer.state, trainer.replica.buffers)[name])


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=tolerance)


def assert_identical(actual, expected):
    assert_close(actual, expected, tolerance=0)


def events_of(batch, result):
    """Returns the kind, the action and the samples' indices of each event of a step."""
    return [(event.kind, event.action, batch.tags["index"][event.rows].tolist()) for event in result.events]
