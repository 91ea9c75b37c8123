"""Planar arms of unit reach, with position-controlled joints, and a scripted expert."""

from dataclasses import dataclass

import numpy as np

FPS = 20
_TRACKING = 0.6  # the share of the way to its commanded angle that a joint moves in one frame
_TOP_SPEED = 0.15  # radians a frame
_ARRIVED = 0.01


@dataclass(frozen=True)
class Arm:
    """The state is the joint angles, then the goal's x and y. An action is the commanded joint angles."""

    joints: int

    def points(self, angles: np.ndarray) -> np.ndarray:
        """The far end of each link, `[joints, 2]`."""
        headings = np.cumsum(angles)
        return np.cumsum(np.stack([np.cos(headings), np.sin(headings)], axis=1), axis=0) / self.joints

    def pose(self, random: np.random.Generator) -> np.ndarray:
        """Elbows all bend one way, so that the expert has one way to a goal."""
        bends = random.uniform(0.6, 2.0) / (self.joints - 1) * random.uniform(0.8, 1.2, self.joints - 1)
        return np.concatenate([[random.uniform(-1.2, 0.6)], bends])

    def move(self, angles: np.ndarray, action: np.ndarray) -> np.ndarray:
        return angles + np.clip(_TRACKING * (action - angles), -_TOP_SPEED, _TOP_SPEED)

    def expert(self, angles: np.ndarray, goal: np.ndarray) -> np.ndarray:
        """One step of damped least squares."""
        points = self.points(angles)
        levers = points[-1] - np.vstack([np.zeros(2), points[:-1]])
        jacobian = np.stack([-levers[:, 1], levers[:, 0]])
        change = 0.4 * jacobian.T @ np.linalg.solve(jacobian @ jacobian.T + 0.02 * np.eye(2), goal - points[-1])
        return angles + change / max(1.0, np.abs(change).max() / _TOP_SPEED)

    def demonstration(self, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """States and actions from a random pose to a reachable goal, and a short rest there."""
        angles, goal = self.pose(random), self.points(self.pose(random))[-1]
        states: list[np.ndarray] = []
        actions, rest = [], 6
        while rest and len(states) < 80:
            states.append(np.concatenate([angles, goal]))
            actions.append(self.expert(angles, goal))
            angles = self.move(angles, actions[-1])
            rest -= bool(np.linalg.norm(self.points(angles)[-1] - goal) < _ARRIVED)
        return np.array(states, np.float32), np.array(actions, np.float32)


ARMS = {"arm2": Arm(2), "arm3": Arm(3), "arm5": Arm(5)}
