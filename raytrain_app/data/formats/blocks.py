"""Takes a `RowReader`'s rows to a block for a store: through the source's `ColumnMap`, and the task's converter."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from raytrain_app.core.batch import Arrays
from raytrain_app.data.findings import with_findings
from raytrain_app.data.formats.column_map import ColumnMap, Columns
from raytrain_app.data.formats.memory import check_row_bytes, explain_memory_errors
from raytrain_app.data.formats.ranges import RangeReader, slice_rows
from raytrain_app.data.formats.reader import CLASSES_TAG, READ_TASK_BYTES, ReadTask
from raytrain_app.data.formats.records import NamedClasses, RowReader, Rows
from raytrain_app.data.formats.schemas import Converter, RowSchema, tag_column
from raytrain_app.errors import JobError

# A source's head is this many of its first rows. They set the columns and the shapes that all the others must have.
HEAD_ROWS = 16


@dataclass(frozen=True)
class BlockReader:
    """Reads any rows of one source in the same way. It can be pickled."""

    column_map: ColumnMap
    converter: Converter
    # This names the source in errors.
    origin: object
    # A Python dataset declares these for all its rows, under its own names for the columns.
    class_names: Sequence[NamedClasses] = ()

    @classmethod
    def from_head(
        cls,
        row_readers: Iterator[RowReader],
        schema: RowSchema,
        columns: Columns,
        origin: object,
        class_names: Sequence[NamedClasses] = (),
    ) -> tuple["BlockReader", Iterator[RowReader]]:
        """Checks the source's head. It also returns the readers from the first that has rows."""
        with explain_memory_errors(origin):
            for first_reader in row_readers:
                if found := read_head(first_reader, schema, columns):
                    break
            else:
                raise JobError(f"{origin} has no rows. Write some, or remove this source.")
            column_map, raw_head = found
            column_map.check_head(raw_head)
            head = column_map.apply(raw_head)
            converter = schema.converter(head)
            # The head is converted, so that a wrong column or size shows before any cluster starts.
            if image_bytes := schema.decoded_row_bytes(converter):
                head = slice_rows(head, 0, max(1, READ_TASK_BYTES // image_bytes))
            check_row_bytes(sum(values[:1].nbytes for values in converter(head).values()), origin)
        return cls(column_map, converter, origin, class_names), itertools.chain([first_reader], row_readers)

    def for_reading(self) -> "BlockReader":
        """Returns the reader for the rows of a source that is read in place."""
        return replace(self, converter=self.column_map.schema.for_reading(self.converter))

    def tasks(self, row_reader: RowReader) -> Iterator[ReadTask]:
        """Divides a reader, so that the images of each task fit in memory."""
        image_bytes = self.column_map.schema.decoded_row_bytes(self.converter)
        parts: Iterable[RowReader] = [row_reader]
        if image_bytes and isinstance(row_reader, RangeReader):
            parts = row_reader.split(image_bytes)
        return (partial(self.read, part) for part in parts)

    def read(self, row_reader: RowReader) -> Arrays:
        return self.convert(self.rows(row_reader))

    def rows(self, row_reader: RowReader, max_rows: int | None = None) -> Rows:
        """Returns the rows under the source's own names."""
        with explain_memory_errors(self.origin):
            return row_reader(self.column_map.reads, max_rows)

    def convert(self, raw_rows: Rows) -> Arrays:
        """Takes a result of `rows`, or a slice of one."""
        if is_empty(raw_rows):
            return with_findings({}, raw_rows.findings)
        with explain_memory_errors(self.origin):
            rows = self.column_map.apply(raw_rows, self.class_names)
            block = self.converter(rows) | {"#embodiment": rows.labels("embodiment"), "#mode": rows.labels("mode")}
        # The store numbers these names as they come. The mixture gives them their ids.
        block |= {name: np.array(rows.objects[name], str) for name in self.column_map.text_labels if name in block}
        tags = self.column_map.schema.block_tags(self.converter, rows)
        if rows.class_names:
            tags[CLASSES_TAG] = [json.dumps(classes) for classes in rows.class_names]
        block |= {tag: tag_column(values, len(rows.table)) for tag, values in tags.items()}
        return with_findings(block, rows.findings)


def read_head(reader: RowReader, schema: RowSchema, columns: Columns) -> tuple[ColumnMap, Rows] | None:
    """Returns the map that suits a reader's first rows, with those rows. It is None if the reader has no rows."""
    first_map = ColumnMap(schema, columns)
    head = reader(first_map.reads, HEAD_ROWS)
    if not head.all_column_names or is_empty(head):
        return None
    column_map = ColumnMap.for_names(schema, columns, head.all_column_names)
    if column_map.columns != first_map.columns:
        head = reader(column_map.reads, HEAD_ROWS)
    return column_map.with_head(head), head


def is_empty(rows: Rows) -> bool:
    """Returns whether there are no rows.

    A table also has a length of 0 if the filter rejected every one of its columns. That does not count as empty, so
    that the converter goes on to name the missing column.
    """
    all_columns_rejected = bool(rows.all_column_names) and rows.table.num_columns == 0
    return len(rows.table) == 0 and not all_columns_rejected
