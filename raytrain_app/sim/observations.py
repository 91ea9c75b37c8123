"""Finds a policy's state and camera frames in an environment's observation, and the sign of success in its info."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from raytrain_app.errors import JobError, format_list

SUCCESS_KEYS = ("is_success", "success")
# Environments use these names for what a LeRobot dataset calls `observation.state`.
_STATE_NAMES = ("agent_pos", "state", "observation")
_ADAPT = "To adapt an environment, wrap it in a factory, and name that in `use`."


class RobotInputs(NamedTuple):
    """What a policy takes and gives for one robot."""

    embodiment: str
    state_columns: tuple[str, ...]
    state_width: int
    action_width: int
    cameras: tuple[str, ...]


def read_state(observation: Any, robot: RobotInputs) -> np.ndarray:
    """Raises JobError if the observation does not fit the robot."""
    entries = _flatten(observation, name="")
    vectors = {name: values for name, values in entries.items() if values.ndim < 3}
    state = _find_state(vectors, robot)
    if state is None:
        raise JobError(
            f"{robot.embodiment} has a state of {robot.state_width} values, from {format_list(robot.state_columns)}, "
            f"and the observation is {_describe(entries)}. Check `args` and `embodiment`. {_ADAPT}"
        )
    if not np.isfinite(state).all():
        raise ValueError("the observation holds NaN or infinity")
    return state


def read_images(observation: Any, robot: RobotInputs, render: Callable[[], Any]) -> dict[str, np.ndarray]:
    """Returns each camera's frame. If the observation has no image, a rendered frame serves a robot's only camera."""
    entries = _flatten(observation, name="")
    images = {name: values for name, values in entries.items() if values.ndim == 3}
    if len(robot.cameras) == 1 and not images:
        frame = render()
        if frame is None:
            raise JobError(
                f"{robot.embodiment} has the camera {robot.cameras[0]}, but the observation is {_describe(entries)}, "
                "and `render` gives no frame. Set `args` so that the environment gives an image."
            )
        images = {"the rendered frame": np.asarray(frame)}
    return {camera: _find_frame(images, camera, robot) for camera in robot.cameras}


def read_success(info: Any) -> bool | None:
    """Returns None if the info does not say."""
    for key in SUCCESS_KEYS:
        if isinstance(info, Mapping) and info.get(key) is not None:
            value = np.asarray(info[key])
            if value.size != 1 or value.item() not in (0, 1):
                raise JobError(f"info[{key!r}] is {info[key]!r:.60}, and not true or false. {_ADAPT}")
            return bool(value.item())
    return None


def missing_success_error() -> JobError:
    return JobError(f"A whole episode had neither {' nor '.join(SUCCESS_KEYS)} in the info of any step. {_ADAPT}")


def as_rgb(frame: np.ndarray, name: str) -> np.ndarray:
    """Returns a copy as `[height, width, 3]`. The channels may come first, and an alpha channel is dropped."""
    if frame.ndim == 3 and frame.shape[0] == 3 and frame.shape[-1] not in (3, 4):
        frame = frame.transpose(1, 2, 0)
    if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[-1] not in (3, 4):
        raise JobError(f"{name} is {frame.dtype} of shape {list(frame.shape)}, and not a uint8 RGB image. {_ADAPT}")
    return np.array(frame[..., :3])


def _flatten(observation: Any, name: str) -> dict[str, np.ndarray]:
    """Returns the numeric arrays by dotted name. An observation that is one array has the empty name."""
    if isinstance(observation, Mapping):
        entries: dict[str, np.ndarray] = {}
        for key, value in observation.items():
            entries |= _flatten(value, f"{name}.{key}".lstrip(".").replace("/", "."))
        return entries
    try:
        values = np.asarray(observation)
    except ValueError:
        return {}
    return {name: values} if values.dtype.kind in "biuf" else {}


def _find_state(vectors: Mapping[str, np.ndarray], robot: RobotInputs) -> np.ndarray | None:
    """Joins the entries that are named like the robot's columns. Failing that, it takes the only entry there is."""
    parts = []
    for column in robot.state_columns:
        names = [column, column.removeprefix("observation.")]
        if column == "observation.state":
            names += _STATE_NAMES
        parts += [vectors[name] for name in names if name in vectors][:1]
    if len(parts) != len(robot.state_columns):
        if len(vectors) != 1:
            return None
        parts = list(vectors.values())
    state = np.concatenate([part.ravel() for part in parts]).astype(np.float32)
    return state if len(state) == robot.state_width else None


def _find_frame(images: Mapping[str, np.ndarray], camera: str, robot: RobotInputs) -> np.ndarray:
    """Matches by the last part of the name, so that `pixels.top` serves `observation.images.top`."""
    short_name = camera.rpartition(".")[2]
    names = [name for name in images if name == camera]
    names = names or [name for name in images if name.rpartition(".")[2] == short_name]
    if len(robot.cameras) == 1 and len(images) == 1:
        names = list(images)
    if len(names) != 1:
        raise JobError(
            f"{robot.embodiment} has the camera {camera}, and the observation has no one image called {short_name}. "
            f"Its images: {format_list(name or 'itself' for name in images)}. {_ADAPT}"
        )
    return as_rgb(images[names[0]], names[0] or "The observation")


def _describe(entries: Mapping[str, np.ndarray]) -> str:
    if "" in entries:
        return f"an array of shape {list(entries[''].shape)}"
    shapes = [f"{name} {list(values.shape)}" for name, values in entries.items()]
    return f"a dict of {format_list(shapes)}" if shapes else "without any numbers"
