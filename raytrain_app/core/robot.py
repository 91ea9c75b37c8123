"""Describes one embodiment, and converts its vectors between raw units and the model's units.

These classes are parts of `DataSpec`, so their field names are a file format. A field's default stands for what an
export of format version 1 did, or for something that it did not record.
"""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel


def wrap(differences: np.ndarray, period: float) -> np.ndarray:
    """Returns differences between angles the short way around the circle."""
    with np.errstate(invalid="ignore"):
        return differences - period * np.round(differences / period)


class Angle(BaseModel, frozen=True):
    """A dimension whose values mean the same when they differ by a whole turn."""

    dimension: int
    # This is one turn, in the dataset's units.
    period: float
    # The model sees each value within half a turn of this, so the circle is cut where the data is not.
    centre: float
    # The dataset stores the values from this up to one turn more. It is None if the dataset keeps to no such range.
    start: float | None
    # This is false if the weights learnt the dimension as a plain number. Only the scores then treat it as an angle.
    is_learnt: bool = True


def unwrap(values: np.ndarray, angles: Sequence[Angle]) -> np.ndarray:
    """Returns the vectors with each angle moved to within half a turn of its centre."""
    if not angles:
        return values
    values = values.copy()
    for angle in angles:
        values[..., angle.dimension] = angle.centre + wrap(values[..., angle.dimension] - angle.centre, angle.period)
    return values


def subtract(values: np.ndarray, origin: np.ndarray, angles: Sequence[Angle]) -> np.ndarray:
    """Returns `values - origin`, with the angles subtracted around the circle."""
    with np.errstate(invalid="ignore", over="ignore"):
        differences = values - origin
    for angle in angles:
        differences[..., angle.dimension] = wrap(differences[..., angle.dimension], angle.period)
    return differences


def _to_stored_range(values: np.ndarray, angles: Sequence[Angle]) -> np.ndarray:
    """Moves each angle into the range in which the dataset stores it. It changes `values` in place."""
    for angle in angles:
        middle = angle.centre if angle.start is None else angle.start + angle.period / 2
        values[..., angle.dimension] = middle + wrap(values[..., angle.dimension] - middle, angle.period)
    return values


def learnt(angles: Sequence[Angle]) -> list[Angle]:
    return [angle for angle in angles if angle.is_learnt]


class Counterpart(BaseModel, frozen=True):
    """Says that a dimension of the action commands what a dimension of the state measures."""

    action: int
    state: int
    # These convert the state's units to the action's.
    gain: float = 1.0
    offset: float = 0.0
    # A converted value is rounded to the nearer of these, if the action takes only two values.
    levels: tuple[float, float] | None = None

    @property
    def has_same_units(self) -> bool:
        return self.gain == 1 and self.offset == 0 and self.levels is None

    def convert(self, measured: np.ndarray) -> np.ndarray:
        """Returns the commands that match the state dimension's values."""
        if self.has_same_units:
            return measured
        commands = self.gain * measured + self.offset
        if self.levels is None:
            return commands
        low, high = self.levels
        return np.where(commands < (low + high) / 2, low, high)


class Summary(BaseModel, frozen=True):
    """Where each dimension of a vector lay in the data, with the angles unwrapped and the glitches left out."""

    mean: list[float]
    std: list[float]
    low: list[float]
    high: list[float]


class Normaliser(BaseModel, frozen=True):
    """Maps one vector between raw units and the model's units, in both training and inference."""

    mean: list[float]
    scale: list[float]
    # Normalised values are clipped to this magnitude.
    limit: float
    # These dimensions never varied, so the model learnt nothing about them. They become 0, and are restored exactly.
    constant: list[int] = []

    @property
    def width(self) -> int:
        return len(self.mean)

    def normalise(self, raw: np.ndarray) -> np.ndarray:
        """Converts raw values to the model's units. A NaN or an infinity stays as it is."""
        with np.errstate(over="ignore", invalid="ignore"):
            values = (raw - np.array(self.mean, np.float32)) / np.array(self.scale, np.float32)
            if self.constant:
                values[..., self.constant] *= 0
        if values.size and -self.limit <= values.min() and values.max() <= self.limit:
            return values
        # Clipping would make an infinity look healthy. It is kept, so that the guard can name the sample.
        clipped = np.clip(values, -self.limit, self.limit)
        return np.where(np.isfinite(raw), clipped, raw)

    def restore(self, values: np.ndarray) -> np.ndarray:
        """Converts the model's values to raw units, and drops any padding of the last axis."""
        scale = np.array(self.scale, np.float32)
        scale[self.constant] = 0
        return values[..., : self.width] * scale + np.array(self.mean, np.float32)


class Robot(BaseModel, frozen=True):
    """One embodiment's units, cameras and instructions.

    Its methods take chunks `[B, steps, width]`, and the raw states `[B, D]` at which those chunks start.
    """

    # This applies after the angles have been unwrapped.
    state: Normaliser
    # This applies after the current state has been subtracted from the `relative` dimensions.
    action: Normaliser
    # This applies to the difference between another state and the current one.
    change: Normaliser
    # These dimensions of the action are learnt as offsets from the current state.
    relative: list[int]
    # These dimensions of the action have a counterpart in the state, so commanding the state holds them still.
    held: list[int]
    mean_action: list[float]
    cameras: list[str]
    # This is the robot's instruction if it has only one, and None if it has several.
    text: str | None
    # This is the number of a chunk's steps in a second.
    hz: float | None

    # These two say which part of the state goes with each `relative` and each `held` dimension. None stands for the
    # same position in the state.
    relative_to: list[Counterpart] | None = None
    held_by: list[Counterpart] | None = None
    # These dimensions of the action command a velocity or a change, so zero holds them still.
    rates: list[int] = []
    state_angles: list[Angle] = []
    action_angles: list[Angle] = []
    # This is the number of recorded frames in a step. It is None if the sources differ in it, or it was not recorded.
    stride: int | None = None
    # This has the height and the width at which each camera was recorded, if its dataset declares them.
    frame_sizes: dict[str, tuple[int, int]] = {}
    # These are the dataset's columns that make up the state, in order, with their widths. It is empty if the sources
    # differ in them or do not declare the widths, or if they were not recorded.
    state_columns: list[tuple[str, int]] = []

    # The remaining fields let other data, and the inputs of `predict`, be compared with what the model saw.
    state_names: list[str] | None = None
    action_names: list[str] | None = None
    state_summary: Summary | None = None
    action_summary: Summary | None = None
    texts: list[str] | None = None
    # These cameras lacked some frames in training.
    masked_cameras: list[str] = []
    # These cameras hold depth, and the weights began in format version 1, which cut it to 8 bits.
    lost_depth_cameras: list[str] = []

    @property
    def is_version_1(self) -> bool:
        return self.held_by is None

    @property
    def relative_counterparts(self) -> list[Counterpart]:
        return by_position(self.relative) if self.relative_to is None else self.relative_to

    @property
    def held_counterparts(self) -> list[Counterpart]:
        return by_position(self.held) if self.held_by is None else self.held_by

    def normalise_state(self, state: np.ndarray) -> np.ndarray:
        return self.state.normalise(unwrap(state, learnt(self.state_angles)))

    def action_targets(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Returns what the model learns of the actions, still in raw units."""
        angles = learnt(self.action_angles)
        actions = unwrap(actions, angles)
        if not self.relative:
            return actions
        relative_angles = [angle for angle in angles if angle.dimension in self.relative]
        targets = subtract(actions, self._action_origin(state), relative_angles)
        with np.errstate(invalid="ignore"):
            for angle in relative_angles:
                # A joint may go more than half a turn within one chunk.
                targets[..., angle.dimension] = np.unwrap(targets[..., angle.dimension], period=angle.period)
        return targets

    def normalise_actions(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore", over="ignore"):
            return self.action.normalise(self.action_targets(actions, state))

    def restore_actions(self, chunk: np.ndarray, state: np.ndarray) -> np.ndarray:
        actions = self.action.restore(chunk) + self._action_origin(state)
        return _to_stored_range(actions, learnt(self.action_angles))

    def normalise_states(self, states: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Returns later states as normalised differences from the current state."""
        with np.errstate(invalid="ignore", over="ignore"):
            return self.change.normalise(subtract(states, state[:, None], learnt(self.state_angles)))

    def restore_states(self, chunk: np.ndarray, state: np.ndarray) -> np.ndarray:
        return _to_stored_range(self.change.restore(chunk) + state[:, None], learnt(self.state_angles))

    def normalise_history(self, states: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Returns earlier states as scaled differences from the current state, which are zero for a robot at rest."""
        # Adding the mean change cancels the subtraction of it in `normalise_states`.
        return self.normalise_states(states + np.array(self.change.mean, np.float32), state)

    def hold(self, state: np.ndarray) -> np.ndarray:
        """Returns the action `[B, 1, A]` that commands no movement. It is NaN for a robot that has no such action.

        A dimension that is neither `held` nor one of the `rates` gets its mean.
        """
        action = np.tile(np.array(self.mean_action, np.float32), (len(state), 1, 1))
        action[:, 0, self.rates] = 0
        state = unwrap(state, self.state_angles)
        for counterpart in self.held_counterparts:
            action[:, 0, counterpart.action] = counterpart.convert(state[:, counterpart.state])
        return action if self.held or self.rates else action * np.nan

    def action_errors(self, predicted: np.ndarray, recorded: np.ndarray) -> np.ndarray:
        """Returns the absolute error of each value. An angle's error is measured around the circle."""
        return np.abs(subtract(predicted, recorded, self.action_angles))

    def _action_origin(self, state: np.ndarray) -> np.ndarray:
        """Returns `[B, 1, A]` values that match the state in the `relative` dimensions, and are zero in the rest."""
        origin = np.zeros((len(state), 1, self.action.width), np.float32)
        state = unwrap(state, learnt(self.state_angles))
        if self.relative_to is None:
            origin[:, 0, self.relative] = state[:, self.relative]
            return origin
        for counterpart in self.relative_to:
            origin[:, 0, counterpart.action] = counterpart.convert(state[:, counterpart.state])
        return origin


def by_position(dimensions: Sequence[int]) -> list[Counterpart]:
    """Pairs each of these dimensions of the action with the same position in the state."""
    return [Counterpart(action=dimension, state=dimension) for dimension in dimensions]
