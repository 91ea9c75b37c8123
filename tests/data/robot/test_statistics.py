"""What is learnt of a robot from its frames: its relative dimensions, its normalisation and its rate."""

import numpy as np
import pytest

from raytrain_app.errors import JobError
from raytrain_app.job.resolver import resolve
from tests.support import datasets
from tests.support.jobs import policy_job, run_engine


def resolve_robot(root, **overrides):
    return resolve(policy_job(root, **overrides)).mixture.spec.robots["bot"]


def test_one_robot_name_with_two_widths(tmp_path):
    narrow = datasets.lerobot(tmp_path / "a")
    wide = datasets.lerobot(tmp_path / "b", state=4)
    with pytest.raises(JobError, match=r"3 in a, 4 in b\. Give each its own `embodiment`"):
        resolve(policy_job(narrow, wide))


def test_only_dimensions_that_follow_the_state_become_relative(tmp_path):
    rng = np.random.default_rng(0)

    def randomise(columns):
        """The first action dimension follows the state, the second is noise, and the third is far from the state."""
        state = rng.normal(size=(40, 3))
        noise = rng.normal(size=(40, 3)) * [0.1, 1, 0.1]
        action = state * [1, 0, 1] + noise + [0, 0, 50]
        return columns | {"observation.state": state.tolist(), "action": action.tolist()}

    root = datasets.lerobot(tmp_path / "bot", lengths=(40, 40, 40), change=randomise)
    assert resolve_robot(root, data__sources__0__relative="auto").relative == [0]
    assert resolve_robot(root, data__sources__0__relative=[]).relative == []
    assert resolve_robot(root, data__sources__0__relative=[2, 1]).relative == [1, 2]
    with pytest.raises(JobError, match="share 0 to 2"):
        resolve_robot(root, data__sources__0__relative=[3])


def test_one_robot_under_two_spellings_or_at_two_rates_is_pointed_out(tmp_path):
    names = ["so100", "SO-100_follower", "so100"]
    roots = [datasets.lerobot(tmp_path / str(number), robot=name) for number, name in enumerate(names)]
    warnings = "\n".join(resolve(policy_job(*roots, data__sources__2__stride=2)).warnings)
    assert "so100, SO-100_follower may be one robot" in warnings
    assert "step at 5.0, 10.0 Hz" in warnings


def test_a_grippers_one_stroke_is_no_glitch(tmp_path):
    def close_gripper_once(columns):
        position = np.random.default_rng(0).normal(0, 1e-4, (1000, 1))
        position[501:] += 90
        return columns | {"observation.state": position.tolist(), "action": position.tolist()}

    robot = resolve_robot(datasets.lerobot(tmp_path / "bot", lengths=(1000, 1000, 1000), change=close_gripper_once))
    state = np.zeros((1, 1), np.float32)
    stroke = np.full((1, 1, 1), 90, np.float32)
    assert robot.relative == [0]
    assert robot.restore_actions(robot.normalise_actions(stroke, state), state) == pytest.approx(90, rel=1e-3)


def test_fine_tuning_frees_a_constant_joint_and_takes_the_new_rate(tmp_path):
    def park_second_joint(columns):
        return columns | {"action": [[first_joint, 5] for first_joint, _ in columns["action"]]}

    old_root = datasets.lerobot(tmp_path / "old", change=park_second_joint)
    new_root = datasets.lerobot(tmp_path / "new")
    run_engine(policy_job(old_root, train__steps=1), tmp_path / "run")
    old_robot = resolve_robot(old_root)
    new_robot = resolve_robot(new_root, run__init_from=str(tmp_path / "run"), data__sources__0__stride=2)
    assert old_robot.action.constant == [1]
    assert new_robot.action.constant == []
    assert old_robot.hz == 10
    assert new_robot.hz == 5
    assert new_robot.action.scale == pytest.approx([old_robot.action.scale[0]] * 2)
