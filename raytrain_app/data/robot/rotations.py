"""Finds quaternions and rotation vectors that change sign while the rotation stays the same."""

import math
from typing import NamedTuple

import numpy as np

from raytrain_app.data.robot.frames import Steps
from raytrain_app.data.robot.names import Names, is_euler_angle

_NORM_TOLERANCE = 0.01
# Two rotations are opposite in sign if the cosine between their vectors is below the negative of this.
_MIN_COSINE = 0.9
# A rotation vector flips only as its length passes pi.
_MIN_FLIPPING_LENGTH = 0.9 * math.pi
# Its greatest length is then within these distances below and above pi.
_MAX_SHORTFALL = 0.05
_ROUNDING = 1e-4
# Values of opposite signs form two groups if none lies within this cosine of the plane between the groups.
_GROUP_GAP = 0.3
_MIN_DISTINCT_VALUES = 8
# With fewer vectors that are long enough to flip, they point opposite ways by chance too often.
_MIN_LONG_VECTORS = 8
# This many rows show that a dimension is too large to be part of a rotation.
_PROBE_ROWS = 100


class Flip(NamedTuple):
    kind: str
    dimensions: list[int]


def find_flips(steps: Steps, labels: Names) -> list[Flip]:
    """Returns the runs of neighbouring dimensions that hold a rotation with both of its signs."""
    is_finite = np.isfinite(steps.values).all(axis=1) & np.isfinite(steps.following).all(axis=1)
    values = steps.values[is_finite].astype(np.float64)
    following = steps.following[is_finite].astype(np.float64)
    if not len(values):
        return []
    # Either kind needs a dimension with both signs, which rules out most runs cheaply.
    extent = np.minimum(values.max(axis=0), -values.min(axis=0))
    typical_size = np.median(np.abs(values[:_PROBE_ROWS]), axis=0)
    flips = []
    used: set[int] = set()
    kinds = (("quaternion", 4, 0.4, _quaternion_flips), ("rotation vector", 3, 1.5, _rotation_vector_flips))
    for kind, size, min_extent, has_flips in kinds:
        for start in range(values.shape[1] - size + 1):
            run = slice(start, start + size)
            dimensions = list(range(start, start + size))
            if extent[run].max() < min_extent or not used.isdisjoint(dimensions):
                continue
            if typical_size[run].max() > math.pi + _ROUNDING:
                continue
            # Datasets also give these names to rotation vectors, so only a flip between two frames outweighs them.
            is_named_euler = bool(labels and any(map(is_euler_angle, labels[run])))
            if is_named_euler and not _reversals(values[:, run], following[:, run]).any():
                continue
            if has_flips(values[:, run], following[:, run]):
                flips.append(Flip(kind, dimensions))
                used.update(dimensions)
    return flips


def _quaternion_flips(values: np.ndarray, following: np.ndarray) -> bool:
    has_unit_norm = np.abs(_lengths(values) - 1) < _NORM_TOLERANCE
    return has_unit_norm.mean() > 1 - _NORM_TOLERANCE and _has_both_signs(values, following)


def _rotation_vector_flips(values: np.ndarray, following: np.ndarray) -> bool:
    lengths = _lengths(values)
    if not math.pi - _MAX_SHORTFALL < lengths.max() <= math.pi + _ROUNDING:
        return False
    # With one moving dimension this is a plain angle, and with a few values it is a set of switches.
    moving = sum(len(np.unique(column)) >= _MIN_DISTINCT_VALUES for column in values.T)
    is_long = lengths > _MIN_FLIPPING_LENGTH
    if is_long.sum() < _MIN_LONG_VECTORS:
        return False
    values = values[is_long]
    following = following[is_long]
    # Euler angles near a roll of pi look alike, but there only the roll changes sign.
    is_reversed = _reversals(values, following)
    is_minor = np.arange(3) != np.abs(values).mean(axis=0).argmax()
    before = values[is_reversed][:, is_minor]
    after = following[is_reversed][:, is_minor]
    return moving > 1 and (before * after).sum() <= 0 and _has_both_signs(values, following)


def _reversals(values: np.ndarray, following: np.ndarray) -> np.ndarray:
    """Returns which vectors point the opposite way in the next frame."""
    return (values * following).sum(axis=1) < -_MIN_COSINE * _lengths(values) * _lengths(following)


def _has_both_signs(values: np.ndarray, following: np.ndarray) -> bool:
    """Looks for a flip between two frames, and then for episodes that keep to opposite signs."""
    if _reversals(values, following).any():
        return True
    directions = values / _lengths(values)[:, None]
    _, axes = np.linalg.eigh(directions.T @ directions)
    cosines = directions @ axes[:, -1]
    return cosines.min() < -_MIN_COSINE and cosines.max() > _MIN_COSINE and np.abs(cosines).min() > _GROUP_GAP


def _lengths(vectors: np.ndarray) -> np.ndarray:
    return np.maximum(np.sqrt(np.einsum("ij,ij->i", vectors, vectors)), np.finfo(float).tiny)
