"""Checkpoint files. The tensors are in safetensors and the rest is in JSON, so reading them can execute no code.

A checkpoint is a folder with two files. The manifest holds the JSON values and the checksums of both files. It is
written last and deleted first, so a folder counts as a checkpoint, or is "published", only while it has a manifest.
"""

import hashlib
import json
import re
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import safetensors.torch
from torch import Tensor

from raytrain_app.engine.checkpoint.marks import CheckpointMarks, steps_to_keep
from raytrain_app.errors import JobError
from raytrain_app.model_state.checkpoint_files import (
    MANIFEST_FILE,
    TENSORS_FILE,
    DamagedCheckpoint,
    Manifest,
    read_manifest,
)
from raytrain_app.utils.storage import Location

# This file lies beside the checkpoints of a run that has diverged. It names those that must not be resumed.
_DIVERGENCES_FILE = "divergences.json"
_DIVERGENCES_VERSION = 1
_FOLDER_NAME = re.compile(r"step-\d{12}-[0-9a-f]{8}")


@dataclass
class Snapshot:
    """The contents of a checkpoint: tensors on the host, and JSON values."""

    tensors: dict[str, Tensor]
    values: dict[str, Any]
    # This is the format version to write it with.
    format_version: int = 1


class StoredCheckpoint(NamedTuple):
    """A checkpoint that has been read, and where it came from."""

    folder: Location
    snapshot: Snapshot


def write_checkpoint(folder: Location, snapshot: Snapshot, before_publishing: Callable[[], None]) -> None:
    """Writes the tensors, calls `before_publishing`, and then writes the manifest."""
    tensor_bytes = safetensors.torch.save(snapshot.tensors)
    (folder / TENSORS_FILE).write_bytes(tensor_bytes)
    manifest = Manifest(tensors_sha256=_sha256(tensor_bytes), values=snapshot.values)
    before_publishing()
    if not (folder / TENSORS_FILE).is_file():
        # Another rank that was the writer for a while has taken the folder for a killed writer's.
        raise FileNotFoundError(f"{folder / TENSORS_FILE} was deleted before it could be published")
    (folder / MANIFEST_FILE).write_bytes(manifest.to_bytes(snapshot.format_version))


def read_checkpoint(folder: Location) -> Snapshot:
    """Reads and verifies a checkpoint. Storage that cannot be reached raises OSError, and not DamagedCheckpoint."""
    manifest = read_manifest(folder)
    try:
        tensor_bytes = (folder / TENSORS_FILE).read_bytes()
    except FileNotFoundError as error:
        raise DamagedCheckpoint(f"a file is missing or unreadable: {error}") from error
    if manifest.tensors_sha256 != _sha256(tensor_bytes):
        raise DamagedCheckpoint("a checksum does not match")
    return Snapshot(tensors=safetensors.torch.load(tensor_bytes), values=manifest.values)


class CheckpointManager:
    """Manages a run's `checkpoints/` folder on rank 0. It keeps the newest `keep`, and the last healthy one."""

    def __init__(self, folder: Location, keep: int) -> None:
        self._folder = folder
        self._keep = keep
        self._damaged_folders: list[Location] = []

    def read_newest(self, warn: Callable[[str], None]) -> StoredCheckpoint | None:
        """Reads the newest checkpoint that is not damaged, and warns about each newer one that is."""
        discarded_names = self.read_divergences().get("discarded", [])
        for folder in reversed(self._list_folders()):
            if folder.name in discarded_names:
                self._damaged_folders.append(folder)
                continue
            if not _is_published(folder):
                continue
            try:
                return StoredCheckpoint(folder, read_checkpoint(folder))
            except DamagedCheckpoint as error:
                self._damaged_folders.append(folder)
                warn(f"The checkpoint {folder} is damaged ({error}). Falling back to what came before it.")
        return None

    def read_newest_state(self) -> dict[str, Any] | None:
        """Returns the JSON values of `TrainState` in the newest whole manifest, or None. It reads no tensors."""
        discarded_names = self.read_divergences().get("discarded", [])
        for folder in reversed(self._list_folders()):
            with suppress(DamagedCheckpoint):
                if folder.name not in discarded_names:
                    return dict(read_manifest(folder).values["state"])
        return None

    def find_healthy_step(self, marks: CheckpointMarks) -> int:
        """Returns the step of the newest checkpoint that a diverged run can go back to, or 0 if there is none."""
        for folder in reversed(self._list_folders()):
            step = _step_of(folder)
            if folder in self._damaged_folders or not _is_published(folder):
                continue
            is_unmarked = step < marks.first_marked_step
            if not marks.is_healthy(step) and not is_unmarked:
                continue
            with suppress(DamagedCheckpoint):
                snapshot = read_checkpoint(folder)
                if not (is_unmarked and _was_overflowing(snapshot)):
                    return step
        return 0

    def discard_after(self, step: int, values: Mapping[str, Any]) -> None:
        """Stores `values` for `read_divergences`, and deletes the later checkpoints. One write decides both."""
        folders = [folder for folder in self._list_folders() if _step_of(folder) > step]
        record = {"format_version": _DIVERGENCES_VERSION, **values, "discarded": [folder.name for folder in folders]}
        (self._folder / _DIVERGENCES_FILE).write_bytes(json.dumps(record).encode())
        self._damaged_folders += folders
        for folder in folders:
            _delete(folder)

    def read_divergences(self) -> dict[str, Any]:
        """Returns what `discard_after` has stored, or an empty dict if the run has never diverged."""
        file = self._folder / _DIVERGENCES_FILE
        if not file.is_file():
            return {}
        try:
            return dict(json.loads(file.read_bytes()))
        except (ValueError, TypeError):
            raise JobError(
                f"{file} is damaged. Delete it, and the run goes on with what its checkpoint says."
            ) from None

    def write(self, snapshot: Snapshot, before_publishing: Callable[[], None]) -> Location:
        """Writes a checkpoint, deletes the old ones, and returns its folder. `before_publishing` may raise to stop."""
        step = snapshot.values["state"]["step"]
        # The random suffix keeps these files apart from any that a killed writer left for the same step.
        folder = self._folder / f"step-{step:012d}-{uuid.uuid4().hex[:8]}"
        try:
            write_checkpoint(folder, snapshot, before_publishing)
        except Exception:
            _delete(folder)
            raise
        # If the old checkpoints cannot be deleted now, the next save tries again.
        with suppress(OSError):
            self._delete_old_folders(new_folder=folder, values=snapshot.values)
        return folder

    def _delete_old_folders(self, new_folder: Location, values: Mapping[str, Any]) -> None:
        """Deletes all but the new checkpoint, the newest `keep` whole ones, and those that its marks ask for."""
        undamaged = [folder for folder in self._list_folders() if folder not in self._damaged_folders]
        published = [folder for folder in undamaged if _is_published(folder)]
        # An earlier checkpoint of the same step was saved out of turn, and may still have work due that is now done.
        published = [folder for folder in published if folder == new_folder or _step_of(folder) != _step_of(new_folder)]
        folders_by_step = {_step_of(folder): folder for folder in [*published, new_folder]}
        marked_folders = [folders_by_step[step] for step in steps_to_keep(values, folders_by_step)]
        folders_to_keep = {new_folder, *published[-self._keep :], *marked_folders}
        for folder in set(self._list_folders()) - folders_to_keep:
            _delete(folder)

    def _list_folders(self) -> list[Location]:
        """Returns the checkpoints' folders, published or not, from the lowest step to the highest."""
        return [child for child in self._folder.children() if _FOLDER_NAME.fullmatch(child.name)]


def _is_published(folder: Location) -> bool:
    return (folder / MANIFEST_FILE).is_file()


def _step_of(folder: Location) -> int:
    _, step, _ = folder.name.split("-")
    return int(step)


def _was_overflowing(snapshot: Snapshot) -> bool:
    """Returns whether the run was skipping its steps for NaN or infinity. An unmarked checkpoint tells no more."""
    skips_by_cause = snapshot.values["guard"]["streak"]
    return "nonfinite_loss" in skips_by_cause or "nonfinite_grad" in skips_by_cause


def _delete(folder: Location) -> None:
    with suppress(OSError):
        (folder / MANIFEST_FILE).delete()
        folder.delete()


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
