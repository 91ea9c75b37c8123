"""Where an inspection's results go."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from raytrain_app.data.robot import normalise
from raytrain_app.data.robot.statistics import format_ranges


@dataclass(frozen=True)
class Findings:
    info: Callable[[str], None]
    warn: Callable[[str], None]
    entry: dict[str, Any]  # for data.sources


class Values:
    """One column, seen a part at a time in bounded memory: its bad rows, and an even sample of all of them."""

    def __init__(self) -> None:
        self.rows = self.bad = 0
        self.first_bad = ""
        self._parts: list[np.ndarray] = []
        self._kept, self._spacing = 0, 1

    def add(self, values: np.ndarray, name: Callable[[int], str]) -> None:
        bad = np.flatnonzero(~np.isfinite(values).all(1))
        if len(bad) and not self.bad:
            self.first_bad = name(int(bad[0]))
        self._parts.append(values[-self.rows % self._spacing :: self._spacing].copy())
        self.rows, self.bad, self._kept = (
            self.rows + len(values),
            self.bad + len(bad),
            self._kept + len(self._parts[-1]),
        )
        while self._kept > normalise.MAX_ROWS:
            self._parts, self._spacing = [self.sample()[::2].copy()], 2 * self._spacing
            self._kept = len(self._parts[0])

    def sample(self) -> np.ndarray:
        return np.concatenate(self._parts)

    def faults(self, name: str) -> list[str]:
        sample = self.sample()
        fit = normalise.fit(sample)
        with np.errstate(invalid="ignore", over="ignore"):
            distances = np.nan_to_num(np.abs(fit.normaliser.normalise(sample)), posinf=0).max(0)
        rare = [
            each for each in np.flatnonzero(distances > 0.99 * normalise.LIMIT).tolist() if each not in fit.glitched
        ]
        kinds = {
            "are constant": fit.normaliser.constant,
            "have outliers far beyond all their other values, which are clipped": fit.glitched,
            "are mostly idle, with rare outliers that set their scale": rare,
        }
        lines = [
            f"{name}: dimensions {format_ranges(dimensions)} {text}."
            for text, dimensions in kinds.items()
            if dimensions
        ]
        bad = f"{name}: NaN or infinity in {self.bad:,} of {self.rows:,} rows, first at {self.first_bad}."
        return lines + [f"{bad} Training drops and names those samples."] * bool(self.bad)
