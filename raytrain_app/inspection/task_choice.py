"""Chooses the built-in task that reads a table with given columns."""

from collections.abc import Collection
from dataclasses import dataclass

from raytrain_app.core.spec import Sequences, Table
from raytrain_app.data.formats.tables import is_used_column
from raytrain_app.inspection.chats import CHAT_COLUMNS, PAIR_COLUMNS

_NO_TASK = (
    "No built-in task reads these columns. Rename them to x and target (supervised), to target (diffusion), or to "
    "text, input_ids, messages, or prompt and completion (causal_lm). A task of your own can read any columns."
)


@dataclass(frozen=True)
class TaskChoice:
    # This is None if no built-in task suits the columns.
    name: str | None
    layout: Table | Sequences
    # This says what to put in the job, or what to change in the data.
    advice: str
    # These hold chats or pairs of texts, whose tokens depend on the job's model. Only their structure is checked.
    text_columns: tuple[str, ...] = ()

    def reads(self, column: str) -> bool:
        return self.name is None or column in self.text_columns or is_used_column(self.layout, column)


def choose_task(column_names: Collection[str]) -> TaskChoice:
    if "x" in column_names and "target" in column_names:
        return _built_in("supervised")
    if "input_ids" in column_names:
        return _built_in("causal_lm")
    for name in CHAT_COLUMNS:
        if name in column_names:
            return _built_in("causal_lm", ", and a task.model that has a chat template", text_columns=(name,))
    if all(name in column_names for name in PAIR_COLUMNS):
        condition = ". If they hold messages and not text, they need a task.model that has a chat template"
        return _built_in("causal_lm", condition, text_columns=PAIR_COLUMNS)
    if "text" in column_names and "target" not in column_names and "image" not in column_names:
        return _built_in("causal_lm")
    if "target" in column_names:
        return _built_in("diffusion")
    return TaskChoice(name=None, layout=Table(columns=(), tokens={}), advice=_NO_TASK)


def _built_in(name: str, condition: str = "", text_columns: tuple[str, ...] = ()) -> TaskChoice:
    # The tasks import torch, which the inspection of a robot's data can do without.
    from raytrain_app.tasks import find_task

    task_class, settings = find_task({"use": name})
    layout = task_class.layout(settings)
    assert isinstance(layout, Table | Sequences), "only a policy has another layout"
    return TaskChoice(
        name, layout, advice=f"Use these rows with task.use: {name}{condition}.", text_columns=text_columns
    )
