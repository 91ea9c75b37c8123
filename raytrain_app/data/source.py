"""One source of a job, prepared and split."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from raytrain_app.data.split import Part, Scattered, split_episodes, split_rows
from raytrain_app.data.store import Store

_SCAN_ROWS = 1 << 20


@dataclass(frozen=True)
class PreparedSource:
    name: str
    embodiment: str  # of the rows that name none themselves
    store: Store
    training: Part
    validation: Part
    # Of a robot's:
    cameras: Mapping[str, Store] = field(default_factory=dict)
    texts: Sequence[str] = ()  # behind the store's codes
    stride: int = 1
    rate: float | None = None  # strides in a second
    relative: Sequence[int] | None = None  # None to choose

    @classmethod
    def of(cls, name: str, embodiment: str, store: Store, held_out: float) -> "PreparedSource":
        if held_out == 1:
            return cls(name, embodiment, store, Scattered(store.rows, 0, 0), Scattered(store.rows, 0, store.rows))
        if "#episode" in store.columns:
            return cls(name, embodiment, store, *split_episodes(store.episode_starts, held_out))
        return cls(name, embodiment, store, *split_rows(store.rows, held_out))

    def labels(self, tag: str) -> list[str]:
        """The names behind this store's codes for `embodiment` or `mode`."""
        default = self.embodiment if tag == "embodiment" else ""
        return [label or default for label in self.store.labels.get(f"#{tag}", [""])]

    def mix(self, tag: str) -> Counter[str]:
        """How many training rows have each `embodiment` or `mode`."""
        labels = self.labels(tag)
        counts = np.array([len(self.training)])
        if len(labels) > 1:
            counts = np.zeros(len(labels), np.int64)
            for first in range(0, len(self.training), _SCAN_ROWS):
                rows = self.training.rows(np.arange(first, min(first + _SCAN_ROWS, len(self.training))))
                counts += np.bincount(self.store.arrays[f"#{tag}"][rows], minlength=len(labels))
        mix: Counter[str] = Counter()
        for label, count in zip(labels, counts.tolist(), strict=True):
            mix[label] += count
        return mix
