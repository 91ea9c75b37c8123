"""Each action dimension is held by, and learnt relative to, the part of the state that means the same."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from raytrain_app.data.robot.names import match_names, read_names
from raytrain_app.job.resolver import resolve
from raytrain_app.utils.storage import Location
from tests.data.robot.support import ACTIONS, JOINTS, STATES, SWAP, SWAPPED_JOINTS, describe, frames_of, held, join
from tests.data.support import training_samples
from tests.support import datasets
from tests.support.jobs import policy_job

MOTORS = [f"motor_{number}" for number in range(4)]
OTHERS = datasets.joint_paths(seed=1)[:, :-1]


@pytest.mark.parametrize(
    ("states", "state_names", "action_names"),
    [
        (STATES[..., SWAP], SWAPPED_JOINTS, JOINTS),
        (STATES[..., SWAP], None, None),
        (STATES[..., SWAP], MOTORS, MOTORS),
        (STATES[..., SWAP], ["joint"] * 4, JOINTS[:3]),
        (join(OTHERS[..., :3], STATES[..., ::-1]), None, None),
    ],
    ids=["names", "no names", "generic names", "useless names", "wider state"],
)
def test_the_order_of_the_state_changes_neither_baseline_nor_targets(tmp_path, states, state_names, action_names):
    plain = resolve(policy_job(datasets.recorded_robot(tmp_path / "plain", STATES, ACTIONS)))
    root = datasets.recorded_robot(tmp_path / "other", states, ACTIONS, state_names, action_names)
    resolved = resolve(policy_job(root))
    assert resolved.warnings == []
    np.testing.assert_array_equal(held(resolved.mixture.spec.robots["bot"], states), frames_of(STATES))
    np.testing.assert_array_equal(training_samples(resolved).inputs["action"], training_samples(plain).inputs["action"])


def test_two_commands_of_one_measured_joint_are_both_held_by_it(tmp_path):
    robot, _ = describe(tmp_path, STATES, join(ACTIONS, ACTIONS[..., 0]))
    np.testing.assert_array_equal(held(robot, STATES), frames_of(join(STATES, STATES[..., 0])))
    assert robot.relative == [0, 1, 2, 3]


def test_values_overrule_names_that_lie(tmp_path):
    robot, warnings = describe(tmp_path, STATES[..., SWAP], ACTIONS, JOINTS, JOINTS)
    np.testing.assert_array_equal(held(robot, STATES[..., SWAP]), frames_of(STATES))
    assert "against their names" in warnings


def test_joints_that_move_nearly_alike_are_told_apart(tmp_path):
    states = join(STATES[..., 0], STATES[..., 0] + 0.15 * OTHERS[..., 0])
    robot, _ = describe(tmp_path, states[..., ::-1], states + 0.001)
    np.testing.assert_array_equal(held(robot, states[..., ::-1]), frames_of(states))


def test_a_copy_of_the_command_in_the_state_does_not_displace_the_position(tmp_path):
    states = join(STATES, ACTIONS)
    robot, _ = describe(tmp_path, states, ACTIONS)
    np.testing.assert_array_equal(held(robot, states), frames_of(STATES))


@pytest.mark.parametrize(("gain", "offset"), [(np.degrees(1), 0), (-1, 0), (1, 5), (-651.9, 2048)])
@pytest.mark.parametrize("order", [[0, 1, 2, 3], SWAP])
def test_holding_converts_the_states_units(tmp_path, gain, offset, order):
    robot, _ = describe(tmp_path, STATES[..., order], gain * ACTIONS + offset)
    expected = frames_of(gain * STATES + offset)
    np.testing.assert_allclose(held(robot, STATES[..., order]), expected, atol=0.02 * abs(gain))
    assert robot.relative == []


def test_a_switched_gripper_a_constant_and_a_joint_that_is_not_measured(tmp_path):
    is_open = (OTHERS[..., 0] > 0).astype(float)
    millimetres = 3 + 77 * is_open + OTHERS[..., 1]
    states = join(STATES[..., 0], millimetres, STATES[..., 1])
    actions = join(ACTIONS[..., 0], is_open, np.full_like(is_open, 1.5), ACTIONS[..., 3])
    robot, _ = describe(tmp_path, states, actions)
    expected = join(STATES[..., 0], is_open, np.full_like(is_open, 1.5), np.full_like(is_open, robot.mean_action[3]))
    np.testing.assert_array_equal(held(robot, states), frames_of(expected))


@pytest.mark.parametrize(
    ("actions", "names"), [(10 * (ACTIONS - STATES), None), (OTHERS, [f"{joint}.vel" for joint in JOINTS])]
)
def test_zero_holds_a_velocity(tmp_path, actions, names):
    robot, _ = describe(tmp_path, STATES, actions, JOINTS, names)
    assert not held(robot, STATES).any()
    assert robot.relative == []


def test_a_listed_relative_dimension_uses_its_counterpart_or_is_warned_of(tmp_path):
    actions = join(np.degrees(ACTIONS[..., 3]), OTHERS[..., 0])
    robot, warnings = describe(tmp_path, STATES, actions, data__sources__0__relative=[0, 1])
    targets = robot.action_targets(frames_of(actions)[:, None], frames_of(STATES))
    np.testing.assert_allclose(targets[:, 0, 0], np.degrees(frames_of(ACTIONS - STATES)[:, 3]), atol=1e-3)
    assert "`relative` lists action dimension 1, for which the state shows no counterpart" in warnings


def names_of(folder, features, columns=("action",), width=2):
    metadata = SimpleNamespace(info={"features": features}, root=Location.of(folder))
    return read_names(metadata, {"action": columns}, {"action": width}).get("action")


@pytest.mark.parametrize(
    "names", [["a", "b"], [["a", "b"]], [["a"], ["b"]], {"motors": ["a", "b"]}, {"b": 1, "a": 0}, {"1": "b", "0": "a"}]
)
def test_every_form_of_names_is_read(tmp_path, names):
    assert names_of(tmp_path, {"action": {"names": names}}) == ["a", "b"]


@pytest.mark.parametrize("feature", [None, {"names": None}, {"names": ["a"]}, {"names": 7}, {"names": [None, {}]}])
def test_unusable_names_count_as_none(tmp_path, feature):
    assert names_of(tmp_path, {"action": feature}) is None


def test_columns_and_modality_slices_name_their_dimensions(tmp_path):
    features = {f"{vector}.{side}": {"shape": [2]} for vector in ("action", "state") for side in ("left", "right")}
    action = names_of(tmp_path, features, columns=["action.left", "action.right"], width=4)
    state = names_of(tmp_path, features, columns=["state.right", "state.left"], width=4)
    assert match_names(action, state) == dict(enumerate(SWAP))

    (tmp_path / "meta").mkdir()
    slices = {"hand": {"start": 3, "end": 4}, "arm": {"start": 0, "end": 3}}
    (tmp_path / "meta/modality.json").write_text(json.dumps({"action": slices}))
    assert names_of(tmp_path, {"action": {"names": MOTORS}}, width=4) == ["arm/0", "arm/1", "arm/2", "hand/0"]


def test_names_match_without_their_prefixes_but_a_velocity_is_no_position():
    state = ["observation.wrist.vel", "observation.wrist.pos", "kLeftElbow", "twin", "twin"]
    assert match_names(["action.wrist", "left_elbow.pos", "twin"], state) == {0: 1, 1: 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "relative", "rates"),
    [
        ("g1_inspire", range(26), []),
        ("dobot_cr5", [], range(6)),
        ("gr1_arms", [*range(7), *range(22, 29)], []),
        ("koch_screwdriver", [0, 1, 2, 3, 5], []),
        ("rebot_devarm", range(7), []),
    ],
)
def test_real_robots_keep_their_order_and_have_no_angles(robots, tmp_path, name, relative, rates):
    resolved = resolve(policy_job(robots / name, run__storage=str(tmp_path), task__history=0))
    (robot,) = resolved.mixture.spec.robots.values()
    assert robot.relative == list(relative)
    assert robot.rates == list(rates)
    assert all(pair.state == pair.action for pair in robot.held_by)
    assert all(warning.endswith("are constant.") for warning in resolved.warnings)
