"""Keeps a model's pictures in the layout and range of training: `[channels, height, width]` from -1 to 1."""

import io
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from raytrain_app.core.notes import Note
from raytrain_app.core.tokens import as_array
from raytrain_app.core.tracing import TorchCall, TraceCalls
from raytrain_app.errors import JobError
from raytrain_app.utils.image_values import MAX_8_BIT, UnreadableImage, pillow_errors, pixel_values, to_unit_range

_SCALING_CALLS = ("div", "true_divide", "__truediv__", "mul", "__mul__", "__rmul__")
# Code that expects bytes divides them by one of these.
_BYTE_SCALES = (MAX_8_BIT, MAX_8_BIT / 2)
_LEVEL_TOLERANCE = 1e-3


def as_pictures(values: Any, name: str, shape: tuple[int, ...]) -> Any:
    """Converts one image or a batch for `predict`, as training did. An array of floats is returned as it is."""
    if _is_image(values):
        return _decode(values, name, shape)
    if isinstance(values, list | tuple) and any(map(_is_image, values)):
        return [as_pictures(each, name, shape) for each in values]
    with suppress(TypeError, ValueError, OverflowError):
        array = as_array(values)
        if array.dtype == np.uint8:
            return to_unit_range(_channels_first(array, shape))
        _warn_of_range(array, name)
    return values


def _is_image(value: Any) -> bool:
    return isinstance(value, Image.Image | bytes) or (isinstance(value, Mapping) and "bytes" in value)


def _decode(value: Any, name: str, shape: tuple[int, ...]) -> np.ndarray:
    if isinstance(value, Mapping):
        value = value["bytes"]
    try:
        with pillow_errors():
            image = value if isinstance(value, Image.Image) else Image.open(io.BytesIO(value))
            pixels = pixel_values(ImageOps.exif_transpose(image))
    except UnreadableImage as error:
        raise JobError(f"{name} {error}.") from None
    channels, height, width = shape
    if pixels.shape[1:] != (height, width):
        raise JobError(
            f"{name} is {pixels.shape[2]} x {pixels.shape[1]} pixels, and the model was trained on {width} x {height}. "
            "Resize or crop it."
        )
    if len(pixels) > channels:
        raise JobError(f"{name} is in colour, and the model was trained on grey images. Pass image.convert('L').")
    return np.broadcast_to(to_unit_range(pixels), shape)


def _channels_first(pixels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Takes the layouts of Pillow's arrays too. Any other is returned as it is, and its shape is refused later."""
    channels, height, width = shape
    if pixels.shape[-3:] == shape:
        return pixels
    if pixels.shape[-3:] == (height, width, channels):
        return np.moveaxis(pixels, -1, -3)
    if channels == 1 and pixels.shape[-2:] == (height, width):
        return pixels[..., None, :, :]
    return pixels


def _warn_of_range(array: np.ndarray, name: str) -> None:
    """Warns of 8-bit pixels in another range. A bright picture from -1 to 1 has no negative values either."""
    if not array.size or not np.isfinite(array).all() or array.min() < 0:
        return
    if array.max() > 1:
        given_range = "0 to 255" if (array % 1 == 0).all() else None
    else:
        # From -1 to 1, every 8-bit level is an odd multiple of 1/255.
        steps = array * MAX_8_BIT
        is_8_bit = np.allclose(steps, steps.round(), rtol=0, atol=_LEVEL_TOLERANCE)
        given_range = "0 to 1" if is_8_bit and (steps.round()[steps > 0] % 2 == 0).any() else None
    if given_range:
        warnings.warn(
            f"{name} seems to hold pixels from {given_range}, and the model was trained on -1 to 1. "
            "Pass a Pillow image or a uint8 array, which are scaled for you.",
            stacklevel=2,
        )


def rescaling_notes(call_model: Callable[[], Any], pictures: Tensor) -> list[Note]:
    """Warns of a model that scales its pictures as if they were bytes. `call_model` passes it a copy of them."""
    scales: list[float] = []

    def on_call(call: TorchCall) -> None:
        if call.name not in _SCALING_CALLS or call.result.numel() != pictures.numel():
            return
        given = call.tensors[0].float()
        # The model may have moved the axes, which keeps the sum.
        if given.shape == call.result.shape and given.any() and torch.isclose(given.abs().sum(), pictures.abs().sum()):
            scales.extend(scale for scale in _BYTE_SCALES if torch.allclose(call.result.float() * scale, given))

    with TraceCalls(on_call):
        call_model()
    if not scales:
        return []
    text = (
        f"task.model divides x by {scales[0]:g}, but images reach it as [channels, height, width] from -1 to 1. "
        "Remove that division, or have the dataset return arrays, which are never scaled."
    )
    return [Note(text)]
