"""Supervised losses, against torch's own reductions."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

import raytrain_app
from raytrain_app.core.batch import Batch
from raytrain_app.data.plan import DataShard
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import resolve
from raytrain_app.tasks.losses import UserLoss, find_loss
from tests.support import datasets, toys
from tests.support.jobs import SGD, lines, plain_table_loop, run_engine, table_job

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


def cubed(prediction, target):
    return ((prediction - target).abs() ** 3).mean()


def test_a_batch_mean_is_weighted_like_one_big_batch_and_metrics_are_exact(tmp_path):
    path = datasets.table(tmp_path / "t.parquet")
    overrides = {"task.loss": "torch.nn:MSELoss", "task.metrics.cubed": f"{__name__}:cubed", "train.batch_size": 7}
    job = table_job(path, SGD | overrides | {"train.micro_batch_size": 2})
    run_engine(job, tmp_path / "run", 3)
    toys.assert_close(load_file(tmp_path / "run/final/model.safetensors"), plain_table_loop(job))
    held_out = Batch.join(list(resolve(job).validation_batches(DataShard())))
    prediction = torch.tensor(raytrain_app.load(tmp_path / "run/final").predict(x=held_out.inputs["x"]))
    row, target = lines(tmp_path / "run/metrics.jsonl")[-1], torch.tensor(held_out.inputs["target"])
    for name, metric in (("mse", functional.mse_loss), ("smoothl1", functional.smooth_l1_loss), ("cubed", cubed)):
        assert row[f"val/{name}"] == pytest.approx(metric(prediction, target).item(), 1e-5)


def test_a_stock_module_needs_no_timestep_parameter(tmp_path):
    model = {"task.model": "torch.nn:Linear", "task.model_args": {"in_features": 5, "out_features": 2}}
    run_engine(table_job(datasets.table(tmp_path / "t.parquet"), model), tmp_path / "run")
    assert raytrain_app.load(tmp_path / "run").predict(x=np.zeros((3, 5))).shape == (3, 2)


@pytest.mark.parametrize("name", ["torch.nn:L1Loss", *(f"{__name__}:{each}" for each in ("per_sample", "branching"))])
def test_masked_elements_have_no_part_in_a_mean(name):
    mask = torch.arange(4) < torch.tensor([0, 1, 2, 3, 4, 1])[:, None]
    prediction = PREDICTION.clone().requires_grad_()
    total = find_loss(name, "task.loss")(prediction, TARGET, mask)[mask].sum()
    total.backward()
    torch.testing.assert_close(total, (PREDICTION - TARGET).abs()[mask].sum())
    assert not prediction.grad[~mask].any()


def test_class_weights_and_the_ignored_class_are_kept():
    loss, classes = (
        torch.nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3, 4]), ignore_index=2),
        torch.tensor([0, 3, 1, 1, 2, 0]),
    )
    ours = UserLoss(loss, "task.loss")
    torch.testing.assert_close(ours(PREDICTION, classes).sum() / 10, loss(PREDICTION, classes))
    assert (ours.ignore_index, loss.reduction) == (2, "mean")


class Fourier(torch.nn.Linear):
    def __init__(self):
        super().__init__(5, 2)
        self.register_buffer("rates", torch.randn(5), persistent=False)

    def forward(self, x):
        return super().forward((x * self.rates).sin())


def test_what_a_model_draws_and_does_not_save_is_the_same_when_loaded(tmp_path):
    job = table_job(datasets.table(tmp_path / "t.parquet"), {"task.model": f"{__name__}:Fourier", "run.seed": 4})
    run_engine(job, tmp_path / "run")
    saved = load_file(next((tmp_path / "run").glob("checkpoints/*/state.safetensors")))
    assert torch.equal(raytrain_app.load(tmp_path / "run").model.rates, saved["model/rates"])
