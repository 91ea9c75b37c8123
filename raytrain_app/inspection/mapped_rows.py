"""Gives rows the task's columns, as training does, and goes on past each row that cannot be given them."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa

from raytrain_app.data.formats.blocks import HEAD_ROWS
from raytrain_app.data.formats.cells import CellRows
from raytrain_app.data.formats.column_map import ColumnMap, sorted_class_names
from raytrain_app.data.formats.ranges import slice_rows
from raytrain_app.data.formats.records import Rows
from raytrain_app.errors import JobError, format_list
from raytrain_app.inspection.faults import FaultList
from raytrain_app.inspection.task_choice import TaskChoice

# Finding one bad row takes several tries, so the search ends after this many.
_MAX_BAD_ROWS = 1000


def with_typed_cells(rows: Rows) -> Rows:
    """Returns a spreadsheet's rows with numbers in the columns that hold nothing else."""
    if not isinstance(rows, CellRows):
        return rows
    columns = {name: rows.table[name] for name in rows.table.column_names}
    for name in columns:
        with suppress(JobError):
            columns[name] = rows.values(name, findings=[])
    return replace(rows, table=pa.table(columns))


class MappedRows:
    """Takes a source's rows a part at a time."""

    def __init__(self, task: TaskChoice, faults: FaultList) -> None:
        self._task = task
        self._faults = faults
        self._column_map: ColumnMap | None = None
        self._bad_row_count = 0
        self._class_counts: dict[str, Counter[str]] = defaultdict(Counter)

    def reads(self, name: str) -> bool:
        """Takes one of the source's names for a column."""
        column_map = self._column_map or ColumnMap(self._task.schema, self._task.columns)
        return self._task.name is None or column_map.reads(name)

    def of(self, rows: Rows) -> Iterator[Rows]:
        self._faults.add_findings(rows.findings)
        if self._task.name is None or not len(rows.table):
            yield rows
            return
        if self._column_map is None:
            column_map = ColumnMap.for_names(self._task.schema, self._task.columns, rows.all_column_names)
            self._column_map = column_map.with_head(slice_rows(rows, 0, HEAD_ROWS))
        yield from self._search(self._column_map, replace(rows, findings=()))

    def describe_classes(self) -> Iterator[str]:
        for column, counts in self._class_counts.items():
            classes = [f"{name} ({counts[name]:,})" for name in sorted_class_names(counts)]
            yield f"{column} has {len(counts):,} classes: {format_list(classes)}"

    def _search(self, column_map: ColumnMap, rows: Rows) -> Iterator[Rows]:
        """Halves the rows until each that the map refuses stands alone."""
        try:
            mapped = column_map.apply(rows)
            for_trial = _without_captions(mapped) if "text" in column_map.schema.required else mapped
        except JobError as error:
            is_about_a_row = str(error).startswith(f"{rows.origin}, row ")
            if len(rows.table) == 1 or not is_about_a_row or self._bad_row_count >= _MAX_BAD_ROWS:
                self._bad_row_count += 1
                self._faults.add("rows", str(error))
                return
            middle = len(rows.table) // 2
            yield from self._search(column_map, slice_rows(rows, 0, middle))
            yield from self._search(column_map, slice_rows(rows, middle, len(rows.table)))
            return
        self._faults.add_findings(mapped.findings)
        for name in column_map.text_labels.intersection(mapped.objects):
            self._class_counts[name].update(mapped.objects[name])
        for name, names in mapped.class_names:
            ids = [each for each in mapped.python_values(name) if isinstance(each, int) and 0 <= each < len(names)]
            self._class_counts[name].update(names[class_id] for class_id in ids)
        yield replace(for_trial, findings=())


def _without_captions(rows: Rows) -> Rows:
    """Only a pipeline's tokenizer could convert the captions, so they are just checked."""
    for position, caption in enumerate(rows.python_values("text")):
        if not isinstance(caption, str):
            raise rows.error(position, "its caption is missing or is not one string")
    names = [name for name in rows.all_column_names if name != "text"]
    return replace(rows, table=rows.table.drop_columns("text"), all_column_names=names)
