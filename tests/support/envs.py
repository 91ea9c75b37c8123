"""A small simulator with a known optimum, in the forms that users' environments take, and with their faults."""

import os
import signal
import time
from pathlib import Path

import numpy as np

STEPS = 12
TOLERANCE = 0.12
USE = "tests.support.envs:Slider"


def start_of(seed):
    """Returns a position and a goal."""
    return np.random.default_rng(seed).uniform(-1, 1, size=2)


def draw(position):
    frame = np.zeros((16, 16, 3), np.uint8)
    frame[:, int(np.clip((position + 1) * 7.5, 0, 15))] = 255
    return frame


class Slider:
    """A point moves by its action, and succeeds when it is near its goal. It has no base class and no spaces.

    `faults` maps a seed to what goes wrong at its episode's first step. With `once`, that happens only until this
    file exists.
    """

    def __init__(self, form="flat", sign="is_success", faults=None, once=None, tolerance=TOLERANCE, seeded=True):
        self.form = form
        self.sign = sign
        self.faults = {int(seed): kind for seed, kind in (faults or {}).items()}
        self.once = once and Path(once)
        self.tolerance = tolerance
        self.seeded = seeded

    def reset(self, seed=None):
        self.fault = self.faults.get(seed)
        self.state = start_of(seed if self.seeded else None)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.go_wrong()
        self.state[0] += np.clip(action[0], -0.25, 0.25)
        self.steps += 1
        info = {self.sign: float(abs(self.state[0] - self.state[1]) < self.tolerance)}
        return self.observe(), 0.0, False, self.steps == STEPS, info

    def render(self):
        if self.form == "blind":
            os.abort()
        return draw(self.state[0])

    def observe(self):
        return np.append(self.state, 0) if self.form == "wide" else self.state

    def go_wrong(self):
        if self.fault is None or (self.once and self.once.exists()):
            return
        if self.once:
            self.once.touch()
        if self.fault == "raise":
            raise RuntimeError("the cable is tangled")
        if self.fault == "hang":
            time.sleep(1000)
        if self.fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "nan":
            self.state[1] = np.nan


def write_demonstrations(root, episodes=40):
    """Writes a LeRobot folder of an expert that goes straight to the goal."""
    from tests.tasks.policy.robots import EPISODE_LENGTH, episode_columns, write_robot

    def demonstrate(rng, episode_index):
        position, goal = start_of(episode_index)
        states, actions = [], []
        for _ in range(EPISODE_LENGTH):
            states.append([position, goal])
            actions.append([np.clip(goal - position, -0.25, 0.25)])
            position += actions[-1][0]
        return episode_columns(states, actions)

    return write_robot(root, demonstrate, episodes=episodes, robot="slider")


def successes_by_hand(policy, seeds, replan=4, tolerance=TOLERANCE):
    """Plays each episode in this process, with `predict` alone. The controller's seed holds the episode's."""
    outcomes = []
    for seed in seeds:
        env = Slider(tolerance=tolerance)
        state, _ = env.reset(seed=seed)
        has_succeeded = False
        for frame in range(STEPS):
            if frame % replan == 0:
                chunk = policy.predict(embodiment="slider", state=state, seed=(seed << 32) + frame)
            state, _, _, _, info = env.step(chunk[frame % replan])
            has_succeeded |= bool(info["is_success"])
        outcomes.append(has_succeeded)
    return outcomes
