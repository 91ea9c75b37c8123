"""The built-in tasks, and the way from `task.use` to a class."""

from collections.abc import Mapping
from typing import Any

from raytrain_app.config.jobfile import validate
from raytrain_app.config.references import import_object
from raytrain_app.config.schema import TaskSettings
from raytrain_app.core.contract import Task
from raytrain_app.errors import JobError, format_list, suggest_nearest
from raytrain_app.tasks.causal_lm import CausalTask
from raytrain_app.tasks.diffusion import DiffusionTask
from raytrain_app.tasks.policy.task import PolicyTask
from raytrain_app.tasks.supervised import SupervisedTask

BUILT_IN: dict[str, type[Task]] = {
    "policy": PolicyTask,
    "diffusion": DiffusionTask,
    "supervised": SupervisedTask,
    "causal_lm": CausalTask,
}


def find_task(section: Mapping[str, Any]) -> tuple[type[Task], TaskSettings]:
    """The class that a job's `task` section names, and the section as that class validates it."""
    use = section.get("use")
    if not isinstance(use, str):
        raise JobError(f"task.use: this key is required. Set it to one of: {format_list(BUILT_IN)}.")
    if use not in BUILT_IN and ":" not in use:
        raise JobError(f"task.use: there is no task called {use}. {suggest_nearest(use, BUILT_IN)}")
    task = BUILT_IN.get(use) or import_object(use, "task.use")
    if not (isinstance(task, type) and issubclass(task, Task)):
        raise JobError(f"task.use: {use} is not a task. Make it a subclass of raytrain_app.Task.")
    if missing := sorted(task.__abstractmethods__):
        raise JobError(f"task.use: {use} must define {' and '.join(missing)}.")
    return task, validate(task.Settings, section, "task.")
