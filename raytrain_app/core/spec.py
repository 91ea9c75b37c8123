"""What a task asks of the data, and what it is told about the data."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from pydantic import BaseModel

# Whether each mode is shown the later states, is asked for the actions, and is asked for the later states.
MODES = {
    "policy": (False, True, False),
    "forward_dynamics": (False, False, True),
    "inverse_dynamics": (True, True, False),
    "wam": (False, True, True),
}


@dataclass(frozen=True)
class Chunks:
    """Robot episodes, read as a `state` and the next `horizon` steps of `action`, with the token kind `action`.

    The other fields are the `policy` task's keys of the same names.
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
        return list(self.modes) != ["policy"]


@dataclass(frozen=True)
class Tokens:
    """A token kind: the elements of `column`, less those equal to `ignore` or ruled out by the optional `mask`."""

    column: str
    mask: str | None = None
    ignore: int | None = None


@dataclass(frozen=True)
class Table:
    """Rows of a table, whose columns reach the task as they are."""

    columns: tuple[str, ...]
    tokens: Mapping[str, Tokens]
    optional: tuple[str, ...] = ()


@dataclass(frozen=True)
class Sequences:
    """Token sequences of any lengths, as `input_ids` and `shift_labels`, with the kinds of `count_loss_tokens`."""

    tokenizer: str = "bytes"  # for rows that have `text` and no `input_ids`
    vocabulary: int | None = None  # a row with an id this large is refused
    longest: int | None = None  # and so is a longer one,
    truncate: int | None = None  # unless it is cut to this length


Layout = Chunks | Table | Sequences


class Normaliser(BaseModel, frozen=True):
    """One vector's map between raw units and the model's. Training and inference share it."""

    mean: list[float]
    scale: list[float]
    limit: float
    constant: list[int] = []  # nothing was learnt of these, so they become 0 and are restored exactly

    @property
    def width(self) -> int:
        return len(self.mean)

    def normalise(self, raw: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            values = (raw - np.array(self.mean, np.float32)) / np.array(self.scale, np.float32)
            if self.constant:
                values[..., self.constant] *= 0
        if values.size and -self.limit <= values.min() and values.max() <= self.limit:
            return values
        # An infinity is a fault for the guard to name, and must not be clipped into looking healthy.
        return np.where(np.isfinite(raw), np.clip(values, -self.limit, self.limit), raw)

    def restore(self, values: np.ndarray) -> np.ndarray:
        scale = np.array(self.scale, np.float32)
        scale[self.constant] = 0
        return values[..., : self.width] * scale + np.array(self.mean, np.float32)


class Robot(BaseModel, frozen=True):
    """Its methods take chunks `[B, steps, width]`, and the raw states `[B, D]` that they start from."""

    state: Normaliser
    action: Normaliser  # after the state is taken from the `relative` dimensions
    change: Normaliser  # of the state, within a chunk
    relative: list[int]
    held: list[int]  # the action's dimensions that have one in the state to hold
    mean_action: list[float]
    cameras: list[str]
    text: str | None  # its instruction, if it has only one
    hz: float | None  # steps of a chunk in a second

    def normalise_actions(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore", over="ignore"):
            return self.action.normalise(actions - self._anchor(state) if self.relative else actions)

    def restore_actions(self, chunk: np.ndarray, state: np.ndarray) -> np.ndarray:
        return self.action.restore(chunk) + self._anchor(state)

    def normalise_states(self, states: np.ndarray, state: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore", over="ignore"):
            return self.change.normalise(states - state[:, None])

    def restore_states(self, chunk: np.ndarray, state: np.ndarray) -> np.ndarray:
        return self.change.restore(chunk) + state[:, None]

    def normalise_history(self, states: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Zero for a robot at rest."""
        return self.normalise_states(states + np.array(self.change.mean, np.float32), state)

    def hold(self, state: np.ndarray) -> np.ndarray:
        """The action that asks for no movement, `[B, 1, A]`. It is NaN for a robot that has none."""
        action = np.tile(np.array(self.mean_action, np.float32), (len(state), 1, 1))
        action[:, 0, self.held] = state[:, self.held]
        return action if self.held else action * np.nan

    def _anchor(self, state: np.ndarray) -> np.ndarray:
        anchor = np.zeros((len(state), 1, self.action.width), np.float32)
        anchor[:, 0, self.relative] = state[:, self.relative]
        return anchor


class Column(BaseModel, frozen=True):
    shape: tuple[int, ...]  # of one sample; for a sequence, of the longest
    dtype: str


class DataSpec(BaseModel, frozen=True):
    """A batch's tags are positions in these lists."""

    sources: list[str]
    embodiments: list[str]
    modes: list[str] = []
    texts: list[str] = []
    columns: dict[str, Column] = {}
    robots: dict[str, Robot] = {}  # by embodiment
    vocabulary: int = 0  # one more than the highest token id
