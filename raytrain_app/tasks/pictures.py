"""Keeps a model's pictures in the layout and range of training: `[channels, height, width]` from -1 to 1."""

import io
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from raytrain_app.core.notes import Note
from raytrain_app.core.tokens import as_array
from raytrain_app.core.tracing import TorchCall, TraceCalls
from raytrain_app.errors import JobError
from raytrain_app.utils.image_changes import PADDING, write_picture
from raytrain_app.utils.image_geometry import place
from raytrain_app.utils.image_ops import upright
from raytrain_app.utils.image_values import MAX_8_BIT, UnreadableImage, channel_count, pillow_errors, to_unit_range

_SCALING_CALLS = ("div", "true_divide", "__truediv__", "mul", "__mul__", "__rmul__")
# Code that expects bytes divides them by one of these.
_BYTE_SCALES = (MAX_8_BIT, MAX_8_BIT / 2)
_LEVEL_TOLERANCE = 1e-3
_CHANNEL_COUNTS = (1, 3)


def as_pictures(values: Any, name: str, shape: tuple[int, ...], resize: str | None = None) -> Any:
    """Converts one image or a batch for `predict`, as validation did. An array of floats is returned as it is."""
    first = values[0] if isinstance(values, list | tuple) and values else values
    if isinstance(first, str | os.PathLike):
        raise JobError(f"{name} is a path or other text, and must be a picture. Pass PIL.Image.open(path).")
    if _is_image(values):
        return _prepare(_open(values, name), name, shape, resize)
    if isinstance(values, list | tuple) and any(_is_image(each) or _is_pixel_array(each) for each in values):
        return [as_pictures(each, name, shape, resize) for each in values]
    try:
        array = as_array(values)
        if array.dtype != np.uint8:
            _warn_of_range(array, name)
            return values
    except (TypeError, ValueError, OverflowError):
        return values
    pixels = _channels_first(array, shape)
    if resize is None or pixels.shape[-3:] == shape or array.ndim < 2 or not array.size:
        return to_unit_range(pixels)
    return _prepare_array(array, name, shape, resize)


def _is_image(value: Any) -> bool:
    return isinstance(value, Image.Image | bytes) or (isinstance(value, Mapping) and "bytes" in value)


def _is_pixel_array(value: Any) -> bool:
    """Such arrays may have different sizes in one list. Grey planes are left out, since they may be channels."""
    return isinstance(value, np.ndarray | Tensor) and value.ndim == 3 and value.dtype in (np.uint8, torch.uint8)


def _open(value: Any, name: str) -> Image.Image:
    if isinstance(value, Mapping):
        value = value["bytes"]
    try:
        with pillow_errors():
            return upright(value if isinstance(value, Image.Image) else Image.open(io.BytesIO(value)))
    except UnreadableImage as error:
        raise JobError(f"{name} {error}.") from None


def _prepare(image: Image.Image, name: str, shape: tuple[int, ...], resize: str | None) -> np.ndarray:
    channels, height, width = shape
    if resize is None and image.size != (width, height):
        raise JobError(
            f"{name} is {image.width} x {image.height} pixels, and the model was trained on {width} x {height}. "
            "Resize or crop it. Only a model that was trained with data.image_size does that for you."
        )
    if channel_count(image) > channels:
        raise JobError(f"{name} is in colour, and the model was trained on grey images. Pass image.convert('L').")
    values = np.full(shape, PADDING, np.float32)
    try:
        write_picture(image, place(image.size, (width, height), resize or "squeeze"), colour=None, out=values)
    except UnreadableImage as error:
        raise JobError(f"{name} {error}.") from None
    return values


def _prepare_array(pixels: np.ndarray, name: str, shape: tuple[int, ...], resize: str) -> np.ndarray:
    """Takes one picture of any size, with its channels last, first or absent, or a batch of those."""
    if pixels.ndim == 3 and pixels.shape[-1] not in _CHANNEL_COUNTS and pixels.shape[0] in _CHANNEL_COUNTS:
        pixels = np.moveaxis(pixels, 0, -1)
    if pixels.ndim == 3 and pixels.shape[-1] == 1:
        pixels = pixels[..., 0]
    if pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[-1] in _CHANNEL_COUNTS):
        return _prepare(Image.fromarray(np.ascontiguousarray(pixels)), name, shape, resize)
    if pixels.ndim == 3:
        raise JobError(
            f"{name} has shape {list(pixels.shape)}, which is not that of a grey or RGB picture. "
            "Pass a Pillow image, [height, width, 3], or a batch that has an axis of channels."
        )
    return np.stack([_prepare_array(each, name, shape, resize) for each in pixels])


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
