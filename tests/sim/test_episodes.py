"""Scores a loaded policy in environments of each usual form, and in ones that go wrong."""

import numpy as np
import pytest
from scipy.stats import binomtest

from raytrain_app.core.sim import wilson_interval
from raytrain_app.errors import JobError
from raytrain_app.sim.episodes import score
from raytrain_app.sim.observations import RobotInputs, read_images, read_state, read_success
from raytrain_app.sim.results import episode_warnings, metric_row
from tests.support import envs
from tests.tasks.policy.robots import train_policy

# At this tolerance, the briefly trained policy succeeds in only some episodes.
NARROW = 0.02


@pytest.fixture(scope="module")
def policy(tmp_path_factory, demonstrations):
    return train_policy(tmp_path_factory.mktemp("policy"), demonstrations, train__steps=40)


def successes(result):
    return [episode.success for episode in result.episodes]


@pytest.mark.slow
def test_each_episode_ends_as_in_a_plain_loop_over_predict(policy):
    result = score(policy, envs.USE, args={"tolerance": NARROW, "sign": "success"}, episodes=20, seed=50, replan=3)
    expected = envs.successes_by_hand(policy, range(50, 70), replan=3, tolerance=NARROW)
    assert 0 < sum(expected) < 20
    assert successes(result) == expected
    assert result.success == np.mean(expected)


@pytest.mark.slow
def test_an_episode_that_raises_hangs_crashes_or_gives_nan_is_named_and_costs_no_other(policy):
    faults = {1: "raise", 3: "hang", 4: "crash", 6: "nan"}
    result = score(policy, envs.USE, args={"faults": faults}, episodes=8, seed=0, timeout_s=1)
    expected = envs.successes_by_hand(policy, range(8))
    assert successes(result) == [is_success and seed not in faults for seed, is_success in enumerate(expected)]
    causes = {1: "RuntimeError: the cable is tangled", 3: "hung in `step`", 4: "signal 9", 6: "NaN"}
    assert [episode.seed for episode in result.failed] == list(causes)
    assert all(causes[episode.seed] in episode.error for episode in result.failed)
    assert metric_row({"a": result}).items() >= {"sim/episodes": 8, "sim/failed_episodes": 4}.items()
    (warning,) = episode_warnings({"a": result}, step=5)
    assert warning.startswith("4 of 8 episodes of a at step 5 failed, and count as no success (seeds 1, 3, 4, 6).")


@pytest.mark.slow
def test_a_process_that_is_killed_once_changes_no_action_of_a_batch(policy, tmp_path):
    settings = {"episodes": 4, "seed": 0, "batch_size": 4}
    clean = score(policy, envs.USE, **settings)
    killed = score(policy, envs.USE, args={"faults": {2: "crash"}, "once": str(tmp_path / "killed")}, **settings)
    assert [episode.actions for episode in killed.episodes] == [episode.actions for episode in clean.episodes]
    assert not killed.failed
    assert "needed another try" in episode_warnings({"a": killed}, step=1)[0]


@pytest.mark.slow
def test_a_fault_in_a_batch_fails_its_own_episode_alone(policy):
    result = score(policy, envs.USE, args={"faults": {1: "raise"}}, episodes=6, seed=0, batch_size=3)
    assert [episode.seed for episode in result.failed] == [1]
    assert successes(result)[0:3:2] == envs.successes_by_hand(policy, [0, 2])
    assert not any(episode.retried_after for episode in result.episodes)


@pytest.mark.slow
def test_an_environment_without_a_sign_of_success_has_no_score_and_not_zero(policy):
    result = score(policy, envs.USE, args={"sign": "reward"}, episodes=1)
    assert result.success is None
    assert metric_row({"a": result}) == {"sim/episodes": 1, "sim/failed_episodes": 1}


@pytest.mark.parametrize(("count", "episodes"), [(0, 20), (1, 1), (7, 20), (20, 20), (491, 500)])
def test_the_interval_is_wilsons(count, episodes):
    expected = binomtest(count, episodes).proportion_ci(method="wilson")
    assert wilson_interval(count, episodes) == pytest.approx(expected)


def robot(columns=("observation.state",), cameras=()):
    return RobotInputs("bot", state_columns=columns, state_width=3, action_width=1, cameras=cameras)


def image(value):
    return np.full((5, 6, 3), value, np.uint8)


@pytest.mark.parametrize(
    ("observation", "columns"),
    [
        (np.array([1.0, 2, 3]), ["observation.state"]),
        ([1, 2, 3], ["joints", "gripper"]),
        ({"pixels": image(0), "other": [7, 8, 9], "agent_pos": [1, 2, 3]}, ["observation.state"]),
        ({"observation/state": [1, 2, 3], "prompt": "push", "goal": [0]}, ["observation.state"]),
        ({"qpos": [1, 2, 3], "pixels": image(0)}, ["observation.state"]),
        ({"environment_state": [2, 3], "agent_pos": [1]}, ["observation.state", "observation.environment_state"]),
        ({"arm": {"joints": [1, 2]}, "gripper": 3.0}, ["observation.arm.joints", "gripper"]),
    ],
)
def test_the_state_is_found_in_the_order_of_the_robots_columns(observation, columns):
    assert read_state(observation, robot(columns)).tolist() == [1, 2, 3]


def test_cameras_are_matched_by_name_or_else_are_the_only_image_or_the_rendered_frame():
    def frames(observation, *cameras):
        found = read_images(observation, robot(cameras=cameras), render=lambda: image(9))
        assert all(frame.shape == (5, 6, 3) for frame in found.values())
        return [found[camera].max() for camera in cameras]

    both = {"pixels": {"wrist": image(1), "top": image(2)}}
    assert frames(both, "observation.images.top", "observation.images.wrist") == [2, 1]
    assert frames({"pixels": image(3).transpose(2, 0, 1)}, "observation.image") == [3]
    assert frames(np.zeros(3), "observation.image") == [9]
    with pytest.raises(JobError, match=r"no one image called side\. Its images: pixels\.wrist, pixels\.top"):
        frames(both, "observation.images.side")
    with pytest.raises(JobError, match="not a uint8 RGB image"):
        frames({"pixels": image(1) / 255}, "observation.image")


def test_what_could_be_misread_is_refused():
    with pytest.raises(JobError, match=r"a state of 3 values.* a dict of a \[3\], b \[3\]"):
        read_state({"a": [1, 2, 3], "b": [4, 5, 6]}, robot())
    with pytest.raises(JobError, match="not true or false"):
        read_success({"success": 0.3})
    assert [read_success(info) for info in ({"is_success": np.True_}, {"success": 0.0}, {})] == [True, False, None]
