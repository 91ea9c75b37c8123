"""Runs on a cluster that is too small, or whose nodes come and go."""

import json
import re

import pytest

import raytrain_app
from raytrain_app.errors import JobError
from tests.support import datasets, toys
from tests.support.commands import Command, reached, run_command, summary, whole_checkpoints, write_job
from tests.support.jobs import SGD, exported, lines, run_engine, steady_metrics, table_job
from tests.support.nvidia import H100, assert_gone, stand_ins, started
from tests.support.updates import assert_no_step_was_repeated

pytestmark = pytest.mark.ray
# With a maximum clock of 2000, the OFUs of these GPUs are 40, 20 and 6.
TWO_H100S = [("GPU-a", H100, 9.0, 80, 1000), ("GPU-b", H100, 9.0, 20, 2000)]
ONE_B200 = [("GPU-c", "NVIDIA B200", 10.0, 8, 1500)]


def test_a_run_of_fixed_size_waits_for_a_lost_nodes_replacement_and_measures_ofu_on_it(cluster, tmp_path):
    path = datasets.table(tmp_path / "t.parquet")
    run = tmp_path / "runs/run"
    training = {"train.steps": 160, "train.log_every": 40, "data.validation": 0}
    settings = {
        "run.name": "run",
        "scaling.workers": 2,
        "checkpoint.every": 40,
        "task.model": "tests.support.updates:WitnessedNet",
        "ofu.backend": "dmon",
        "ofu.interval_s": 1,
        "task.model_args.pause": 0.06,  # Each row of metrics then spans two OFU samples or more.
        "wandb.mode": "disabled",
    }
    h100_programs = tmp_path / "h100"
    b200_programs = tmp_path / "b200"
    h100_path = stand_ins(h100_programs, TWO_H100S)
    cluster.resize(0)
    doomed = cluster.add_node(PATH=h100_path)
    cluster.add_node(PATH=stand_ins(b200_programs, ONE_B200))

    with Command.train(tmp_path, table_job(path, training | settings), **cluster.environment) as command:
        command.until(lambda: whole_checkpoints(run))
        assert "OFU is not" not in command.output
        cluster.kill_node(doomed)
        command.until("Waiting for the cluster to have room")
        cluster.add_node(PATH=h100_path)
        output = command.ends_with(0)

    run_engine(table_job(path, training), tmp_path / "reference", world_size=2)
    toys.assert_identical(exported(run), exported(tmp_path / "reference"))
    assert_no_step_was_repeated(tmp_path, steps=160)
    cluster.assert_no_placement_group_is_left()

    assert_gone([*started(h100_programs), *started(b200_programs)])
    for warning in re.findall("OFU is not.*", output):
        assert f"-{doomed.node_id[:6]} (its sampler died)" in warning
    assert_ofu_of_two_h100s_and_a_b200(lines(run / "metrics.jsonl")[-1])
    assert "Mean OFU" in (run / "report.html").read_text()


def assert_ofu_of_two_h100s_and_a_b200(row):
    assert sorted(value for key, value in row.items() if key.startswith("ofu_gpu/")) == [6, 20, 40]
    assert sorted(value for key, value in row.items() if key.startswith("ofu_node/")) == [6, row["ofu/H100"]]
    assert row["ofu/B200"] == 6
    assert row["ofu/slowest"] == 6
    assert row["ofu/max_clock_mhz"] == 2000
    assert row["ofu/H100"] == pytest.approx(30, abs=1)
    assert row["ofu/overall"] == pytest.approx(22, abs=3)


def test_it_saves_on_a_preemption_notice_shrinks_without_the_node_and_grows_back(cluster, tmp_path):
    path = datasets.table(tmp_path / "t.parquet")
    run = tmp_path / "runs/run"
    training = SGD | {"optim.lr": 0.003, "train.steps": 900, "train.validate_every": 300}
    settings = {
        "run.name": "run",
        "scaling.workers": [1, 2],
        "scaling.max_failures": 0,
        "checkpoint.every_minutes": None,
        "task.model_args.pause": 0.04,
        "wandb.mode": "disabled",
    }
    _, doomed = cluster.resize(2)

    with Command.train(tmp_path, table_job(path, training | settings), **cluster.environment) as command:
        command.until(reached(run, 10))
        cluster.send_preemption_notice(doomed)
        try:
            command.until(lambda: whole_checkpoints(run))
        finally:
            cluster.kill_node(doomed)  # A node with a notice takes no work, so later tests must not get it.
        command.until("on 1 CPU worker. Going on from step")
        cluster.add_node()
        command.until("on 2 CPU workers. Going on from step")
        (tmp_path / "hurry").touch()
        output = command.ends_with(0)

    assert "Preemption notice" in output
    assert "<lambda>" not in output  # The output gives the failure's cause, and not a line of its traceback.
    assert summary(run)["restarts"] == 1
    reference = tmp_path / "reference"
    run_engine(table_job(path, training), reference)
    toys.assert_close(exported(run), exported(reference))
    assert steady_metrics(run) == [pytest.approx(row, 1e-3) for row in steady_metrics(reference)]
    ray_trains_index = json.loads((run / "checkpoints/checkpoint_manager_snapshot.json").read_text())
    assert ray_trains_index["checkpoint_results"]
    assert not (run / "wandb").exists()
    cluster.assert_no_placement_group_is_left()


def test_more_workers_or_gpus_than_a_fixed_cluster_can_hold(cluster, tmp_path):
    cluster.resize(2)
    path = datasets.table(tmp_path / "t.parquet")
    write_job(tmp_path, table_job(path, {"scaling.workers": 3}))
    output = run_command(tmp_path, "train", "job.yaml", status=2)
    assert "asks for 3 workers of 1 CPU each, and the cluster can hold 2" in output
    with pytest.raises(JobError, match="needs 1 GPU, and the cluster has 0"):
        raytrain_app.train(table_job(path, {"scaling.gpu": True}).model_dump())
