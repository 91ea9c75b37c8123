"""The reader for any source of rows. It converts them to the columns that the task's layout asks for."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from raytrain_app.core.batch import Arrays
from raytrain_app.core.spec import CaptionedTable, Sequences, Table
from raytrain_app.data.findings import Finding, with_findings
from raytrain_app.data.formats import files
from raytrain_app.data.formats.captions import image_folder_error
from raytrain_app.data.formats.dense import DenseConverter
from raytrain_app.data.formats.image_sources import linked_files
from raytrain_app.data.formats.images import group_images
from raytrain_app.data.formats.memory import check_row_bytes, explain_memory_errors
from raytrain_app.data.formats.objects import dataset_row_readers
from raytrain_app.data.formats.ranges import ObjectRows, RangeReader, slice_rows
from raytrain_app.data.formats.reader import LINKED_FILES_TAG, PICTURES_TAG, READ_TASK_BYTES, ReadTask
from raytrain_app.data.formats.records import LABEL_COLUMNS, ColumnFilter, RowReader, Rows
from raytrain_app.data.formats.selection import choose_files
from raytrain_app.data.formats.sequences import SequenceConverter, is_sequence_column, sequence_settings
from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location

# A source's head is this many of its first rows. They set the columns and the shapes that all the others must have.
HEAD_ROWS = 16

Converter = Callable[[Rows], Arrays]


class TableReader:
    """The `Reader` for a file, a folder or a glob of tables or of images."""

    embodiment = None

    def __init__(self, location: Location, layout: Table | Sequences) -> None:
        if (location / "meta/info.json").is_file():
            raise JobError(f"{location} is a LeRobot dataset, and this task reads tables. Set task.use to policy.")
        self._location = location
        self._layout = layout
        chosen = choose_files(location, image_columns=layout.columns if isinstance(layout, Table) else None)
        if not chosen.files:
            raise JobError(f"{location} has no Parquet, JSON Lines, .npz or image files. Correct this source's `path`.")
        self.files = chosen.files
        self._findings = list(chosen.findings)
        self._image_folder = None
        if chosen.are_images and isinstance(layout, CaptionedTable):
            raise image_folder_error(location, layout)
        if chosen.are_images and isinstance(layout, Table):
            self._image_folder = group_images(location, chosen.files, layout.columns, partial(is_used_column, layout))
            self._findings += self._image_folder.findings
        if faults := chosen.faults + (self._image_folder.faults if self._image_folder else []):
            others = f" `raytrain inspect` lists all {len(faults):,} faults." if len(faults) > 1 else ""
            raise JobError(faults[0] + others)
        self.settings = sequence_settings(layout) if isinstance(layout, Sequences) else asdict(layout)
        # The findings are cached with the rows, and depend on files that are not read. Images are paired by their path.
        self.settings["source"] = [location.path, *(asdict(finding) for finding in self._findings)]

    def read_tasks(self) -> list[ReadTask]:
        try:
            tasks = list(_read_tasks(self._row_readers(), self._layout, origin=self._location))
        except JobError as error:
            # The files that were passed over may be the ones that the user meant.
            doubts = [finding.text for finding in self._findings if not finding.is_correction]
            raise JobError("\n".join([str(error), *doubts])) from None
        return [partial(_run_with_findings, tasks[0], self._findings), *tasks[1:]]

    def _row_readers(self) -> Iterator[RowReader]:
        if self._image_folder is not None:
            yield self._image_folder.reader()
            return
        for file in self.files:
            yield from files.file_row_readers(file)


def _run_with_findings(task: ReadTask, findings: list[Finding]) -> Arrays:
    return with_findings(task(), findings)


def dataset_read_tasks(dataset: Any, name: str, layout: Table | Sequences) -> Iterator[ReadTask]:
    """Yields the tasks that read a Python dataset. It is lazy, so that a Ray dataset is never all in memory."""
    columns = ("input_ids", "labels") if isinstance(layout, Sequences) else (*layout.columns, *layout.optional)
    decodes_images = isinstance(layout, Table) and not layout.released_images
    return _read_tasks(dataset_row_readers(dataset, name, columns, decodes_images), layout, origin=name)


def is_used_column(layout: Table | Sequences, name: str) -> bool:
    if name in LABEL_COLUMNS:
        return True
    if isinstance(layout, Sequences):
        return is_sequence_column(name)
    is_mask = any(tokens.mask == name for tokens in layout.tokens.values())
    return is_mask or name in layout.columns or name in layout.optional


def _read_tasks(row_readers: Iterator[RowReader], layout: Table | Sequences, origin: object) -> Iterator[ReadTask]:
    """Checks the source's head, and yields a task for each reader from the first that has rows."""
    column_filter = partial(is_used_column, layout)
    with explain_memory_errors(origin):
        for first_reader in row_readers:
            head = first_reader(column_filter, HEAD_ROWS)
            if head.all_column_names and not is_empty(head):
                break
        else:
            raise JobError(f"{origin} has no rows. Write some, or remove this source.")
        converter = build_converter(head, layout, first_reader)
        _check_head(head, converter, origin)
    for row_reader in itertools.chain([first_reader], row_readers):
        for part in split_for_images(row_reader, converter):
            yield partial(_read_block, part, column_filter, converter, origin)


def _check_head(head: Rows, converter: Converter, origin: object) -> None:
    """Converts the head, so that a wrong column or size shows before any cluster starts."""
    if image_bytes := _image_bytes(converter):
        head = slice_rows(head, 0, max(1, READ_TASK_BYTES // image_bytes))
    check_row_bytes(sum(values[:1].nbytes for values in converter(head).values()), origin)


def split_for_images(row_reader: RowReader, converter: Converter) -> Iterable[RowReader]:
    """Divides a reader, so that the images of each part fit in memory once they are decoded."""
    image_bytes = _image_bytes(converter)
    if image_bytes and isinstance(row_reader, RangeReader):
        return row_reader.split(image_bytes)
    return [row_reader]


def _image_bytes(converter: Converter) -> int:
    return converter.image_bytes if isinstance(converter, DenseConverter) else 0


def is_empty(rows: Rows) -> bool:
    """Returns whether there are no rows.

    A table also has a length of 0 if the filter rejected every one of its columns. That does not count as empty, so
    that the converter goes on to name the missing column.
    """
    all_columns_rejected = bool(rows.all_column_names) and rows.table.num_columns == 0
    return len(rows.table) == 0 and not all_columns_rejected


def build_converter(head: Rows, layout: Table | Sequences, first_reader: RowReader) -> Converter:
    if isinstance(layout, Sequences):
        return SequenceConverter.from_head(head, layout)
    converter = DenseConverter.from_head(head, layout)
    return converter.with_later_colours(partial(first_reader, partial(is_used_column, layout)))


def _read_block(row_reader: RowReader, column_filter: ColumnFilter, converter: Converter, origin: object) -> Arrays:
    with explain_memory_errors(origin):
        rows = row_reader(column_filter, None)
        if is_empty(rows):
            return {}
        block = converter(rows) | {"#embodiment": rows.labels("embodiment"), "#mode": rows.labels("mode")}
    if isinstance(converter, DenseConverter) and converter.images:
        names = [name for name, column in converter.images.items() if not column.holds_classes]
        paths = [path for name in converter.images for path in linked_files(rows, name)]
        for tag, values in ((PICTURES_TAG, names), (LINKED_FILES_TAG, paths)):
            block[tag] = np.full(len(rows.table), "", object)
            block[tag][0] = json.dumps(values)
    return with_findings(block, rows.findings if isinstance(rows, ObjectRows) else ())
