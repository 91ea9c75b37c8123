"""Describes a Python dataset with `cache: false` from a few of its rows, however many it has."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from raytrain_app.config.data import Source
from raytrain_app.core import read_errors
from raytrain_app.core.batch import Arrays
from raytrain_app.core.crashes import Breadcrumb
from raytrain_app.core.death_report import reporting_death
from raytrain_app.core.notes import Note
from raytrain_app.core.read_watch import ReadWatch
from raytrain_app.data.cache import write_unindexed
from raytrain_app.data.formats.blocks import HEAD_ROWS, BlockReader
from raytrain_app.data.formats.hub_datasets import dataset_classes
from raytrain_app.data.formats.objects import is_dataset, is_ray_dataset
from raytrain_app.data.formats.records import ColumnFilter, NamedClasses, Rows
from raytrain_app.data.formats.schemas import RowSchema
from raytrain_app.data.source import PreparedSource
from raytrain_app.data.split import Split, hold_out_all, split_rows
from raytrain_app.data.user_code.calls import NOT_REPEATABLE, START_UP_TIMEOUT_S, Caller, Failure
from raytrain_app.data.user_code.dataset_rows import DatasetRows, convert_reads
from raytrain_app.data.user_code.generators import borrowed_generators
from raytrain_app.data.user_code.items import Items, Read, are_identical, fixed_seeds, summarise
from raytrain_app.errors import JobError
from raytrain_app.utils.hashing import keyed_hash, permute
from raytrain_app.utils.storage import Location

# The sample has at most this many rows. Beyond the head, it also ends at this many bytes.
_MAX_ROWS = 256
_MAX_BYTES = 64 << 20
# A dataset is refused if this many rows fail before one is read.
_FAILURES_TO_REFUSE = 64
# This many rows are read again, to see whether the dataset is random.
_REPEATED_ROWS = 16
_WITNESSES = 4


def spread_rows(length: int, count: int) -> list[int]:
    """Returns the first row, the last, and others from all over. A dataset may be sorted by class or by length."""
    others = permute(np.arange(min(count, length)), length, keyed_hash(1)).tolist()
    return list(dict.fromkeys([0, length - 1, *others]))[:count]


def prepare_in_place(
    source: Source, schema: RowSchema, cache: Location, validation_fraction: float, timeout_s: float
) -> PreparedSource:
    """`source` has its name and its embodiment filled in."""
    with borrowed_generators(), _naming_fatal_rows(source) as watch:
        items = Items.build(source, schema, min(timeout_s, START_UP_TIMEOUT_S))
        length = _length(items)
        sampler = _Sampler(items, length, watch)
        declared = dataset_classes(items.dataset) or _torchvision_classes(items.dataset, source)
        block_reader, _ = BlockReader.from_head(iter([sampler.read_rows]), schema, source.columns, items.name, declared)
        reads = sampler.read(block_reader.column_map.reads, max_rows=None)
        stored = write_unindexed(cache, lambda: [convert_reads(items, block_reader, reads)], origin=items.name)

        block_reader = block_reader.for_reading()
        blocks = {read.row: convert_reads(items, block_reader, [read]) for read in reads[:_REPEATED_ROWS]}
        is_repeatable = not any(_differs(items, block_reader, row, block, variant=0) for row, block in blocks.items())
        is_random = any(_differs(items, block_reader, row, block, variant=1) for row, block in blocks.items())

    prepared = PreparedSource.from_rows(stored, items.name, source.embodiment or items.name, validation_fraction)
    split = hold_out_all(length) if validation_fraction == 1 else split_rows(length, validation_fraction)
    content = f"{length} rows that are read in place"
    if is_repeatable:
        content += f", with checksum {stored.store.location.name[:12]} for {len(reads)} of them"
    items.caller = Caller(items.caller.subject, timeout_s)
    rows = DatasetRows(
        source=source,
        block_reader=block_reader,
        length=length,
        content=content,
        sample=Split(prepared.training, prepared.validation),
        witnesses={row: summarise(blocks[row]) if is_repeatable else None for row in list(blocks)[:_WITNESSES]},
        timeout_s=timeout_s,
    )
    rows.adopt(items)
    doubts = _doubts(sampler, is_repeatable, augments_held_out_rows=is_random and 0 < len(split.validation) < length)
    return replace(
        prepared,
        training=split.training,
        validation=split.validation,
        in_place=rows,
        has_highest_ids=len(reads) == length,
        notes=[*prepared.notes, *map(Note, doubts)],
    )


@contextmanager
def _naming_fatal_rows(source: Source) -> Iterator[ReadWatch]:
    """The sample is read in the driver, whose death no other process of the run would explain."""
    watch = ReadWatch()
    with reporting_death([source.name or source.path]) as path, ExitStack() as stack:
        if path is not None:
            watch.breadcrumb = stack.enter_context(closing(Breadcrumb(path)))
        yield watch


class _Sampler:
    """Reads the rows of the sample, and passes over those that fail."""

    def __init__(self, items: Items, length: int, watch: ReadWatch) -> None:
        self._watch = watch
        self.failures: dict[int, Failure] = {}
        self.tried_rows: set[int] = set()
        self._items = items
        self._rows = spread_rows(length, _MAX_ROWS)

    def read_rows(self, column_filter: ColumnFilter, max_rows: int | None) -> Rows:
        """The `RowReader` of the sample."""
        return self._items.to_rows(self.read(column_filter, max_rows), column_filter)

    def read(self, column_filter: ColumnFilter, max_rows: int | None) -> list[Read]:
        reads: list[Read] = []
        size = 0
        for position, row in enumerate(self._rows):
            is_full = len(reads) == max_rows or (len(reads) >= HEAD_ROWS and size >= _MAX_BYTES)
            if is_full or (not reads and position == _FAILURES_TO_REFUSE):
                break
            self.tried_rows.add(row)
            with self._watch.reading(source=0, rows=np.array([row])):
                read = self._items.read(row, fixed_seeds(row), column_filter)
            if not isinstance(read, Failure):
                reads.append(read)
                size += read.item.size
            elif message := read_errors.fatal_message(read.reason):
                raise JobError(f"{self._items.name}, row {row}: {message}")
            else:
                self.failures[row] = read
        if not reads:
            first = self.failures[self._rows[0]]
            raise JobError(
                f"{self._items.name}: none of the {len(self.failures)} rows that were tried can be read. Fix the "
                f"dataset. {first.reason}\n{first.traceback}"
            )
        return reads


def _length(items: Items) -> int:
    dataset = items.dataset
    if not is_dataset(dataset) or is_ray_dataset(dataset):
        raise JobError(
            f"{items.name} is {type(dataset).__name__}, and `cache: false` reads rows by their number. Give a dataset "
            "that has __len__ and __getitem__."
        )
    if not len(dataset):
        raise JobError(f"{items.name} has no rows. Write some, or remove this source.")
    return len(dataset)


def _torchvision_classes(dataset: Any, source: Source) -> list[NamedClasses]:
    """Returns a dataset's `classes`, also through a `Subset`. A `target_transform` may give other ids than those."""
    while type(dataset).__name__ == "Subset" and hasattr(dataset, "dataset"):
        dataset = dataset.dataset
    names = getattr(dataset, "classes", None)
    if not isinstance(names, list | tuple) or not names or getattr(dataset, "target_transform", None) is not None:
        return []
    if not all(isinstance(name, str) for name in names):
        return []
    column = source.columns.get("target")
    return [NamedClasses(each, list(names)) for each in ([column] if isinstance(column, str) else ["target", "label"])]


class _RowBlock(NamedTuple):
    block: Arrays
    # This is the size of the item that the block came from.
    size: int


def _read_block(items: Items, block_reader: BlockReader, row: int, variant: int) -> _RowBlock | None:
    """Returns None if the row fails. A variant of 0 has the seeds of the describing sample."""

    def read_block() -> _RowBlock:
        read = items.fetch(row, block_reader.column_map.reads)
        return _RowBlock(convert_reads(items, block_reader, [read]), read.item.size)

    outcome = items.caller.call(read_block, fixed_seeds(row, variant), row_name=f"{items.name}, row {row}")
    return None if isinstance(outcome, Failure) else outcome


def _differs(items: Items, block_reader: BlockReader, row: int, block: Arrays, variant: int) -> bool:
    again = _read_block(items, block_reader, row, variant)
    return again is None or not are_identical(block, again.block)


def _doubts(sampler: _Sampler, is_repeatable: bool, augments_held_out_rows: bool) -> Iterator[str]:
    if sampler.failures:
        row, failure = next(iter(sampler.failures.items()))
        yield (
            f"{len(sampler.failures)} of the {len(sampler.tried_rows)} rows that were tried cannot be read, and "
            f"will be dropped. The first is row {row}: {read_errors.tidy(failure.reason)}"
        )
    if not is_repeatable:
        yield (
            f"The dataset gave two answers for the same index and seed. {NOT_REPEATABLE} Draw from the global "
            "generators of random, NumPy or torch, which are seeded for each sample."
        )
    elif augments_held_out_rows:
        yield (
            "The dataset is random, so the rows that are held out of it are augmented too, alike in every validation. "
            "To score plain rows, add a source with `split: validation` that does not augment."
        )


def randomness_notes(dataset: Any, source: Source, block_reader: BlockReader) -> Sequence[Note]:
    """Warns if a dataset that has been cached gives two answers for one index."""
    if is_ray_dataset(dataset):
        return []
    block_reader = block_reader.for_reading()
    items = Items(dataset, source, block_reader.column_map.schema, START_UP_TIMEOUT_S)
    size = 0
    with borrowed_generators():
        for row in spread_rows(len(items.dataset), 2 * _REPEATED_ROWS):
            found = _read_block(items, block_reader, row, variant=0)
            if found is None or size >= _MAX_BYTES:
                break
            size += found.size
            if _differs(items, block_reader, row, found.block, variant=1):
                text = (
                    f"The dataset gave two different answers for index {row}. It is read once, so every epoch gets the "
                    "same draw, and the run can resume only if the next start draws the same. Set `cache: false` on "
                    "this source to read it afresh at every use."
                )
                return [Note(text)]
    return []
