"""Statistics that constant dimensions, glitches and NaNs cannot spoil."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raytrain_app.core.spec import Normaliser

LIMIT = 10.0  # no normalised value is larger
MAX_ROWS = 200_000  # statistics come from an even sample of at most this many


@dataclass(frozen=True)
class Fit:
    normaliser: Normaliser
    glitched: list[int]
    mean: list[float]
    span: list[float]


def fit(values: np.ndarray, kind: str = "mean_std", plausible: Sequence[float] | None = None) -> Fit:
    """A centre and a scale for each column of `[rows, width]`.

    Glitches, far beyond all the other values, are left out and will be clipped. A dimension that is mostly idle
    gets a scale wide enough to keep its rare, real values within the limit. A constant one gets scale 1.
    No value within ±`plausible` is a glitch.
    """
    means, spans, centres, scales, constant, glitched = [], [], [], [], [], []
    for dimension, column in enumerate(values.T):
        finite = np.sort(column[np.isfinite(column)]).astype(np.float64)
        kept = _without_glitches(finite) if len(finite) else np.zeros(1)
        if plausible and len(finite):
            kept = finite[((finite >= kept[0]) & (finite <= kept[-1])) | (np.abs(finite) <= plausible[dimension])]
        centre, spread = kept.mean(), kept.std()
        spans.append(float(kept[-1] - kept[0]))
        means.append(float(centre))
        if kind != "mean_std":
            low, high = np.quantile(kept, (0.01, 0.99) if kind == "quantile" else (0, 1))
            centre, spread = (low + high) / 2, (high - low) / 2
        reach = max(centre - kept[0], kept[-1] - centre)
        if len(kept) < len(finite):
            glitched.append(dimension)
        if is_constant := reach <= _resolution(centre):
            constant.append(dimension)
        centres.append(float(centre))
        scales.append(1.0 if is_constant else float(max(spread, reach / LIMIT)))
    return Fit(Normaliser(mean=centres, scale=scales, limit=LIMIT, constant=constant), glitched, means, spans)


def _resolution(value: float) -> float:
    return 1e-6 * max(1.0, abs(value))


def _without_glitches(ordered: np.ndarray) -> np.ndarray:
    if len(ordered) < 20:
        return ordered
    # Ten spans beyond all but the rarest values, or, for a sentinel that recurs, a thousand beyond the bulk.
    for tail, spans in ((0.001, 10), (0.02, 1000)):
        cut = max(1, int(len(ordered) * tail))
        low, high = ordered[cut], ordered[-1 - cut]
        # With no spread to judge by, only what dwarfs the resting value is a glitch: a gripper may close rarely.
        margin = spans * (high - low) if high - low > _resolution(low) else 1000 * max(1.0, abs(low))
        ordered = ordered[(ordered >= low - margin) & (ordered <= high + margin)]
    return ordered
