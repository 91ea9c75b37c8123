"""A sweep's folder: `sweep.json` says which sweep it holds, and `trials.jsonl` what became of each trial.

Resuming needs nothing else. Ray Tune's own snapshots are pickles, and lag behind its trials.
"""

import json
from dataclasses import asdict, dataclass
from typing import Any

from raytrain_app.config.fingerprint import Fingerprint
from raytrain_app.errors import JobError
from raytrain_app.telemetry.publisher import read_metrics
from raytrain_app.utils.storage import Location

FORMAT_VERSION = 1
_STANDING = {"finished": 0, "stopped": 1}


@dataclass
class TrialRecord:
    trial: str
    params: dict[str, Any]
    metric: float | None = None
    steps: int = 0
    status: str = "running"  # then finished, stopped or diverged; or failed or interrupted, which a resume runs again
    planned_steps: int = 0
    error: str | None = None

    @property
    def settled(self) -> bool:
        return self.status in ("finished", "stopped", "diverged")


class TrialLog:
    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self.entries: list[TrialRecord] = []
        self._identity: dict[str, Any] | None = None
        if not (folder / "sweep.json").is_file():
            if any(each.name[0] != "." and each.name != "log.txt" for each in folder.children()):
                raise JobError(f"{folder} holds files that are not a sweep's. Use another name or run.storage.")
            return
        try:
            record = json.loads((folder / "sweep.json").read_bytes())
            if record["format_version"] <= FORMAT_VERSION:
                trials, self._identity = folder / "trials.jsonl", dict(record["identity"])
                lines = trials.read_bytes().splitlines() if trials.is_file() else []
                self.entries = [TrialRecord(**json.loads(line)) for line in lines]
        except (ValueError, KeyError, TypeError):
            raise JobError(
                f"sweep.json or trials.jsonl in {folder} is damaged. Restore it, or use a new name."
            ) from None
        if self._identity is None:
            raise JobError(f"{folder} was written by a newer release. Upgrade raytrain.")

    def begin(self, identity: Fingerprint) -> None:
        """Refuses a sweep that is not the folder's. One with no result yet gives way."""
        if self._identity is not None and (changes := identity.changes_since(self._identity)):
            if any(entry.steps or entry.status != "failed" for entry in self.entries):
                raise JobError(f"{self.folder} holds a different sweep:\n{changes}\nUse a new name.")
            while self.entries:
                (self.folder / f"trial-{len(self.entries):03d}").delete()
                self.entries.pop()
            self.save()
        record = {"format_version": FORMAT_VERSION, "identity": identity.values}
        (self.folder / "sweep.json").write_bytes(json.dumps(record, indent=1).encode() + b"\n")

    def add(self, params: dict[str, Any]) -> TrialRecord:
        self.entries.append(TrialRecord(f"trial-{len(self.entries) + 1:03d}", params))
        self.save()
        return self.entries[-1]

    def save(self) -> None:
        lines = (json.dumps(asdict(entry), allow_nan=False) + "\n" for entry in self.entries)
        (self.folder / "trials.jsonl").write_bytes("".join(lines).encode())

    def ranked(self, mode: str) -> list[TrialRecord]:
        """Whole runs come first, since a value from part of the way does not compare with theirs."""
        sign = 1 if mode == "min" else -1

        def place(entry: TrialRecord) -> tuple[int, bool, float]:
            return _STANDING.get(entry.status, 2), entry.metric is None, sign * (entry.metric or 0)

        return sorted(self.entries, key=place)

    def curve(self, entry: TrialRecord, metric: str) -> list[tuple[int, float]]:
        return [
            (int(row["global_step"]), row[metric]) for row in read_metrics(self.folder / entry.trial) if metric in row
        ]
