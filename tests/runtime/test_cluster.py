"""Runs on a cluster of several nodes that is already there."""

import json
import os
import shutil
import time
from contextlib import contextmanager

import numpy as np
import pytest
import ray
import ray.data
import torch
from ray.cluster_utils import Cluster
from torch.optim.optimizer import register_optimizer_step_pre_hook

import raytrain_app
from raytrain_app.core.batch import Batch
from raytrain_app.data.plan import DataShard
from raytrain_app.errors import JobError, RunFailed
from raytrain_app.job.resolver import JobResolver, resolve
from raytrain_app.runtime.worker import ingest
from tests.support import datasets, toys, videos
from tests.support.commands import Command, reached, summary, wandb_records
from tests.support.jobs import SGD, exported, lines, policy_job, run_engine, steady_metrics, table_job
from tests.support.nvidia import H100, assert_gone, stand_ins, started

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def cluster():
    """A head with nothing to offer. Tests add and remove the other nodes."""
    os.environ["RAY_AUTH_TOKEN"] = "a token for the tests"
    made = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
    ray.init(made.address, log_to_driver=False)
    yield made
    ray.shutdown()
    made.shutdown()
    del os.environ["RAY_AUTH_TOKEN"]


@contextmanager
def nodes(cluster, count):
    try:
        yield [cluster.add_node(num_cpus=1) for _ in range(count)]
    finally:
        for node in list(cluster.worker_nodes):
            cluster.remove_node(node, allow_graceful=True)


def assert_nothing_is_held():
    for _ in range(100):
        if not (held := [each for each in ray.util.placement_group_table().values() if each["state"] != "REMOVED"]):
            return
        time.sleep(0.1)
    raise AssertionError(held)


def test_more_workers_or_gpus_than_a_fixed_cluster_can_hold(cluster, tmp_path):
    path = datasets.table(tmp_path / "t.parquet")
    with nodes(cluster, 1):
        with Command.train(tmp_path, table_job(path, {"scaling.workers": 2}), RAY_ADDRESS=cluster.address) as command:
            assert "asks for 2 workers of 1 CPU each, and the cluster can hold 1" in command.ends_with(2, deadline=60)
        with pytest.raises(JobError, match="needs 1 GPU, and the cluster has 0"):
            raytrain_app.train(table_job(path, {"scaling.gpu": True}).model_dump())


def test_ray_data_delivers_the_planned_batches(cluster, tmp_path, monkeypatch, caplog):
    roots = datasets.lerobot(tmp_path / "a"), datasets.lerobot(tmp_path / "b", robot="wide", action=4)
    stream = resolve(policy_job(*roots, train__steps=10**8 + 90, train__batch_size=5)).training_batches(
        DataShard(1, 2), 10**8
    )
    expected = Batch.join(list(stream)).to_columns()
    monkeypatch.setattr("raytrain_app.data.stream._BLOCK_BYTES", 2 * stream.batch_bytes)  # two windows of blocks
    delivered = ingest.batches(stream, tasks=2)
    batches = [next(delivered)]
    monkeypatch.setattr(ingest._Ahead, "started", True)  # so the rest must come through Ray Data
    batches += delivered
    assert "its own batches" not in caplog.text
    assert [len(batch) for batch in batches] == [2] * 90
    for name, values in Batch.join(batches).to_columns().items():
        np.testing.assert_array_equal(values, expected[name], strict=True)


def test_ray_data_prepares_the_same_store_and_names_a_bad_row(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("raytrain_app.data.formats.files.PIECE_BYTES", 1)
    columns = {"x": np.arange(80.0).reshape(20, 2, 2).tolist(), "target": [True, False] * 10, "mode": ["a", "é"] * 10}
    path = datasets.write_parquet(tmp_path / "t.parquet", columns, row_group_size=3)
    resolver = JobResolver(table_job(path, {"data.cache": str(tmp_path / "by ray")}))
    resolver.prepare(ingest.run_with_ray_data)
    assert (
        resolver.resolve().mixture.sources[0].store.manifest
        == resolve(table_job(path)).mixture.sources[0].store.manifest
    )
    columns["x"][19] = None
    resolver = JobResolver(table_job(datasets.write_parquet(path, columns, row_group_size=3)))
    with pytest.raises(JobError, match=r"^\S+t\.parquet, row 19: x is null"):
        resolver.prepare(ingest.run_with_ray_data)


def test_ray_data_decodes_and_delivers_the_same_frames(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("raytrain_app.data.robot.cameras._PART_FRAMES", 4)
    root, settings = videos.filmed(tmp_path / "bot", version="v3.0"), {"data__sources__0__cameras": ["top"]}
    resolver, told = JobResolver(policy_job(root, **settings, data__cache=str(tmp_path / "by ray"))), []
    resolver.prepare(ingest.run_with_ray_data, told.append)
    assert told[-1].endswith("100%")
    monkeypatch.setattr(ingest._Ahead, "started", True)
    ours = Batch.join(list(ingest.batches(resolver.resolve().training_batches(DataShard(), 0), tasks=1)))
    np.testing.assert_equal(
        ours.to_columns(),
        Batch.join(list(resolve(policy_job(root, **settings)).training_batches(DataShard(), 0))).to_columns(),
    )


def test_the_python_function_trains_and_then_continues(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("raytrain_app.runtime.driver.launch.SMALL_BYTES", 0)
    job = table_job(datasets.table(tmp_path / "t.parquet"), {"run.name": "run", "wandb.mode": "disabled"}).model_dump()
    with nodes(cluster, 1):
        first = raytrain_app.train(job)
        second = raytrain_app.train(job, overrides={"train.steps": 30})
        shutil.rmtree(first.path / "checkpoints")
        with pytest.raises(JobError, match="no whole checkpoint"):
            raytrain_app.train(job, overrides={"train.steps": 40})
    assert (first.path, first.summary["steps"], second.summary) == (tmp_path / "runs/run", 20, summary(first.path))
    assert [row["global_step"] for row in lines(first.path / "metrics.jsonl") if "train/loss" in row] == [
        5,
        10,
        15,
        20,
        25,
        30,
    ]
    assert ray.is_initialized() and not (first.path / "wandb").exists()
    assert_nothing_is_held()


def test_it_saves_on_a_preemption_notice_shrinks_without_the_node_and_grows_back(cluster, tmp_path):
    path, run = datasets.table(tmp_path / "t.parquet"), tmp_path / "runs/run"
    settings = SGD | {
        "optim.lr": 0.003,
        "run.name": "run",
        "train.steps": 900,
        "train.validate_every": 300,
        "checkpoint.every_minutes": None,
    }
    job = table_job(
        path, settings | {"scaling.workers": [1, 2], "scaling.max_failures": 0, "task.model_args.pause": 0.04}
    )
    with nodes(cluster, 2) as (_, doomed), Command.train(tmp_path, job, RAY_ADDRESS=cluster.address) as command:
        command.until(reached(run, 10))
        deadline = int(1000 * time.time()) + 600_000
        ray._private.worker.global_worker.gcs_client.drain_node(doomed.node_id, 2, "spot instance reclaimed", deadline)
        command.until(lambda: list(run.glob("checkpoints/step-*/state.json")))
        cluster.remove_node(doomed, allow_graceful=False)
        command.until("on 1 CPU worker. Resumed from the checkpoint")
        cluster.add_node(num_cpus=1)
        command.until("on 2 CPU workers. Resumed from the checkpoint")
        (tmp_path / "hurry").touch()
        output = command.ends_with(0)
    assert "<lambda>" not in output  # the cause of the loss, and not a line of its traceback
    assert "Preemption notice" in output and summary(run)["restarts"] == 1
    run_engine(table_job(path, settings), tmp_path / "reference")
    toys.assert_close(exported(run), exported(tmp_path / "reference"))
    assert steady_metrics(run) == [pytest.approx(row, 1e-3) for row in steady_metrics(tmp_path / "reference")]
    assert json.loads((run / "checkpoints/checkpoint_manager_snapshot.json").read_text())["checkpoint_results"]
    assert_nothing_is_held()


def test_a_run_of_fixed_size_waits_for_a_lost_nodes_replacement(cluster, tmp_path):
    settings = {
        "run.name": "run",
        "train.steps": 150,
        "checkpoint.every": 10,
        "scaling.workers": 2,
        "task.model_args.pause": 0.04,
    }
    job, run = table_job(datasets.table(tmp_path / "t.parquet"), settings), tmp_path / "runs/run"
    with nodes(cluster, 2) as (doomed, _), Command.train(tmp_path, job, RAY_ADDRESS=cluster.address) as command:
        command.until(reached(run, 20))
        cluster.remove_node(doomed, allow_graceful=False)
        command.until("Waiting for the cluster to have room")
        (tmp_path / "hurry").touch()
        cluster.add_node(num_cpus=1)
        command.ends_with(0)
    run_engine(table_job(tmp_path / "t.parquet", {"train.steps": 150}), tmp_path / "reference", 2)
    toys.assert_identical(exported(run), exported(tmp_path / "reference"))
    assert_nothing_is_held()


def test_memory_that_the_optimiser_cannot_get_is_not_retried(cluster, tmp_path):
    def factory():
        def fail(*_):
            raise toys.oom()

        register_optimizer_step_pre_hook(fail)
        return toys.TableNet()

    job = table_job(datasets.table(tmp_path / "t.parquet"), {"run.name": "run"}).model_dump()
    with nodes(cluster, 1), pytest.raises(RunFailed, match=r"(?s)Rank 0 failed.*out of memory"):
        raytrain_app.train(job, {"task.model": factory})
    assert summary(tmp_path / "runs/run")["restarts"] == 0
    assert_nothing_is_held()


def test_live_objects_and_a_ray_dataset(cluster, tmp_path):
    slope = 3.0

    class Line(torch.nn.Linear):
        def forward(self, x, timestep):
            return super().forward(x)

    def factory():
        return Line(2, 2)

    x = np.random.default_rng(0).normal(size=(200, 2))
    held_out = torch.utils.data.TensorDataset(torch.tensor(x[:9]), torch.tensor(slope * x[:9]))
    with nodes(cluster, 1):
        rows = ray.data.from_items([{"x": each} for each in x], override_num_blocks=3).map(
            lambda row: row | {"target": slope * row["x"]}
        )
        job = {
            "run": {"storage": tmp_path},
            "task": {
                "use": "supervised",
                "model": factory,
                "loss": torch.nn.MSELoss(),
                "metrics": {"gap": lambda p, t: (p - t).abs().mean()},
            },
            "data": {"sources": [rows, {"path": held_out, "split": "validation"}]},
            "train": {"epochs": 30, "batch_size": 20},
            "wandb": {"log_artifacts": True, "config": {"lr": "mine"}},
        }
        result = raytrain_app.train(job, overrides={"optim.lr": 0.1})
    last = lines(result.path / "metrics.jsonl")[-1]
    assert (last["global_step"], last["epoch"], last["val/samples"]) == (300, 30, 9) and last["val/gap"] < 0.05
    assert "live:factory" in (result.path / "config.yaml").read_text()
    with pytest.raises(JobError, match=r"load\(path, model=\.\.\.\)"):
        raytrain_app.load(result.path)
    np.testing.assert_allclose(raytrain_app.load(result.path, model=factory).predict(x=[1, -1]), [3, -3], atol=0.1)

    records = list(wandb_records(next(result.path.glob("wandb/offline-run-*/*.wandb"))))
    config = {
        item.key or item.nested_key[0]: item.value_json
        for each in records
        for item in (*each.run.config.update, *each.config.update)
    }
    assert config.items() >= {"model": '"Line"', "params": "6", "lr": '"mine"', "use_diffusion": "false"}.items()
    assert [(each.artifact.name, each.artifact.type) for each in records if each.HasField("artifact")] == [
        ("Line-best", "model")
    ]


def test_ray_data_carries_ragged_rows(cluster, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("raytrain_app.data.formats.files.PIECE_BYTES", 1)
    path = datasets.write_parquet(
        tmp_path / "t.parquet", {"input_ids": [[7] * n for n in (3, 3, 0, 9, 1, 2)]}, row_group_size=2
    )
    overrides = {"task": {"use": "causal_lm"}, "train.batch_size": 1, "data.validation": 0}
    resolver = JobResolver(table_job(path, overrides | {"data.cache": str(tmp_path / "by ray")}))
    resolver.prepare(ingest.run_with_ray_data)
    stream = resolver.resolve().training_batches(DataShard(), 0)
    monkeypatch.setattr("raytrain_app.data.stream._BLOCK_BYTES", 3 * stream.batch_bytes)
    monkeypatch.setattr(ingest._Ahead, "started", True)
    expected = resolve(table_job(path, overrides)).training_batches(DataShard(), 0)
    for ours, theirs in zip(ingest.batches(stream, tasks=1), expected, strict=True):
        np.testing.assert_equal(ours.to_columns(), theirs.to_columns())
    assert "its own batches" not in caplog.text


def test_ofu_on_two_nodes_through_a_restart(cluster, tmp_path, monkeypatch):
    # With a maximum clock of 2000, their OFUs are 40 and 20 on the first node, and 6 on the second.
    cards = [
        [("GPU-a", H100, 9.0, 80, 1000), ("GPU-b", H100, 9.0, 20, 2000)],
        [("GPU-c", "NVIDIA B200", 10.0, 8, 1500)],
    ]
    settings = {
        "run.name": "run",
        "scaling.workers": 2,
        "train.steps": 240,
        "train.log_every": 40,
        "data.validation": 0,
    }
    settings |= {"ofu.backend": "dmon", "ofu.interval_s": 1, "task.model_args.pause": 0.06, "checkpoint.every": 120}
    job = table_job(
        datasets.table(tmp_path / "t.parquet"), settings | {"guard.faults": [{"kind": "kill", "step": 125}]}
    )
    with nodes(cluster, 0):
        for number, gpus in enumerate(cards):
            with monkeypatch.context() as patch:
                patch.setenv("PATH", stand_ins(tmp_path / str(number), gpus))
                cluster.add_node(num_cpus=1)
        with Command.train(tmp_path, job, RAY_ADDRESS=cluster.address) as command:
            assert "OFU is not" not in command.ends_with(0)
        assert_gone([*started(tmp_path / "0"), *started(tmp_path / "1")])
    row = lines(tmp_path / "runs/run/metrics.jsonl")[-1]
    assert sorted(value for key, value in row.items() if key.startswith("ofu_gpu/")) == [6, 20, 40]
    assert (row["ofu/B200"], row["ofu/slowest"], row["ofu/max_clock_mhz"]) == (6, 6, 2000)
    assert row["ofu/H100"] == pytest.approx(30, abs=1) and row["ofu/overall"] == pytest.approx(22, abs=3)
    assert sorted(value for key, value in row.items() if key.startswith("ofu_node/")) == [6, row["ofu/H100"]]
    assert "Mean OFU" in (tmp_path / "runs/run/report.html").read_text()
