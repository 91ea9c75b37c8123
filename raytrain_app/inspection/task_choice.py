"""Chooses the built-in task that reads a table, and the `columns` that its source then needs."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from raytrain_app.core.spec import Sequences, Table
from raytrain_app.data.formats.column_map import Columns, names_images
from raytrain_app.data.formats.hub_datasets import declared_classes
from raytrain_app.data.formats.image_sources import is_image_column
from raytrain_app.data.formats.parquet import is_numeric, is_string
from raytrain_app.data.formats.records import LABEL_COLUMNS, Rows
from raytrain_app.data.formats.schemas import CAPTION_NAMES, DenseSchema, RowSchema, SequenceSchema, TextRole
from raytrain_app.data.formats.sequences.shapes import SHAPES

NO_TASK = (
    "No built-in task reads these columns. With a source's `columns`, name them x and target (supervised), target "
    "(diffusion), or text, input_ids, messages, or prompt and completion (causal_lm). A task of your own can read any."
)

_CLASS_NAME = re.compile(r"(.+[_.])?labels?|cls|class(es|_id|_name)?|category", re.IGNORECASE)
_TARGET_NAME = re.compile(r"targets?|y|outcome|output", re.IGNORECASE)
_BOOKKEEPING_NAME = re.compile(r"(.+[_ ])?(id|idx|index)|unnamed: \d+|__\w+__|loss_mask|timestep", re.IGNORECASE)
# A longer list of columns is written as a pattern, if one can stand for it.
_MAX_LISTED_COLUMNS = 20
_MIN_ROWS_TO_REPEAT = 5


@dataclass(frozen=True)
class _CaptionSchema(DenseSchema):
    """Asks for captions as a Stable Diffusion pipeline does, but needs no tokenizer."""

    @property
    def required(self) -> Sequence[str]:
        return ("target", "text")

    def text_role(self, name: str) -> TextRole:
        return "text" if name == "text" else super().text_role(name)


@dataclass(frozen=True)
class TaskChoice:
    # This is None if no built-in task suits the columns.
    name: str | None
    layout: Table | Sequences
    schema: RowSchema
    columns: Columns = field(default_factory=dict)
    # This says what else the job needs, or what was guessed.
    remark: str = ""

    def reads(self, column: str) -> bool:
        """Takes one of the task's names for a column."""
        return self.name is None or self.schema.reads(column)


def choose_task(column_names: Collection[str], first_rows: Rows | None = None) -> TaskChoice:
    """`first_rows` have every column. Without them, only columns that have a task's own names are recognised."""
    kinds = {} if first_rows is None else {name: _kind(first_rows, name) for name in first_rows.table.column_names}
    if "x" in column_names and "target" in column_names:
        return classification({}) if kinds.get("target") in ("text", "classes") else _built_in("supervised")
    if choice := _task_for_pictures(kinds):
        return choice
    names = set(column_names)
    if names & {"target", "image"}:
        # Beside these, text is a caption.
        names.discard("text")
    if any(names.issuperset(shape) for shape in SHAPES):
        return _built_in("causal_lm")
    if "target" in column_names and kinds.get("target") not in ("number", "whole number", "text", "classes"):
        return _built_in("diffusion")
    free_texts = [name for name, kind in kinds.items() if kind == "text" and _is_free_text(first_rows, name)]
    if choice := _task_for_features(kinds, free_texts):
        return choice
    if "target" in column_names:
        return _built_in("diffusion")
    layout = Table(columns=(), tokens={})
    return TaskChoice(name=None, layout=layout, schema=DenseSchema(layout))


def classification(columns: Columns, remark: str = "") -> TaskChoice:
    return _built_in("supervised", columns, f"Set task.loss to cross_entropy. {remark}", loss="cross_entropy")


def captioned(columns: Columns) -> TaskChoice:
    layout = _built_in("diffusion").layout
    assert isinstance(layout, Table), "diffusion reads tables"
    remark = "The captions need a Stable Diffusion pipeline in task.model."
    return TaskChoice("diffusion", layout, _CaptionSchema(layout), _renamed(columns), remark)


def _task_for_pictures(kinds: dict[str, str]) -> TaskChoice | None:
    pictures = [name for name, kind in kinds.items() if kind == "pictures"]
    if len(pictures) != 1 or ("x" in kinds and pictures == ["target"]):
        return None
    (picture,) = pictures
    captions = [name for name in CAPTION_NAMES if kinds.get(name) == "text"]
    if captions:
        return captioned({"target": picture, "text": captions[0]})
    if picture == "target":
        return None
    if label := _label_column(kinds):
        return classification({"x": picture, "target": label})
    if "target" in kinds:
        return _built_in("supervised", {"x": picture})
    return _built_in("diffusion", {"target": picture})


def _task_for_features(kinds: dict[str, str], free_texts: Collection[str]) -> TaskChoice | None:
    """The target is the column whose name says so, or else the last."""
    usable = [name for name in kinds if name not in LABEL_COLUMNS and not _BOOKKEEPING_NAME.fullmatch(name)]
    usable = [name for name in usable if name not in free_texts]
    if not usable:
        return None
    label = _label_column(kinds)
    named_targets = [name for name in usable if _TARGET_NAME.fullmatch(name)]
    target = "target" if "target" in kinds else label or (named_targets or usable)[-1]
    features = [name for name in usable if name != target and kinds[name] in ("number", "whole number", "numbers")]
    if not features or kinds[target] in ("pictures", "other"):
        return None
    x: str | list[str] = features
    if len(features) == 1 and kinds[features[0]] == "numbers":
        x = features[0]
    elif len(features) > _MAX_LISTED_COLUMNS and len(features) == len(kinds) - 1 and "x" not in features:
        x = "*"
    columns = {"x": x, "target": target}
    remark = "The entry's `columns` are a guess from their names, types and order."
    if target == label or kinds[target] in ("text", "classes"):
        return classification(columns, remark)
    if kinds[target] == "whole number":
        remark += f" If {target} holds classes, set task.loss to cross_entropy."
    return _built_in("supervised", columns, remark)


def _is_free_text(rows: Rows | None, name: str) -> bool:
    """Labels repeat, where names and remarks do not."""
    values = [] if rows is None else rows.python_values(name)
    return _MIN_ROWS_TO_REPEAT <= len(values) == len(set(map(str, values)))


def _label_column(kinds: dict[str, str]) -> str | None:
    declared = [name for name, kind in kinds.items() if kind == "classes"]
    named = [name for name, kind in kinds.items() if kind in ("text", "whole number") and _CLASS_NAME.fullmatch(name)]
    textual_target = ["target"] if kinds.get("target") == "text" else []
    return next(iter([*textual_target, *declared, *named]), None)


def _kind(rows: Rows, name: str) -> str:
    data_type = rows.table[name].type
    if is_image_column(rows, name) or (is_string(data_type) and names_images(rows, name)):
        return "pictures"
    if name in dict(declared_classes(rows.table.schema.metadata)):
        return "classes"
    if is_string(data_type):
        return "text"
    if pa.types.is_integer(data_type) or pa.types.is_boolean(data_type):
        return "whole number"
    if pa.types.is_floating(data_type):
        return "number"
    return "numbers" if is_numeric(data_type) and not pa.types.is_null(data_type) else "other"


def _renamed(columns: Columns) -> Columns:
    return {name: source for name, source in columns.items() if source != name}


def _built_in(name: str, columns: Columns | None = None, remark: str = "", **keys: Any) -> TaskChoice:
    # The tasks import torch, which the inspection of a robot's data can do without.
    from raytrain_app.tasks import find_task

    task_class, settings = find_task({"use": name, **keys})
    layout: Any = task_class.layout(settings)
    schema = SequenceSchema(layout) if name == "causal_lm" else DenseSchema(layout)
    return TaskChoice(name, layout, schema, _renamed(columns or {}), remark.strip())
