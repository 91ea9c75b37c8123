"""Finds the entries of `task.model_args` that never reach the model."""

import dis
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from raytrain_app.config.references import import_object, is_reference
from raytrain_app.errors import JobError, format_list

# A function that uses one of these names can read its arguments without naming them.
_READS_ITS_FRAME = {"locals", "vars", "eval", "exec", "currentframe", "_getframe", "save_hyperparameters"}


def model_args_warnings(task: Mapping[str, Any]) -> Iterator[str]:
    reference = task["model"]
    if not task["model_args"] or not reference or not is_reference(reference):
        return
    try:
        factory = import_object(reference, "task.model")
    except JobError:
        # The task has accepted this value, so it gives `task.model` a meaning of its own.
        return

    if isinstance(factory, nn.Module):
        yield (
            f"task.model_args has no effect, because {reference} is a module that is already built. "
            "Name its class or a function that builds it in task.model."
        )
        return
    discarded_keys = [f"task.model_args.{name}" for name in discarded_arguments(factory, task["model_args"])]
    if discarded_keys:
        verb = "has" if len(discarded_keys) == 1 else "have"
        yield (
            f"{format_list(discarded_keys)} {verb} no effect, because {reference} has no such parameter "
            "and never reads its ** arguments. Check the spelling."
        )


def discarded_arguments(factory: Any, arguments: Mapping[str, Any]) -> list[str]:
    """Returns the names that end up in a `**kwargs` which the factory's own code never mentions."""
    function = factory
    if inspect.isclass(factory):
        is_plain_class = factory.__new__ is object.__new__ and type(factory).__call__ is type.__call__
        if not is_plain_class:
            return []
        function = factory.__init__
    if not inspect.isfunction(function) or _READS_ITS_FRAME.intersection(function.__code__.co_names):
        return []

    # A decorator's wrapper passes its `**kwargs` on, so a decorated factory is never warned about.
    parameters = inspect.getargs(function.__code__)
    if parameters.varkw is None:
        return []
    for instruction in dis.get_instructions(function):
        # From Python 3.13 on, one instruction may load two variables.
        names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        if parameters.varkw in names:
            return []
    return [name for name in arguments if name not in parameters.args]
