"""The contract between a user's callbacks and the engine. docs/callbacks.md describes it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from raytrain_app.config.references import import_object
from raytrain_app.errors import JobError

if TYPE_CHECKING:
    from torch import nn

HOOKS = ("on_train_start", "on_step_end", "on_validation_end", "on_train_end")


@dataclass(frozen=True)
class RunView:
    """What a hook is handed. Of its values, only `rank` differs between the workers."""

    # This is the number of steps taken so far, and `updates` counts those of them that were applied.
    step: int
    updates: int
    rank: int
    world_size: int
    model: "nn.Module"
    # These are the figures of the last step, and those of its validation once that has run.
    metrics: Mapping[str, float]
    # This is the path or the URI of the run's folder.
    folder: str | None
    # This adds numbers to the step's row of metrics.
    log: Callable[[Mapping[str, Any]], None]
    # This finishes the run at this step, on all ranks.
    stop: Callable[[], None]


class Callback:
    """A user's code that runs between steps, on every worker. A subclass overrides the hooks that it needs.

    A hook may run the model, but must not change it, and must not call `torch.distributed`.
    """

    # These are the `val/NAME` keys that `on_validation_end` logs. `checkpoint.monitor` or a sweep may name one.
    validation_metrics: Sequence[str] = ()

    def on_train_start(self, run: RunView) -> None:
        """Is called before the first step, and again after a resume or a rollback, once the state is loaded."""

    def on_step_end(self, run: RunView) -> None:
        """Is called once for each step, when the guard has applied or skipped it. It is never called for a retry."""

    def on_validation_end(self, run: RunView) -> None:
        """Is called after each validation, with the weights that were scored, in evaluation mode."""

    def on_train_end(self, run: RunView) -> None:
        """Is called when the run finishes, before its last checkpoint and `final/` are written."""

    def state_dict(self) -> dict[str, Any]:
        """Returns what must survive a resume or a lost worker. Rank 0's state becomes that of all ranks."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes over what `state_dict` has returned."""


def find_callbacks(references: Sequence[str]) -> list[Callback | type[Callback]]:
    """Returns the classes and the instances that a job's `callbacks` name, or raises JobError."""
    callbacks = []
    for position, reference in enumerate(references):
        key = f"callbacks.{position}"
        callback = import_object(reference, key)
        if not issubclass(class_of(callback), Callback):
            advice = "List it under ray_callbacks." if is_ray_callback(callback) else "Derive it from that class."
            raise JobError(f"{key}: {reference} is not a raytrain_app.Callback. {advice}")
        require_no_arguments(callback, key)
        if overrides(callback, "state_dict") != overrides(callback, "load_state_dict"):
            raise JobError(f"{key}: {reference} needs both state_dict and load_state_dict, or neither. Add the other.")
        callbacks.append(callback)
    return callbacks


def class_of(callback: Any) -> type:
    return callback if inspect.isclass(callback) else type(callback)


def instance_of(callback: Any) -> Any:
    return callback() if inspect.isclass(callback) else callback


def overrides(callback: Callback | type[Callback], method: str) -> bool:
    function = getattr(callback, method)
    return getattr(function, "__func__", function) is not getattr(Callback, method)


def is_ray_callback(callback: Any) -> bool:
    """Goes by the names of its base classes, because only the runtime may import Ray."""
    bases = class_of(callback).__mro__
    return any(base.__name__ == "UserCallback" and base.__module__.startswith("ray.") for base in bases)


def require_no_arguments(callback: Any, key: str) -> None:
    """Raises JobError for a class that cannot be built without arguments."""
    if not inspect.isclass(callback):
        return
    try:
        inspect.signature(callback).bind()
    except TypeError as error:
        raise JobError(
            f"{key}: {callback.__name__} is built without arguments, and is {error}. "
            "Give its arguments defaults, or name an instance, as package.module:instance."
        ) from None
