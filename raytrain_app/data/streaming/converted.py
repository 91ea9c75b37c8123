"""A converted shard, as it lies in the node's cache: ordinary stores, and a list of the rows that could not be read."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from raytrain_app.core.batch import Arrays
from raytrain_app.data.cache import StoredRows, write_unindexed
from raytrain_app.data.disk_space import stored_bytes
from raytrain_app.data.formats.records import NamedClasses
from raytrain_app.data.store import Store
from raytrain_app.data.streaming.shard_cache import BLOCK_BYTES, Workspace
from raytrain_app.utils.storage import Location

RECORD_NAME = "shard.json"


class BadRows(NamedTuple):
    """Consecutive rows of a shard that could not be read."""

    start: int
    stop: int
    reason: str


class ConvertedShard(NamedTuple):
    # This counts the bad rows too.
    rows: int
    # A table's store lacks the bad rows. A robot's has them, since only their frames are lost.
    store: Store
    cameras: Mapping[str, Store]
    # These are in order.
    bad_rows: Sequence[BadRows]
    # What is doubtful about the rows, in the words of their findings.
    doubts: Sequence[str]
    class_names: Sequence[NamedClasses] = ()

    @property
    def lacks_bad_rows(self) -> bool:
        return self.store.rows < self.rows

    def look_up(self, rows: np.ndarray) -> tuple[np.ndarray, dict[int, str]]:
        """Returns where these rows of the shard are in its store, and why some cannot be read, by their position."""
        if not self.bad_rows:
            return rows, {}
        starts = np.array([bad.start for bad in self.bad_rows])
        stops = np.array([bad.stop for bad in self.bad_rows])
        passed = np.searchsorted(stops, rows, side="right")
        is_bad = np.searchsorted(starts, rows, side="right") > passed
        errors = {position: self.bad_rows[passed[position]].reason for position in np.flatnonzero(is_bad).tolist()}
        if self.lacks_bad_rows:
            rows = rows - np.concatenate([[0], np.cumsum(stops - starts)])[passed]
        return rows, errors

    def save(self, workspace: Workspace) -> None:
        """The record is written last, and shows that the shard is whole."""
        record = self._asdict() | {
            "store": self.store.location.name,
            "cameras": {key: store.location.name for key, store in self.cameras.items()},
        }
        data = json.dumps(record).encode()
        workspace.reserve(len(data) + 2 * BLOCK_BYTES)
        Location.of(workspace.folder / RECORD_NAME).write_bytes(data)

    @classmethod
    def load(cls, folder: Path) -> "ConvertedShard | None":
        try:
            record = json.loads((folder / RECORD_NAME).read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        shard = cls(
            rows=record["rows"],
            store=Store(Location.of(folder / record["store"])),
            cameras={key: Store(Location.of(folder / name)) for key, name in record["cameras"].items()},
            bad_rows=[BadRows(*fields) for fields in record["bad_rows"]],
            doubts=record["doubts"],
            class_names=[NamedClasses(*fields) for fields in record.get("class_names", ())],
        )
        return shard if all(store.is_complete() for store in (shard.store, *shard.cameras.values())) else None


def write_blocks(workspace: Workspace, blocks: Iterable[Arrays], origin: object) -> StoredRows:
    """Writes a store into the workspace, after reserving room for each block."""

    def reserved() -> Iterator[Arrays]:
        # The manifest and three folders take a block each.
        workspace.reserve(4 * BLOCK_BYTES)
        names: set[str] = set()
        for block in blocks:
            for name, values in block.items():
                file_count = 0 if name in names else 3 if values.dtype == object else 1
                workspace.reserve(stored_bytes(values) + file_count * BLOCK_BYTES)
            names.update(block)
            yield block

    return write_unindexed(Location.of(workspace.folder), reserved, origin)
