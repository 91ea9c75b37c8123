"""Describes Python objects as JSON, without annotations, module names or the names of internal classes."""

import dataclasses
import inspect
import types
import typing
from collections.abc import Mapping

import numpy as np
import torch
from pydantic import BaseModel

_METHODS = (types.FunctionType, types.MethodType)
_VARIADIC = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


def describe_signature(function):
    parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind not in _VARIADIC]
    keywords = [each.name for each in named if each.kind != each.POSITIONAL_ONLY]
    return {
        "by position": [each.name for each in named if each.kind != each.KEYWORD_ONLY],
        "at least": keywords + [_VARIADIC[each.kind] for each in parameters if each.kind in _VARIADIC],
        "required ones": [each.name for each in named if each.default is each.empty],
        "defaults": {each.name: repr(each.default) for each in named if each.default is not each.empty},
    }


def describe_class(cls):
    if issubclass(cls, BaseException):
        bases = [base.__name__ for base in cls.__mro__ if base.__module__ == "builtins"]
        return {"bases": {"at least": bases}, "status": cls.status}
    if issubclass(cls, BaseModel):
        return describe_schema(cls)
    described = {"call": describe_signature(cls)}
    if issubclass(cls, torch.nn.Module):  # The engine calls only these two.
        names = [name for name in ("forward", "encode") if hasattr(cls, name)]
    else:
        names = _own_names(cls)
    described |= _members(cls, names)
    described["abstract"] = {"required ones": sorted(getattr(cls, "__abstractmethods__", ()))}
    if dataclasses.is_dataclass(cls):
        described["fields"] = {field.name: _default_of(field) for field in dataclasses.fields(cls)}
    return described


def describe_instance(value):
    """Its public attributes and methods. Users are handed it, so how it is built is no part of the interface."""
    cls = type(value)
    attributes = [name for name in vars(value) if not name.startswith("_")]
    return _members(cls, _own_names(cls), attributes)


def _own_names(cls):
    """The public names that this package defines, and those of a mapping."""
    owners = [base for base in cls.__mro__ if base.__module__.startswith("raytrain_app") or base is Mapping]
    return sorted({name for base in owners for name in vars(base) if not name.startswith(("_", "model_config"))})


def _members(cls, names, attributes=()):
    members = {name: getattr(cls, name) for name in names}
    methods = {name: describe_signature(each) for name, each in members.items() if isinstance(each, _METHODS)}
    return {"methods": methods, "attributes": {"at least": sorted({*names, *attributes} - methods.keys())}}


def _default_of(field):
    if field.default_factory is not dataclasses.MISSING:
        return repr(field.default_factory())
    return "required" if field.default is dataclasses.MISSING else repr(field.default)


def describe_schema(model):
    """The keys of a pydantic model and of the models in it, each with its default and its named choices."""
    keys = {}
    for name, field in model.model_fields.items():
        facts = keys[name] = {}
        parts = list(_parts(field.annotation))
        if section := next((each for each in parts if inspect.isclass(each) and issubclass(each, BaseModel)), None):
            facts |= describe_schema(section)
        if choices := [each for each in parts if isinstance(each, str)]:
            facts["choices"] = {"at least": choices}
        default = field.get_default(call_default_factory=True)
        if not field.is_required() and not isinstance(default, BaseModel):
            facts["default"] = repr(default)
    return {"keys": keys, "required ones": [name for name, field in model.model_fields.items() if field.is_required()]}


def _parts(annotation):
    if not isinstance(annotation, types.GenericAlias):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _parts(argument)


def describe_value(value):
    """Arrays by their type and shape, and all else in full."""
    if isinstance(value, torch.Tensor | np.ndarray):
        kind = "tensor" if isinstance(value, torch.Tensor) else "array"
        return f"{kind} {str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    if dataclasses.is_dataclass(value):
        return describe_value({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    if isinstance(value, Mapping):
        return {str(key): describe_value(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [describe_value(each) for each in value]
    return value
