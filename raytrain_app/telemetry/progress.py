"""What the monitor must remember through its own death and the driver's."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from raytrain_app.core.metrics import Attempt, RankMetrics
from raytrain_app.telemetry.stats import Row, with_prefix

FILE = ".progress.json"
FORMAT_VERSION = 1
_PENDING_FAILURE_KEY = "loss"  # The name under which the file stores `Progress.pending_failure`.


@dataclass
class Progress:
    attempt: str = ""
    retired: list[str] = field(default_factory=list)  # attempts whose late reports are ignored
    step: int = 0  # all reports up to here are in the files
    latest: Row = field(default_factory=dict)  # the last value of every key
    sources: dict[str, list[str]] = field(default_factory=dict)  # of each embodiment, for the report
    first_validation: Row = field(default_factory=dict)
    pending_failure: dict[str, Any] | None = None  # a worker_lost incident that no restart has followed yet
    unwritten: list[dict[str, Any]] = field(default_factory=list)  # those that one has
    restarts: int = 0
    failures: int = 0  # losses that count against scaling.max_failures, since this driver started
    # Goodput. Kept time is counted by rank 0 and rolls back with the checkpoint; the rest is counted here.
    seconds: Row = field(default_factory=dict)
    kept: float = 0.0
    undone: float = 0.0
    restarting: float = 0.0
    heard_at: float | None = None  # None while the clock is stopped: before the first step, and after a clean end
    rewound: bool = False

    @classmethod
    def load(cls, folder: Path) -> "Progress":
        try:
            values = json.loads((folder / FILE).read_bytes())
            del values["format_version"]
            values["pending_failure"] = values.pop(_PENDING_FAILURE_KEY, None)
            return cls(**values)
        except (OSError, ValueError, KeyError, TypeError):
            return cls()

    def save(self, folder: Path) -> None:
        partial = folder / f"{FILE}.partial"
        values = {"format_version": FORMAT_VERSION, **asdict(self)}
        values[_PENDING_FAILURE_KEY] = values.pop("pending_failure")
        partial.write_text(json.dumps(values))
        partial.replace(folder / FILE)

    def rewind(self, attempt: Attempt) -> None:
        self.retired = [*self.retired[-50:], self.attempt]
        self.attempt, self.step = attempt.id, attempt.step
        if self.pending_failure:
            self.unwritten, self.pending_failure, self.restarts = (
                [*self.unwritten, self.pending_failure],
                None,
                self.restarts + 1,
            )
        self.undone += max(0.0, self.kept - attempt.seconds)
        self.kept, self.rewound = attempt.seconds, True
        if attempt.step == 0:
            self.latest, self.first_validation = {}, {}
        self.latest["global_step"] = attempt.step

    def goodput(self, report: RankMetrics) -> Row:
        """Takes rank 0's next report. The shares that it returns add up to 1."""
        self.seconds = with_prefix("seconds/", report.counts)
        kept = sum(self.seconds.values())
        if self.rewound and self.heard_at is not None:
            self.restarting += max(0.0, report.sent_at - self.heard_at - (kept - self.kept))
        self.kept, self.heard_at, self.rewound = kept, report.sent_at, False
        parts = self.seconds | {"undone_steps": self.undone, "restarts": self.restarting}
        wall = sum(parts.values()) or 1.0
        return {"goodput": parts.pop("steps", 0.0) / wall} | {f"badput/{k}": v / wall for k, v in parts.items()}

    def summary(self, status: str) -> dict[str, Any]:
        latest = self.latest
        return {
            "status": status,
            "steps": latest.get("global_step", 0),
            "updates": latest.get("train/updates", 0),
            "samples_dropped": latest.get("guard/samples_dropped", 0),
            "samples_skipped": latest.get("guard/samples_skipped", 0),
            "steps_skipped": latest.get("guard/steps_skipped", 0),
            "restarts": self.restarts,
            "goodput": latest.get("goodput"),
            "badput": with_prefix("badput/", latest),
            "best/val_loss": latest.get("best/val_loss"),
        }
