"""Whole runs of LeRobot's policies: under faults, with their presets, and from pretrained weights."""

import io
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import raytrain_app
from raytrain_app.commands.evaluation import evaluate
from raytrain_app.config.jobfile import dump_job, read_job
from raytrain_app.engine.trainer_io import Signals
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import resolve
from raytrain_app.telemetry.console import Console
from tests.lerobot.support import ROBOTS, observations, open_in_lerobot, run_export, write_robot
from tests.support import datasets
from tests.support.jobs import SGD, exported, lines, run_engine


def stop_after_two_steps(trainer, io, rank):
    stops = iter([False, True])
    io.poll_signals = lambda: Signals(save=False, stop=next(stops, True))


@pytest.mark.parametrize("kind", ["act", "diffusion", "smolvla"])
def test_faults_workers_sharding_and_a_resume_change_nothing(jobs, tmp_path, kind):
    sources = [write_robot(tmp_path / "push", "push", nan_at=(1, 3)), "blind"]
    settings = SGD | {"optim.lr": 0.003, "train.steps": 4, "train.batch_size": 16, "data.validation": 0}
    run_engine(jobs.job(kind, sources, settings), tmp_path / "calm")

    faults = [
        {"step": 1, "kind": "oom", "rank": 1, "phase": "backward"},
        {"step": 4, "kind": "oom", "rank": 0, "above": 3},
    ]
    troubled = jobs.job(kind, sources, settings | {"guard.faults": faults})
    run_engine(troubled, tmp_path / "troubled", world_size=2, prepare=stop_after_two_steps)
    assert not (tmp_path / "troubled/final").exists()
    incidents = lines(tmp_path / "troubled/incidents.jsonl")
    run_engine(troubled, tmp_path / "troubled", world_size=1)
    incidents += lines(tmp_path / "troubled/incidents.jsonl")

    assert {"oom", "nonfinite_input"} <= {incident["kind"] for incident in incidents}
    samples = [sample for incident in incidents if incident["action"] == "dropped" for sample in incident["samples"]]
    dropped = {(sample["episode"], sample["frame"]) for sample in samples}
    # Diffusion also sees the NaN as the next frame's history.
    assert dropped == ({(1, 3), (1, 4)} if kind == "diffusion" else {(1, 3)})
    run_engine(jobs.job(kind, sources, settings | {"scaling.shard": "full"}), tmp_path / "sharded", world_size=2)
    for name in ("troubled", "sharded"):
        torch.testing.assert_close(exported(tmp_path / name), exported(tmp_path / "calm"), atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("kind", ["act", "diffusion", "smolvla"])
def test_the_optimiser_is_the_policys_preset(jobs, kind):
    resolved = resolve(jobs.job(kind, ["push"], {"train.steps": 30_000}))
    config = resolved.build_task().family.config
    expected = config.get_optimizer_preset().build([torch.nn.Parameter(torch.zeros(1))])
    optim = resolved.config.optim
    assert optim.name.lower().removeprefix("torch.optim:") == type(expected).__name__.lower()
    assert optim.clip_norm == 10
    assert (optim.lr, optim.weight_decay) == (expected.defaults["lr"], expected.defaults["weight_decay"])
    assert optim.args == {"betas": list(expected.defaults["betas"]), "eps": expected.defaults["eps"]}
    schedules = {"act": ("constant", 0, 0), "diffusion": ("cosine", 500, 0), "smolvla": ("cosine", 1000, 2.5e-6)}
    assert (optim.schedule, optim.warmup_steps, optim.min_lr) == schedules[kind]
    # The stored job is the same job.
    assert resolve(read_job(resolved.stored_config.model_dump(mode="json"))).stored_config == resolved.stored_config


def test_a_jobs_own_keys_replace_the_preset(jobs):
    overrides = {"optim.weight_decay": 0, "optim.clip_norm": None, "optim.args": {"eps": 1e-6}}
    optim = resolve(jobs.job("act", ["push"], overrides, optimizer_lr=1e-4)).config.optim
    assert (optim.lr, optim.weight_decay, optim.clip_norm) == (1e-4, 0, None)
    assert optim.args == {"betas": [0.9, 0.999], "eps": 1e-6}
    assert [(group.match, group.lr) for group in optim.groups] == [("model.backbone.*", 1e-5)]
    assert resolve(jobs.job("diffusion", ["blind"], {"optim.name": "sgd"})).config.optim.args == {}


@pytest.mark.parametrize("kind", ["act", "diffusion"])
def test_a_policy_learns_and_eval_scores_it(jobs, tmp_path, kind):
    overrides = {"train.steps": 150, "train.batch_size": 16, "optim.lr": 0.003, "optim.warmup_steps": 5}
    arguments = {"prediction_type": "sample", "down_dims": [32, 32]} if kind == "diffusion" else {}
    paths = datasets.joint_paths(joints=2)
    source = {"path": str(datasets.recorded_robot(tmp_path / "arm", paths[:, :-1], paths[:, 1:], robot="arm"))}
    job = jobs.job(kind, [source], overrides | {"task.scored_rows": None}, **arguments)
    run_engine(job, tmp_path / "run")
    (tmp_path / "run/config.yaml").write_text(dump_job(resolve(job).stored_config))
    evaluate(str(tmp_path / "run"), {}, weights=None, console=Console(io.StringIO()))
    results = json.loads((tmp_path / "run/eval.json").read_text())
    scores = results["metrics"]
    assert scores["val_stats_metric/arm_action_error"] < scores["val_stats_metric/arm_mean_action_error"] / 2
    assert scores["val/action_error"] == pytest.approx(lines(tmp_path / "run/metrics.jsonl")[-1]["val/action_error"])
    assert results["chunks"]["arm"]["predicted"]


def test_a_pretrained_folder_is_fine_tuned_and_then_not_needed(jobs, tmp_path):
    base = tmp_path / "base"
    run_export(jobs.run("act", "push"), base)
    stored = load_file(base / "model.safetensors")
    built = resolve(jobs.job(base, ["push"])).build_task().build_model()
    torch.testing.assert_close(dict(built.state_dict()), stored, atol=0, rtol=0)

    run_engine(jobs.job(base, ["wide"]), tmp_path / "run")
    assert "start from random weights: model.vae_encoder_robot_state" in (tmp_path / "run/messages.txt").read_text()
    shutil.rmtree(base)
    trained = raytrain_app.load(tmp_path / "run")
    name = "model.encoder.layers.0.linear1.weight"
    assert 0 < (trained.model.state_dict()[name] - stored[name]).abs().max() < 1e-4
    ((inputs, _),) = observations("wide", 1)
    assert trained.predict(embodiment="wide", **inputs).shape == (1, 4, 4)


@pytest.mark.parametrize(
    ("kind", "targets"),
    [("act", ["self_attn", "linear1", "encoder_latent_input_proj"]), ("smolvla", ["action_out_proj", "q_proj"])],
)
def test_lora_stores_only_the_adapters_and_exports_merged(jobs, tmp_path, kind, targets):
    run_export(jobs.run(kind, "push"), tmp_path / "base")
    overrides = {"finetune.lora": {"r": 2, "target_modules": targets}, "optim.lr": 0.01, "optim.warmup_steps": 0}
    run_engine(jobs.job(tmp_path / "base", ["push"], overrides), tmp_path / "run")
    assert all("lora_" in name for name in exported(tmp_path / "run"))

    run_export(tmp_path / "run", tmp_path / "out")
    ((inputs, batch),) = observations("push", 1)
    actions = {}
    for folder in ("base", "out"):
        _, act = open_in_lerobot(tmp_path / folder)
        torch.manual_seed(1)
        actions[folder] = act(batch)
    expected = raytrain_app.load(tmp_path / "run").predict(embodiment="push", **inputs, seed=1)[:, 0]
    np.testing.assert_allclose(actions["out"], expected, atol=1e-3)
    assert np.abs(actions["base"] - expected).max() > 0.1


def test_pretrained_batch_norm_keeps_its_statistics(jobs, tmp_path):
    resolved = resolve(jobs.job("diffusion", ["push"], use_group_norm=False))
    assert any("depends on the worker count" in note.text for note in resolved.notes)
    resolved.build_task().build_model().save_pretrained(tmp_path / "base")
    run_engine(jobs.job(tmp_path / "base", ["push"]), tmp_path / "run")
    trained = exported(tmp_path / "run")
    statistics = {
        key: value for key, value in load_file(tmp_path / "base/model.safetensors").items() if "running" in key
    }
    assert statistics
    assert all(torch.equal(trained[f"model/{key}"], value) for key, value in statistics.items())


def test_weights_that_are_missing_are_refused(jobs, tmp_path):
    run_export(jobs.run("act", "push"), tmp_path / "base")
    weights = load_file(tmp_path / "base/model.safetensors")
    del weights["model.decoder.norm.bias"]
    save_file(weights, tmp_path / "base/model.safetensors")
    with pytest.raises(JobError, match=r"do not fit the policy in model\.decoder\.norm\.bias"):
        resolve(jobs.job(tmp_path / "base", ["push"])).build_task().build_model()


@pytest.mark.parametrize(
    ("policy", "overrides", "message"),
    [
        ("pi0", {}, "pi0 is neither a folder, a Hub id nor one of: act"),
        ("act", {"task.policy_args.chunk": 3}, "act has no such key.*chunk_size"),
        ("act", {"task.policy_args.chunk_size": "long"}, "LeRobot refuses these arguments"),
        ("act", {"task.policy_args.device": "cuda"}, "scaling.gpu chooses the device"),
        ("act", {"task.model": "torch.nn:Linear"}, "in place of `model`"),
        ("act", {"train.compile": True}, "train.compile does not work"),
        ("diffusion", {"task.policy_args.horizon": 5}, "integer multiple"),
        ("smolvla", {}, "smolvla needs a camera"),
    ],
)
def test_a_wrong_job_is_refused(jobs, policy, overrides, message):
    with pytest.raises(JobError, match=message):
        resolve(jobs.job(policy, ["blind"], overrides))


def test_a_policy_that_cannot_read_is_doubted(jobs):
    notes = [note.text for note in resolve(jobs.job("act", ROBOTS)).notes]
    assert any("reads no instruction, and the data of wide has several" in text for text in notes)
