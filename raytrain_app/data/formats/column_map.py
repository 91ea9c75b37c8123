"""Gives a source's rows the task's columns, as the source's `columns` asks: renamed, joined, or with text as labels."""

import json
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from raytrain_app.data.findings import Finding
from raytrain_app.data.formats.cell_numbers import is_number
from raytrain_app.data.formats.cells import CellRows, cells_to_numbers
from raytrain_app.data.formats.hub_datasets import declared_classes, renamed_features
from raytrain_app.data.formats.parquet import is_numeric, is_string, to_dense
from raytrain_app.data.formats.ranges import ObjectRows
from raytrain_app.data.formats.records import LABEL_COLUMNS, NamedClasses, Rows, numpy_to_arrow
from raytrain_app.data.formats.schemas import RowSchema, TextRole
from raytrain_app.data.formats.suffixes import IMAGE_SUFFIXES
from raytrain_app.errors import JobError, format_list, suggest_nearest
from raytrain_app.utils.storage import Location

# This is a source's `columns`. For a column of the task, it has one of the source's, or a list of those to join.
Columns = Mapping[str, str | Sequence[str]]

_CLASSIFY_ADVICE = "If the column holds classes, set task.loss to cross_entropy."


@dataclass(frozen=True)
class ColumnMap:
    """A column that the map does not mention keeps its name."""

    schema: RowSchema
    columns: Columns = field(default_factory=dict)
    # These columns of the task hold the names of classes, because they do in the source's first rows.
    text_labels: frozenset[str] = frozenset()

    @classmethod
    def for_names(cls, schema: RowSchema, columns: Columns, available: Sequence[str]) -> "ColumnMap":
        """Expands the patterns in `columns`, and finds any other required column by its usual names."""
        for name in columns:
            if not schema.reads(name):
                known = [*schema.positional, *LABEL_COLUMNS]
                raise JobError(
                    f"`columns` has the key {name}, which the task does not read. Its keys are the task's columns, and "
                    f"its values are the source's. {suggest_nearest(name, known)}"
                )
        named = {_spelling(part, available) for value in columns.values() for part in _parts(value)}
        # A pattern never takes a column that has another use, so `*` stands for all the others.
        spare = [name for name in available if name not in named and (name in columns or not schema.reads(name))]
        chosen = dict(columns)
        for name in schema.required:
            if name not in columns and name not in available:
                candidates = (_spelling(each, spare) for each in (name, *schema.usual_names(name)))
                usual = [each for each in candidates if each in spare]
                if usual:
                    chosen[name] = usual[0]
                    spare.remove(usual[0])
        return cls(schema, {name: _expand(value, available, spare) for name, value in chosen.items()})

    def with_head(self, head: Rows) -> "ColumnMap":
        """Takes the source's first rows as they were read, and decides which columns hold the names of classes."""
        names = []
        for name, source in self._sources(head).items():
            if not isinstance(source, str) or source not in head.table.column_names or self._role(name) != "class":
                continue
            if _is_text(head, source) and not names_images(head, source):
                names.append(name)
        return replace(self, text_labels=frozenset(names))

    @cached_property
    def _taken(self) -> frozenset[str]:
        return frozenset(part for value in self.columns.values() for part in _parts(value))

    def reads(self, name: str) -> bool:
        """The `ColumnFilter` for the source's own names."""
        return name in self._taken or (name not in self.columns and self.schema.reads(name))

    @property
    def required_sources(self) -> list[str]:
        """The source's own names for the task's required columns."""
        return [part for name in self.schema.required for part in _parts(self.columns.get(name, name))]

    def missing(self, available: Sequence[str]) -> list[str]:
        """Returns the task's required columns for which these columns of a source have nothing."""
        untaken = set(available) - self._taken
        return [name for name in self.schema.required if name not in self.columns and name not in untaken]

    def check_head(self, head: Rows) -> None:
        """Takes the source's first rows as they were read. Raises for faults that a key of the job can mend."""
        available = head.all_column_names
        # The converter of captions has advice of its own.
        for name in (name for name in self.missing(available) if self._role(name) != "text"):
            raise JobError(
                f"{head.origin} has no column {name}. Add it, or name one of these in this source's `columns`, as in "
                f"{{{name}: {available[0]}}}: {format_list(available)}."
            )
        self._check_faults(head)
        for name, source in self._sources(head).items():
            if self._role(name) != "quantity" or not isinstance(source, str) or source not in head.table.column_names:
                continue
            first = head.python_values(source)[0] if is_string(head.table[source].type) else None
            if isinstance(first, str) and not is_number(first) and not names_images(head, source):
                error = head.error(0, f"{source} holds string values, such as {first!r}, and must hold numbers")
                raise JobError(f"{error} {_CLASSIFY_ADVICE}")

    def apply(self, rows: Rows, class_names: Sequence[NamedClasses] = ()) -> Rows:
        """Returns the rows under the task's names. A column of `text_labels` has its text in `objects`, and zeros."""
        self._check_faults(rows)
        sources = self._sources(rows)
        findings = list(rows.findings)
        arrays = {}
        objects = {}
        for name, source in sources.items():
            for part in _parts(source):
                _check_readable(rows, part, name)
            if not isinstance(source, str):
                arrays[name] = _join(rows, source, findings)
            elif name in self.text_labels:
                objects[name] = _label_texts(rows, source)
                arrays[name] = pa.array(np.zeros(len(rows.table), np.int64))
            else:
                arrays[name] = self._single(rows, name, source, findings)
                if source in rows.objects and is_string(arrays[name].type):
                    objects[name] = rows.objects[source]

        renamed = {name: source for name, source in sources.items() if isinstance(source, str)}
        fields = [_field(rows, name, renamed.get(name), array.type) for name, array in arrays.items()]
        schema = pa.schema(fields, metadata=renamed_features(rows.table.schema.metadata, renamed))
        declared = dict([*declared_classes(rows.table.schema.metadata), *rows.class_names, *class_names])
        unread = [name for name in rows.all_column_names if name not in self._taken and name not in self.columns]
        changes: dict[str, Any] = {
            "table": pa.Table.from_arrays(list(arrays.values()), schema=schema) if arrays else rows.table,
            "all_column_names": [*self.columns, *unread],
            "objects": objects,
            "faults": {},
            "findings": findings,
            "class_names": [NamedClasses(name, declared[at]) for name, at in renamed.items() if at in declared],
        }
        if isinstance(rows, ObjectRows):
            changes["images"] = {name: rows.images[at] for name, at in renamed.items() if at in rows.images}
        return replace(rows, **changes)

    def _check_faults(self, rows: Rows) -> None:
        for column in filter(self.reads, rows.faults):
            for position, problem in enumerate(rows.faults[column]):
                if problem:
                    raise rows.error(position, problem)

    def _role(self, name: str) -> TextRole:
        return "text" if name in LABEL_COLUMNS else self.schema.text_role(name)

    def _sources(self, rows: Rows) -> Columns:
        kept = [name for name in rows.table.column_names if name not in self._taken and self.reads(name)]
        return {**self.columns, **{name: name for name in kept}}

    def _single(self, rows: Rows, name: str, source: str, findings: list[Finding]) -> pa.ChunkedArray | pa.Array:
        column = rows.table[source]
        role = self._role(name)
        if role == "text" or not is_string(column.type):
            return column
        if isinstance(rows, CellRows) and not _is_text(rows, source):
            return rows.values(source, findings)
        if self.schema.reads_images and names_images(rows, source):
            # A spreadsheet that was made on Windows has backslashes in its paths.
            paths = [text and text.strip().replace("\\", "/") for text in rows.python_values(source)]
            return pa.StructArray.from_arrays([pa.array(paths, pa.string())], names=["path"])
        if isinstance(rows, CellRows) and role != "any":
            return cells_to_numbers(rows, source, findings, advice=_CLASSIFY_ADVICE if role == "quantity" else "")
        return column


def sorted_class_names(names: Iterable[str]) -> list[str]:
    """Sorts names as torchvision and `datasets` do, except that names which are all numbers go by their values."""
    ordered = sorted(names)
    return sorted(ordered, key=int) if all(name.isdecimal() for name in ordered) else ordered


def _natural_key(name: str) -> list[Any]:
    """Sorts `pixel2` before `pixel10`."""
    return [int(part) if position % 2 else part for position, part in enumerate(re.split(r"(\d+)", name))]


def _parts(value: str | Sequence[str]) -> Sequence[str]:
    return [value] if isinstance(value, str) else value


def _expand(value: str | Sequence[str], available: Sequence[str], spare: Sequence[str]) -> str | list[str]:
    """A pattern's matches are sorted by name, so that the order of a file's columns does not change the vector."""
    names = []
    is_pattern = False
    for part in _parts(value):
        matches = [] if part in available else sorted(name for name in spare if fnmatchcase(name, part))
        names += sorted(matches, key=_natural_key) or [_spelling(part, available)]
        is_pattern |= bool(matches)
    return names[0] if isinstance(value, str) and not is_pattern else names


def _spelling(name: str, available: Sequence[str]) -> str:
    """Returns the name as the source has it, if exactly one column differs from it only in case."""
    if name in available:
        return name
    matches = [other for other in available if other.casefold() == name.casefold()]
    return matches[0] if len(matches) == 1 else name


def _check_readable(rows: Rows, source: str, name: str) -> None:
    if not rows.table.schema.get_all_field_indices(source):
        hint = suggest_nearest(source, rows.all_column_names)
        raise JobError(f"{rows.origin} has no column {source}, from which {name} is read. {hint}")
    # Once Ray Data has been imported, Arrow would unpickle each value of this type of Ray's.
    if isinstance(rows.origin, Location) and "pickled_object" in str(rows.table.schema.field(source).type):
        raise JobError(f"{rows.origin}: {source} holds pickles, which are never opened. Store arrays, text or bytes.")


def _field(rows: Rows, name: str, source: str | None, data_type: pa.DataType) -> pa.Field:
    """A field's metadata may hold the shape of its tensors."""
    if source is not None and rows.table.schema.field(source).type == data_type:
        return rows.table.schema.field(source).with_name(name)
    return pa.field(name, data_type)


def _is_text(rows: Rows, name: str) -> bool:
    if isinstance(rows, CellRows):
        return rows.style.columns[name].kind == "text"
    return is_string(rows.table[name].type)


def names_images(rows: Rows, name: str) -> bool:
    texts = (text for text in rows.python_values(name) if isinstance(text, str))
    return any(text.strip().lower().endswith(IMAGE_SUFFIXES) for text in texts)


def _label_texts(rows: Rows, name: str) -> list[str]:
    """Names that look the same are one class, however their accents are encoded."""
    texts = []
    # Cells need no decoding, so they can be converted all at once.
    values = rows.table[name].to_pylist() if isinstance(rows, CellRows) else rows.python_values(name)
    for position, value in enumerate(values):
        text = unicodedata.normalize("NFC", str(value)).strip() if isinstance(value, str | int) else ""
        if not text:
            shown = json.dumps(value, default=str)
            raise rows.error(position, f"{name} is {shown}, and must be the name of a class, as in the first rows")
        texts.append(text)
    return texts


def _join(rows: Rows, names: Sequence[str], findings: list[Finding]) -> pa.Array:
    """Returns one vector for each row. A column of lists adds all of its values."""
    parts = []
    for name in names:
        table = rows.table.select([name])
        if is_string(table[name].type):
            if isinstance(rows, CellRows) and not _is_text(rows, name):
                numbers = rows.values(name, findings)
            else:
                numbers = cells_to_numbers(rows, name, findings, advice="Or leave that column out of `columns`.")
            table = pa.table({name: numbers})
        is_image = isinstance(rows, ObjectRows) and name in rows.images
        if is_image or not is_numeric(table[name].type):
            raise JobError(f"{rows.origin}: {name} does not hold numbers, so it cannot be part of a list in `columns`.")
        values = to_dense(table, name, rows.origin, rows.row_names)
        parts.append(values.reshape(len(values), -1))
    return numpy_to_arrow(np.concatenate(parts, axis=1))
