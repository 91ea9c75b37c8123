"""Where each rank's time goes, and which rank holds the others up."""

from collections.abc import Sequence

import numpy as np

from raytrain_app.core.metrics import RankMetrics
from raytrain_app.telemetry.stats import Row

PARTS = ("data_wait", "compute", "communication")
_RANKS_IN_FULL = 16
_EVIDENCE_S = 20.0  # no rank is named on less
_STRAGGLING, _STARVED = 1.5, 0.2


class Pace:
    def __init__(self) -> None:
        self._seconds = np.zeros((0, len(PARTS)))

    def row(self, reports: Sequence[RankMetrics]) -> tuple[Row, dict[str, str]]:
        """The window's figures, and a warning, by topic, for each rank that it names."""
        seconds = np.array([[report.seconds.get(part, 0.0) for part in PARTS] for report in reports])
        if not reports[0].train or not seconds.sum(1).all():
            return {}, {}
        shares = 100 * seconds / seconds.sum(1, keepdims=True)
        row: Row = {}
        for part, column in zip(PARTS, shares.T, strict=True):
            row |= {f"time/{part}": float(column.mean()), f"time/{part}_max": float(column.max())}
            if len(reports) <= _RANKS_IN_FULL:
                row |= {f"time_rank/{rank}_{part}": float(share) for rank, share in enumerate(column)}
        row["time/slowest_rank"] = int(seconds[:, 1].argmax())
        row["time/most_starved_rank"] = int(seconds[:, 0].argmax())
        self._seconds = seconds + (self._seconds if self._seconds.shape == seconds.shape else 0)
        return row, self._judge(reports) if self._seconds[0].sum() >= _EVIDENCE_S else {}

    def _judge(self, reports: Sequence[RankMetrics]) -> dict[str, str]:
        (waiting, computing, _), whole = self._seconds.T, self._seconds.sum(1)
        self._seconds = self._seconds[:0]
        slow, starved, warnings = int(computing.argmax()), int(waiting.argmax()), {}
        if len(reports) > 1 and computing[slow] > _STRAGGLING * (usual := np.median(np.delete(computing, slow))):
            warnings[f"straggler {slow}"] = (
                f"Rank {slow} on {reports[slow].node} is a straggler: it computed for {computing[slow]:.1f} s "
                f"where the others took {usual:.1f} s, and they wait for it."
            )
        if waiting[starved] > _STARVED * whole[starved]:
            warnings[f"starved {starved}"] = (
                f"Rank {starved} on {reports[starved].node} is starved: it waits for data "
                f"{waiting[starved] / whole[starved]:.0%} of the time. Raise scaling.cpus_per_worker."
            )
        return warnings
