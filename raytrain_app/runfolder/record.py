"""Reads and writes `run.json`, which says which run a folder holds, and `summary.json`, which says how it ended."""

import json
import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from raytrain_app.config.fingerprint import Fingerprint
from raytrain_app.config.jobfile import dump_job
from raytrain_app.config.schema import Job
from raytrain_app.core.selection import PATIENCE_KEY, Best, EarlyStop
from raytrain_app.core.spec import DataSpec
from raytrain_app.errors import JobError
from raytrain_app.runfolder.farewell import FarewellNote
from raytrain_app.utils.storage import Location

FORMAT_VERSION = 2

_RUN_FILE = "run.json"
_CONFIG_FILE = "config.yaml"
_SUMMARY_FILE = "summary.json"
# These files describe the trained model, so they go out of date as soon as training continues.
_RESULT_FILES = (_SUMMARY_FILE, "eval.json")
_REQUIRED_KEYS = {_RUN_FILE: {"identity", "settings", "data"}, _SUMMARY_FILE: {"steps"}}
_RUN_ID_LENGTH = 12
# On a local disk, this file holds space for the summary and the report while the run trains.
_RESERVE_FILE = ".reserve"
_RESERVE_BYTES = 1 << 20


class RunRecord:
    """What a folder says about its run. Creating one raises JobError if the folder holds anything but a run."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        # This is `run.json` as an earlier driver left it. It is empty if the run is new.
        self._stored = self._read(_RUN_FILE)
        self.summary = self._read(_SUMMARY_FILE)
        if not self._stored and holds_other_files(folder):
            raise JobError(f"{folder} holds files that are not a run's. Use another run.name or run.storage.")
        self.id: str = self._stored.get("id") or uuid.uuid4().hex[:_RUN_ID_LENGTH]
        if self.summary and not self.summary["steps"] and not _has_saved_weights(folder):
            # The stored run ended before its first step, so any job may take over its name.
            self._stored = {}
        self._replaced_files: dict[str, bytes] = {}
        self._driver_id = uuid.uuid4().hex
        self._has_started = False
        self._note = FarewellNote(folder)
        lacks_summary = bool(self._stored) and not self.summary
        earlier_note = self._note.read(self._stored.get("driver")) if lacks_summary else None
        # This is why the earlier driver could not store its summary, if it is known to have tried.
        self.earlier_storage_error = earlier_note or ""
        # Whether an earlier driver started the run and, for all that is known here, died before it wrote a summary.
        self.driver_crashed = lacks_summary and not earlier_note
        # Without its note, a driver that ran on another machine may also have given up on the storage.
        is_certain = earlier_note is not None or "driver" not in self._stored
        self.crash_detail = "the driver died" if is_certain else "the driver died, or could not store its summary"

    @property
    def is_version_1(self) -> bool:
        """Whether the stored run was started by the release of format version 1, which misread some jobs."""
        return self._stored.get("format_version") == 1

    @property
    def identity(self) -> dict[str, Any]:
        """The values that the stored run started with, by dotted key. It is empty if the run is new."""
        return dict(self._stored.get("identity", {}))

    def resumed_spec(self, identity: Fingerprint) -> DataSpec | None:
        """Returns the DataSpec that the stored run started with, or None if the run is new.

        Raises JobError if `identity` is not that of the stored run.
        """
        if not self._stored:
            return None
        changes = identity.changes_since(self._stored["identity"], self.is_version_1)
        if changes:
            raise JobError(
                f"{self._folder} holds a run of a different job:\n{changes}\n"
                "Use a new run.name. To start from this run's weights, add run.init_from with its folder."
            )
        return DataSpec.model_validate(self._stored["data"])

    def has_other_data(self, identity: Fingerprint) -> bool:
        """Returns whether the run began with other data than this. Only a correction lets such a run resume."""
        if self._stored.get("has_corrected_data"):
            return True
        stored = self._stored.get("identity", {})
        source_keys = [key for key in stored if key.endswith((".content", ".cameras"))]
        return not all(identity.agrees(key, stored[key]) for key in source_keys)

    def is_finished(self, settings: Fingerprint, steps: int) -> bool:
        """Returns whether the stored run has finished at least `steps` steps, or has stopped early as this job would.

        `settings` is from `training_settings`. Raises JobError if the run finished with other settings, because its
        result is then not the one asked for.
        """
        if self.summary.get("status") != "finished":
            return False
        stop = self._early_stop
        stays_stopped = stop is not None and stop.holds_for(settings.values | {"train.steps": steps})
        if self.summary["steps"] < steps and not stays_stopped:
            return False

        stored_settings = self._stored["settings"]
        patience = settings.values.get(PATIENCE_KEY)
        stored_patience = stored_settings.get(PATIENCE_KEY)
        if stored_patience is not None and (patience is None or patience > stored_patience):
            # More patience would have taken the run through the same steps.
            settings = replace(settings, values=settings.values | {PATIENCE_KEY: stored_patience})
        changes = settings.changes_since(stored_settings, self.is_version_1)
        if changes:
            way_to_go_on = stop.way_to_go_on if stop else "raise train.steps"
            raise JobError(
                f"{self._folder} has finished, with other settings:\n{changes}\n"
                f"Use a new run.name, or {way_to_go_on} to go on with the new ones."
            )
        return True

    def describe_finished(self) -> str:
        """Returns what to tell the user of a job for which `is_finished` is true."""
        finished = f"{self._folder} has already finished {self.summary['steps']:,} steps."
        stop = self._early_stop
        if stop is None:
            return f"{finished} Raise train.steps to go on."
        return f"{finished} It stopped early, because {stop.reason}. To go on, {stop.way_to_go_on}."

    def reconcile(self, summary: dict[str, Any]) -> dict[str, Any]:
        """Corrects a summary that the metrics have given by what the folder holds, and returns it."""
        if summary["status"] != "finished":
            # A survivor that saves by itself sends no metrics, so its checkpoint may be ahead of them.
            saved_counts = self._newest_saved_counts()
            if saved_counts.get("steps", 0) > summary["steps"]:
                summary.update(saved_counts)
        # `best/` may be from a step that a resume has undone, and that a changed job has not taken again.
        meta_file = self._folder / "best" / "meta.json"
        if meta_file.is_file():
            with suppress(ValueError, KeyError, AttributeError):
                summary["best"] = asdict(Best.from_meta(json.loads(meta_file.read_bytes())))
        return summary

    def _newest_saved_counts(self) -> dict[str, int]:
        """Returns the `steps` and the `updates` of the newest checkpoint, or nothing if there is none to read."""
        manifests = [file for file in (self._folder / "checkpoints").files() if file.name == "state.json"]
        with suppress(ValueError, KeyError, TypeError):
            newest = max(manifests, key=lambda file: file.parent.name)
            state = json.loads(newest.read_bytes())["body"]["values"]["state"]
            return {"steps": state["step"], "updates": state["updates"]}
        return {}

    @property
    def _early_stop(self) -> EarlyStop | None:
        return EarlyStop(**self.summary["early_stop"]) if self.summary.get("early_stop") else None

    def write_start(self, job: Job, identity: Fingerprint, spec: DataSpec, has_corrected_data: bool = False) -> None:
        """Writes `run.json` and `config.yaml`, and deletes the results of the model that is about to be replaced."""
        values = {
            "id": self.id,
            "driver": self._driver_id,
            "identity": identity.values,
            "settings": training_settings(job).values,
            "data": spec.model_dump(mode="json"),
            "has_corrected_data": has_corrected_data,
        }
        if self._stored:
            files = [self._folder / name for name in (_RUN_FILE, _CONFIG_FILE, *_RESULT_FILES)]
            self._replaced_files = {file.name: file.read_bytes() for file in files if file.is_file()}
        self._write(_RUN_FILE, values)
        (self._folder / _CONFIG_FILE).write_bytes(dump_job(job).encode())
        for name in _RESULT_FILES:
            (self._folder / name).delete()
        self._has_started = True
        self._note.write(self._driver_id)
        if self._folder.is_local:
            with suppress(OSError):
                # Random bytes take their space on a file system that compresses, too.
                (self._folder / _RESERVE_FILE).write_bytes(os.urandom(_RESERVE_BYTES))

    def free_reserve(self) -> None:
        """Makes room for the run's last files on a disk that is full."""
        if self._folder.is_local:
            with suppress(OSError):
                (self._folder / _RESERVE_FILE).delete()

    def note_missing_summary(self, summary: Mapping[str, Any], cause: str) -> Path | None:
        """Leaves word on this machine that the driver did not crash. Returns where the summary is kept, if it is."""
        self._note.write(self._driver_id, cause)
        return self._note.keep_summary(json.dumps({"format_version": FORMAT_VERSION, **summary}, indent=1).encode())

    def undo_start(self) -> bool:
        """Puts back the files that `write_start` replaced or deleted. Returns whether there were any."""
        self._check_folder()
        for name, content in self._replaced_files.items():
            (self._folder / name).write_bytes(content)
        if self._replaced_files:
            self._note.delete()
        return bool(self._replaced_files)

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        """Writes `summary.json`, which also shows a later driver that this one did not crash."""
        self._check_folder()
        self.free_reserve()
        self.summary = self._write(_SUMMARY_FILE, summary)
        self._note.delete()

    def _check_folder(self) -> None:
        """A write would make a local folder anew, without the rest of the run."""
        if self._has_started and self._folder.is_local and not (self._folder / _RUN_FILE).is_file():
            raise FileNotFoundError(f"{self._folder} has been renamed, deleted or unmounted")

    def _write(self, name: str, values: Mapping[str, Any]) -> dict[str, Any]:
        """Writes a JSON file, and returns its values together with the format version."""
        versioned = {"format_version": FORMAT_VERSION, **values}
        text = json.dumps(versioned, indent=1, allow_nan=False) + "\n"
        (self._folder / name).write_bytes(text.encode())
        return versioned

    def _read(self, name: str) -> dict[str, Any]:
        """Returns the values of a JSON file, or an empty dict if the file does not exist."""
        file = self._folder / name
        if not file.is_file():
            return {}
        damage_error = JobError(f"{file} is damaged, or not raytrain's. Restore it, or use another run.name.")
        try:
            values = json.loads(file.read_bytes())
            is_newer = values["format_version"] > FORMAT_VERSION
        except (ValueError, KeyError, TypeError):
            raise damage_error from None
        if is_newer:
            raise JobError(f"{file} was written by a newer release. Upgrade raytrain.")
        if not _REQUIRED_KEYS[name] <= values.keys():
            raise damage_error
        return values


def holds_other_files(folder: Location) -> bool:
    """Returns whether the folder holds more than hidden files and a log, which can exist before a run or sweep does."""
    visible_names = [child.name for child in folder.children() if not child.name.startswith(".")]
    return any(name != "log.txt" for name in visible_names)


def _has_saved_weights(folder: Location) -> bool:
    has_checkpoint = any(file.name == "state.json" for file in (folder / "checkpoints").files())
    return has_checkpoint or (folder / "final").exists()


def training_settings(job: Job, corrected_keys: frozenset[str] = frozenset()) -> Fingerprint:
    """Returns the keys that may change while a run is unfinished, but would give a finished run another result."""
    values = {f"optim.{key}": value for key, value in job.optim.model_dump(mode="json").items()}
    values["train.precision"] = job.train.precision
    values["train.ema_decay"] = job.train.ema_decay
    values["finetune.frozen_dtype"] = job.finetune.frozen_dtype
    values["checkpoint.monitor"] = job.checkpoint.monitor
    values["checkpoint.mode"] = job.checkpoint.mode
    values[PATIENCE_KEY] = job.train.early_stopping
    values["callbacks"] = list(job.callbacks)
    values["evaluate.every"] = job.evaluate.every
    values["evaluate.envs"] = job.evaluate.model_dump(mode="json")["envs"]
    return Fingerprint(values, models=[("", job)], corrected_keys=corrected_keys)
