"""Whole runs whose checkpoints are in parts and whose exports are split."""

import json
import shutil

import pytest
from safetensors.torch import load_file

import raytrain_app
from raytrain_app.engine.trainer_io import Signals
from raytrain_app.errors import JobError
from raytrain_app.runfolder.leftovers import sweep_run_folder
from raytrain_app.utils.storage import Location
from tests.engine.checkpoint.test_outage import no_space, outage_job
from tests.engine.checkpoint.test_resume import die, hard_job, saved_steps
from tests.support import toys
from tests.support.jobs import exported, lines, plain_table_loop, run_engine, steady_metrics
from tests.support.parts import save_in_parts
from tests.support.ranks import Killed


def joined(folder, name="final"):
    """Returns an export's tensors as `exported` would if it were not split. It reads them with the library."""
    tensors = {}
    for index in (folder / name).glob("*.index.json"):
        for key, file in json.loads(index.read_text())["weight_map"].items():
            tensors[f"{index.name.partition('.')[0]}/{key}"] = load_file(folder / name / file)[key]
    assert tensors
    return tensors


def stop_after(step):
    def prepare(trainer, io, rank):
        save_in_parts()
        io.poll_signals = lambda: Signals(save=False, stop=trainer.state.step == step - 1)

    return prepare


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """`whole` is undisturbed and has single files. `stopped` has checkpoints in parts, the last of step 10."""
    folder = tmp_path_factory.mktemp("runs")
    run_engine(hard_job(folder), folder / "whole", 3)
    run_engine(hard_job(folder), folder / "stopped", 3, stop_after(10))
    return folder


def assert_same_run(folder, expected):
    for name in ("final", "best"):
        toys.assert_identical(joined(folder, name), exported(expected, name))
    assert lines(folder / "incidents.jsonl") == lines(expected / "incidents.jsonl")
    assert steady_metrics(folder) == [pytest.approx(row, 1e-12) for row in steady_metrics(expected)]


@pytest.mark.parametrize(("damage", "rank"), [("truncate", 0), ("flip", 1), ("delete", 2)])
def test_a_damaged_part_makes_all_ranks_fall_back(runs, tmp_path, damage, rank):
    run = shutil.copytree(runs / "stopped", tmp_path / "run")
    newest = max(run.glob("checkpoints/step-*"))
    assert json.loads((newest / "state.json").read_text())["format_version"] == 3
    file = max(newest.glob(f"part-0000{rank}-*.safetensors"))
    data = file.read_bytes()
    file.write_bytes(data[:100] if damage == "truncate" else data[:-1] + bytes([data[-1] ^ 1]))
    if damage == "delete":
        file.unlink()
        with pytest.raises(JobError, match=f"{file.name} is missing"):
            raytrain_app.load(newest)

    run_engine(hard_job(runs), run, 3, save_in_parts)
    messages = (run / "messages.txt").read_text()
    assert f"is damaged ({file}" in messages
    assert "Resumed from the checkpoint at step 9" in messages
    assert_same_run(run, runs / "whole")
    assert not newest.exists()


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "name"), [(1, "part-00001-00001"), (2, "part-00002.json"), (0, "state.json")])
def test_a_rank_killed_while_it_writes_leaves_nothing_behind(runs, tmp_path, victim, name):
    def die_writing(trainer, io, rank):
        save_in_parts()
        write = Location.write_chunks
        Location.write_chunks = lambda file, chunks: die() if file.name.startswith(name) else write(file, chunks)

    run = shutil.copytree(runs / "stopped", tmp_path / "run")
    assert isinstance(run_engine(hard_job(runs), run, 3, die_writing, may_fail=True)[victim], Killed)
    assert saved_steps(run)[-1] == 10
    run_engine(hard_job(runs), run, 3, save_in_parts)
    assert_same_run(run, runs / "whole")
    assert len(list(run.glob("checkpoints/*"))) == 3
    assert {file.suffix for file in run.glob("checkpoints/*/part-*")} == {".safetensors"}


def test_a_checkpoint_in_parts_and_a_split_export_open_as_models(runs, tmp_path):
    run = shutil.copytree(runs / "stopped", tmp_path / "run")
    run_engine(hard_job(runs), run, 3, save_in_parts)
    for number, path in enumerate([run / "final", max(run.glob("checkpoints/step-*"))]):
        for weights in ("model", "ema"):
            expected = load_file(runs / f"whole/final/{weights}.safetensors")
            toys.assert_identical(raytrain_app.load(path, weights=weights).model.state_dict(), expected)
        overrides = {"run.init_from": str(path), "train.steps": 1, "optim.lr": 1e-9}
        run_engine(hard_job(runs, overrides), tmp_path / str(number))
        toys.assert_close(load_file(tmp_path / f"{number}/final/model.safetensors"), expected)


@pytest.mark.slow
def test_each_layout_resumes_the_one_before_through_nans_and_a_lack_of_memory(tmp_path):
    def job_with(shard):
        return hard_job(tmp_path, {"task.model_args.dropout": 0.0, "scaling.shard": shard})

    run_engine(job_with("none"), tmp_path / "whole", 2)
    layouts = [("none", 2), ("full", 3), ("optimizer", 2), ("none", 1), ("optimizer", 3), ("full", 2), ("none", 3)]
    for number, (shard, world_size) in enumerate(layouts, start=1):
        run_engine(job_with(shard), tmp_path / "run", world_size, stop_after(2 * number))
    run_engine(job_with("full"), tmp_path / "run", 4, save_in_parts)

    assert "Resumed from the checkpoint at step 14" in (tmp_path / "run/messages.txt").read_text()
    for name in ("final", "best"):
        toys.assert_close(joined(tmp_path / "run", name), exported(tmp_path / "whole", name))
    assert not list((tmp_path / "run").glob(".*.parts-*"))


@pytest.mark.slow
@pytest.mark.parametrize("shard", ["none", "full"])
def test_a_run_trains_through_an_outage_and_goes_back_to_a_healthy_checkpoint(tmp_path, shard):
    def fail_first_write_of_rank_one(trainer, io, rank):
        save_in_parts()
        write = Location.write_chunks
        failures = [no_space] * rank
        Location.write_chunks = lambda file, chunks: (failures.pop() if failures else write)(file, chunks)

    faults = [{"kind": "diverged", "step": 12}]
    overrides = {"guard.max_rollbacks": 1, "guard.rollback_lr_factor": 1.0, "guard.faults": faults}
    job = outage_job(tmp_path, overrides | {"scaling.shard": shard, "checkpoint.every": 7})
    run_engine(job, tmp_path / "run", 2, fail_first_write_of_rank_one)

    assert "Rolled back to step 7" in (tmp_path / "run/messages.txt").read_text()
    final = joined(tmp_path / "run")
    expected = plain_table_loop(job)
    toys.assert_close({name: final[f"model/{name}"] for name in expected}, expected)
    assert "storage" in {incident["kind"] for incident in lines(tmp_path / "run/incidents.jsonl")}


def test_the_parts_of_a_killed_export_are_swept_away(tmp_path):
    def die_assembling(trainer, io, rank):
        write = Location.write_chunks
        Location.write_chunks = lambda file, chunks: die() if file.name == "ema.safetensors" else write(file, chunks)

    run = tmp_path / "run"
    results = run_engine(hard_job(tmp_path, {"scaling.shard": "optimizer"}), run, 2, die_assembling, may_fail=True)
    assert isinstance(results[0], Killed)
    # The checkpoint of step 6 would record the score of an export that was never stored.
    assert saved_steps(run) == [3]
    assert list(run.glob(".best.parts-*"))
    sweep_run_folder(Location.of(run))
    assert not list(run.glob(".best*"))


class HalvingNet(toys.TableNet):
    def state_dict(self, **options):
        return {key: value / 2 for key, value in super().state_dict(**options).items()}


def test_a_sharded_ema_that_could_not_be_exported_is_refused_before_training(tmp_path):
    job = hard_job(tmp_path, {"task.model": f"{__name__}:HalvingNet", "scaling.shard": "optimizer"})
    for result in run_engine(job, tmp_path / "run", 2, may_fail=True):
        assert result.type is JobError
        assert "state_dict computes first.weight" in result.message
    assert saved_steps(tmp_path / "run") == []
