"""Checks a job's arguments against an optimiser's signature, and gives them the types that it expects."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from raytrain_app.config import live
from raytrain_app.config.yamltext import PlainScalar
from raytrain_app.errors import JobError, suggest_nearest

# In a Muon job these arguments go to Muon, and all others to AdamW.
MUON_ARGUMENTS = ("momentum", "nesterov", "ns_steps", "ns_coefficients", "adjust_lr_fn")
_NAMED_KINDS = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def keyword_defaults(factory: Callable[..., Any]) -> dict[str, Any]:
    """Returns the default of each argument that a factory names. The first is left out, as it takes the parameters."""
    _, *arguments = inspect.signature(factory).parameters.values()
    return {argument.name: argument.default for argument in arguments if argument.kind in _NAMED_KINDS}


def require_known(values: Mapping[str, Any], known: Mapping[str, Any], *, key: str, optimizer: str) -> None:
    """Raises JobError for a name in `values` that is not known. `key` is the job key that holds them."""
    for name in values:
        if name not in known:
            raise JobError(f"{key}.{name}: {optimizer} takes no such argument. {suggest_nearest(name, known)}")


def convert_arguments(values: Mapping[str, Any], defaults: Mapping[str, Any], *, key: str) -> dict[str, Any]:
    """Returns the values in the form of their defaults, and raises JobError for one that cannot have it."""
    values = live.restore_objects(values, key)
    return {name: _convert(value, defaults.get(name), f"{key}.{name}") for name, value in values.items()}


def _convert(value: Any, default: Any, key: str) -> Any:
    if isinstance(value, str) and isinstance(default, int | float):
        # PyYAML reads 1e-8 as text, so a job that is passed as a dict may hold it in that form.
        value = PlainScalar(value).inferred_value()
    if isinstance(value, str) and isinstance(default, int | float):
        wanted = "true or false" if isinstance(default, bool) else "a number"
        raise JobError(f"{key}: should be {wanted}, not {value!r}.")
    if isinstance(default, float) and type(value) is int:
        # Adam refuses the betas (0, 0.99) unless both are floats.
        return float(value)
    if isinstance(default, tuple) and not isinstance(value, list | None):
        raise JobError(f"{key}: should be a list of {len(default)}, not {value!r}.")
    if isinstance(default, tuple) and isinstance(value, list):
        item_default = default[-1] if default else None
        return tuple(_convert(item, item_default, key) for item in value)
    return value
