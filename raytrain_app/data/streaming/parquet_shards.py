"""Divides Parquet files into shards of whole row groups, from their footers alone."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from raytrain_app.data.formats.parquet import open_parquet
from raytrain_app.data.formats.records import ColumnFilter
from raytrain_app.data.streaming.fetching import Stamp, fetching
from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location

_THREADS = 32
# Files are cut until the source has about this many shards, so that a small cache holds enough for a good shuffle.
_WANTED_SHARDS = 256
_MAX_SHARD_BYTES = 64 << 20
# Every shard needs its file's footer, so it is at least this many times as large.
_MIN_FOOTERS_PER_SHARD = 16
# A file ends with the length of its footer and a mark, of 4 bytes each.
_END_BYTES = 8
_TAIL_BYTES = 2 << 10
# Reading through a gap of this size is quicker than another request.
_MAX_GAP_BYTES = 64 << 10
# Old releases of parquet-mr left a dictionary's header out of a column's size, so Arrow reads this much further.
_COLUMN_PADDING_BYTES = 100


class RowGroups(NamedTuple):
    """Consecutive row groups of one file."""

    start: int
    stop: int
    # This is the number of their first row in the file.
    first_row: int
    rows: int
    # This is how much of the file they need, with its footer.
    size: int
    footer_bytes: int
    # This has the highest value in each of the integer columns that were asked about, where the footer gives it.
    highest: dict[str, int]


def read_footers(
    stamps: Mapping[Location, Stamp], columns: Sequence[str], timeout_s: float, on_count: Callable[[int], None]
) -> list[list[RowGroups]]:
    """Returns the shards of each file. `on_count` is told how many files have been read."""
    shard_bytes = min(sum(stamp.size for stamp in stamps.values()) // _WANTED_SHARDS, _MAX_SHARD_BYTES)
    divide = partial(_divide_file, stamps, columns, shard_bytes, timeout_s)
    shards = []
    with ThreadPoolExecutor(_THREADS) as pool:
        for file_shards in pool.map(divide, stamps):
            shards.append(file_shards)
            on_count(len(shards))
    return shards


def _divide_file(
    stamps: Mapping[Location, Stamp], columns: Sequence[str], shard_bytes: int, timeout_s: float, file: Location
) -> list[RowGroups]:
    with fetching(stamps, timeout_s, checks_files=False):
        metadata, footer_bytes = _read_footer(file)
    min_bytes = max(shard_bytes, _MIN_FOOTERS_PER_SHARD * footer_bytes)
    shards = []
    pending = RowGroups(start=0, stop=0, first_row=0, rows=0, size=footer_bytes, footer_bytes=footer_bytes, highest={})
    for number in range(metadata.num_row_groups):
        row_group = metadata.row_group(number)
        chunks = [row_group.column(position) for position in range(row_group.num_columns)]
        size = pending.size + sum(chunk.total_compressed_size for chunk in chunks)
        pending = pending._replace(stop=number + 1, rows=pending.rows + row_group.num_rows, size=size)
        for chunk in chunks:
            highest = chunk.statistics.max if _is_in(chunk, columns) and chunk.statistics is not None else None
            if isinstance(highest, int):
                pending.highest[chunk.path_in_schema] = max(highest, pending.highest.get(chunk.path_in_schema, highest))
        if pending.rows and (size >= min_bytes or pending.stop == metadata.num_row_groups):
            shards.append(pending)
            first_row = pending.first_row + pending.rows
            pending = pending._replace(start=pending.stop, first_row=first_row, rows=0, size=footer_bytes, highest={})
    return shards


def _read_footer(file: Location) -> tuple[pq.FileMetaData, int]:
    """Returns a file's metadata and its size. Arrow would read 64 KiB for it, which is much of a small file."""
    try:
        with file.open() as stream:
            size = stream.size()
            # This one request also brings the whole of a small footer.
            tail_start = max(0, size - _TAIL_BYTES)
            end = stream.read_at(size - tail_start, tail_start)[-_END_BYTES:]
            footer_bytes = int.from_bytes(end[:4], "little") + _END_BYTES
            if end[4:] == b"PAR1" and footer_bytes <= size:
                return pq.read_metadata(
                    pa.BufferReader(stream.read_at(footer_bytes, size - footer_bytes))
                ), footer_bytes
    except (OSError, pa.ArrowException):
        pass
    # This says what is wrong with the file.
    with open_parquet(file):
        raise JobError(f"{file} does not end in a plain Parquet footer. Write it again.")


def column_spans(metadata: pq.FileMetaData, groups: RowGroups, column_filter: ColumnFilter, size: int) -> list[range]:
    """Returns which bytes of a file of this size hold the wanted columns of some row groups."""
    names = list(filter(column_filter, metadata.schema.to_arrow_schema().names))
    spans: list[range] = []
    for start, stop in sorted(_chunk_bounds(metadata, groups, names)):
        stop = min(stop + _COLUMN_PADDING_BYTES, size)
        if spans and start <= spans[-1].stop + _MAX_GAP_BYTES:
            start = spans.pop().start
        spans.append(range(start, stop))
    return spans


def _chunk_bounds(metadata: pq.FileMetaData, groups: RowGroups, names: Sequence[str]) -> Iterator[tuple[int, int]]:
    for number, position in itertools.product(range(groups.start, groups.stop), range(metadata.num_columns)):
        chunk = metadata.row_group(number).column(position)
        if _is_in(chunk, names):
            start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
            yield start, start + chunk.total_compressed_size


def _is_in(chunk: pq.ColumnChunkMetaData, names: Sequence[str]) -> bool:
    """The path of a list's or a struct's values starts with the column's name."""
    return any(f"{chunk.path_in_schema}.".startswith(f"{name}.") for name in names)
