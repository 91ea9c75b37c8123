"""`package.module:name` references to the user's own code."""

import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

from raytrain_app.config import live
from raytrain_app.errors import JobError, suggest_nearest


def search_path() -> list[str]:
    """The folders that references resolve from, besides the installed packages."""
    folders = [os.curdir, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return [os.path.abspath(folder) for folder in folders if folder]


def extend_path(folders: list[str]) -> None:
    sys.path[:0] = [folder for folder in folders if folder not in sys.path]


def is_reference(text: str) -> bool:
    return live.is_live(text) or bool(re.fullmatch(r"[\w.]+:[\w.]+", text))


def import_object(reference: str, key: str) -> Any:
    """The object that the job's `key` names."""
    if live.is_live(reference):
        return live.fetch(reference, key)
    module_name, colon, name = reference.partition(":")
    if not (colon and name and all(part.isidentifier() for part in module_name.split("."))):
        raise JobError(f"{key}: {reference!r} is not a reference. Write it as package.module:name.")
    extend_path(search_path())
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise JobError(
            f"{key}: cannot import {module_name}: {error}. "
            "Install it, run from the folder that holds it, or add that folder to PYTHONPATH."
        ) from error
    except Exception as error:
        raise JobError(f"{key}: importing {module_name} raised {type(error).__name__}: {error}. Fix it.") from error
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        public = [each for each in dir(module) if not each.startswith("_")]
        raise JobError(f"{key}: {module_name} has no {name}. {suggest_nearest(name, public)}") from None


def factory_arguments(
    factory: Callable[..., Any], given: Mapping[str, Any], offered: Mapping[str, Any]
) -> dict[str, Any]:
    """`task.model_args`, plus those of the `offered` arguments that the factory requires."""
    given = live.restore_objects(given, "task.model_args")
    if not callable(factory):
        raise JobError("task.model is not callable. Name a class or a function that returns an nn.Module.")
    try:
        signature = inspect.signature(factory)
    except ValueError:
        return dict(given)
    required = {name for name, each in signature.parameters.items() if each.default is each.empty}
    arguments = {name: value for name, value in offered.items() if name in required} | dict(given)
    if not any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values()):
        for name in sorted(arguments.keys() - signature.parameters.keys()):
            choices = [each for each in signature.parameters if each not in offered]
            raise JobError(
                f"task.model_args.{name}: the model takes no such argument. {suggest_nearest(name, choices)}"
            )
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise JobError(f"task.model_args does not fit the model: {error}. Add or correct it there.") from None
    return arguments
