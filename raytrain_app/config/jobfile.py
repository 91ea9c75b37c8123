"""From a job file and its overrides to a validated `Job`."""

import os
import types
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError

from raytrain_app.config import yamltext
from raytrain_app.config.schema import Job
from raytrain_app.config.yamltext import Unquoted
from raytrain_app.errors import JobError, suggest_nearest
from raytrain_app.utils.storage import Location

Model = TypeVar("Model", bound=BaseModel)
JobLike = str | os.PathLike[str] | Mapping[str, Any]
# For these, `no` and `off` mean null. For other numbers they mean 0, since null there is a default or no limit.
_NULL_IS_OFF = {
    "clip", "clip_norm", "ema_decay", "every", "every_minutes", "max_drop_rate", "max_length", "micro_batch_size",
    "spike_factor", "warn_drop_rate",
}  # fmt: skip


def read_job(job: JobLike, overrides: Mapping[str, Any] | None = None) -> Job:
    raw = apply_overrides(job, overrides or {})
    # The task's class knows the types of its keys, so they stay as written until it has been found.
    task = raw.get("task")
    if isinstance(task, dict):
        return validate(Job, raw | {"task": {}}).model_copy(update={"task": task})
    return validate(Job, raw)


def apply_overrides(job: JobLike, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the job as it was written, with the overrides, and not yet validated."""
    raw = _copy(job) if isinstance(job, Mapping) else read_yaml(os.fspath(job), "job")
    if not isinstance(raw, dict):
        raise JobError(f"{job} is not a job. It needs at least task.use and data.sources.")
    if "space" in raw and "job" in raw:
        raise JobError(f"{job} is a sweep, not a job. Run it with `raytrain sweep`.")
    for key, other in (("train.steps", "train.epochs"), ("train.epochs", "train.steps")):
        if overrides.get(key) is not None:
            _assign(raw, other, None)  # either gives the run's length, so one replaces the other
    for key, value in overrides.items():
        _assign(raw, key, _copy(value))
    return raw


def dump_job(job: Job) -> str:
    return yamltext.dump(job.model_dump(mode="json"))


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    overrides: dict[str, Any] = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not (key and equals):
            raise JobError(f"{argument!r} is not an override. Write KEY=VALUE, as in optim.lr=3e-4.")
        overrides.pop(key, None)  # the last mention decides the order too
        overrides[key] = yamltext.parse(text, f"The override {key}")
    return overrides


def validate(model: type[Model], raw: Mapping[str, Any], prefix: str = "") -> Model:
    """Builds `model`, or raises one JobError with a line for each wrong key."""
    try:
        return model.model_validate(_typed(raw, model))
    except ValidationError as error:
        problems: dict[str, list[str]] = {}
        for each in error.errors():
            key, text = _explain(model, each)
            problems.setdefault(prefix + key, []).append(text)
        lines = [f"{key.rstrip('.')}: {' Or: '.join(dict.fromkeys(texts))}" for key, texts in problems.items()]
        raise JobError("\n".join(lines[:8] + ([f"... and {len(lines) - 8} more."] if lines[8:] else []))) from None


def read_yaml(path: str, what: str) -> Any:
    try:
        with Location.of(path).open() if "://" in path else open(path, "rb") as file:
            return yamltext.parse(file.read(yamltext.MAX_BYTES + 1), path)
    except OSError as error:
        raise JobError(f"Cannot read the {what} file {path}: {error.strerror or error}. Check the path.") from None


def _copy(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _copy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_copy(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _assign(raw: dict[str, Any], key: str, value: Any) -> None:
    parts = key.split(".")
    node: Any = raw
    for depth, part in enumerate(parts):
        above = ".".join(parts[:depth])
        slot: str | int = part
        if isinstance(node, list):
            if not part.isdecimal() or int(part) > len(node):
                raise JobError(f"{key}: {above} is a list of {len(node)}. Give a position from 0 to {len(node)}.")
            slot = int(part)
            node.extend([None] * (slot == len(node)))
        elif isinstance(node, dict):
            node.setdefault(part, None)
        else:
            raise JobError(f"{key}: {above} is a single value and has no keys. Set {above} itself.")
        if depth == len(parts) - 1:
            node[slot] = value
        elif node[slot] is None:
            node[slot] = [] if parts[depth + 1] == "0" else {}
        node = node[slot]


def _options(annotation: Any) -> list[Any]:
    """The alternatives of a type, without their constraints."""
    if get_origin(annotation) is Annotated:
        return _options(get_args(annotation)[0])
    if get_origin(annotation) in (Union, types.UnionType):
        return [option for member in get_args(annotation) for option in _options(member)]
    return [annotation]


def _section(annotation: Any) -> type[BaseModel] | None:
    return next((o for o in _options(annotation) if isinstance(o, type) and issubclass(o, BaseModel)), None)


def _member(annotation: Any, key: str | int) -> Any:
    """The type wanted under `key` of a value of this type."""
    if section := _section(annotation):
        return section.model_fields[key].annotation if isinstance(key, str) and key in section.model_fields else Any
    for option in _options(annotation):
        if get_origin(option) in ((list, tuple) if isinstance(key, int) else (dict,)):
            return get_args(option)[0 if isinstance(key, int) else 1]
    return Any


def _typed(value: Any, annotation: Any, key: str = "") -> Any:
    """Gives each unquoted scalar the type that the schema wants for it."""
    options = _options(annotation)
    if isinstance(value, Mapping):
        return {name: _typed(item, _member(annotation, name), name) for name, item in value.items()}
    if isinstance(value, list):
        return [_typed(item, _member(annotation, 0)) for item in value]
    if value is None:
        return {} if _section(annotation) and type(None) not in options else None  # a heading with nothing under it
    if len(options) == 1 and get_origin(options[0]) is list and isinstance(value, str) and _typed_as_text(options[0]):
        return [str(value)]
    text, numeric = str(value), bool({int, float} & {*options}) and bool not in options
    if isinstance(value, Unquoted):
        if str in options or all(get_origin(option) is Literal for option in options):
            return text
        if text == "None" and type(None) in options:
            return None
        value = False if numeric and text == "none" else value.value()
    if numeric and value is False:
        return None if key in _NULL_IS_OFF and type(None) in options else 0
    return text if numeric and value is True else value  # `steps: yes` is no number


def _typed_as_text(annotation: Any) -> bool:
    return str in _options(_member(annotation, 0))


def _explain(model: type[BaseModel], error: Any) -> tuple[str, str]:
    annotation: Any = model
    path: list[str] = []
    for part in error["loc"]:
        section = _section(annotation)
        if section and part not in section.model_fields:
            return ".".join([*path, str(part)]), f"unknown key. {_nearest(model, section, str(part))}"
        if not section and isinstance(part, str) and len(_options(annotation)) > 1:
            break  # pydantic's label for one alternative of a union
        path.append(str(part))
        annotation = _member(annotation, part)
    key, message, given = ".".join(path), error["msg"], error["input"]
    if error["type"] == "missing":
        return key, "this key is required. Add it."
    if error["type"] == "value_error":
        return key, message.removeprefix("Value error, ") + "."
    if error["type"] in ("model_type", "dict_type"):
        keys = list(section.model_fields) if (section := _section(annotation)) else ["use"]
        message = f"should be a mapping, such as {{{'path' if 'path' in keys else keys[0]}: ...}}"
    message = message.removeprefix("Input ").partition(", unable to")[0].partition(" after validation")[0]
    return key, f"{message[0].lower()}{message[1:]}, not {repr(given)[:60]}."


def _nearest(root: type[BaseModel], section: type[BaseModel], key: str) -> str:
    """Also finds a key that is spelt right but sits under the wrong heading."""
    for heading, field in root.model_fields.items():
        other = _section(field.annotation)
        if other and (key in other.model_fields or key.partition(".")[0] == heading):
            return f"Did you mean {key.rpartition('.')[2]}, under {heading}?"
    return suggest_nearest(key, section.model_fields)
