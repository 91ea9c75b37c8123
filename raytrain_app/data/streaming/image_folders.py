"""Reads a folder of images in place. Each image is a file of its own, so it needs no shards and no cache."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from raytrain_app.core.batch import Arrays
from raytrain_app.data.cache import CacheEntry
from raytrain_app.data.findings import with_findings
from raytrain_app.data.formats.blocks import BlockReader
from raytrain_app.data.formats.parquet import RowError
from raytrain_app.data.formats.ranges import RangeReader
from raytrain_app.data.formats.tables import TableReader
from raytrain_app.data.memory_store import MemoryStore
from raytrain_app.data.source import Part, PreparedSource, RowRequest
from raytrain_app.data.split import Split, hold_out_all, split_rows
from raytrain_app.data.streaming.budget import StreamSettings
from raytrain_app.data.streaming.fetching import Stamp, fetching, stamp_files
from raytrain_app.data.streaming.survey import describe_content, describe_files, sample_notes
from raytrain_app.data.streaming.table_split import spread
from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location

_SAMPLED_ROWS = 256
# This many rows are in memory at once. In object storage they are fetched side by side.
_ROWS_PER_PART = 32


@dataclass(frozen=True)
class FolderRows:
    """The `InPlaceRows` of a folder of images."""

    content: str
    sample: Split
    reader: RangeReader
    block_reader: BlockReader
    stamps: Mapping[Location, Stamp]
    timeout_s: float

    def parts(self, request: RowRequest) -> Iterator[Part]:
        is_local = next(iter(self.stamps)).is_local
        with ThreadPoolExecutor(_ROWS_PER_PART) as pool:
            for start in range(0, len(request.rows), _ROWS_PER_PART):
                rows = request.rows[start : start + _ROWS_PER_PART].tolist()
                results = map(self._read, rows) if is_local else pool.map(self._read, rows)
                yield from _join(enumerate(results, start), request)

    def _read(self, row: int) -> Arrays | str:
        """Returns the row's block, or why it cannot be read."""
        with fetching(self.stamps, self.timeout_s):
            try:
                rows = self.block_reader.rows(replace(self.reader, rows=range(row, row + 1)))
            except JobError as error:
                return str(error)
            try:
                return self.block_reader.convert(rows)
            except RowError as error:
                return str(error)


def _join(results: Iterable[tuple[int, Arrays | str]], request: RowRequest) -> Iterator[Part]:
    """Takes each row with its position in the request, and joins the neighbours that have the same columns."""
    for names, group in itertools.groupby(results, key=lambda pair: None if isinstance(pair[1], str) else {*pair[1]}):
        by_position = dict(group)
        selected = np.array(list(by_position))
        if names is None:
            # The first row of the source's sample stands in for the rows that could not be read.
            reasons = dict(enumerate(map(str, by_position.values())))
            yield Part(selected, request.source.store, np.zeros_like(selected), cameras={}, errors=reasons)
        else:
            blocks = [block for block in by_position.values() if not isinstance(block, str)]
            store = MemoryStore({name: np.concatenate([block[name] for block in blocks]) for name in names})
            yield Part(selected, store, np.arange(len(selected)), cameras={}, errors={})


class StreamedFolder:
    """A folder of images with `cache: false`. The constructor lists its files, and checks its first rows."""

    def __init__(self, reader: TableReader, rows: RangeReader, location: Location, settings: StreamSettings) -> None:
        self._rows = rows
        self._location = location
        self._timeout_s = settings.timeout_s
        self._findings = reader.findings
        self._stamps = stamp_files(reader.files)
        self._block_reader = reader.block_reader()
        self._entry = CacheEntry(settings.cache, reader.files[:1], [reader.settings, describe_files(self._stamps)])

    def prepare(
        self, name: str, embodiment: str, validation_fraction: float, on_progress: Callable[[str], None]
    ) -> PreparedSource:
        on_progress(f"Sampling {name}.")
        sample = self._entry.get_or_write(self._read_sample, self._location)
        described = PreparedSource.from_rows(sample, name, embodiment, int(validation_fraction == 1))
        row_count = len(self._rows.rows)
        split = hold_out_all(row_count) if validation_fraction == 1 else split_rows(row_count, validation_fraction)
        rows = FolderRows(
            content=describe_content(self._stamps, sample.store),
            sample=Split(described.training, described.validation),
            reader=self._rows,
            block_reader=self._block_reader.for_reading(),
            stamps=self._stamps,
            timeout_s=self._timeout_s,
        )
        return replace(
            described,
            training=split.training,
            validation=split.validation,
            notes=sample_notes(sample.findings),
            in_place=rows,
            has_highest_ids=row_count <= _SAMPLED_ROWS,
        )

    def _read_sample(self) -> Iterator[Arrays]:
        yield with_findings({}, self._findings)
        for row in spread(_SAMPLED_ROWS, among=len(self._rows.rows)):
            yield self._block_reader.read(replace(self._rows, rows=range(row, row + 1)))
