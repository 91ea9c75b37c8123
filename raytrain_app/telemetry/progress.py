"""The state that must survive a restart of the monitor or of the driver. It is stored in the run's folder."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from raytrain_app.core.metrics import Attempt, RankMetrics
from raytrain_app.core.selection import Best, EarlyStop
from raytrain_app.redaction import redact
from raytrain_app.telemetry.stats import Row, with_prefix

FILE = ".progress.json"
FORMAT_VERSION = 1
_MAX_RETIRED_ATTEMPTS = 51
_MAX_RUN_WARNINGS = 500

# The key under which the file stores each field of `Progress`, where that is not the field's name.
_STORED_KEYS = {
    "retired_attempts": "retired",
    "unwritten_failures": "unwritten",
    "seconds_by_activity": "seconds",
    "kept_seconds": "kept",
    "undone_seconds": "undone",
    "restart_seconds": "restarting",
    "last_sent_at": "heard_at",
    "awaits_first_metrics": "rewound",
}
# Format version 1 has this key, but no field holds it. It is written as 0 and ignored on reading.
_UNUSED_KEY = "failures"
# This key holds the first pending failure, or null. Any further ones are under `pending_failures`.
_FIRST_FAILURE_KEY = "loss"
# The file has these keys only if they hold something.
_OPTIONAL_KEYS = (
    *("job_warnings", "run_warnings", "pending_failures", "divergences", "written_divergences"),
    *("best", "early_stop", "sim"),
)


@dataclass
class Progress:
    """How far the run's metrics have been published, and where its time has gone."""

    # The id of the current attempt. It is empty until the workers first start.
    attempt: str = ""
    # The ids of earlier attempts. Metrics that arrive late from them are ignored.
    retired_attempts: list[str] = field(default_factory=list)
    # The metrics of all steps up to this one are in the files.
    step: int = 0
    # The last value of every metric.
    latest: Row = field(default_factory=dict)
    # The names of each embodiment's sources. The report needs them to mark incidents on the right chart.
    sources: dict[str, list[str]] = field(default_factory=dict)
    # Each embodiment's first validation loss.
    first_validation: Row = field(default_factory=dict)
    # The fields of the last published step's `Best` and `EarlyStop`.
    best: dict[str, Any] | None = None
    early_stop: dict[str, Any] | None = None
    # The closed-loop scores of the last step that has any.
    sim: Row = field(default_factory=dict)
    # The `worker_lost` incidents from which the run has not recovered yet.
    pending_failures: list[dict[str, Any]] = field(default_factory=list)
    # The `worker_lost` incidents that the run has outlived, until they are written to incidents.jsonl.
    unwritten_failures: list[dict[str, Any]] = field(default_factory=list)
    restarts: int = 0
    # The `diverged` incidents, and how many of them are in incidents.jsonl.
    divergences: list[dict[str, Any]] = field(default_factory=list)
    written_divergences: int = 0
    # The warnings about the job and its data. Each start of a driver replaces them, because the job may have changed.
    job_warnings: list[str] = field(default_factory=list)
    # The warnings about what has been trained so far, by topic. They stay when the run resumes.
    run_warnings: dict[str, str] = field(default_factory=dict)

    # The remaining fields are for goodput. The workers count these seconds, and they roll back with the checkpoint.
    seconds_by_activity: Row = field(default_factory=dict)
    # The sum of those seconds.
    kept_seconds: float = 0.0
    # No checkpoint holds the time in steps that a restart undid, or in the restarts themselves, so it is counted here.
    undone_seconds: float = 0.0
    restart_seconds: float = 0.0
    # When rank 0 last sent metrics. It is None while wall time does not count, which is before the first step and
    # after a clean end.
    last_sent_at: float | None = None
    # Whether the current attempt has yet to publish its first metrics.
    awaits_first_metrics: bool = False

    @classmethod
    def load(cls, folder: Path) -> "Progress":
        """Returns the stored progress, or that of a new run if the file is missing or damaged."""
        field_names = {_stored_key(attribute.name): attribute.name for attribute in fields(cls)}
        try:
            stored = json.loads((folder / FILE).read_bytes())
            del stored["format_version"]
            stored.pop(_UNUSED_KEY, None)
            if first_failure := stored.pop(_FIRST_FAILURE_KEY, None):
                stored["pending_failures"] = [first_failure, *stored.get("pending_failures", [])]
            return cls(**{field_names[key]: value for key, value in stored.items()})
        except (OSError, ValueError, KeyError, TypeError):
            return cls()

    def save(self, folder: Path) -> None:
        """Replaces the file atomically, so that a crash cannot leave half of it."""
        stored = {_stored_key(name): value for name, value in asdict(self).items()}
        stored[_FIRST_FAILURE_KEY] = stored["pending_failures"].pop(0) if self.pending_failures else None
        stored = {key: value for key, value in stored.items() if value or key not in _OPTIONAL_KEYS}
        partial_file = folder / f"{FILE}.partial"
        partial_file.write_text(json.dumps({"format_version": FORMAT_VERSION, **stored, _UNUSED_KEY: 0}))
        partial_file.replace(folder / FILE)

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys([*self.job_warnings, *self.run_warnings.values()]))

    def start_job(self, warnings: Sequence[str], corrections: Sequence[str]) -> None:
        """Takes the warnings with which a driver starts. Those that are `corrections` stay with the run for good."""
        if not self.step:
            # Nothing has been trained, and the folder may have been taken over by another job.
            self.run_warnings = {}
        self.job_warnings = [warning for warning in warnings if warning not in corrections]
        for correction in corrections:
            self.add_warning(topic=correction, text=correction)

    def add_warning(self, topic: str, text: str) -> None:
        """Keeps a warning for the summary and the report, unless there is already one about `topic`."""
        if len(self.run_warnings) < _MAX_RUN_WARNINGS:
            topic = redact(topic)
            # The dict is replaced and not changed, because another thread may be saving it.
            self.run_warnings = self.run_warnings | {topic: self.run_warnings.get(topic, redact(text))}

    def count_restarts(self) -> None:
        """Counts each pending failure as one that the run has outlived."""
        self.restarts += len(self.pending_failures)
        self.unwritten_failures += self.pending_failures
        self.pending_failures = []

    def start_attempt(self, attempt: Attempt) -> None:
        """Goes back to the step from which `attempt` starts, and counts the time since that step as undone."""
        self.retired_attempts = [*self.retired_attempts, self.attempt][-_MAX_RETIRED_ATTEMPTS:]
        self.attempt = attempt.id
        self.step = attempt.step
        self.count_restarts()
        self.undone_seconds += max(0.0, self.kept_seconds - attempt.seconds)
        self.kept_seconds = attempt.seconds
        self.awaits_first_metrics = True
        if self.sim.get("sim/step", 0) > attempt.step:
            self.sim = {}
        if attempt.step == 0:
            self.latest = {}
            self.first_validation = {}
        self.latest["global_step"] = attempt.step

    def record_row(self, row: Row, *, best: Best | None, stop: EarlyStop | None) -> None:
        """Takes note of a step that has been published."""
        self.latest |= row
        self.first_validation = with_prefix("val_stats_loss/", row) | self.first_validation
        self.best = None if best is None else asdict(best)
        self.early_stop = None if stop is None else asdict(stop)

    def update_goodput(self, metrics: RankMetrics) -> Row:
        """Takes rank 0's next metrics, and returns goodput and each cause of badput. These fractions add up to 1."""
        self.seconds_by_activity = with_prefix("seconds/", metrics.counts)
        kept_seconds = sum(self.seconds_by_activity.values())
        if self.awaits_first_metrics and self.last_sent_at is not None:
            # The restart took all of the time since the previous metrics that the new attempt does not account for.
            elapsed_seconds = metrics.sent_at - self.last_sent_at
            attempt_seconds = kept_seconds - self.kept_seconds
            self.restart_seconds += max(0.0, elapsed_seconds - attempt_seconds)
        self.kept_seconds = kept_seconds
        self.last_sent_at = metrics.sent_at
        self.awaits_first_metrics = False

        # The workers time their own regroupings. Only a restart from a checkpoint has to be timed from outside.
        restart_seconds = self.restart_seconds + self.seconds_by_activity.get("restarts", 0.0)
        seconds = self.seconds_by_activity | {"undone_steps": self.undone_seconds, "restarts": restart_seconds}
        wall_seconds = sum(seconds.values()) or 1.0
        step_seconds = seconds.pop("steps", 0.0)
        row = {"goodput": step_seconds / wall_seconds}
        for cause, cause_seconds in seconds.items():
            row[f"badput/{cause}"] = cause_seconds / wall_seconds
        return row

    def summary(self, status: str) -> dict[str, Any]:
        """Returns the totals that go into summary.json."""
        latest = self.latest
        return {
            "status": status,
            "steps": latest.get("global_step", 0),
            "updates": latest.get("train/updates", 0),
            "samples_dropped": latest.get("guard/samples_dropped", 0),
            "samples_skipped": latest.get("guard/samples_skipped", 0),
            "steps_skipped": latest.get("guard/steps_skipped", 0),
            "restarts": self.restarts,
            "rollbacks": sum(incident["action"] == "rolled_back" for incident in self.divergences),
            "goodput": latest.get("goodput"),
            "badput": with_prefix("badput/", latest),
            "best/val_loss": latest.get("best/val_loss"),
            **self.sim,
            "best": self.best,
            "early_stop": self.early_stop if status == "finished" else None,
            "warnings": self.warnings,
        }


def _stored_key(field_name: str) -> str:
    return _STORED_KEYS.get(field_name, field_name)
