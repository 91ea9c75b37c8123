"""Fits a normaliser that constant dimensions, glitches and NaNs cannot spoil.

A glitch is a value far beyond all the others of its dimension, such as a sensor's error code.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raytrain_app.core.robot import Normaliser, Summary

# Normalised values are clipped to plus or minus this.
LIMIT = 10.0
# Statistics come from an evenly spaced sample of at most this many rows.
MAX_ROWS = 200_000

# The `quantile` normalisation maps these quantiles to -1 and 1, as `min_max` does the minimum and the maximum.
_QUANTILES = (0.01, 0.99)
_RELATIVE_RESOLUTION = 1e-6
_MIN_VALUES_TO_FIND_GLITCHES = 20
# Each pair is a fraction of the values to set aside at both ends, and how many times the span of the rest a glitch lies
# beyond them. The first pair finds rare glitches. The second finds a sentinel value, which recurs but is far larger.
_GLITCH_RULES = ((0.001, 10), (0.02, 1000))
# In a dimension at rest, a glitch differs from the resting value by this many times that value's size.
_RESTING_GLITCH_FACTOR = 1000


@dataclass(frozen=True)
class FitResult:
    """A normaliser, and what else was learnt of each dimension while fitting it."""

    normaliser: Normaliser
    # The dimensions that have glitches.
    glitched: list[int]
    # Each dimension's mean, and its maximum less its minimum. Both leave the glitches out.
    means: list[float]
    spans: list[float]
    summary: Summary


@dataclass(frozen=True)
class _DimensionFit:
    centre: float
    scale: float
    mean: float
    std: float
    low: float
    high: float
    is_constant: bool
    has_glitches: bool


def fit(values: np.ndarray, kind: str = "mean_std", plausible_bounds: Sequence[float] | None = None) -> FitResult:
    """Finds a centre and a scale for each dimension of `values`, which has the shape `[rows, width]`.

    Glitches are left out, and will be clipped. A value is never a glitch if its magnitude is within its dimension's
    element of `plausible_bounds`.
    """
    fits = []
    for dimension, column in enumerate(values.T):
        plausible_bound = plausible_bounds[dimension] if plausible_bounds else None
        fits.append(_fit_dimension(column, kind, plausible_bound))
    normaliser = Normaliser(
        mean=[result.centre for result in fits],
        scale=[result.scale for result in fits],
        limit=LIMIT,
        constant=[dimension for dimension, result in enumerate(fits) if result.is_constant],
    )
    return FitResult(
        normaliser=normaliser,
        glitched=[dimension for dimension, result in enumerate(fits) if result.has_glitches],
        means=[result.mean for result in fits],
        spans=[result.high - result.low for result in fits],
        summary=Summary(
            mean=[result.mean for result in fits],
            std=[result.std for result in fits],
            low=[result.low for result in fits],
            high=[result.high for result in fits],
        ),
    )


def without_glitches(column: np.ndarray) -> np.ndarray:
    """Returns one dimension's finite values that are not glitches, in ascending order. It returns at least one."""
    return _select_inliers(np.sort(column[np.isfinite(column)]).astype(np.float64), plausible_bound=None)


def _fit_dimension(column: np.ndarray, kind: str, plausible_bound: float | None) -> _DimensionFit:
    finite = np.sort(column[np.isfinite(column)]).astype(np.float64)
    inliers = _select_inliers(finite, plausible_bound)
    minimum = inliers[0]
    maximum = inliers[-1]
    mean = inliers.mean()
    std = inliers.std()
    if kind == "mean_std":
        centre = mean
        spread = std
    else:
        low, high = np.quantile(inliers, _QUANTILES if kind == "quantile" else (0, 1))
        centre = (low + high) / 2
        spread = (high - low) / 2

    max_deviation = max(centre - minimum, maximum - centre)
    is_constant = bool(max_deviation <= _resolution(centre))
    # A dimension that is mostly idle has a tiny spread. Its scale is widened so that its rare values are not clipped.
    scale = 1.0 if is_constant else max(spread, max_deviation / LIMIT)
    return _DimensionFit(
        centre=float(centre),
        scale=float(scale),
        mean=float(mean),
        std=0.0 if is_constant else float(std),
        low=float(minimum),
        high=float(maximum),
        is_constant=is_constant,
        has_glitches=len(inliers) < len(finite),
    )


def _select_inliers(sorted_values: np.ndarray, plausible_bound: float | None) -> np.ndarray:
    """Returns the values from which the statistics come. A dimension without any values is treated as a constant 0."""
    if not len(sorted_values):
        return np.zeros(1)
    inliers = _remove_glitches(sorted_values)
    if plausible_bound is None:
        return inliers
    is_inlier = (sorted_values >= inliers[0]) & (sorted_values <= inliers[-1])
    is_plausible = np.abs(sorted_values) <= plausible_bound
    return sorted_values[is_inlier | is_plausible]


def _remove_glitches(sorted_values: np.ndarray) -> np.ndarray:
    if len(sorted_values) < _MIN_VALUES_TO_FIND_GLITCHES:
        return sorted_values
    for tail_fraction, span_factor in _GLITCH_RULES:
        tail_count = max(1, int(len(sorted_values) * tail_fraction))
        low = sorted_values[tail_count]
        high = sorted_values[-1 - tail_count]
        if high - low > _resolution(low):
            margin = span_factor * (high - low)
        else:
            # There is no spread to judge by. A gripper may close only rarely, so a rare value need not be a glitch.
            margin = _RESTING_GLITCH_FACTOR * max(1.0, abs(low))
        sorted_values = sorted_values[(sorted_values >= low - margin) & (sorted_values <= high + margin)]
    return sorted_values


def _resolution(value: float) -> float:
    """Returns the largest difference from `value` that is taken for rounding error."""
    return _RELATIVE_RESOLUTION * max(1.0, abs(value))
