"""Lists what the training rows show a model, so that `predict` can warn of anything else."""

from collections.abc import Iterator, Sequence

import numpy as np

from raytrain_app.data.source import PreparedSource
from raytrain_app.data.split import EpisodeSubset


def trained_instructions(sources: Sequence[PreparedSource]) -> list[str]:
    texts: set[str] = set()
    for source in sources:
        is_seen = np.zeros(len(source.texts), bool)
        for rows in _trained_rows(source):
            is_seen[source.store.arrays["#text"][rows]] = True
        texts.update(source.texts[code] for code in np.flatnonzero(is_seen).tolist())
    return sorted(texts)


def masked_cameras(sources: Sequence[PreparedSource], cameras: Sequence[str]) -> list[str]:
    """Returns those of the cameras that lack a frame in some training row."""
    return sorted(key for key in cameras if any(_lacks_frames(source, key) for source in sources))


def _lacks_frames(source: PreparedSource, camera: str) -> bool:
    store = source.cameras.get(camera)
    return any(store is None or not store.arrays["present"][rows].all() for rows in _trained_rows(source))


def _trained_rows(source: PreparedSource) -> Iterator[slice]:
    """Yields the rows of each episode that is trained on. A validation source has no such episodes."""
    training = source.training
    if source.is_sampled and isinstance(training, EpisodeSubset):
        for start, length in zip(training.start_rows, np.diff(training.start_positions), strict=True):
            yield slice(start, start + length)
