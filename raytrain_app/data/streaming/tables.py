"""Opens a table's files for reading in place: lists their shards, and describes the source from a few of them."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from raytrain_app.config.data import Source
from raytrain_app.core.notes import Note
from raytrain_app.data.cache import CacheEntry
from raytrain_app.data.findings import Finding, with_findings
from raytrain_app.data.formats.files import is_parquet
from raytrain_app.data.formats.tables import TableReader
from raytrain_app.data.formats.webdataset import count_samples
from raytrain_app.data.source import PreparedSource
from raytrain_app.data.split import ShardSubset, Split
from raytrain_app.data.streaming.budget import Budget, StreamSettings, plan_budget
from raytrain_app.data.streaming.converted import ConvertedShard
from raytrain_app.data.streaming.fetching import fetching, stamp_files
from raytrain_app.data.streaming.loader import ShardLoader
from raytrain_app.data.streaming.parquet_shards import RowGroups, read_footers
from raytrain_app.data.streaming.rows import StreamedRows
from raytrain_app.data.streaming.shard_cache import ShardCache, Workspace
from raytrain_app.data.streaming.shuffle import UNCOUNTED, ShardShuffle
from raytrain_app.data.streaming.survey import (
    Footprint,
    Measurer,
    describe_content,
    describe_files,
    remember,
    sample_notes,
    survey_folder,
)
from raytrain_app.data.streaming.table_sample import ShardSample, sorted_column
from raytrain_app.data.streaming.table_shards import TableShard, TableShards
from raytrain_app.data.streaming.table_split import ROWS_PER_FILE, split_shards, spread, validation_shard_count
from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location

_MAX_WIDTH = 16
# One shard in this many is sampled, but at least two and at most four.
_SHARDS_PER_SAMPLED = 10
_MIN_SAMPLED = 2
_MAX_SAMPLED = 4
_COUNTING_THREADS = 32


class StreamedTable:
    """A source of tables with `cache: false`. The constructor lists its files, and checks its first rows."""

    def __init__(self, reader: TableReader, location: Location, source: Source, settings: StreamSettings) -> None:
        self._location = location
        self._source = source
        self._settings = settings
        self._findings = reader.findings
        self._stamps = stamp_files(reader.files)
        if len(self._stamps) < len(reader.files):
            raise JobError(f"Files of {location} are being deleted. Run the job again once they stay as they are.")
        self._block_reader = reader.block_reader()
        self._has_footers = all(map(is_parquet, reader.files))
        # This entry holds the sample. Its key stands for all the files, and names all that is remembered about them.
        self._entry = CacheEntry(settings.cache, reader.files[:1], [reader.settings, describe_files(self._stamps)])
        self._folder = survey_folder(settings.cache, self._entry.key)

    def prepare(
        self, name: str, embodiment: str, validation_fraction: float, on_progress: Callable[[str], None]
    ) -> PreparedSource:
        shards = self._list_shards(name, on_progress)
        reading = self._block_reader.for_reading()
        converter = TableShards(self._entry.key, shards, self._stamps, reading, self._settings.timeout_s)
        loader = ShardLoader(converter, ShardCache(self._settings.limit_bytes), self._folder / "counts")
        sample_count = min(max(_MIN_SAMPLED, len(shards) // _SHARDS_PER_SAMPLED), _MAX_SAMPLED)
        sampled = spread(sample_count, among=len(shards))
        take_sample = partial(self._take_sample, converter, loader, _with_highest(sampled, shards), name, on_progress)
        survey = remember(self._folder / "sample.json", take_sample, is_stale=self._entry.stored is None)
        sample = self._entry.stored
        assert sample is not None, "it has just been taken, if the cache lacked it"

        footprint = Footprint(*survey["footprint"])
        shard_sizes = np.array([converter.size(shard) for shard in range(len(shards))])
        largest = footprint.of_shard(int(shard_sizes.max()))
        budget = plan_budget(self._settings, name, largest, len(shards), self._source.shuffle_shards, _MAX_WIDTH)
        loader = replace(loader, cache=budget.cache, peak_bytes_per_size=footprint.peak_bytes_per_size)

        sizes = np.array([UNCOUNTED if groups is None else groups.rows for _, groups in shards])
        chosen = spread(validation_shard_count(len(shards), validation_fraction), among=len(shards))
        if self._has_footers:
            start_rows = np.cumsum(sizes) - sizes
        else:
            start_rows = np.arange(len(shards)) * ROWS_PER_FILE
            sizes[sampled] = survey["counts"]
            # Only the sampled shards are known in advance, whether or not this job goes on to count the others.
            chosen = chosen if validation_fraction == 1 else [sampled[at] for at in spread(len(chosen), len(sampled))]
        is_counted = sizes != UNCOUNTED
        rows_per_byte = sizes[is_counted].sum() / max(1, shard_sizes[is_counted].sum())
        total_rows = int(sizes[is_counted].sum()) + round(rows_per_byte * shard_sizes[~is_counted].sum())
        if validation_fraction == 1:
            sizes = self._count_all(sizes, converter, loader, name, on_progress)
            total_rows = int(sizes.sum())
        split, validation_sizes = split_shards(start_rows, sizes, total_rows, chosen, validation_fraction)
        assert isinstance(split.training, ShardSubset)
        training = split.training
        if training.is_estimate and self._settings.needs_exact_size:
            sizes = self._count_all(sizes, converter, loader, name, on_progress)
            training = replace(training, length=int((sizes - validation_sizes).sum()), is_estimate=False)

        described = PreparedSource.from_rows(
            sample, name, embodiment, validation_fraction=int(validation_fraction == 1)
        )
        rows = StreamedRows(
            loader,
            budget,
            content=describe_content(self._stamps, sample.store),
            sample=Split(described.training, described.validation),
            start_rows=start_rows,
            sizes=sizes,
            validation_sizes=validation_sizes,
            known_doubts=[finding.text for finding in sample.findings],
        )
        sorted_by = survey["sorted_column"]
        if sorted_by and sorted_by not in sample.store.labels and sample.store.arrays[sorted_by].max() < budget.width:
            # A window has a shard for each class.
            sorted_by = None
        max_rows_ahead = budget.max_rows_ahead(rows_per_shard=total_rows / len(shards))
        return replace(
            described,
            training=training,
            validation=split.validation,
            notes=[*sample_notes(sample.findings), *_order_notes(sorted_by, budget, len(shards))],
            in_place=rows,
            has_highest_ids=self._has_footers or len(sampled) == len(shards),
            shuffle=ShardShuffle(rows, training.start_positions, budget.width, max_rows_ahead),
        )

    def _list_shards(self, name: str, on_progress: Callable[[str], None]) -> list[TableShard]:
        if not self._has_footers:
            return [TableShard(file, groups=None) for file in self._stamps]
        # A column that is joined with others into a vector holds neither classes nor token ids.
        column_map = self._block_reader.column_map
        columns = [column_map.columns.get(column, column) for column in column_map.schema.positional]
        single_columns = [column for column in columns if isinstance(column, str)]

        def show_progress(count: int) -> None:
            on_progress(f"Reading the footers of {name}: {count:,} of {len(self._stamps):,} files")

        read = partial(read_footers, self._stamps, single_columns, self._settings.timeout_s, show_progress)
        by_file = zip(self._stamps, remember(self._folder / "footers.json", read), strict=True)
        return [TableShard(file, RowGroups(*fields)) for file, file_shards in by_file for fields in file_shards]

    def _take_sample(
        self,
        converter: TableShards,
        loader: ShardLoader,
        sampled: Sequence[int],
        name: str,
        on_progress: Callable[[str], None],
    ) -> dict[str, Any]:
        """Stores the sample in the cache's entry, and returns what else the sampled shards have shown."""
        samples: dict[int, ShardSample] = {}

        def convert(shard: int, previous: ShardSample | None, workspace: Workspace) -> ConvertedShard:
            samples[shard] = ShardSample(self._block_reader, previous)
            return converter.convert(shard, workspace, on_rows=samples[shard].add)

        measurer = Measurer(loader)
        counts: list[int] = []
        findings = list(self._findings)
        for shard in sampled:
            on_progress(f"Sampling {name}: shard {len(counts) + 1} of {len(sampled)}")
            converted = measurer.convert(shard, partial(convert, shard, next(reversed(samples.values()), None)))
            counts.append(converted.rows)
            if converted.bad_rows:
                text = f"Some rows cannot be read, and will be dropped. {converted.bad_rows[0].reason}"
                findings.append(Finding(text))
        blocks = [block for sample in samples.values() for block in sample.blocks]
        if not blocks:
            raise JobError(" ".join([f"{self._location} has no rows that can be read.", *(f.text for f in findings)]))
        self._entry.stored = None
        self._entry.get_or_write(lambda: [with_findings(blocks[0], findings), *blocks[1:]], self._location)
        column = sorted_column(samples[sampled[0]], samples[sampled[-1]])
        return {"footprint": measurer.footprint, "counts": counts, "sorted_column": column}

    def _count_all(
        self,
        sizes: np.ndarray,
        converter: TableShards,
        loader: ShardLoader,
        name: str,
        on_progress: Callable[[str], None],
    ) -> np.ndarray:
        """A sound tar is counted from its headers. Any other file has to be converted."""

        def count_tar(shard: int) -> dict[int, int]:
            file = converter.shards[shard].file
            with suppress(JobError):
                with fetching(self._stamps, self._settings.timeout_s):
                    counted = {shard: count_samples(file)}
                loader.remember_counts(counted)
                return counted
            return {}

        uncounted = np.flatnonzero(sizes == UNCOUNTED).tolist()
        counts = loader.remembered_counts() if uncounted else {}
        tars = [shard for shard in uncounted if converter.shards[shard].is_tar]
        with ThreadPoolExecutor(_COUNTING_THREADS) as pool:
            for counted in pool.map(count_tar, [shard for shard in tars if shard not in counts]):
                counts |= counted
                on_progress(f"Counting the rows of {name}: {len(counts):,} of {len(uncounted):,} files")
        if others := [shard for shard in uncounted if shard not in counts]:
            on_progress(f"Counting the rows of {name}: reading {len(others):,} files")
            counts |= loader.count(others)
        return np.array([counts[shard] if size == UNCOUNTED else size for shard, size in enumerate(sizes.tolist())])


def _with_highest(sampled: list[int], shards: Sequence[TableShard]) -> list[int]:
    """Adds the shards that hold the highest class id or token id, going by their footers."""
    highest = [{} if groups is None else groups.highest for _, groups in shards]
    chosen = set(sampled)
    for column in sorted({column for values in highest for column in values})[:_MAX_SAMPLED]:
        ranked = [(values[column], shard in chosen, shard) for shard, values in enumerate(highest) if column in values]
        _, _, best_shard = max(ranked)
        chosen.add(best_shard)
    return sorted(chosen)


def _order_notes(sorted_by: str | None, budget: Budget, shard_count: int) -> list[Note]:
    if budget.width == shard_count or (sorted_by is None and budget.width > 1):
        return []
    advice = "Raise data.local_cache_gb or this source's `shuffle_shards`, or shuffle the rows before writing them."
    if sorted_by is None:
        return [Note(f"Its rows are shuffled within one shard at a time, so each batch comes from one file. {advice}")]
    return [
        Note(
            f"Its files seem to be sorted by {sorted_by}, and a batch draws on {budget.width} of the "
            f"{shard_count:,} shards, so it may lack many classes. {advice}"
        )
    ]
