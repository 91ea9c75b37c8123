"""Users' code that imports the types which it is handed, by their released paths, gets today's types."""

from importlib import import_module

import pytest
import torch

import raytrain_app
from raytrain_app.core import batch, contract, spec
from raytrain_app.models import policy


@pytest.mark.parametrize(
    ("module", "name", "expected"),
    [
        ("batch", "Batch", batch.Batch),
        ("config", "TaskSettings", raytrain_app.TaskSettings),
        ("contract", "Noise", contract.Noise),
        ("contract", "Task", raytrain_app.Task),
        ("errors", "JobError", raytrain_app.JobError),
        ("reports", "Term", raytrain_app.Term),
        ("spec", "DataSpec", spec.DataSpec),
        ("tasks.policy", "Observation", policy.Observation),
        ("tasks.policy", "PolicyNetwork", policy.PolicyNetwork),
        ("tokens", "count_loss_tokens", raytrain_app.count_loss_tokens),
    ],
)
def test_a_released_path_gives_the_same_object(module, name, expected):
    assert getattr(import_module(f"raytrain_app.{module}"), name) is expected


def test_a_users_task_can_call_gaussian_by_its_released_names():
    gaussian = import_module("raytrain_app.tasks.gaussian").Gaussian("linear")
    x0, eps = torch.randn(2, 3, 4, generator=torch.Generator().manual_seed(0))
    t = torch.tensor([10, 300, 600])
    x_t = gaussian.noised(x0, eps, t)
    torch.testing.assert_close(gaussian.clean(x_t, eps, t), x0)
    torch.testing.assert_close(gaussian.noise(x_t, x0, t), eps)
