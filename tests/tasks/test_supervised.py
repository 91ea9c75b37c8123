"""Supervised losses, against torch's own reductions."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import raytrain_app
from raytrain_app.errors import JobError
from raytrain_app.tasks.losses import find_loss
from tests.support import datasets
from tests.support.jobs import run_engine, table_job

PREDICTION, TARGET = 3 * torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0))


def per_element(prediction, target):
    return (prediction - target).abs()


def per_sample(prediction, target):
    return (prediction - target).abs().mean(1)


def branching(prediction, target):
    return (prediction - target).abs().mean() if prediction.sum() < 1e9 else None


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("MSE", functional.mse_loss),
        ("l2", functional.mse_loss),
        ("SmoothL1", functional.smooth_l1_loss),
        ("huber", functional.huber_loss),
        ("torch.nn:L1Loss", functional.l1_loss),
        *((f"{__name__}:{name}", functional.l1_loss) for name in ("per_element", "per_sample", "branching")),
    ],
)
def test_every_loss_gives_each_samples_own_mean(name, reference):
    values = find_loss(name, "task.loss")(PREDICTION, TARGET)
    assert values.shape == TARGET.shape
    torch.testing.assert_close(
        values.mean(1), torch.stack([reference(p, t) for p, t in zip(PREDICTION, TARGET, strict=True)])
    )


def test_classes():
    classes = torch.tensor([0, 3, 1, 1, 2, 0])
    values = find_loss("torch.nn:CrossEntropyLoss", "task.loss")(PREDICTION, classes)
    torch.testing.assert_close(values, functional.cross_entropy(PREDICTION, classes, reduction="none"))


@pytest.mark.parametrize("name", ["mse", "torch.nn:MSELoss"])
def test_a_shape_mismatch_is_never_a_broadcast(name):
    with pytest.raises(JobError, match=r"\[6, 1\].*\[6\]"):
        find_loss(name, "task.loss")(PREDICTION[:, :1], TARGET[:, 0])


class Clock(torch.nn.Linear):
    def forward(self, x, timestep):
        return timestep[:, None] + 0 * self.weight.T


def test_the_timestep_reaches_the_model_counted_from_zero(tmp_path):
    columns = {"x": [0.0] * 20, "timestep": range(1, 21), "target": [[n, n] for n in map(float, range(20))]}
    model = {"task.model": f"{__name__}:Clock", "task.model_args": {"in_features": 1, "out_features": 2}}
    run_engine(table_job(datasets.write_parquet(tmp_path / "t.parquet", columns), model), tmp_path / "run")
    trained = raytrain_app.load(tmp_path / "run")
    assert trained.meta["val/loss"] == 0
    np.testing.assert_array_equal(trained.predict(x=0.0, timestep=5), [4, 4])
