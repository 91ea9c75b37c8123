"""Closed loop: a trained policy drives a simulated arm to goals that it has not seen."""

from collections.abc import Callable
from typing import Any

import numpy as np

from raytrain_app.demo import camera
from raytrain_app.demo.arms import Arm

GOALS, FRAMES = 100, 60
TOLERANCE = 0.05  # of the arm's reach, at the last frame
_FAR = 0.2  # a goal starts at least this far from the tip
_PLAN_EVERY = 4  # frames
_SHOWN = 4


def run_closed_loop(
    predict: Callable[..., np.ndarray], arm: Arm, sees_goal: bool, has_camera: bool, history: int, stride: int
) -> dict[str, Any]:
    """The success rate, and the first few reaches as the joints' positions in each frame."""
    random, starts = np.random.default_rng([arm.joints, 1]), list[np.ndarray]()
    while len(starts) < GOALS:
        pose, goal = arm.pose(random), arm.points(arm.pose(random))[-1]
        if np.linalg.norm(arm.points(pose)[-1] - goal) > _FAR:
            starts.append(np.concatenate([pose, goal]))
    angles, goals = np.split(np.array(starts), [arm.joints], axis=1)
    path, plan = [], list[np.ndarray]()
    for frame in range(FRAMES):
        path.append(np.hstack([angles, goals]) if sees_goal else angles)
        if not plan:
            inputs: dict[str, Any] = {"state": path[-1], "seed": frame}
            if history:
                inputs["history"] = np.stack([path[max(0, frame - back * stride)] for back in range(history, 0, -1)], 1)
            if has_camera:
                inputs["images"] = np.stack([camera.render(arm, *each) for each in zip(angles, goals, strict=True)])
            plan = list(np.repeat(predict(**inputs), stride, axis=1).swapaxes(0, 1)[:_PLAN_EVERY])
        angles = arm.move(angles, plan.pop(0))
    reached = np.linalg.norm([arm.points(each)[-1] for each in angles] - goals, axis=1) < TOLERANCE
    reaches = [
        {
            "goal": goals[each].round(3).tolist(),
            "reached": bool(reached[each]),
            "joints": [arm.points(states[each, : arm.joints]).round(3).tolist() for states in path[::2]],
        }
        for each in range(_SHOWN)
    ]
    return {"success": float(reached.mean()), "goals": GOALS, "reaches": reaches}
