"""Which rows are held out. It does not depend on `run.seed`, so runs on the same data can be compared."""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from raytrain_app.utils.hashing import keyed_hash, permute


@dataclass(frozen=True)
class Ranges:
    """Whole episodes."""

    starts: np.ndarray
    before: np.ndarray  # the rows of this part before each, and then all of them

    @classmethod
    def of(cls, starts: np.ndarray, lengths: np.ndarray) -> "Ranges":
        return cls(starts, np.concatenate([[0], np.cumsum(lengths)]))

    def __len__(self) -> int:
        return int(self.before[-1])

    def rows(self, positions: np.ndarray) -> np.ndarray:
        which = np.searchsorted(self.before, positions, side="right") - 1
        return self.starts[which] + positions - self.before[which]


@dataclass(frozen=True)
class Scattered:
    """A stretch of a fixed shuffle of a table's rows. A regular stride could fall in step with the rows' order."""

    total: int
    first: int
    count: int

    def __len__(self) -> int:
        return self.count

    def rows(self, positions: np.ndarray) -> np.ndarray:
        return positions if self.count == self.total else permute(self.first + positions, self.total, keyed_hash(0))


Part = Ranges | Scattered


def split_episodes(starts: np.ndarray, share: float) -> tuple[Part, Part]:
    """Training and validation parts. Held-out episodes are evenly spaced: at 0.1, the 10th, the 20th and so on."""
    fraction = Fraction(share).limit_denominator(10**6)
    held = np.diff(np.arange(len(starts)) * fraction.numerator // fraction.denominator) > 0
    if share and len(held) > 1 and not held.any():
        held[-1] = True
    held[0] = False
    starts, lengths = starts[:-1], np.diff(starts)
    return Ranges.of(starts[~held], lengths[~held]), Ranges.of(starts[held], lengths[held])


def split_rows(total: int, share: float) -> tuple[Part, Part]:
    held = min(total - 1, max(1, round(total * share))) if share else 0
    return Scattered(total, held, total - held), Scattered(total, 0, held)
