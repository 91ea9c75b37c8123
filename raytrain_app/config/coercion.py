"""Gives each value of a parsed job the type that the schema's annotation wants for it, before pydantic sees it."""

from collections.abc import Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel

from raytrain_app.config.yamltext import PlainScalar

# For these keys, `no` and `off` mean null, which switches the feature off. For any other number they mean 0, because
# null there would select a default or remove a limit.
_KEYS_WHERE_NULL_IS_OFF = {
    "clip",
    "clip_norm",
    "ema_decay",
    "every",
    "every_minutes",
    "max_drop_rate",
    "max_length",
    "micro_batch_size",
    "spike_factor",
    "warn_drop_rate",
}


def coerce(value: Any, annotation: Any, key: str = "") -> Any:
    """Returns a copy of `value` with no `PlainScalar` left in it. `key` is the last part of the value's dotted key."""
    if isinstance(value, Mapping):
        return {name: coerce(item, child_annotation(annotation, name), name) for name, item in value.items()}
    if isinstance(value, list):
        item_annotation = child_annotation(annotation, key=0)
        return [coerce(item, item_annotation) for item in value]

    members = union_members(annotation)
    if value is None:
        # YAML reads a heading with nothing under it as null. The writer meant a section with all its defaults.
        is_empty_section = section_class(annotation) is not None and NoneType not in members
        return {} if is_empty_section else None
    if isinstance(value, str) and _is_list_of_text(members):
        # `state: joints` is short for `state: [joints]`.
        return [str(value)]
    return _coerce_scalar(value, members, key)


def _coerce_scalar(value: Any, members: list[Any], key: str) -> Any:
    """Converts a scalar for a key that accepts the types in `members`."""
    text = str(value)
    accepts_null = NoneType in members
    wants_number = (int in members or float in members) and bool not in members

    if isinstance(value, PlainScalar):
        wants_text = str in members or all(get_origin(member) is Literal for member in members)
        if wants_text:
            return text
        if text == "None" and accepts_null:
            return None
        # For a number, `none` is one more way to write `off`.
        value = False if wants_number and text == "none" else value.inferred_value()

    if wants_number and value is False:
        return None if accepts_null and key in _KEYS_WHERE_NULL_IS_OFF else 0
    if wants_number and value is True:
        # pydantic would accept True as 1. It refuses the text, so `steps: yes` is an error.
        return text
    return value


def _is_list_of_text(members: list[Any]) -> bool:
    if len(members) != 1 or get_origin(members[0]) is not list:
        return False
    item_annotation = child_annotation(members[0], key=0)
    return str in union_members(item_annotation)


def union_members(annotation: Any) -> list[Any]:
    """Returns the types that an annotation accepts, without their constraints. Only a union has more than one."""
    origin = get_origin(annotation)
    if origin is Annotated:
        bare_type, *_constraints = get_args(annotation)
        return union_members(bare_type)
    if origin not in (Union, UnionType):
        return [annotation]
    members = []
    for argument in get_args(annotation):
        members.extend(union_members(argument))
    return members


def section_class(annotation: Any) -> type[BaseModel] | None:
    """Returns the pydantic model that the annotation accepts, or None if it accepts none."""
    for member in union_members(annotation):
        if isinstance(member, type) and issubclass(member, BaseModel):
            return member
    return None


def child_annotation(annotation: Any, key: str | int) -> Any:
    """Returns the annotation of a section's field, a dict's value or a list's item. It is `Any` if there is none."""
    section = section_class(annotation)
    if section is not None:
        if isinstance(key, str) and key in section.model_fields:
            return section.model_fields[key].annotation
        return Any

    is_index = isinstance(key, int)
    for member in union_members(annotation):
        origin = get_origin(member)
        if is_index and origin in (list, tuple):
            item_annotation, *_ = get_args(member)
            return item_annotation
        if not is_index and origin is dict:
            _, value_annotation = get_args(member)
            return value_annotation
    return Any
