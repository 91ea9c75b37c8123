"""Finds a base's source that is no longer where the job says, as `finetune.moved` and `load(moved=...)` direct."""

import os
from collections.abc import Mapping
from typing import Any

from raytrain_app.errors import JobError, format_list
from raytrain_app.model_state.base.record import BaseRecord, Source


def with_moves(value: Any, moved: Mapping[str, str]) -> Any:
    """Returns a copy of a task's keys, with the new name for each that is an old one or a path below an old one."""
    if isinstance(value, Mapping):
        return {key: item if key == "use" else with_moves(item, moved) for key, item in value.items()}
    if isinstance(value, list):
        return [with_moves(item, moved) for item in value]
    if not isinstance(value, str):
        return value
    # The longest name that fits is the most specific.
    for old in sorted(moved, key=len, reverse=True):
        folder = old.rstrip("/")
        if value == folder or value.startswith(f"{folder}/"):
            return moved[old].rstrip("/") + value.removeprefix(folder)
    return value


def locate_sources(task: Mapping[str, Any], record: BaseRecord, moved: Mapping[str, str]) -> dict[str, Any]:
    """Returns the keys of an export's task, with its sources where they are now.

    A relative path was meant from the folder in which the run was started, so its full path is tried first.
    """
    places = dict(moved)
    for source in record.sources:
        place = with_moves(source.given, moved)
        if place == source.given and source.is_local:
            full_path = with_moves(source.name, moved)
            place = full_path if full_path != source.name or os.path.exists(full_path) else place
        places[source.given] = place
    located = with_moves(task, places)
    require_named_sources(located, record)
    return located


def require_named_sources(task: Mapping[str, Any], record: BaseRecord) -> None:
    """Raises JobError if the task names a local source that has gone. A library would look for it on the Hub."""
    named = [source for source in gone_sources(record) if names_source(task, source.given)]
    if named:
        raise JobError(describe_gone(named))


def names_source(task: Mapping[str, Any], name: str) -> bool:
    return with_moves(task, {name: f"{name}-elsewhere"}) != task


def gone_sources(record: BaseRecord) -> list[Source]:
    return [source for source in record.sources if source.is_local and not os.path.exists(source.given)]


def describe_gone(sources: list[Source]) -> str:
    first = sources[0]
    if os.path.exists(first.name):
        return (
            f"This run's base is {first.name}, and the job's relative path {first.given} does not lead there from this "
            f"folder. Go to where the run began, or add finetune.moved='{{\"{first.given}\": {first.name}}}'."
        )
    names = format_list(dict.fromkeys(source.name for source in sources))
    return f"This run's base, {names}, is not there, and the run holds only what it trained. {advice(first)}"


def advice(source: Source) -> str:
    return (
        f"Put the base back, or say where it is now: finetune.moved='{{\"{source.given}\": NEW}}' for train and eval, "
        "--moved OLD NEW for export, or moved={OLD: NEW} for load. A path in a factory's code must be changed there."
    )
