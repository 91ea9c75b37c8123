"""The model's buffers under the guard."""

import torch

from raytrain_app.engine.guard.buffers import Buffers
from tests.engine.steps import run_steps
from tests.support import toys


def test_a_buffer_that_overflows_under_a_finite_loss_is_a_fault():
    batch = toys.make_batch(0, 16)
    batch.inputs["x"][3, 1] = 1e25
    run = run_steps([batch, toys.make_batch(1, 16)], model_args={"batch_norm": True})
    assert all(tensor.isfinite().all() for tensor in run.weights.values())


def test_a_cache_that_grew_in_a_failed_pass_stays_grown():
    model = toys.Net()
    model.register_buffer("cache", torch.ones(1), persistent=False)
    buffers = Buffers(model)
    buffers.save()
    model.cache = torch.ones(9)
    buffers.restore()
    assert len(model.cache) == 9
