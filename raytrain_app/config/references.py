"""Imports the user's own code, which a job names with references of the form `package.module:name`."""

import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from raytrain_app.config import live
from raytrain_app.errors import JobError, suggest_nearest


def search_path() -> list[str]:
    """Returns the folders that references resolve from, besides installed packages. The current folder is first."""
    python_path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return [os.path.abspath(folder) for folder in [os.curdir, *python_path] if folder]


def extend_sys_path(folders: list[str]) -> None:
    """Puts the folders at the front of `sys.path`, unless they are already on it."""
    new_folders = [folder for folder in folders if folder not in sys.path]
    sys.path[:0] = new_folders


def is_reference(text: str) -> bool:
    """Returns whether the text has the form of a reference, or is the name of a live object."""
    return live.is_live(text) or re.fullmatch(r"[\w.]+:[\w.]+", text) is not None


def import_object(reference: str, key: str) -> Any:
    """Returns the object that a reference names. `key` is the job key that holds it, for error messages."""
    if live.is_live(reference):
        return live.get_object(reference, key)
    module_name, _, object_name = reference.partition(":")
    is_module_name = all(part.isidentifier() for part in module_name.split("."))
    if not is_module_name or not object_name:
        raise JobError(f"{key}: {reference!r} is not a reference. Write it as package.module:name.")

    module = _import_module(module_name, key)
    target: Any = module
    try:
        for attribute in object_name.split("."):
            target = getattr(target, attribute)
    except AttributeError:
        public_names = [name for name in dir(module) if not name.startswith("_")]
        suggestion = suggest_nearest(object_name, public_names)
        raise JobError(f"{key}: {module_name} has no {object_name}. {suggestion}") from None
    return target


def _import_module(module_name: str, key: str) -> ModuleType:
    extend_sys_path(search_path())
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise JobError(
            f"{key}: cannot import {module_name}: {error}. "
            "Install it, run from the folder that holds it, or add that folder to PYTHONPATH."
        ) from error
    except SystemExit:
        raise JobError(
            f"{key}: importing {module_name} tried to exit, as a script does. "
            'Put its script part under `if __name__ == "__main__":`.'
        ) from None
    except Exception as error:
        raise JobError(f"{key}: importing {module_name} raised {type(error).__name__}: {error}. Fix it.") from error


def factory_arguments(
    factory: Callable[..., Any], model_args: Mapping[str, Any], offered: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the keyword arguments for a model's class or factory function, or raises JobError if they do not fit.

    They are the user's `model_args`, plus those of the task's `offered` arguments that the factory requires.
    """
    model_args = live.restore_objects(model_args, "task.model_args")
    if not callable(factory):
        raise JobError("task.model is not callable. Name a class or a function that returns an nn.Module.")
    try:
        signature = inspect.signature(factory)
    except ValueError:
        # A built-in callable may have no signature, so there is nothing to check the arguments against.
        return dict(model_args)

    parameters = signature.parameters
    required_names = {name for name, parameter in parameters.items() if parameter.default is parameter.empty}
    arguments = {name: value for name, value in offered.items() if name in required_names}
    arguments.update(model_args)

    takes_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    unknown_names = arguments.keys() - parameters.keys()
    if unknown_names and not takes_any_keyword:
        unknown_name = min(unknown_names)
        suggestion = suggest_nearest(unknown_name, [name for name in parameters if name not in offered])
        raise JobError(f"task.model_args.{unknown_name}: the model takes no such argument. {suggestion}")
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise JobError(f"task.model_args does not fit the model: {error}. Add or correct it there.") from None
    return arguments
