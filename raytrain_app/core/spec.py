"""How a task asks for data, and how the data is described to it.

A task returns a `Layout`. The data pipeline reads the sources in that layout, and describes them in a `DataSpec`.
Every export stores its `DataSpec`, so the field names of that class and of its parts are a file format.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel


class Mode(NamedTuple):
    """What a policy is shown and what it predicts. The states are those that follow each action of the chunk."""

    shows_states: bool
    predicts_actions: bool
    predicts_states: bool


# A network is told the mode by its index here, so the order must not change.
# A mode that does not predict the actions is shown them.
MODES = {
    "policy": Mode(shows_states=False, predicts_actions=True, predicts_states=False),
    "forward_dynamics": Mode(shows_states=False, predicts_actions=False, predicts_states=True),
    "inverse_dynamics": Mode(shows_states=True, predicts_actions=True, predicts_states=False),
    "wam": Mode(shows_states=False, predicts_actions=True, predicts_states=True),
}


@dataclass(frozen=True)
class Chunks:
    """The layout of robot episodes. A sample is a `state` and the next `horizon` steps of `action`.

    Its token kind is `action`. Each field means the same as the `policy` task's key of that name.
    """

    horizon: int
    modes: Mapping[str, float] = field(default_factory=lambda: {"policy": 1.0})
    history: int = 0
    image_size: int = 96
    normalisation: str = "mean_std"
    token: str = "value"
    scored_rows: int | None = 0

    @property
    def has_states(self) -> bool:
        """Returns whether samples also hold the later states, which every mode but `policy` needs."""
        return list(self.modes) != ["policy"]


@dataclass(frozen=True)
class Tokens:
    """A token kind of a table. Every element of `column` is a token.

    An element does not count if it equals `ignore`, or if the column that `mask` names exists and rules it out.
    """

    column: str
    mask: str | None = None
    ignore: int | None = None


@dataclass(frozen=True)
class Table:
    """The layout of a table, whose columns reach the task unchanged. The `optional` columns may be absent."""

    columns: tuple[str, ...]
    tokens: Mapping[str, Tokens]
    optional: tuple[str, ...] = ()


@dataclass(frozen=True)
class Sequences:
    """The layout of token sequences of any length, which reach the task as `input_ids` and `shift_labels`.

    Its token kinds are those of `count_loss_tokens`.
    """

    # This tokenizer encodes the rows that have `text` and no `input_ids`.
    tokenizer: str = "bytes"
    # A row is refused if it has a token id of this value or more.
    vocabulary: int | None = None
    # A row is refused if it is longer than this, after any truncation.
    longest: int | None = None
    # A longer row is cut to this length.
    truncate: int | None = None
    # With `auto`, only the answers count in a row that marks them. With `all`, every token but the padding counts.
    train_on: str = "auto"


Layout = Chunks | Table | Sequences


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
    """One embodiment's units, cameras and instruction.

    Its methods take chunks `[B, steps, width]`, and the raw states `[B, D]` at which those chunks start.
    """

    state: Normaliser
    # This applies after the current state has been subtracted from the `relative` dimensions.
    action: Normaliser
    # This applies to the difference between another state and the current one.
    change: Normaliser
    # These dimensions of the action are learnt as offsets from the same dimensions of the current state.
    relative: list[int]
    # These dimensions of the action have a counterpart in the state, so commanding the state holds them still.
    held: list[int]
    mean_action: list[float]
    cameras: list[str]
    # This is the robot's instruction if it has only one, and None if it has several.
    text: str | None
    # This is the number of a chunk's steps in a second.
    hz: float | None

    def normalise_actions(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore", over="ignore"):
            if self.relative:
                actions = actions - self._action_origin(state)
            return self.action.normalise(actions)

    def restore_actions(self, chunk: np.ndarray, state: np.ndarray) -> np.ndarray:
        return self.action.restore(chunk) + self._action_origin(state)

    def normalise_states(self, states: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Returns later states as normalised differences from the current state."""
        with np.errstate(invalid="ignore", over="ignore"):
            return self.change.normalise(states - state[:, None])

    def restore_states(self, chunk: np.ndarray, state: np.ndarray) -> np.ndarray:
        return self.change.restore(chunk) + state[:, None]

    def normalise_history(self, states: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Returns earlier states as scaled differences from the current state, which are zero for a robot at rest."""
        # Adding the mean change cancels the subtraction of it in `normalise_states`.
        return self.normalise_states(states + np.array(self.change.mean, np.float32), state)

    def hold(self, state: np.ndarray) -> np.ndarray:
        """Returns the action `[B, 1, A]` that commands no movement. It is NaN for a robot that has no such action."""
        action = np.tile(np.array(self.mean_action, np.float32), (len(state), 1, 1))
        action[:, 0, self.held] = state[:, self.held]
        return action if self.held else action * np.nan

    def _action_origin(self, state: np.ndarray) -> np.ndarray:
        """Returns `[B, 1, A]` values that equal the state in the `relative` dimensions, and are zero in the rest."""
        origin = np.zeros((len(state), 1, self.action.width), np.float32)
        origin[:, 0, self.relative] = state[:, self.relative]
        return origin


class Column(BaseModel, frozen=True):
    """The shape and type of one sample of a column. For sequences, the shape is that of the longest."""

    shape: tuple[int, ...]
    dtype: str


class DataSpec(BaseModel, frozen=True):
    """Describes all of a job's data. A batch's tags are indices into the first four lists."""

    sources: list[str]
    embodiments: list[str]
    modes: list[str] = []
    texts: list[str] = []
    columns: dict[str, Column] = {}
    # The keys are the names of embodiments.
    robots: dict[str, Robot] = {}
    # This is one more than the highest token id in the data.
    vocabulary: int = 0
