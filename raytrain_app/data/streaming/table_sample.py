"""Chooses the rows from which a table is described: the first of a few shards, and those that hold extremes."""

from collections import defaultdict
from copy import deepcopy
from dataclasses import replace

import numpy as np

from raytrain_app.core.batch import Arrays
from raytrain_app.data.disk_space import stored_bytes
from raytrain_app.data.formats.blocks import BlockReader
from raytrain_app.data.formats.ranges import slice_rows
from raytrain_app.data.formats.records import LABEL_COLUMNS, Rows
from raytrain_app.data.store import RAGGED

# Each sampled shard gives this many of its first rows, or as many as fit in this size.
_FIRST_ROWS = 128
_FIRST_BYTES = 8 << 20
# A column with more distinct texts than this holds no classes.
_MAX_TEXTS = 50_000
# A column is taken to hold classes if a shard's first rows have each of its values this often on average.
_MIN_ROWS_PER_CLASS = 4
_LABEL_TAGS = tuple(f"#{name}" for name in LABEL_COLUMNS)


class ShardSample:
    """Is shown every sound row of one shard, and converts the few that it keeps with `block_reader`.

    What the sample of the previous shard has shown is not kept again.
    """

    def __init__(self, block_reader: BlockReader, previous: "ShardSample | None") -> None:
        self.blocks: list[Arrays] = []
        # This has the values of the first rows, for the columns that could hold classes.
        self.first_values: dict[str, list[object]] = defaultdict(list)
        self._block_reader = block_reader
        self._first_count = 0
        self._highest: dict[tuple[str, str], int] = dict(previous._highest) if previous else {}
        self._texts: dict[str, set[str]] = deepcopy(previous._texts) if previous else defaultdict(set)

    def add(self, rows: Rows, block: Arrays) -> None:
        count = len(rows.table)
        row_bytes = max(1, sum(map(stored_bytes, block.values())) // count)
        wanted = min(_FIRST_ROWS, max(1, _FIRST_BYTES // row_bytes))
        first_count = min(count, max(0, wanted - self._first_count))
        self._first_count += first_count

        is_kept = np.arange(count) < first_count
        for name, values in block.items():
            if not name.startswith("#") or name in _LABEL_TAGS:
                is_kept[self._novel_rows(name, values)] = True
            if not name.startswith("#") and values.size == count and values.dtype.kind in "iuU":
                self.first_values[name] += values.ravel()[:first_count].tolist()
        bounds = np.flatnonzero(np.diff(is_kept, prepend=False, append=False)).tolist()
        for start, stop in zip(bounds[::2], bounds[1::2], strict=True):
            kept = slice_rows(rows, start, stop)
            # The reader's findings are about all of these rows, and would be counted again with each slice.
            self.blocks.append(self._block_reader.convert(kept if start == bounds[0] else replace(kept, findings=())))

    def _novel_rows(self, name: str, values: np.ndarray) -> list[int]:
        """Returns the rows that have a text, an integer or a length beyond all that came before."""
        if values.dtype.kind == "U":
            texts, first_rows = np.unique(values, return_index=True)
            seen = self._texts[name]
            novel = [(text, row) for text, row in zip(texts.tolist(), first_rows, strict=True) if text not in seen]
            novel = novel[: max(0, _MAX_TEXTS - len(seen))]
            seen.update(text for text, _ in novel)
            return [row for _, row in novel]

        measures = {}
        if values.dtype.kind in "iu":
            flat = values.reshape(len(values), -1)
            measures = {"highest": flat.max(axis=1), "lowest": -flat.min(axis=1).astype(np.int64)}
        elif name.endswith(RAGGED) and not isinstance(values[0], bytes):
            measures = {
                "highest": np.array([row.max(initial=0) for row in values]),
                "longest": np.array([len(row) for row in values]),
            }
        novel_rows = []
        for kind, measure in measures.items():
            row = int(measure.argmax())
            if (name, kind) not in self._highest or measure[row] > self._highest[name, kind]:
                self._highest[name, kind] = measure[row]
                novel_rows.append(row)
        return novel_rows


def sorted_column(first: ShardSample, last: ShardSample) -> str | None:
    """Returns a column of classes in which the two shards start with different ones."""
    for name, first_values in first.first_values.items():
        pair = (first_values, last.first_values[name])
        holds_classes = all(0 < _MIN_ROWS_PER_CLASS * len(set(values)) <= len(values) for values in pair)
        if holds_classes and set(first_values).isdisjoint(last.first_values[name]):
            return name
    return None
