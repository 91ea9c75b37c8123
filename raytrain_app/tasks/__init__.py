"""The built-in tasks, and `find_task`, which turns a job's `task.use` into a class.

Each task is a subclass of `core.contract.Task`. Start with `supervised`, which is the shortest. The others are
the packages `diffusion`, `causal_lm`, `policy` and `lerobot`. They use these modules:

- `losses` finds the loss or metric that a job names, and makes it return one value per element.
- `supervised_scoring` holds the settings, loss and metrics of `supervised`. `classification` has cross-entropy and
  accuracy. `image_models` and `text_models` serve transformers' classifiers.
- `gaussian` holds the arithmetic of denoising diffusion.
- `checks` checks what a user's model returns, and what `predict` is given.
- `loss_checks` examines a user's loss or metric on a few real samples.
- `pictures` keeps the images that `predict` is given in the layout and range of training.

Jobs may name anything in this package, so released names stay importable. That is the only purpose of the modules
`objectives` and `questions`.
"""

from collections.abc import Mapping
from typing import Any

from raytrain_app.config.jobfile import validate
from raytrain_app.config.references import import_object
from raytrain_app.config.schema import TaskSettings
from raytrain_app.core.contract import Task
from raytrain_app.errors import JobError, format_list, suggest_nearest
from raytrain_app.tasks.causal_lm import CausalTask
from raytrain_app.tasks.diffusion import DiffusionTask
from raytrain_app.tasks.lerobot import LeRobotTask
from raytrain_app.tasks.policy.task import PolicyTask
from raytrain_app.tasks.supervised import SupervisedTask

BUILT_IN: dict[str, type[Task]] = {
    "policy": PolicyTask,
    "diffusion": DiffusionTask,
    "supervised": SupervisedTask,
    "causal_lm": CausalTask,
    "lerobot": LeRobotTask,
}


def find_task(section: Mapping[str, Any]) -> tuple[type[Task], TaskSettings]:
    """Returns the class that a job's `task` section names, and the section validated as that class's settings."""
    task_class = _find_task_class(section.get("use"))
    settings = validate(task_class.Settings, section, "task.")
    return task_class, settings


def _find_task_class(name: Any) -> type[Task]:
    """Returns the built-in task of this name, or imports a user's task from `package.module:Class`."""
    if not isinstance(name, str):
        raise JobError(f"task.use: this key is required. Set it to one of: {format_list(BUILT_IN)}.")
    if name not in BUILT_IN and ":" not in name:
        raise JobError(f"task.use: there is no task called {name}. {suggest_nearest(name, BUILT_IN)}")
    task_class = BUILT_IN[name] if name in BUILT_IN else import_object(name, "task.use")
    if not (isinstance(task_class, type) and issubclass(task_class, Task)):
        raise JobError(f"task.use: {name} is not a task. Make it a subclass of raytrain_app.Task.")
    missing_methods = sorted(task_class.__abstractmethods__)
    if missing_methods:
        raise JobError(f"task.use: {name} must define {' and '.join(missing_methods)}.")
    return task_class
