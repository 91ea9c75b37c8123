"""Runs training's converters over all of a source's rows, and goes on past each fault."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from raytrain_app.core.spec import Column, Sequences, Table
from raytrain_app.core.tokens import token_masks
from raytrain_app.data.columns import check_mask_shapes
from raytrain_app.data.formats.blocks import HEAD_ROWS
from raytrain_app.data.formats.column_doubts import ignored_column_findings, value_findings
from raytrain_app.data.formats.dense import (
    DenseConverter,
    as_stored_dtype,
    input_names,
    numeric_column,
    orientation_findings,
)
from raytrain_app.data.formats.files import is_json
from raytrain_app.data.formats.image_columns import ColumnEncoder, ImageColumn
from raytrain_app.data.formats.image_sources import is_image_column
from raytrain_app.data.formats.memory import check_row_bytes, explain_memory_errors
from raytrain_app.data.formats.ranges import RangeReader, slice_rows
from raytrain_app.data.formats.records import Rows
from raytrain_app.data.formats.schemas import Converter
from raytrain_app.data.formats.sequences import SequenceConverter
from raytrain_app.data.store import RAGGED
from raytrain_app.data.stored_images import Facts
from raytrain_app.errors import JobError, format_list
from raytrain_app.inspection.chats import StandInTokenizer
from raytrain_app.inspection.faults import FaultList
from raytrain_app.inspection.task_choice import TaskChoice
from raytrain_app.utils.storage import Location

# Finding one bad row takes several conversions, so the search in a column ends after this many.
_MAX_BAD_ROWS = 5000
_MAX_SIZES = 3
# Diffusion's default model takes channels and up to three more axes.
_MAX_DIFFUSION_AXES = 4
# A loss or a normalisation in float32 overflows on larger values.
_MAX_SQUARABLE = np.sqrt(np.finfo(np.float32).max)


class Trial:
    """Takes a source's rows a part at a time. `subject` names its images, if their column's name would mislead."""

    def __init__(self, task: TaskChoice, faults: FaultList, subject: str | None = None) -> None:
        self._task = task
        self._faults = faults
        self._subject = subject
        self._converter: Converter | None = None
        self._bad_row_counts: Counter[str] = Counter()
        # For each column of images and each size, the images of that size.
        self._images_by_size: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        # This is the shape of one readable image of each column.
        self._image_shapes: dict[str, tuple[int, ...]] = {}
        self._image_count = 0
        self._unreadable_count = 0
        self._row_count = 0
        self._finite_row_count = 0
        self._tokenizer = StandInTokenizer()
        self._has_token_ids = False
        self._has_targets = False

    def advice(self) -> str:
        """Returns what a job needs for the rows that have been added."""
        advice = f"Use these rows with task.use: {self._task.name}"
        if self._tokenizer.has_read_chats:
            return f"{advice}, and a task.model that has a chat template. `raytrain check` applies that template."
        if self._has_token_ids:
            return f"{advice}. A pretrained task.model must be one whose tokenizer made these ids."
        if any(len(images_by_size) > 1 for images_by_size in self._images_by_size.values()):
            return f"{advice}, and set data.image_size, such as to 224."
        return f"{advice}."

    def add_images(self, reader: RangeReader) -> None:
        """Takes a folder's rows all at once. They hold only the files' names, and are decoded one at a time."""
        self.add(reader(self._task.reads, None))

    def add(self, rows: Rows) -> None:
        if not len(rows.table):
            if rows.all_column_names and not rows.table.num_columns and self._task.name:
                self._faults.add("columns", f"{rows.origin} has none of the first file's columns. Rename its columns.")
            return
        used_names = [name for name in rows.table.column_names if self._task.reads(name)]
        rows = replace(rows, table=rows.table.select(used_names))
        layout = self._task.layout
        try:
            with explain_memory_errors(rows.origin):
                for tag in ("embodiment", "mode"):
                    # This raises for a label that cannot be decoded.
                    rows.labels(tag)
                if isinstance(layout, Sequences):
                    self._search(rows, "rows", partial(self._convert_sequences, layout))
                elif self._task.name is None:
                    self._add_unknown(rows, layout)
                else:
                    self._add_dense(rows, layout)
        except JobError as error:
            self._faults.add("files", str(error))

    def finish(self) -> None:
        """Adds the faults that show only in all the rows together."""
        for name, images_by_size in self._images_by_size.items():
            if len(images_by_size) > 1:
                text = _describe_sizes(self._subject or f"the images in {name}", images_by_size)
                self._faults.add("sizes", text, is_fatal=False)
        if self._unreadable_count:
            has_too_many = self._unreadable_count >= self._image_count / 2
            effect = "That is too many to train on." if has_too_many else "Training drops their rows, up to its limits."
            text = f"{self._unreadable_count:,} of {self._image_count:,} images cannot be read. {effect}"
            self._faults.add("rows", text, is_fatal=has_too_many)
        if isinstance(self._converter, SequenceConverter) and not self._has_targets and not self._faults:
            self._faults.add("rows", "No row has a token to train on.")
        if not isinstance(self._converter, DenseConverter) or self._subject is not None:
            return
        shapes = self._converter.shapes | self._image_shapes
        if "target" not in shapes:
            return
        try:
            columns = {name: Column(shape=shape, dtype="float32") for name, shape in shapes.items()}
            # data.image_size can give all the images of a row one size.
            if "target" not in self._image_shapes or "loss_mask" not in self._image_shapes:
                check_mask_shapes(columns, self._converter.layout)
        except JobError as error:
            self._faults.add("columns", str(error))
        if self._task.name == "diffusion" and not 1 <= len(shapes["target"]) <= _MAX_DIFFUSION_AXES:
            self._faults.add(
                "columns",
                f"target has shape {list(shapes['target'])}. Diffusion takes channels and up to three more axes. "
                "To predict it from other columns, put those in a column x.",
            )
        if shapes.get("timestep", ()) not in ((), (1,)):
            self._faults.add("columns", f"timestep has shape {list(shapes['timestep'])}. Give each row one number.")
        if self._finite_row_count < self._row_count / 2:
            self._faults.add(
                "rows",
                "Most rows have a NaN, an infinity or a value whose square overflows, so steps would be skipped. "
                "Repair or remove those rows.",
            )

    def _convert_sequences(self, layout: Sequences, rows: Rows) -> None:
        """If the source's first rows are faulty, the first good ones take their place."""
        if self._converter is None:
            self._converter = SequenceConverter.from_head(_head_of(rows), layout, self._tokenizer)
        block = self._converter(rows)
        self._faults.add_block_findings(block)
        self._has_token_ids |= "input_ids" in rows.table.column_names
        if not self._has_targets:
            ragged_names = [name for name in block if name.endswith(RAGGED)]
            columns = {name.removesuffix(RAGGED): np.concatenate(list(block[name])) for name in ragged_names}
            self._has_targets = any(token_mask.mask.any() for token_mask in token_masks(columns))

    def _add_unknown(self, rows: Rows, layout: Table) -> None:
        """Without a task there is nothing to convert, but broken images would be a fault under any name."""
        for name in rows.table.column_names:
            if is_image_column(rows, name):
                column = ImageColumn.from_head(slice_rows(rows, 0, HEAD_ROWS), name, layout)
                self._decode(rows, column, is_finite=np.ones(len(rows.table), bool))

    def _add_dense(self, rows: Rows, layout: Table) -> None:
        converter = self._converter
        if not isinstance(converter, DenseConverter):
            converter = _tolerant_converter(rows, layout)
        self._faults.add_findings(ignored_column_findings(rows.all_column_names, layout))
        is_finite = np.ones(len(rows.table), bool)
        encoders = []
        for name in input_names(rows, layout, *converter.shapes, *converter.images):
            try:
                converter.check_column(rows, name)
            except JobError as error:
                self._faults.add("columns", str(error))
                continue
            if name in converter.images:
                encoders.append(self._decode(rows, converter.images[name], is_finite))
            elif self._search(rows, f"rows of {name}", partial(self._convert_numbers, converter, name)):
                is_finite &= _has_finite_values(converter, rows, name)
        self._faults.add_findings(orientation_findings(encoders))
        self._row_count += len(is_finite)
        self._finite_row_count += int(is_finite.sum())
        self._converter = converter

    def _convert_numbers(self, converter: DenseConverter, name: str, rows: Rows) -> None:
        values = converter.numbers(rows, name)
        check_row_bytes(as_stored_dtype(values[:1]).nbytes, rows.origin)
        self._faults.add_findings(value_findings(rows, name, values, converter.layout))

    def _decode(self, rows: Rows, column: ImageColumn, is_finite: np.ndarray) -> ColumnEncoder:
        """Decodes each image of a column, and clears `is_finite` for those that are not."""
        encoder = ColumnEncoder(column, rows, decodes_all=True)
        for position in range(len(rows.table)):
            self._image_count += 1
            try:
                image = encoder.examine(position)
            except JobError as error:
                self._faults.add("images", str(error))
                continue
            if image.problem:
                self._unreadable_count += 1
                self._faults.add("images", encoder.describe_problem(position, image.problem), is_fatal=False)
            else:
                self._add_size(column.name, image.facts, encoder.describe(position))
        is_finite[encoder.nonfinite_positions] = False
        self._faults.add_findings(encoder.findings())
        return encoder

    def _add_size(self, name: str, facts: Facts, image_name: str) -> None:
        self._images_by_size[name][f"{facts.width} x {facts.height}"].append(image_name)
        size = (facts.height, facts.width)
        self._image_shapes.setdefault(name, (facts.channels, *size) if facts.channels else size)

    def _search(self, rows: Rows, kind: str, convert: Callable[[Rows], None]) -> bool:
        """Halves the rows until each that `convert` refuses stands alone. Returns whether it refused none."""
        if self._bad_row_counts[kind] >= _MAX_BAD_ROWS:
            self._faults.add("columns", f"The search ended after {_MAX_BAD_ROWS:,} bad {kind}, so there may be more.")
            return False
        try:
            convert(rows)
        except JobError as error:
            is_about_a_row = str(error).startswith(f"{rows.origin}, row ")
            if len(rows.table) == 1 or not is_about_a_row:
                self._bad_row_counts[kind] += 1
                self._faults.add(kind, str(error))
                return False
            middle = len(rows.table) // 2
            first_is_good = self._search(slice_rows(rows, 0, middle), kind, convert)
            second_is_good = self._search(slice_rows(rows, middle, len(rows.table)), kind, convert)
            if first_is_good and second_is_good:
                self._faults.add(kind, str(error))
            return False
        return True


def _head_of(rows: Rows) -> Rows:
    """Returns the first rows as training reads them. In JSON, they lack the columns that only later rows have."""
    head = slice_rows(rows, 0, HEAD_ROWS)
    if not isinstance(rows.origin, Location) or not is_json(rows.origin):
        return head
    absent_names = [name for name in head.table.column_names if head.table[name].null_count == len(head.table)]
    # A table without columns would have no rows either.
    has_others = len(absent_names) < head.table.num_columns
    return replace(head, table=head.table.drop_columns(absent_names)) if has_others else head


def _tolerant_converter(rows: Rows, layout: Table) -> DenseConverter:
    """Returns training's converter. If the first rows are faulty, each column gets the shape that most of them have."""
    head = slice_rows(rows, 0, HEAD_ROWS)
    with suppress(JobError):
        return DenseConverter.from_head(head, layout)
    shapes = {}
    images = {}
    for name in input_names(head, layout):
        if is_image_column(head, name):
            images[name] = ImageColumn.from_head(head, name, layout)
        else:
            counts = Counter(_row_shapes(head, name))
            shapes[name] = max(counts, key=counts.__getitem__, default=())
    return DenseConverter(layout, shapes, images)


def _row_shapes(rows: Rows, name: str) -> Iterator[tuple[int, ...]]:
    for position in range(len(rows.table)):
        with suppress(JobError):
            yield numeric_column(slice_rows(rows, position, position + 1), name).shape[1:]


def _has_finite_values(converter: DenseConverter, rows: Rows, name: str) -> np.ndarray:
    """Returns which rows training could use. A NaN in a target that has a mask may be masked out, and so passes."""
    masks = [tokens.mask for tokens in converter.layout.tokens.values() if name in (tokens.column, tokens.mask)]
    if any(mask in rows.table.column_names for mask in masks):
        return np.ones(len(rows.table), bool)
    values = as_stored_dtype(converter.numbers(rows, name))
    return (np.abs(values) < _MAX_SQUARABLE).reshape(len(values), -1).all(axis=1)


def _describe_sizes(subject: str, images_by_size: dict[str, list[str]]) -> str:
    by_count = sorted(images_by_size.items(), key=lambda item: -len(item[1]))
    counts = format_list((f"{size} ({len(images):,})" for size, images in by_count), _MAX_SIZES)
    rarest_size, rarest_images = by_count[-1]
    return (
        f"There are {len(by_count):,} sizes among {subject}: {counts}. {rarest_images[0]} is {rarest_size}. "
        "data.image_size gives them one size."
    )
