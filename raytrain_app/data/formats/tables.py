"""Any source of rows, read as a task's layout asks."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np

from raytrain_app.core.batch import Arrays
from raytrain_app.core.spec import Sequences, Table
from raytrain_app.data.formats import files, images
from raytrain_app.data.formats.objects import dataset_slabs
from raytrain_app.data.formats.parquet import as_float32, dense, is_numeric
from raytrain_app.data.formats.reader import MAX_ROW_BYTES, ReadTask
from raytrain_app.data.formats.records import LABELS, RowReader, Rows, Wanted
from raytrain_app.data.formats.sequences import SequenceColumns
from raytrain_app.errors import JobError, format_list
from raytrain_app.utils.storage import Location

_HEAD = 16  # rows, which set the shapes that the others must have


class TableReader:
    embodiment = None

    def __init__(self, location: Location, layout: Table | Sequences) -> None:
        if (location / "meta/info.json").is_file():
            raise JobError(f"{location} is a LeRobot dataset, and this task reads tables. Set task.use to policy.")
        self._location, self._layout = location, layout
        found = files.files_at(location)
        tables = found if location.is_file() else files.tables_among(found, location)
        pictures = images.images_among(found) if isinstance(layout, Table) else []
        self._pictures = len(pictures) > len(tables)  # beside images, a table only describes them
        self.files = pictures if self._pictures else tables
        if not self.files:
            raise JobError(f"{location} has no Parquet, JSON Lines, .npz or image files. Correct this source's `path`.")
        self.settings = asdict(layout)

    def pieces(self) -> list[ReadTask]:
        if not self._pictures or isinstance(self._layout, Sequences):
            slabs = itertools.chain.from_iterable(map(files.slabs_of, self.files))
            return list(_pieces(slabs, self._layout, self._location))
        pictures = images.image_slabs(self._location, self.files, self._layout.columns, partial(_wanted, self._layout))
        return list(_pieces(pictures, self._layout, self._location))


def dataset_pieces(dataset: Any, name: str, layout: Table | Sequences) -> Iterator[ReadTask]:
    columns = ("input_ids", "labels") if isinstance(layout, Sequences) else (*layout.columns, *layout.optional)
    return _pieces(dataset_slabs(dataset, name, columns), layout, name)


def _wanted(layout: Table | Sequences, name: str) -> bool:
    if isinstance(layout, Sequences):
        return name in LABELS or SequenceColumns.wanted(name)
    return name in (*LABELS, *layout.columns, *layout.optional, *(tokens.mask for tokens in layout.tokens.values()))


def _pieces(slabs: Iterator[RowReader], layout: Table | Sequences, where: object) -> Iterator[ReadTask]:
    wanted = partial(_wanted, layout)
    for slab in slabs:
        if (head := slab(wanted, _HEAD)).available and (len(head.table) or not head.table.num_columns):
            break
    else:
        raise JobError(f"{where} has no rows. Write some, or remove this source.")
    convert = SequenceColumns.like(head, layout) if isinstance(layout, Sequences) else _Columns.like(head, layout)
    # So that a wrong column or size shows before any cluster starts.
    if (size := sum(values[:1].nbytes for values in convert(head).values())) > MAX_ROW_BYTES:
        raise JobError(
            f"A row of {where} takes {size >> 20:,} MiB, over the limit of {MAX_ROW_BYTES >> 20:,}. Split it."
        )
    for each in itertools.chain([slab], slabs):
        yield partial(_read, each, wanted, convert)


def _read(slab: RowReader, wanted: Wanted, convert: Callable[[Rows], Arrays]) -> Arrays:
    rows = slab(wanted, None)
    if not len(rows.table) and (rows.table.num_columns or not rows.available):
        return {}
    return convert(rows) | {f"#{tag}": rows.labels(tag) for tag in ("embodiment", "mode")}


@dataclass(frozen=True)
class _Columns:
    """Floats become float32 and integers int64. Bytes, as of images, and booleans stay small."""

    shapes: dict[str, tuple[int, ...]]

    @classmethod
    def like(cls, head: Rows, layout: Table) -> "_Columns":
        names = {*layout.columns, *head.table.column_names} - {*LABELS}
        return cls({name: _dense(head, name, None).shape[1:] for name in sorted(names)})

    def __call__(self, rows: Rows) -> Arrays:
        if late := {*rows.table.column_names} - {*self.shapes, *LABELS}:
            raise JobError(f"{rows.where} has {min(late)}, which the source's first rows lack. Give it to them too.")
        arrays = {}
        for name, shape in self.shapes.items():
            values = _dense(rows, name, shape)
            small = values.dtype in (np.bool_, np.uint8)
            arrays[name] = (
                as_float32(values) if values.dtype.kind == "f" else values if small else values.astype(np.int64)
            )
        return arrays


def _dense(rows: Rows, name: str, shape: tuple[int, ...] | None) -> np.ndarray:
    if name not in rows.table.column_names:
        raise JobError(f"{rows.where} has no column {name}. Add it, or rename one of: {format_list(rows.available)}.")
    if not is_numeric(kind := rows.table.schema.field(name).type):
        raise rows.error(0, f"{name} holds {kind}, and must hold numbers or lists of them")
    values = dense(rows.table, name, rows.where, rows.numbers, shape)
    if not values.size:
        raise rows.error(0, f"{name} is empty")
    return values
