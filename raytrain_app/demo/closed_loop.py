"""The demo's arms as environments, in which a policy must reach goals that it has not seen."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from raytrain_app.demo import camera
from raytrain_app.demo.arms import ARMS, Arm
from raytrain_app.errors import JobError, suggest_nearest

# A job names the environment by this.
REFERENCE = f"{__name__}:ArmEnv"
EPISODES = 100
_FRAMES_PER_EPISODE = 60
# Distances are in units of the arm's reach. An episode succeeds if the tip is this near the goal at the last frame.
_SUCCESS_DISTANCE = 0.05
# A goal starts further than this from the tip, so that an arm that stays still cannot succeed.
_MIN_START_DISTANCE = 0.2


class ArmEnv:
    """The observation is the joint angles, followed by the goal if `sees_goal`. `render` always shows the goal."""

    def __init__(self, arm: str, sees_goal: bool = True) -> None:
        if arm not in ARMS:
            raise JobError(f"The demo has no arm {arm}. {suggest_nearest(arm, ARMS)}")
        self.arm = ARMS[arm]
        self._sees_goal = sees_goal
        self.reset()

    def reset(self, seed: int = 0) -> tuple[np.ndarray, dict[str, Any]]:
        series, position = divmod(seed, EPISODES)
        self.angles, self.goal = np.split(_initial_states(self.arm, series)[position], [self.arm.joints])
        self._frame = 0
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.angles = self.arm.step(self.angles, action)
        self._frame += 1
        is_last = self._frame == _FRAMES_PER_EPISODE
        is_success = is_last and bool(np.linalg.norm(self.arm.tip(self.angles) - self.goal) < _SUCCESS_DISTANCE)
        return self._observe(), float(is_success), False, is_last, {"is_success": is_success}

    def render(self) -> np.ndarray:
        return camera.render(self.arm, self.angles, self.goal)

    def _observe(self) -> np.ndarray:
        return np.concatenate([self.angles, self.goal]) if self._sees_goal else self.angles


def replay_reach(env: ArmEnv, seed: int, actions: Sequence[Sequence[float]]) -> dict[str, Any]:
    """Returns an entry of `reaches` in eval.json, which has where the links end in every second frame."""
    env.reset(seed)
    poses = []
    for action in actions:
        poses.append(env.angles)
        *_, info = env.step(np.array(action))
    return {
        "goal": env.goal.round(3).tolist(),
        "reached": info["is_success"],
        "joints": [env.arm.link_ends(pose).round(3).tolist() for pose in poses[::2]],
    }


@lru_cache(maxsize=4)
def _initial_states(arm: Arm, series: int) -> np.ndarray:
    """Returns the first joint angles of a hundred episodes, each followed by its goal."""
    # The demonstrations are seeded with `arm.joints` alone, so this seed gives other goals.
    rng = np.random.default_rng([arm.joints, 1 + series])
    states: list[np.ndarray] = []
    while len(states) < EPISODES:
        pose = arm.random_pose(rng)
        goal = arm.random_goal(rng)
        if np.linalg.norm(arm.tip(pose) - goal) > _MIN_START_DISTANCE:
            states.append(np.concatenate([pose, goal]))
    return np.array(states)
