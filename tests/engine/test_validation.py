"""Validation in whole runs without Ray."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

from raytrain_app.data.plan import DataShard
from raytrain_app.job.resolver import resolve
from tests.support import datasets, toys
from tests.support.jobs import SGD, lines, run_engine, table_job


def held_out_rows(job):
    return np.concatenate([batch.tags["index"] for batch in resolve(job).validation_batches(DataShard())])


def plain_validation(path, weights, rows):
    model = toys.TableNet()
    model.load_state_dict(load_file(weights))
    table = pq.read_table(path).take(rows).to_pydict()
    return torch.nn.functional.mse_loss(model(torch.tensor(table["x"])), torch.tensor(table["target"])).item()


@pytest.mark.parametrize(("world_size", "batch_size"), [(1, 16), (2, 3), (3, 2)])
def test_seven_held_out_rows_are_each_scored_once_on_the_ema_weights(tmp_path, world_size, batch_size):
    path = datasets.table(tmp_path / "t.parquet", rows=70)
    job = table_job(path, {"train.batch_size": batch_size, **SGD})
    run_engine(job, tmp_path / "run", world_size)
    last = lines(tmp_path / "run/metrics.jsonl")[-1]
    rows = held_out_rows(job)
    assert last["val/samples"] == len(set(rows)) == 7
    ema_loss = plain_validation(path, tmp_path / "run/final/ema.safetensors", rows)
    model_loss = plain_validation(path, tmp_path / "run/final/model.safetensors", rows)
    assert last["val/loss"] == pytest.approx(ema_loss, rel=1e-5)
    assert last["val/loss"] != pytest.approx(model_loss, rel=1e-4)


def test_faults_in_validation_are_retried_or_left_out_and_counted(tmp_path):
    rows = held_out_rows(table_job(datasets.table(tmp_path / "clean.parquet")))
    codes = {rows[0]: toys.NAN_INPUT, rows[1]: toys.NAN_LOSS, rows[2]: toys.HUGE_FORWARD}
    path = datasets.table(tmp_path / "t.parquet", codes=codes)
    faults = [{"kind": "oom", "phase": "validation", "step": step, "rank": step % 2} for step in (1, 10, 20)]
    run_engine(table_job(path, {"guard.faults": faults, "train.validate_every": 10}), tmp_path / "run", 2)
    last = lines(tmp_path / "run/metrics.jsonl")[-1]
    assert last["val/samples"] == 7
    assert last["val/samples_dropped"] == 3
    assert last["guard/samples_dropped"] == 0
    expected_loss = plain_validation(path, tmp_path / "run/final/ema.safetensors", rows[3:])
    assert last["val/loss"] == pytest.approx(expected_loss, rel=1e-5)
    dropped = {}
    for incident in lines(tmp_path / "run/incidents.jsonl"):
        if incident["action"] == "dropped" and incident["step"] == 20:
            dropped[incident["samples"][0]["index"]] = incident["kind"]
    assert dropped == {row: toys.KINDS[code] for row, code in codes.items()}
