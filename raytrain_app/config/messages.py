"""Rewords pydantic's validation errors, so that each line names a dotted key and says how to correct it."""

from collections import defaultdict
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from raytrain_app.config.coercion import child_annotation, section_class, union_members
from raytrain_app.errors import suggest_nearest
from raytrain_app.redaction import redact

_MAX_LINES = 8
_MAX_VALUE_LENGTH = 60


class _Problem(NamedTuple):
    key: str
    message: str


def format_validation_error(model: type[BaseModel], error: ValidationError, key_prefix: str) -> str:
    """Returns a line for each wrong key."""
    # A key whose type is a union has one error for each member of the union.
    messages_by_key: dict[str, list[str]] = defaultdict(list)
    for details in error.errors():
        problem = _explain(model, details)
        messages = messages_by_key[key_prefix + problem.key]
        if problem.message not in messages:
            messages.append(problem.message)

    lines = []
    for key, messages in messages_by_key.items():
        # An error in the model as a whole has the prefix alone as its key, which ends in a dot.
        lines.append(f"{key.rstrip('.')}: {' Or: '.join(messages)}")
    if len(lines) > _MAX_LINES:
        lines = [*lines[:_MAX_LINES], f"... and {len(lines) - _MAX_LINES} more."]
    return "\n".join(lines)


def _explain(model: type[BaseModel], details: ErrorDetails) -> _Problem:
    """Follows the error's location through the schema to find its key."""
    annotation: Any = model
    path: list[str] = []
    for part in details["loc"]:
        section = section_class(annotation)
        if section is not None and part not in section.model_fields:
            suggestion = _suggest_key(model, section, str(part))
            return _Problem(key=".".join([*path, str(part)]), message=f"unknown key. {suggestion}")
        is_union = len(union_members(annotation)) > 1
        if section is None and is_union and isinstance(part, str):
            # This part is not a key. It is pydantic's label for one member of the union.
            break
        path.append(str(part))
        annotation = child_annotation(annotation, part)
    return _Problem(key=".".join(path), message=_reword(details, annotation))


def _reword(details: ErrorDetails, annotation: Any) -> str:
    """Returns pydantic's message as a sentence that can follow a key and a colon."""
    message = details["msg"]
    if details["type"] == "missing":
        return "this key is required. Add it."
    if details["type"] == "value_error":
        # One of the schema's validators wrote this message, so it needs no rewording.
        return message.removeprefix("Value error, ") + "."
    if details["type"] in ("model_type", "dict_type"):
        message = f"should be a mapping, such as {{{_example_key(annotation)}: ...}}"

    message = message.removeprefix("Input ")
    for start_of_detail in (", unable to", " after validation"):
        message, _, _ = message.partition(start_of_detail)
    wrong_value = redact(repr(details["input"]))[:_MAX_VALUE_LENGTH]
    return f"{message[0].lower()}{message[1:]}, not {wrong_value}."


def _example_key(annotation: Any) -> str:
    section = section_class(annotation)
    if section is None:
        # The job's `task` is a plain dict, and `use` is its one required key.
        return "use"
    if "path" in section.model_fields:
        return "path"
    return next(iter(section.model_fields))


def _suggest_key(root: type[BaseModel], section: type[BaseModel], key: str) -> str:
    """Suggests the right heading for a key that is misplaced, or else the nearest spelling in its own section."""
    first_part, _, _ = key.partition(".")
    _, _, last_part = key.rpartition(".")
    for heading, field in root.model_fields.items():
        other_section = section_class(field.annotation)
        if other_section is None:
            continue
        # The second test finds a dotted key, such as `optim.lr`, that was written in a file without nesting.
        if key in other_section.model_fields or first_part == heading:
            return f"Did you mean {last_part}, under {heading}?"
    return suggest_nearest(key, section.model_fields)
