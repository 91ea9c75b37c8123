"""Checkpoint files: tensors in safetensors, the rest in JSON, both checksummed. Neither can execute anything."""

import hashlib
import json
import re
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import safetensors.torch
from torch import Tensor

from raytrain_app.errors import JobError, RunFailed
from raytrain_app.utils.storage import Location

FORMAT_VERSION = 1
_TENSORS = "state.safetensors"
_MANIFEST = "state.json"  # written last and deleted first: a folder without it is no checkpoint


@dataclass
class Snapshot:
    tensors: dict[str, Tensor]
    values: dict[str, Any]


class Damaged(Exception):
    pass


def write(folder: Location, snapshot: Snapshot, before_publishing: Callable[[], None] = lambda: None) -> None:
    data = safetensors.torch.save(snapshot.tensors)
    (folder / _TENSORS).write_bytes(data)
    body = {"tensors_sha256": hashlib.sha256(data).hexdigest(), "values": snapshot.values}
    before_publishing()
    manifest = {"format_version": FORMAT_VERSION, "sha256": _digest(body), "body": body}
    (folder / _MANIFEST).write_bytes(json.dumps(manifest).encode())


def read(folder: Location) -> Snapshot:
    """Storage that cannot be reached raises OSError, which is not the same as damage."""
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise JobError(f"{folder} has checkpoint format {manifest['format_version']}. Upgrade raytrain to read it.")
        body, data = manifest["body"], (folder / _TENSORS).read_bytes()
        if manifest["sha256"] != _digest(body) or body["tensors_sha256"] != hashlib.sha256(data).hexdigest():
            raise Damaged("a checksum does not match")
    except JobError:
        raise
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise Damaged(f"a file is missing or unreadable: {error}") from error
    return Snapshot(safetensors.torch.load(data), body["values"])


def _digest(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body).encode()).hexdigest()


class Checkpoints:
    """A run's `checkpoints/` folder, as rank 0 keeps it."""

    def __init__(self, folder: Location, keep: int) -> None:
        self._folder, self._keep = folder, keep
        self.write_s = 0.0  # how long the last one took
        self._damaged: list[Location] = []
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None

    def newest(self, warn: Callable[[str], None]) -> tuple[Location, Snapshot] | None:
        for folder in filter(_published, reversed(self._all())):
            try:
                return folder, read(folder)
            except Damaged as error:
                self._damaged.append(folder)
                warn(f"The checkpoint {folder} is damaged ({error}). Falling back to what came before it.")
        return None

    def save(self, snapshot: Snapshot, before_publishing: Callable[[], None], then: Callable[[Location], None]) -> None:
        """Writes in the background. Call `wait` before taking the snapshot, so that there is never more than one."""
        # Unique per write, so that files left by a killed writer never mix with these.
        folder = self._folder / f"step-{snapshot.values['state']['step']:012d}-{uuid.uuid4().hex[:8]}"
        self._writing = self._writer.submit(self._save, folder, snapshot, before_publishing, then)

    @property
    def failed(self) -> bool:
        return bool(self._writing and self._writing.done() and self._writing.exception())

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _save(
        self,
        folder: Location,
        snapshot: Snapshot,
        before_publishing: Callable[[], None],
        then: Callable[[Location], None],
    ) -> None:
        start = time.monotonic()
        try:
            write(folder, snapshot, before_publishing)
            self.write_s = time.monotonic() - start
        except OSError as error:
            _delete(folder)
            raise RunFailed(
                f"Cannot write the checkpoint {folder}: {error}. The earlier checkpoints are whole. "
                "Free some space or restore access, then run the job again to continue."
            ) from None
        with suppress(OSError):  # the next save tries again
            good = [each for each in self._all() if each not in self._damaged and _published(each)]
            for old in set(self._all()) - {folder, *good[-self._keep :]}:
                _delete(old)
        then(folder)

    def _all(self) -> list[Location]:
        return [each for each in self._folder.children() if re.fullmatch(r"step-\d{12}-[0-9a-f]{8}", each.name)]


def _published(folder: Location) -> bool:
    return (folder / _MANIFEST).is_file()


def _delete(folder: Location) -> None:
    with suppress(OSError):
        (folder / _MANIFEST).delete()
        folder.delete()
