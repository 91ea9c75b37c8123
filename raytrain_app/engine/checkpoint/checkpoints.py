"""Checkpoint files. The tensors are in safetensors and the rest is in JSON, so reading them can execute no code.

A checkpoint is a folder with a manifest and the tensors' files. A small, unsharded state has one such file, which
earlier releases can read. The manifest holds the JSON values and all checksums. It is written last and deleted first,
so a folder counts as a checkpoint, or is "published", only while it has a manifest.
"""

import hashlib
import json
import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from raytrain_app.engine.checkpoint import division
from raytrain_app.engine.checkpoint.marks import CheckpointMarks, steps_to_keep
from raytrain_app.errors import JobError
from raytrain_app.model_state.checkpoint_files import (
    FORMAT_VERSION,
    MANIFEST_FILE,
    TENSORS_FILE,
    DamagedCheckpoint,
    Manifest,
    read_manifest,
)
from raytrain_app.model_state.part_files import PartFile, write_part
from raytrain_app.model_state.part_reader import Entry, PartReader, checksum_blocks
from raytrain_app.utils.storage import Location
from raytrain_app.utils.tensor_stream import DamagedTensors
from raytrain_app.utils.tensor_writing import write_tensors

# This file lies beside the checkpoints of a run that has diverged. It names those that must not be resumed.
_DIVERGENCES_FILE = "divergences.json"
_DIVERGENCES_VERSION = 1
_FOLDER_NAME = re.compile(r"step-\d{12}-[0-9a-f]{8}")


@dataclass
class Snapshot:
    """The contents of a checkpoint: tensors and JSON values."""

    # Only a snapshot that has been read has stored tensors, and only one that is to be written has a rank's rows.
    tensors: dict[str, Any]
    values: dict[str, Any]
    # This is the lowest format version whose release reads the values rightly.
    format_version: int = 1


class Verified(NamedTuple):
    """Some of a checkpoint's files, all of whose bytes have been checked."""

    files: dict[str, PartFile]
    entries: list[Entry]


def write_checkpoint(
    folder: Location,
    snapshot: Snapshot,
    before_publishing: Callable[[], None],
    check: Callable[[], None] = lambda: None,
) -> None:
    """Writes tensors that are on the host, calls `before_publishing`, and then writes the manifest.

    `check` is called between the files. Both functions may raise to stop the write.
    """
    if division.is_small(snapshot.tensors):
        digest = hashlib.sha256()
        write_tensors(folder / TENSORS_FILE, snapshot.tensors, on_bytes=digest.update)
        manifest = Manifest(snapshot.values, tensors_sha256=digest.hexdigest())
    else:
        manifest = Manifest(snapshot.values, parts=write_part(folder, 0, snapshot.tensors, before_each_file=check))
    before_publishing()
    _write_manifest(folder, manifest, snapshot.format_version)


def read_checkpoint(folder: Location) -> Snapshot:
    """Verifies and opens a checkpoint. Storage that cannot be reached raises OSError, and not DamagedCheckpoint."""
    manifest = read_manifest(folder)
    return open_verified(folder, manifest, [verify(folder, manifest, slice(None))])


def verify(folder: Location, manifest: Manifest, share: slice) -> Verified:
    """Reads this share of a checkpoint's files to their ends, and keeps none of their tensors."""
    with _damage_as_checkpoints():
        if manifest.parts is None:
            names = [TENSORS_FILE][share]
            files = {name: checksum_blocks(folder / name, manifest.tensors_sha256 or "") for name in names}
        else:
            files = dict(list(manifest.parts.items())[share])
            for name in files:
                PartReader(folder, files).verify(name)
        return Verified(files, [entry for name in files for entry in PartReader(folder, files).read_entries(name)])


def open_verified(folder: Location, manifest: Manifest, shares: Sequence[Verified]) -> Snapshot:
    """Reads a small checkpoint at once. The tensors of any other are read when they are loaded."""
    files = {name: file for share in shares for name, file in share.files.items()}
    with _damage_as_checkpoints():
        stored = PartReader(folder, files).open_tensors([entry for share in shares for entry in share.entries])
        if manifest.parts is None and files[TENSORS_FILE].size <= division.SMALL_STATE_BYTES:
            return Snapshot({name: tensor.read() for name, tensor in stored.items()}, manifest.values)
    return Snapshot(stored, manifest.values)


class CheckpointManager:
    """Manages a run's `checkpoints/` folder on rank 0. It keeps the newest `keep`, and the last healthy one.

    `is_in_use` says whether an unpublished folder is still being written.
    """

    def __init__(self, folder: Location, keep: int, is_in_use: Callable[[Location], bool] = lambda _: False) -> None:
        self._folder = folder
        self._keep = keep
        self._is_in_use = is_in_use
        self._damaged_folders: list[Location] = []

    def list_resumable(self) -> list[Location]:
        """Returns the published checkpoints that no rollback has discarded, newest first."""
        discarded_names = self.read_divergences().get("discarded", [])
        folders = self._list_folders()[::-1]
        self._damaged_folders += [folder for folder in folders if folder.name in discarded_names]
        return [folder for folder in folders if folder.name not in discarded_names and _is_published(folder)]

    def note_damage(self, folder: Location) -> None:
        """Has the next save delete this checkpoint."""
        self._damaged_folders.append(folder)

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

    def new_folder(self, step: int) -> Location:
        # The random suffix keeps these files apart from any that a killed writer left for the same step.
        return self._folder / f"step-{step:012d}-{uuid.uuid4().hex[:8]}"

    def write(
        self, snapshot: Snapshot, before_publishing: Callable[[], None], check: Callable[[], None] = lambda: None
    ) -> Location:
        """Writes a whole checkpoint as `write_checkpoint` does, deletes the old ones, and returns its folder."""
        folder = self.new_folder(snapshot.values["state"]["step"])
        try:
            write_checkpoint(folder, snapshot, before_publishing, check)
        except Exception:
            _delete(folder)
            raise
        self._delete_old_folders(folder, snapshot.values, check)
        return folder

    def publish(self, folder: Location, manifest: Manifest, check: Callable[[], None]) -> None:
        """Publishes the parts that the ranks have written, and deletes the old checkpoints."""
        _write_manifest(folder, manifest, FORMAT_VERSION)
        self._delete_old_folders(folder, manifest.values, check)

    def _delete_old_folders(self, new_folder: Location, values: Mapping[str, Any], check: Callable[[], None]) -> None:
        # If the old checkpoints cannot be deleted now, the next save tries again.
        with suppress(OSError):
            folders = [folder for folder in self._list_folders() if folder == new_folder or not self._is_in_use(folder)]
            # A rank that is no longer the writer does not know which folders the next one is filling.
            check()
            for folder in set(folders) - self._folders_to_keep(folders, new_folder, values):
                _delete(folder)

    def _folders_to_keep(
        self, folders: list[Location], new_folder: Location, values: Mapping[str, Any]
    ) -> set[Location]:
        """Returns the new checkpoint, the newest `keep` whole ones, and those that its marks ask for."""
        undamaged = [folder for folder in folders if folder not in self._damaged_folders]
        published = [folder for folder in undamaged if _is_published(folder)]
        # An earlier checkpoint of the same step was saved out of turn, and may still have work due that is now done.
        published = [folder for folder in published if folder == new_folder or _step_of(folder) != _step_of(new_folder)]
        folders_by_step = {_step_of(folder): folder for folder in [*published, new_folder]}
        marked_folders = [folders_by_step[step] for step in steps_to_keep(values, folders_by_step)]
        return {new_folder, *published[-self._keep :], *marked_folders}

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


def _write_manifest(folder: Location, manifest: Manifest, format_version: int) -> None:
    names = [TENSORS_FILE] if manifest.parts is None else manifest.parts
    if missing := set(names) - {file.name for file in folder.children()}:
        # Another rank that was the writer for a while has taken the folder for a killed writer's.
        raise FileNotFoundError(f"{folder / min(missing)} was deleted before it could be published")
    (folder / MANIFEST_FILE).write_bytes(manifest.to_bytes(format_version))


@contextmanager
def _damage_as_checkpoints() -> Iterator[None]:
    try:
        yield
    except DamagedTensors as error:
        raise DamagedCheckpoint(str(error)) from None
