"""Reads and writes `sweep.json`, which says which sweep a folder holds, and `trials.jsonl`, which lists its trials.

A sweep resumes from these two files alone. Ray Tune's own snapshots are not used, because they are pickles and they
lag behind the trials.
"""

import json
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from raytrain_app.config.fingerprint import Fingerprint
from raytrain_app.errors import JobError
from raytrain_app.runfolder.record import holds_other_files
from raytrain_app.telemetry.publisher import read_metrics
from raytrain_app.utils.storage import Location

FORMAT_VERSION = 2

_SWEEP_FILE = "sweep.json"
_TRIALS_FILE = "trials.jsonl"
# Trials rank by these groups first. A metric from part of a run cannot be compared with one from a whole run.
_GROUP_BY_STATUS = {"finished": 0, "stopped": 1}
_LAST_GROUP = 2


@dataclass
class TrialRecord:
    """One line of `trials.jsonl`. The names of the fields are the stored format."""

    # This is the name of the trial, and of its run's folder.
    trial: str
    params: dict[str, Any]
    # This is the last value of the sweep's metric.
    metric: float | None = None
    steps: int = 0
    # A running trial becomes finished, stopped, diverged, failed or interrupted.
    status: str = "running"
    planned_steps: int = 0
    error: str | None = None

    @property
    def is_final(self) -> bool:
        """Whether a resumed sweep keeps this result. It runs every other trial again."""
        return self.status in ("finished", "stopped", "diverged")


class CurvePoint(NamedTuple):
    step: int
    value: float


class TrialLog:
    """The trials in a sweep's folder. Creating one raises JobError if the folder holds anything but a sweep."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self.records: list[TrialRecord] = []
        self._stored_identity: dict[str, Any] | None = None
        self._is_version_1 = False
        if (folder / _SWEEP_FILE).is_file():
            self._load()
        elif holds_other_files(folder):
            raise JobError(f"{folder} holds files that are not a sweep's. Use another name or run.storage.")

    def _load(self) -> None:
        try:
            stored = json.loads((self.folder / _SWEEP_FILE).read_bytes())
            is_supported = stored["format_version"] <= FORMAT_VERSION
            if is_supported:
                self._stored_identity = dict(stored["identity"])
                self._is_version_1 = stored["format_version"] == 1
                self.records = self._read_trials()
        except (ValueError, KeyError, TypeError):
            message = f"sweep.json or trials.jsonl in {self.folder} is damaged. Restore it, or use a new name."
            raise JobError(message) from None
        if not is_supported:
            raise JobError(f"{self.folder} was written by a newer release. Upgrade raytrain.")

    def _read_trials(self) -> list[TrialRecord]:
        file = self.folder / _TRIALS_FILE
        if not file.is_file():
            return []
        return [TrialRecord(**json.loads(line)) for line in file.read_bytes().splitlines()]

    @property
    def identity(self) -> dict[str, Any]:
        """The values that the stored sweep started with, by dotted key. It is empty if the sweep is new."""
        return dict(self._stored_identity or {})

    def is_corrected(self, identity: Fingerprint) -> bool:
        """Returns whether the stored trials are of this sweep, as the release of format version 1 misread it."""
        if self._stored_identity is None or not self._is_version_1:
            return False
        has_changes = bool(identity.changes_since(self._stored_identity))
        return has_changes and not identity.changes_since(self._stored_identity, is_version_1=True)

    def write_start(self, identity: Fingerprint) -> None:
        """Writes `sweep.json`. Raises JobError if the folder holds the results of a different sweep."""
        stored = self._stored_identity
        changes = "" if stored is None else identity.changes_since(stored, self._is_version_1)
        if changes:
            # If every trial failed before its first step, nothing is lost by letting the corrected sweep replace them.
            has_results = any(record.steps or record.status != "failed" for record in self.records)
            if has_results:
                raise JobError(f"{self.folder} holds a different sweep:\n{changes}\nUse a new name.")
            self._delete_trials()
        elif stored is not None and not self.is_corrected(identity):
            return
        values = {"format_version": FORMAT_VERSION, "identity": identity.values}
        text = json.dumps(values, indent=1) + "\n"
        (self.folder / _SWEEP_FILE).write_bytes(text.encode())

    def _delete_trials(self) -> None:
        while self.records:
            last_index = len(self.records) - 1
            (self.folder / _trial_name(last_index)).delete()
            self.records.pop()
        self.save()

    def add(self, params: dict[str, Any]) -> TrialRecord:
        """Stores and returns the record of a new, running trial."""
        record = TrialRecord(trial=_trial_name(len(self.records)), params=params)
        self.records.append(record)
        self.save()
        return record

    def save(self) -> None:
        """Rewrites `trials.jsonl`. Call it after changing a record."""
        lines = [json.dumps(asdict(record), allow_nan=False) + "\n" for record in self.records]
        (self.folder / _TRIALS_FILE).write_bytes("".join(lines).encode())

    def ranked(self, mode: str) -> list[TrialRecord]:
        """Returns the trials with the best first. `mode` is "min" or "max"."""
        sign = 1 if mode == "min" else -1

        def sort_key(record: TrialRecord) -> tuple[int, bool, float]:
            group = _GROUP_BY_STATUS.get(record.status, _LAST_GROUP)
            lacks_metric = record.metric is None
            signed_metric = 0 if record.metric is None else sign * record.metric
            return group, lacks_metric, signed_metric

        return sorted(self.records, key=sort_key)

    def curve(self, record: TrialRecord, metric: str) -> list[CurvePoint]:
        """Returns each value of the metric that the trial's run has logged, with its step."""
        rows = read_metrics(self.folder / record.trial)
        return [CurvePoint(step=int(row["global_step"]), value=row[metric]) for row in rows if metric in row]


def _trial_name(trial_index: int) -> str:
    return f"trial-{trial_index + 1:03d}"
