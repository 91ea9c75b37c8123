"""Angles that wrap give the samples of their unwrapped copies, and nothing else is taken for one."""

import numpy as np
import pytest

from raytrain_app.errors import JobError
from raytrain_app.job.resolver import resolve
from tests.data.robot.support import ACTIONS, PATHS, STATES, describe, frames_of, held, join, stored
from tests.data.support import training_samples
from tests.support import datasets
from tests.support.jobs import policy_job

pytestmark = pytest.mark.slow

SWAY = 0.2 * PATHS[..., 3]
# Each episode stays on one side of the end of the range.
SIDES = np.where(np.arange(len(PATHS)) % 2, 1, -1)[:, None] * (0.02 + 0.05 * np.abs(PATHS[..., 3]))
NOISE = np.random.default_rng(0).normal(0, 0.005, SWAY.shape)
IS_OPEN = PATHS[..., 3] > 0


def with_roll(state_roll, action_roll):
    return join(STATES[..., :2], state_roll[:, :-1]), join(ACTIONS[..., :2], action_roll[:, 1:])


@pytest.mark.parametrize(
    ("start", "period", "motion", "wrapped"),
    [
        (-np.pi, 2 * np.pi, SWAY, "state action"),
        (0, 2 * np.pi, SWAY, "state"),
        (-180, 360, SWAY, "action"),
        (0, 360, SWAY, "state action"),
        (-np.pi, 2 * np.pi, SIDES, "state action"),
    ],
)
@pytest.mark.parametrize("relative", ["auto", []])
def test_a_wrapped_roll_is_learnt_like_a_plain_one(tmp_path, start, period, motion, wrapped, relative):
    roll = start + motion * period / (2 * np.pi)
    rolls = [stored(roll, start, period) if vector in wrapped else roll for vector in ("state", "action")]
    states, actions = with_roll(*rolls)
    keys = {"task__history": 2, "task__modes": {"wam": 1}, "data__sources__0__relative": relative}
    plain = resolve(policy_job(datasets.recorded_robot(tmp_path / "plain", *with_roll(roll, roll)), **keys))
    resolved = resolve(policy_job(datasets.recorded_robot(tmp_path / "bot", states, actions), **keys))
    assert plain.warnings == []
    assert "an angle wraps" in resolved.warnings[0]
    for name, expected in training_samples(plain).inputs.items():
        np.testing.assert_allclose(training_samples(resolved).inputs[name], expected, atol=2e-3, err_msg=name)

    robot = resolved.mixture.spec.robots["bot"]
    state = frames_of(states)
    chunk = frames_of(actions)[:, None]
    np.testing.assert_allclose(robot.restore_actions(robot.normalise_actions(chunk, state), state), chunk, atol=1e-3)
    errors = robot.action_errors(held(robot, states), chunk[:, 0])
    np.testing.assert_allclose(errors[:, 2], np.abs(np.diff(roll)).ravel(), atol=1e-3)


@pytest.mark.parametrize("gain", [1, np.degrees(1)])
def test_a_joint_that_spins_is_followed_through_whole_turns(tmp_path, gain):
    yaw = 3 * PATHS[:, :1, 3] + 0.3 * np.arange(PATHS.shape[1])
    states, actions = with_roll(stored(yaw), gain * stored(yaw, start=0))
    robot, _ = describe(tmp_path, states, actions, task__horizon=16, data__sources__0__relative=[2])
    targets = robot.action_targets(actions[:, :16].astype(np.float32), states[:, 0].astype(np.float32))
    np.testing.assert_allclose(targets[..., 2] / gain, np.tile(0.3 * np.arange(1, 17), (len(yaw), 1)), atol=1e-3)


@pytest.mark.parametrize(
    "values",
    [
        np.where(IS_OPEN, 3.0, -3.0),
        np.where(IS_OPEN, 3.0, -3.0) + NOISE,
        np.where(NOISE > 0.009, 2 * PATHS[..., 0], np.where(IS_OPEN, 3.0, -3.0)),
        np.where(IS_OPEN, 360.0, 0.0),
        np.where(IS_OPEN, 255.0, 0.0) + np.abs(NOISE),
        np.clip(4 * PATHS[..., 3], -np.pi, np.pi),
        np.clip(400 * PATHS[..., 3], 0, 360),
        np.random.default_rng(0).uniform(-np.pi, np.pi, SWAY.shape),
        np.broadcast_to(np.arange(SWAY.shape[1]) % 7, SWAY.shape),
    ],
    ids=[
        "switch",
        "noisy switch",
        "trigger",
        "0 or 360",
        "0 or 255",
        "wide joint",
        "wide in degrees",
        "noise",
        "counter",
    ],
)
def test_what_only_looks_like_an_angle_is_left_alone(tmp_path, values):
    robot, warnings = describe(tmp_path, *with_roll(values, values))
    assert robot.state_angles == robot.action_angles == []
    assert warnings == ""


def test_a_switch_between_pi_and_minus_pi_goes_by_its_name(tmp_path):
    values = np.where(IS_OPEN, np.pi, -np.pi)
    vectors = with_roll(values, values)
    robot, _ = describe(tmp_path / "a", *vectors, ["x", "y", "roll"], ["x", "y", "gripper"])
    assert [angle.dimension for angle in robot.state_angles] == [2]
    assert robot.action_angles == []
    assert "list it in `angles`" in describe(tmp_path / "b", *vectors)[1]


def test_euler_angles_of_a_level_tool_are_no_rotation_vector(tmp_path):
    euler = join(stored(np.pi + SWAY), 0.01 * PATHS[..., :2])
    robot, _ = describe(tmp_path, euler[:, :-1], euler[:, 1:])
    assert [angle.dimension for angle in robot.action_angles] == [0]


@pytest.mark.parametrize(("start", "period"), [(-1, 2), (0, 4096), (-100, 200)])
def test_a_wrap_in_other_units_is_named_and_cannot_be_listed(tmp_path, start, period):
    vectors = with_roll(*[stored(start + period * SWAY / (2 * np.pi), start, period)] * 2)
    robot, warnings = describe(tmp_path, *vectors)
    assert not robot.action_angles
    assert "action dimension 2 wraps from one end" in warnings
    with pytest.raises(JobError, match="not in radians or degrees"):
        describe(tmp_path / "listed", *vectors, data__sources__0__angles={"action": [2]})


@pytest.mark.parametrize("episodes", [2, 3, 6, 10])
def test_noise_neither_wraps_nor_flips(tmp_path, episodes):
    states, actions = np.random.default_rng(episodes).normal(size=(2, episodes, 20, 60))
    _, warnings = describe(tmp_path, states, actions)
    assert not warnings


def test_the_angles_key_settles_it(tmp_path):
    vectors = with_roll(stored(np.pi + SWAY), stored(np.pi + SWAY))
    robot, warnings = describe(tmp_path / "a", *vectors, data__sources__0__angles={"action": [2]})
    assert robot.state_angles == []
    assert [angle.dimension for angle in robot.action_angles] == [2]
    assert warnings == ""
    with pytest.raises(JobError, match="`angles` has dimension 3"):
        describe(tmp_path / "b", *vectors, data__sources__0__angles={"state": [3]})
    with pytest.raises(JobError, match="should be auto, or dimensions as in"):
        describe(tmp_path / "c", *vectors, data__sources__0__angles=[2])


@pytest.mark.parametrize("motion", [SWAY, SIDES])
def test_rotations_that_change_sign_are_named(tmp_path, motion):
    axis = join(np.ones_like(motion), 0.1 * PATHS[..., :2])
    axis /= np.linalg.norm(axis, axis=-1, keepdims=True)
    half_angle = (np.pi + motion[..., None]) / 2
    quaternion = join(axis * np.sin(half_angle), np.cos(half_angle))
    assert describe(tmp_path / "a", quaternion[:, :-1], ACTIONS)[1] == ""

    with_positive_w = quaternion * np.sign(quaternion[..., 3:])
    rotation_vector = axis * stored(2 * half_angle)
    robot, warnings = describe(tmp_path / "b", join(STATES, with_positive_w[:, :-1]), rotation_vector[:, 1:])
    assert "state dimensions 4-7 hold a quaternion that changes sign" in warnings
    assert "action dimensions 0-2 hold a rotation vector that changes sign" in warnings
    assert robot.action_angles == []
