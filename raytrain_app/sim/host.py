"""What runs in an environment's own process. `process` starts it, and calls the methods of `Host`."""

import inspect
import os
import random
import signal
import sys
import threading
import time
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from raytrain_app.config.references import import_object, is_reference
from raytrain_app.errors import JobError
from raytrain_app.integrations.gym_environments import make_registered
from raytrain_app.sim.observations import RobotInputs, as_rgb, read_images, read_state, read_success
from raytrain_app.utils.user_code import summarise_traceback

_PARENT_POLL_S = 1.0


class Frame(NamedTuple):
    """What an environment has given after a reset or a step."""

    state: np.ndarray
    success: bool | None = None
    is_over: bool = False


class Host:
    """Holds copies of one environment, which play episodes side by side."""

    def __init__(self) -> None:
        self._envs: list[Any] = []
        self._observations: list[Any] = []
        self._bounds: tuple[np.ndarray, np.ndarray] | None = None
        self._robot: RobotInputs

    def make(
        self, use: str, args: Mapping[str, Any], robot: RobotInputs, copies: int, renders: bool
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Replaces the environments. Returns the lowest and the highest action, if they declare those."""
        self.close()
        self._robot = robot
        for _ in range(copies):
            _seed_globals(0)
            self._envs.append(_make(use, args, renders))
        env = self._envs[0]
        if not all(callable(getattr(env, method, None)) for method in ("reset", "step")):
            raise JobError(f"{use} gave a {type(env).__name__}, which lacks `reset` or `step`. Return an environment.")
        self._bounds = _action_bounds(getattr(env, "action_space", None), robot)
        return self._bounds

    def reset(self, seeds: Sequence[int]) -> list[Frame]:
        self._observations = []
        for env, seed in zip(self._envs, seeds, strict=False):
            _seed_globals(seed)
            observation, _ = _unpack(env.reset(seed=seed), "reset", ["observation", "info"])
            self._observations.append(observation)
        return [Frame(read_state(observation, self._robot)) for observation in self._observations]

    def step(self, actions: Mapping[int, np.ndarray]) -> dict[int, Frame]:
        """Takes an action for each copy that is still playing, by its position."""
        return {position: self._step(position, action) for position, action in actions.items()}

    def images(self) -> dict[str, np.ndarray]:
        """Returns each camera's current frames, as `[copies, height, width, 3]`."""
        pairs = zip(self._envs, self._observations, strict=False)
        frames = [read_images(observation, self._robot, partial(_render, env)) for env, observation in pairs]
        return {camera: np.stack([each[camera] for each in frames]) for camera in self._robot.cameras}

    def render(self) -> np.ndarray | None:
        frame = _render(self._envs[0])
        return None if frame is None else as_rgb(np.asarray(frame), "The rendered frame")

    def close(self) -> None:
        while self._envs:
            with suppress(Exception):
                self._envs.pop().close()

    def _step(self, position: int, action: np.ndarray) -> Frame:
        if self._bounds is not None:
            low, high = self._bounds
            action = np.clip(action.reshape(low.shape), low, high).astype(low.dtype)
        names = ["observation", "reward", "terminated", "truncated", "info"]
        observation, _, terminated, truncated, info = _unpack(self._envs[position].step(action), "step", names)
        self._observations[position] = observation
        return Frame(
            read_state(observation, self._robot), success=read_success(info), is_over=bool(terminated or truncated)
        )


def _make(use: str, args: Mapping[str, Any], renders: bool) -> Any:
    if not is_reference(use):
        return make_registered(use, args, renders=renders)
    factory = import_object(use, "use")
    if renders and "render_mode" in inspect.signature(factory).parameters:
        args = {"render_mode": "rgb_array", **args}
    return factory(**args)


def _seed_globals(seed: int) -> None:
    """Many environments draw from the global generators."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def _unpack(result: Any, method: str, names: list[str]) -> tuple[Any, ...]:
    if not isinstance(result, tuple) or len(result) != len(names):
        raise JobError(f"`{method}` must return ({', '.join(names)}), as in gymnasium. Wrap the environment so.")
    return result


def _render(env: Any) -> Any:
    """Returns None if the environment draws no frames. Any other mode may open a window."""
    if not hasattr(env, "render") or getattr(env, "render_mode", "rgb_array") != "rgb_array":
        return None
    with suppress(NotImplementedError):
        return env.render()
    return None


def _action_bounds(space: Any, robot: RobotInputs) -> tuple[np.ndarray, np.ndarray] | None:
    if space is None:
        return None
    is_continuous = hasattr(space, "low") and np.asarray(space.low).dtype.kind == "f"
    if not is_continuous or np.size(space.low) != robot.action_width:
        raise JobError(
            f"{robot.embodiment} has an action of {robot.action_width} continuous values, and the action space is "
            f"{space!s:.100}. Check `args` and `embodiment`."
        )
    return np.asarray(space.low), np.asarray(space.high)


def _end_with_parent(parent: int) -> None:
    """An environment that hangs would never notice that its connection has closed."""
    while os.getppid() == parent:
        time.sleep(_PARENT_POLL_S)
    os.killpg(0, signal.SIGKILL)


def serve(connection: Connection) -> None:
    """Answers each call with a kind, which is `result`, `misfit` or `error`, and a value."""
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    host = Host()
    with suppress(EOFError, ConnectionError):
        while True:
            method, arguments = connection.recv()
            try:
                answer = ("result", getattr(host, method)(*arguments))
            except JobError as error:
                answer = ("misfit", str(error))
            except Exception:
                answer = ("error", summarise_traceback(traceback.format_exc()))
            connection.send(answer)
