"""Reads a Python dataset in place, at every use."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any

import numpy as np

from raytrain_app.config.data import Source
from raytrain_app.core.batch import Arrays
from raytrain_app.data.formats.blocks import BlockReader
from raytrain_app.data.formats.reader import READ_TASK_BYTES
from raytrain_app.data.memory_store import MemoryStore
from raytrain_app.data.source import Part, RowRequest
from raytrain_app.data.split import Split
from raytrain_app.data.user_code.calls import Failure, Witness
from raytrain_app.data.user_code.generators import DATASET, borrowed_generators, seeds_for
from raytrain_app.data.user_code.items import Items, Read, fixed_seeds, summarise
from raytrain_app.errors import RunFailed

# Another machine's rounding stays far below this relative difference, and another row's values do not.
_SAME_ROW_TOLERANCE = 1e-3
_BUILD_ADVICE = (
    "It must have the same rows in the same order in every process. Sort any list of files, seed any split, and do "
    "not add or remove files during the run."
)


@dataclass(frozen=True)
class DatasetRows:
    """The `InPlaceRows` of a map-style dataset. Only the dataset's name is pickled, and each process builds it once."""

    source: Source
    block_reader: BlockReader
    length: int
    content: str
    sample: Split
    # These rows were readable before training. Each has its `summarise`, unless the dataset ignores its seeds.
    witnesses: Mapping[int, np.ndarray | None]
    timeout_s: float

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def adopt(self, items: Items) -> None:
        """Spares this process building the dataset again."""
        vars(self)["_items"] = items

    def parts(self, request: RowRequest) -> Iterator[Part]:
        """Each part holds a bounded number of bytes, because an item may be a photograph at its full size."""
        items = self._items
        pending = enumerate(zip(request.rows.tolist(), seeds_for(request.read_keys, DATASET), strict=True))
        is_done = False
        while not is_done:
            reads: dict[int, Read] = {}
            errors: dict[int, str] = {}
            size = 0
            with borrowed_generators():
                for position, (row, seeds) in pending:
                    read = items.read(row, seeds, self.block_reader.column_map.reads, self._witness_calls)
                    if isinstance(read, Failure):
                        errors[position] = _reason(read, items.name, row)
                        continue
                    reads[position] = read
                    size += read.item.size
                    if size >= READ_TASK_BYTES:
                        break
                else:
                    is_done = True
                parts = list(self._convert(reads, list(reads), errors)) if reads else []
            yield from parts
            if errors:
                yield _placeholders(request, errors)

    @cached_property
    def _items(self) -> Items:
        with borrowed_generators():
            items = Items.build(self.source, self.block_reader.column_map.schema, self.timeout_s)
        # Building the dataset may have loaded torch, which is then borrowed too.
        with borrowed_generators():
            self._require_same_rows(items)
        return items

    @cached_property
    def _witness_calls(self) -> list[Witness]:
        return [Witness(partial(self._read_witness, row), fixed_seeds(row)) for row in self.witnesses]

    def _read_witness(self, row: int, items: Items | None = None) -> Arrays:
        items = items or self._items
        return convert_reads(items, self.block_reader, [items.fetch(row, self.block_reader.column_map.reads)])

    def _require_same_rows(self, items: Items) -> None:
        if len(items.dataset) != self.length:
            raise RunFailed(
                f"{items.name} has {len(items.dataset):,} rows in this process, and had {self.length:,} when the job "
                f"started. {_BUILD_ADVICE}"
            )
        for row, expected in self.witnesses.items():
            name = f"{items.name}, row {row}"
            block = items.caller.call(partial(self._read_witness, row, items), fixed_seeds(row), row_name=name)
            if expected is None or isinstance(block, Failure):
                continue
            found = summarise(block)
            if found.shape != expected.shape or not np.allclose(found, expected, rtol=_SAME_ROW_TOLERANCE):
                raise RunFailed(f"{name} is not the row that it was when the job started. {_BUILD_ADVICE}")

    def _convert(self, reads: Mapping[int, Read], positions: list[int], errors: dict[int, str]) -> Iterator[Part]:
        """Converts the reads together if it can. Otherwise it bisects them, and adds those that fail to `errors`."""
        items = self._items
        chosen = [reads[position] for position in positions]
        row = chosen[0].row
        block = items.caller.call(
            partial(convert_reads, items, self.block_reader, chosen),
            fixed_seeds(row),
            row_name=f"{items.name}, row {row}",
            witnesses=self._witness_calls if len(chosen) == 1 else (),
        )
        if not isinstance(block, Failure):
            yield Part(np.array(positions), MemoryStore(block), np.arange(len(positions)), cameras={}, errors={})
        elif len(chosen) == 1:
            errors[positions[0]] = _reason(block, items.name, row)
        else:
            middle = len(positions) // 2
            yield from self._convert(reads, positions[:middle], errors)
            yield from self._convert(reads, positions[middle:], errors)


def convert_reads(items: Items, block_reader: BlockReader, reads: Sequence[Read]) -> Arrays:
    return block_reader.convert(items.to_rows(reads, block_reader.column_map.reads))


def _placeholders(request: RowRequest, errors: Mapping[int, str]) -> Part:
    """The first row of the describing sample stands in for each sample."""
    positions = sorted(errors)
    reasons = dict(enumerate(errors[position] for position in positions))
    return Part(np.array(positions), request.source.store, np.zeros(len(positions), np.int64), {}, reasons)


def _reason(failure: Failure, name: str, row: int) -> str:
    """The incident names the row already."""
    return failure.reason.removeprefix(f"{name}, row {row}: ")
