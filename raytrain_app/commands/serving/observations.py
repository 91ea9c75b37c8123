"""Finds a robot's state, frames and instruction among a client's keys."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raytrain_app.core.robot import Robot
from raytrain_app.errors import JobError, format_list

_STATE_KEYS = ("observation/state", "observation.state", "state")
_HISTORY_KEY = "observation/history"
_MAIN_IMAGE_KEY = "observation/image"
_WRIST_IMAGE_KEY = "observation/wrist_image"
_MAX_PROMPT_CHARS = 10_000
_MAX_LISTED_KEYS = 12
_RGB = 3


@dataclass(frozen=True)
class KeyChoices:
    """The user's `--state` keys, which are joined in this order, and the client's key for each `--camera`."""

    state: Sequence[str] = ()
    cameras: Mapping[str, str] = field(default_factory=dict)


class ObservationReader:
    """Reads the observations of one robot. Every error names the client's key."""

    def __init__(self, robot: Robot, choices: KeyChoices, image_history: int) -> None:
        self._robot = robot
        self._image_history = image_history
        self._state_keys = choices.state
        # The first of a camera's keys that an observation has is used.
        self.camera_keys = {camera: _keys_of(camera, robot.cameras) for camera in robot.cameras}
        for camera in robot.cameras:
            if key := choices.cameras.get(camera) or choices.cameras.get(short_name(camera)):
                self.camera_keys[camera] = [key]

    def read(self, observation: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the arguments of `predict`, apart from the embodiment."""
        state = self._read_state(observation)
        frames = {camera: self._read_frames(observation, camera) for camera in self.camera_keys}
        *earlier_images, images = (
            {camera: frames[camera][step] for camera in frames} for step in range(self._image_history + 1)
        )
        inputs = {
            "state": state,
            "images": images,
            "text": _read_prompt(observation.get("prompt")),
            "seed": observation.get("seed"),
        }
        if earlier_images:
            inputs["image_history"] = earlier_images
        if not isinstance(inputs["seed"], int | None):
            raise JobError("seed must be a whole number.")
        if observation.get(_HISTORY_KEY) is not None:
            history = _as_numbers(_HISTORY_KEY, observation[_HISTORY_KEY])
            width = self._robot.state.width
            if history.size and history.shape[1:] != (width,):
                raise JobError(f"{_HISTORY_KEY} has shape {list(history.shape)}. The policy takes [steps, {width}].")
            inputs["history"] = history
        return inputs

    def _read_state(self, observation: Mapping[str, Any]) -> np.ndarray:
        if self._state_keys:
            keys = [_first_present(observation, [key], fix="Send it") for key in self._state_keys]
        else:
            keys = [_first_present(observation, _STATE_KEYS, fix="Send it, or serve with --state KEY")]
        parts = [np.atleast_1d(_as_numbers(key, observation[key])) for key in keys]
        width = self._robot.state.width
        if any(part.ndim > 1 for part in parts) or sum(map(len, parts)) != width:
            shapes = " and ".join(f"{key} has shape {list(part.shape)}" for key, part in zip(keys, parts, strict=True))
            raise JobError(f"{shapes}. The policy takes a state of [{width}].")
        return np.concatenate(parts)

    def _read_frames(self, observation: Mapping[str, Any], camera: str) -> list[np.ndarray | None]:
        """Returns the camera's history and then its current frame. The oldest frame stands in for missing ones."""
        fix = f"Send it, or serve with --camera {short_name(camera)} KEY"
        key = _first_present(observation, self.camera_keys[camera], fix=fix)
        value = observation[key]
        count = self._image_history + 1
        is_stack = count > 1 and isinstance(value, np.ndarray) and value.ndim == 4 and len(value) > 0
        frames = [self._read_frame(key, frame, camera) for frame in (value[-count:] if is_stack else [value])]
        return frames[:1] * (count - len(frames)) + frames

    def _read_frame(self, key: str, frame: Any, camera: str) -> np.ndarray | None:
        if frame is None:
            return None
        if not isinstance(frame, np.ndarray):
            raise JobError(f"{key} must be an array of uint8 RGB, as [height, width, 3].")
        has_channels_first = frame.ndim == 3 and frame.shape[0] == _RGB and frame.shape[2] != _RGB
        pixels = frame.transpose(1, 2, 0) if has_channels_first else frame
        if pixels.dtype != np.uint8 or pixels.shape[2:] != (_RGB,) or not pixels.size:
            raise JobError(f"{key} is {frame.dtype} of shape {list(frame.shape)}. Send uint8 RGB, [height, width, 3].")
        recorded_size = self._robot.frame_sizes.get(camera)
        return pixels if recorded_size is None else _without_padding(pixels, recorded_size)


def short_name(camera: str) -> str:
    """Returns `top` for `observation.images.top`."""
    _, _, name = camera.rpartition(".")
    return name


def _keys_of(camera: str, cameras: Sequence[str]) -> list[str]:
    """A key that does not name the camera is accepted only if it can mean no other."""
    keys = [camera]
    name = short_name(camera)
    if [short_name(other) for other in cameras].count(name) == 1:
        keys = [f"observation/{name}", camera, f"images/{name}", f"observation/{name}_image"]
    is_on_wrist = "wrist" in name
    if [("wrist" in short_name(other)) for other in cameras].count(is_on_wrist) == 1:
        keys.append(_WRIST_IMAGE_KEY if is_on_wrist else _MAIN_IMAGE_KEY)
    if len(cameras) == 1:
        keys.append(_MAIN_IMAGE_KEY)
    return list(dict.fromkeys(keys))


def _first_present(observation: Mapping[str, Any], keys: Sequence[str], *, fix: str) -> str:
    for key in keys:
        if key in observation:
            return key
    sent_keys = format_list(observation, _MAX_LISTED_KEYS)
    raise JobError(f"The observation has no {' or '.join(keys)}. {fix}. Its keys are: {sent_keys}.")


def _as_numbers(key: str, value: Any) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):
            array = np.array(value, np.float32)
    except (TypeError, ValueError):
        raise JobError(f"{key} must be an array of numbers.") from None
    if not np.isfinite(array).all():
        raise JobError(f"{key} holds NaN or infinity. Check the sensor reading.")
    return array


def _read_prompt(prompt: Any) -> str | None:
    if isinstance(prompt, np.ndarray) and prompt.size == 1:
        prompt = prompt.item()
    if prompt is not None and (not isinstance(prompt, str) or len(prompt) > _MAX_PROMPT_CHARS):
        raise JobError(f"prompt must be one string, of at most {_MAX_PROMPT_CHARS:,} characters.")
    return prompt


def _without_padding(frame: np.ndarray, recorded_size: tuple[int, int]) -> np.ndarray:
    """Removes the black bars with which openpi's clients make a frame square. The policy has never seen those.

    The camera's recorded shape says where the bars would be. A frame that is not black there is returned whole.
    """
    height, width, _ = frame.shape
    recorded_height, recorded_width = recorded_size
    ratio = max(recorded_height / height, recorded_width / width)
    inner_height = int(recorded_height / ratio)
    inner_width = int(recorded_width / ratio)
    top = (height - inner_height) // 2
    left = (width - inner_width) // 2
    inner = frame[top : top + inner_height, left : left + inner_width]
    has_bars = inner.size and (top or left) and np.count_nonzero(inner) == np.count_nonzero(frame)
    return inner if has_bars else frame
