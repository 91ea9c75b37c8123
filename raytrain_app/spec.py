"""What a task asks of the data, and what it is told about the data."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel


@dataclass(frozen=True)
class Chunks:
    """Robot episodes, read as a `state` and the next `horizon` steps of `action`, with the token kind `action`."""

    horizon: int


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

    @property
    def width(self) -> int:
        return len(self.mean)

    def normalise(self, raw: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            values = (raw - np.array(self.mean, np.float32)) / np.array(self.scale, np.float32)
        # An infinity is a fault for the guard to name, and must not be clipped into looking healthy.
        return np.where(np.isfinite(raw), np.clip(values, -self.limit, self.limit), raw)

    def restore(self, values: np.ndarray) -> np.ndarray:
        return values * np.array(self.scale, np.float32) + np.array(self.mean, np.float32)


class Robot(BaseModel, frozen=True):
    state: Normaliser
    action: Normaliser


class Column(BaseModel, frozen=True):
    shape: tuple[int, ...]  # of one sample; for a sequence, of the longest
    dtype: str


class DataSpec(BaseModel, frozen=True):
    """A batch's tags are positions in these lists."""

    sources: list[str]
    embodiments: list[str]
    modes: list[str] = []
    columns: dict[str, Column] = {}
    robots: dict[str, Robot] = {}  # by embodiment
    vocabulary: int = 0  # one more than the highest token id
