"""Reads a run's metrics and incidents in bounded memory, however long the run was.

The steps are divided into bins of equal width. A curve keeps one point for each bin, and so does each kind of mark.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from raytrain_app.telemetry import jsonl
from raytrain_app.telemetry.publisher import INCIDENTS_FILE, METRICS_FILE, RUN_INCIDENT_KINDS
from raytrain_app.telemetry.stats import Row

# The bins are as wide as is needed for about this many points on a curve.
_POINTS_PER_CURVE = 500
# Only the metrics whose keys start with one of these are binned. Of the others, only the last value is kept.
_BINNED_PREFIXES = ("train/loss", "val/loss", "train_stats_loss/", "val_stats_loss/", "ofu", "train/mfu", "time")
_BINNED_KEYS = ("sim/success", "sim/success_low", "sim/success_high")
_MAX_DROPPED_SAMPLES = 200_000
_MAX_RUN_INCIDENTS = 50


class DroppedSample(NamedTuple):
    """A sample that was dropped, or for which a step was skipped. A row of a table has no episode or frame."""

    source: str
    row: int
    episode: int | None
    frame: int | None
    kind: str


@dataclass
class _Bin:
    """The sums over those rows of metrics.jsonl that fall into one bin and have one key."""

    step_sum: float = 0
    value_sum: float = 0
    count: int = 0


class History:
    """What the report needs from metrics.jsonl and incidents.jsonl."""

    def __init__(self, steps: int, monitor: str = "") -> None:
        self._monitor = monitor
        # The last value of every metric.
        self.latest: Row = {}
        # The number of incidents, by kind and action.
        self.incident_counts: Counter[tuple[str, str]] = Counter()
        self.drop_counts: Counter[DroppedSample] = Counter()
        # This says why each unreadable sample of `drop_counts` last failed.
        self.read_errors: dict[DroppedSample, str] = {}
        # These are the latest lost workers, outages and divergences, and the number of all of them.
        self.run_incidents: deque[jsonl.Record] = deque(maxlen=_MAX_RUN_INCIDENTS)
        self.run_incident_count = 0
        self._bin_width = max(1, steps // _POINTS_PER_CURVE)
        # The bins of each metric, by key and then by the bin's number.
        self._bins: dict[str, dict[float, _Bin]] = defaultdict(lambda: defaultdict(_Bin))
        # The step of the last incident in each bin, by source and action. The source None stands for the whole run.
        self._incident_steps: dict[tuple[str | None, str], dict[int, int]] = defaultdict(dict)

    @classmethod
    def read(cls, folder: Path, steps: int, monitor: str = "") -> "History":
        """Reads the files of a run that has taken `steps` steps. The metric `monitor` gets a curve too."""
        history = cls(steps, monitor)
        for row in jsonl.read(folder / METRICS_FILE):
            history._add_row(row)
        for incident in jsonl.read(folder / INCIDENTS_FILE):
            history._add_incident(incident)
        return history

    def series(self, key: str) -> list[tuple[float, float]]:
        """Returns a metric's curve, as the mean step and the mean value of each bin."""
        bins = self._bins.get(key, {}).values()
        return [(sums.step_sum / sums.count, sums.value_sum / sums.count) for sums in bins]

    def mean(self, key: str) -> float | None:
        """Returns a metric's mean over the rows that have it, or None if none does."""
        bins = self._bins.get(key, {}).values()
        if not bins:
            return None
        return sum(sums.value_sum for sums in bins) / sum(sums.count for sums in bins)

    def incident_steps(self, sources: Collection[str] | None = None) -> dict[str, list[int]]:
        """Returns the steps to mark on a chart, by action in alphabetical order.

        With `sources`, only the incidents that cost one of those sources a sample are included.
        """
        wanted_sources: Collection[str | None] = [None] if sources is None else sources
        steps_by_action: dict[str, list[int]] = defaultdict(list)
        for (source, action), steps_by_bin in self._incident_steps.items():
            if source in wanted_sources:
                steps_by_action[action].extend(steps_by_bin.values())
        return dict(sorted(steps_by_action.items()))

    def _add_row(self, row: Row) -> None:
        self.latest |= row
        step = row["global_step"]
        for key, value in row.items():
            if key.startswith(_BINNED_PREFIXES) or key in (self._monitor, *_BINNED_KEYS):
                sums = self._bins[key][step // self._bin_width]
                sums.step_sum += step
                sums.value_sum += value
                sums.count += 1

    def _add_incident(self, incident: jsonl.Record) -> None:
        step = incident["step"]
        action = incident["action"]
        self.incident_counts[incident["kind"], action] += 1
        if incident["kind"] in RUN_INCIDENT_KINDS:
            self.run_incidents.append(incident)
            self.run_incident_count += 1
        # Other incidents may name samples too, but those samples were still trained on.
        samples = incident["samples"] if action in ("dropped", "skipped") else []
        sources = {sample["source"] for sample in samples}
        for source in (None, *sources):
            self._incident_steps[source, action][step // self._bin_width] = step
        for sample in samples:
            dropped = DroppedSample(
                source=sample["source"],
                row=sample["index"],
                episode=sample.get("episode"),
                frame=sample.get("frame"),
                kind=incident["kind"],
            )
            if dropped in self.drop_counts or len(self.drop_counts) < _MAX_DROPPED_SAMPLES:
                self.drop_counts[dropped] += 1
                if dropped.kind == "unreadable":
                    self.read_errors[dropped] = incident["detail"]
