"""Reads a job file or a dict, applies its overrides, and validates the result as a `Job`."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO, TypeVar

from pydantic import BaseModel, ValidationError

from raytrain_app.config import yamltext
from raytrain_app.config.coercion import coerce
from raytrain_app.config.messages import format_validation_error
from raytrain_app.config.schema import Job, replace_keys
from raytrain_app.errors import JobError
from raytrain_app.redaction import remember_secrets
from raytrain_app.utils.storage import Location

ModelT = TypeVar("ModelT", bound=BaseModel)
JobLike = str | os.PathLike[str] | Mapping[str, Any]


def read_job(job: JobLike, overrides: Mapping[str, Any] | None = None) -> Job:
    """Returns the validated job, or raises JobError. The keys under `task` are validated later, by `find_task`."""
    raw = apply_overrides(job, overrides or {})
    task = raw.get("task")
    if not isinstance(task, dict):
        return validate(Job, raw)
    # Only the task's class knows the types of its keys, so they stay as written until that class has been found.
    job_without_task = validate(Job, raw | {"task": {}})
    return replace_keys(job_without_task, {"task": task})


def apply_overrides(job: JobLike, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy of the job as it was written, with the overrides applied. It has not been validated."""
    raw = _plain_copy(job) if isinstance(job, Mapping) else read_yaml(os.fspath(job), kind="job")
    if not isinstance(raw, dict):
        raise JobError(f"{job} is not a job. It needs at least task.use and data.sources.")
    if "space" in raw and "job" in raw:
        raise JobError(f"{job} is a sweep, not a job. Run it with `raytrain sweep`.")

    # Both keys give the run's length, so an override of either one clears the other.
    if overrides.get("train.steps") is not None:
        _set_dotted_key(raw, "train.epochs", value=None)
    if overrides.get("train.epochs") is not None:
        _set_dotted_key(raw, "train.steps", value=None)
    # An override of the number of workers replaces the number that the file gives for `auto`.
    if overrides.get("scaling.workers", "auto") != "auto" and isinstance(raw.get("scaling"), dict):
        raw["scaling"].pop("cpu_workers", None)
    for key, value in overrides.items():
        _set_dotted_key(raw, key, _plain_copy(value))
    remember_secrets(raw)
    return raw


def dump_job(job: Job) -> str:
    """Returns the job as YAML that `read_job` reads back to the same job."""
    return yamltext.dump(job.model_dump(mode="json"))


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    """Parses the command line's KEY=VALUE arguments. Each value is YAML."""
    overrides: dict[str, Any] = {}
    for argument in arguments:
        key, equals_sign, text = argument.partition("=")
        if not key or not equals_sign or "://" in key:
            raise JobError(f"{argument!r} is not an override. Write KEY=VALUE, as in optim.lr=3e-4.")
        # Overrides are applied in order, so a repeated key must move to the position of its last mention.
        overrides.pop(key, None)
        overrides[key] = yamltext.parse(text, origin=f"The override {key}")
    return overrides


def validate(model: type[ModelT], raw: Mapping[str, Any], prefix: str = "") -> ModelT:
    """Builds `model`, or raises one JobError with a line for each wrong key. `prefix` is shown before each key."""
    try:
        return model.model_validate(coerce(raw, model))
    except ValidationError as error:
        raise JobError(format_validation_error(model, error, prefix)) from None


def read_yaml(path: str, kind: str) -> Any:
    """Parses the file at a path or a URI. `kind` is "job" or "sweep", for the error message."""
    try:
        with _open(path) as file:
            # The one extra byte lets `parse` see that a file is too large, without all of it being read.
            text = file.read(yamltext.MAX_BYTES + 1)
    except OSError as error:
        raise JobError(f"Cannot read the {kind} file {path}: {error.strerror or error}. Check the path.") from None
    return yamltext.parse(text, origin=path)


def _open(path: str) -> BinaryIO:
    if "://" in path or "\0" in path:
        return Location.of(path).open()
    return open(path, "rb")


def _plain_copy(value: Any) -> Any:
    """Returns a deep copy in which mappings are dicts, tuples are lists and paths are strings."""
    if isinstance(value, Mapping):
        return {key: _plain_copy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain_copy(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value


def _set_dotted_key(raw: dict[str, Any], key: str, value: Any) -> None:
    """Sets a key such as `data.sources.0.weight`, and creates the dicts and lists above it that are missing."""
    parts = key.split(".")
    last_depth = len(parts) - 1
    container: Any = raw
    for depth in range(last_depth):
        index = _ensure_index(container, parts, depth)
        if container[index] is None:
            is_new_list = parts[depth + 1] == "0"
            container[index] = [] if is_new_list else {}
        container = container[index]
    index = _ensure_index(container, parts, last_depth)
    container[index] = value


def _ensure_index(container: Any, parts: list[str], depth: int) -> str | int:
    """Returns the dict key or list position that `parts[depth]` names. A missing item is first added as None."""
    part = parts[depth]
    if isinstance(container, dict):
        container.setdefault(part, None)
        return part

    key = ".".join(parts)
    parent_key = ".".join(parts[:depth])
    if not isinstance(container, list):
        raise JobError(f"{key}: {parent_key} is a single value and has no keys. Set {parent_key} itself.")
    length = len(container)
    if not part.isdecimal() or int(part) > length:
        raise JobError(f"{key}: {parent_key} is a list of {length}. Give a position from 0 to {length}.")
    position = int(part)
    if position == length:
        container.append(None)
    return position
