"""Turns the arguments of a policy's `predict` into a batch like those that the policy was trained on."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from raytrain_app.core.batch import Arrays, Batch
from raytrain_app.core.contract import Noise
from raytrain_app.core.preprocessor import Preprocessor, frame_steps
from raytrain_app.core.spec import Chunks, DataSpec, Robot
from raytrain_app.core.tokens import as_array
from raytrain_app.errors import JobError, format_list, suggest_nearest
from raytrain_app.tasks.policy.doubts import InputChecker
from raytrain_app.utils import image_ops


class PredictRequest:
    """One call of `predict`. It checks each argument against the robot.

    The shape of the state decides whether the call is for one sample or for a batch. One sample becomes a batch of one.
    """

    def __init__(self, data: DataSpec, embodiment: str, state: Any) -> None:
        if not isinstance(embodiment, str) or embodiment not in data.robots:
            suggestion = suggest_nearest(str(embodiment), data.robots)
            raise JobError(f"This policy knows no robot {embodiment!r}. {suggestion}")
        self._data = data
        self._embodiment = embodiment
        self.robot: Robot = data.robots[embodiment]

        array = _as_finite_array(state, "state")
        width = self.robot.state.width
        if array.ndim not in (1, 2) or array.shape[-1] != width or not array.size:
            raise JobError(f"The state has shape {list(array.shape)}. {embodiment} takes [{width}] or [B, {width}].")
        self.is_single = array.ndim == 1
        # The state is `[B, D]`, in raw units.
        self.state = np.atleast_2d(array)
        self.batch_size = len(self.state)

    def to_batch(
        self,
        layout: Chunks,
        *,
        history: Any,
        actions: Any,
        states: Any,
        images: Any,
        seed: int | None,
        image_history: Any = None,
    ) -> Batch:
        """Returns the arguments as a batch, through the preprocessor that training uses."""
        preprocessor = Preprocessor(layout, self._data, self._embodiment)
        inputs = preprocessor.vectors(self._raw_vectors(layout, history=history, actions=actions, states=states))
        inputs |= self._image_inputs(preprocessor, self.frames(images, image_history, layout.image_history))
        tags = {
            "embodiment": np.full(self.batch_size, self._data.embodiments.index(self._embodiment)),
            "key": Noise.keys(seed, self.batch_size),
        }
        return Batch(inputs=inputs, masks={}, tokens={}, tags=tags)

    def frames(self, images: Any, image_history: Any, length: int) -> list[list[np.ndarray | None]]:
        """Returns the checked frames of `length` earlier steps and of the current one, at their own sizes.

        `image_history` lists earlier values of `images`, oldest first. If it is short, its oldest is repeated. A step
        has `[B, height, width, 3]` for each of the robot's cameras, or None for one that is off.
        """
        if image_history is not None and not isinstance(image_history, list | tuple):
            raise JobError("image_history must be a list of earlier values of images=, oldest first.")
        steps = []
        for step_images in [*(image_history or ()), images][-length - 1 :]:
            by_camera = self._frames_by_camera(step_images)
            steps.append([self._check_frames(by_camera[camera], camera) for camera in self.robot.cameras])
        return steps[:1] * (length + 1 - len(steps)) + steps

    def texts(self, text: str | Sequence[str] | None) -> list[str]:
        """Returns an instruction for each sample. The default is the robot's instruction, if it had only one."""
        if text is None:
            text = self.robot.text or ""
        if isinstance(text, str):
            return [text] * self.batch_size
        has_one_each = isinstance(text, Collection) and len(text) == self.batch_size
        if not has_one_each or not all(isinstance(instruction, str) for instruction in text):
            raise JobError(f"text must be one string, or {self.batch_size} of them.")
        return list(text)

    def doubts(self, checker: InputChecker, batch: Batch, *, history: Any, states: Any, text: Any) -> list[str]:
        """Returns a message for each argument that is unlike the training data. `batch` is from `to_batch`."""
        doubts = checker.state_doubts(self.state, "state")
        doubts += checker.history_doubts(self._earlier_states(history))
        if states is not None:
            doubts += checker.state_doubts(_as_finite_array(states, "states"), "states")
        doubts += checker.text_doubts(self.texts(text), is_given=text is not None)
        return doubts + checker.camera_doubts(batch.inputs.get("image_mask"))

    def _raw_vectors(self, layout: Chunks, *, history: Any, actions: Any, states: Any) -> Arrays:
        """Returns the checked vectors, in raw units, under the names of the inputs that they become."""
        robot = self.robot
        raw = {"state": self.state, "history": self._fit_history(history, layout.history)}
        if actions is not None:
            raw["action"] = self._as_sequences(actions, "actions", length=layout.horizon, width=robot.action.width)
        if states is not None:
            raw["next_states"] = self._as_sequences(states, "states", length=layout.horizon, width=robot.state.width)
        return raw

    def _as_sequences(self, values: Any, name: str, length: int | None, width: int) -> np.ndarray:
        """Returns the argument called `name` as `[B, length, width]`. If `length` is None, any length is accepted."""
        array = _as_finite_array(values, name)
        if length is None and not array.size:
            return np.zeros((self.batch_size, 0, width), np.float32)
        sequences = array[None] if self.is_single else array
        if sequences.ndim == 3 and sequences.shape == (self.batch_size, length or sequences.shape[1], width):
            return sequences
        expected_shape = [length or "steps", width]
        if not self.is_single:
            expected_shape.insert(0, self.batch_size)
        raise JobError(
            f"{name} has shape {list(array.shape)}. "
            f"With this state, {self._embodiment} takes [{format_list(expected_shape)}]."
        )

    def _fit_history(self, history: Any, length: int) -> np.ndarray:
        """Returns the last `length` states of the history, as `[B, length, D]`.

        If there are fewer, the oldest state is repeated, as it is at the start of an episode in training. Without
        any history, the oldest state is the current one.
        """
        earlier_states = self._earlier_states(history)
        trajectory = np.concatenate([earlier_states, self.state[:, None]], axis=1)
        current_index = earlier_states.shape[1]
        indices = np.arange(current_index - length, current_index)
        return trajectory[:, np.maximum(indices, 0)]

    def _earlier_states(self, history: Any) -> np.ndarray:
        values = [] if history is None else history
        return self._as_sequences(values, "history", length=None, width=self.robot.state.width)

    def _image_inputs(self, preprocessor: Preprocessor, steps: list[list[np.ndarray | None]]) -> Arrays:
        """Returns the frames and their masks as inputs, or nothing if the policy was trained without cameras."""
        inputs = preprocessor.blank_frames(self.batch_size)
        if not inputs:
            return {}
        for cameras, (pixels, mask) in zip(steps, frame_steps(inputs), strict=True):
            for slot, frames in enumerate(cameras):
                if frames is not None:
                    pixels[:, slot] = [preprocessor.frame(Image.fromarray(frame)) for frame in frames]
                    mask[:, slot] = True
        return inputs

    def _frames_by_camera(self, images: Any) -> dict[str, Any]:
        """Returns the `images` argument under the cameras' full names, after checking that it has every camera."""
        cameras = self.robot.cameras
        if images is None:
            images = {}
        elif not isinstance(images, Mapping):
            # Frames without a name are accepted only for a robot that has exactly one camera.
            name = cameras[0] if len(cameras) == 1 else "(unnamed)"
            images = {name: images}
        frames_by_camera = {self._find_camera(name): frames for name, frames in images.items()}
        for camera in cameras:
            if camera not in frames_by_camera:
                raise JobError(
                    f"{self._embodiment} needs images={{{camera!r}: frame}}. Give None for a camera that is off."
                )
        return frames_by_camera

    def _find_camera(self, name: str) -> str:
        """Returns a camera's full name, given that name or its end, such as `top` for `observation.images.top`."""
        cameras = self.robot.cameras
        if name in cameras:
            return name
        matches = [camera for camera in cameras if camera.endswith(f".{name}")]
        if len(matches) != 1:
            raise JobError(f"{self._embodiment} has no one camera called {name}. Its cameras: {format_list(cameras)}.")
        return matches[0]

    def _check_frames(self, values: Any, camera: str) -> np.ndarray | None:
        """Checks one camera's frames, and returns them as `[B, height, width, 3]`."""
        if values is None:
            return None
        if isinstance(values, Image.Image) and values.mode in ("YCbCr", "HSV", "LAB"):
            raise JobError(f"{camera} is an image in the mode {values.mode}. Convert it to RGB.")
        if isinstance(values, Image.Image) and self._data.upright_cameras:
            values = image_ops.upright(values)
        array = np.asarray(values) if isinstance(values, Image.Image) else as_array(values)
        frames = array[None] if self.is_single else array
        is_rgb_batch = frames.ndim == 4 and len(frames) == self.batch_size and frames.shape[-1] == 3
        if frames.dtype != np.uint8 or not is_rgb_batch or not frames.size:
            raise JobError(
                f"{camera} is {array.dtype} of shape {list(array.shape)}. "
                "Give uint8 RGB of any size as [height, width, 3], one for each state."
            )
        return frames


def _as_finite_array(values: Any, name: str) -> np.ndarray:
    """Returns the argument called `name` as a float32 array, after checking that all its values are finite."""
    try:
        array = np.array(as_array(values), np.float32)
    except (TypeError, ValueError):
        raise JobError(f"The {name} must be an array of numbers.") from None
    if not np.isfinite(array).all():
        raise JobError(f"The {name} holds NaN or infinity. Check the sensor reading.")
    return array
