"""Checks what a transform returns against the sample that it was given."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from raytrain_app.core.batch import Arrays
from raytrain_app.core.tokens import as_array
from raytrain_app.errors import format_list


class WrongResult(Exception):
    """The message completes a sentence that starts with "data.transform returned", and then names the fix."""


def as_arrays(result: Any, required: Collection[str], optional: Collection[str] = ()) -> Arrays:
    """Returns a result's values as arrays of numbers. They may be views of the result's own."""
    if not isinstance(result, Mapping):
        kind = "None" if result is None else f"a {type(result).__name__}"
        raise WrongResult(f"{kind}. It must return the sample, which is a dict of {format_list(required)}.")
    if missing := [name for name in required if name not in result]:
        raise WrongResult(f"no {format_list(missing)}. Return every column of the sample, changed or not.")
    if unknown := [name for name in result if name not in required and name not in optional]:
        raise WrongResult(
            f"{format_list(unknown)}, which the sample did not have. Validation would lack that, so add it to the "
            f"data. The sample has {format_list(required)}."
        )
    return {name: _as_numbers(name, value) for name, value in result.items()}


def with_shape(name: str, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if values.shape == shape:
        return values
    is_picture = len(shape) == 3 and values.shape == (*shape[1:], shape[0])
    advice = "Put the channels first." if is_picture else "Keep the shape, which validation and the model share."
    raise WrongResult(f"{name} with shape {list(values.shape)}, and was given {list(shape)}. {advice}")


def with_dtype(name: str, values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Floats may be rounded. Any other change of a value is refused."""
    if values.dtype == dtype:
        return values
    with np.errstate(invalid="ignore", over="ignore"):
        converted = values.astype(dtype)
    is_changed = converted != values
    if dtype.kind != "f" and is_changed.any():
        raise WrongResult(
            f"{values[is_changed][0]!s} in {name}, which is {dtype.name} and cannot hold that. Round and clip the "
            "values, or store that column as floats."
        )
    return converted


def _as_numbers(name: str, value: Any) -> np.ndarray:
    try:
        values = as_array(value)
    except (TypeError, ValueError, RuntimeError):
        values = np.array(None)
    if values.dtype.kind not in "biuf":
        raise WrongResult(f"{name} as a {type(value).__name__} that does not hold real numbers. Return an array.")
    return values
