"""Trains the supervised task with users' own models, losses and metrics."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

import raytrain_app
from raytrain_app.core.batch import Batch
from raytrain_app.data.plan import DataShard
from raytrain_app.job.resolver import resolve
from tests.support import datasets, toys
from tests.support.jobs import SGD, lines, plain_table_loop, run_engine, table_job


class EchoTimestep(torch.nn.Linear):
    """Returns the timestep that it is given, in each of its outputs."""

    def forward(self, x, timestep):
        return timestep[:, None] + 0 * self.weight.T


def test_the_timestep_reaches_the_model_counted_from_zero(tmp_path):
    timesteps = range(1, 21)
    targets = [[timestep - 1.0] * 2 for timestep in timesteps]
    path = datasets.write_parquet(tmp_path / "t.parquet", {"x": [0.0] * 20, "timestep": timesteps, "target": targets})
    overrides = {"task.model": f"{__name__}:EchoTimestep", "task.model_args": {"in_features": 1, "out_features": 2}}
    run_engine(table_job(path, overrides), tmp_path / "run")
    trained = raytrain_app.load(tmp_path / "run")
    assert trained.meta["val/loss"] == 0
    np.testing.assert_array_equal(trained.predict(x=0.0, timestep=5), [4, 4])


def mean_cubed_error(prediction, target):
    return ((prediction - target).abs() ** 3).mean()


def test_a_batch_mean_is_weighted_like_one_big_batch_and_metrics_are_exact(tmp_path):
    overrides = {
        "task.loss": "torch.nn:MSELoss",
        "task.metrics.cubed": f"{__name__}:mean_cubed_error",
        "train.batch_size": 7,
        "train.micro_batch_size": 2,
    }
    job = table_job(datasets.table(tmp_path / "t.parquet"), SGD | overrides)
    run_engine(job, tmp_path / "run", world_size=3)
    toys.assert_close(load_file(tmp_path / "run/final/model.safetensors"), plain_table_loop(job))

    held_out = Batch.join(list(resolve(job).validation_batches(DataShard())))
    trained = raytrain_app.load(tmp_path / "run/final")
    prediction = torch.tensor(trained.predict(x=held_out.inputs["x"]))
    target = torch.tensor(held_out.inputs["target"])
    metrics = lines(tmp_path / "run/metrics.jsonl")[-1]
    references = {"mse": functional.mse_loss, "smoothl1": functional.smooth_l1_loss, "cubed": mean_cubed_error}
    for name, reference in references.items():
        assert metrics[f"val/{name}"] == pytest.approx(reference(prediction, target).item(), rel=1e-5)


def test_a_stock_module_needs_no_timestep_parameter(tmp_path):
    overrides = {"task.model": "torch.nn:Linear", "task.model_args": {"in_features": 5, "out_features": 2}}
    run_engine(table_job(datasets.table(tmp_path / "t.parquet"), overrides), tmp_path / "run")
    trained = raytrain_app.load(tmp_path / "run")
    assert trained.predict(x=np.zeros((3, 5))).shape == (3, 2)


class RandomFourierFeatures(torch.nn.Linear):
    """Draws its frequencies at random, and leaves them out of its `state_dict`."""

    def __init__(self):
        super().__init__(5, 2)
        self.register_buffer("frequencies", torch.randn(5), persistent=False)

    def forward(self, x):
        return super().forward((x * self.frequencies).sin())


def test_what_a_model_draws_and_does_not_save_is_the_same_when_loaded(tmp_path):
    overrides = {"task.model": f"{__name__}:RandomFourierFeatures", "run.seed": 4}
    run_engine(table_job(datasets.table(tmp_path / "t.parquet"), overrides), tmp_path / "run")
    checkpoint = load_file(next((tmp_path / "run").glob("checkpoints/*/state.safetensors")))
    trained = raytrain_app.load(tmp_path / "run")
    assert torch.equal(trained.model.frequencies, checkpoint["model/frequencies"])
