"""Python objects that were passed to `raytrain_app.train`, such as a model class or a dataset.

A job must be plain data, because it is written to disk. Each object is therefore replaced by a name such as
`live:MyNet`, and `REGISTRY` maps the names to the objects while the job runs.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from raytrain_app.errors import JobError

PREFIX = "live:"
REGISTRY: dict[str, Any] = {}


def is_live(value: Any) -> bool:
    """Returns whether the value is the name of a Python object."""
    return isinstance(value, str) and value.startswith(PREFIX)


def get_object(name: str, key: str) -> Any:
    """Returns the registered object. `key` is the job key that names it, for the error message."""
    if name not in REGISTRY:
        raise JobError(
            f"{key} was the Python object {name.removeprefix(PREFIX)}, which is never stored. "
            "Pass it to raytrain_app.train again, or open the run with raytrain_app.load(path, model=...)."
        )
    return REGISTRY[name]


@contextmanager
def registered(objects: Mapping[str, Any]) -> Iterator[None]:
    """Keeps the objects in the registry until the block ends."""
    REGISTRY.update(objects)
    try:
        yield
    finally:
        for name in objects:
            REGISTRY.pop(name, None)


def replace_objects(value: Any, objects: dict[str, Any], key: str = "") -> Any:
    """Returns a copy of a job, or of its overrides, with a name in place of each Python object.

    Each object is added to `objects` under its name. `key` is the dotted key of `value` within the job.
    """
    if value is None or isinstance(value, str | int | float | os.PathLike):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if key.startswith("data.") and key.endswith(".path"):
        # This is a dataset. It stays one object, even if it is a plain list or dict.
        return _add_object(value, objects)
    if isinstance(value, Mapping):
        return {name: replace_objects(item, objects, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_as_source(item) for item in value] if key == "data.sources" else value
        return [replace_objects(item, objects, f"{key}.{position}") for position, item in enumerate(items)]
    return _add_object(value, objects)


def _as_source(item: Any) -> Mapping[str, Any]:
    """A bare dataset or path in `data.sources` is short for a source that has only a `path`."""
    return item if isinstance(item, Mapping) else {"path": item}


def _add_object(value: Any, objects: dict[str, Any]) -> str:
    """Adds the object under a name that is not in use yet, and returns that name."""
    base_name = PREFIX + getattr(value, "__name__", type(value).__name__)
    name = base_name
    while name in objects:
        name = f"{base_name}-{len(objects)}"
    objects[name] = value
    return name


def restore_objects(value: Any, key: str) -> Any:
    """Returns a copy of `value` with the registered object in place of each name. It undoes `replace_objects`."""
    if isinstance(value, Mapping):
        return {name: restore_objects(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list):
        return [restore_objects(item, key) for item in value]
    if is_live(value):
        return get_object(value, key)
    return value


def names_in(value: Any) -> list[str]:
    """Returns the names of all the Python objects that occur anywhere inside `value`."""
    if is_live(value):
        return [value]
    if isinstance(value, dict):
        return names_in(list(value.values()))
    names = []
    if isinstance(value, list):
        for item in value:
            names.extend(names_in(item))
    return names
