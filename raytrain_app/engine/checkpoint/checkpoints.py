"""Checkpoint files. The tensors are in safetensors and the rest is in JSON, so reading them can execute no code.

A checkpoint is a folder with two files. The manifest holds the JSON values and the checksums of both files. It is
written last and deleted first, so a folder counts as a checkpoint, or is "published", only while it has a manifest.
"""

import hashlib
import json
import re
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import safetensors.torch
from torch import Tensor

from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location

FORMAT_VERSION = 1
_TENSORS_FILE = "state.safetensors"
_MANIFEST_FILE = "state.json"
_FOLDER_NAME = re.compile(r"step-\d{12}-[0-9a-f]{8}")


@dataclass
class Snapshot:
    """The contents of a checkpoint: tensors on the host, and JSON values."""

    tensors: dict[str, Tensor]
    values: dict[str, Any]


class StoredCheckpoint(NamedTuple):
    """A checkpoint that has been read, and where it came from."""

    folder: Location
    snapshot: Snapshot


class DamagedCheckpoint(Exception):
    """A checkpoint's files are missing, cut short or altered."""


def write_checkpoint(folder: Location, snapshot: Snapshot, before_publishing: Callable[[], None]) -> None:
    """Writes the tensors, calls `before_publishing`, and then writes the manifest."""
    tensor_bytes = safetensors.torch.save(snapshot.tensors)
    (folder / _TENSORS_FILE).write_bytes(tensor_bytes)
    body = {"tensors_sha256": _sha256(tensor_bytes), "values": snapshot.values}
    before_publishing()
    if not (folder / _TENSORS_FILE).is_file():
        # Another rank that was the writer for a while has taken the folder for a killed writer's.
        raise FileNotFoundError(f"{folder / _TENSORS_FILE} was deleted before it could be published")
    manifest = {"format_version": FORMAT_VERSION, "sha256": _json_sha256(body), "body": body}
    (folder / _MANIFEST_FILE).write_bytes(json.dumps(manifest).encode())


def read_checkpoint(folder: Location) -> Snapshot:
    """Reads and verifies a checkpoint. Storage that cannot be reached raises OSError, and not DamagedCheckpoint."""
    try:
        manifest = json.loads((folder / _MANIFEST_FILE).read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise JobError(f"{folder} has checkpoint format {manifest['format_version']}. Upgrade raytrain to read it.")
        body = manifest["body"]
        tensor_bytes = (folder / _TENSORS_FILE).read_bytes()
        if manifest["sha256"] != _json_sha256(body) or body["tensors_sha256"] != _sha256(tensor_bytes):
            raise DamagedCheckpoint("a checksum does not match")
    except JobError:
        # A JobError is a ValueError, which the next clause would take for damage.
        raise
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpoint(f"a file is missing or unreadable: {error}") from error
    return Snapshot(tensors=safetensors.torch.load(tensor_bytes), values=body["values"])


class CheckpointManager:
    """Manages a run's `checkpoints/` folder on rank 0. It keeps the newest `keep` checkpoints."""

    def __init__(self, folder: Location, keep: int) -> None:
        self._folder = folder
        self._keep = keep
        self._damaged_folders: list[Location] = []

    def read_newest(self, warn: Callable[[str], None]) -> StoredCheckpoint | None:
        """Reads the newest checkpoint that is not damaged, and warns about each newer one that is."""
        for folder in reversed(self._list_folders()):
            if not _is_published(folder):
                continue
            try:
                return StoredCheckpoint(folder, read_checkpoint(folder))
            except DamagedCheckpoint as error:
                self._damaged_folders.append(folder)
                warn(f"The checkpoint {folder} is damaged ({error}). Falling back to what came before it.")
        return None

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
            self._delete_old_folders(new_folder=folder)
        return folder

    def _delete_old_folders(self, new_folder: Location) -> None:
        """Deletes all but the new checkpoint and the newest `keep` good ones. Damaged and unfinished ones go too."""
        undamaged = [folder for folder in self._list_folders() if folder not in self._damaged_folders]
        published = [folder for folder in undamaged if _is_published(folder)]
        folders_to_keep = {new_folder, *published[-self._keep :]}
        for folder in set(self._list_folders()) - folders_to_keep:
            _delete(folder)

    def _list_folders(self) -> list[Location]:
        """Returns the checkpoints' folders, published or not, from the lowest step to the highest."""
        return [child for child in self._folder.children() if _FOLDER_NAME.fullmatch(child.name)]


def _is_published(folder: Location) -> bool:
    return (folder / _MANIFEST_FILE).is_file()


def _delete(folder: Location) -> None:
    with suppress(OSError):
        (folder / _MANIFEST_FILE).delete()
        folder.delete()


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _json_sha256(body: dict[str, Any]) -> str:
    return _sha256(json.dumps(body).encode())
