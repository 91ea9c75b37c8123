"""Compares a job with what a run or a sweep stored about it, which an earlier release may have written.

The schema grows from release to release. A key that the stored values lack did not exist when they were written, so
the stored run behaved as that key's default does. A new key must therefore default to the earlier behaviour.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, ValidationError

from raytrain_app.errors import format_differences


@dataclass(frozen=True)
class Fingerprint:
    """Values that must stay the same when a run or a sweep continues."""

    # JSON values by dotted key. Most are job keys. Others describe the data, such as its checksum.
    values: dict[str, Any]
    # The validated models that the keys belong to, each with the prefix of its keys. They supply the defaults.
    models: Sequence[tuple[str, BaseModel]]
    # For this same job, the release of format version 1 gave these keys values that were wrong.
    corrected_keys: frozenset[str] = frozenset()
    # An earlier release described the same data in other words. For such a key, this recognises those words.
    earlier_forms: Mapping[str, Callable[[Any], bool]] = field(default_factory=dict)

    def __or__(self, other: "Fingerprint") -> "Fingerprint":
        models = [*self.models, *other.models]
        corrected_keys = self.corrected_keys | other.corrected_keys
        earlier_forms = {**self.earlier_forms, **other.earlier_forms}
        return Fingerprint(self.values | other.values, models, corrected_keys, earlier_forms)

    def agrees(self, key: str, stored_value: Any) -> bool:
        """Returns whether a stored value says the same as this one's."""
        if stored_value == self.values.get(key):
            return True
        return key in self.earlier_forms and self.earlier_forms[key](stored_value)

    def changes_since(self, stored: Mapping[str, Any], is_version_1: bool = False) -> str:
        """Returns a line for each key that differs from the `stored` values, or an empty string if none does."""
        before = dict(stored)
        for key in stored.keys() - self.values.keys():
            if _is_task_setting(key):
                # The task's class no longer has this setting, so the user cannot have changed it.
                del before[key]
        for key, value in self.values.items():
            model = self._model_of(key)
            if model is None:
                continue
            name = key.rpartition(".")[2]
            if key in stored:
                before[key] = _with_nested_defaults(stored[key], getattr(model, name))
            else:
                # A user's task may have gained a required setting. That has no default, so it is not compared.
                before[key] = _default(model, name, if_required=value)
        before |= {key: self.values[key] for key in self.earlier_forms if self.agrees(key, stored.get(key))}
        if is_version_1:
            before |= {key: self.values[key] for key in self.corrected_keys & self.values.keys()}
        return format_differences(before, self.values)

    def _model_of(self, key: str) -> BaseModel | None:
        """Finds the model that has the key's last part as a field. There is none if the key is not in the schema."""
        for prefix, root in self.models:
            if not key.startswith(prefix):
                continue
            *path, name = key.removeprefix(prefix).split(".")
            node: Any = root
            for part in path:
                node = node[int(part)] if isinstance(node, list) else getattr(node, part, None)
            if isinstance(node, BaseModel) and name in type(node).model_fields:
                return node
        return None


def _is_task_setting(key: str) -> bool:
    return key.startswith("task.") and not key.startswith("task.model_args.")


def _default(model: BaseModel, name: str, if_required: Any = None) -> Any:
    """Returns the JSON value that a field gets when it is left out, after the model's validators have run."""
    try:
        without_field = type(model).model_validate(model.model_dump(exclude={name}))
    except ValidationError:
        return if_required
    return without_field.model_dump(mode="json")[name]


def _with_nested_defaults(stored: Any, current: Any) -> Any:
    """Fills in the keys that a stored value lacks, where that value is itself a section or a list of sections."""
    if isinstance(current, list) and isinstance(stored, list) and len(current) == len(stored):
        return [_with_nested_defaults(old, new) for old, new in zip(stored, current, strict=True)]
    if not (isinstance(current, BaseModel) and isinstance(stored, dict)):
        return stored
    filled = dict(stored)
    for name, declared in type(current).model_fields.items():
        if name in stored:
            filled[name] = _with_nested_defaults(stored[name], getattr(current, name))
        elif not declared.is_required():
            filled[name] = _default(current, name)
    return filled
