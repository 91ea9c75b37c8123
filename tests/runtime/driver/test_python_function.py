"""`raytrain_app.train` on the caller's own cluster. One run of live objects is trained, and then trained further."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import ray
import ray.data
import torch

import raytrain_app
from raytrain_app.errors import JobError
from tests.support import datasets
from tests.support.commands import summary, wandb_files, wandb_records
from tests.support.jobs import lines

pytestmark = pytest.mark.ray


def live_job(folder):
    """Returns a job that learns to triple its input, from 200 rows. Its functions and classes cannot be imported."""
    slope = 3.0

    class Line(torch.nn.Linear):
        def forward(self, x, timestep):
            return super().forward(x)

    def factory():
        return Line(2, 2)

    x = np.random.default_rng(0).normal(size=(200, 2))
    ray_dataset = ray.data.from_items([{"x": row} for row in x[:100]], override_num_blocks=3)
    ray_dataset = ray_dataset.map(lambda row: row | {"target": slope * row["x"]})
    file = datasets.write_parquet(folder / "t.parquet", {"x": x[100:].tolist(), "target": (slope * x[100:]).tolist()})
    torch_dataset = torch.utils.data.TensorDataset(torch.tensor(x[:9]), torch.tensor(slope * x[:9]))
    return {
        "run": {"storage": folder / "runs", "name": "run"},
        "task": {
            "use": "supervised",
            "model": factory,
            "loss": torch.nn.MSELoss(),
            "metrics": {"gap": lambda prediction, target: (prediction - target).abs().mean()},
        },
        "data": {"sources": [ray_dataset, {"path": file}, {"path": torch_dataset, "split": "validation"}]},
        "train": {"epochs": 30, "batch_size": 20},
        "wandb": {"log_artifacts": True, "config": {"lr": "mine"}},
    }


@pytest.fixture(scope="module")
def first(cluster, tmp_path_factory):
    """The job's first 30 epochs. `copy` keeps the run's folder as they left it."""
    cluster.resize(2)
    folder = tmp_path_factory.mktemp("live")
    job = live_job(folder)
    with pytest.MonkeyPatch.context() as patch:
        # The file then counts as large, so the driver prepares it with Ray Data.
        patch.setattr("raytrain_app.runtime.driver.launch.SMALL_BYTES", 0)
        result = raytrain_app.train(job, overrides={"optim.lr": 0.1})
    copy = shutil.copytree(result.path, folder / "copy", symlinks=True)
    return SimpleNamespace(folder=folder, job=job, result=result, copy=copy)


def test_it_returns_the_runs_folder_and_summary(first):
    assert first.result.path == first.folder / "runs/run"
    assert first.result.summary["steps"] == 300
    assert first.result.summary == summary(first.copy)


def test_live_objects_and_a_ray_dataset_are_trained_on(first):
    last_row = lines(first.copy / "metrics.jsonl")[-1]
    assert last_row.items() >= {"global_step": 300, "epoch": 30, "val/samples": 9}.items()
    assert last_row["val/gap"] < 0.05
    assert "live:factory" in (first.copy / "config.yaml").read_text()


def test_a_live_model_must_be_passed_to_load(first):
    with pytest.raises(JobError, match=r"load\(path, model=\.\.\.\)"):
        raytrain_app.load(first.copy)
    loaded = raytrain_app.load(first.copy, model=first.job["task"]["model"])
    np.testing.assert_allclose(loaded.predict(x=[1, -1]), [3, -3], atol=0.1)


def test_wandb_gets_the_config_and_the_best_model(first):
    (wandb_file,) = wandb_files(first.copy)
    config = {}
    artifacts = []
    for record in wandb_records(wandb_file):
        for item in (*record.run.config.update, *record.config.update):
            config[item.key or item.nested_key[0]] = item.value_json
        if record.HasField("artifact"):
            artifacts.append((record.artifact.name, record.artifact.type))
    assert config.items() >= {"model": '"Line"', "params": "6", "lr": '"mine"', "use_diffusion": "false"}.items()
    assert artifacts == [("Line-best", "model")]


def test_a_finished_run_continues_but_not_without_a_checkpoint(cluster, first):
    cluster.resize(2)
    run = first.result.path
    overrides = {"optim.lr": 0.1, "wandb.mode": "disabled"}
    second = raytrain_app.train(first.job, overrides=overrides | {"train.epochs": 32})
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(JobError, match="no whole checkpoint"):
        raytrain_app.train(first.job, overrides=overrides | {"train.epochs": 34})

    assert summary(run) == second.summary
    logged_steps = [row["global_step"] for row in lines(run / "metrics.jsonl") if "train/loss" in row]
    assert logged_steps == list(range(10, 321, 10))
    assert ray.is_initialized()
    cluster.assert_no_placement_group_is_left()
