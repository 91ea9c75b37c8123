"""Strides, histories, relative actions, modes and instructions, from files to batches."""

import json

import numpy as np
import pytest

from raytrain_app.core.batch import Batch
from raytrain_app.data.plan import DataShard
from raytrain_app.data.robot import normalise
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import resolve
from tests.support import datasets
from tests.support.jobs import policy_job, run_engine

MODES = {"policy": 4, "forward_dynamics": 3, "inverse_dynamics": 2, "wam": 1}


def rows(job):
    resolved = resolve(job)
    return resolved.mixture.spec, Batch.join(list(resolved.training_batches(DataShard(), 0)))


def test_a_stride_spaces_history_actions_and_later_states_within_the_episode(tmp_path):
    root = datasets.lerobot(tmp_path / "bot", (11, 9, 3))
    spec, batch = rows(
        policy_job(
            root, data__sources__0__stride=3, task__history=2, task__modes={"wam": 1}, data__sources__0__relative=[1]
        )
    )
    robot, state = spec.robots["bot"], spec.robots["bot"].state.restore(batch.inputs["state"])
    actions, later = (
        robot.restore_actions(batch.inputs["action"], state),
        robot.restore_states(batch.inputs["next_states"], state),
    )
    assert (robot.relative, robot.hz) == ([1], 3.33)
    for row, (episode, frame) in enumerate(zip(batch.tags["episode"], batch.tags["frame"], strict=True)):
        raw = datasets.frames(episode, (11, 9)[episode])
        for kind, ours, true in (
            ("action", actions, raw["action"][frame::3][:4]),
            ("state", later, raw["observation.state"][frame + 3 :: 3][:4]),
        ):
            np.testing.assert_allclose(ours[row][batch.masks[kind][row]], np.ravel(true), atol=1e-3)
            assert batch.tokens[kind][row] == np.size(true)
        earlier = batch.inputs["history"][row, :, 0] * robot.change.scale[0]
        np.testing.assert_allclose(earlier, [-min(frame, 6), -min(frame, 3)], atol=1e-4)


def test_modes_are_mixed_by_weight_and_ask_for_their_own_tokens(tmp_path):
    job = policy_job(
        datasets.lerobot(tmp_path / "bot", (50, 50)), task__modes=MODES, train__steps=100, train__batch_size=200
    )
    spec, batch = rows(job)
    assert np.bincount(batch.tags["mode"]) / len(batch) == pytest.approx([0.4, 0.3, 0.2, 0.1], abs=0.01)
    early = batch.take(np.flatnonzero(batch.tags["frame"] < 40))
    found = {
        (spec.modes[mode], action, state, shown)
        for mode, action, state, shown in zip(
            early.tags["mode"],
            early.tokens["action"],
            early.tokens["state"],
            early.inputs["next_states"].any((1, 2)),
            strict=True,
        )
    }
    assert found == {
        ("policy", 8, 0, False),
        ("forward_dynamics", 0, 12, True),
        ("inverse_dynamics", 8, 0, True),
        ("wam", 8, 12, True),
    }
    share = Batch.join(list(resolve(job).training_batches(DataShard(1, 4), 0)))
    np.testing.assert_array_equal(share.tags["mode"], batch.tags["mode"][1::4])


def test_only_dimensions_that_follow_the_state_become_relative(tmp_path):
    random = np.random.default_rng(0)

    def mixed(columns):
        state = random.normal(size=(40, 3))
        return columns | {
            "observation.state": state.tolist(),
            "action": (state * [1, 0, 1] + random.normal(size=(40, 3)) * [0.1, 1, 0.1] + [0, 0, 50]).tolist(),
        }

    root = datasets.lerobot(tmp_path / "bot", (40,) * 3, change=mixed)
    assert [
        rows(policy_job(root, data__sources__0__relative=asked))[0].robots["bot"].relative
        for asked in ("auto", [], [2, 1])
    ] == [[0], [], [1, 2]]
    with pytest.raises(JobError, match="share 0 to 2"):
        rows(policy_job(root, data__sources__0__relative=[3]))


@pytest.mark.parametrize(("kind", "edges"), [("min_max", (0, 1)), ("quantile", (0.01, 0.99))])
def test_ranges_map_to_plus_and_minus_one_and_rare_values_survive(kind, edges):
    values = np.random.default_rng(0).gamma(2, size=(5000, 2)).astype(np.float32)
    values[:, 1] *= np.where(np.arange(5000) < 20, 1, 1e-3)
    normaliser = normalise.fit(values, kind).normaliser
    assert np.quantile(normaliser.normalise(values)[:, 0], edges) == pytest.approx([-1, 1], abs=1e-4)
    np.testing.assert_allclose(normaliser.restore(normaliser.normalise(values)), values, atol=1e-4)


def test_instructions_come_from_each_frame_or_else_from_its_episode(tmp_path):
    by_frame = datasets.lerobot(
        tmp_path / "a", change=lambda c: c | {"task_index": [7 * (f > 1) for f in c["frame_index"]]}
    )
    (by_frame / "meta/tasks.jsonl").write_text(
        '{"task_index": 7, "task": "lift"}\n{"task_index": 0, "task": "reach"}\n'
    )
    by_episode = datasets.lerobot(tmp_path / "b", (3, 3), robot="b")
    (by_episode / "meta/episodes.jsonl").write_text(
        "\n".join(json.dumps({"episode_index": n, "tasks": ["wave"]}) for n in (0, 1))
    )
    spec, batch = rows(policy_job(by_frame, by_episode))
    expected = np.where(batch.tags["source"], "wave", np.where(batch.tags["frame"] > 1, "lift", "reach"))
    assert [spec.texts[each] for each in batch.tags["text"]] == expected.tolist()
    assert (spec.robots["bot"].text, spec.robots["b"].text) == (None, "wave")


def test_one_robot_under_two_spellings_or_at_two_rates_is_pointed_out(tmp_path):
    roots = [
        datasets.lerobot(tmp_path / str(n), robot=name) for n, name in enumerate(["so100", "SO-100_follower", "so100"])
    ]
    warnings = "\n".join(resolve(policy_job(*roots, data__sources__2__stride=2)).mixture.warnings)
    assert "so100, SO-100_follower may be one robot" in warnings and "step at 5.0, 10.0 Hz" in warnings


def test_a_grippers_one_stroke_is_no_glitch(tmp_path):
    def grip(columns):
        place = 90.0 * (np.arange(1000) > 500)[:, None] + np.random.default_rng(0).normal(0, 1e-4, (1000, 1))
        return columns | {"observation.state": place.tolist(), "action": place.tolist()}

    robot = rows(policy_job(datasets.lerobot(tmp_path / "bot", (1000,) * 3, change=grip)))[0].robots["bot"]
    stroke, state = np.full((1, 1, 1), 90, np.float32), np.zeros((1, 1), np.float32)
    assert robot.relative == [0]
    assert robot.restore_actions(robot.normalise_actions(stroke, state), state) == pytest.approx(90, 1e-3)


def test_fine_tuning_frees_a_constant_joint_and_takes_the_new_rate(tmp_path):
    parked = datasets.lerobot(tmp_path / "old", change=lambda c: c | {"action": [[row[0], 5] for row in c["action"]]})
    run_engine(policy_job(parked, train__steps=1), tmp_path / "run")
    job = policy_job(
        datasets.lerobot(tmp_path / "new"), run__init_from=str(tmp_path / "run"), data__sources__0__stride=2
    )
    old, new = (rows(each)[0].robots["bot"] for each in (policy_job(parked), job))
    assert (old.action.constant, new.action.constant, old.hz, new.hz) == ([1], [], 10, 5)
    assert new.action.scale == pytest.approx([old.action.scale[0]] * 2)
