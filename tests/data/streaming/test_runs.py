"""Whole runs on shards that do not fit in the cache."""

import json
import os

import numpy as np
import pytest
import torch

from raytrain_app.config.jobfile import dump_job
from tests.data.streaming.support import STREAMED, write_shard
from tests.support import toys
from tests.support.commands import run_command, write_job
from tests.support.jobs import SGD, exported, lines, plain_table_loop, run_engine, table_job

pytestmark = pytest.mark.slow
FAULTS = {(2, 3): toys.NAN_GRAD, (7, 1): toys.HUGE_FORWARD}


def job_on_shards(tmp_path, suffix, overrides=None):
    rng = np.random.default_rng(0)
    for number in range(16):
        x = rng.normal(size=(12, 5))
        x[:, 0] = [FAULTS.get((number, row), toys.CLEAN) for row in range(12)]
        write_shard(tmp_path / f"shards/{number:02d}{suffix}", [{"x": each, "target": each[1:3]} for each in x])
    settings = {"data.local_cache_gb": 0.0004, "checkpoint.every": 5}
    return table_job(tmp_path / "shards", STREAMED | SGD | settings | (overrides or {}))


def test_faults_a_kill_and_another_worker_count_leave_the_model_of_plain_training(tmp_path, node):
    job = job_on_shards(tmp_path, ".tar")

    def die_at_step_13(trainer, io, rank):
        trainer.state.model.register_forward_hook(lambda *_: os._exit(1) if trainer.state.step >= 13 else None)

    run_engine(job, tmp_path / "whole", world_size=3)
    expected = exported(tmp_path / "whole")
    for name, tensor in plain_table_loop(job).items():
        torch.testing.assert_close(expected[f"model/{name}"], tensor, atol=1e-5, rtol=0)
    drops = [each for each in lines(tmp_path / "whole/incidents.jsonl") if each["action"] == "dropped"]
    named = {(each["kind"], sample["index"]) for each in drops for sample in each["samples"]}
    assert named == {("nonfinite_grad", 2_000_000_003), ("oom", 7_000_000_001)}

    node("second")
    run_engine(job, tmp_path / "killed", world_size=3, prepare=die_at_step_13, may_fail=True)
    assert not (tmp_path / "killed/final").exists()
    node("third")
    run_engine(job, tmp_path / "killed", world_size=3)
    assert all(torch.equal(tensor, expected[name]) for name, tensor in exported(tmp_path / "killed").items())


def test_check_and_eval_read_the_shards_in_place(tmp_path):
    job = job_on_shards(tmp_path, ".tar")
    write_job(tmp_path, job)
    assert "rows to train on, 12 held out" in run_command(tmp_path, "check", "job.yaml", status=0)
    run_engine(job, tmp_path / "run")
    (tmp_path / "run/config.yaml").write_text(dump_job(job))
    (tmp_path / "run/run.json").write_text("{}")
    run_command(tmp_path, "eval", tmp_path / "run", status=0)
    scores = json.loads((tmp_path / "run/eval.json").read_text())["metrics"]
    logged = [row["val/loss"] for row in lines(tmp_path / "run/metrics.jsonl") if "val/loss" in row]
    assert scores["val/loss"] == pytest.approx(min(logged))
