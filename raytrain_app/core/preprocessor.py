"""Turns a robot's raw observations into a policy's inputs. Training, validation and `predict` all go through it."""

from collections.abc import Mapping

import numpy as np
from PIL import Image

from raytrain_app.core.batch import Arrays, pad_last_axis
from raytrain_app.core.spec import Chunks, DataSpec
from raytrain_app.utils import image_ops


class Preprocessor:
    """Normalises and pads the observations of one robot, among all the robots that `spec` describes."""

    def __init__(self, layout: Chunks, spec: DataSpec, embodiment: str) -> None:
        self._layout = layout
        self._spec = spec
        self._robot = spec.robots[embodiment]

    def vectors(self, raw: Mapping[str, np.ndarray]) -> Arrays:
        """Returns the inputs `state`, `action`, `history` and `next_states`, as far as the layout has them.

        `raw` has the state `[B, D]` and the others as `[B, steps, width]`, in the robot's units. An input that it lacks
        becomes zeros.
        """
        robot = self._robot
        state = raw["state"]
        normalisers = {
            "state": self._normalise_alone,
            "action": robot.normalise_actions,
            "history": self._normalise_alone if self._layout.as_lerobot else robot.normalise_history,
            "next_states": robot.normalise_states,
        }
        inputs = {}
        for name, normalise in normalisers.items():
            column = self._spec.columns.get(name)
            if column is None:
                continue
            if name in raw:
                inputs[name] = pad_last_axis(normalise(raw[name], state), column.shape[-1])
            else:
                inputs[name] = np.zeros((len(state), *column.shape), column.dtype)
        return inputs

    def blank_frames(self, batch_size: int) -> Arrays:
        """Returns the inputs that hold frames, and their masks, with every frame missing."""
        inputs = {}
        for name, mask_name in (("images", "image_mask"), ("image_history", "image_history_mask")):
            if name in self._spec.columns:
                inputs[name] = np.zeros((batch_size, *self._spec.columns[name].shape), np.uint8)
                inputs[mask_name] = np.zeros(inputs[name].shape[:-3], bool)
        return inputs

    def frame(self, image: Image.Image) -> np.ndarray:
        """Returns a camera's frame of any size as `[3, size, size]`, with the pixels that training reads for it.

        Prepared data holds each frame as a JPEG, so the model has learnt on what that does to it.
        """
        size = self._spec.columns["images"].shape[-1]
        resize = self._spec.resize
        square = image_ops.resize_to_square(image, size, resize or "squeeze")
        if resize is not None:
            square = image_ops.decode_jpeg(image_ops.encode_jpeg(square), size)
        return np.asarray(square).transpose(2, 0, 1)

    def _normalise_alone(self, states: np.ndarray, current_state: np.ndarray) -> np.ndarray:
        return self._robot.normalise_state(states)


def frame_steps(inputs: Mapping[str, np.ndarray]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns views of each step's frames `[B, cameras, 3, size, size]` and mask. The current step is the last."""
    steps: list[tuple[np.ndarray, np.ndarray]] = []
    if "image_history" in inputs:
        steps += zip(inputs["image_history"].swapaxes(0, 1), inputs["image_history_mask"].swapaxes(0, 1), strict=True)
    if "images" in inputs:
        steps.append((inputs["images"], inputs["image_mask"]))
    return steps
