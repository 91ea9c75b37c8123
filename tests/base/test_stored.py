"""A base with no lasting source is stored once, and the run's state holds only what can change."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import raytrain_app
from raytrain_app import JobError
from raytrain_app.config.schema import replace_keys
from raytrain_app.data.plan import DataShard
from raytrain_app.engine.loop import Trainer
from raytrain_app.job.resolver import resolve
from raytrain_app.model_state.base import store
from raytrain_app.runfolder.leftovers import sweep_run_folder
from raytrain_app.utils.storage import Location
from tests.base.support import (
    checkpoint_of,
    folder_of,
    from_file,
    loaded_outputs,
    make_job,
    meta_of,
    model_keys,
    outputs,
    save_trunk,
    saved_names,
    start,
    train,
    unseeded,
)
from tests.engine.regroup.scenarios import FIXED, StatefulNet, check
from tests.support import toys
from tests.support.jobs import exported, run_engine, trainer_io
from tests.support.regrouping.coordinator import run_with_kills
from tests.support.regrouping.scenario import Kill

TRUNK = {"first.weight", "first.bias"}
HEAD = {"second.weight", "second.bias"}


def test_the_base_is_stored_once_and_every_model_of_the_run_loads_whole(tmp_path):
    job = make_job(tmp_path, model=model_keys(unseeded), optim__name="adamw")
    trainer = train(job)
    run = folder_of(job)

    assert saved_names(run / "base") == TRUNK
    for name in ("best", "final", "checkpoints"):
        assert saved_names(run / name) == HEAD
    assert meta_of(run)["format_version"] == 3
    assert meta_of(run)["base"]["name"] is None
    assert json.loads((checkpoint_of(run, 4) / "state.json").read_text())["format_version"] == 2
    for path in (run / "final", checkpoint_of(run, 4)):
        assert torch.equal(loaded_outputs(path, weights="model"), outputs(trainer.state.model))
        with trainer.state.use_ema_weights():
            assert torch.equal(loaded_outputs(path), outputs(trainer.state.model))


def test_a_copy_needs_the_base_beside_it_and_undamaged(tmp_path):
    job = make_job(tmp_path)
    train(job)
    run = folder_of(job)
    copy = shutil.copytree(run / "final", tmp_path / "away/model")
    with pytest.raises(JobError, match="Copy the run's base/ folder to"):
        raytrain_app.load(copy)

    shutil.copytree(run / "base", copy.parent / "base")
    assert torch.equal(loaded_outputs(copy), loaded_outputs(run / "final"))
    (file,) = (copy.parent / "base").iterdir()
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    with pytest.raises(JobError, match="does not match its checksums"):
        raytrain_app.load(copy)


def test_ranks_with_an_unseeded_factory_share_one_base_and_resume_on_it(tmp_path):
    job = make_job(tmp_path, model=model_keys(unseeded), codes={3: toys.NAN_LOSS}, train__ema_decay=None)
    run = tmp_path / "run"
    run_engine(job, run, world_size=2)
    model = raytrain_app.load(checkpoint_of(run, 2)).model
    longer = replace_keys(job, {"train.steps": 6})
    run_engine(longer, run, world_size=3)

    optimizer = torch.optim.SGD(model.second.parameters(), 0.1)
    for batch in resolve(longer).training_batches(DataShard(), 2):
        is_clean = batch.inputs["x"][:, 0] == 0
        x, target = (torch.tensor(batch.inputs[name][is_clean]) for name in ("x", "target"))
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), target).backward()
        optimizer.step()
    toys.assert_close(raytrain_app.load(run / "final").model.state_dict(), model.state_dict())
    assert len(list((run / "base").iterdir())) == 1


def test_the_checksum_and_the_stored_values_do_not_depend_on_the_precision(tmp_path):
    narrow = make_job(tmp_path, "narrow", train__precision="bf16")
    assert train(narrow).state.model.first.weight.dtype == torch.bfloat16
    wide = train(make_job(tmp_path, "wide"))
    assert meta_of(folder_of(narrow))["base"] == meta_of(tmp_path / "runs/wide")["base"]

    resumed = train(replace_keys(narrow, {"train.precision": "fp32", "train.steps": 5}))
    assert "Resumed" in resumed.start_message
    assert torch.equal(resumed.state.model.first.weight, wide.state.model.first.weight)


@pytest.mark.parametrize("has_source", [False, True])
def test_a_frozen_weight_that_changes_between_steps_is_saved_and_goes_back(tmp_path, has_source):
    keys = model_keys(from_file, path=save_trunk(tmp_path / "trunk.pt")) if has_source else {}
    job = make_job(tmp_path, model=keys)
    trainer = start(job)
    weight = trainer.state.model.first.weight
    original = weight.clone()
    earlier_state = trainer.state.state_dict()
    # The same values in another order have the same plain sum.
    weight.data.copy_(weight.roll(1))

    assert trainer.run()
    for path in (folder_of(job) / "final", checkpoint_of(folder_of(job), 4)):
        assert saved_names(path) == HEAD | {"first.weight"}
        assert torch.equal(raytrain_app.load(path).model.first.weight, original.roll(1))
    trainer.state.load_state_dict(earlier_state)
    assert torch.equal(weight, original)


def test_a_rollback_to_the_start_builds_no_second_model(tmp_path, monkeypatch):
    guard = {"faults": [{"kind": "diverged", "step": 3}], "max_rollbacks": 1, "rollback_lr_factor": 0.5}
    keys = {"train__steps": 8, "checkpoint__every": 100, "task__model": "tests.support.toys:relu_net"}
    keys["finetune__freeze"] = ["0.*"]
    expected = train(make_job(tmp_path, "calm", optim__lr=0.05, **keys))
    trainer = start(make_job(tmp_path, guard=guard, **keys))
    monkeypatch.setattr(type(trainer.task_runner.task), "build_model", lambda _: pytest.fail("It was built again."))

    assert trainer.run()
    assert "Rolled back to step 0" in trainer.start_message
    toys.assert_identical(trainer.state.model.state_dict(), expected.state.model.state_dict())


class UnseededTrunk(StatefulNet):
    """Its trunk is shifted on every worker but rank 0 of the first group."""

    def __init__(self, shift):
        super().__init__()
        if torch.distributed.get_world_size() == 1 or torch.distributed.get_rank() > 0:
            self.first.weight.data.add_(shift)


class UnseededTask(toys.ToyTask):
    default_model = UnseededTrunk


def test_a_replacement_gets_the_base_from_the_folder_and_only_the_rest_from_a_survivor(tmp_path):
    sections = FIXED.sections | {"finetune": {"freeze": ["first.*"]}}
    calm = replace(FIXED, workers=2, sections=sections, task_class=UnseededTask, model_args={"shift": 0.0})
    expected = run_with_kills(calm, tmp_path / "calm")
    kills = [Kill((0, 2), 1, slot=0)]

    outcome = check(replace(calm, model_args={"shift": 1.0}), kills, tmp_path / "run", expected)

    assert outcome.kills == kills
    state = outcome.states[0]["state"]
    assert "model/first.weight" not in state
    assert state["base"]["changed"] == ["frozen"]
    assert "model/frozen" in exported(outcome.folder)


def test_a_start_waits_for_storage_that_fails_and_writes_several_files(tmp_path, s3, monkeypatch):
    monkeypatch.setattr(store, "_FILE_BYTES", 130)
    resolved = resolve(make_job(tmp_path, model=model_keys(unseeded)))
    io = trainer_io(resolved, DataShard(), s3("run"))
    reports = []

    def end_outage(cause):
        reports.append(cause)
        s3.refuse_uploads = False

    io.report_storage = end_outage
    s3.refuse_uploads = True
    trainer = Trainer(resolved.build_task(), resolved.config, torch.device("cpu"), io)
    assert trainer.run()

    assert reports[0].startswith("Cannot write base/")
    assert len((io.folder / "base").children()) == 2
    (checkpoint,) = [each for each in (io.folder / "checkpoints").children() if "0004-" in each.name]
    for path in (io.folder / "final", checkpoint):
        assert torch.equal(loaded_outputs(str(path), weights="model"), outputs(trainer.state.model))


def test_the_base_of_a_start_that_saved_nothing_is_swept_away(tmp_path):
    job = make_job(tmp_path, model=model_keys(unseeded))
    start(job)
    trainer = train(job)
    run = folder_of(job)
    assert len(list((run / "base").iterdir())) == 2

    sweep_run_folder(Location.of(run))

    (file,) = (run / "base").iterdir()
    assert torch.equal(load_file(file)["first.weight"], trainer.state.model.first.weight)
