"""Whole runs without Ray: validation, exports, incidents and limits."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

from raytrain_app.data.plan import DataShard
from raytrain_app.errors import Diverged
from raytrain_app.job.resolver import resolve
from tests.support import datasets, toys
from tests.support.jobs import SGD, exported, lines, plain_table_loop, policy_job, run_engine, table_job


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
    last, rows = lines(tmp_path / "run/metrics.jsonl")[-1], held_out_rows(job)
    assert last["val/samples"] == len(set(rows)) == 7
    assert last["val/loss"] == pytest.approx(plain_validation(path, tmp_path / "run/final/ema.safetensors", rows), 1e-5)
    assert last["val/loss"] != pytest.approx(
        plain_validation(path, tmp_path / "run/final/model.safetensors", rows), 1e-4
    )


def test_a_policy_and_its_figures_do_not_depend_on_the_layout(tmp_path):
    roots = [datasets.lerobot(tmp_path / "a"), datasets.lerobot(tmp_path / "b", robot="wide", state=5, action=4)]
    for world_size, micro in ((1, None), (3, 2)):
        job = policy_job(*roots, optim__name="sgd", train__micro_batch_size=micro)
        run_engine(job, tmp_path / str(world_size), world_size)
    toys.assert_close(exported(tmp_path / "3"), exported(tmp_path / "1"))
    one, three = (lines(tmp_path / name / "metrics.jsonl")[-1] for name in "13")
    for key in ("train/loss", "val/loss", "train_stats_loss/wide", "val_stats_loss/bot", "train_stats_embodiment/bot"):
        assert three[key] == pytest.approx(one[key], 1e-5)


def test_faults_in_validation_are_retried_or_left_out_and_counted(tmp_path):
    rows = held_out_rows(table_job(datasets.table(tmp_path / "clean.parquet")))
    codes = {rows[0]: toys.NAN_INPUT, rows[1]: toys.NAN_LOSS, rows[2]: toys.HUGE_FORWARD}
    path = datasets.table(tmp_path / "t.parquet", codes=codes)
    faults = [{"kind": "oom", "phase": "validation", "step": step, "rank": step % 2} for step in (1, 10, 20)]
    run_engine(table_job(path, {"guard.faults": faults, "train.validate_every": 10}), tmp_path / "run", 2)
    last = lines(tmp_path / "run/metrics.jsonl")[-1]
    assert (last["val/samples"], last["val/samples_dropped"], last["guard/samples_dropped"]) == (7, 3, 0)
    assert last["val/loss"] == pytest.approx(
        plain_validation(path, tmp_path / "run/final/ema.safetensors", rows[3:]), 1e-5
    )
    dropped = [
        each for each in lines(tmp_path / "run/incidents.jsonl") if (each["action"], each["step"]) == ("dropped", 20)
    ]
    assert {each["samples"][0]["index"]: each["kind"] for each in dropped} == {
        r: toys.KINDS[c] for r, c in codes.items()
    }


def test_best_holds_the_lowest_validation_loss(tmp_path):
    def ruin_late(trainer, host, rank):
        trainer.state.model.second.register_forward_hook(lambda *args: args[2] + 5 * (trainer.state.step > 10))

    job = table_job(datasets.table(tmp_path / "t.parquet"), {"train.validate_every": 5})
    run_engine(job, tmp_path / "run", prepare=ruin_late)
    meta = json.loads((tmp_path / "run/best/meta.json").read_text())
    losses = [row["val/loss"] for row in lines(tmp_path / "run/metrics.jsonl")]
    assert (meta["format_version"], meta["step"], meta["val/loss"]) == (1, 10, min(losses))


def test_without_validation_or_ema_there_is_only_the_final_model(tmp_path):
    job = table_job(
        datasets.table(tmp_path / "t.parquet"), {"data.validation": 0, "train.ema_decay": None, "train.steps": 7}
    )
    run_engine(job, tmp_path / "run")
    assert sorted(path.name for path in (tmp_path / "run/final").iterdir()) == ["meta.json", "model.safetensors"]
    assert not (tmp_path / "run/best").exists()
    assert [row["global_step"] for row in lines(tmp_path / "run/metrics.jsonl")] == [5, 7]


def test_each_fault_is_a_record_and_a_count(tmp_path):
    codes = {3: toys.NAN_INPUT, 40: toys.NAN_LOSS, 41: toys.NAN_GRAD, 90: toys.HUGE_BACKWARD}
    path = datasets.table(tmp_path / "t.parquet", codes=codes, embodiment=["left", "right"] * 48)
    job = table_job(path, {"data.validation": 0, "train.epochs": 2, "data.sources.0.name": "mine", **SGD})
    run_engine(job, tmp_path / "run", 2)
    toys.assert_close(load_file(tmp_path / "run/final/model.safetensors"), plain_table_loop(job))
    dropped = [each for each in lines(tmp_path / "run/incidents.jsonl") if each["action"] == "dropped"]
    named = [(each["kind"], sample) for each in dropped for sample in each["samples"]]
    expected = [(toys.KINDS[code], {"source": "mine", "index": row}) for row, code in codes.items()] * 2
    assert sorted(named, key=str) == sorted(expected, key=str)
    for each in dropped:
        batch = list(resolve(job).training_batches(DataShard(each["rank"], 2), each["step"] - 1))[0]  # noqa: RUF015
        assert each["samples"][0]["index"] in batch.tags["index"]
    last = lines(tmp_path / "run/metrics.jsonl")[-1]
    assert (last["guard/samples_dropped"], last["guard_dropped/oom"], last["guard_dropped_embodiment/left"]) == (
        8,
        2,
        4,
    )


def test_a_bad_frame_is_named_by_episode_and_frame(tmp_path):
    def spoil(columns):
        if columns["episode_index"][0] == 1:
            columns["observation.state"][2][0] = float("inf")
        return columns

    run_engine(policy_job(datasets.lerobot(tmp_path / "a", change=spoil), train__steps=3), tmp_path / "run")
    samples = [sample for each in lines(tmp_path / "run/incidents.jsonl") for sample in each["samples"]]
    assert samples == [{"source": "a", "index": 7, "episode": 1, "frame": 2}] * 2


def failure(tmp_path, overrides, codes=None):
    job = table_job(datasets.table(tmp_path / "t.parquet", codes=codes), {"data.validation": 0, **overrides})
    results = run_engine(job, tmp_path / "run", 2, may_fail=True)
    assert [result.type for result in results] == [Diverged, Diverged]
    assert not (tmp_path / "run/final").exists()
    return results[0].message


def test_a_diverged_run_ends_with_a_diagnosis(tmp_path):
    message = failure(tmp_path, SGD | {"optim.lr": 1e12, "guard.max_consecutive_skips": 3})
    assert "3 steps in a row" in message and "optim.lr" in message
    assert len({each["step"] for each in lines(tmp_path / "run/incidents.jsonl") if each["action"] == "skipped"}) == 3


def test_a_run_that_applied_no_update_fails(tmp_path):
    message = failure(tmp_path, {"guard.max_consecutive_skips": 0}, dict.fromkeys(range(96), toys.NAN_INPUT))
    assert "applied no update in 20 steps" in message and "nonfinite_input" in message


def test_a_high_drop_rate_warns_and_then_ends_the_run(tmp_path):
    message = failure(
        tmp_path, {"guard.window": 15, "guard.max_drop_rate": 0.2}, dict.fromkeys(range(30), toys.NAN_INPUT)
    )
    assert "step 15" in message and "guard.max_drop_rate" in message
    messages = (tmp_path / "run/news.txt").read_text()
    assert messages.count("HIGH DROP RATE") == 1
    assert messages.count("nonfinite_input") <= 4 < len(lines(tmp_path / "run/incidents.jsonl"))  # condensed
