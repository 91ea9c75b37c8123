"""Python objects in a job. The job holds only their names, and the objects live in memory while it runs."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from raytrain_app.errors import JobError

PREFIX = "live:"
REGISTRY: dict[str, Any] = {}


def is_live(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(PREFIX)


def fetch(name: str, key: str) -> Any:
    if name not in REGISTRY:
        raise JobError(
            f"{key} was the Python object {name.removeprefix(PREFIX)}, which is never stored. "
            "Pass it to raytrain_app.train again, or open the run with raytrain_app.load(path, model=...)."
        )
    return REGISTRY[name]


@contextmanager
def registered(objects: Mapping[str, Any]) -> Iterator[None]:
    REGISTRY.update(objects)
    try:
        yield
    finally:
        for name in objects:
            REGISTRY.pop(name, None)


def replace_objects(value: Any, found: dict[str, Any], key: str = "") -> Any:
    """A copy of a job, or of its overrides, with names in place of objects. `found` gets the objects."""
    if value is None or isinstance(value, str | int | float | os.PathLike):
        return value
    if isinstance(value, np.generic):
        return value.item()
    is_dataset = key.startswith("data.") and key.endswith(".path")  # which may be a plain list
    if isinstance(value, Mapping) and not is_dataset:
        return {name: replace_objects(item, found, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if isinstance(value, list | tuple) and not is_dataset:
        sources = key == "data.sources"
        items = ({"path": item} if sources and not isinstance(item, Mapping) else item for item in value)
        return [replace_objects(item, found, f"{key}.{position}") for position, item in enumerate(items)]
    name = base = PREFIX + getattr(value, "__name__", type(value).__name__)
    while name in found:
        name = f"{base}-{len(found)}"
    found[name] = value
    return name


def restore_objects(value: Any, key: str) -> Any:
    """The other way round from `replace_objects`."""
    if isinstance(value, Mapping):
        return {name: restore_objects(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list):
        return [restore_objects(item, key) for item in value]
    return fetch(value, key) if is_live(value) else value


def names_in(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        return [name for item in (value.values() if isinstance(value, dict) else value) for name in names_in(item)]
    return [value] if is_live(value) else []
