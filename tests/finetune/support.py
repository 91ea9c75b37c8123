"""Models to fine-tune, and plain torch and peft loops to compare with."""

from unittest import mock

import numpy as np
import torch
from torch import nn

from raytrain_app.data.plan import DataShard
from raytrain_app.engine.model import build_model
from raytrain_app.job.resolver import resolve
from tests.support import jobs, toys
from tests.support.probing import FunctionTask

# These rows of the table make the model fail in each of the five ways.
FAULTY_ROWS = {3: toys.NAN_INPUT, 20: toys.NAN_LOSS, 37: toys.NAN_GRAD, 54: toys.HUGE_FORWARD, 71: toys.HUGE_BACKWARD}


class Encoder(nn.Module):
    """Maps four values to five through torch's own transformer layer."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(2, 8)
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1)
        self.head = nn.Linear(8, 5)

    def forward(self, x):
        return self.head(self.encoder(self.embed(x.unflatten(1, (2, 2)))).mean(dim=1))


class ScaledTableNet(toys.TableNet):
    """Its faults come after a layer that trains, so that those of the backward pass happen."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(5))

    def forward(self, x):
        return super().forward(torch.cat([x[:, :1], (x * self.scale)[:, 1:]], dim=1))


def build(factory, **sections):
    return build_model(FunctionTask(factory), toys.make_job(**sections), torch.device("cpu"))


def warnings_in(built):
    return [note.text for note in built.notes]


def trained(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def assert_same_trained(model, reference, tolerance=1e-5):
    torch.testing.assert_close(trained(model), trained(reference), rtol=0, atol=tolerance)


def run_here(job, folder):
    """Trains or resumes on one rank in this process, which has already imported peft."""
    with mock.patch.object(jobs, "on_ranks", lambda world_size, train, **_: [train(0)]):
        jobs.run_engine(job, folder)


def plain_table_loop(job, model):
    """Trains the model with stock torch, on the clean rows of each of the job's global batches."""
    optimizer = torch.optim.SGD(trained(model).values(), 0.1)
    for batch in resolve(job).training_batches(DataShard(), 0):
        rows = np.flatnonzero(batch.inputs["x"][:, 0] == 0)
        x, target = (torch.tensor(batch.inputs[name][rows]) for name in ("x", "target"))
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), target).backward()
        optimizer.step()
    return model


def saved_bytes(run):
    """Returns the result of `run()`, and the size of the tensors that autograd keeps for its backward pass."""
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        result = run()
    return result, sum(storage.nbytes() for storage in storages.values())
