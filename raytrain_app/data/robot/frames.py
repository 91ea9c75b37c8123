"""Takes evenly spaced samples of a robot's frames, from which it is described."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raytrain_app.data.source import PreparedSource
from raytrain_app.data.split import Subset

VECTORS = ("state", "action")
# An embodiment's conventions are judged from about this many frames, and from no fewer than `_MIN_ROWS` of a source.
_SURVEY_ROWS = 20_000
_MIN_ROWS = 500


@dataclass(frozen=True)
class FrameSample:
    """Some frames. Each also has an action from some way into its chunk, and the state after that action."""

    state: np.ndarray
    action: np.ndarray
    later_action: np.ndarray
    later_state: np.ndarray
    # The distinct instructions of the frames.
    texts: set[str]


class Steps(NamedTuple):
    """One vector at some frames, and at the frame after each. An episode's last frame is followed by itself."""

    values: np.ndarray
    following: np.ndarray

    def column(self, dimension: int) -> "Steps":
        return Steps(self.values[:, dimension], self.following[:, dimension])


# This holds one source's steps under `state` and `action`.
Survey = dict[str, Steps]


def sample_frames(sources: Sequence[PreparedSource], horizon: int, max_rows: int) -> FrameSample:
    """Samples the training frames, or the held-out frames if no source is trained on."""
    subsets = [source.training for source in sources]
    if not any(map(len, subsets)):
        subsets = [source.validation for source in sources]
    spacing = max(1.0, sum(map(len, subsets)) / max_rows)
    samples = [
        _sample_source(source, subset, spacing=spacing, horizon=horizon)
        for source, subset in zip(sources, subsets, strict=True)
        if len(subset)
    ]
    return FrameSample(
        state=np.concatenate([sample.state for sample in samples]),
        action=np.concatenate([sample.action for sample in samples]),
        later_action=np.concatenate([sample.later_action for sample in samples]),
        later_state=np.concatenate([sample.later_state for sample in samples]),
        texts={text for sample in samples for text in sample.texts},
    )


def survey_sources(sources: Sequence[PreparedSource]) -> list[Survey]:
    """Samples each source. Held-out frames count too, since they are stored by the same conventions."""
    surveys = []
    for source in sources:
        count = min(source.store.rows, max(_MIN_ROWS, _SURVEY_ROWS // len(sources)))
        rows = np.linspace(0, source.store.rows - 1, count).round().astype(int)
        next_rows = np.minimum(rows + 1, _last_rows(source, rows))
        surveys.append({vector: Steps(source.read(vector, rows), source.read(vector, next_rows)) for vector in VECTORS})
    return surveys


def join_steps(surveys: Sequence[Survey], vector: str) -> Steps:
    return Steps(
        values=np.concatenate([survey[vector].values for survey in surveys]),
        following=np.concatenate([survey[vector].following for survey in surveys]),
    )


def _sample_source(source: PreparedSource, subset: Subset, spacing: float, horizon: int) -> FrameSample:
    # Stopping half a row early keeps rounding error from giving a position past the end.
    positions = np.arange(0, len(subset) - 0.5, spacing).astype(int)
    rows = subset.rows(positions)
    last_rows = _last_rows(source, rows)
    # The frames cycle through the steps of a chunk, so that the sample covers every step equally.
    steps_ahead = np.arange(len(rows)) % horizon
    later_rows = rows + steps_ahead * source.stride
    return FrameSample(
        state=source.read("state", rows),
        action=source.read("action", rows),
        later_action=source.read("action", np.minimum(later_rows, last_rows)),
        later_state=source.read("state", np.minimum(later_rows + source.stride, last_rows)),
        texts={source.texts[code] for code in np.unique(source.store.arrays["#text"][rows])},
    )


def _last_rows(source: PreparedSource, rows: np.ndarray) -> np.ndarray:
    episode_starts = source.store.episode_starts
    return episode_starts[np.searchsorted(episode_starts, rows, side="right")] - 1
