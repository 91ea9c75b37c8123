"""Converts the shards of a table, and sets aside the rows that cannot be read."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import pyarrow.parquet as pq

from raytrain_app.core.batch import Arrays
from raytrain_app.data.formats.blocks import BlockReader, is_empty
from raytrain_app.data.formats.files import file_row_readers, is_json, row_group_reader
from raytrain_app.data.formats.json_lines import sound_json_rows
from raytrain_app.data.formats.parquet import RowError, open_parquet
from raytrain_app.data.formats.ranges import RangeReader, slice_rows
from raytrain_app.data.formats.reader import READ_TASK_BYTES
from raytrain_app.data.formats.records import RowReader, Rows
from raytrain_app.data.formats.suffixes import SHARD_SUFFIXES
from raytrain_app.data.formats.webdataset import scanned_row_readers
from raytrain_app.data.streaming.converted import BadRows, ConvertedShard, write_blocks
from raytrain_app.data.streaming.fetching import Fetcher, Stamp, fetching
from raytrain_app.data.streaming.parquet_shards import RowGroups, column_spans
from raytrain_app.data.streaming.shard_cache import Workspace
from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location

# A file of up to this size takes one request, even if only some of its columns are read.
_SMALL_FILE_BYTES = 1 << 20
_REST_LOST = "This one sample stands for all of the file's rows that follow the last sound one."

# Is shown some sound rows as they were read, with their block.
RowsFn = Callable[[Rows, Arrays], None]

# A process downloads several shards at once, but converts one. That bounds its memory, and tokenizers need it. The
# keys are process ids, because a forked child must not wait for a lock that its parent held.
_conversion_locks: dict[int, threading.Lock] = {}


class TableShard(NamedTuple):
    file: Location
    # This is None for a format other than Parquet, whose shard is the whole file.
    groups: RowGroups | None

    @property
    def is_tar(self) -> bool:
        return self.file.name.lower().endswith(SHARD_SUFFIXES)


class _Unreadable(NamedTuple):
    rows: int
    reason: str


@dataclass(frozen=True)
class TableShards:
    """The `ShardConverter` of a table."""

    key: str
    shards: Sequence[TableShard]
    stamps: Mapping[Location, Stamp]
    block_reader: BlockReader
    timeout_s: float

    def name(self, shard: int) -> str:
        return str(self.shards[shard].file)

    def size(self, shard: int) -> int:
        file, groups = self.shards[shard]
        return self.stamps[file].size if groups is None else groups.size

    def convert(self, shard: int, workspace: Workspace, on_rows: RowsFn = lambda rows, block: None) -> ConvertedShard:
        file, groups = self.shards[shard]
        bad_rows = []
        row_count = 0

        def sound_blocks(pieces: Iterator[Rows | _Unreadable]) -> Iterator[Arrays]:
            nonlocal row_count
            for piece in pieces:
                for result in [piece] if isinstance(piece, _Unreadable) else self._convert(piece, on_rows):
                    if isinstance(result, _Unreadable):
                        bad_rows.append(BadRows(row_count, row_count + result.rows, result.reason))
                        row_count += result.rows
                    else:
                        row_count += len(next(iter(result.values())))
                        yield result

        with fetching(self.stamps, self.timeout_s) as fetcher:
            if groups is None:
                fetcher.copy(file, workspace)
                pieces = self._read_file(self.shards[shard])
            else:
                pieces = self._read_row_groups(file, groups, self._copy_row_groups(file, groups, fetcher, workspace))
            with _conversion_locks.setdefault(os.getpid(), threading.Lock()):
                stored = write_blocks(workspace, sound_blocks(pieces), origin=file)
        doubts = [finding.text for finding in stored.findings if not finding.is_correction]
        return ConvertedShard(row_count, stored.store, {}, bad_rows, doubts, class_names=stored.class_names)

    def _copy_row_groups(
        self, file: Location, groups: RowGroups, fetcher: Fetcher, workspace: Workspace
    ) -> pq.FileMetaData:
        size = self.stamps[file].size
        is_whole = size <= min(_SMALL_FILE_BYTES, 1.1 * groups.size)
        fetcher.copy(file, workspace, spans=None if is_whole else [range(size - groups.footer_bytes, size)])
        with open_parquet(file) as parquet:
            metadata = parquet.metadata
        if not is_whole:
            fetcher.copy(file, workspace, column_spans(metadata, groups, self.block_reader.column_map.reads, size))
        return metadata

    def _read_row_groups(
        self, file: Location, groups: RowGroups, metadata: pq.FileMetaData
    ) -> Iterator[Rows | _Unreadable]:
        """Reads the row groups together if they are small and sound, and else in halves."""
        numbers = list(range(groups.start, groups.stop))
        is_large = sum(metadata.row_group(number).total_byte_size for number in numbers) > READ_TASK_BYTES
        if not groups.rows:
            return
        if len(numbers) == 1 or not is_large:
            rows = self._try_reading(row_group_reader(file, numbers, groups.first_row, groups.rows))
            if not isinstance(rows, JobError) or len(numbers) == 1:
                yield _Unreadable(groups.rows, str(rows)) if isinstance(rows, JobError) else rows
                return
        middle = numbers[len(numbers) // 2]
        head_rows = sum(metadata.row_group(number).num_rows for number in range(groups.start, middle))
        tail = groups._replace(start=middle, first_row=groups.first_row + head_rows, rows=groups.rows - head_rows)
        yield from self._read_row_groups(file, groups._replace(stop=middle, rows=head_rows), metadata)
        yield from self._read_row_groups(file, tail, metadata)

    def _read_file(self, shard: TableShard) -> Iterator[Rows | _Unreadable]:
        """If the damage hides how many rows there are, one unreadable row takes their place, so that it is named."""
        try:
            if is_json(shard.file):
                for rows in sound_json_rows(shard.file, self.block_reader.column_map.reads, READ_TASK_BYTES):
                    yield _Unreadable(1, str(rows)) if isinstance(rows, RowError) else rows
                return
            for reader in (
                scanned_row_readers(shard.file, READ_TASK_BYTES) if shard.is_tar else file_row_readers(shard.file)
            ):
                if isinstance(reader, RangeReader):
                    yield from self._read_range(reader)
                else:
                    yield self.block_reader.rows(reader)
        except JobError as error:
            _raise_unless_damage(error)
            yield _Unreadable(1, f"{error} {_REST_LOST}")

    def _read_range(self, reader: RangeReader) -> Iterator[Rows | _Unreadable]:
        rows = self._try_reading(reader)
        if not isinstance(rows, JobError):
            yield rows
        elif isinstance(rows, RowError) and len(reader.rows) > 1:
            middle = len(reader.rows) // 2
            yield from self._read_range(replace(reader, rows=reader.rows[:middle]))
            yield from self._read_range(replace(reader, rows=reader.rows[middle:]))
        else:
            yield _Unreadable(len(reader.rows), str(rows))

    def _try_reading(self, reader: RowReader) -> Rows | JobError:
        try:
            return self.block_reader.rows(reader)
        except JobError as error:
            _raise_unless_damage(error)
            return error

    def _convert(self, rows: Rows, on_rows: RowsFn) -> Iterator[Arrays | _Unreadable]:
        """Halves the rows until each bad one stands alone. A fault that lies in no one row stops the run."""
        if is_empty(rows):
            return
        count = len(rows.table)
        try:
            block = self.block_reader.convert(rows)
        except RowError as error:
            reason = str(error)
        else:
            on_rows(rows, block)
            yield block
            return
        if count == 1:
            yield _Unreadable(1, reason)
        else:
            yield from self._convert(slice_rows(rows, 0, count // 2), on_rows)
            yield from self._convert(slice_rows(rows, count // 2, count), on_rows)


def _raise_unless_damage(error: JobError) -> None:
    """The readers also turn a lack of memory into a JobError, and another process would not drop those rows."""
    if isinstance(error.__context__, MemoryError):
        raise error
