"""`run.json` and `summary.json`: which run a folder holds, and how it ended."""

import json
import uuid
from collections.abc import Mapping
from typing import Any

from raytrain_app.config.fingerprint import Fingerprint
from raytrain_app.config.jobfile import dump_job
from raytrain_app.config.schema import Job
from raytrain_app.core.spec import DataSpec
from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location

FORMAT_VERSION = 1


class RunRecord:
    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._earlier = self._read("run.json")
        self.summary = self._read("summary.json")
        if not self._earlier and any(each.name[0] != "." and each.name != "log.txt" for each in folder.children()):
            raise JobError(f"{folder} holds files that are not a run's. Use another run.name or run.storage.")
        self.id: str = self._earlier.get("id") or uuid.uuid4().hex[:12]
        saved = (
            any(file.name == "state.json" for file in (folder / "checkpoints").files()) or (folder / "final").exists()
        )
        if self.summary and not self.summary["steps"] and not saved:
            self._earlier = {}  # it never took a step, so any job may have the name
        self._replaced: dict[str, bytes] = {}

    @property
    def crashed(self) -> bool:
        return bool(self._earlier and not self.summary)

    def resumed_data(self, identity: Fingerprint) -> DataSpec | None:
        """The description of the data that the folder's run started with. Refuses a job that is not that run."""
        if not self._earlier:
            return None
        if changes := identity.changes_since(self._earlier["identity"]):
            raise JobError(
                f"{self._folder} holds a run of a different job:\n{changes}\n"
                "Use a new run.name. To start from this run's weights, add run.init_from with its folder."
            )
        return DataSpec.model_validate(self._earlier["data"])

    def is_finished(self, job: Job, steps: int) -> bool:
        if self.summary.get("status") != "finished" or self.summary["steps"] < steps:
            return False
        if changes := training_settings(job).changes_since(self._earlier["settings"]):
            raise JobError(
                f"{self._folder} has finished, with other settings:\n{changes}\n"
                "Use a new run.name, or raise train.steps to go on with the new ones."
            )
        return True

    def start(self, job: Job, identity: Fingerprint, data: DataSpec) -> None:
        record = {
            "id": self.id,
            "identity": identity.values,
            "settings": training_settings(job).values,
            "data": data.model_dump(mode="json"),
        }
        files = [self._folder / name for name in ("run.json", "config.yaml", "summary.json", "eval.json")]
        self._replaced = {file.name: file.read_bytes() for file in files if self._earlier and file.is_file()}
        self._write("run.json", record)
        (self._folder / "config.yaml").write_bytes(dump_job(job).encode())
        for file in files[2:]:  # they would be of a model that is about to be replaced
            file.delete()

    def undo(self) -> bool:
        """Puts back what `start` replaced, and says whether there was anything."""
        for name, data in self._replaced.items():
            (self._folder / name).write_bytes(data)
        return bool(self._replaced)

    def end(self, summary: Mapping[str, Any]) -> None:
        self.summary = self._write("summary.json", summary)

    def _write(self, name: str, values: Mapping[str, Any]) -> dict[str, Any]:
        values = {"format_version": FORMAT_VERSION, **values}
        (self._folder / name).write_bytes(json.dumps(values, indent=1, allow_nan=False).encode() + b"\n")
        return values

    def _read(self, name: str) -> dict[str, Any]:
        file = self._folder / name
        if not file.is_file():
            return {}
        try:
            values = json.loads(file.read_bytes())
            newer = values["format_version"] > FORMAT_VERSION
        except (ValueError, KeyError, TypeError):
            raise JobError(f"{file} is damaged, or not raytrain's. Restore it, or use another run.name.") from None
        if newer:
            raise JobError(f"{file} was written by a newer release. Upgrade raytrain.")
        return values


def training_settings(job: Job) -> Fingerprint:
    """Returns the keys that may change while a run is unfinished, but would give a finished run another result."""
    values = {f"optim.{key}": value for key, value in job.optim.model_dump(mode="json").items()}
    values["train.precision"] = job.train.precision
    values["train.ema_decay"] = job.train.ema_decay
    return Fingerprint(values, models=[("", job)])
