"""What the tests of a robot's dimensions have in common."""

import numpy as np

from raytrain_app.job.resolver import resolve
from tests.support import datasets
from tests.support.jobs import policy_job

PATHS = datasets.joint_paths()
STATES = PATHS[:, :-1]
ACTIONS = PATHS[:, 1:]
JOINTS = ["left_a", "left_b", "right_a", "right_b"]
SWAP = [2, 3, 0, 1]
SWAPPED_JOINTS = [JOINTS[joint] for joint in SWAP]


def describe(folder, states, actions, state_names=None, action_names=None, **overrides):
    """Returns the `Robot` of a dataset, and the job's warnings as one text."""
    root = datasets.recorded_robot(folder / "bot", states, actions, state_names, action_names)
    resolved = resolve(policy_job(root, **overrides))
    return resolved.mixture.spec.robots["bot"], "\n".join(resolved.warnings)


def join(*parts):
    """Joins `[episodes, length]` and `[episodes, length, width]` arrays into one vector."""
    return np.concatenate([np.atleast_3d(part) for part in parts], axis=-1)


def frames_of(episodes):
    return episodes.reshape(-1, episodes.shape[-1]).astype(np.float32)


def held(robot, states):
    return robot.hold(frames_of(states))[:, 0]


def stored(angles, start=-np.pi, period=2 * np.pi):
    return (angles - start) % period + start
