"""Whole runs on a robot whose state is in another order than its action, and whose roll wraps."""

import json

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import raytrain_app
from raytrain_app.cli import main
from raytrain_app.core.robot import Robot
from raytrain_app.job.resolver import resolve
from tests.data.robot.support import PATHS, SWAP, join, stored
from tests.released.support import train_without_ray
from tests.support import datasets
from tests.support.faulty_robots import edit_list
from tests.support.jobs import exported, lines, policy_job, run_engine
from tests.tasks.policy.robots import train_policy

pytestmark = pytest.mark.slow

PLAIN = join(PATHS[..., :3], np.pi + 0.2 * PATHS[..., 3])
WRAPPED = join(PLAIN[..., :3], stored(PLAIN[..., 3]))
HORIZON = 4
HELD_OUT = PLAIN[[9, 19]]


def write_awkward(root, paths=WRAPPED):
    return datasets.recorded_robot(root, paths[:, :-1, SWAP], paths[:, 1:])


def expected_hold_error():
    errors = [np.abs(HELD_OUT[:, ahead:] - HELD_OUT[:, :-ahead]).ravel() for ahead in range(1, HORIZON + 1)]
    return np.concatenate(errors).mean()


def test_it_scores_like_its_plain_copy_and_predicts_in_its_own_range(tmp_path):
    plain = datasets.recorded_robot(tmp_path / "plain", PLAIN[:, :-1], PLAIN[:, 1:], robot="plain")
    policy = train_policy(tmp_path, write_awkward(tmp_path / "bot"), plain, train__steps=60)
    metrics = lines(tmp_path / "run/metrics.jsonl")[-1]
    assert metrics["val_stats_metric/bot_hold_error"] == pytest.approx(expected_hold_error(), rel=1e-4)
    for name in ("mean_action_error", "action_error"):
        expected = metrics[f"val_stats_metric/plain_{name}"]
        assert metrics[f"val_stats_metric/bot_{name}"] == pytest.approx(expected, rel=0.15)

    rolls = policy.predict(embodiment="bot", state=WRAPPED[:, 0, SWAP], seed=0)[..., 3]
    assert np.abs(rolls).max() <= np.float32(np.pi)
    assert np.abs(stored(rolls - WRAPPED[:, 1 : HORIZON + 1, 3])).mean() < 0.05


def test_a_nan_costs_only_its_samples_whatever_the_workers_and_the_memory(tmp_path):
    paths = WRAPPED.copy()
    paths[:10, 20, 3] = np.nan
    root = write_awkward(tmp_path / "bot", paths)
    assert resolve(policy_job(root)).mixture.spec.robots["bot"].relative == [0, 1, 2, 3]
    keys = {"optim__name": "sgd", "train__batch_size": 32}
    run_engine(policy_job(root, **keys), tmp_path / "one")
    run_engine(policy_job(root, guard__faults=[{"kind": "oom", "step": 2}], **keys), tmp_path / "two", world_size=2)
    assert lines(tmp_path / "one/metrics.jsonl")[-1]["guard/samples_dropped"] > 0
    torch.testing.assert_close(exported(tmp_path / "two"), exported(tmp_path / "one"))


def test_eval_repeats_the_doubts_about_its_rows(tmp_path):
    root = write_awkward(tmp_path / "bot")
    edit_list(root, data__chunk_index=[7] * len(PATHS))
    job = policy_job(root, run__name="run").model_dump(mode="json")
    folder = train_without_ray(job, {"train.steps": 1})
    output = CliRunner().invoke(main, ["eval", str(folder)], catch_exceptions=False).output
    assert "names no file or the wrong one" in " ".join(output.split())


def as_version_1(file):
    """Removes what the release did not store, and pairs the action with the state by position as it did."""
    content = json.loads(file.read_text())
    robot = content["data"]["robots"]["bot"]
    robot = {key: value for key, value in robot.items() if Robot.model_fields[key].is_required()}
    content["data"]["robots"]["bot"] = robot | {"held": [0, 1, 2, 3], "relative": []}
    content.get("identity", {}).pop("data.sources.0.angles", None)
    file.write_text(json.dumps(content | {"format_version": 1}))


@pytest.mark.parametrize("is_released", [True, False])
def test_a_resumed_run_keeps_what_it_learnt_and_gets_the_right_baseline(tmp_path, is_released):
    job = policy_job(write_awkward(tmp_path / "bot"), run__name="run").model_dump(mode="json")
    folder = train_without_ray(job, {"train.steps": 2})
    if is_released:
        for name in ("run.json", "best/meta.json"):
            as_version_1(folder / name)
        output = CliRunner().invoke(main, ["eval", str(folder)], catch_exceptions=False).output
        assert "the hold baseline pairs" in " ".join(output.split())
        scores = json.loads((folder / "eval.json").read_text())["metrics"]
        assert scores["val/hold_error"] == pytest.approx(expected_hold_error(), rel=1e-4)
    before = raytrain_app.load(folder / "best").task.data.robots["bot"]

    warnings = []
    train_without_ray(job, {"train.steps": 4}, on_warning=warnings.append)
    assert ("Changed since this run began: bot: the hold baseline" in "\n".join(warnings)) == is_released
    assert ("take it for a plain number" in "\n".join(warnings)) == is_released
    assert lines(folder / "metrics.jsonl")[-1]["val/hold_error"] == pytest.approx(expected_hold_error(), rel=1e-4)
    after = raytrain_app.load(folder / "final").task.data.robots["bot"]
    state = WRAPPED[:, 0, SWAP].astype(np.float32)
    chunk = WRAPPED[:, 1:5].astype(np.float32)
    np.testing.assert_array_equal(after.normalise_state(state), before.normalise_state(state))
    np.testing.assert_array_equal(after.normalise_actions(chunk, state), before.normalise_actions(chunk, state))
