"""Simulates planar arms with position-controlled joints, and a scripted expert that moves them to a goal.

An arm's base is at the origin. Its links are of equal length, and add up to a reach of 1.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

FPS = 20
# In one frame, a joint moves this fraction of the way to its commanded angle.
_TRACKING_GAIN = 0.6
_MAX_RADIANS_PER_FRAME = 0.15

# The expert commands this fraction of the damped least-squares step.
_EXPERT_GAIN = 0.4
_EXPERT_DAMPING = 0.02

# A demonstration ends when the tip has been within this distance of the goal for `_REST_FRAMES` frames.
_ARRIVAL_DISTANCE = 0.01
_REST_FRAMES = 6
_MAX_DEMONSTRATION_FRAMES = 80


class Demonstration(NamedTuple):
    """One episode, as float32 arrays with a row for each frame."""

    states: np.ndarray
    actions: np.ndarray


@dataclass(frozen=True)
class Arm:
    """An arm's state is its joint angles, followed by the goal's x and y. An action is the commanded joint angles."""

    joints: int

    def link_ends(self, angles: np.ndarray) -> np.ndarray:
        """Returns the position of the far end of each link, as `[joints, 2]`."""
        headings = np.cumsum(angles)
        directions = np.stack([np.cos(headings), np.sin(headings)], axis=1)
        return np.cumsum(directions, axis=0) / self.joints

    def tip(self, angles: np.ndarray) -> np.ndarray:
        """Returns the position of the far end of the last link."""
        return self.link_ends(angles)[-1]

    def random_pose(self, rng: np.random.Generator) -> np.ndarray:
        """Returns random joint angles. All elbows bend the same way, so that the expert has only one way to a goal."""
        elbows = self.joints - 1
        mean_bend = rng.uniform(0.6, 2.0) / elbows
        elbow_angles = mean_bend * rng.uniform(0.8, 1.2, size=elbows)
        base_angle = rng.uniform(-1.2, 0.6)
        return np.concatenate([[base_angle], elbow_angles])

    def random_goal(self, rng: np.random.Generator) -> np.ndarray:
        """Returns a random position that the tip can reach."""
        return self.tip(self.random_pose(rng))

    def step(self, angles: np.ndarray, action: np.ndarray) -> np.ndarray:
        """Returns the joint angles one frame after `action` is commanded."""
        change = _TRACKING_GAIN * (action - angles)
        return angles + np.clip(change, -_MAX_RADIANS_PER_FRAME, _MAX_RADIANS_PER_FRAME)

    def expert(self, angles: np.ndarray, goal: np.ndarray) -> np.ndarray:
        """Returns the expert's action, which is one step of inverse kinematics by damped least squares."""
        link_ends = self.link_ends(angles)
        tip = link_ends[-1]
        joint_positions = np.vstack([np.zeros(2), link_ends[:-1]])
        # Turning a joint moves the tip at right angles to the line from that joint to the tip.
        joint_to_tip = tip - joint_positions
        jacobian = np.stack([-joint_to_tip[:, 1], joint_to_tip[:, 0]])
        damped_gram = jacobian @ jacobian.T + _EXPERT_DAMPING * np.eye(2)
        change = _EXPERT_GAIN * jacobian.T @ np.linalg.solve(damped_gram, goal - tip)
        # If one joint would turn too fast, all are slowed down alike, which keeps the direction of the step.
        slowdown = max(1.0, np.abs(change).max() / _MAX_RADIANS_PER_FRAME)
        return angles + change / slowdown

    def demonstrate(self, rng: np.random.Generator) -> Demonstration:
        """Lets the expert move from a random pose to a random goal, and rest there briefly."""
        angles = self.random_pose(rng)
        goal = self.random_goal(rng)
        states: list[np.ndarray] = []
        actions = []
        frames_at_goal = 0
        while frames_at_goal < _REST_FRAMES and len(states) < _MAX_DEMONSTRATION_FRAMES:
            action = self.expert(angles, goal)
            states.append(np.concatenate([angles, goal]))
            actions.append(action)
            angles = self.step(angles, action)
            if np.linalg.norm(self.tip(angles) - goal) < _ARRIVAL_DISTANCE:
                frames_at_goal += 1
        return Demonstration(states=np.array(states, np.float32), actions=np.array(actions, np.float32))


ARMS = {"arm2": Arm(joints=2), "arm3": Arm(joints=3), "arm5": Arm(joints=5)}
