"""The sources of one embodiment, and the run that its weights come from, must mean the same by each dimension."""

import numpy as np
import pytest

from raytrain_app.job.resolver import resolve
from tests.data.robot.support import ACTIONS, JOINTS, STATES, SWAP, SWAPPED_JOINTS, stored
from tests.data.support import training_samples, validation_samples
from tests.support import datasets
from tests.support.jobs import policy_job, run_engine

# With these offsets, each joint has a range of its own.
HOME = np.array([0, 4, 8, 12])


def write(root, order=(0, 1, 2, 3), names=None):
    return datasets.recorded_robot(root, STATES[..., order], ACTIONS[..., order], names, names)


@pytest.mark.parametrize(("split", "samples"), [("train", training_samples), ("validation", validation_samples)])
def test_names_put_a_source_in_the_embodiments_order(tmp_path, split, samples):
    first = write(tmp_path / "first", names=JOINTS)
    keys = {"data__sources__1__split": split, "task__history": 2, "task__modes": {"wam": 1}}
    same = write(tmp_path / "same", names=JOINTS)
    swapped = write(tmp_path / "swapped", SWAP, [f"{name}.pos" for name in SWAPPED_JOINTS])
    expected = resolve(policy_job(first, same, data__sources__1__relative=[2], **keys))
    resolved = resolve(policy_job(first, swapped, data__sources__1__relative=[0], **keys))
    assert expected.mixture.notes == []
    assert all("They are read in the order of bot" in note.text for note in resolved.mixture.notes)
    assert len(resolved.mixture.notes) == 2
    np.testing.assert_equal(samples(resolved).inputs, samples(expected).inputs)


@pytest.mark.parametrize(
    ("state_of", "action_of", "names", "message"),
    [
        (np.degrees, np.degrees, None, "suggests other units"),
        (lambda values: values * [1, 1, 1, 100], None, None, "state dimension 3 suggests other units"),
        (lambda values: values[..., SWAP], lambda values: values[..., SWAP], None, "suggest another order"),
        (np.negative, None, None, "in another order or other units"),
        (lambda values: values + np.array([np.pi, 0, 0, 0]), None, None, "action dimension 0 in another order or"),
        (None, None, ["x", "y", "z", "roll"], "are pooled by position with left_a"),
    ],
)
def test_other_disagreements_are_warned_of(tmp_path, state_of, action_of, names, message):
    states = STATES + HOME
    actions = ACTIONS + HOME
    first = datasets.recorded_robot(tmp_path / "first", states, actions, JOINTS)
    second = datasets.recorded_robot(
        tmp_path / "second", (state_of or np.array)(states), (action_of or np.array)(actions), names
    )
    warning = resolve(policy_job(first, second)).warnings[0]
    assert warning.startswith("second: ")
    assert message in warning
    assert "`embodiment`" in warning


def test_a_state_in_another_order_shows_although_all_joints_have_one_range(tmp_path):
    second = datasets.recorded_robot(tmp_path / "second", STATES[..., SWAP], ACTIONS)
    warning = resolve(policy_job(write(tmp_path / "first"), second)).warnings[0]
    assert "second: the state holds action dimensions 0-3 in another order" in warning


def test_a_validation_source_with_another_calibration_is_warned_of(tmp_path):
    second = datasets.recorded_robot(tmp_path / "second", STATES + 2 * HOME, ACTIONS + 2 * HOME)
    (warning,) = resolve(policy_job(write(tmp_path / "first"), second, data__sources__1__split="validation")).warnings
    assert "far outside the training range" in warning


def test_other_episodes_and_another_range_of_angles_are_no_disagreement(tmp_path):
    other = datasets.joint_paths(episodes=2, seed=5)
    first = datasets.recorded_robot(tmp_path / "first", stored(STATES + np.pi), stored(ACTIONS + np.pi))
    second = datasets.recorded_robot(tmp_path / "second", other[:, :-1] + np.pi, other[:, 1:] + np.pi)
    (warning,) = resolve(policy_job(first, second)).warnings
    assert "an angle wraps" in warning


@pytest.mark.slow
def test_fine_tuning_reads_new_data_in_the_order_of_the_weights(tmp_path):
    first = write(tmp_path / "first", names=JOINTS)
    run_engine(policy_job(first, train__steps=1), tmp_path / "run")
    init_from = {"run__init_from": str(tmp_path / "run")}
    resolved = resolve(policy_job(write(tmp_path / "swapped", SWAP, SWAPPED_JOINTS), **init_from))
    np.testing.assert_equal(training_samples(resolved).inputs, training_samples(resolve(policy_job(first))).inputs)

    in_radians = datasets.recorded_robot(tmp_path / "small", np.radians(STATES), np.radians(ACTIONS))
    assert "other units than in the run that" in resolve(policy_job(in_radians, **init_from)).warnings[0]
