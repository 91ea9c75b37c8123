"""Whole runs without Ray: their metrics, exports and incidents."""

import json

import pytest
from safetensors.torch import load_file

from raytrain_app.data.plan import DataShard
from raytrain_app.job.resolver import resolve
from tests.support import datasets, toys
from tests.support.jobs import SGD, exported, lines, plain_table_loop, policy_job, run_engine, table_job


def test_a_policy_and_its_figures_do_not_depend_on_the_layout(tmp_path):
    roots = [datasets.lerobot(tmp_path / "a"), datasets.lerobot(tmp_path / "b", robot="wide", state=5, action=4)]
    for world_size, micro_batch_size in ((1, None), (3, 2)):
        job = policy_job(*roots, optim__name="sgd", train__micro_batch_size=micro_batch_size)
        run_engine(job, tmp_path / str(world_size), world_size)
    toys.assert_close(exported(tmp_path / "3"), exported(tmp_path / "1"))
    one = lines(tmp_path / "1/metrics.jsonl")[-1]
    three = lines(tmp_path / "3/metrics.jsonl")[-1]
    for key in ("train/loss", "val/loss", "train_stats_loss/wide", "val_stats_loss/bot", "train_stats_embodiment/bot"):
        assert three[key] == pytest.approx(one[key], 1e-5)


def test_best_holds_the_lowest_validation_loss(tmp_path):
    def ruin_late(trainer, io, rank):
        def shift_output(module, inputs, output):
            return output + 5 if trainer.state.step > 10 else output

        trainer.state.model.second.register_forward_hook(shift_output)

    job = table_job(datasets.table(tmp_path / "t.parquet"), {"train.validate_every": 5})
    run_engine(job, tmp_path / "run", prepare=ruin_late)
    meta = json.loads((tmp_path / "run/best/meta.json").read_text())
    losses = [row["val/loss"] for row in lines(tmp_path / "run/metrics.jsonl")]
    assert meta["format_version"] == 2
    assert meta["step"] == 10
    assert meta["val/loss"] == min(losses)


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
    dropped = [incident for incident in lines(tmp_path / "run/incidents.jsonl") if incident["action"] == "dropped"]
    named = [(incident["kind"], sample) for incident in dropped for sample in incident["samples"]]
    expected = [(toys.KINDS[code], {"source": "mine", "index": row}) for row, code in codes.items()] * 2
    assert sorted(named, key=str) == sorted(expected, key=str)
    for incident in dropped:
        batches = resolve(job).training_batches(DataShard(incident["rank"], 2), incident["step"] - 1)
        batch = next(iter(batches))
        assert incident["samples"][0]["index"] in batch.tags["index"]
    last = lines(tmp_path / "run/metrics.jsonl")[-1]
    assert last["guard/samples_dropped"] == 8
    assert last["guard_dropped/oom"] == 2
    assert last["guard_dropped_embodiment/left"] == 4


def test_a_bad_frame_is_named_by_episode_and_frame(tmp_path):
    def spoil(columns):
        if columns["episode_index"][0] == 1:
            columns["observation.state"][2][0] = float("inf")
        return columns

    run_engine(policy_job(datasets.lerobot(tmp_path / "a", change=spoil), train__steps=3), tmp_path / "run")
    samples = [sample for incident in lines(tmp_path / "run/incidents.jsonl") for sample in incident["samples"]]
    assert samples == [{"source": "a", "index": 7, "episode": 1, "frame": 2}] * 2
