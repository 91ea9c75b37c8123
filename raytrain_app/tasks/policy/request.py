"""From the arguments of a policy's `predict` to a batch like those that it was trained on."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from raytrain_app.core.batch import Arrays
from raytrain_app.core.spec import DataSpec, Robot
from raytrain_app.core.tokens import as_array
from raytrain_app.errors import JobError, format_list, suggest_nearest
from raytrain_app.utils import image_ops


class PredictRequest:
    """Checks each argument against the robot. One sample becomes a batch of one."""

    def __init__(self, data: DataSpec, embodiment: str, state: Any) -> None:
        if not isinstance(embodiment, str) or embodiment not in data.robots:
            raise JobError(
                f"This policy knows no robot {embodiment!r}. {suggest_nearest(str(embodiment), data.robots)}"
            )
        self.robot: Robot = data.robots[embodiment]
        self._data, self._name = data, embodiment
        raw, width = _finite(state, "state"), self.robot.state.width
        if raw.ndim not in (1, 2) or raw.shape[-1] != width or not raw.size:
            raise JobError(f"The state has shape {list(raw.shape)}. {embodiment} takes [{width}] or [B, {width}].")
        self.single, self.state = raw.ndim == 1, np.atleast_2d(raw)

    def steps(self, values: Any, name: str, count: int | None, width: int) -> np.ndarray:
        """`[B, count, width]`, with any number of steps if `count` is None."""
        raw = _finite(values, name)
        batch = raw[None] if self.single else raw
        if count is None and not raw.size:
            return np.zeros((len(self.state), 0, width), np.float32)
        if batch.ndim != 3 or batch.shape != (len(self.state), count or batch.shape[1], width):
            wanted = [len(self.state)] * (not self.single) + [count or "steps", width]
            raise JobError(
                f"{name} has shape {list(raw.shape)}. With this state, {self._name} takes [{format_list(wanted)}]."
            )
        return batch

    def history(self, values: Any, count: int) -> np.ndarray:
        """The last `count`. As at an episode's start, the oldest state stands in for those before it."""
        given = self.steps([] if values is None else values, "history", None, self.robot.state.width)
        known = np.concatenate([given, self.state[:, None]], axis=1)
        return known[:, np.maximum(np.arange(-count, 0) + given.shape[1], 0)]

    def texts(self, text: str | Sequence[str] | None) -> list[str]:
        if text is None or isinstance(text, str):
            return [(self.robot.text or "") if text is None else text] * len(self.state)
        if len(text) != len(self.state) or not all(isinstance(each, str) for each in text):
            raise JobError(f"text must be one string, or {len(self.state)} of them.")
        return list(text)

    def images(self, images: Any) -> Arrays:
        cameras = self.robot.cameras
        if images is not None and not isinstance(images, Mapping):
            images = {cameras[0] if len(cameras) == 1 else "(unnamed)": images}
        given = {self._camera(name): frames for name, frames in (images or {}).items()}
        if missing := [camera for camera in cameras if camera not in given]:
            raise JobError(f"{self._name} needs images={{{missing[0]!r}: frame}}. Give None for a camera that is off.")
        if "images" not in self._data.columns:
            return {}
        slots, _, size, _ = self._data.columns["images"].shape
        result, mask = (
            np.zeros((len(self.state), slots, 3, size, size), np.uint8),
            np.zeros((len(self.state), slots), bool),
        )
        for slot, camera in enumerate(cameras):
            if given[camera] is None:
                continue
            raw = np.asarray(given[camera]) if isinstance(given[camera], Image.Image) else as_array(given[camera])
            frames = raw[None] if self.single else raw
            if (
                frames.dtype != np.uint8
                or frames.ndim != 4
                or frames.shape[::3] != (len(self.state), 3)
                or not raw.size
            ):
                raise JobError(
                    f"{camera} is {raw.dtype} of shape {list(raw.shape)}. "
                    "Give uint8 RGB of any size as [height, width, 3], one for each state."
                )
            small = [np.asarray(image_ops.shrink(Image.fromarray(frame), size)) for frame in frames]
            result[:, slot], mask[:, slot] = np.stack(small).transpose(0, 3, 1, 2), True
        return {"images": result, "image_mask": mask}

    def _camera(self, name: str) -> str:
        cameras = self.robot.cameras
        found = [name] if name in cameras else [camera for camera in cameras if camera.endswith(f".{name}")]
        if len(found) != 1:
            raise JobError(f"{self._name} has no one camera called {name}. Its cameras: {format_list(cameras)}.")
        return found[0]


def _finite(values: Any, name: str) -> np.ndarray:
    try:
        raw = np.array(as_array(values), np.float32)
    except (TypeError, ValueError):
        raise JobError(f"The {name} must be an array of numbers.") from None
    if not np.isfinite(raw).all():
        raise JobError(f"The {name} holds NaN or infinity. Check the sensor reading.")
    return raw
