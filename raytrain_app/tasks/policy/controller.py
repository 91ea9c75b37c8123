"""Turns a policy's chunks into one action for each frame."""

import copy
import warnings
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from raytrain_app.core.contract import Task
from raytrain_app.core.spec import Chunks
from raytrain_app.core.tokens import as_array
from raytrain_app.errors import JobError, format_list, suggest_nearest
from raytrain_app.tasks.policy.doubts import UnseenInputWarning

# The seed of each prediction holds the frame's number in its lower bits.
_FRAME_BITS = 32


def chunk_layout(task: Task) -> Chunks:
    """Returns the layout of a task that can drive a robot. Raises JobError for any other task."""
    # The layout of a language model would look for its pretrained model, which may be gone.
    layout = task.layout(task.settings) if task.data.robots else None
    if not isinstance(layout, Chunks):
        raise JobError(f"Only a robot policy can drive a robot, and this run's task is {task.settings.use}.")
    return layout


def choose_embodiment(task: Task, embodiment: str | None) -> str:
    """Returns the robot's name, which may be left out if the policy knows only one."""
    robots = task.data.robots
    if embodiment is None:
        if len(robots) > 1:
            raise JobError(f"This policy drives several robots. Give the embodiment: {format_list(robots)}.")
        return next(iter(robots))
    if not isinstance(embodiment, str) or embodiment not in robots:
        raise JobError(f"This policy knows no robot {embodiment!r}. {suggest_nearest(str(embodiment), robots)}")
    return embodiment


class Controller:
    """Keeps the history and the current chunk. Call `act` once a frame, at the rate at which the data was recorded.

    A state `[D]` gives an action `[A]`. A batch of states runs that many episodes side by side.
    """

    def __init__(
        self,
        task: Task,
        predict: Callable[..., Any],
        *,
        embodiment: str | None,
        replan: int,
        seed: int | None,
        stride: int | None,
    ) -> None:
        self._layout = chunk_layout(task)
        self._embodiment = choose_embodiment(task, embodiment)
        self._predict = predict
        self._seed = seed
        self._replan = _require_count("replan", replan)
        if stride is None:
            stride = task.data.robots[self._embodiment].stride
        if stride is None:
            text = f"This run records no one stride for {self._embodiment}, so it is taken to be 1. Pass stride=."
            warnings.warn(text, UnseenInputWarning, stacklevel=3)
            stride = 1
        self._stride = _require_count("stride", stride)
        self._states: deque[np.ndarray] = deque(maxlen=self._layout.history * self._stride)
        self._images: deque[Any] = deque(maxlen=self._layout.image_history * self._stride)
        self._actions: deque[np.ndarray] = deque()
        self.reset()

    def reset(self) -> None:
        """Forgets the history and the chunk. Call it at the start of each episode."""
        self._states.clear()
        self._images.clear()
        self._actions.clear()
        self._frame = 0
        self._state_shape: tuple[int, ...] | None = None
        self._text: str | list[str] | None = None

    def act(self, state: Any, images: Any = None, text: str | Sequence[str] | None = None) -> np.ndarray:
        """Returns this frame's action, in the dataset's units. A call that raises leaves the controller as it was."""
        state = self._checked_copy(state)
        if isinstance(text, Collection) and not isinstance(text, str):
            text = list(text)
        # The rest of a chunk would carry out the earlier instruction.
        if not self._actions or text != self._text:
            self._actions = self._plan(state, images, text)
        self._text = text
        self._state_shape = state.shape
        self._states.append(state)
        if self._layout.image_history:
            # A mapping may fetch its frames only when they are read, so the frames are copied and not the mapping.
            self._images.append(copy.deepcopy(dict(images) if isinstance(images, Mapping) else images))
        self._frame += 1
        return self._actions.popleft()

    def _checked_copy(self, state: Any) -> np.ndarray:
        """A driver may write its next reading into the same array. Most frames never reach `predict` and its checks."""
        try:
            array = np.array(as_array(state), np.float32)
        except (TypeError, ValueError):
            raise JobError("The state must be an array of numbers.") from None
        if not np.isfinite(array).all():
            raise JobError("The state holds NaN or infinity. Check the sensor reading.")
        if self._state_shape not in (None, array.shape):
            raise JobError(f"The state has shape {list(array.shape)}, unlike the last. Call reset() between episodes.")
        return array

    def _plan(self, state: np.ndarray, images: Any, text: str | list[str] | None) -> deque[np.ndarray]:
        """Returns the actions of this frame and of those up to the next prediction."""
        inputs = {"embodiment": self._embodiment, "state": state, "images": images, "text": text}
        if self._layout.history and state.ndim:
            earlier_states = self._earlier(self._states, current=state, count=self._layout.history)
            inputs["history"] = np.stack(earlier_states, axis=-2)
        if self._layout.image_history:
            inputs["image_history"] = self._earlier(self._images, current=images, count=self._layout.image_history)
        seed = None if self._seed is None else (self._seed << _FRAME_BITS) + self._frame
        chunk = require_finite_actions(self._predict(**inputs, seed=seed))
        # Each action of a chunk is held for `stride` frames.
        actions_by_frame = np.moveaxis(np.repeat(chunk, self._stride, axis=-2), -2, 0)
        return deque(actions_by_frame[: self._replan])

    def _earlier(self, past: Sequence[Any], *, current: Any, count: int) -> list[Any]:
        """Returns `count` items that are `stride` frames apart, oldest first. The first stands in for any before it."""
        items = [*past, current]
        return [items[max(0, len(past) - steps_back * self._stride)] for steps_back in range(count, 0, -1)]


def require_finite_actions(chunk: np.ndarray) -> np.ndarray:
    if not np.isfinite(chunk).all():
        raise JobError("The policy predicted NaN or infinity, so no action is given. Check the observation's units.")
    return chunk


def _require_count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise JobError(f"{name} is a number of frames, from 1, and not {value!r}.")
    return int(value)
