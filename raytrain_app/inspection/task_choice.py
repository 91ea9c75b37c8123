"""Chooses the built-in task that reads a table with given columns."""

from collections.abc import Collection
from dataclasses import dataclass

from raytrain_app.core.spec import Sequences, Table
from raytrain_app.data.formats.sequences.shapes import SHAPES
from raytrain_app.data.formats.tables import is_used_column

NO_TASK = (
    "No built-in task reads these columns. Rename them to x and target (supervised), to target (diffusion), or to "
    "text, input_ids, messages, or prompt and completion (causal_lm). A task of your own can read any columns."
)


@dataclass(frozen=True)
class TaskChoice:
    # This is None if no built-in task suits the columns.
    name: str | None
    layout: Table | Sequences

    def reads(self, column: str) -> bool:
        return self.name is None or is_used_column(self.layout, column)


def choose_task(column_names: Collection[str]) -> TaskChoice:
    if "x" in column_names and "target" in column_names:
        return _built_in("supervised")
    names = set(column_names)
    if names & {"target", "image"}:
        # Beside these, text is a caption.
        names.discard("text")
    if any(names.issuperset(shape) for shape in SHAPES):
        return _built_in("causal_lm")
    if "target" in column_names:
        return _built_in("diffusion")
    return TaskChoice(name=None, layout=Table(columns=(), tokens={}))


def _built_in(name: str) -> TaskChoice:
    # The tasks import torch, which the inspection of a robot's data can do without.
    from raytrain_app.tasks import find_task

    task_class, settings = find_task({"use": name})
    layout = task_class.layout(settings)
    assert isinstance(layout, Table | Sequences), "only a policy has another layout"
    return TaskChoice(name, layout)
