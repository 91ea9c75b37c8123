"""A fully sharded model starts from the very weights of the unsharded one, and no rank builds all of them."""

import re
from pathlib import Path
from unittest import mock

import pytest
import torch

import raytrain_app
from raytrain_app.data.plan import DataShard
from raytrain_app.engine.initial_model import initial_parameters
from raytrain_app.engine.loop import Trainer
from raytrain_app.engine.model import build_model
from raytrain_app.engine.parallel.group import Group
from raytrain_app.engine.sharded_build import build_deferred, take_rows
from raytrain_app.export import read_meta
from raytrain_app.job.resolver import resolve
from raytrain_app.model_state.shards import is_sharded, own_rows, rows_of_rank
from raytrain_app.utils.storage import Location
from tests.engine.building import models
from tests.finetune.support import FAULTY_ROWS
from tests.support import datasets, jobs, toys
from tests.support.jobs import SGD, lines, table_job, trainer_io
from tests.support.ranks import on_ranks

CPU = torch.device("cpu")
FULL = {"scaling.shard": "full"}


def job_for(folder, model="Wide", overrides=None, codes=None):
    path = folder / "t.parquet"
    if not path.exists():
        datasets.table(path, codes=codes or {})
    defaults = {"task.model": f"{models.__name__}:{model}", "optim.lr": 0.02, "train.steps": 4, "data.validation": 0}
    return table_job(path, SGD | defaults | (overrides or {}))


def run(job, folder, world_size):
    def with_all_sharded(world_size, train, **options):
        return on_ranks(world_size, lambda rank: models.shard_all_frozen_weights() or train(rank), **options)

    with mock.patch.object(jobs, "on_ranks", with_all_sharded):
        jobs.run_engine(job, folder, world_size)
    return raytrain_app.load(folder / "final", weights="model").model.state_dict()


def rows_of(tensor, like, rank, world_size):
    return tensor[rows_of_rank(len(tensor), rank, world_size)] if is_sharded(like) else tensor


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ("Wide", None),
        ("drawn_by_each_rank", None),
        ("transposed_in_place", "changes the shape of a large tensor in place"),
        ("with_a_hook", "has a gradient hook"),
    ],
)
def test_fresh_weights_are_those_of_the_unsharded_model(tmp_path, model, reason):
    resolved = resolve(job_for(tmp_path, model, FULL))

    def build(rank):
        task = resolved.build_task()
        trainer = Trainer(task, resolved.config, CPU, trainer_io(resolved, DataShard(rank, 3), tmp_path))
        sharded = trainer.state.model
        with mock.patch("torch.distributed.get_rank", lambda: 0):
            whole = build_model(task, resolved.config, CPU).model
        for name, parameter in sharded.named_parameters():
            expected = rows_of(whole.get_parameter(name), parameter, rank, 3)
            assert torch.equal(own_rows(parameter), expected), name
        for tensor, expected in ((sharded.table, whole.table), (sharded.shift, whole.shift)):
            assert type(tensor) is torch.Tensor
            assert torch.equal(tensor, expected)
        assert is_sharded(sharded.layers[0].weight)
        assert sharded.unmix.weight is sharded.mix.weight
        assert sharded.gains[0] is sharded.gain

        if model != "drawn_by_each_rank":
            again = initial_parameters(task, resolved.config, trainer.state, trainer.group)
            for values, parameter in zip(again, trainer.state.parameters, strict=True):
                assert torch.equal(getattr(values, "local", values), own_rows(parameter))
        trainer.io.send_metrics = lambda metrics: warnings.extend(metrics.warnings)
        trainer.run()
        return [text for text in warnings if "one tensor at a time" in text]

    warnings = []
    notes, *_ = on_ranks(3, build)
    assert [reason in note for note in notes] == ([True] if reason else [])


def test_a_rank_holds_little_more_than_its_rows():
    def peak_bytes():
        return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    def build(rank):
        if rank:
            return None
        group = mock.Mock(Group, rank=0, world_size=16)
        build_deferred(models.Wide, lambda model: take_rows(model, CPU, group))
        Path("/proc/self/clear_refs").write_text("5")
        before = peak_bytes()
        build_deferred(lambda: models.Wide(depth=100, width=1024), lambda model: take_rows(model, CPU, group))
        return peak_bytes() - before

    (added_bytes,) = on_ranks(1, build)
    assert added_bytes < 0.4 * 100 * 4 * 1024**2


@pytest.mark.parametrize("earlier_freezes", [False, True])
def test_fine_tuning_an_earlier_run_with_faults_and_a_resume(tmp_path, earlier_freezes):
    earlier = {"finetune.freeze": ["layers.0.*"] if earlier_freezes else [], "run.seed": 5}
    run(job_for(tmp_path, overrides=earlier, codes=FAULTY_ROWS), tmp_path / "earlier", 1)
    tuning = {"run.init_from": str(tmp_path / "earlier"), "finetune.freeze": ["layers.1.*"], "train.steps": 6}
    expected = run(job_for(tmp_path, overrides=tuning), tmp_path / "whole", 1)

    run(job_for(tmp_path, overrides=tuning | FULL | {"train.steps": 3}), tmp_path / "sharded", 3)
    toys.assert_close(run(job_for(tmp_path, overrides=tuning | FULL), tmp_path / "sharded", 2), expected)
    records = [read_meta(Location.of(tmp_path / name / "final")) for name in ("whole", "sharded")]
    assert records[0]["base"] == records[1]["base"]
    assert "layers.1.weight" in records[1]["base"]["stored"]


@pytest.mark.parametrize("freeze", [[], ["layers.1.*"]])
def test_a_rollback_returns_to_the_weights_of_an_earlier_run(tmp_path, freeze):
    run(job_for(tmp_path, overrides={"run.seed": 5}), tmp_path / "earlier", 1)
    overrides = {
        "run.init_from": str(tmp_path / "earlier"),
        "finetune.freeze": freeze,
        "train.steps": 8,
        "guard.max_rollbacks": 1,
        "guard.max_consecutive_skips": 2,
        "guard.faults": [{"kind": "diverged", "step": 2}],
    }
    expected = run(job_for(tmp_path, overrides=overrides), tmp_path / "whole", 1)
    toys.assert_close(run(job_for(tmp_path, overrides=overrides | FULL), tmp_path / "sharded", 2), expected)
    assert "rolled_back" in [incident["action"] for incident in lines(tmp_path / "sharded" / "incidents.jsonl")]


@pytest.mark.slow
def test_lora_on_a_pretrained_model_records_the_same_base(tmp_path):
    pretrained = pytest.importorskip("tests.support.pretrained")
    folder = pretrained.save_model(tmp_path / "model", hidden_size=512, num_hidden_layers=1, tie_word_embeddings=True)
    pretrained.plain(folder).bfloat16().save_pretrained(folder)
    rows = [{"text": f"w{number} w2 w{number + 1}"} for number in range(4)]
    overrides = SGD | {"finetune": {"lora": {"r": 2}, "frozen_dtype": "bf16"}, "train.steps": 2, "run.name": "run"}
    job = pretrained.text_job(tmp_path, {"model": folder}, rows, overrides)
    whole = pretrained.train_here(job)
    expected = raytrain_app.load(whole / "final", weights="model").model.state_dict()

    job = pretrained.text_job(tmp_path, {"model": folder}, rows, overrides | FULL)
    toys.assert_close(run(job, tmp_path / "sharded", 2), expected)
    records = [read_meta(Location.of(each / "final")) for each in (whole, tmp_path / "sharded")]
    assert records[0]["base"] == records[1]["base"]
    assert records[1]["base"]["name"] == folder
    assert not (tmp_path / "sharded" / "base").exists()
    assert "one tensor at a time" not in (tmp_path / "sharded" / "messages.txt").read_text()
