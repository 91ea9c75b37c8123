"""Gives each named class one id in all of a job's sources, and keeps the ids that earlier weights have learnt.

A store holds text labels as codes in the order of their first rows, and declared classes as the source's own ids. So
each store numbers its classes in its own way, and `to_class_ids` translates them at every read.
"""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from raytrain_app.config.data import Data
from raytrain_app.core.batch import Arrays
from raytrain_app.core.notes import Note
from raytrain_app.core.read_errors import fatal
from raytrain_app.core.spec import Column, DataSpec, Labels, Table
from raytrain_app.data.formats.cell_numbers import MISSING, is_number
from raytrain_app.data.formats.column_map import sorted_class_names
from raytrain_app.data.formats.schemas import DenseSchema
from raytrain_app.data.source import PreparedSource
from raytrain_app.errors import JobError, format_list

_MAX_LISTED = 8
_MAX_CACHED_LOOKUPS = 256
# Text is unlikely to be labels if it has more distinct values than this, and more than one for every two rows.
_MANY_CLASSES = 50
_UNKNOWN = -1


def own_names(source: PreparedSource, column: str) -> Sequence[str] | None:
    """Returns the name of each number that the source's store holds in a column, if it names them."""
    if column in source.store.labels:
        return source.store.labels[column]
    declared = [names for name, names in source.class_names if name == column]
    return declared[0] if len(declared) == 1 else None


def to_class_ids(source: PreparedSource, column: str, values: np.ndarray, names: Sequence[str] | None) -> np.ndarray:
    """Takes values of the source's store, and returns their positions in `names`. An unknown class gives -1.

    A value that the source does not name stays as it is, since it may mark a missing label.
    """
    stored_names = own_names(source, column)
    if not names or stored_names is None:
        return values
    lookup = _lookup(tuple(stored_names), tuple(names))
    is_named = (values >= 0) & (values < len(lookup)) & (values % 1 == 0)
    return np.where(is_named, lookup[np.where(is_named, values, 0).astype(np.int64)], values)


def translate_labels(inputs: Arrays, source: PreparedSource, spec: DataSpec) -> dict[int, str]:
    """Puts class ids in `inputs`. Returns errors for unknown classes, which a source that is read in place may have."""
    errors = {}
    for column, names in spec.class_names.items():
        if own_names(source, column) is None:
            continue
        stored = inputs[column]
        ids = to_class_ids(source, column, stored, names)
        is_unknown = (ids == _UNKNOWN) & (stored != _UNKNOWN)
        for position in np.unique(np.nonzero(is_unknown)[0]).tolist():
            name = (own_names(source, column) or ())[int(np.extract(is_unknown[position], stored[position])[0])]
            errors[position] = fatal(
                f"{column} is {name!r}, which is not one of the model's classes ({_listed(names)}). Correct it, or "
                "list all classes in data.class_names and start a new run."
            )
        inputs[column] = np.where(is_unknown, 0, ids).astype(spec.columns[column].dtype)
    return errors


@lru_cache(_MAX_CACHED_LOOKUPS)
def _lookup(stored_names: tuple[str, ...], names: tuple[str, ...]) -> np.ndarray:
    id_by_name = {name: class_id for class_id, name in enumerate(names)}
    # A dataset may give two of its ids one name, as ImageNet does. They stay apart wherever the lists agree.
    is_in_place = [names[at : at + 1] == (name,) for at, name in enumerate(stored_names)]
    ids = [at if is_in_place[at] else id_by_name.get(name, _UNKNOWN) for at, name in enumerate(stored_names)]
    return np.array(ids, np.int64)


@dataclass(frozen=True)
class ClassNamer:
    """Names the classes of a table's columns. It adds its doubts to `notes`."""

    sources: Sequence[PreparedSource]
    layout: Table
    settings: Data
    earlier_spec: DataSpec
    is_new_run: bool
    notes: list[Note]

    def names_by_column(self, all_columns: Mapping[str, Column]) -> dict[str, list[str]]:
        schema = DenseSchema(self.layout)
        columns = {name: column for name, column in all_columns.items() if schema.text_role(name) == "class"}
        given_column = self._column_for_given_names(columns)
        names = {column: self._names(column, is_given=column == given_column) for column in columns}
        return {column: each for column, each in names.items() if each}

    def _column_for_given_names(self, columns: Mapping[str, Column]) -> str | None:
        if not self.settings.class_names:
            return None
        labelled = [tokens.column for tokens in self.layout.tokens.values() if isinstance(tokens, Labels)]
        named = [column for column in columns if any(own_names(source, column) for source in self.sources)]
        whole = [name for name, column in columns.items() if column.dtype != "float32"]
        column = next(iter([*labelled, *named, *whole]), None)
        if column is None:
            self.notes.append(Note("data.class_names has no effect, because the task reads no column of classes."))
        return column

    def _names(self, column: str, is_given: bool) -> list[str]:
        earlier = self.earlier_spec.class_names.get(column, [])
        naming = [source for source in self.sources if own_names(source, column)]
        self.notes.extend(self._source_notes(column, naming, has_fixed_names=is_given or bool(earlier)))
        if is_given:
            names = list(self.settings.class_names or ())
            if earlier and names != earlier:
                text = f"data.class_names differs from the classes that the weights have learnt: {_listed(earlier)}."
                if not self.is_new_run:
                    raise JobError(f"{text} Remove that key.")
                self.notes.append(Note(text))
            self._refuse_unknown(column, names, "data.class_names lacks. Add them there, or correct the labels")
        elif earlier and not self.is_new_run:
            names = earlier
            self._refuse_unknown(column, names, f"the model does not know. It knows: {_listed(earlier)}")
        elif not naming:
            names = earlier
        elif self._keeps_own_ids(column, naming):
            names = []
        else:
            names = self._after_earlier(column, _merged_names(naming, column), earlier)
        if any(column in source.store.labels for source in naming):
            self.notes.extend(_text_notes(column, names, rows=sum(source.store.rows for source in naming)))
        return names

    def _keeps_own_ids(self, column: str, naming: list[PreparedSource]) -> bool:
        """Weights that were trained without names know their classes only by the ids in the data."""
        if self.is_new_run or not self.earlier_spec.sources:
            return False
        is_text = any(column in source.store.labels for source in naming)
        names = _merged_names(naming, column)
        classes = self.earlier_spec.classes.get(column)
        has_fewer = classes is not None and len(names) < classes.count
        if is_text or has_fewer or self.earlier_spec.sources != [source.name for source in self.sources]:
            text = (
                f"The model has no class names, so the ids in {column} go by this data's own order: {_listed(names)}. "
                "If it learnt another order, list that in data.class_names."
            )
            self.notes.append(Note(text))
        return not is_text

    def _after_earlier(self, column: str, names: list[str], earlier: list[str]) -> list[str]:
        """Under `run.init_from`, new classes follow the earlier ones. A wholly other set takes their place."""
        known = set(earlier)
        new_names = [name for name in names if name not in known]
        if not earlier or not new_names:
            return earlier or names
        if len(new_names) == len(names):
            text = f"None of the classes in {column} is one of run.init_from's ({_listed(earlier)}), so ids start at 0."
            self.notes.append(Note(text))
            return names
        text = (
            f"{column} has classes that run.init_from lacks, which get the ids from {len(earlier)} on: "
            f"{_listed(new_names)}. The model needs outputs for them. To choose the ids, set data.class_names."
        )
        self.notes.append(Note(text))
        return [*earlier, *new_names]

    def _refuse_unknown(self, column: str, names: list[str], problem: str) -> None:
        """A class that is only declared, and that no row has, does no harm."""
        known = set(names)
        for source in self.sources:
            unknown = {at: name for at, name in enumerate(own_names(source, column) or ()) if name not in known}
            used_ids = set(np.unique(source.store.arrays[column]).tolist()) if unknown else set()
            if used := [name for at, name in unknown.items() if at in used_ids]:
                raise JobError(f"{source.name} has classes in {column} ({_listed(used)}) that {problem}.")

    def _source_notes(self, column: str, naming: list[PreparedSource], has_fixed_names: bool) -> Iterator[Note]:
        for source, entry in zip(self.sources, self.settings.sources, strict=True):
            if sum(name == column for name, _ in source.class_names) > 1:
                yield Note(
                    f"The files of {source.name} give the ids in {column} different names, and the ids are used as "
                    "they are. Give each set of files a source of its own."
                )
            elif naming and not own_names(source, column) and not has_fixed_names:
                yield Note(
                    f"{naming[0].name} names its classes in {column}, and {source.name} has only ids, which are used "
                    "as they are. List the names in the order of those ids in data.class_names."
                )
            if not entry.cache and column in source.store.labels and not has_fixed_names:
                yield Note(
                    f"{source.name} is read in place, so its classes are only those of a sample of its rows. A row of "
                    "another class stops the run. List them all in data.class_names."
                )


def _merged_names(sources: Sequence[PreparedSource], column: str) -> list[str]:
    """The first training source that declares an order of its own keeps its ids. All other names are sorted."""
    ordered = sorted(sources, key=lambda source: not len(source.training))
    declared = [list(own_names(source, column) or ()) for source in ordered if column not in source.store.labels]
    first = next((names for names in declared if names != sorted_class_names(names)), [])
    others = {name for source in sources for name in own_names(source, column) or ()}.difference(first)
    if declared and not first and others == set(declared[0]):
        return declared[0]
    return [*first, *sorted_class_names(others)]


def _text_notes(column: str, names: list[str], rows: int) -> Iterator[Note]:
    """Names the labels that may be slips of the hand, since each distinct text becomes a class."""
    spellings = Counter(map(_bare_spelling, names))
    # Single letters in both cases are the classes of handwriting.
    if alike := [name for name in names if spellings[_bare_spelling(name)] > 1 and len(name) > 1]:
        yield Note(f"{column} has classes that differ only in case, spaces or full stops: {_listed(alike)}. Mend them.")
    words = [name for name in names if not is_number(name)]
    if gaps := [name for name in names if name.lower() in MISSING - {"none", "-", "?"}]:
        yield Note(f"In {column}, {_listed(gaps)} is read as a class. If it marks a missing label, remove those rows.")
    elif 0 < len(words) < len(names) - len(words):
        yield Note(f"{column} holds numbers and also {_listed(words)}, so all are read as the names of classes.")
    if len(names) > max(_MANY_CLASSES, rows / 2):
        yield Note(f"{column} holds {len(names):,} different texts in {rows:,} rows, and each is read as a class.")


def _bare_spelling(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".").split())


def _listed(names: Sequence[str]) -> str:
    return format_list(names, _MAX_LISTED)
