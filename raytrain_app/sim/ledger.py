"""Stores a run's closed-loop scores, and keeps its `best/` and its snapshots in line with them.

`best/` follows from the stored scores alone, so it does not matter when, or in which start of the run, each arrived.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from raytrain_app.config.schema import Checkpoint
from raytrain_app.core.selection import best_key, is_better
from raytrain_app.core.sim import is_success_key, scored_steps, scores_file, snapshot_folders, snapshot_name
from raytrain_app.errors import JobError
from raytrain_app.export import copy_export, holds_export, read_meta
from raytrain_app.model_state import checkpoint_files
from raytrain_app.sim.plan import EnvPlan, describe_settings
from raytrain_app.sim.results import Episode, Score, metric_row
from raytrain_app.utils.storage import Location

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Record:
    """One step's file. The names of the fields are the stored format."""

    step: int
    # These are the checksums of the export that was scored, as in its meta.json.
    sha256: dict[str, str]
    # Scores are compared only if these are the same.
    settings: dict[str, Any]
    scores: dict[str, Score]

    @cached_property
    def row(self) -> dict[str, float]:
        return metric_row(self.scores)

    def is_of(self, folder: Location) -> bool:
        """Returns whether the folder holds the weights that were scored."""
        return holds_export(folder, {"step": self.step, "sha256": self.sha256})


class Ledger:
    """The trainer deletes the files of steps that it has undone, so `read` must come before each use of the rest."""

    def __init__(self, run: Location, plans: Sequence[EnvPlan], checkpoint: Checkpoint) -> None:
        self._run = run
        self._monitor = checkpoint.monitor if is_success_key(checkpoint.monitor) else None
        self._mode = checkpoint.mode
        criterion = self._monitor and [self._monitor, self._mode]
        self.settings = {"envs": describe_settings(plans), "monitor": criterion}
        self.records: dict[int, Record] = {}

    @property
    def chooses_best(self) -> bool:
        return self._monitor is not None

    def read(self) -> None:
        """A file that is damaged counts as missing."""
        records = {}
        for step in scored_steps(self._run):
            with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
                records[step] = self.records.get(step) or _parse(scores_file(self._run, step).read_bytes())
        self.records = records

    def find(self, meta: Mapping[str, Any]) -> Record | None:
        """Returns the scores of the export that has this meta.json, if it has been scored as this job asks."""
        record = self.records.get(meta["step"])
        return record if record and record.sha256 == meta["sha256"] and record.settings == self.settings else None

    def add(self, record: Record, folder: Location) -> bool:
        """Stores the scores of the export in `folder`. Returns False if the trainer has withdrawn that export."""
        if not record.is_of(folder):
            return False
        file = scores_file(self._run, record.step)
        self.records.pop(record.step, None)
        file.write_bytes(json.dumps({"format_version": FORMAT_VERSION, **asdict(record)}, allow_nan=False).encode())
        if not record.is_of(folder):
            file.delete()
        self.read()
        return record.step in self.records

    def rows(self) -> dict[int, dict[str, float]]:
        """Returns the metrics of each step that has been scored."""
        rows = {}
        leaders = self._leaders()
        for step, record in self.records.items():
            rows[step] = dict(record.row)
            if self._monitor and (best := _last_until(leaders, step)):
                rows[step] |= {best_key(self._monitor): self._value(best), "best/step": best.step}
        return rows

    def best(self) -> Record | None:
        leaders = self._leaders()
        return leaders[-1] if leaders else None

    def settle(self, *, is_finished: bool) -> None:
        """Brings `best/` up to date, and deletes the scored snapshots that can no longer become it."""
        needed = [] if is_finished else self._possible_bests()
        self._write_best(needed)
        needed_steps = {record.step for record in needed}
        for step, folder in snapshot_folders(self._run):
            record = self.records.get(step)
            is_scored = record is not None and record.settings == self.settings and folder.name == snapshot_name(step)
            if is_finished or (record and is_scored and step not in needed_steps and record.is_of(folder)):
                (folder / "meta.json").delete()
                folder.delete()

    def _value(self, record: Record) -> float:
        return record.row[str(self._monitor)]

    def _leaders(self) -> list[Record]:
        """Returns each record that was the best up to its step. Of two equal scores, the later one wins."""
        leaders: list[Record] = []
        for record in self.records.values():
            if record.settings != self.settings or self._monitor not in record.row:
                continue
            if not leaders or not is_better(self._value(leaders[-1]), self._value(record), self._mode):
                leaders.append(record)
        return leaders

    def _possible_bests(self) -> list[Record]:
        """Returns those that would be the best if the run went back to a checkpoint, even one still being written."""
        leaders = self._leaders()
        if not leaders:
            return []
        names = [child.name for child in (self._run / checkpoint_files.FOLDER).children()]
        steps = [int(match[1]) for name in names if (match := re.match(r"step-(\d+)", name))]
        at_checkpoints = [leader for step in steps if (leader := _last_until(leaders, step))]
        return at_checkpoints + [leader for leader in leaders if leader.step > max(steps, default=0)]

    def _write_best(self, needed: Sequence[Record]) -> None:
        target = self._run / "best"
        for record in reversed(self._leaders()):
            choice = {"monitor": self._monitor, "mode": self._mode, str(self._monitor): self._value(record)}
            if holds_export(target, {"step": record.step, "sha256": record.sha256, **choice}):
                return
            for source in (self._run / snapshot_name(record.step), self._run / "final"):
                if record.is_of(source):
                    self._keep_as_snapshot(target, needed)
                    copy_export(source, target, _meta_of(source, record) | choice)
                    return

    def _keep_as_snapshot(self, best: Location, needed: Sequence[Record]) -> None:
        """A run that had finished and now goes on has the weights of its earlier best in `best/` alone."""
        for record in needed:
            snapshot = self._run / snapshot_name(record.step)
            if record.is_of(best) and not record.is_of(snapshot):
                copy_export(best, snapshot, _meta_of(best, record))


def _meta_of(folder: Location, record: Record) -> dict[str, Any]:
    meta = read_meta(folder)
    if meta["sha256"] != record.sha256:
        raise JobError(f"{folder} has been replaced since it was scored.")
    return meta


def _last_until(records: Sequence[Record], step: int) -> Record | None:
    return next((record for record in reversed(records) if record.step <= step), None)


def _parse(text: bytes) -> Record:
    values = json.loads(text)
    scores = {name: Score([Episode(**each) for each in score["episodes"]]) for name, score in values["scores"].items()}
    return Record(step=values["step"], sha256=values["sha256"], settings=values["settings"], scores=scores)
