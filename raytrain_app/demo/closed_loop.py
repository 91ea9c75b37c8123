"""Scores a trained policy in closed loop: it controls a simulated arm, and must reach goals that it has not seen.

All episodes run side by side as one batch, so the arrays here have a row for each episode.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from raytrain_app.demo import camera
from raytrain_app.demo.arms import Arm

_EPISODES = 100
_FRAMES_PER_EPISODE = 60
# Distances are in units of the arm's reach. An episode succeeds if the tip is this near the goal at the last frame.
_SUCCESS_DISTANCE = 0.05
# A goal starts further than this from the tip, so that an arm that stays still cannot succeed.
_MIN_START_DISTANCE = 0.2
# At most this many frames of a predicted chunk are executed before the policy is asked again.
_FRAMES_PER_PREDICTION = 4
# This many episodes are recorded, for the report to animate.
_RECORDED_EPISODES = 4


def run_closed_loop(
    predict: Callable[..., np.ndarray], arm: Arm, sees_goal: bool, has_camera: bool, history: int, stride: int
) -> dict[str, Any]:
    """Returns the arm's entry of `closed_loop` in eval.json: the success rate, and the first few episodes' motion.

    `predict` returns a chunk of actions for each episode. It is given the state, which includes the goal if
    `sees_goal`. It is also given images if `has_camera`, and `history` earlier states. Those states are `stride` frames
    apart, and so are the actions of a chunk.
    """
    angles, goals = np.split(_initial_states(arm), [arm.joints], axis=1)
    states: list[np.ndarray] = []
    queued_actions: list[np.ndarray] = []
    for frame in range(_FRAMES_PER_EPISODE):
        state = np.hstack([angles, goals]) if sees_goal else angles
        states.append(state)
        if not queued_actions:
            inputs: dict[str, Any] = {"state": state, "seed": frame}
            if history:
                inputs["history"] = _earlier_states(states, history, stride)
            if has_camera:
                inputs["images"] = _render_images(arm, angles, goals)
            queued_actions = _actions_to_execute(predict(**inputs), stride)
        angles = arm.step(angles, queued_actions.pop(0))

    tips = np.array([arm.tip(pose) for pose in angles])
    reached = np.linalg.norm(tips - goals, axis=1) < _SUCCESS_DISTANCE
    reaches = [
        {
            "goal": goals[episode].round(3).tolist(),
            "reached": bool(reached[episode]),
            "joints": _recorded_motion(arm, states, episode),
        }
        for episode in range(_RECORDED_EPISODES)
    ]
    return {"success": float(reached.mean()), "goals": _EPISODES, "reaches": reaches}


def _initial_states(arm: Arm) -> np.ndarray:
    """Returns each episode's first joint angles, followed by its goal. They are the same in every call."""
    # The demonstrations are seeded with `arm.joints` alone, so this seed gives other goals.
    rng = np.random.default_rng([arm.joints, 1])
    states: list[np.ndarray] = []
    while len(states) < _EPISODES:
        pose = arm.random_pose(rng)
        goal = arm.random_goal(rng)
        if np.linalg.norm(arm.tip(pose) - goal) > _MIN_START_DISTANCE:
            states.append(np.concatenate([pose, goal]))
    return np.array(states)


def _earlier_states(states: Sequence[np.ndarray], history: int, stride: int) -> np.ndarray:
    """Returns `[episodes, history, width]`, oldest first. The first state stands in for any from before the start."""
    current_frame = len(states) - 1
    frames = [max(0, current_frame - steps_back * stride) for steps_back in range(history, 0, -1)]
    return np.stack([states[frame] for frame in frames], axis=1)


def _render_images(arm: Arm, angles: np.ndarray, goals: np.ndarray) -> np.ndarray:
    return np.stack([camera.render(arm, pose, goal) for pose, goal in zip(angles, goals, strict=True)])


def _actions_to_execute(chunks: np.ndarray, stride: int) -> list[np.ndarray]:
    """Takes `[episodes, horizon, joints]`, and returns the actions of each frame until the next prediction."""
    # Each action of a chunk is held for `stride` frames.
    actions_by_frame = np.repeat(chunks, stride, axis=1).swapaxes(0, 1)
    return list(actions_by_frame[:_FRAMES_PER_PREDICTION])


def _recorded_motion(arm: Arm, states: Sequence[np.ndarray], episode: int) -> list[Any]:
    """Returns where the links end in every second frame of one episode."""
    poses = [state[episode, : arm.joints] for state in states[::2]]
    return [arm.link_ends(pose).round(3).tolist() for pose in poses]
