"""A run's metrics and incidents, read in bounded memory however long it was."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raytrain_app.telemetry import jsonl
from raytrain_app.telemetry.publisher import INCIDENTS, METRICS

_POINTS = 500
_CHARTED = ("train/loss", "val/loss", "train_stats_loss/", "val_stats_loss/", "ofu", "train/mfu", "time")
_MOST_NAMES = 200_000


@dataclass
class History:
    latest: dict[str, float] = field(default_factory=dict)
    # Per key and stretch of steps: the sum of the steps, the sum of the values, and their number.
    bins: dict[str, dict[int, list[float]]] = field(default_factory=lambda: defaultdict(dict))
    incidents: Counter[tuple[str, str]] = field(default_factory=Counter)
    marks: dict[tuple[str | None, str], dict[int, int]] = field(default_factory=lambda: defaultdict(dict))
    dropped: Counter[tuple[Any, ...]] = field(default_factory=Counter)

    @classmethod
    def read(cls, folder: Path, steps: int) -> "History":
        history, width = cls(), max(1, steps // _POINTS)
        for row in jsonl.read(folder / METRICS):
            history.latest |= row
            for key in (key for key in row if key.startswith(_CHARTED)):
                sums = history.bins[key].setdefault(row["global_step"] // width, [0, 0, 0])
                sums[:] = sums[0] + row["global_step"], sums[1] + row[key], sums[2] + 1
        for each in jsonl.read(folder / INCIDENTS):
            history.incidents[each["kind"], each["action"]] += 1
            named = each["samples"] if each["action"] in ("dropped", "skipped") else []
            # None is the whole run. A source's own chart gets the incidents that cost it samples.
            for source in {None, *(sample["source"] for sample in named)}:
                history.marks[source, each["action"]][each["step"] // width] = each["step"]
            for sample in named:
                name = (sample["source"], sample["index"], sample.get("episode"), sample.get("frame"), each["kind"])
                if name in history.dropped or len(history.dropped) < _MOST_NAMES:
                    history.dropped[name] += 1
        return history

    def series(self, key: str) -> list[tuple[float, float]]:
        return [(steps / count, values / count) for steps, values, count in self.bins.get(key, {}).values()]

    def mean(self, key: str) -> float | None:
        """Over the rows that have it."""
        bins = self.bins.get(key, {}).values()
        return sum(each[1] for each in bins) / sum(each[2] for each in bins) if bins else None
