"""Finds faults in the values of a robot's state or action column."""

from collections.abc import Callable

import numpy as np

from raytrain_app.data.robot import normalise
from raytrain_app.data.robot.names import format_ranges

# The scale of a mostly idle dimension is widened until its largest value just fits within the limit.
# A normalised value beyond this fraction of the limit therefore shows that outliers set the scale.
_NEAR_LIMIT_FRACTION = 0.99


class ColumnSummary:
    """Summarises a column that is added a part at a time, in bounded memory.

    It counts the rows that are not finite, and keeps an evenly spaced subsample of all rows.
    """

    def __init__(self) -> None:
        self._rows = 0
        self._nonfinite_rows = 0
        self._first_nonfinite_row = ""
        # The subsample holds the rows whose number is a multiple of `_stride`.
        self._stride = 1
        self._subsample_parts: list[np.ndarray] = []
        self._subsample_rows = 0

    def add(self, values: np.ndarray, describe_row: Callable[[int], str]) -> None:
        """Adds the next `[rows, width]` of the column. `describe_row` names one of those rows for the user."""
        nonfinite_rows = np.flatnonzero(~np.isfinite(values).all(axis=1))
        if len(nonfinite_rows) and not self._nonfinite_rows:
            self._first_nonfinite_row = describe_row(int(nonfinite_rows[0]))
        self._nonfinite_rows += len(nonfinite_rows)

        first_kept_row = -self._rows % self._stride
        # Without the copy, the slice would keep all of `values` in memory.
        part = values[first_kept_row :: self._stride].copy()
        self._subsample_parts.append(part)
        self._subsample_rows += len(part)
        self._rows += len(values)
        while self._subsample_rows > normalise.MAX_ROWS:
            self._halve_subsample()

    def subsample(self) -> np.ndarray:
        return np.concatenate(self._subsample_parts)

    def describe_faults(self, name: str) -> list[str]:
        """Returns a warning for each kind of fault that the column has. `name` is the column's."""
        subsample = self.subsample()
        fitted = normalise.fit(subsample)
        with np.errstate(invalid="ignore", over="ignore"):
            magnitudes = np.abs(fitted.normaliser.normalise(subsample))
            max_magnitudes = np.nan_to_num(magnitudes, posinf=0).max(axis=0)
        near_limit = np.flatnonzero(max_magnitudes > _NEAR_LIMIT_FRACTION * normalise.LIMIT).tolist()
        mostly_idle = [dimension for dimension in near_limit if dimension not in fitted.glitched]
        dimensions_by_fault = {
            "are constant": fitted.normaliser.constant,
            "have outliers far beyond all their other values, which are clipped": fitted.glitched,
            "are mostly idle, with rare outliers that set their scale": mostly_idle,
        }

        warnings = []
        for fault, dimensions in dimensions_by_fault.items():
            if dimensions:
                warnings.append(f"{name}: dimensions {format_ranges(dimensions)} {fault}.")
        if self._nonfinite_rows:
            warnings.append(
                f"{name}: NaN or infinity in {self._nonfinite_rows:,} of {self._rows:,} rows, "
                f"first at {self._first_nonfinite_row}. Training drops and names those samples."
            )
        return warnings

    def _halve_subsample(self) -> None:
        halved = self.subsample()[::2].copy()
        self._subsample_parts = [halved]
        self._subsample_rows = len(halved)
        self._stride *= 2
