"""What a policy warns of: settings that have no effect on its job, and inputs of `predict` that it never saw."""

import logging
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from raytrain_app.core.notes import Note
from raytrain_app.core.robot import Robot, learnt, unwrap
from raytrain_app.core.spec import DataSpec
from raytrain_app.models.text_encoder import PretrainedText
from raytrain_app.tasks.policy.settings import PolicySettings

logger = logging.getLogger(__name__)

# A state is far outside the training range if it passes that range by this many times the range's span.
_MAX_SPANS_OUTSIDE = 2
# A dimension that hardly moved may still differ by this fraction of its size, or of the state's size up to 1.
_MIN_MARGIN = 0.05
# An export that has no range warns at this many times the value at which its normaliser clips.
_MAX_LIMITS_OUTSIDE = 1.5
# An angle may be given in any usual range, but not this many turns from its centre.
_MAX_TURNS = 2
_MAX_QUOTED_CHARS = 80
_NO_CAMERA = "no source has `cameras`"


class UnseenInputWarning(UserWarning):
    """`predict` was given an input unlike any that the policy was trained on, so its actions may be wrong."""


def idle_setting_notes(settings: PolicySettings, data: DataSpec, uses_text: bool, acts: bool) -> list[Note]:
    """Returns a note for each key that differs from its default and changes nothing in this job."""
    reason_by_key: dict[str, str] = {}
    has_cameras = any(robot.cameras for robot in data.robots.values())
    if not has_cameras:
        reason_by_key["image_size"] = _NO_CAMERA
        reason_by_key["image_history"] = _NO_CAMERA
    if settings.objective == "regression":
        reason_by_key["sampling_steps"] = "task.objective is regression, which does not sample"
        reason_by_key["temperature"] = reason_by_key["sampling_steps"]
    if settings.objective != "flow":
        reason_by_key["time_power"] = f"task.objective is {settings.objective}"
    if not settings.weighs_by_uncertainty:
        reason_by_key["loss_weighting"] = "it needs the default network, and task.objective at flow or ddpm"
    if not uses_text and not settings.history and not (has_cameras and settings.image_history):
        reason_by_key["context_dropout"] = "task.history is 0 and no robot has several instructions"
    if not acts and settings.scored_rows != 0:
        reason_by_key["scored_rows"] = "task.modes has neither policy nor wam"

    notes = []
    for key, reason in reason_by_key.items():
        value = getattr(settings, key)
        # Switching the dropout off gives just what was asked for.
        is_off = key == "context_dropout" and not value
        if value != PolicySettings.model_fields[key].default and not is_off:
            notes.append(Note(f"task.{key} has no effect, because {reason}."))
    if settings.has_default_network:
        notes += _idle_argument_notes(settings.model_args, has_cameras=has_cameras, uses_text=uses_text)
    return notes


def _idle_argument_notes(arguments: Mapping[str, Any], has_cameras: bool, uses_text: bool) -> list[Note]:
    """Only the default network's arguments are known."""
    reason_by_key: dict[str, str] = {}
    if not has_cameras:
        reason_by_key |= dict.fromkeys(("encoder", "encoder_configuration", "train_encoder"), _NO_CAMERA)
    elif not arguments.get("encoder"):
        reason_by_key["train_encoder"] = "task.model_args.encoder is null, and the small encoder always trains"
    if not uses_text:
        reason_by_key["text_encoder"] = "no robot has several instructions"
    given_keys = {key for key, value in arguments.items() if value}
    if not arguments.get("text_encoder") and "match_text" in arguments:
        reason_by_key["match_text"] = "task.model_args.text_encoder is null"
        given_keys.add("match_text")
    return [
        Note(f"task.model_args.{key} has no effect, because {reason}.")
        for key, reason in reason_by_key.items()
        if key in given_keys
    ]


class InputChecker:
    """Compares the inputs of `predict` with one robot's training data.

    A message never holds a measured value, so Python's warning filter shows it only once in a control loop.
    """

    def __init__(
        self, settings: PolicySettings, data: DataSpec, embodiment: str, text_encoder: PretrainedText | None = None
    ) -> None:
        self._settings = settings
        self._text_encoder = text_encoder
        self._announce_match = lru_cache(_log_match)
        self._name = embodiment
        self._robot = data.robots[embodiment]
        self._angles = learnt(self._robot.state_angles)
        self._low, self._high = _plausible_range(self._robot)
        self._texts = known_texts(self._robot, data)
        self._text_keys = {self._text_key(text) for text in self._texts}

    def state_doubts(self, states: np.ndarray, argument: str) -> list[str]:
        """`states` is in raw units, and its last axis is the state's."""
        unwrapped = unwrap(states, self._angles)
        is_outside = (unwrapped < self._low) | (unwrapped > self._high)
        for angle in self._angles:
            turns = np.abs(states[..., angle.dimension] - angle.centre) / angle.period
            is_outside[..., angle.dimension] |= turns > _MAX_TURNS
        if not is_outside.any():
            return []
        dimension = int(np.nonzero(is_outside)[-1].min())
        label = f" ({self._robot.state_names[dimension]})" if self._robot.state_names else ""
        return [
            f"{argument}= is far outside the range that {self._name} was trained on, first in dimension "
            f"{dimension}{label}. Check its units and the order of its dimensions."
        ]

    def history_doubts(self, history: np.ndarray) -> list[str]:
        """`history` is `[B, steps, D]`, as the caller gave it."""
        length = self._settings.history
        if not history.size:
            if length and not self._settings.context_dropout:
                return [
                    "history= is missing. With task.context_dropout at 0, the policy takes the robot to be at rest."
                ]
            return []
        if not length:
            return ["history= is ignored, because the policy was trained with task.history at 0."]
        return self.state_doubts(history[:, -length:], "history")

    def image_history_doubts(self, is_given: bool) -> list[str]:
        if not self._robot.cameras:
            return []
        if is_given and not self._settings.image_history:
            return ["image_history= is ignored, because the policy was trained with task.image_history at 0."]
        if self._settings.image_history and not is_given and not self._settings.context_dropout:
            return [
                "image_history= is missing. With task.context_dropout at 0, the policy takes the scene to be still."
            ]
        return []

    def text_doubts(self, texts: Sequence[str], is_given: bool) -> list[str]:
        if not is_given and self._robot.text is not None:
            return []
        unknown = [text for text in dict.fromkeys(texts) if self._text_key(text) not in self._text_keys]
        if self._robot.text is None and (not is_given or any(not text.strip() for text in unknown)):
            example = f", such as {max(self._texts)[:_MAX_QUOTED_CHARS]!r}" if self._texts else ""
            return [f"text= is missing, and {self._name} was trained on several instructions{example}."]
        if self._text_encoder is not None and self._texts:
            return self._meaning_doubts(self._text_encoder, unknown)
        return [
            f"{self._name} was not trained on the instruction {text[:_MAX_QUOTED_CHARS]!r}. Check text=."
            for text in unknown[:1]
        ]

    def camera_doubts(self, image_mask: np.ndarray | None) -> list[str]:
        if image_mask is None:
            return []
        return [
            f"images= has None for {camera}. The policy copes with that only if its training data lacked frames."
            for slot, camera in enumerate(self._robot.cameras)
            if not image_mask[0, slot] and camera not in self._robot.masked_cameras
        ]

    def _meaning_doubts(self, encoder: PretrainedText, texts: Sequence[str]) -> list[str]:
        """A pretrained encoder understands a rewording, so only a text with another meaning is doubted."""
        for text in filter(str.strip, texts):
            match = encoder.nearest(text, self._texts)
            if not match.is_similar:
                return [
                    f"{self._name} was not trained on an instruction like {text[:_MAX_QUOTED_CHARS]!r}. "
                    f"The nearest is {match.text[:_MAX_QUOTED_CHARS]!r}. Check text=."
                ]
            if encoder.matches:
                self._announce_match(text[:_MAX_QUOTED_CHARS], match.text[:_MAX_QUOTED_CHARS])
        return []

    def _text_key(self, text: str) -> str:
        """The default network ignores case and punctuation."""
        return text if self._settings.model else " ".join(re.findall(r"\w+", text.casefold()))


def _log_match(text: str, instruction: str) -> None:
    """An encoder may take a text for its opposite, and only the user can tell that from a rewording."""
    logger.warning("The policy takes %r for its instruction %r.", text, instruction)


def known_texts(robot: Robot, data: DataSpec) -> list[str]:
    """Format version 1 lists only the instructions of all robots together."""
    if robot.texts is not None:
        return robot.texts
    if robot.text is not None:
        return [robot.text]
    return [text for text in data.texts if text]


def _plausible_range(robot: Robot) -> tuple[np.ndarray, np.ndarray]:
    if robot.state_summary is None:
        low = high = np.array(robot.state.mean)
        margin = _MAX_LIMITS_OUTSIDE * robot.state.limit * np.array(robot.state.scale)
    else:
        low = np.array(robot.state_summary.low)
        high = np.array(robot.state_summary.high)
        margin = _MAX_SPANS_OUTSIDE * (high - low)
    size = np.maximum(np.abs(low), np.abs(high))
    margin = np.maximum(margin, _MIN_MARGIN * np.maximum(size, min(1.0, size.max())))
    return low - margin, high + margin
