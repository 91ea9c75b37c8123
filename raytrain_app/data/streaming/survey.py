"""What `data.cache` remembers about a source that is read in place, so that a later start need not look again."""

import hashlib
import json
import posixpath
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from raytrain_app.core.notes import Note
from raytrain_app.data.findings import Finding
from raytrain_app.data.store import Store
from raytrain_app.data.streaming.budget import ShardBytes
from raytrain_app.data.streaming.converted import ConvertedShard
from raytrain_app.data.streaming.fetching import Stamp
from raytrain_app.data.streaming.loader import ShardLoader
from raytrain_app.data.streaming.shard_cache import Workspace, bytes_on_disk
from raytrain_app.utils.storage import Location

_CHECKSUM_LENGTH = 12
# Other shards may take this many times the room that the sampled ones do for their size.
_MARGIN = 1.05


class Footprint(NamedTuple):
    """The bytes that some shards have taken on the disk, and their sizes as their converter measures them."""

    size: int = 0
    stored_bytes: int = 0
    peak_bytes: int = 0

    def plus(self, size: int, workspace: Workspace) -> "Footprint":
        stored_bytes = bytes_on_disk(workspace.folder)
        peak_bytes = max(stored_bytes, workspace.used_bytes)
        return Footprint(self.size + size, self.stored_bytes + stored_bytes, self.peak_bytes + peak_bytes)

    @property
    def peak_bytes_per_size(self) -> float:
        return self.peak_bytes / max(1, self.size)

    def of_shard(self, size: int) -> ShardBytes:
        scale = _MARGIN * size / max(1, self.size)
        stored_bytes = max(1, round(scale * self.stored_bytes))
        return ShardBytes(stored=stored_bytes, downloaded=round(scale * (self.peak_bytes - self.stored_bytes)))


class Measurer:
    """Converts the sampled shards into the node's cache, where training finds them again, and adds up their room."""

    def __init__(self, loader: ShardLoader) -> None:
        self.footprint = Footprint()
        self._loader = loader

    def convert(self, shard: int, convert: Callable[[Workspace], ConvertedShard]) -> ConvertedShard:
        def measured(workspace: Workspace) -> ConvertedShard:
            converted = convert(workspace)
            footprints.append(self.footprint.plus(self._loader.converter.size(shard), workspace))
            return converted

        # A conversion starts again if it has had to wait for room.
        footprints: list[Footprint] = []
        converted = self._loader.convert_afresh(shard, measured)
        self.footprint = footprints[-1]
        return converted


def survey_folder(cache: Location, key: str) -> Location:
    return cache / "in-place" / key


def remember(file: Location, find_out: Callable[[], Any], is_stale: bool = False) -> Any:
    """Returns the file's JSON. If there is none, it is what `find_out` returns, and is saved where that is possible."""
    if not is_stale:
        with suppress(OSError, ValueError):
            return json.loads(file.read_bytes())
    text = json.dumps(find_out())
    with suppress(OSError):
        file.write_bytes(text.encode())
    return json.loads(text)


def _files_checksum(stamps: Mapping[Location, Stamp]) -> str:
    """Stands in for a checksum of the content, which would take a pass over all of it."""
    # The folder is left out, so that the files may move. A file without a time has its version in its path, though.
    root = posixpath.commonpath([file.parent.path for file in stamps])
    records = [[file.path.removeprefix(root if stamp.modified_at else ""), *stamp] for file, stamp in stamps.items()]
    return hashlib.sha256(json.dumps(records).encode()).hexdigest()[:_CHECKSUM_LENGTH]


def describe_files(stamps: Mapping[Location, Stamp]) -> str:
    size = sum(stamp.size for stamp in stamps.values())
    return f"{len(stamps)} files of {size} bytes whose names, sizes and times have checksum {_files_checksum(stamps)}"


def describe_content(stamps: Mapping[Location, Stamp], sample: Store) -> str:
    """Describes a table for the run's identity. The sample stands for the way in which its files are read."""
    return f"{describe_files(stamps)}, and a sample with checksum {sample.location.name[:_CHECKSUM_LENGTH]}"


def sample_notes(findings: Sequence[Finding]) -> list[Note]:
    """No run of an earlier release read a source in place, so none needs a correction."""
    notes = []
    for finding in findings:
        if not finding.is_correction:
            note = finding.to_note()
            notes.append(replace(note, text=f"{note.text} Only a sample was looked at.") if finding.rows else note)
    return notes
